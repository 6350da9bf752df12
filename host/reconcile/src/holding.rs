//! The objects of one subject: carries out the plan, and remembers what pacing needs.

use std::{collections::HashMap, sync::Arc};

use serde_json::Value;
use tokio::time::Instant;
use witgate_api::model::Upkeep;

use crate::{
    Desired, Digest, Holder, Inventory, MANAGED, ObjectKey, Problem, Reason, Reconciler, Record, Watch, Writer,
    changes::{changes, culprit},
    claims::Tenure,
    form::Observed,
    key::text,
    pace::{Repairs, retry_delay},
    plan::{Seen, Step, step},
    watch::Moment,
    write::{Failure, Write},
};

/// Of a message that is stored in the inventory.
const STORED_MESSAGE_BYTES: usize = 700;
const FIELDS_NAMED: usize = 5;

/// Everything that a pass over one subject needs.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub reconciler: &'a Reconciler,
    pub inventory: &'a Inventory,
    pub holder: &'a Holder,
    pub writer: &'a Writer,
    pub upkeep: &'a Upkeep,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub problems: Vec<Problem>,
    /// When to come back, though nothing has woken the holder.
    pub again: Option<Instant>,
}

impl Outcome {
    pub fn retry_at(&mut self, due: Instant) {
        self.again = Some(self.again.map_or(due, |again| again.min(due)));
    }
}

/// What one subject should have. It keeps its kinds' watches running.
#[derive(Default)]
pub struct Holding {
    desired: Vec<Desired>,
    memories: HashMap<ObjectKey, Memory>,
}

#[derive(Default)]
struct Memory {
    watch: Option<Arc<Watch<Observed>>>,
    /// How often in a row the kind could not be watched.
    unwatched: u32,
    written: Option<Moment>,
    repairs: Repairs,
    /// What the last repair undid.
    undone: Option<String>,
    failed: Option<Box<Failed>>,
}

/// A failure is tried again only when its time has come, or when either side has changed.
struct Failed {
    problem: Problem,
    attempt: (Digest, Seen),
    count: u32,
    due: Instant,
}

impl Holding {
    pub fn desired(&self) -> &[Desired] {
        &self.desired
    }

    /// Objects that drop out stay in the inventory until they are pruned.
    pub fn desire(&mut self, pass: Pass, desired: Vec<Desired>) {
        let mut earlier = std::mem::take(&mut self.memories);
        let memory = |own: &Desired| (own.key.clone(), earlier.remove(&own.key).unwrap_or_default());
        self.memories = desired.iter().map(memory).collect();
        self.desired = desired;
        release_unlisted(pass.reconciler, pass.inventory, pass.holder, earlier.keys());
    }

    /// Gives up its claims on objects that it never came to list, which no prune would find.
    pub fn vacate(self, reconciler: &Reconciler, inventory: &Inventory, holder: &Holder) {
        release_unlisted(reconciler, inventory, holder, self.memories.keys());
    }

    /// Ends the wait after each failure, for when the rules or the writer have changed.
    pub fn retry_now(&mut self) {
        let failures = self.memories.values_mut().filter_map(|memory| memory.failed.as_mut());
        failures.for_each(|failed| failed.due = Instant::now());
    }

    /// Creates, updates and repairs. It makes no request for an object that is in place.
    pub async fn settle(&mut self, pass: Pass<'_>) -> Outcome {
        self.keep(pass, true).await
    }

    /// As [`Self::settle`], for forms that the subject no longer wants, and that others are not compared with.
    pub async fn settle_outdated(&mut self, pass: Pass<'_>) -> Outcome {
        self.keep(pass, false).await
    }

    async fn keep(&mut self, pass: Pass<'_>, is_wanted: bool) -> Outcome {
        let mut outcome = Outcome::default();
        let mut records = pass.inventory.records(&pass.holder.subject);
        let mut work = Vec::new();
        for desired in &self.desired {
            let memory = self.memories.entry(desired.key.clone()).or_default();
            let listed = records.iter().position(|record| record.key == desired.key);
            let (privileged, wish) = (pass.writer.namespace.is_none(), is_wanted.then_some(desired.digest));
            let tenure = pass.reconciler.claims.take(&desired.key, pass.holder, privileged, wish);
            if let Tenure::Lost(other) = &tenure {
                outcome.problems.push(claimed(other).about(&desired.key));
            }
            if !matches!(tenure, Tenure::Held) {
                records.retain(|record| record.key != desired.key);
                continue;
            }
            let mut record = listed.map_or_else(|| Record::intent(desired), |index| records[index].clone());
            let Some((step, seen)) = memory.plan(pass, desired, &record, &mut outcome).await else { continue };
            // After an earlier attempt the object may well exist, and a read is cheaper than a refused write.
            let may_exist = memory.failed.as_ref().is_none_or(|failed| failed.problem.reason == Reason::AlreadyExists);
            let step = if step == Step::Create && listed.is_some() && may_exist { Step::Examine } else { step };
            if record.applied.is_none() {
                record.api_version.clone_from(&desired.api_version);
            }
            match listed {
                Some(index) => records[index] = record,
                None => records.push(record),
            }
            work.push((desired, step, seen));
        }
        let subject = &pass.holder.subject;
        if work.iter().any(|(_, step, _)| *step != Step::Update)
            && let Err(problem) = pass.inventory.commit(subject, &records).await
        {
            outcome.retry_at(Instant::now() + retry_delay(problem.reason, 3));
            outcome.problems.push(problem);
            return outcome;
        }
        for (desired, step, seen) in work {
            let memory = self.memories.entry(desired.key.clone()).or_default();
            let Some(index) = records.iter().position(|record| record.key == desired.key) else { continue };
            let mut object = Object { pass, records: &mut records, index, memory };
            object.execute(desired, step, seen, &mut outcome).await;
        }
        pass.inventory.put(subject, &records);
        outcome
    }
}

fn release_unlisted<'a>(
    reconciler: &Reconciler,
    inventory: &Inventory,
    holder: &Holder,
    keys: impl Iterator<Item = &'a ObjectKey>,
) {
    let records = inventory.records(&holder.subject);
    for key in keys.filter(|key| records.iter().all(|record| record.key != **key)) {
        reconciler.claims.release(key, holder);
    }
}

fn claimed(other: &Holder) -> Problem {
    let Holder { owner, subject } = other;
    Problem::new(Reason::Claimed, format!("{owner} already generates it, for {subject}; rename it in one of them"))
}

impl Memory {
    /// The step to take now, if any. Whatever keeps the object from being in place is added to `outcome`.
    async fn plan(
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
                outcome.problems.push(problem.about(&desired.key));
                return None;
            }
        };
        self.unwatched = 0;
        let (step, now) = (step(desired, record, &seen), Instant::now());
        if let Some((digest, message)) = record.invalid.as_ref().filter(|_| self.failed.is_none()) {
            let (problem, due) = (Problem::new(Reason::Invalid, message), now + retry_delay(Reason::Invalid, 0));
            self.failed = Some(Box::new(Failed { problem, attempt: (*digest, seen.clone()), count: 0, due }));
        }
        if step == Step::Rest {
            self.failed = None;
            self.report_fight(&desired.key, self.repairs.contested_until(now), outcome);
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
            self.report_fight(&desired.key, Some(due), outcome);
            return None;
        }
        Some((step, seen))
    }

    async fn look(&mut self, pass: Pass<'_>, desired: &Desired) -> Result<Seen, Problem> {
        let cluster = &pass.reconciler.cluster;
        let resource = cluster.resolve(&desired.api_version, &desired.key.kind).await?;
        if resource.namespaced != desired.key.namespace.is_some() {
            return Err(Problem::new(Reason::MissingKind, "it was generated before the scope of its kind was known"));
        }
        let watch = self.watch.insert(pass.reconciler.watch(pass.writer, &resource.api));
        if let Err(problem) = watch.synced().await {
            if problem.reason == Reason::MissingKind {
                cluster.forget(&desired.api_version);
            }
            let grant = problem.grant.map(|grant| crate::Grant { verbs: crate::Grant::KEEP, ..grant });
            return Err(Problem { grant, ..problem });
        }
        if self.written.is_some_and(|written| !watch.has_seen(written)) {
            return Ok(Seen::Behind);
        }
        Ok(watch.get(desired.key.namespace.as_deref(), &desired.key.name).map_or(Seen::Absent, Seen::Present))
    }

    fn report_fight(&self, key: &ObjectKey, until: Option<Instant>, outcome: &mut Outcome) {
        let Some(until) = until else { return };
        outcome.retry_at(until);
        outcome.problems.extend(self.undone.as_ref().map(|undone| {
            let message =
                format!("{undone}, so repairs are slowed; stop that writer, or list the fields in spec.ignore");
            Problem::new(Reason::Contested, message).about(key)
        }));
    }
}

/// One object that needs requests.
struct Object<'a> {
    pass: Pass<'a>,
    records: &'a mut [Record],
    index: usize,
    memory: &'a mut Memory,
}

impl Object<'_> {
    async fn execute(&mut self, desired: &Desired, step: Step, seen: Seen, outcome: &mut Outcome) {
        let Pass { reconciler, holder, writer, upkeep, .. } = self.pass;
        let Some(watch) = self.memory.watch.clone() else { return };
        let (resource, schemas) = (&watch.target().resource, &reconciler.schemas);
        let write = Write { desired, owner: &holder.owner, upkeep, resource, client: &writer.client, schemas };
        let _permit = writer.permits.acquire().await;
        match self.carry_out(&write, step).await {
            Ok(answer) => {
                let observed = Observed::of(&desired.key, &answer, reconciler.digester());
                self.records[self.index] = Record::of_answer(desired, observed);
                (self.memory.written, self.memory.failed) = (Some(Moment::of(&answer)), None);
                if answer["metadata"]["labels"][MANAGED] != "true" {
                    let message = format!("a webhook removes the label {MANAGED}, so it is polled; let the label pass");
                    outcome.problems.push(Problem::new(Reason::Refused, message).about(&desired.key));
                    outcome.retry_at(Instant::now() + retry_delay(Reason::Refused, u32::MAX));
                    self.memory.written = None;
                }
                self.memory.report_fight(&desired.key, self.memory.repairs.contested_until(Instant::now()), outcome);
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
                    self.memory.report_fight(
                        &desired.key,
                        self.memory.repairs.contested_until(Instant::now()),
                        outcome,
                    );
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
                    self.count_repair(write, step, undone(&live, &answer, &removed));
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
            tracing::debug!(owner = write.owner, object = %write.desired.key, undone, "repairing");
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

fn undone(live: &Value, repaired: &Value, removed: &[witgate_api::model::FieldPath]) -> Option<String> {
    let changes = changes(live, repaired, removed);
    let mut fields: Vec<_> = changes.iter().take(FIELDS_NAMED).map(|change| change.path.as_str()).collect();
    fields.extend((changes.len() > FIELDS_NAMED).then_some("more"));
    let who = culprit(live, &changes).map_or("someone".to_owned(), |manager| format!("field manager {manager:?}"));
    (!fields.is_empty()).then(|| format!("{who} keeps changing {}", fields.join(", ")))
}
