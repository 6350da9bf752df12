//! A subject's objects: those of its last render, and earlier ones that are neither replaced nor pruned yet.

use witgate_reconcile::{
    Desired, Holder, Holding, Inventory, ObjectKey, Outcome, Pass, Problem, Reason, Reconciler, Record,
};

use crate::budget::Amount;

#[derive(Default)]
pub(crate) struct Output {
    current: Holding,
    /// Objects as they were last written, where the current render differs or lacks them.
    earlier: Vec<Desired>,
    standby: Holding,
    /// Whether `earlier` has been given what the inventory kept across a restart.
    has_recalled: bool,
}

/// Whether the API server will not take an object as it is rendered now.
pub(crate) fn is_refusal(problem: &Problem) -> bool {
    use Reason::{Forbidden, Immutable, Invalid, MissingKind, Refused};
    matches!(problem.reason, Forbidden | Immutable | Invalid | MissingKind | Refused)
}

pub(crate) fn was_written(desired: &Desired, records: &[Record]) -> bool {
    records.iter().any(|record| record.key == desired.key && record.has_applied(desired))
}

impl Output {
    pub(crate) fn desired(&self) -> &[Desired] {
        self.current.desired()
    }

    pub(crate) fn desire(&mut self, pass: Pass, desired: Vec<Desired>) {
        self.remember(self.current.desired().to_vec());
        self.current.desire(pass, desired);
    }

    /// Offers objects of an earlier render. Only those that are live in that form are used.
    pub(crate) fn remember(&mut self, mut earlier: Vec<Desired>) {
        earlier.retain(|new| self.earlier.iter().all(|own| own.key != new.key || own.digest() != new.digest()));
        self.earlier.append(&mut earlier);
    }

    pub(crate) fn forget_failures(&mut self) {
        self.current.retry_now();
    }

    /// What it takes to hold `desired`, beside the `records` that have not been pruned yet.
    pub(crate) fn amount(&self, desired: &[Desired], records: &[Record]) -> Amount {
        let is_dropped = |key: &ObjectKey| desired.iter().all(|own| own.key != *key);
        let unpruned = records.iter().filter(|record| is_dropped(&record.key)).count();
        let known = self.earlier.iter().chain(self.desired());
        let kept = known.filter(|own| is_dropped(&own.key) && was_written(own, records));
        Amount { objects: desired.len() + unpruned, bytes: desired.iter().chain(kept).map(Desired::size).sum() }
    }

    /// A refused update must not switch off the repair of what it was to replace.
    pub(crate) async fn settle(&mut self, pass: Pass<'_>) -> Outcome {
        if !std::mem::replace(&mut self.has_recalled, true) {
            self.remember(pass.inventory.outdated(&pass.holder.subject));
        }
        let mut outcome = self.current.settle(pass).await;
        self.forget_past(pass);
        if outcome.problems.iter().any(|problem| is_refusal(problem) || problem.reason == Reason::AlreadyExists) {
            self.repair_earlier(pass, &mut outcome).await;
        }
        outcome
    }

    /// Drops the earlier objects that have been replaced or pruned.
    pub(crate) fn forget_past(&mut self, pass: Pass) {
        if self.earlier.is_empty() {
            return;
        }
        let (records, current) = (pass.inventory.records(&pass.holder.subject), self.current.desired());
        let is_replaced = |own: &Desired| current.iter().any(|new| new.key == own.key && was_written(new, &records));
        self.earlier.retain(|own| was_written(own, &records) && !is_replaced(own));
        if self.earlier.is_empty() {
            (self.earlier, self.standby) = Default::default();
        }
    }

    pub(crate) async fn repair_earlier(&mut self, pass: Pass<'_>, outcome: &mut Outcome) {
        if !self.earlier.is_empty() {
            self.standby.desire(pass, self.earlier.clone());
            self.standby.settle_outdated(pass).await.again.into_iter().for_each(|due| outcome.retry_at(due));
            pass.inventory.keep_outdated(&pass.holder.subject, &self.earlier);
        }
    }

    pub(crate) fn vacate(self, reconciler: &Reconciler, inventory: &Inventory, holder: &Holder) {
        [self.current, self.standby].into_iter().for_each(|holding| holding.vacate(reconciler, inventory, holder));
    }
}
