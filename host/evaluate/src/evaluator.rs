use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use weak_table::WeakValueHashMap;
use witgate_api::model::Owner;
use witgate_limits::Limits;
use witgate_sandbox::{Component, EngineImage, Sandbox};

use crate::{
    SyncedData,
    engines::Engines,
    guest::CheckedSource,
    quota::{ADVISORY_SHARE, MemoryQuota, SHARE},
    schedule::Scheduler,
    usage::Meters,
};

/// Loads and runs guests. Clones share their threads, warm engines and synced data.
#[derive(Clone)]
pub struct Evaluator(pub(crate) Arc<Parts>);

pub(crate) struct Parts {
    pub(crate) sandbox: Sandbox,
    pub(crate) engines: Engines,
    pub(crate) scheduler: Scheduler,
    pub(crate) quota: MemoryQuota,
    /// For the policies that cannot deny, which are counted apart.
    pub(crate) advisory_quota: MemoryQuota,
    /// By digest, for as long as a guest uses them.
    pub(crate) components: Mutex<WeakValueHashMap<String, Weak<Component>>>,
    pub(crate) sources: Mutex<WeakValueHashMap<(Owner, String), Weak<CheckedSource>>>,
    pub(crate) meters: Meters,
}

impl Evaluator {
    pub fn new(sandbox: Sandbox, engines: &'static [EngineImage]) -> Self {
        Self(Arc::new(Parts {
            engines: Engines::new(sandbox.clone(), engines),
            scheduler: Scheduler::new(sandbox.limits(), sandbox.thread_stack_size()),
            quota: MemoryQuota::new(SHARE, sandbox.limits()),
            advisory_quota: MemoryQuota::new(ADVISORY_SHARE, sandbox.limits()),
            components: Mutex::default(),
            sources: Mutex::default(),
            meters: Meters::default(),
            sandbox,
        }))
    }

    pub fn limits(&self) -> &Limits {
        self.0.sandbox.limits()
    }

    /// Drops the warm engines of a namespace that has ended, and zeroes what its policies and templates have cost.
    pub fn forget_tenant(&self, namespace: &str) {
        let owner = Owner::Tenant(namespace.to_owned());
        self.0.engines.forget(&owner);
        self.0.meters.reset(&owner);
    }

    /// What the cluster's Rego policies see as `data.inventory`.
    pub fn synced_data(&self) -> &SyncedData {
        &self.0.engines.synced
    }
}
