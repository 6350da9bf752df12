use std::sync::Arc;

use witgate_api::model::Owner;
use witgate_limits::Limits;
use witgate_sandbox::{EngineImage, Sandbox};

use crate::{Inventory, engines::Engines, holdings::Holdings, load::Shared, schedule::Scheduler, usage::Meters};

/// Loads and runs guests. Clones share their threads, warm engines and inventory.
#[derive(Clone)]
pub struct Evaluator(pub(crate) Arc<Parts>);

pub(crate) struct Parts {
    pub(crate) sandbox: Sandbox,
    pub(crate) engines: Engines,
    pub(crate) scheduler: Scheduler,
    pub(crate) holdings: Holdings,
    pub(crate) advisory_holdings: Holdings,
    pub(crate) shared: Shared,
    pub(crate) meters: Meters,
}

impl Evaluator {
    pub fn new(sandbox: Sandbox, engines: &'static [EngineImage]) -> Self {
        Self(Arc::new(Parts {
            engines: Engines::new(sandbox.clone(), engines),
            scheduler: Scheduler::new(sandbox.limits(), sandbox.thread_stack_size()),
            holdings: Holdings::new(sandbox.limits()),
            advisory_holdings: Holdings::advisory(sandbox.limits()),
            shared: Shared::default(),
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
    pub fn inventory(&self) -> &Inventory {
        &self.0.engines.inventory
    }
}
