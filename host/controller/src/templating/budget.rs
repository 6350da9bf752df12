//! Bounds what one tenant's templates make the controller hold in memory and store in inventories.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use witgate_api::model::Owner;
use witgate_limits::{Breach, Limit, Limits};

/// Objects being written at once.
const CLUSTER_WRITES: usize = 24;
const TENANT_WRITES: usize = 4;

/// What all of an owner's templates share.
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
