//! A subject's objects: those of its last render, and earlier ones that are neither replaced nor pruned yet.

use std::collections::HashSet;

use witgate_reconcile::{
    Desired, Holder, Inventory, ManagedObjects, ObjectKey, Problem, PruneAction, Reason, ReconcileResult, Reconciler,
    Record, SubjectContext,
    plan::{Unwritten, may_return},
};

use crate::templating::budget::Amount;

#[derive(Default)]
pub(crate) struct Output {
    current: ManagedObjects,
    /// Objects as they were last written, where the current render differs or lacks them.
    earlier: Vec<Desired>,
    standby: ManagedObjects,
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

    pub(crate) fn set_desired(&mut self, pass: SubjectContext, desired: Vec<Desired>) {
        self.remember(self.current.desired().to_vec());
        self.current.set_desired(pass, desired);
    }

    /// Offers objects of an earlier render. Only those that are live in that form are used.
    pub(crate) fn remember(&mut self, mut earlier: Vec<Desired>) {
        earlier.retain(|new| self.earlier.iter().all(|form| form.key != new.key || form.digest() != new.digest()));
        self.earlier.append(&mut earlier);
    }

    pub(crate) fn forget_failures(&mut self) {
        self.current.retry_now();
    }

    /// What it takes to hold `desired`, beside the `records` that have not been pruned yet.
    pub(crate) fn amount(&self, desired: &[Desired], records: &[Record]) -> Amount {
        let is_dropped = |key: &ObjectKey| desired.iter().all(|form| form.key != *key);
        let unpruned = records.iter().filter(|record| is_dropped(&record.key)).count();
        let known = self.earlier.iter().chain(self.desired());
        let kept = known.filter(|form| is_dropped(&form.key) && was_written(form, records));
        Amount { objects: desired.len() + unpruned, bytes: desired.iter().chain(kept).map(Desired::size).sum() }
    }

    pub(crate) async fn reconcile(&mut self, pass: SubjectContext<'_>) -> ReconcileResult {
        if !std::mem::replace(&mut self.has_recalled, true) {
            self.remember(pass.inventory.outdated(&pass.holder.subject));
        }
        self.current.reconcile(pass).await
    }

    pub(crate) fn unwritten(&self, pass: SubjectContext, records: &[Record]) -> Vec<Unwritten<'_>> {
        self.current.unwritten(pass, records)
    }

    /// Drops the earlier objects that have been replaced or pruned.
    fn forget_past(&mut self, pass: SubjectContext) {
        if self.earlier.is_empty() {
            return;
        }
        let (records, current) = (pass.inventory.records(&pass.holder.subject), self.current.desired());
        let is_replaced = |form: &Desired| current.iter().any(|new| new.key == form.key && was_written(new, &records));
        self.earlier.retain(|form| was_written(form, &records) && !is_replaced(form));
        if self.earlier.is_empty() {
            (self.earlier, self.standby) = Default::default();
        }
    }

    /// Keeps in their earlier form the objects whose update is refused, and those of `staying` that wait for a
    /// replacement or, if it `is_held`, for the prune.
    pub(crate) async fn repair_earlier(
        &mut self,
        pass: SubjectContext<'_>,
        staying: &[(Record, PruneAction)],
        is_held: bool,
        outcome: &mut ReconcileResult,
    ) {
        self.forget_past(pass);
        let is_refused = outcome.problems.iter().any(is_refusal);
        let (mut kept, mut returning) = (Vec::new(), HashSet::new());
        for earlier in &self.earlier {
            let is_wanted = is_refused && self.desired().iter().any(|desired| desired.key == earlier.key);
            let fate = staying.iter().find(|(record, _)| record.key == earlier.key).map(|(_, fate)| *fate);
            if is_wanted
                || fate.is_some_and(|fate| fate == PruneAction::AwaitReplacement || (is_held && fate.is_final()))
            {
                kept.push(earlier.clone());
                let returns = fate.is_none_or(|fate| may_return(&earlier.key, fate, is_held));
                returning.extend(returns.then(|| earlier.key.clone()));
            }
        }
        if !kept.is_empty() {
            self.standby.set_desired(pass, kept);
            self.standby
                .reconcile_outdated(pass, &returning)
                .await
                .next_attempt
                .into_iter()
                .for_each(|due| outcome.retry_at(due));
            pass.inventory.keep_outdated(&pass.holder.subject, self.standby.desired());
        }
    }

    pub(crate) fn release_claims(self, reconciler: &Reconciler, inventory: &Inventory, holder: &Holder) {
        [self.current, self.standby]
            .into_iter()
            .for_each(|holding| holding.release_claims(reconciler, inventory, holder));
    }
}
