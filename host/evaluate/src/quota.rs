//! The host's memory that each tenant's admission requests hold, in lookups and in what guests returned.
//!
//! Limits bound one call. A tenant has many policies and many requests under way, so their sum needs a bound too.
//! A tenant may take half of what the others leave, so all together stay within two shares and none is shut out.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use witgate_api::model::Owner;
use witgate_limits::Limits;

use crate::Failure;

/// A tenant that is alone may hold this many times the most that one call may look up or return.
pub(crate) const SHARE: usize = 8;
/// The share of a tenant's policies that cannot deny.
pub(crate) const ADVISORY_SHARE: usize = 2;
/// A call that holds no more is never counted, so an ordinary verdict does not depend on its neighbours.
const FREE: usize = 16 << 10;

#[derive(Clone, Debug)]
pub(crate) struct MemoryQuota {
    share: usize,
    by_tenant: Arc<Mutex<HashMap<String, usize>>>,
}

/// One call's part, which is given back when this is dropped.
#[derive(Debug, Default)]
pub(crate) struct Reservation {
    bytes: usize,
    /// None for a call that is not counted.
    pub(crate) counted: Option<(MemoryQuota, String)>,
}

impl MemoryQuota {
    pub(crate) fn new(calls: usize, limits: &Limits) -> Self {
        Self { share: calls * limits.lookup_size.0.max(limits.output.0), by_tenant: Arc::default() }
    }

    pub(crate) fn add(&self, owner: &Owner, reservation: &mut Reservation, bytes: usize) -> Result<(), Failure> {
        let total = reservation.bytes + bytes;
        if let Owner::Tenant(tenant) = owner
            && total > FREE
        {
            let mut by_tenant = self.by_tenant.lock();
            let more = if reservation.counted.is_some() { bytes } else { total };
            let held = by_tenant.get(tenant).copied().unwrap_or_default() + more;
            let others: usize = by_tenant.iter().filter(|(name, _)| *name != tenant).map(|(_, bytes)| bytes).sum();
            let room = self.share.saturating_sub(others / 2);
            if held > room {
                return Err(Failure::TenantMemory(room >> 20));
            }
            by_tenant.insert(tenant.clone(), held);
            reservation.counted.get_or_insert_with(|| (self.clone(), tenant.clone()));
        }
        reservation.bytes = total;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Some((quota, tenant)) = self.counted.take() else { return };
        let mut by_tenant = quota.by_tenant.lock();
        let left = by_tenant.remove(&tenant).unwrap_or_default().saturating_sub(self.bytes);
        if left > 0 {
            by_tenant.insert(tenant, left);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_tenants_stay_within_two_shares_and_small_calls_still_pass() {
        let quota = MemoryQuota::new(SHARE, &Limits::default());
        let fill = |number| {
            let (tenant, mut reservation) = (Owner::Tenant(format!("tenant-{number}")), Reservation::default());
            while quota.add(&tenant, &mut reservation, 1 << 20).is_ok() {}
            reservation
        };
        let reservations: Vec<_> = (0..50).map(fill).collect();
        assert_eq!([reservations[0].bytes, reservations[1].bytes], [quota.share, quota.share / 2]);
        assert!(reservations.iter().map(|reservation| reservation.bytes).sum::<usize>() <= 2 * quota.share);
        quota.add(&Owner::Tenant("modest".to_owned()), &mut Reservation::default(), FREE).unwrap();
    }
}
