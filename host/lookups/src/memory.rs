//! Each owner's part of the memory that holds watched objects.

use witgate_api::model::Owner;
use witgate_evaluate::{MemoryQuota, Reservation};
use witgate_limits::Limits;

/// The cluster's share, as a multiple of a tenant's.
const CLUSTER_SHARES: usize = 4;

/// Memory for one purpose, of which each owner gets the `lookup-cache` limit. Tenants cannot take the cluster's part.
#[derive(Clone)]
pub struct MemoryPool {
    of_cluster: MemoryQuota,
    of_tenants: MemoryQuota,
}

impl MemoryPool {
    pub fn new(limits: &Limits) -> Self {
        let share = limits.lookup_cache.0;
        Self { of_cluster: MemoryQuota::new(CLUSTER_SHARES * share), of_tenants: MemoryQuota::new(share) }
    }

    pub fn open(&self, owner: &Owner) -> MemoryUse {
        let (quota, name) = match owner {
            Owner::Cluster => (&self.of_cluster, ""),
            Owner::Tenant(namespace) => (&self.of_tenants, namespace.as_str()),
        };
        MemoryUse { quota: quota.clone(), name: name.to_owned(), reservation: Reservation::default() }
    }
}

/// What one user holds of its owner's part. Dropping it gives all back.
pub struct MemoryUse {
    quota: MemoryQuota,
    name: String,
    reservation: Reservation,
}

impl MemoryUse {
    /// Says whether there was room.
    #[must_use]
    pub fn take(&mut self, bytes: usize) -> bool {
        self.quota.grow(&self.name, &mut self.reservation, bytes).is_ok()
    }

    pub fn give_back(&mut self, bytes: usize) {
        self.reservation.shrink(bytes);
    }
}
