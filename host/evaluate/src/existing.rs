//! Updates that are denied only for the violations that they add.

use std::collections::VecDeque;

use serde_json::Value;
use witgate_api::resources::Operation;
use witgate_semantics::kubernetes::{CONTROLLER_MANAGER, CONTROLLER_PREFIX, is_controller};

use crate::{Finding, LoadedPolicy, Review, validate::Evaluation};

impl Review {
    /// Whether the Deployment controller is resizing one of its ReplicaSets, which is how a Deployment is scaled.
    fn is_rollout_step(&self) -> bool {
        self.operation() == Operation::Update
            && (self.group(), self.kind()) == ("apps", "ReplicaSet")
            && is_controller(self.user(), "deployment-controller")
    }

    /// Whether it makes a ReplicaSet of a Deployment smaller.
    pub(crate) fn is_scaling_down(&self) -> bool {
        self.is_rollout_step() && matches!(self.replicas(), [old, new] if new < old)
    }

    fn is_of_terminating_object(&self) -> bool {
        self.request.old_object.as_ref().is_some_and(|stored| stored.is_terminating)
    }

    /// Whether it changes only finalizers and owners, on a terminating object or as a controller of the control plane.
    /// Deletions and Jobs cannot end without such updates.
    pub(crate) fn is_cleanup(&self) -> bool {
        let is_by_controller = self.user() == CONTROLLER_MANAGER || self.user().starts_with(CONTROLLER_PREFIX);
        if self.operation() != Operation::Update || !(is_by_controller || self.is_of_terminating_object()) {
            return false;
        }
        let content = |json: &str| {
            let mut object: Value = serde_json::from_str(json).ok()?;
            let metadata = object.get_mut("metadata")?.as_object_mut()?;
            for field in ["finalizers", "ownerReferences", "managedFields", "resourceVersion", "generation"] {
                metadata.remove(field);
            }
            Some(object)
        };
        let mut contents = self.objects().map(|object| content(&object.json));
        matches!((contents.next(), contents.next()), (Some(Some(new)), Some(Some(old))) if new == old)
    }
}

impl Evaluation<'_> {
    /// Takes out of `findings` the violations that the stored object has already, where those must not block the
    /// update. A failure stays, since it may hide a new violation.
    pub(crate) async fn drop_existing_violations(self, findings: &mut Vec<Finding>) {
        let Self { set, review, options, .. } = self;
        let is_cleanup = review.is_cleanup();
        let is_scaling = review.stands_for_scale() || review.is_rollout_step();
        let is_tolerant = |policy: &LoadedPolicy| {
            let is_waived_workload = || {
                let mut waivers = set.waivers_of(policy.id()).iter();
                waivers.any(|waiver| waiver.covers_workloads_of(policy, review, options.now))
            };
            let may_stay = || (is_scaling || review.is_of_terminating_object()) && judges_only_the_object(policy);
            policy.policy().conventions.tolerates_existing_violations && (is_cleanup || may_stay())
                || is_waived_workload()
        };
        let mut tolerant: Vec<_> = findings
            .iter_mut()
            .filter(|finding| finding.has_unwaived_violations() && is_tolerant(&finding.policy))
            .collect();
        let Some(unchanged) = review.unchanged().filter(|_| !tolerant.is_empty()) else { return };

        // A violation is the object's own only if it does not depend on who asks.
        let mut baselines = vec![if is_cleanup { unchanged } else { unchanged.without_user() }];
        // A message need not hold the count, so a workload that is too large would otherwise be free to grow.
        if is_scaling && let Some(smallest) = baselines[0].with_one_replica() {
            baselines.push(smallest);
        }
        let mut existing: Vec<_> = tolerant.iter().map(|finding| messages_of(finding)).collect();
        for baseline in &baselines {
            let before = Evaluation { review: baseline, ..self }.all_findings().await;
            for (finding, existing) in tolerant.iter().zip(&mut existing) {
                let earlier = before.iter().find(|earlier| earlier.is_of_same_policy(finding));
                let mut earlier = earlier.map(messages_of).unwrap_or_default();
                existing.retain(|message| take(&mut earlier, message));
            }
        }
        for (finding, mut existing) in tolerant.iter_mut().zip(existing) {
            finding.violations.retain(|violation| !take(&mut existing, &violation.message));
        }
        findings.retain(Finding::is_worth_keeping);
    }
}

/// A policy that leaves creations alone, or that reads the user, objects to the request and not to what is stored.
fn judges_only_the_object(policy: &LoadedPolicy) -> bool {
    Operation::Create.is_among(&policy.policy().matches.operations) && !policy.source_mentions("userInfo")
}

/// The messages are in order, as the violations are.
fn messages_of(finding: &Finding) -> VecDeque<String> {
    finding.violations.iter().map(|violation| violation.message.clone()).collect()
}

/// Removes `message` from an ordered list, with all that precedes it, and says whether it was there.
fn take(messages: &mut VecDeque<String>, message: &str) -> bool {
    while messages.pop_front_if(|first| first.as_str() < message).is_some() {}
    messages.pop_front_if(|first| first == message).is_some()
}
