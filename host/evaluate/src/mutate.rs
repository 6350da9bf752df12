use std::sync::Arc;

use json_patch::Patch;
use serde_json::Value;
use witgate_api::resources::{Action, Operation};

use crate::{
    Evaluator, Failure, Finding, LoadedPolicy, Pass, PolicySet, Review, World,
    matching::candidates,
    patch, rules,
    set::Matched,
    validate::{Hearing, work_at},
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
    review: Review,
    object: Option<Value>,
    findings: Vec<Finding>,
}

impl Evaluator {
    /// Runs each mutating guest that matches once: the tenant's by name, then the cluster's by name. The declarative
    /// mutators come last, by kind and name, and repeat until they change nothing.
    pub async fn mutate(&self, set: &PolicySet, review: &Review, pass: Pass, world: &dyn World) -> Mutation {
        let is_mutable = matches!(review.operation(), Operation::Create | Operation::Update);
        let Some(original) = review.object_json().filter(|_| is_mutable) else { return Mutation::default() };
        let hearing = Hearing { set, review, pass: &pass, world };
        let mut draft = Draft { review: review.clone(), object: None, findings: Vec::new() };
        for owners in [PolicySet::of_tenant, PolicySet::of_cluster] {
            let mut last: Option<Arc<LoadedPolicy>> = None;
            loop {
                // A policy runs if it matches the object as it came in, or as it is by now.
                let changed = draft.object.as_ref().map(|_| owners(set, &draft.review, &pass));
                let matched = owners(set, review, &pass).into_iter().chain(changed.into_iter().flatten());
                let is_due =
                    |one: &Matched| one.policy.mutates() && last.as_ref().is_none_or(|l| l.id() < one.policy.id());
                let Some(next) = matched.filter(is_due).min_by_key(|one| one.policy.id()) else { break };
                last = Some(next.policy.clone());
                self.mutate_once(hearing, next, &mut draft).await;
            }
        }
        match rules::settle(Hearing { review: &draft.review, ..hearing }, self.limits()).await {
            Ok(settled) => draft.object = settled.or(draft.object),
            Err(finding) => draft.findings.push(*finding),
        }
        let Draft { object, findings, .. } = draft;
        let before = object.as_ref().and_then(|_| serde_json::from_str::<Value>(original).ok());
        let patch = before.zip(object.as_ref()).map(|(before, after)| json_patch::diff(&before, after));
        Mutation { object, patch: patch.unwrap_or_default(), findings }
    }

    async fn mutate_once(&self, hearing: Hearing<'_>, matched: Matched<'_>, draft: &mut Draft) {
        let Some((mut finding, patch)) =
            self.hear(Hearing { review: &draft.review, ..hearing }, vec![matched]).await.pop()
        else {
            return;
        };
        finding.violations.clear();
        let mut actions = finding.policy.policy().enforcement.actions(hearing.pass.point);
        let is_in_effect = finding.waiver.is_none() && actions.any(|action| action != Action::Dryrun);
        drop(actions);
        if let Some(patch) = patch {
            match self.patched(hearing, &finding.policy, &draft.review, patch).await {
                Ok(Some((review, object))) if is_in_effect => (draft.review, draft.object) = (review, Some(object)),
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
    ) -> Result<Option<(Review, Value)>, Failure> {
        let (owner, pass) = (policy.id().owner(), hearing.pass);
        let turn = self.0.scheduler.turn_before(pass.deadline, work_at(pass.point), &owner).await?;
        let (evaluator, current) = (self.clone(), current.clone());
        let apply = move || {
            let object = patch::apply(current.object_json().unwrap_or("null"), &patch, &owner, evaluator.limits())?;
            let invalid = |error| Failure::Patch(format!("leaves no valid object: {error}"));
            object.map(|object| Ok((current.with_object(&object).map_err(invalid)?, object))).transpose()
        };
        let patched: Result<_, Failure> = turn.run(apply).await?;
        let Some((review, object)) = patched? else { return Ok(None) };
        if policy.id().namespace.is_some() {
            refuse_dodge(hearing, &review)?;
        }
        Ok(Some((review, object)))
    }
}

/// The API server calls the cluster's policies later and shows them only the patched object. So a tenant's patch may
/// not take the object out of any that the original matches.
fn refuse_dodge(Hearing { set, review, pass, .. }: Hearing<'_>, patched: &Review) -> Result<(), Failure> {
    let candidates = candidates(patched);
    let pass = Pass { lane: None, ..*pass };
    let mut before = set.of_cluster(review, &pass).into_iter().chain(set.edits(review, &pass));
    match before.find(|one| one.policy.matcher.matches(&candidates) == Ok(false)) {
        Some(dodged) => {
            Err(Failure::Patch(format!("would take the object out of the match of {}", dodged.policy.id())))
        }
        None => Ok(()),
    }
}
