//! The objects of one subject: carries out the plan, and remembers what pacing needs.

mod fields;
mod memory;
mod object;

use std::collections::{HashMap, HashSet};

use tokio::time::Instant;
use witgate_api::{model::Upkeep, resources::Ownership};

use self::{memory::Memory, object::Object};
use crate::{
    Desired, Holder, Inventory, ObjectKey, Problem, Reason, Reconciler, Record, Writer,
    claims::Tenure,
    pace::retry_delay,
    plan::{Step, Unwritten},
    record::short,
};

/// Everything that a pass over one subject needs.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub reconciler: &'a Reconciler,
    pub inventory: &'a Inventory,
    pub holder: &'a Holder,
    pub writer: &'a Writer,
    pub upkeep: &'a Upkeep,
    /// Empty while it is not known.
    pub subject_uid: &'a str,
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
    /// One for each of `desired`, in the same order.
    memories: Vec<Memory>,
}

impl Holding {
    pub fn desired(&self) -> &[Desired] {
        &self.desired
    }

    /// Objects that drop out stay in the inventory until they are pruned.
    pub fn desire(&mut self, pass: Pass, desired: Vec<Desired>) {
        let earlier = std::mem::take(&mut self.desired).into_iter().zip(std::mem::take(&mut self.memories));
        let mut earlier: HashMap<_, _> = earlier.map(|(old, memory)| (old.key, (old.ownership, memory))).collect();
        let memory = |desired: &Desired| {
            earlier.get(&desired.key).filter(|(ownership, _)| *ownership == desired.ownership)?;
            earlier.remove(&desired.key).map(|(_, memory)| memory)
        };
        self.memories = desired.iter().map(memory).map(Option::unwrap_or_default).collect();
        self.desired = desired;
        release_unlisted(pass.reconciler, pass.inventory, pass.holder, earlier.keys());
    }

    /// Gives up its claims on objects that it never came to list, which no prune would find.
    pub fn vacate(self, reconciler: &Reconciler, inventory: &Inventory, holder: &Holder) {
        release_unlisted(reconciler, inventory, holder, self.desired.iter().map(|desired| &desired.key));
    }

    /// Ends the wait after each failure, for when the rules or the writer have changed.
    pub fn retry_now(&mut self) {
        let failures = self.memories.iter_mut().filter_map(|memory| memory.failed.as_mut());
        failures.for_each(|failed| failed.due = Instant::now());
    }

    /// The objects that it is to write, and has never written.
    pub fn unwritten<'a>(&'a self, pass: Pass, records: &[Record]) -> Vec<Unwritten<'a>> {
        let written: HashSet<_> =
            records.iter().filter(|record| record.applied.is_some()).map(|record| &record.key).collect();
        let is_held = |key: &ObjectKey| pass.reconciler.claims.holder(key).is_none_or(|holder| holder == *pass.holder);
        let objects = self.desired.iter().zip(&self.memories).map(|(desired, memory)| (&desired.key, memory.failure()));
        objects.filter(|(key, _)| !written.contains(key) && is_held(key)).collect()
    }

    /// Creates, updates and repairs. It makes no request for an object that is in place.
    pub async fn settle(&mut self, pass: Pass<'_>) -> Outcome {
        self.keep(pass, None).await
    }

    /// As [`Self::settle`], for forms that the subject no longer wants, and that others are not compared with. Only
    /// those in `returning` are created again.
    pub async fn settle_outdated(&mut self, pass: Pass<'_>, returning: &HashSet<ObjectKey>) -> Outcome {
        self.keep(pass, Some(returning)).await
    }

    async fn keep(&mut self, pass: Pass<'_>, returning: Option<&HashSet<ObjectKey>>) -> Outcome {
        let (mut outcome, is_wanted) = (Outcome::default(), returning.is_none());
        let mut records = pass.inventory.records(&pass.holder.subject);
        let (mut work, mut offers) = (Vec::new(), HashMap::new());
        for (desired, memory) in self.desired.iter().zip(&mut self.memories) {
            let mut listed = records.iter().position(|record| record.key == desired.key);
            // The plan lets go of what was done under another ownership, and then this comes round again.
            if listed.is_some_and(|index| records[index].ownership != desired.ownership) {
                continue;
            }
            if let Some(index) = listed.take_if(|index| is_of_earlier_subject(&records[*index], pass)) {
                records.remove(index);
            }
            let Reconciler { claims, sharers, .. } = pass.reconciler;
            if desired.ownership == Ownership::Fields {
                sharers.join(&desired.key, pass.holder);
            }
            let tenure = claims.ask(sharers, desired, pass.holder, listed.map(|index| &records[index]), is_wanted);
            outcome.problems.extend(tenure.problem(pass.holder).map(|problem| desired.blame(problem)));
            if let Tenure::Overruled(_) = tenure {
                // Nothing announces that the other has let go, and looking costs no request.
                outcome.retry_at(Instant::now() + retry_delay(Reason::Refused, 2));
                continue;
            }
            let Tenure::Held(offer) = tenure else {
                records.retain(|record| record.key != desired.key);
                continue;
            };
            offers.extend(offer.map(|offer| (&desired.key, offer)));
            let mut intent = None;
            let record = match listed {
                Some(index) => &mut records[index],
                None => intent.insert(Record::intent(desired)),
            };
            if is_wanted {
                record.note_wanted(desired);
            }
            let Some(mut task) = memory.plan(pass, desired, record, &mut outcome).await else { continue };
            // After an earlier attempt the object may well exist, and a read is cheaper than a refused write.
            let may_exist = memory.failure().is_none_or(|reason| reason == Reason::AlreadyExists);
            if task.step == Step::Create && listed.is_some() && may_exist {
                task.step = Step::Examine;
            }
            if record.applied.is_none() {
                record.api_version.clone_from(&desired.api_version);
            }
            records.extend(intent);
            work.push((desired, memory, task));
        }
        let subject = &pass.holder.subject;
        if work.iter().any(|(desired, _, task)| desired.ownership.is_objects() && task.step != Step::Update)
            && let Err(problem) = pass.inventory.commit(subject, &records).await
        {
            outcome.retry_at(Instant::now() + retry_delay(problem.reason, 3));
            outcome.problems.push(problem);
            return outcome;
        }
        for (desired, memory, task) in work {
            let Some(index) = records.iter().position(|record| record.key == desired.key) else { continue };
            let may_create = returning.is_none_or(|returning| returning.contains(&desired.key));
            let mut object = Object { pass, records: &mut records, index, memory, may_create };
            object.execute(desired, task, offers.get(&desired.key), &mut outcome).await;
        }
        pass.inventory.put(subject, &records);
        let objects = self.desired.iter().zip(&self.memories);
        for (desired, memory) in objects.filter(|(desired, _)| offers.contains_key(&desired.key)) {
            let is_written = records.iter().any(|record| record.key == desired.key && record.applied.is_some());
            if is_written || memory.failure() == Some(Reason::Immutable) {
                pass.reconciler.claims.answer_offer(&desired.key, is_written);
            }
        }
        outcome
    }
}

fn release_unlisted<'a>(
    reconciler: &Reconciler,
    inventory: &Inventory,
    holder: &Holder,
    keys: impl Iterator<Item = &'a ObjectKey>,
) {
    for key in keys.filter(|key| !inventory.lists(&holder.subject, key)) {
        let_go(reconciler, key, holder);
    }
}

pub(crate) fn let_go(reconciler: &Reconciler, key: &ObjectKey, holder: &Holder) {
    reconciler.claims.release(key, holder);
    reconciler.sharers.leave(key, holder);
}

/// Whether an object was created once for an earlier subject of the same name.
fn is_of_earlier_subject(record: &Record, pass: Pass) -> bool {
    let is_for_another = record.scope.as_ref().is_some_and(|scope| *scope != short(pass.subject_uid));
    record.ownership == Ownership::Once && !record.unconfirmed && is_for_another
}
