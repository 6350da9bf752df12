//! What is remembered about one object between passes, and whether it needs a step now.

use std::sync::Arc;

use kube::api::ApiResource;
use tokio::time::Instant;
use witgate_api::resources::Ownership;
use witgate_cluster::{Moment, Watch};

use super::{Outcome, Pass};
use crate::{
    Desired, Digest, Grant, Problem, Reason, Record,
    form::Observed,
    pace::{Repairs, retry_delay},
    plan::{Seen, Step, inferred_origin, step},
    record::short,
};

#[derive(Default)]
pub(super) struct Memory {
    pub(super) watch: Option<Arc<Watch<Observed>>>,
    /// How often in a row the kind could not be watched.
    unwatched: u32,
    pub(super) written: Option<Moment>,
    pub(super) repairs: Repairs,
    /// What the last repair undid.
    pub(super) undone: Option<String>,
    pub(super) failed: Option<Box<Failed>>,
}

/// A failure is tried again only when its time has come, or when either side has changed.
pub(super) struct Failed {
    pub(super) problem: Problem,
    pub(super) attempt: (Digest, Seen),
    pub(super) count: u32,
    pub(super) due: Instant,
}

/// A step that is due.
pub(super) struct Task {
    pub(super) step: Step,
    pub(super) seen: Seen,
    pub(super) resource: ApiResource,
}

impl Memory {
    /// Why the last attempt failed, if it did.
    pub(super) fn failure(&self) -> Option<Reason> {
        self.failed.as_ref().map(|failed| failed.problem.reason)
    }

    /// The step to take now, if any. Whatever keeps the object from being in place is added to `outcome`.
    pub(super) async fn plan(
        &mut self,
        pass: Pass<'_>,
        desired: &Desired,
        record: &mut Record,
        outcome: &mut Outcome,
    ) -> Option<Task> {
        let (seen, resource) = match self.look(pass, desired).await {
            Ok(found) => found,
            Err(problem) => {
                // This costs no request while a watch is failing, and at most one for each missing API version.
                outcome.retry_at(Instant::now() + retry_delay(problem.reason, self.unwatched));
                self.unwatched = self.unwatched.saturating_add(1);
                outcome.problems.push(problem);
                return None;
            }
        };
        self.unwatched = 0;
        let (step, now) = (step(desired, record, &seen), Instant::now());
        if let Some((digest, message)) = record.invalid.as_deref().filter(|_| self.failed.is_none()) {
            let problem = Problem { message: message.clone(), ..desired.blame(Problem::new(Reason::Invalid, "")) };
            let due = now + retry_delay(Reason::Invalid, 0);
            self.failed = Some(Box::new(Failed { problem, attempt: (*digest, seen.clone()), count: 0, due }));
        }
        if step == Step::Wait {
            let message = "it does not exist yet; its fields are set once it does";
            outcome.problems.push(desired.blame(Problem::new(Reason::Waiting, message)));
            return None;
        }
        if step == Step::Rest {
            confirm(pass, record, &seen);
            self.failed = None;
            self.report_fight(desired, self.repairs.contested_until(now), outcome);
            return None;
        }
        let waits =
            |failed: &&Failed| now < failed.due && failed.attempt.0 == desired.digest && failed.attempt.1 == seen;
        if let Some(failed) = self.failed.as_deref().filter(waits) {
            outcome.problems.push(failed.problem.clone());
            outcome.retry_at(failed.due);
            return None;
        }
        if let Some(due) = self.repairs.wait_until(now).filter(|_| step == Step::Repair) {
            outcome.problems.extend(self.failed.as_ref().map(|failed| failed.problem.clone()));
            self.report_fight(desired, Some(due), outcome);
            return None;
        }
        Some(Task { step, seen, resource })
    }

    async fn look(&mut self, pass: Pass<'_>, desired: &Desired) -> Result<(Seen, ApiResource), Problem> {
        let cluster = &pass.reconciler.cluster;
        let resource = cluster.resolve(&desired.api_version, &desired.key.kind).await;
        let resource = resource.map_err(|error| desired.blame_kind(error.into()))?;
        if resource.namespaced != desired.key.namespace.is_some() {
            let message = "it was generated before the scope of its kind was known";
            return Err(desired.blame(Problem::new(Reason::MissingKind, message)));
        }
        let watch = self.watch.insert(match desired.ownership {
            Ownership::Objects => pass.reconciler.watch(pass.writer, &resource.api),
            Ownership::Fields => pass.reconciler.watch_all(pass.writer, &resource.api),
            Ownership::Once => return Ok((Seen::Absent, resource.api)),
        });
        if let Err(problem) = watch.synced().await.map_err(Problem::from) {
            if problem.reason == Reason::MissingKind {
                cluster.forget(&desired.api_version);
            }
            return Err(desired.blame(problem.needing(Grant::new(&resource.api, Grant::verbs_for(desired.ownership)))));
        }
        if self.written.is_some_and(|written| !watch.has_seen(written)) {
            return Ok((Seen::Behind, resource.api));
        }
        let observed = watch.get(desired.key.namespace.as_deref(), &desired.key.name);
        Ok((observed.map_or(Seen::Absent, |observed| Seen::Present(observed.seen_by(desired))), resource.api))
    }

    pub(super) fn report_fight(&self, desired: &Desired, until: Option<Instant>, outcome: &mut Outcome) {
        let Some(until) = until else { return };
        outcome.retry_at(until);
        outcome.problems.extend(self.undone.as_ref().map(|undone| {
            let other_fix =
                if desired.ownership.is_objects() { "list the fields in spec.ignore" } else { "drop the fields" };
            let message = format!("{undone}, so repairs are slowed; stop that writer, or {other_fix}");
            desired.blame(Problem::new(Reason::Contested, message))
        }));
    }
}

/// Completes the record of an object that is in place.
fn confirm(pass: Pass, record: &mut Record, seen: &Seen) {
    match (record.ownership, seen) {
        (Ownership::Objects, Seen::Present(observed)) => {
            record.origin.get_or_insert_with(|| inferred_origin(&record.key, observed.authorship, pass.upkeep));
            record.scope = record.scope.take().or_else(|| pass.reconciler.scope_of(&record.key));
        }
        (Ownership::Once, _) => record.scope = Some(short(pass.subject_uid)),
        _ => {}
    }
    record.unconfirmed = false;
}
