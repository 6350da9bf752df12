use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::Arc,
    time::Instant,
};

use json_patch::{Patch, jsonptr::PointerBuf};
use kube::core::SelectorExt;
use serde::Deserialize;
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};
use witgate_api::model::{Id, Owner};
use witgate_semantics::patch;

use crate::{
    Dodged, EvalOptions, Evaluator, Failure, Finding, LoadedPolicy, PolicySet, Review, World, matching::candidates,
    set::Matched, validate::Evaluation,
};

/// What the mutating policies made of one review.
#[derive(Clone, Debug, Default)]
pub struct Mutation {
    /// None when nothing changed.
    pub object: Option<Value>,
    /// From the review's object to `object`.
    pub patch: Patch,
    /// Failures and logs. Violations are left to validation, which sees the final object.
    pub findings: Vec<Finding>,
}

/// The review as the mutators so far have left it.
struct Draft {
    /// Holds the object as text, since a draft may wait for many turns.
    review: Review,
    changed_by: Vec<Arc<LoadedPolicy>>,
    findings: Vec<Finding>,
    /// [`Review::is_cleanup`] of the original, kept because it parses both objects.
    is_cleanup: Option<bool>,
}

impl Draft {
    fn of(review: Review) -> Self {
        Self { review, changed_by: Vec::new(), findings: Vec::new(), is_cleanup: None }
    }
}

/// Finds the policies of one owner that match a review.
type OfOwner = for<'a> fn(&'a PolicySet, &Review, &EvalOptions) -> Vec<Matched<'a>>;

impl Evaluator {
    /// As [`Self::patch`], with the object that the patch leads to.
    pub async fn mutate(&self, set: &PolicySet, review: &Review, options: EvalOptions, world: &dyn World) -> Mutation {
        let (patch, findings) = self.patch(set, review, options, world).await;
        let object = if patch.is_empty() { None } else { with_patch(review, &patch) };
        Mutation { object, patch, findings }
    }

    /// Runs each mutating guest that matches once: the tenant's by name, then the cluster's by name. The declarative
    /// mutators come last, by kind and name, and repeat until they change nothing.
    pub async fn patch(
        &self,
        set: &PolicySet,
        review: &Review,
        options: EvalOptions,
        world: &dyn World,
    ) -> (Patch, Vec<Finding>) {
        if !review.request.writes() || review.request.object.is_none() {
            return Default::default();
        }
        let Some(options) = set.options_for_mutators(review, options) else { return Default::default() };
        let evaluation = Evaluation { evaluator: self, set, review, options: &options, world };
        let with_workloads = evaluation.review_with_workloads().await;
        let evaluation = Evaluation { review: with_workloads.as_ref().unwrap_or(review), ..evaluation };
        let mut draft = Draft::of(evaluation.review.clone());
        // Where both owners' mutators run in one evaluation, the tenant's must leave time to the cluster's.
        let of_tenant = if options.lane.is_none() { options.share(0.4) } else { options };
        Evaluation { options: &of_tenant, ..evaluation }.mutate_in_order(PolicySet::of_tenant, &mut draft).await;
        evaluation.mutate_in_order(PolicySet::of_cluster, &mut draft).await;
        let Draft { review: patched, changed_by, mut findings, .. } = draft;
        let evaluation_of_edits = Evaluation { review: &patched, ..evaluation };
        let of_edits = evaluation_of_edits.apply_edits().await.unwrap_or_else(|(policy, failure)| {
            findings.push(evaluation_of_edits.failure_of(policy, failure));
            Patch::default()
        });
        if changed_by.is_empty() {
            return (of_edits, findings);
        }
        // Guests' own operations never reach the API server, which might take them otherwise.
        let diff = || TopLevelFields::of(json_of(review))?.diff(TopLevelFields::of(json_of(&patched))?, of_edits);
        let patch = diff().unwrap_or_else(|error| {
            findings.extend(changed_by.iter().map(|policy| evaluation.failure_of(policy, invalid(&error))));
            Patch::default()
        });
        (patch, findings)
    }
}

impl<'a> Evaluation<'a> {
    /// Runs one owner's mutating guests by name.
    async fn mutate_in_order(self, of_owner: OfOwner, draft: &mut Draft) {
        let mut queue = self.mutators(of_owner, draft);
        // The API server refuses most changes to a Pod, so a patch would keep an older one from being deleted.
        if queue.is_empty() || *draft.is_cleanup.get_or_insert_with(|| self.review.is_cleanup()) {
            return;
        }
        let mut dry_runs = Vec::new();
        while let Some((id, next)) = queue.pop_first() {
            let before = draft.review.clone();
            if !self.has_effect(next.policy) {
                dry_runs.push((next, Draft::of(before)));
                continue;
            }
            let options = time_for(next.policy, queue.len(), *self.options);
            Evaluation { options: &options, ..self }.mutate_once(next, draft).await;
            if !self.set.matches_alike(&before, &draft.review) {
                queue = self.mutators(of_owner, draft);
                queue.retain(|later, _| *later > id);
            }
        }
        // A `dryrun` mutator is shown the object as it was at its place, but holds up nobody.
        for (matched, mut copy) in dry_runs {
            self.mutate_once(matched, &mut copy).await;
            draft.findings.extend(copy.findings);
        }
    }

    /// The mutators that match the object as it came in, or as it is by now.
    fn mutators(self, of_owner: OfOwner, draft: &Draft) -> BTreeMap<&'a Id, Matched<'a>> {
        let reviews = (!draft.changed_by.is_empty()).then_some(&draft.review).into_iter().chain([self.review]);
        let matched = reviews.flat_map(|review| of_owner(self.set, review, self.options));
        matched.filter(|one| one.policy.mutates()).map(|one| (one.policy.id(), one)).collect()
    }

    async fn mutate_once(self, matched: Matched<'_>, draft: &mut Draft) {
        let mut results = Evaluation { review: &draft.review, ..self }.run_policies(vec![matched]).await;
        let Some((mut finding, patch)) = results.pop() else { return };
        finding.violations.clear();
        let is_in_effect = finding.waiver.is_none() && self.has_effect(&finding.policy);
        if let Some(patch) = patch {
            match self.patched(&finding.policy, draft.review.clone(), patch).await {
                Ok(Some(review)) if is_in_effect => {
                    draft.review = review;
                    draft.changed_by.push(finding.policy.clone());
                }
                Ok(_) => {}
                Err(failure) => finding.error = Some(failure),
            }
        }
        if finding.is_worth_keeping() {
            draft.findings.push(finding);
        }
    }

    /// None if the patch changes nothing.
    async fn patched(self, policy: &LoadedPolicy, current: Review, patch: String) -> Result<Option<Review>, Failure> {
        let owner = policy.id().owner();
        let is_tenants = owner != Owner::Cluster;
        let deadline = self.options.deadline_for(policy);
        let work = self.options.work_for(policy).of(&policy.guest);
        let turn = self.evaluator.0.scheduler.turn_before(deadline, work, &owner, self.review.namespace()).await?;
        let evaluator = self.evaluator.clone();
        let original = self.review.clone();
        let apply = move || -> Result<_, Failure> {
            let limits = evaluator.limits();
            let mut rest = TopLevelFields::of(json_of(&current)).map_err(invalid)?;
            let part = rest.take_for(&patch).map_err(invalid)?;
            let Some(part) = patch::apply(&part, &patch, is_tenants, limits, || Instant::now() >= deadline)? else {
                return Ok(None);
            };
            let patched = current.with_json(rest.join(&part).map_err(invalid)?).map_err(invalid)?;
            patch::check_growth(json_of(&original), json_of(&patched), limits)?;
            Ok(Some(patched))
        };
        let Some(review) = turn.run(apply).await?? else { return Ok(None) };
        if is_tenants && let Some(dodged) = self.dodged_by(&review) {
            return Err(Failure::Dodge(dodged.into()));
        }
        Ok(Some(review))
    }

    /// The API server calls the cluster's policies later and shows them only the patched object. So a tenant's patch
    /// may not take the object out of any that the original matches.
    fn dodged_by(self, patched: &Review) -> Option<Dodged> {
        let all_lanes = EvalOptions { lane: None, ..*self.options };
        let policies = self.set.of_cluster(self.review, &all_lanes);
        // Declarative mutators match on the new object alone.
        let edits = self.set.edits(&self.review.without_old_object(), &all_lanes);
        for (before, patched) in [(policies, patched), (edits, &patched.without_old_object())] {
            let candidates = candidates(patched);
            let mut policies = before.iter().map(|one| one.policy);
            if let Some(policy) = policies.find(|policy| policy.matcher.matches(&candidates) == Ok(false)) {
                let labels = policy.matcher.labels.clone().unwrap_or_default();
                return Some(Dodged { policy: policy.id().clone(), labels });
            }
        }
        let object = patched.objects().next()?;
        self.world.dodged().filter(|recorded| !recorded.labels.matches(&object.labels)).cloned()
    }
}

/// The options for one mutator that `waiting` others follow. One that only warns leaves them some of its time: half, or
/// if it has been slow, an equal share each.
fn time_for(policy: &LoadedPolicy, waiting: usize, options: EvalOptions) -> EvalOptions {
    if waiting == 0 || !policy.is_advisory(options.point) {
        return options;
    }
    let started = Instant::now();
    let parts = if policy.guest.is_slow() { waiting + 1 } else { 2 };
    let time = options.advisory_deadline().saturating_duration_since(started).div_f32(parts as f32);
    // The advisory deadline lies halfway.
    EvalOptions { started, deadline: started + 2 * time, ..options }
}

/// None only for an object that is too deep to be read, which no file holds.
fn with_patch(review: &Review, patch: &Patch) -> Option<Value> {
    let mut object = review.object_value().ok()?;
    json_patch::patch_unsafe(&mut object, patch).ok()?;
    Some(object)
}

fn invalid(error: impl Display) -> Failure {
    Failure::Patch(format!("leaves no valid object: {error}"))
}

fn json_of(review: &Review) -> &str {
    review.object_json().unwrap_or("null")
}

/// Every patch is checked for changes to these.
const IDENTITY: [&str; 3] = ["apiVersion", "kind", "metadata"];

/// An object's top-level fields as text, so that a patch costs a parse of only those that it names.
struct TopLevelFields<'a>(BTreeMap<String, &'a RawValue>);

#[derive(Deserialize)]
struct PatchOperation {
    path: PointerBuf,
    from: Option<PointerBuf>,
}

impl<'a> TopLevelFields<'a> {
    fn of(object: &'a str) -> serde_json::Result<Self> {
        serde_json::from_str(object).map(Self)
    }

    /// Moves out all that the JSON of `patch` may read or write, which is everything if that is in doubt.
    fn take_for(&mut self, patch: &str) -> serde_json::Result<String> {
        let named = named_by(patch);
        let is_named =
            |name: &String| IDENTITY.contains(&&**name) || named.as_ref().is_none_or(|all| all.contains(name));
        serde_json::to_string(&BTreeMap::from_iter(self.0.extract_if(.., |name, _| is_named(name))))
    }

    /// The object's JSON, once what was taken has become `part`.
    fn join(self, part: &Value) -> serde_json::Result<String> {
        let part = to_raw_value(part)?;
        let mut fields = TopLevelFields::of(part.get())?.0;
        fields.extend(self.0);
        serde_json::to_string(&fields)
    }

    /// The patch from this object to `changed` with `further` applied. It parses only the fields in which the two differ.
    fn diff(mut self, mut changed: Self, further: Patch) -> serde_json::Result<Patch> {
        self.0.retain(|name, text| {
            let is_same = changed.0.get(name).is_some_and(|new| new.get() == text.get());
            !(is_same && changed.0.remove(name).is_some())
        });
        let differs = |name: &str| self.0.contains_key(name) || changed.0.contains_key(name);
        let (within, beside): (Vec<_>, Vec<_>) =
            further.0.into_iter().partition(|one| one.path().first().is_some_and(|name| differs(&name.decoded())));
        let mut after = changed.parse()?;
        json_patch::patch_unsafe(&mut after, &within).map_err(serde::de::Error::custom)?;
        Ok(Patch([json_patch::diff(&self.parse()?, &after).0, beside].concat()))
    }

    fn parse(self) -> serde_json::Result<Value> {
        self.0.into_iter().map(|(name, text)| Ok((name, serde_json::from_str::<Value>(text.get())?))).collect()
    }
}

/// None if the patch is malformed, or names the whole object.
fn named_by(patch: &str) -> Option<BTreeSet<String>> {
    let operations: Vec<PatchOperation> = serde_json::from_str(patch).ok()?;
    let pointers = operations.iter().flat_map(|PatchOperation { path, from }| [path].into_iter().chain(from));
    pointers.map(|pointer| Some(pointer.first()?.decoded().into_owned())).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn patched(mut object: Value, patch: &Patch) -> Value {
        json_patch::patch(&mut object, patch).unwrap();
        object
    }

    #[test]
    fn patching_the_named_fields_gives_the_object_and_the_patch_of_patching_the_whole() {
        let whole = json!({"kind": "Odd", "metadata": {"name": "a"}, "spec": {"b": [1]}, "a/b~": 2, "status": {}});
        let further: Patch = serde_json::from_value(json!([{"op": "add", "path": "/status/c", "value": 3}])).unwrap();
        for (operation, left) in [
            (json!({"op": "add", "path": "/metadata/labels", "value": {}}), 3),
            (json!({"op": "add", "path": "/status/d", "value": 4}), 2),
            (json!({"op": "add", "path": "/new", "value": 1}), 3),
            (json!({"op": "remove", "path": "/a~1b~0"}), 2),
            (json!({"op": "move", "from": "/spec/b", "path": "/a~1b~0"}), 1),
            (json!({"op": "copy", "from": "", "path": "/spec/all"}), 0),
            (json!({"op": "replace", "path": "", "value": {"status": {}}}), 0),
        ] {
            let (text, patch) = (whole.to_string(), json!([operation]).to_string());
            let (mut fields, parsed) = (TopLevelFields::of(&text).unwrap(), serde_json::from_str(&patch).unwrap());
            let part = fields.take_for(&patch).unwrap().parse().unwrap();
            assert_eq!(fields.0.len(), left, "{patch}");
            let (joined, expected) = (fields.join(&patched(part, &parsed)).unwrap(), patched(whole.clone(), &parsed));
            assert_eq!(joined.parse::<Value>().unwrap(), expected);
            let diff =
                TopLevelFields::of(&text).unwrap().diff(TopLevelFields::of(&joined).unwrap(), further.clone()).unwrap();
            assert_eq!(patched(whole.clone(), &diff), patched(expected, &further));
        }
    }
}
