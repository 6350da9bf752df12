mod roots;

use std::{collections::BTreeMap, fmt::Display, sync::Arc, time::Instant};

use json_patch::Patch;
use kube::core::SelectorExt;
use roots::Roots;
use serde_json::Value;
use witgate_api::{
    model::{Id, Owner, Point},
    resources::{Action, Operation},
};
use witgate_semantics::patch;

use crate::{
    Dodged, Evaluator, Failure, Finding, LoadedPolicy, Pass, PolicySet, Review, World,
    controllers::with_workloads,
    matching::candidates,
    rules,
    set::Matched,
    validate::{Hearing, deadline_of, work_of},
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
}

impl Draft {
    fn of(review: &Review) -> Self {
        Self { review: review.clone(), changed_by: Vec::new(), findings: Vec::new() }
    }
}

impl Evaluator {
    /// As [`Self::patch`], with the object that the patch leads to.
    pub async fn mutate(&self, set: &PolicySet, review: &Review, pass: Pass, world: &dyn World) -> Mutation {
        let (patch, findings) = self.patch(set, review, pass, world).await;
        let object = (!patch.is_empty()).then(|| with_patch(review, &patch)).flatten();
        Mutation { object, patch, findings }
    }

    /// Runs each mutating guest that matches once: the tenant's by name, then the cluster's by name. The declarative
    /// mutators come last, by kind and name, and repeat until they change nothing.
    pub async fn patch(
        &self,
        set: &PolicySet,
        review: &Review,
        pass: Pass,
        world: &dyn World,
    ) -> (Patch, Vec<Finding>) {
        if !matches!(review.operation(), Operation::Create | Operation::Update) || review.object.is_none() {
            return Default::default();
        }
        let Some(pass) = set.mutating_pass(review, pass) else { return Default::default() };
        let hearing = Hearing { set, review, pass: &pass, world };
        let with_workloads = with_workloads(hearing).await;
        let hearing = Hearing { review: with_workloads.as_ref().unwrap_or(review), ..hearing };
        let mut draft = Draft::of(hearing.review);
        // Where both owners' mutators run in one pass, the tenant's must leave time to the cluster's.
        let of_tenant = if pass.lane.is_none() { pass.share(0.4) } else { pass };
        self.mutate_in_order(Hearing { pass: &of_tenant, ..hearing }, PolicySet::of_tenant, &mut draft).await;
        self.mutate_in_order(hearing, PolicySet::of_cluster, &mut draft).await;
        let Draft { review: patched, changed_by, mut findings } = draft;
        let settled = rules::settle(Hearing { review: &patched, ..hearing }, self.limits()).await;
        let settled = settled.unwrap_or_else(|finding| {
            findings.push(*finding);
            Patch::default()
        });
        if changed_by.is_empty() {
            return (settled, findings);
        }
        // Guests' own operations never reach the API server, which might take them otherwise.
        let diff = || Roots::of(json_of(review))?.diff(Roots::of(json_of(&patched))?, settled);
        let patch = diff().unwrap_or_else(|error| {
            findings.extend(changed_by.iter().map(|policy| Finding::of_failure(policy, invalid(&error), hearing)));
            Patch::default()
        });
        (patch, findings)
    }

    /// Runs one owner's mutating guests by name.
    async fn mutate_in_order(&self, hearing: Hearing<'_>, owners: Owners, draft: &mut Draft) {
        let (mut queue, mut rehearsals) = (mutators(hearing, owners, draft), Vec::new());
        // The API server refuses most changes to a Pod, so a patch would keep an older one from being deleted.
        if !queue.is_empty() && hearing.review.is_cleanup() {
            return;
        }
        while let Some((id, next)) = queue.pop_first() {
            let before = draft.review.clone();
            if !has_effect(next.policy, hearing.pass.point) {
                rehearsals.push((next, before));
                continue;
            }
            let pass = time_for(next.policy, queue.len(), *hearing.pass);
            self.mutate_once(Hearing { pass: &pass, ..hearing }, next, draft).await;
            if !hearing.set.matches_alike(&before, &draft.review) {
                queue = mutators(hearing, owners, draft);
                queue.retain(|later, _| *later > id);
            }
        }
        // A `dryrun` mutator is shown the object as it was at its place, but holds up nobody.
        for (matched, review) in rehearsals {
            let mut rehearsal = Draft::of(&review);
            self.mutate_once(hearing, matched, &mut rehearsal).await;
            draft.findings.extend(rehearsal.findings);
        }
    }

    async fn mutate_once(&self, hearing: Hearing<'_>, matched: Matched<'_>, draft: &mut Draft) {
        let Some((mut finding, patch)) =
            self.hear(Hearing { review: &draft.review, ..hearing }, vec![matched]).await.pop()
        else {
            return;
        };
        finding.violations.clear();
        let is_in_effect = finding.waiver.is_none() && has_effect(&finding.policy, hearing.pass.point);
        if let Some(patch) = patch {
            match self.patched(hearing, &finding.policy, &draft.review, patch).await {
                Ok(Some(review)) if is_in_effect => {
                    draft.review = review;
                    draft.changed_by.push(finding.policy.clone());
                }
                Ok(_) => {}
                Err(failure) => finding.error = Some(failure),
            }
        }
        draft.findings.extend(Some(finding).filter(Finding::is_worth_keeping));
    }

    async fn patched(
        &self,
        hearing: Hearing<'_>,
        policy: &LoadedPolicy,
        current: &Review,
        patch: String,
    ) -> Result<Option<Review>, Failure> {
        let (owner, deadline) = (policy.id().owner(), deadline_of(policy, hearing.pass));
        let work = work_of(policy, hearing.pass.point).of(&policy.guest);
        let turn = self.0.scheduler.turn_before(deadline, work, &owner, hearing.review.namespace()).await?;
        let (evaluator, current, original) = (self.clone(), current.clone(), hearing.review.clone());
        let apply = move || {
            let (limits, is_tenants) = (evaluator.limits(), owner != Owner::Cluster);
            let mut rest = Roots::of(json_of(&current)).map_err(|error| invalid(&error))?;
            let part = rest.take_for(&patch).map_err(|error| invalid(&error))?;
            let Some(part) = patch::apply(&part, &patch, is_tenants, limits, || Instant::now() >= deadline)? else {
                return Ok(None);
            };
            let object = rest.join(&part).map_err(|error| invalid(&error))?;
            let patched = current.with_json(object).map_err(|error| invalid(&error))?;
            patch::check_growth(json_of(&original), json_of(&patched), limits)?;
            Ok(Some(patched))
        };
        let patched: Result<_, Failure> = turn.run(apply).await?;
        let Some(review) = patched? else { return Ok(None) };
        if policy.id().namespace.is_some() {
            refuse_dodge(hearing, &review)?;
        }
        Ok(Some(review))
    }
}

fn has_effect(policy: &LoadedPolicy, point: Point) -> bool {
    policy.policy().enforcement.actions(point).any(|action| action != Action::Dryrun)
}

/// The pass for one mutator that `waiting` others follow. One that only warns leaves them some of its time: half, or if
/// it has been slow, an equal share each.
fn time_for(policy: &LoadedPolicy, waiting: usize, pass: Pass) -> Pass {
    if waiting == 0 || !policy.is_advisory(pass.point) {
        return pass;
    }
    let (started, parts) = (Instant::now(), if policy.guest.is_slow() { waiting + 1 } else { 2 });
    let time = pass.advisory_deadline().saturating_duration_since(started).div_f32(parts as f32);
    pass.with_advisory_time(started, time)
}

/// Finds the policies of one owner that match a review.
type Owners = for<'a> fn(&'a PolicySet, &Review, &Pass) -> Vec<Matched<'a>>;

/// Those that match the object as it came in, or as it is by now.
fn mutators<'a>(
    Hearing { set, review, pass, .. }: Hearing<'a>,
    owners: Owners,
    draft: &Draft,
) -> BTreeMap<&'a Id, Matched<'a>> {
    let reviews = (!draft.changed_by.is_empty()).then_some(&draft.review).into_iter().chain([review]);
    let matched = reviews.flat_map(|review| owners(set, review, pass));
    matched.filter(|one| one.policy.mutates()).map(|one| (one.policy.id(), one)).collect()
}

/// None only for an object that is too deep to be read, which no file holds.
fn with_patch(review: &Review, patch: &Patch) -> Option<Value> {
    let mut object = review.object_value().ok()?;
    json_patch::patch_unsafe(&mut object, patch).ok()?;
    Some(object)
}

fn invalid(error: &dyn Display) -> Failure {
    Failure::Patch(format!("leaves no valid object: {error}"))
}

fn json_of(review: &Review) -> &str {
    review.object_json().unwrap_or("null")
}

/// The API server calls the cluster's policies later and shows them only the patched object. So a tenant's patch may
/// not take the object out of any that the original matches.
fn refuse_dodge(Hearing { set, review, pass, world }: Hearing<'_>, patched: &Review) -> Result<(), Failure> {
    let pass = Pass { lane: None, ..*pass };
    // Declarative mutators match on the new object alone.
    let edits = set.edits(&review.without_old_object(), &pass);
    let dodged = [(set.of_cluster(review, &pass), patched), (edits, &patched.without_old_object())]
        .into_iter()
        .find_map(|(before, patched)| {
            let candidates = candidates(patched);
            before.into_iter().find(|one| one.policy.matcher.matches(&candidates) == Ok(false))
        });
    let dodged = dodged.map(|Matched { policy, .. }| Dodged {
        policy: policy.id().clone(),
        labels: policy.matcher.labels.clone().unwrap_or_default(),
    });
    let escapes =
        |recorded: &&Dodged| patched.objects().next().is_some_and(|new| !recorded.labels.matches(&new.labels));
    dodged
        .or_else(|| world.dodged().filter(escapes).cloned())
        .map_or(Ok(()), |dodged| Err(Failure::Dodge(dodged.into())))
}
