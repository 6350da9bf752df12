//! What is remembered about one object between reconciles, and whether it needs a step now.

use std::sync::Arc;

use kube::api::ApiResource;
use tokio::time::Instant;
use witgate_api::{model::Upkeep, resources::Ownership};
use witgate_cluster::{Moment, Watch};

use super::{ReconcileResult, SubjectContext};
use crate::{
    Desired, Digest, Grant, Problem, Reason, Record,
    form::Observed,
    plan::{Cached, Step, inferred_origin, step},
    record::short_uid,
    retry::{Repairs, retry_delay},
};

#[derive(Default)]
pub(super) struct ObjectState {
    watch: Option<Arc<Watch<Observed>>>,
    /// How often in a row the kind could not be watched.
    watch_failures: u32,
    pub(super) written: Option<Moment>,
    pub(super) repairs: Repairs,
    /// What the last repair undid.
    pub(super) undone: Option<String>,
    pub(super) failed: Option<Box<Failed>>,
}

/// A failed write is tried again only when it is due, or when the desired or the live object has changed.
pub(super) struct Failed {
    pub(super) problem: Problem,
    pub(super) attempt: (Digest, Cached),
    pub(super) count: u32,
    pub(super) due: Instant,
}

/// A step that is due.
pub(super) struct DueStep {
    pub(super) step: Step,
    pub(super) cached: Cached,
    pub(super) resource: ApiResource,
}

impl ObjectState {
    /// Why the last attempt failed, if it did.
    pub(super) fn failure(&self) -> Option<Reason> {
        self.failed.as_ref().map(|failed| failed.problem.reason)
    }

    /// The step to take now, if any. Whatever keeps the object from being in place is added to `result`.
    pub(super) async fn plan(
        &mut self,
        context: SubjectContext<'_>,
        desired: &Desired,
        record: &mut Record,
        result: &mut ReconcileResult,
    ) -> Option<DueStep> {
        let (cached, resource) = match self.read_cache(context, desired).await {
            Ok(found) => found,
            Err(problem) => {
                // This costs no request while a watch is failing, and at most one for each missing API version.
                result.retry_after(problem, self.watch_failures);
                self.watch_failures = self.watch_failures.saturating_add(1);
                return None;
            }
        };
        self.watch_failures = 0;
        let step = step(desired, record, &cached);
        let now = Instant::now();
        if let Some((digest, message)) = record.invalid.as_deref().filter(|_| self.failed.is_none()) {
            let problem = Problem { message: message.clone(), ..desired.name_in(Problem::new(Reason::Invalid, "")) };
            let due = now + retry_delay(Reason::Invalid, 0);
            self.failed = Some(Box::new(Failed { problem, attempt: (*digest, cached.clone()), count: 0, due }));
        }
        if step == Step::Wait {
            let message = "it does not exist yet; its fields are set once it does";
            result.problems.push(desired.name_in(Problem::new(Reason::Waiting, message)));
            return None;
        }
        if step == Step::InPlace {
            confirm(context, record, &cached);
            self.failed = None;
            self.report_conflict(context.upkeep, desired, self.repairs.contested_until(now), result);
            return None;
        }
        let waits =
            |failed: &&Failed| now < failed.due && failed.attempt.0 == desired.digest && failed.attempt.1 == cached;
        if let Some(failed) = self.failed.as_deref().filter(waits) {
            result.problems.push(failed.problem.clone());
            result.retry_at(failed.due);
            return None;
        }
        if let Some(due) = self.repairs.wait_until(now).filter(|_| step == Step::Repair) {
            if let Some(failed) = &self.failed {
                result.problems.push(failed.problem.clone());
            }
            self.report_conflict(context.upkeep, desired, Some(due), result);
            return None;
        }
        Some(DueStep { step, cached, resource })
    }

    async fn read_cache(
        &mut self,
        context: SubjectContext<'_>,
        desired: &Desired,
    ) -> Result<(Cached, ApiResource), Problem> {
        let cluster = &context.reconciler.cluster;
        let resource = cluster.resolve(&desired.api_version, &desired.key.kind).await;
        let resource = resource.map_err(|error| desired.kind_not_found(error))?;
        if resource.namespaced != desired.key.namespace.is_some() {
            let message = "it was generated before the scope of its kind was known";
            return Err(desired.name_in(Problem::new(Reason::MissingKind, message)));
        }
        let watch = self.watch.insert(match desired.ownership {
            Ownership::Objects => context.reconciler.watch(context.writer, &resource.api),
            Ownership::Fields => context.reconciler.watch_all(context.writer, &resource.api),
            Ownership::Once => return Ok((Cached::Absent, resource.api)),
        });
        if let Err(problem) = watch.synced().await.map_err(Problem::from) {
            if problem.reason == Reason::MissingKind {
                cluster.forget(&desired.api_version);
            }
            let grant = Grant::new(&resource.api, Grant::verbs_for(desired.ownership));
            return Err(desired.name_in(problem.needing(grant)));
        }
        if self.written.is_some_and(|written| !watch.has_seen(written)) {
            return Ok((Cached::Behind, resource.api));
        }
        let observed = watch.get(desired.key.namespace.as_deref(), &desired.key.name);
        Ok((observed.map_or(Cached::Absent, |observed| Cached::Present(observed.seen_by(desired))), resource.api))
    }

    pub(super) fn report_conflict(
        &self,
        upkeep: &Upkeep,
        desired: &Desired,
        until: Option<Instant>,
        result: &mut ReconcileResult,
    ) {
        let Some(until) = until else { return };
        result.retry_at(until);
        let Some(undone) = &self.undone else { return };
        let other_fix = if desired.ownership.is_objects() {
            &format!("list the fields in {}", upkeep.names.ignore)
        } else {
            "drop the fields"
        };
        let message = format!("{undone}, so repairs are slowed; stop that writer, or {other_fix}");
        result.problems.push(desired.name_in(Problem::new(Reason::Contested, message)));
    }
}

/// Completes the record of an object that is in place.
fn confirm(context: SubjectContext, record: &mut Record, cached: &Cached) {
    match (record.ownership, cached) {
        (Ownership::Objects, Cached::Present(observed)) => {
            record.origin.get_or_insert_with(|| inferred_origin(&record.key, observed.authorship, context.upkeep));
            record.scope = record.scope.take().or_else(|| context.reconciler.scope_of(&record.key));
        }
        (Ownership::Once, _) => record.scope = Some(short_uid(context.subject_uid)),
        _ => {}
    }
    record.unconfirmed = false;
}
