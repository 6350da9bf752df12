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
const SHARE: usize = 8;
/// The same for its policies that cannot deny, which are counted apart.
const ADVISORY_SHARE: usize = 2;
/// A call that holds no more is never counted, so an ordinary verdict does not depend on its neighbours.
const FREE: usize = 16 << 10;

#[derive(Clone, Debug)]
pub(crate) struct Holdings {
    share: usize,
    by_tenant: Arc<Mutex<HashMap<String, usize>>>,
}

/// One call's part, which is given back when this is dropped.
#[derive(Debug, Default)]
pub(crate) struct Hold {
    bytes: usize,
    counted: Option<(Holdings, String)>,
}

impl Holdings {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self::of(SHARE, limits)
    }

    pub(crate) fn advisory(limits: &Limits) -> Self {
        Self::of(ADVISORY_SHARE, limits)
    }

    fn of(calls: usize, limits: &Limits) -> Self {
        Self { share: calls * limits.lookup_size.0.max(limits.output.0), by_tenant: Arc::default() }
    }

    pub(crate) fn add(&self, owner: &Owner, hold: &mut Hold, bytes: usize) -> Result<(), Failure> {
        let total = hold.bytes + bytes;
        if let (Owner::Tenant(tenant), true) = (owner, total > FREE) {
            let mut by_tenant = self.by_tenant.lock();
            let more = if hold.counted.is_some() { bytes } else { total };
            let held = by_tenant.get(tenant).copied().unwrap_or_default() + more;
            let others: usize = by_tenant.iter().filter(|(name, _)| *name != tenant).map(|(_, bytes)| bytes).sum();
            let room = self.share.saturating_sub(others / 2);
            if held > room {
                return Err(Failure::Crowded(room >> 20));
            }
            by_tenant.insert(tenant.clone(), held);
            hold.counted.get_or_insert_with(|| (self.clone(), tenant.clone()));
        }
        hold.bytes = total;
        Ok(())
    }
}

impl Hold {
    pub(crate) fn is_counted(&self) -> bool {
        self.counted.is_some()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let Some((holdings, tenant)) = self.counted.take() else { return };
        let mut by_tenant = holdings.by_tenant.lock();
        let left = by_tenant.remove(&tenant).unwrap_or_default().saturating_sub(self.bytes);
        by_tenant.extend((left > 0).then_some((tenant, left)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_tenants_stay_within_two_shares_and_small_calls_still_pass() {
        let holdings = Holdings::new(&Limits::default());
        let fill = |number| {
            let (tenant, mut hold) = (Owner::Tenant(format!("tenant-{number}")), Hold::default());
            while holdings.add(&tenant, &mut hold, 1 << 20).is_ok() {}
            hold
        };
        let holds: Vec<_> = (0..50).map(fill).collect();
        assert_eq!([holds[0].bytes, holds[1].bytes], [holdings.share, holdings.share / 2]);
        assert!(holds.iter().map(|hold| hold.bytes).sum::<usize>() <= 2 * holdings.share);
        holdings.add(&Owner::Tenant("modest".to_owned()), &mut Hold::default(), FREE).unwrap();
    }
}
