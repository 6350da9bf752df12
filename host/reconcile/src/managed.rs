//! Keeps one subject's objects in place: carries out the plan, and remembers failures and repairs.

mod object;

use std::collections::{HashMap, HashSet};

use tokio::time::Instant;
use witgate_api::{model::Upkeep, resources::Ownership};

use self::object::{ObjectState, ObjectWriter};
use crate::{
    Desired, Holder, Inventory, ObjectKey, Problem, Reason, Reconciler, Record, Writer,
    claims::ClaimResult,
    plan::{Step, Unwritten},
    record::short_uid,
    retry_delay,
};

/// Everything that is needed to reconcile one subject.
#[derive(Clone, Copy)]
pub struct SubjectContext<'a> {
    pub reconciler: &'a Reconciler,
    pub inventory: &'a Inventory,
    pub holder: &'a Holder,
    pub writer: &'a Writer,
    pub upkeep: &'a Upkeep,
    /// Empty while it is not known.
    pub subject_uid: &'a str,
}

#[derive(Debug, Default)]
pub struct ReconcileResult {
    pub problems: Vec<Problem>,
    /// When to come back, though nothing has woken the holder.
    pub next_attempt: Option<Instant>,
}

impl ReconcileResult {
    pub fn retry_at(&mut self, due: Instant) {
        self.next_attempt = Some(self.next_attempt.map_or(due, |next_attempt| next_attempt.min(due)));
    }

    /// Reports a problem, and asks for another attempt as if it had come `earlier` times before.
    pub fn retry_after(&mut self, problem: Problem, earlier: u32) {
        self.retry_at(Instant::now() + retry_delay(problem.reason, earlier));
        self.problems.push(problem);
    }
}

/// What one subject should have. It keeps its kinds' watches running.
#[derive(Default)]
pub struct ManagedObjects {
    desired: Vec<Desired>,
    /// One for each of `desired`, in the same order.
    states: Vec<ObjectState>,
}

impl ManagedObjects {
    pub fn desired(&self) -> &[Desired] {
        &self.desired
    }

    /// Objects that drop out stay in the inventory until they are pruned.
    pub fn set_desired(&mut self, context: SubjectContext, desired: Vec<Desired>) {
        let earlier = std::mem::take(&mut self.desired).into_iter().zip(std::mem::take(&mut self.states));
        let mut earlier: HashMap<_, _> = earlier.map(|(old, state)| (old.key, (old.ownership, state))).collect();
        let state = |desired: &Desired| {
            earlier.get(&desired.key).filter(|(ownership, _)| *ownership == desired.ownership)?;
            earlier.remove(&desired.key).map(|(_, state)| state)
        };
        self.states = desired.iter().map(state).map(Option::unwrap_or_default).collect();
        self.desired = desired;
        for key in earlier.keys().filter(|key| !context.inventory.lists(&context.holder.subject, key)) {
            context.reconciler.claims.release(key, context.holder);
        }
    }

    /// Gives up the claims on objects that were never listed, which no prune would find.
    pub fn release_claims(self, reconciler: &Reconciler, inventory: &Inventory, holder: &Holder) {
        for desired in self.desired.iter().filter(|desired| !inventory.lists(&holder.subject, &desired.key)) {
            reconciler.claims.release(&desired.key, holder);
        }
    }

    /// Ends the wait after each failure, for when the rules or the writer have changed.
    pub fn retry_now(&mut self) {
        for failed in self.states.iter_mut().filter_map(|state| state.failed.as_mut()) {
            failed.due = Instant::now();
        }
    }

    /// The objects that this subject has to write, and has never written.
    pub fn unwritten<'a>(&'a self, context: SubjectContext, records: &[Record]) -> Vec<Unwritten<'a>> {
        let written: HashSet<_> =
            records.iter().filter(|record| record.applied.is_some()).map(|record| &record.key).collect();
        let is_held = |key| context.reconciler.claims.holder(key).is_none_or(|holder| holder == *context.holder);
        let objects = self.desired.iter().zip(&self.states).map(|(desired, state)| (&desired.key, state.failure()));
        objects.filter(|(key, _)| !written.contains(key) && is_held(*key)).collect()
    }

    /// Creates, updates and repairs the objects. It makes no request for an object that is in place.
    /// With `returning`, these are forms that the subject no longer wants, and that others are not compared with. Only
    /// those in `returning` are then created again.
    pub async fn reconcile(
        &mut self,
        context: SubjectContext<'_>,
        returning: Option<&HashSet<ObjectKey>>,
    ) -> ReconcileResult {
        let is_wanted = returning.is_none();
        let claims = &context.reconciler.claims;
        let subject = &context.holder.subject;
        let mut records = context.inventory.records(subject);
        let mut result = ReconcileResult::default();
        let mut work = Vec::new();
        let mut offers = HashMap::new();
        for (desired, state) in self.desired.iter().zip(&mut self.states) {
            let mut listed = records.iter().position(|record| record.key == desired.key);
            // The pruner must first undo what was done under another ownership. Then this runs again.
            if listed.is_some_and(|index| records[index].ownership != desired.ownership) {
                continue;
            }
            if let Some(index) = listed.take_if(|index| is_of_earlier_subject(&records[*index], context)) {
                records.remove(index);
            }
            if desired.ownership == Ownership::Fields {
                claims.fields.join(&desired.key, context.holder);
            }
            let claim = claims.ask(desired, context.holder, listed.map(|index| &records[index]), is_wanted);
            if let Some(problem) = claim.problem(context.holder) {
                result.problems.push(desired.name_in(problem));
            }
            match claim {
                ClaimResult::Held(None) => {}
                ClaimResult::Held(Some(offer)) => drop(offers.insert(&desired.key, offer)),
                ClaimResult::Overruled(_) => {
                    // Nothing announces that the other template has stopped, and looking again costs no request.
                    result.retry_at(Instant::now() + retry_delay(Reason::Refused, 2));
                    continue;
                }
                ClaimResult::Shared | ClaimResult::Lost(_) => {
                    records.retain(|record| record.key != desired.key);
                    continue;
                }
            }
            let mut unlisted = None;
            let record = match listed {
                Some(index) => &mut records[index],
                None => unlisted.insert(Record::new(desired)),
            };
            if is_wanted {
                record.note_wanted(desired);
            }
            let Some(mut due) = state.plan(context, desired, record, &mut result).await else { continue };
            // After an earlier attempt the object may well exist, and a read is cheaper than a refused write.
            let may_exist = state.failure().is_none_or(|reason| reason == Reason::AlreadyExists);
            if due.step == Step::Create && listed.is_some() && may_exist {
                due.step = Step::Examine;
            }
            if record.applied.is_none() {
                record.api_version.clone_from(&desired.api_version);
            }
            records.extend(unlisted);
            work.push((desired, state, due));
        }
        if work.iter().any(|(desired, _, due)| desired.ownership.is_objects() && due.step != Step::Update)
            && let Err(problem) = context.inventory.commit(subject, &records).await
        {
            result.retry_after(problem, 3);
            return result;
        }
        for (desired, state, due) in work {
            let Some(index) = records.iter().position(|record| record.key == desired.key) else { continue };
            let may_create = returning.is_none_or(|returning| returning.contains(&desired.key));
            let offer = offers.get(&desired.key);
            let mut object =
                ObjectWriter { context, records: &mut records, index, state, may_create, result: &mut result };
            object.execute(desired, due, offer).await;
        }
        context.inventory.put(subject, &records);
        let objects = self.desired.iter().zip(&self.states);
        for (desired, state) in objects.filter(|(desired, _)| offers.contains_key(&desired.key)) {
            let is_written = records.iter().any(|record| record.key == desired.key && record.applied.is_some());
            if is_written || state.failure() == Some(Reason::Immutable) {
                claims.answer_offer(&desired.key, is_written);
            }
        }
        result
    }
}

/// Whether an object was created once for an earlier subject of the same name.
fn is_of_earlier_subject(record: &Record, context: SubjectContext) -> bool {
    let is_for_another = record.scope.as_ref().is_some_and(|scope| *scope != short_uid(context.subject_uid));
    record.ownership == Ownership::Once && !record.unconfirmed && is_for_another
}
