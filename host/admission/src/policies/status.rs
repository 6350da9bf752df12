//! What a policy's status says.

use witgate_api::{
    model::Policy,
    resources::{KindSelector, PolicyFailure, PolicyStatus},
};
use witgate_evaluate::Gap;
use witgate_reconcile::ready;

use super::slot::Slot;
use crate::{Covered, Obstacle, Obstacles, Setup};

pub(super) struct Judge<'a> {
    setup: &'a Setup,
    covered: Covered<'a>,
}

/// Why a policy sees less than it asks for.
pub(crate) struct Shortfall {
    reason: &'static str,
    pub(crate) message: String,
    sees_nothing: bool,
}

impl<'a> Judge<'a> {
    pub(super) fn new(setup: &'a Setup) -> Self {
        Self { setup, covered: Covered::new(setup.coverage.borrow().clone(), setup.services.evaluator.inventory()) }
    }

    /// When this changes, so may any status.
    pub(super) fn obstacles(&self) -> (Obstacles, bool) {
        (self.covered.coverage.obstacles.clone(), self.covered.coverage.set.is_some())
    }

    /// `None` while a pull, a load or the webhook rules are still to come.
    pub(super) fn status(&self, slot: &Slot) -> Option<PolicyStatus> {
        if slot.is_pulling() || slot.next(true).is_some() {
            return None;
        }
        let obstacle = slot.serving().map_or(Some(Ok(())), |policy| self.covered.of(policy))?.err();
        let stored = &slot.stored.status;
        let active = match &slot.in_force {
            Some(revision) => Some(revision.active().ok()?),
            // It may load again once its chunks are back.
            None => stored.active.clone(),
        };
        let is_current = |failure: &PolicyFailure| {
            active
                .as_ref()
                .is_some_and(|active| (&active.digest, active.generation) == (&failure.digest, failure.generation))
        };
        let last_failure = stored.last_failure.clone().filter(is_current);
        let (holds, reason, message) = self.verdict(slot, obstacle)?;
        let conditions = vec![ready(slot.stored.metadata.generation, holds, reason, &message)];
        Some(PolicyStatus { conditions, active, last_failure })
    }

    fn verdict(&self, slot: &Slot, obstacle: Option<Obstacle>) -> Option<(bool, &'static str, String)> {
        if let Some(problem) = slot.problem() {
            let meanwhile = match (&slot.in_force, slot.serving()) {
                (Some(revision), _) => format!("The last good revision, {}, stays in force.", revision.loaded.digest()),
                (None, Some(_)) => "Until then, the policy fails on every request that it matches.".to_owned(),
                (None, None) => "The policy is not in force.".to_owned(),
            };
            return Some((false, problem.reason, format!("{}. {meanwhile}", problem.message.trim_end_matches('.'))));
        }
        let loaded = &slot.in_force.as_ref()?.loaded;
        let gap = self.setup.services.evaluator.inventory().gap(loaded).map(|gap| Shortfall {
            reason: "NotSynced",
            message: gap.to_string(),
            sees_nothing: !matches!(gap, Gap::Unsynced(_)),
        });
        Some(match (obstacle, shortfall(loaded.policy(), self.setup).or(gap)) {
            (Some(Obstacle { reason, message }), _) => (false, reason, message),
            (_, Some(Shortfall { reason, message, sees_nothing: true })) => (false, reason, message),
            (_, Some(Shortfall { message, .. })) => {
                (true, "InForce", format!("{} is in force, but {message}", loaded.digest()))
            }
            (_, None) => (true, "InForce", format!("{} is in force", loaded.digest())),
        })
    }
}

pub(crate) fn shortfall(policy: &Policy, setup: &Setup) -> Option<Shortfall> {
    let namespace = policy.id.namespace.as_ref()?;
    if setup.services.exempt_namespaces.contains(namespace) {
        let message =
            format!("the namespace {namespace} is exempt from all policies; the chart's values say which are");
        return Some(Shortfall { reason: "NamespaceExempt", message, sees_nothing: true });
    }
    let is_allowed = |wanted: &KindSelector| !setup.tenant_rules.narrow(std::slice::from_ref(wanted)).is_empty();
    let (allowed, refused): (Vec<_>, Vec<_>) = policy.matches.kinds.iter().flat_map(kind_by_kind).partition(is_allowed);
    let names: Vec<_> = refused.iter().map(describe).collect();
    let message = format!(
        "a tenant's policy is never asked about {}; the cluster's administrator lists the kinds in the chart's tenants.kinds",
        names.join(", ")
    );
    (!refused.is_empty()).then_some(Shortfall { reason: "KindNotAllowed", message, sees_nothing: allowed.is_empty() })
}

fn kind_by_kind(selector: &KindSelector) -> Vec<KindSelector> {
    let single = |kind: &String| KindSelector { api_groups: selector.api_groups.clone(), kinds: vec![kind.clone()] };
    if selector.kinds.is_empty() { vec![selector.clone()] } else { selector.kinds.iter().map(single).collect() }
}

fn describe(selector: &KindSelector) -> String {
    let kind = selector.kinds.first().map_or("*", String::as_str);
    match selector.api_groups.as_slice() {
        [] => kind.to_owned(),
        [core] if core.is_empty() => kind.to_owned(),
        groups => format!("{kind} in {}", groups.join(" or ")),
    }
}
