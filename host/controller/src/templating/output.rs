//! A subject's objects: those of its last render, and earlier ones that are neither replaced nor pruned yet. They count
//! towards a tenant's budget.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use witgate_api::model::Owner;
use witgate_limits::{Breach, Limit, Limits};
use witgate_reconcile::{
    Desired, Holder, Inventory, ManagedObjects, ObjectKey, Problem, PruneAction, Reason, ReconcileResult, Reconciler,
    Record, SubjectContext, plan::may_return,
};

#[derive(Default)]
pub(crate) struct Output {
    pub(crate) current: ManagedObjects,
    /// Objects as they were last written, where the current render differs or lacks them.
    earlier: Vec<Desired>,
    outdated: ManagedObjects,
    /// Whether `earlier` has been given what the inventory kept across a restart.
    has_loaded_outdated: bool,
}

/// Whether the API server will not take an object as it is rendered now.
pub(crate) fn is_refusal(problem: &Problem) -> bool {
    use Reason::{Forbidden, Immutable, Invalid, MissingKind, Refused};
    matches!(problem.reason, Forbidden | Immutable | Invalid | MissingKind | Refused)
}

pub(crate) fn was_written(desired: &Desired, records: &[Record]) -> bool {
    records.iter().any(|record| record.key == desired.key && record.has_applied(desired))
}

fn is_same_form(old: &Desired, new: &Desired) -> bool {
    old.digest == new.digest && old.key == new.key
}

impl Output {
    pub(crate) fn desired(&self) -> &[Desired] {
        self.current.desired()
    }

    pub(crate) fn set_desired(&mut self, context: SubjectContext, desired: Vec<Desired>) {
        // A form that the new render repeats would be dropped again in this pass, so it is not copied.
        let changed = self.desired().iter().filter(|old| !desired.iter().any(|new| is_same_form(old, new)));
        self.remember(changed.cloned().collect());
        self.current.set_desired(context, desired);
    }

    /// Offers objects of an earlier render. Only those that are live in that form are used.
    pub(crate) fn remember(&mut self, mut earlier: Vec<Desired>) {
        earlier.retain(|new| !self.earlier.iter().any(|old| is_same_form(old, new)));
        self.earlier.append(&mut earlier);
    }

    /// What it takes to hold `desired`, beside the `records` that have not been pruned yet.
    pub(crate) fn amount(&self, desired: &[Desired], records: &[Record]) -> Amount {
        let is_dropped = |key: &ObjectKey| desired.iter().all(|form| form.key != *key);
        let unpruned = records.iter().filter(|record| is_dropped(&record.key)).count();
        let known = self.earlier.iter().chain(self.desired());
        let kept = known.filter(|form| is_dropped(&form.key) && was_written(form, records));
        Amount { objects: desired.len() + unpruned, bytes: desired.iter().chain(kept).map(Desired::size).sum() }
    }

    pub(crate) async fn reconcile(&mut self, context: SubjectContext<'_>) -> ReconcileResult {
        if !std::mem::replace(&mut self.has_loaded_outdated, true) {
            self.remember(context.inventory.outdated(&context.holder.subject));
        }
        self.current.reconcile(context, None).await
    }

    /// Drops the earlier objects that have been replaced or pruned.
    fn forget_past(&mut self, context: SubjectContext) {
        if self.earlier.is_empty() {
            return;
        }
        let (records, current) = (context.inventory.records(&context.holder.subject), self.current.desired());
        let is_replaced = |form: &Desired| current.iter().any(|new| new.key == form.key && was_written(new, &records));
        self.earlier.retain(|form| was_written(form, &records) && !is_replaced(form));
        if self.earlier.is_empty() {
            self.earlier = Vec::new();
            self.outdated = ManagedObjects::default();
        }
    }

    /// Keeps in their earlier form the objects whose update is refused, and those of `staying` that wait for a
    /// replacement or, if it `is_held`, for the prune.
    pub(crate) async fn repair_earlier(
        &mut self,
        context: SubjectContext<'_>,
        staying: &[(Record, PruneAction)],
        is_held: bool,
        result: &mut ReconcileResult,
    ) {
        self.forget_past(context);
        let is_refused = result.problems.iter().any(is_refusal);
        let (mut kept, mut returning) = (Vec::new(), HashSet::new());
        for earlier in &self.earlier {
            let is_wanted = is_refused && self.desired().iter().any(|desired| desired.key == earlier.key);
            let action = staying.iter().find(|(record, _)| record.key == earlier.key).map(|(_, action)| *action);
            let waits = |action: PruneAction| action == PruneAction::AwaitReplacement || (is_held && action.is_final());
            if is_wanted || action.is_some_and(waits) {
                kept.push(earlier.clone());
                if action.is_none_or(|action| may_return(&earlier.key, action, is_held)) {
                    returning.insert(earlier.key.clone());
                }
            }
        }
        if !kept.is_empty() {
            self.outdated.set_desired(context, kept);
            if let Some(due) = self.outdated.reconcile(context, Some(&returning)).await.next_attempt {
                result.retry_at(due);
            }
            context.inventory.keep_outdated(&context.holder.subject, self.outdated.desired());
        }
    }

    pub(crate) fn release_claims(self, reconciler: &Reconciler, inventory: &Inventory, holder: &Holder) {
        self.current.release_claims(reconciler, inventory, holder);
        self.outdated.release_claims(reconciler, inventory, holder);
    }
}

/// Objects being written at once.
const CLUSTER_WRITES: usize = 24;
const TENANT_WRITES: usize = 4;

/// Bounds what all of one tenant's templates make the controller hold in memory and store in inventories.
pub(crate) struct Budget {
    pub(crate) writes: Arc<Semaphore>,
    /// The cluster's templates are not counted.
    used: Option<Mutex<Amount>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Amount {
    pub(crate) objects: usize,
    pub(crate) bytes: usize,
}

impl Budget {
    pub(crate) fn new(owner: &Owner) -> Self {
        let is_tenant = *owner != Owner::Cluster;
        let writes = Arc::new(Semaphore::new(if is_tenant { TENANT_WRITES } else { CLUSTER_WRITES }));
        Self { writes, used: is_tenant.then(Mutex::default) }
    }
}

/// One subject's part of a budget, given back when it is dropped.
#[derive(Default)]
pub(crate) struct BudgetShare(Option<(Arc<Budget>, Amount)>);

impl BudgetShare {
    /// Leaves the share as it was if the budget has no room.
    pub(crate) fn resize(&mut self, budget: &Arc<Budget>, wanted: Amount, limits: &Limits) -> Result<(), Breach> {
        let Some(used) = &budget.used else { return Ok(()) };
        let (_, held) = self.0.get_or_insert_with(|| (budget.clone(), Amount::default()));
        let mut used = used.lock();
        let objects = used.objects - held.objects + wanted.objects;
        let bytes = used.bytes - held.bytes + wanted.bytes;
        if objects > limits.namespace_objects {
            return Err(limits.breach(Limit::NamespaceObjects));
        }
        if bytes > limits.namespace_output.0 {
            return Err(limits.breach(Limit::NamespaceOutput));
        }
        *used = Amount { objects, bytes };
        *held = wanted;
        Ok(())
    }
}

impl Drop for BudgetShare {
    fn drop(&mut self) {
        if let Some((budget, held)) = &self.0
            && let Some(used) = &budget.used
        {
            let mut used = used.lock();
            *used = Amount { objects: used.objects - held.objects, bytes: used.bytes - held.bytes };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenants_subjects_share_one_budget_and_give_their_part_back() {
        let (budget, limits) = (Arc::new(Budget::new(&Owner::Tenant("a".to_owned()))), Limits::default());
        let (mut first, mut second) = (BudgetShare::default(), BudgetShare::default());
        let all = Amount { objects: limits.namespace_objects, bytes: limits.namespace_output.0 };
        first.resize(&budget, all, &limits).unwrap();
        let mut refusal =
            |objects, bytes| second.resize(&budget, Amount { objects, bytes }, &limits).unwrap_err().limit;
        assert_eq!((refusal(1, 0), refusal(0, 1)), (Limit::NamespaceObjects, Limit::NamespaceOutput));
        drop(first);
        second.resize(&budget, all, &limits).unwrap();
    }
}
