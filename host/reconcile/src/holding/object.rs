//! Carries out one object's step, and notes what came of it.

use serde_json::Value;
use tokio::time::Instant;
use witgate_api::resources::Ownership;
use witgate_cluster::Moment;

use super::{
    Outcome, Pass,
    memory::{Failed, Memory, Task},
};
use crate::{
    Desired, FieldChange, MANAGED, Problem, Reason, Record,
    changes::{changes, culprit},
    claims::Offer,
    form::Observed,
    key::text,
    pace::retry_delay,
    plan::{Step, origin_of_new},
    record::{Origin, short},
    write::{Failure, Write},
};

/// Of a message that is stored in the inventory.
const STORED_MESSAGE_BYTES: usize = 700;
const FIELDS_NAMED: usize = 5;

/// One object that needs requests.
pub(super) struct Object<'a> {
    pub(super) pass: Pass<'a>,
    pub(super) records: &'a mut [Record],
    pub(super) index: usize,
    pub(super) memory: &'a mut Memory,
    pub(super) may_create: bool,
}

impl Object<'_> {
    pub(super) async fn execute(
        &mut self,
        desired: &Desired,
        task: Task,
        offer: Option<&Offer>,
        outcome: &mut Outcome,
    ) {
        let (Pass { reconciler, holder, writer, upkeep, .. }, Task { step, seen, resource }) = (self.pass, task);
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
            Ownership::Objects => self.keep_whole(&mut write, step, outcome).await,
            Ownership::Fields => self.keep_fields(&write, step).await,
            Ownership::Once => self.create_once(&write).await,
        };
        match done {
            Ok(()) => {
                self.memory.failed = None;
                self.memory.report_fight(desired, self.memory.repairs.contested_until(Instant::now()), outcome);
            }
            Err(failure) => {
                let lost_race = failure.is_conflict();
                let mut problem = write.explain(failure);
                if problem.reason == Reason::Invalid {
                    problem.message.truncate(problem.message.floor_char_boundary(STORED_MESSAGE_BYTES));
                    self.records[self.index].invalid = Some(Box::new((desired.digest, problem.message.clone())));
                }
                let earlier = self.memory.failed.as_ref().filter(|failed| failed.problem.reason == problem.reason);
                let count = earlier.map_or(0, |failed| failed.count.saturating_add(1));
                let due = Instant::now() + retry_delay(problem.reason, count);
                outcome.retry_at(due);
                if lost_race {
                    self.memory.report_fight(desired, self.memory.repairs.contested_until(Instant::now()), outcome);
                }
                outcome.problems.push(problem.clone());
                self.memory.failed = Some(Box::new(Failed { problem, attempt: (desired.digest, seen), count, due }));
            }
        }
    }

    /// An object that is there already is the tenant's, as this one is about to be.
    async fn create_once(&mut self, write: &Write<'_>) -> Result<(), Failure> {
        let _permit = self.pass.writer.permits.acquire().await;
        let answer = match write.create().await {
            Err(failure) if failure.is_conflict() => Value::Null,
            answer => answer?,
        };
        let record = &mut self.records[self.index];
        record.note_written(write.desired, Observed::of(&write.desired.key, &answer, self.pass.reconciler.digester()));
        (record.uid, record.scope) = (None, Some(short(self.pass.subject_uid)));
        Ok(())
    }

    async fn keep_whole(&mut self, write: &mut Write<'_>, step: Step, outcome: &mut Outcome) -> Result<(), Failure> {
        let (desired, reconciler) = (write.desired, self.pass.reconciler);
        let _permit = self.pass.writer.permits.acquire().await;
        let Some(answer) = self.carry_out(write, step).await? else {
            self.records[self.index] = Record::intent(desired);
            return Ok(());
        };
        let record = &mut self.records[self.index];
        if record.uid.is_none() {
            record.scope = reconciler.scope_of(&desired.key);
        }
        record.origin = Some(write.origin);
        record.note_written(desired, Observed::of(&desired.key, &answer, reconciler.digester()));
        self.memory.written = Some(Moment::of(&answer));
        if answer["metadata"]["labels"][MANAGED] != "true" {
            let message = format!("a webhook removes the label {MANAGED}, so it is polled; let the label pass");
            outcome.problems.push(desired.blame(Problem::new(Reason::Refused, message)));
            outcome.retry_at(Instant::now() + retry_delay(Reason::Refused, u32::MAX));
            self.memory.written = None;
        }
        Ok(())
    }

    /// Gives the object, unless it is gone and is not to return. It leaves the object's origin in `write`.
    async fn carry_out(&mut self, write: &mut Write<'_>, step: Step) -> Result<Option<Value>, Failure> {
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
        let (uid, digester) = (text(&live["metadata"]["uid"]).to_owned(), self.pass.reconciler.digester());
        let is_another = self.records[self.index].uid.as_ref() != Some(&uid);
        if is_another && !self.may_create {
            return Ok(None);
        }
        let taking = write.take(&self.records[self.index], &live, self.pass.reconciler.cluster.client()).await;
        if matches!(taking, Err(Failure::Other(_))) {
            self.records[self.index] = Record::intent(write.desired);
        }
        let taking = taking?;
        write.origin = taking.origin;
        if is_another {
            self.forget_uid().await?;
        }
        if taking.keeps_fields {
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
                self.count_repair(write, step, self.memory.undone.clone());
                if !self.may_create || !write.warrants_recreation(&failure).await {
                    return Err(failure);
                }
                self.forget_uid().await?;
                write.endpoint().delete(Some(&uid)).await?;
                self.create(write).await.map(Some)
            }
        }
    }

    /// A restore may yet fill in an adopted object that it has not brought so far.
    async fn create(&self, write: &mut Write<'_>) -> Result<Value, Failure> {
        let record = &self.records[self.index];
        write.origin = record.origin.filter(|_| record.unconfirmed).unwrap_or_else(|| origin_of_new(&record.key));
        write.create().await
    }

    pub(super) fn count_repair(&mut self, write: &Write, step: Step, undone: Option<String>) {
        if step == Step::Repair {
            tracing::debug!(owner = write.owner, object = %write.desired.shown(true), undone, "repairing");
            self.memory.repairs.record(Instant::now());
            self.memory.undone = undone;
        }
    }

    /// Stored before an object with another UID becomes ours. After a crash, the old UID would shield it from pruning.
    async fn forget_uid(&mut self) -> Result<(), Problem> {
        self.records[self.index].uid = None;
        self.pass.inventory.commit(&self.pass.holder.subject, self.records).await
    }
}

pub(super) fn undone(desired: &Desired, live: &Value, changes: &[FieldChange]) -> Option<String> {
    let mut fields: Vec<_> = changes.iter().take(FIELDS_NAMED).map(|change| desired.shown_path(&change.path)).collect();
    fields.extend((changes.len() > FIELDS_NAMED).then(|| "more".to_owned()));
    let who = culprit(live, changes).map_or("someone".to_owned(), |manager| format!("field manager {manager:?}"));
    (!fields.is_empty()).then(|| format!("{who} keeps changing {}", fields.join(", ")))
}
