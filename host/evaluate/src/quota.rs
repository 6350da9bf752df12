//! Divides an amount of the host's memory among tenants, such as what their admission requests hold.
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
/// A reservation that holds no more is never counted, so an ordinary verdict does not depend on its neighbours.
const FREE: usize = 16 << 10;

/// Clones share what is held.
#[derive(Clone, Debug)]
pub struct MemoryQuota {
    share: usize,
    held: Arc<Mutex<Held>>,
}

#[derive(Debug, Default)]
struct Held {
    by_tenant: HashMap<String, usize>,
    total: usize,
}

/// A part of one quota for one tenant, which is given back when this is dropped.
#[derive(Debug, Default)]
pub struct Reservation {
    bytes: usize,
    /// None while it is not counted.
    pub(crate) counted: Option<(MemoryQuota, String)>,
}

impl MemoryQuota {
    /// `share` is the bytes that a tenant may hold when it is alone.
    pub fn new(share: usize) -> Self {
        Self { share, held: Arc::default() }
    }

    pub(crate) fn of_calls(calls: usize, limits: &Limits) -> Self {
        Self::new(calls * limits.lookup_size.0.max(limits.output.0))
    }

    pub(crate) fn add(&self, owner: &Owner, reservation: &mut Reservation, bytes: usize) -> Result<(), Failure> {
        let Owner::Tenant(tenant) = owner else { return Ok(()) };
        self.grow(tenant, reservation, bytes).map_err(|room| Failure::TenantMemory(room >> 20))
    }

    /// An error changes nothing, and gives the most bytes that the tenant may hold just now.
    pub fn grow(&self, tenant: &str, reservation: &mut Reservation, bytes: usize) -> Result<(), usize> {
        let total = reservation.bytes + bytes;
        if total > FREE || reservation.counted.is_some() {
            let mut held = self.held.lock();
            let more = if reservation.counted.is_some() { bytes } else { total };
            let before = held.by_tenant.get(tenant).copied().unwrap_or_default();
            let room = self.share.saturating_sub((held.total - before) / 2);
            if before + more > room {
                return Err(room);
            }
            held.by_tenant.insert(tenant.to_owned(), before + more);
            held.total += more;
            reservation.counted.get_or_insert_with(|| (self.clone(), tenant.to_owned()));
        }
        reservation.bytes = total;
        Ok(())
    }
}

impl Reservation {
    pub fn shrink(&mut self, bytes: usize) {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        let Some((quota, tenant)) = &self.counted else { return };
        let mut held = quota.held.lock();
        held.total -= bytes;
        if let Some(of_tenant) = held.by_tenant.get_mut(tenant) {
            *of_tenant -= bytes;
            if *of_tenant == 0 {
                held.by_tenant.remove(tenant);
            }
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_tenants_stay_within_two_shares_and_small_calls_still_pass() {
        let quota = MemoryQuota::of_calls(SHARE, &Limits::default());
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
