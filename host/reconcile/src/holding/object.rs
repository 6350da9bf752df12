//! Carries out one object's step, and notes what came of it.

use serde_json::Value;
use tokio::time::Instant;
use witgate_api::model::FieldPath;
use witgate_cluster::Moment;

use super::{
    Outcome, Pass,
    memory::{Failed, Memory},
};
use crate::{
    Desired, MANAGED, Problem, Reason, Record,
    changes::{changes, culprit},
    form::Observed,
    key::text,
    pace::retry_delay,
    plan::{Seen, Step},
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
    pub(super) inherited: Option<&'a str>,
}

impl Object<'_> {
    pub(super) async fn execute(&mut self, desired: &Desired, step: Step, seen: Seen, outcome: &mut Outcome) {
        let Pass { reconciler, holder, writer, upkeep, .. } = self.pass;
        let Some(watch) = self.memory.watch.clone() else { return };
        let (resource, schemas, inherited) = (&watch.target().resource, &reconciler.schemas, self.inherited);
        let write = Write {
            desired,
            owner: &holder.owner,
            upkeep,
            resource,
            client: &writer.account.client(),
            schemas,
            inherited,
        };
        let _permit = writer.permits.acquire().await;
        match self.carry_out(&write, step).await {
            Ok(answer) => {
                let observed = Observed::of(&desired.key, &answer, reconciler.digester());
                let record = &mut self.records[self.index];
                let outdated = record.outdated.take().filter(|_| record.has_applied(desired));
                *record = Record { outdated, ..Record::of_answer(desired, observed) };
                (self.memory.written, self.memory.failed) = (Some(Moment::of(&answer)), None);
                if answer["metadata"]["labels"][MANAGED] != "true" {
                    let message = format!("a webhook removes the label {MANAGED}, so it is polled; let the label pass");
                    outcome.problems.push(desired.blame(Problem::new(Reason::Refused, message)));
                    outcome.retry_at(Instant::now() + retry_delay(Reason::Refused, u32::MAX));
                    self.memory.written = None;
                }
                self.memory.report_fight(desired, self.memory.repairs.contested_until(Instant::now()), outcome);
            }
            Err(failure) => {
                let lost_race = failure.is_conflict();
                let mut problem = write.explain(failure);
                if problem.reason == Reason::Invalid {
                    problem.message.truncate(problem.message.floor_char_boundary(STORED_MESSAGE_BYTES));
                    self.records[self.index].invalid = Some((desired.digest, problem.message.clone()));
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

    async fn carry_out(&mut self, write: &Write<'_>, step: Step) -> Result<Value, Failure> {
        let unread = match (step, &self.records[self.index].uid) {
            (Step::Create, _) => Some(write.create().await),
            (Step::Update, Some(uid)) => Some(write.update(uid, None).await),
            _ => None,
        };
        match unread {
            Some(Err(failure)) if failure.is_conflict() || write.warrants_recreation(&failure).await => {}
            Some(done) => return done,
            None => {}
        }
        let Some(live) = write.endpoint().get().await? else {
            // Without a UID, this is another attempt at the same repair.
            if self.records[self.index].uid.is_some() {
                self.count_repair(write, step, Some("someone keeps deleting it".to_owned()));
            }
            self.forget_uid().await?;
            return write.create().await;
        };
        write.may_take(Some(&self.records[self.index]), &live)?;
        let (uid, digester) = (text(&live["metadata"]["uid"]), self.pass.reconciler.digester());
        if self.records[self.index].uid.as_deref() != Some(uid) {
            self.forget_uid().await?;
        }
        match write.correct(&self.records[self.index], &live, digester).await {
            Ok((answer, removed)) => {
                if answer != live
                    || !self.records[self.index].describes(&Observed::of(&write.desired.key, &live, digester))
                {
                    self.count_repair(write, step, undone(write.desired, &live, &answer, &removed));
                }
                Ok(answer)
            }
            Err(failure) => {
                self.count_repair(write, step, self.memory.undone.clone());
                if !write.warrants_recreation(&failure).await {
                    return Err(failure);
                }
                self.forget_uid().await?;
                write.endpoint().delete(Some(uid)).await?;
                write.create().await
            }
        }
    }

    fn count_repair(&mut self, write: &Write, step: Step, undone: Option<String>) {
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

fn undone(desired: &Desired, live: &Value, repaired: &Value, removed: &[FieldPath]) -> Option<String> {
    let changes = changes(live, repaired, removed);
    let mut fields: Vec<_> = changes.iter().take(FIELDS_NAMED).map(|change| desired.shown_path(&change.path)).collect();
    fields.extend((changes.len() > FIELDS_NAMED).then(|| "more".to_owned()));
    let who = culprit(live, &changes).map_or("someone".to_owned(), |manager| format!("field manager {manager:?}"));
    (!fields.is_empty()).then(|| format!("{who} keeps changing {}", fields.join(", ")))
}
