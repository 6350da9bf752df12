//! Which mutators patch a review, and in which order.

mod chain;
mod draft;

use std::collections::{BTreeMap, VecDeque};

use chain::{Chain, Mutator, Pause};
use draft::Draft;
use json_patch::Patch;
use kube::core::SelectorExt;
use serde_json::Value;
use witgate_api::model::{Id, Owner};
use witgate_semantics::patch::{self, Change};

use crate::{
    Dodged, EvalOptions, Evaluator, Failure, Finding, PolicySet, Review, World, matching::candidates, set::Matched,
    validate::Evaluation,
};

/// What the mutating policies made of one review.
#[derive(Clone, Debug, Default)]
pub struct Mutation {
    /// None when nothing changed.
    pub object: Option<Value>,
    /// From the object of `review` to `object`.
    pub patch: Patch,
    /// None when nothing changed.
    pub review: Option<Review>,
    /// Patches, failures and logs. Violations are left to validation, which sees the final object.
    pub findings: Vec<Finding>,
}

impl Mutation {
    /// What `patch` does to the object.
    pub fn changes(&self) -> Vec<Change> {
        let object = self.review.as_ref().and_then(Review::object_json);
        object.and_then(|object| patch::changes_of(&self.patch, object).ok()).unwrap_or_default()
    }
}

/// Finds the policies of one owner that match a review.
type OfOwner = for<'a> fn(&'a PolicySet, &Review, &EvalOptions) -> Vec<Matched<'a>>;

impl Evaluator {
    /// As [`Self::patch`], with the object that the patch leads to.
    pub async fn mutate(&self, set: &PolicySet, review: &Review, options: EvalOptions, world: &dyn World) -> Mutation {
        let (patch, findings) = self.patch(set, review, options, world).await;
        let review = (!patch.is_empty()).then(|| review.clone());
        let object = review.as_ref().and_then(|review| with_patch(review, &patch));
        Mutation { object, patch, review, findings }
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
        // Where both owners' mutators run in one evaluation, the tenant's must leave time to the cluster's.
        let of_tenant = if options.lane.is_none() { options.share(0.4) } else { options };
        let (mut draft, mut findings) = (None, Vec::new());
        for (of_owner, options) in [(PolicySet::of_tenant as OfOwner, &of_tenant), (PolicySet::of_cluster, &options)] {
            draft = Evaluation { options, ..evaluation }.mutate_in_order(of_owner, draft, &mut findings).await;
        }
        let mut draft = draft.filter(Draft::is_changed);
        let patched = draft.as_mut().filter(|_| set.edit_count() > 0).and_then(|draft| draft.review().ok());
        let evaluation_of_edits = Evaluation { review: patched.as_ref().unwrap_or(evaluation.review), ..evaluation };
        let of_edits = evaluation_of_edits.apply_edits().await.unwrap_or_else(|(policy, failure)| {
            findings.push(evaluation_of_edits.failure_of(policy, failure));
            Patch::default()
        });
        let Some(draft) = draft else { return (of_edits, findings) };
        let patch = draft.into_patch(&of_edits).unwrap_or_else(|failure| {
            fail_applied(&mut findings, &failure);
            Patch::default()
        });
        (patch, findings)
    }
}

impl Evaluation<'_> {
    /// Runs one owner's mutating guests by name. There is no draft until a mutator has matched.
    async fn mutate_in_order(
        self,
        of_owner: OfOwner,
        draft: Option<Draft>,
        findings: &mut Vec<Finding>,
    ) -> Option<Draft> {
        let queue = self.mutators(of_owner, draft.as_ref().and_then(Draft::as_last_matched));
        // The API server refuses most changes to a Pod, so a patch would keep an older one from being deleted.
        if queue.is_empty() || draft.is_none() && self.review.is_cleanup() {
            return draft;
        }
        let draft = draft.unwrap_or_else(|| Draft::of(self.review.clone()));
        // Boxed, since its state is large and most requests have no mutator.
        match Box::pin(self.run_in_order(of_owner, Chain::new(self, draft, queue), findings)).await {
            Ok(draft) => Some(draft),
            // The draft was lost with a thread.
            Err(failure) => {
                fail_applied(findings, &failure);
                findings.extend(
                    self.mutators(of_owner, None).iter().map(|one| self.failure_of(&one.policy, failure.clone())),
                );
                None
            }
        }
    }

    async fn run_in_order(
        self,
        of_owner: OfOwner,
        chain: Chain,
        findings: &mut Vec<Finding>,
    ) -> Result<Draft, Failure> {
        let mut chain = self.run_chain(chain, Some(of_owner)).await?;
        // A `dryrun` mutator is shown the object as it was at its place, but holds up nobody.
        for (review, queue) in std::mem::take(&mut chain.dry_runs) {
            let dry_run = self.run_chain(Chain::of_dry_runs(self, Draft::of(review), queue), None).await?;
            chain.outcomes.extend(dry_run.outcomes);
        }
        findings.extend(chain.outcomes.into_iter().map(|outcome| outcome.into_finding(self)));
        Ok(chain.draft)
    }

    /// Takes as few turns as it can. With `of_owner`, it matches the mutators again after a patch that may change that.
    async fn run_chain(self, mut chain: Chain, of_owner: Option<OfOwner>) -> Result<Chain, Failure> {
        let Self { evaluator, review, .. } = self;
        while let Some((owner, work, deadline)) = chain.next_turn() {
            let turn = match evaluator.0.scheduler.turn_before(deadline, work, &owner, review.namespace()).await {
                Ok(turn) => turn,
                Err(failure) => {
                    chain.job().into_iter().for_each(|job| job.fail(failure.clone()));
                    continue;
                }
            };
            let is_tenants = owner != Owner::Cluster;
            let pause;
            (pause, chain) = turn.run(move || (chain.run(&owner, work, deadline), chain)).await?;
            match pause {
                Pause::Turn => {}
                Pause::Lookups => {
                    if let Some(job) = chain.job() {
                        evaluator.fetch(job, self.call_context()).await;
                    }
                }
                Pause::Match(pending) => {
                    let dodged = is_tenants.then(|| self.dodged_by(&pending.review)).flatten();
                    let policy = pending.policy().clone();
                    let is_applied = chain.settle_match(*pending, dodged.map(|dodged| Failure::Dodge(dodged.into())));
                    if let Some(of_owner) = of_owner.filter(|_| is_applied) {
                        chain.queue = self.mutators(of_owner, chain.draft.as_last_matched());
                        chain.queue.retain(|later| later.policy.id() > policy.id());
                    }
                }
            }
        }
        Ok(chain)
    }

    /// The mutators that match the object as it came in, or as it is by now.
    fn mutators(self, of_owner: OfOwner, patched: Option<&Review>) -> VecDeque<Mutator> {
        let matched =
            patched.into_iter().chain([self.review]).flat_map(|review| of_owner(self.set, review, self.options));
        let by_name: BTreeMap<&Id, _> =
            matched.filter(|one| one.policy.mutates()).map(|one| (one.policy.id(), one)).collect();
        by_name.into_values().map(|matched| Mutator::new(self, matched)).collect()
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

/// For patches that were applied, and then lost.
fn fail_applied(findings: &mut [Finding], failure: &Failure) {
    for finding in findings {
        if finding.patched.take_if(|patched| patched.is_applied).is_some() {
            finding.error = Some(failure.clone());
        }
    }
}

/// None only for an object that is too deep to be read, which no file holds.
fn with_patch(review: &Review, patch: &Patch) -> Option<Value> {
    let mut object = review.object_value().ok()?;
    json_patch::patch_unsafe(&mut object, patch).ok()?;
    Some(object)
}
