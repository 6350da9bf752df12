//! Updates that are denied only for the violations that they add.

use witgate_api::{model::Origin, resources::Operation};
use witgate_semantics::kubernetes::is_controller;

use crate::{Evaluator, Finding, Review, validate::Hearing};

impl Review {
    /// Whether the Deployment controller is resizing one of its ReplicaSets, which is how a Deployment is scaled.
    fn is_rollout_step(&self) -> bool {
        self.operation() == Operation::Update
            && (self.group(), self.kind()) == ("apps", "ReplicaSet")
            && is_controller(self.user(), "deployment-controller")
    }

    /// Whether witgate's own policies let it pass unjudged, so that scaling down takes effect.
    pub(crate) fn is_scaling_down(&self) -> bool {
        self.is_rollout_step() && matches!(self.replicas(), [old, new] if new < old)
    }
}

impl Evaluator {
    /// Takes out of `findings` the violations that the stored object has already, where those must not block the
    /// update. A failure stays, since it may hide a new violation.
    pub(crate) async fn drop_existing_violations(&self, hearing: Hearing<'_>, findings: &mut Vec<Finding>) {
        let Some(unchanged) = hearing.review.unchanged() else { return };
        let mut existing = self.all_findings(Hearing { review: &unchanged, ..hearing }).await;
        for finding in findings.iter_mut().filter(|finding| tolerates(hearing, finding)) {
            let Some(position) = existing.iter().position(|before| before.is_of_same_policy(finding)) else { continue };
            let mut before = existing.remove(position).violations;
            // Both lists are ordered by message. Each old violation cancels one new one.
            before.reverse();
            finding.violations.retain(|violation| {
                while before.pop_if(|old| old.message < violation.message).is_some() {}
                before.pop_if(|old| old.message == violation.message).is_none()
            });
        }
        findings.retain(Finding::is_worth_keeping);
    }
}

/// Whether the violations of `finding` count only if the stored object lacks them.
pub(crate) fn tolerates(Hearing { set, review, pass, .. }: Hearing<'_>, finding: &Finding) -> bool {
    if review.operation() != Operation::Update || finding.violations.is_empty() || finding.waiver.is_some() {
        return false;
    }
    let is_terminating = review.old_object.as_ref().is_some_and(|stored| stored.is_terminating);
    let is_scaling = review.stands_for_scale() || review.is_rollout_step();
    finding.policy.policy().origin == Origin::Witgate && (is_terminating || is_scaling)
        || set.waivers_of(finding.policy.id()).iter().any(|waiver| waiver.covers_workloads_of(review, pass.now))
}
