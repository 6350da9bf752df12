//! Violations that are not new: the stored object has them, or the workload's [baseline](crate::baseline) lists them.
//!
//! They are compared one by one, by their messages. A failure is never among them, since it may hide a new violation.

use std::sync::Arc;

use serde_json::Value;
use witgate_api::{
    model::Point,
    resources::{Action, Operation},
};
use witgate_semantics::kubernetes::{CONTROLLER_MANAGER, CONTROLLER_PREFIX, is_controller};

use crate::{Finding, LoadedPolicy, Review, Waiver, baseline::Multiset, finding::is_cel_error, validate::Evaluation};

/// A finding of an update whose old violations need not block it.
struct Tolerated {
    position: usize,
    /// The messages that may be old, narrowed down by each view of the stored object.
    messages: Multiset,
    /// Whether only `existingViolations: Allow` speaks for them.
    is_by_option: bool,
}

impl Evaluation<'_> {
    /// Whether `existingViolations: Allow` would change what the finding leads to.
    pub(crate) fn may_tolerate(self, finding: &Finding) -> bool {
        finding.policy.policy().rollout.allows_existing()
            && self.options.point != Point::Audit
            && finding.leads_to(Action::Deny, self.options.point)
    }

    /// Takes the chosen violations out of a finding. Under `existingViolations: Allow` they stay, as warnings.
    pub(crate) fn tolerate(self, findings: &mut Vec<Finding>, position: usize, mut is_old: impl FnMut(&str) -> bool) {
        let finding = &mut findings[position];
        if self.may_tolerate(finding) {
            let old = finding.split_off(is_old);
            findings.extend(old.map(|old| Finding { is_existing: true, ..old }));
        } else {
            finding.violations.retain(|violation| !is_old(&violation.message));
        }
    }

    /// Tolerates the violations that the stored object has already, where those must not block the update.
    pub(crate) async fn tolerate_stored_violations(self, findings: &mut Vec<Finding>) {
        let review = self.review;
        let is_cleanup = review.is_cleanup();
        let tolerated = findings.iter().enumerate().filter_map(|(at, one)| self.tolerated(at, one, is_cleanup));
        let mut tolerated: Vec<_> = tolerated.collect();
        let Some(stored) = review.request.old_object.as_ref().filter(|_| !tolerated.is_empty()) else { return };

        let mut unchanged = review.with_objects(Some(stored.clone()), Some(stored.clone()));
        if !is_cleanup {
            // A violation is the object's own only if it does not depend on who asks.
            Arc::make_mut(&mut unchanged.request.envelope).user_info = Default::default();
        }
        let any_by_option = tolerated.iter().any(|one| one.is_by_option);
        // A message need not hold the count, so a workload that is too large would otherwise be free to grow.
        let is_rise = any_by_option && matches!(review.replicas(), [old, new] if new > old);
        let smallest = if review.is_scaling() || is_rise { unchanged.with_one_replica() } else { None };
        // What a policy says only of updates, such as that there may be none, is about the request.
        let created = if any_by_option { unchanged.as_stored() } else { None };
        for (view, is_for_all) in [(Some(unchanged), true), (smallest, review.is_scaling()), (created, false)] {
            let Some(view) = &view else { continue };
            let before = Evaluation { review: view, ..self }.all_findings().await;
            for one in tolerated.iter_mut().filter(|one| is_for_all || one.is_by_option) {
                let earlier = || before.iter().filter(|earlier| earlier.is_of_same_policy(&findings[one.position]));
                let has_failed = earlier().any(|earlier| earlier.error.is_some());
                let messages = earlier().filter(|_| !has_failed).flat_map(|earlier| &earlier.violations);
                let messages = messages.map(|violation| violation.message.clone()).collect();
                one.messages = one.messages.intersection(&messages);
            }
        }
        for Tolerated { position, mut messages, .. } in tolerated {
            self.tolerate(findings, position, |message| messages.take(message));
        }
        findings.retain(Finding::is_worth_keeping);
    }

    fn tolerated(self, position: usize, finding: &Finding, is_cleanup: bool) -> Option<Tolerated> {
        let Self { set, review, options, .. } = self;
        let policy = &*finding.policy;
        if !finding.has_unwaived_violations() {
            return None;
        }
        let may_stay = || (review.is_scaling() || review.is_of_terminating_object()) && judges_only_the_object(policy);
        let is_needed = policy.policy().conventions.tolerates_existing_violations && (is_cleanup || may_stay());
        let covers = |waiver: &&Waiver| waiver.covers_workloads_of(policy, review, options.now);
        let waivers: Vec<_> = set.waivers_of(policy.id()).iter().filter(covers).collect();
        let is_whole = is_needed || waivers.iter().any(|waiver| waiver.is_whole());
        let is_by_option = !is_whole && self.may_tolerate(finding) && judges_only_the_object(policy);
        let may_be_old = |message: &&String| {
            is_whole
                || is_by_option && !is_cel_error(message)
                || waivers.iter().any(|waiver| waiver.covers_message(message))
        };
        let messages = finding.violations.iter().map(|violation| &violation.message);
        let messages: Multiset = messages.filter(may_be_old).cloned().collect();
        (!messages.is_empty()).then_some(Tolerated { position, messages, is_by_option })
    }
}

impl Review {
    /// Whether the Deployment controller is resizing one of its ReplicaSets, which is how a Deployment is scaled.
    fn is_rollout_step(&self) -> bool {
        self.operation() == Operation::Update
            && (self.group(), self.kind()) == ("apps", "ReplicaSet")
            && is_controller(self.user(), "deployment-controller")
    }

    fn is_scaling(&self) -> bool {
        self.stands_for_scale() || self.is_rollout_step()
    }

    fn is_by_controller(&self) -> bool {
        self.user() == CONTROLLER_MANAGER || self.user().starts_with(CONTROLLER_PREFIX)
    }

    /// Whether a controller of the control plane may be creating an object for a workload.
    pub(crate) fn is_made_by_controller(&self) -> bool {
        self.operation() == Operation::Create && self.is_by_controller() && self.may_have_workloads()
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
        if self.operation() != Operation::Update || !(self.is_by_controller() || self.is_of_terminating_object()) {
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

/// A policy that leaves creations alone, or that reads the user, objects to the request and not to what is stored.
pub(crate) fn judges_only_the_object(policy: &LoadedPolicy) -> bool {
    Operation::Create.is_among(&policy.policy().matches.operations)
        && !["userInfo", "authorizer"].into_iter().any(|name| policy.source_mentions(name))
}
