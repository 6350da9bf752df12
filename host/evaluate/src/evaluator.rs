use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::broadcast;
use weak_table::WeakValueHashMap;
use witgate_api::model::{Id, Owner};
use witgate_limits::Limits;
use witgate_sandbox::{Component, EngineImage, LibraryImage, Sandbox};

use crate::{
    SyncedData,
    engines::Engines,
    guest::CheckedSource,
    library::LibraryModule,
    quota::{ADVISORY_SHARE, MemoryQuota, SHARE},
    schedule::Scheduler,
};

/// Loads and runs guests. Clones share their threads, warm engines and synced data.
#[derive(Clone)]
pub struct Evaluator(pub(crate) Arc<Parts>);

pub(crate) struct Parts {
    pub(crate) sandbox: Sandbox,
    pub(crate) engines: Engines,
    pub(crate) library: Vec<LibraryModule>,
    pub(crate) scheduler: Scheduler,
    pub(crate) quota: MemoryQuota,
    /// For the policies that cannot deny, which are counted apart.
    pub(crate) advisory_quota: MemoryQuota,
    /// By digest, for as long as a guest uses them.
    pub(crate) components: Mutex<WeakValueHashMap<String, Weak<Component>>>,
    pub(crate) sources: Mutex<WeakValueHashMap<(Owner, String), Weak<CheckedSource>>>,
    meters: Mutex<WeakValueHashMap<Id, Weak<Meter>>>,
    slow_calls: broadcast::Sender<Id>,
}

/// What a policy or template has cost. The totals last across revisions, for as long as one is loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub calls: u64,
    /// Calls that ended in a breach, a trap or an error.
    pub failures: u64,
    pub cpu: Duration,
}

pub(crate) struct Meter {
    id: Id,
    usage: Mutex<Usage>,
}

impl Evaluator {
    pub fn new(sandbox: Sandbox, engines: &'static [EngineImage], library: &'static [LibraryImage]) -> Self {
        Self(Arc::new(Parts {
            engines: Engines::new(sandbox.clone(), engines),
            library: library.iter().map(LibraryModule::new).collect(),
            scheduler: Scheduler::new(sandbox.limits(), sandbox.thread_stack_size()),
            quota: MemoryQuota::of_calls(SHARE, sandbox.limits()),
            advisory_quota: MemoryQuota::of_calls(ADVISORY_SHARE, sandbox.limits()),
            components: Mutex::default(),
            sources: Mutex::default(),
            meters: Mutex::default(),
            slow_calls: broadcast::Sender::new(64),
            sandbox,
        }))
    }

    pub fn limits(&self) -> &Limits {
        self.0.sandbox.limits()
    }

    /// Compiles the engines now if this machine needs that, so that no request waits for it. Blocks meanwhile.
    pub fn compile_engines(&self) {
        self.0.engines.compile();
    }

    /// Drops the warm engines of a namespace that has ended, and zeroes what its policies and templates have cost.
    pub fn forget_tenant(&self, namespace: &str) {
        let owner = Owner::Tenant(namespace.to_owned());
        self.0.engines.forget(&owner);
        // In place, since a policy of the next owner may have taken over the meter already.
        for meter in self.0.meters.lock().values().filter(|meter| meter.id.owner() == owner) {
            *meter.usage.lock() = Usage::default();
        }
    }

    /// What the cluster's Rego policies see as `data.inventory`.
    pub fn synced_data(&self) -> &SyncedData {
        &self.0.engines.synced
    }

    /// The usage of every loaded policy and template that has been called.
    pub fn usage(&self) -> Vec<(Id, Usage)> {
        let meters: Vec<_> = self.0.meters.lock().values().collect();
        meters.iter().map(|meter| (meter.id.clone(), *meter.usage.lock())).filter(|(_, used)| used.calls > 0).collect()
    }

    /// Names the policy or template of each call that succeeds with more than a tenth of its time used.
    pub fn slow_calls(&self) -> broadcast::Receiver<Id> {
        self.0.slow_calls.subscribe()
    }

    pub(crate) fn is_slow(&self, cpu: Duration) -> bool {
        cpu > self.limits().call_time / 10
    }

    pub(crate) fn meter(&self, id: &Id) -> Arc<Meter> {
        let new_meter = || Arc::new(Meter { id: id.clone(), usage: Mutex::default() });
        self.0.meters.lock().entry(id.clone()).or_insert_with(new_meter)
    }

    pub(crate) fn count_call(&self, meter: &Meter, cpu: Duration, failed: bool) {
        let mut usage = meter.usage.lock();
        usage.calls += 1;
        usage.failures += u64::from(failed);
        usage.cpu += cpu;
        if !failed && self.is_slow(cpu) {
            let _ = self.0.slow_calls.send(meter.id.clone());
        }
    }
}
