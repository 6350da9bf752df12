//! The host's memory that each tenant's admission requests hold, in lookups and in what guests returned.
//!
//! Limits bound one call. A tenant has many policies and many requests under way, so their sum needs a bound too.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use witgate_api::model::Owner;
use witgate_limits::Limits;

use crate::Failure;

/// A tenant may hold this many times the most that one call may look up or return.
const SHARE: usize = 8;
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
        Self { share: SHARE * limits.lookup_size.0.max(limits.output.0), by_tenant: Arc::default() }
    }

    pub(crate) fn add(&self, owner: &Owner, hold: &mut Hold, bytes: usize) -> Result<(), Failure> {
        let total = hold.bytes + bytes;
        if let (Owner::Tenant(tenant), true) = (owner, total > FREE) {
            let mut by_tenant = self.by_tenant.lock();
            let more = if hold.counted.is_some() { bytes } else { total };
            let held = by_tenant.get(tenant).copied().unwrap_or_default() + more;
            if held > self.share {
                return Err(Failure::Crowded(SHARE));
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
