//! One object: whether it needs a step now, that step, and what came of it.

use std::sync::Arc;

use kube::api::ApiResource;
use serde_json::Value;
use tokio::time::Instant;
use witgate_api::{model::Upkeep, resources::Ownership};
use witgate_cluster::{Moment, Watch};
use witgate_semantics::kubernetes::text;

use super::{ReconcileResult, SubjectContext};
use crate::{
    Desired, Digest, FieldChange, Grant, MANAGED, Problem, Reason, Record,
    changes::{all_changes, changes, likely_manager},
    claims::Offer,
    form::Observed,
    plan::{Cached, Step, inferred_origin, origin_of_new, step},
    problem::Repairs,
    record::{Origin, short_uid},
    retry_delay,
    write::{Failure, Write},
};

/// What is remembered about one object between reconciles.
#[derive(Default)]
pub(super) struct ObjectState {
    watch: Option<Arc<Watch<Observed>>>,
    /// How often in a row the kind could not be watched.
    watch_failures: u32,
    written: Option<Moment>,
    repairs: Repairs,
    /// What the last repair undid.
    undone: Option<String>,
    pub(super) failed: Option<Box<Failed>>,
}

/// A failed write is tried again only when it is due, or when the desired or the live object has changed.
pub(super) struct Failed {
    problem: Problem,
    attempt: (Digest, Cached),
    count: u32,
    pub(super) due: Instant,
}

/// A step that is due.
pub(super) struct DueStep {
    pub(super) step: Step,
    cached: Cached,
    resource: ApiResource,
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
            if let Some(until) = self.repairs.contested_until(now) {
                self.report_conflict(context.upkeep, desired, until, result);
            }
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
            self.report_conflict(context.upkeep, desired, due, result);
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

    fn report_conflict(&self, upkeep: &Upkeep, desired: &Desired, until: Instant, result: &mut ReconcileResult) {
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

/// The limit for a message that is stored in the inventory.
const STORED_MESSAGE_BYTES: usize = 700;
const FIELDS_NAMED: usize = 5;
/// Templates that share an object all write it at the moment that it appears, so conflicts are normal.
const FIELD_WRITE_ATTEMPTS: usize = 4;

/// One object that needs requests.
pub(super) struct ObjectWriter<'a> {
    pub(super) context: SubjectContext<'a>,
    pub(super) records: &'a mut [Record],
    pub(super) index: usize,
    pub(super) state: &'a mut ObjectState,
    pub(super) may_create: bool,
    pub(super) result: &'a mut ReconcileResult,
}

impl ObjectWriter<'_> {
    pub(super) async fn execute(&mut self, desired: &Desired, due: DueStep, offer: Option<&Offer>) {
        let SubjectContext { reconciler, holder, writer, upkeep, .. } = self.context;
        let DueStep { step, cached, resource } = due;
        let mut write = Write {
            desired,
            owner: &holder.owner,
            upkeep,
            resource: &resource,
            client: &writer.account.client(),
            schemas: &reconciler.schemas,
            offer,
            origin: self.records[self.index].origin.unwrap_or(Origin::Unknown),
        };
        let done = match desired.ownership {
            Ownership::Objects => self.keep_object(&mut write, step).await,
            Ownership::Fields => self.keep_fields(&write, step).await,
            Ownership::Once => self.create_once(&write).await,
        };
        if done.as_ref().err().is_none_or(Failure::is_conflict)
            && let Some(until) = self.state.repairs.contested_until(Instant::now())
        {
            self.state.report_conflict(upkeep, desired, until, self.result);
        }
        let Err(failure) = done else {
            self.state.failed = None;
            return;
        };
        let mut problem = write.explain(failure);
        if problem.reason == Reason::Invalid {
            problem.message.truncate(problem.message.floor_char_boundary(STORED_MESSAGE_BYTES));
            self.records[self.index].invalid = Some(Box::new((desired.digest, problem.message.clone())));
        }
        let earlier = self.state.failed.as_ref().filter(|failed| failed.problem.reason == problem.reason);
        let count = earlier.map_or(0, |failed| failed.count.saturating_add(1));
        let due = Instant::now() + retry_delay(problem.reason, count);
        self.result.retry_at(due);
        self.result.problems.push(problem.clone());
        self.state.failed = Some(Box::new(Failed { problem, attempt: (desired.digest, cached), count, due }));
    }

    /// An object that already exists counts as created, since it belongs to the tenant either way.
    async fn create_once(&mut self, write: &Write<'_>) -> Result<(), Failure> {
        let _permit = self.context.writer.permits.acquire().await;
        let answer = match write.create().await {
            Err(failure) if failure.is_conflict() => Value::Null,
            answer => answer?,
        };
        let observed = Observed::of(&write.desired.key, &answer, &self.context.reconciler.digester);
        let record = &mut self.records[self.index];
        record.note_written(write.desired, observed);
        record.uid = None;
        record.scope = Some(short_uid(self.context.subject_uid));
        Ok(())
    }

    async fn keep_fields(&mut self, write: &Write<'_>, step: Step) -> Result<(), Failure> {
        for _ in 1..FIELD_WRITE_ATTEMPTS {
            match self.set_fields(write, step).await {
                Err(failure) if failure.is_conflict() => {}
                done => return done,
            }
        }
        self.set_fields(write, step).await
    }

    async fn set_fields(&mut self, write: &Write<'_>, step: Step) -> Result<(), Failure> {
        let SubjectContext { reconciler, inventory, holder, writer, .. } = self.context;
        let desired = write.desired;
        let field_claims = &reconciler.claims.fields;
        let permit = writer.permits.acquire().await;
        let live = write.endpoint().get().await?;
        let live = live.ok_or_else(|| Problem::new(Reason::Unavailable, "it has just been deleted"))?;
        drop(permit);
        let record = &mut self.records[self.index];
        let earlier = inventory.edits_in(record, &live);
        let mut revised = field_claims.revise(&desired.key, holder, &live, &desired.rendered(), &earlier);
        let unwritten = record.clone();
        inventory.record_edits(record, &live, &revised.pending(&earlier), desired.is_confidential())?;
        let mut answer = live.clone();
        if revised.object != live {
            // The earlier values are stored first, since the write destroys them.
            inventory.commit(&holder.subject, self.records).await?;
            let _permit = writer.permits.acquire().await;
            field_claims.note_write(&desired.key, holder, None);
            let written = write.edit(&live, revised.object.clone(), false).await;
            // The edits of a refused write are forgotten, since the tenant may set the same values later. They stay if
            // there is a status, since the first of two requests may have succeeded.
            if written.as_ref().is_err_and(|failure| (400..500).contains(&failure.code())) && !desired.has_status {
                self.records[self.index] = unwritten;
                field_claims.reset(&desired.key, holder, earlier);
            }
            answer = written?;
            field_claims.note_write(&desired.key, holder, Some(&answer));
            if let Some(undone) = undone(desired, &live, &all_changes(&live, &answer)) {
                self.count_repair(write, step, Some(undone));
            }
        }
        revised.note_answer(&answer);
        let record = &mut self.records[self.index];
        inventory.record_edits(record, &live, &revised.edits, desired.is_confidential())?;
        record.note_written(desired, Observed::of_any_fields(&answer, &reconciler.digester).seen_by(desired));
        self.state.written = Some(Moment::of(&answer));
        let Some(conflict) = revised.conflict(desired, holder) else { return Ok(()) };
        record.applied = None;
        Err(conflict.into())
    }

    async fn keep_object(&mut self, write: &mut Write<'_>, step: Step) -> Result<(), Failure> {
        let desired = write.desired;
        let reconciler = self.context.reconciler;
        let _permit = self.context.writer.permits.acquire().await;
        let Some(answer) = self.write_object(write, step).await? else {
            self.records[self.index] = Record::new(desired);
            return Ok(());
        };
        let record = &mut self.records[self.index];
        if record.uid.is_none() {
            record.scope = reconciler.scope_of(&desired.key);
        }
        record.origin = Some(write.origin);
        record.note_written(desired, Observed::of(&desired.key, &answer, &reconciler.digester));
        self.state.written = Some(Moment::of(&answer));
        if answer["metadata"]["labels"][MANAGED] != "true" {
            let message = format!("a webhook removes the label {MANAGED}, so it is polled; let the label pass");
            self.result.retry_after(desired.name_in(Problem::new(Reason::Refused, message)), u32::MAX);
            self.state.written = None;
        }
        Ok(())
    }

    /// Gives the written object, or None if it is gone and may not be created. It sets the object's origin in `write`.
    async fn write_object(&mut self, write: &mut Write<'_>, step: Step) -> Result<Option<Value>, Failure> {
        let unread = match (step, &self.records[self.index].uid) {
            (Step::Create, _) if self.may_create => Some(self.create(write).await),
            (Step::Update, Some(uid)) => Some(write.update(uid, None).await),
            _ => None,
        };
        match unread {
            Some(Err(failure)) if failure.is_conflict() || write.warrants_recreation(&failure).await => {}
            Some(done) => return done.map(Some),
            None => {}
        }
        let Some(mut live) = write.endpoint().get().await? else {
            if !self.may_create {
                return Ok(None);
            }
            // Without a UID, this is another attempt at the same repair.
            if self.records[self.index].uid.is_some() {
                self.count_repair(write, step, Some("someone keeps deleting it".to_owned()));
            }
            self.forget_uid().await?;
            return self.create(write).await.map(Some);
        };
        let uid = text(&live["metadata"]["uid"]).to_owned();
        let digester = &self.context.reconciler.digester;
        let is_another = self.records[self.index].uid.as_ref() != Some(&uid);
        if is_another && !self.may_create {
            return Ok(None);
        }
        let takeover = write.take(&self.records[self.index], &live, self.context.reconciler.cluster.client()).await;
        if matches!(takeover, Err(Failure::Other(_))) {
            self.records[self.index] = Record::new(write.desired);
        }
        let takeover = takeover?;
        write.origin = takeover.origin;
        if is_another {
            self.forget_uid().await?;
        }
        if takeover.keeps_fields {
            live = write.disown_fields(live).await?;
        }
        match write.correct(&self.records[self.index], &live, digester).await {
            Ok((answer, removed)) => {
                if answer != live
                    || !self.records[self.index].describes(&Observed::of(&write.desired.key, &live, digester))
                {
                    self.count_repair(write, step, undone(write.desired, &live, &changes(&live, &answer, &removed)));
                }
                Ok(Some(answer))
            }
            Err(failure) => {
                self.count_repair(write, step, self.state.undone.clone());
                if !self.may_create || !write.warrants_recreation(&failure).await {
                    return Err(failure);
                }
                self.forget_uid().await?;
                write.endpoint().delete(Some(&uid)).await?;
                self.create(write).await.map(Some)
            }
        }
    }

    /// An unconfirmed record keeps its origin, since a restore may still bring the adopted object.
    async fn create(&self, write: &mut Write<'_>) -> Result<Value, Failure> {
        let record = &self.records[self.index];
        write.origin = record.origin.filter(|_| record.unconfirmed).unwrap_or_else(|| origin_of_new(&record.key));
        write.create().await
    }

    fn count_repair(&mut self, write: &Write, step: Step, undone: Option<String>) {
        if step == Step::Repair {
            tracing::debug!(owner = write.owner, object = %write.desired.shown(true), undone, "repairing");
            self.state.repairs.record(Instant::now());
            self.state.undone = undone;
        }
    }

    /// Stored before an object with another UID becomes ours. After a crash, the old UID would shield it from pruning.
    async fn forget_uid(&mut self) -> Result<(), Problem> {
        self.records[self.index].uid = None;
        self.context.inventory.commit(&self.context.holder.subject, self.records).await
    }
}

fn undone(desired: &Desired, live: &Value, changes: &[FieldChange]) -> Option<String> {
    let mut fields: Vec<_> = changes.iter().take(FIELDS_NAMED).map(|change| desired.shown_path(&change.path)).collect();
    if changes.len() > FIELDS_NAMED {
        fields.push("more".to_owned());
    }
    let who =
        likely_manager(live, changes).map_or("someone".to_owned(), |manager| format!("field manager {manager:?}"));
    (!fields.is_empty()).then(|| format!("{who} keeps changing {}", fields.join(", ")))
}
