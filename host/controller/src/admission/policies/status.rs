//! What a policy's status says.

use witgate_api::resources::{ActivePolicy, PolicyFailure, PolicySpec, PolicyStatus};
use witgate_evaluate::{Defects, Gap, LoadedPolicy};
use witgate_reconcile::ready;

use super::{accounts::Accounts, state::PolicyState};
use crate::{
    Services,
    admission::{Covered, Obstacle},
    revision::Revision,
};

pub(super) struct StatusBuilder<'a> {
    services: &'a Services,
    accounts: &'a Accounts,
    pub(super) covered: Covered<'a>,
}

impl<'a> StatusBuilder<'a> {
    pub(super) fn new(services: &'a Services, accounts: &'a Accounts) -> Self {
        Self { services, accounts, covered: Covered::new(services) }
    }

    /// `None` while a pull, a load or the webhook rules are still to come.
    pub(super) fn status(&self, state: &PolicyState) -> Option<PolicyStatus> {
        if state.is_pulling() || state.next(true).is_some() {
            return None;
        }
        let obstacle = state.serving().map_or(Some(Ok(())), |policy| self.covered.of(policy))?.err();
        let stored = &state.stored.status;
        let active = match state.revisions.in_force().zip(state.loaded()) {
            Some((revision, loaded)) => Some(active(revision, loaded).ok()?),
            // The revision may load again once its chunks are back.
            None => stored.active.clone(),
        };
        let is_current = |failure: &PolicyFailure| {
            active
                .as_ref()
                .is_some_and(|active| (&active.digest, active.generation) == (&failure.digest, failure.generation))
        };
        let last_failure = stored.last_failure.clone().filter(is_current);
        let generation = state.stored.metadata.generation;
        let (condition, has_warnings) = match self.readiness(state, obstacle)? {
            Ok(warnings) => {
                let message = format!("{} is in force{warnings}", state.loaded()?.digest());
                (ready(generation, true, "InForce", &message), !warnings.is_empty())
            }
            Err(Obstacle { reason, message }) => (ready(generation, false, reason, &message), false),
        };
        Some(PolicyStatus { conditions: vec![condition], active, last_failure, has_warnings })
    }

    /// For a policy that is in force, the clauses that qualify this.
    fn readiness(&self, state: &PolicyState, obstacle: Option<Obstacle>) -> Option<Result<String, Obstacle>> {
        if let Some(problem) = state.revisions.failure() {
            let meanwhile = match (state.loaded(), state.serving()) {
                (Some(loaded), _) => format!("The last good revision, {}, stays in force.", loaded.digest()),
                (None, Some(_)) => "Until then, the policy fails on every request that it matches.".to_owned(),
                (None, None) => "The policy is not in force.".to_owned(),
            };
            let message = format!("{}. {meanwhile}", problem.message.trim_end_matches('.'));
            return Some(Err(Obstacle { reason: problem.reason, message }));
        }
        let loaded = state.loaded()?;
        if let Some(obstacle) = obstacle {
            return Some(Err(obstacle));
        }
        let account = state.account(&self.services.namespace);
        let has_account = account.map_or(Some(true), |account| self.accounts.has(&account))?;
        let defects = Defects::of_policy(loaded, self.covered.coverage.facts.as_ref()?, has_account);
        let gap = self.services.evaluator.synced_data().gap(loaded);
        let caveat = self.covered.coverage.obstacles.narrowed.caveats.get(loaded.id());
        let caveat = caveat.map(|caveat| format!(", though {caveat}")).unwrap_or_default();
        Some(match (defects.not_ready, gap) {
            (Some(reason), _) => Err(Obstacle { reason, message: defects.to_string() }),
            (None, Some(gap @ Gap::Unsynced(_))) if defects.warnings.is_empty() => Ok(format!("{caveat}, but {gap}")),
            (None, Some(gap @ Gap::Unsynced(_))) => Ok(format!("{caveat}, but {gap}. {defects}")),
            (None, Some(gap)) => Err(Obstacle { reason: "NotSynced", message: gap.to_string() }),
            (None, None) if defects.warnings.is_empty() => Ok(caveat),
            (None, None) => Ok(format!("{caveat}, but {defects}")),
        })
    }
}

fn active(revision: &Revision<PolicySpec>, loaded: &LoadedPolicy) -> serde_json::Result<ActivePolicy> {
    Ok(ActivePolicy {
        digest: loaded.digest().to_owned(),
        generation: revision.generation,
        spec: ActivePolicy::write_spec(&revision.spec)?,
        module: revision.module.clone(),
        receipt: revision.receipt.clone(),
        kinds: loaded.policy().matches.kinds.clone(),
        mutates: loaded.mutates(),
    })
}
