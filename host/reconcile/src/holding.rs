//! The objects of one subject: carries out the plan, and remembers what pacing needs.

mod memory;
mod object;

use std::collections::HashMap;

use tokio::time::Instant;
use witgate_api::model::Upkeep;

use self::{memory::Memory, object::Object};
use crate::{
    Desired, Holder, Inventory, ObjectKey, Problem, Reason, Reconciler, Record, Writer, claims::Tenure,
    pace::retry_delay, plan::Step,
};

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
        let (mut work, mut offered) = (Vec::new(), HashMap::new());
        for desired in &self.desired {
            let memory = self.memories.entry(desired.key.clone()).or_default();
            let listed = records.iter().position(|record| record.key == desired.key);
            let (privileged, wish) = (pass.writer.namespace.is_none(), is_wanted.then_some(desired.digest));
            let tenure = pass.reconciler.claims.take(&desired.key, pass.holder, privileged, wish);
            if let Tenure::Lost(other) = &tenure {
                outcome.problems.push(desired.blame(claimed(other)));
            }
            let Tenure::Held(inherited) = tenure else {
                records.retain(|record| record.key != desired.key);
                continue;
            };
            offered.extend(inherited.map(|uid| (&desired.key, uid)));
            if let Some(index) = listed.filter(|_| is_wanted) {
                records[index].confirm(desired);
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
            let inherited = offered.get(&desired.key).map(String::as_str);
            let mut object = Object { pass, records: &mut records, index, memory, inherited };
            object.execute(desired, step, seen, &mut outcome).await;
        }
        pass.inventory.put(subject, &records);
        offered.into_keys().for_each(|key| self.answer_offer(pass, key, &records));
        outcome
    }

    fn answer_offer(&self, pass: Pass, key: &ObjectKey, records: &[Record]) {
        let is_written = records.iter().any(|record| record.key == *key && record.applied.is_some());
        let failed = self.memories.get(key).and_then(|memory| memory.failed.as_ref());
        if is_written || failed.is_some_and(|failed| failed.problem.reason == Reason::Immutable) {
            pass.reconciler.claims.answer_offer(key, is_written);
        }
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
