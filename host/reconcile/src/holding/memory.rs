//! What is remembered about one object between passes, and whether it needs a step now.

use std::sync::Arc;

use tokio::time::Instant;
use witgate_cluster::{Moment, Watch};

use super::{Outcome, Pass};
use crate::{
    Desired, Digest, Grant, Problem, Reason, Record,
    form::Observed,
    pace::{Repairs, retry_delay},
    plan::{Seen, Step, step},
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

impl Memory {
    /// The step to take now, if any. Whatever keeps the object from being in place is added to `outcome`.
    pub(super) async fn plan(
        &mut self,
        pass: Pass<'_>,
        desired: &Desired,
        record: &Record,
        outcome: &mut Outcome,
    ) -> Option<(Step, Seen)> {
        let seen = match self.look(pass, desired).await {
            Ok(seen) => seen,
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
        if let Some((digest, message)) = record.invalid.as_ref().filter(|_| self.failed.is_none()) {
            let problem = Problem { message: message.clone(), ..desired.blame(Problem::new(Reason::Invalid, "")) };
            let due = now + retry_delay(Reason::Invalid, 0);
            self.failed = Some(Box::new(Failed { problem, attempt: (*digest, seen.clone()), count: 0, due }));
        }
        if step == Step::Rest {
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
        Some((step, seen))
    }

    async fn look(&mut self, pass: Pass<'_>, desired: &Desired) -> Result<Seen, Problem> {
        let cluster = &pass.reconciler.cluster;
        let resource = cluster.resolve(&desired.api_version, &desired.key.kind).await;
        let resource = resource.map_err(|error| desired.blame_kind(error.into()))?;
        if resource.namespaced != desired.key.namespace.is_some() {
            let message = "it was generated before the scope of its kind was known";
            return Err(desired.blame(Problem::new(Reason::MissingKind, message)));
        }
        let watch = self.watch.insert(pass.reconciler.watch(pass.writer, &resource.api));
        if let Err(problem) = watch.synced().await.map_err(Problem::from) {
            if problem.reason == Reason::MissingKind {
                cluster.forget(&desired.api_version);
            }
            return Err(desired.blame(problem.needing(Grant::new(&resource.api, Grant::KEEP))));
        }
        if self.written.is_some_and(|written| !watch.has_seen(written)) {
            return Ok(Seen::Behind);
        }
        Ok(watch.get(desired.key.namespace.as_deref(), &desired.key.name).map_or(Seen::Absent, Seen::Present))
    }

    pub(super) fn report_fight(&self, desired: &Desired, until: Option<Instant>, outcome: &mut Outcome) {
        let Some(until) = until else { return };
        outcome.retry_at(until);
        outcome.problems.extend(self.undone.as_ref().map(|undone| {
            let message =
                format!("{undone}, so repairs are slowed; stop that writer, or list the fields in spec.ignore");
            desired.blame(Problem::new(Reason::Contested, message))
        }));
    }
}
