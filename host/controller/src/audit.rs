//! Checks what is already in a cluster, and reports it.
//!
//! A dispatcher gives each owner of policies a plan and a worker. Watches of metadata tell the workers which objects
//! have changed. A worker reads those, checks them and publishes its results in a store. From there they go into
//! Reports, metrics, and the formats' statuses.
//!
//! - Only the lease holder audits, and only the kinds that some policy matches.
//! - Objects pass through a page at a time. What stays of each is its version and its results.
//! - A policy sees an object again only when something that its verdict follows from has changed.
//! - Owners do not wait for each other: each has its own reads, turns and Reports.
//! - A worker publishes nothing before it has caught up, so a restart rewrites no Report.
//! - No result quotes a Secret, and no namespace's Report quotes another namespace.

mod changes;
mod dispatch;
mod fetch;
mod kinds;
mod lookups;
mod metrics;
mod plan;
mod privacy;
mod reports;
mod result;
mod store;
mod worker;

use std::{
    collections::HashSet,
    future::pending,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::Arc,
};

use prometheus_client::registry::Registry;
pub use result::{AuditResult, AuditedObject, cut};
pub use store::AuditResults;
use tokio::sync::{Semaphore, watch};
use witgate_api::model::{Owner, READER};
use witgate_cluster::{Account, tasks};
use witgate_evaluate::{Evaluator, PolicySet, World};

use self::{changes::ChangeRouter, metrics::Metrics, store::ResultStore};
use crate::{
    Services,
    admission::{Admission, Progress},
};

/// How many tenants' objects are checked at a time. Tenants that are slow share one more turn.
const TENANT_TURNS: usize = 4;

pub(crate) struct Audit {
    services: Services,
    world: Arc<dyn World>,
    sets: watch::Receiver<Option<Arc<PolicySet>>>,
    progress: watch::Receiver<Progress>,
    /// The owners whose policies in the set only stand in for those that are loading.
    loading: watch::Receiver<HashSet<Owner>>,
    metrics: Metrics,
}

/// What the parts share during one hold of the lease.
struct Context {
    audit: Arc<Audit>,
    /// Has the rights of `readRules`.
    reader: Account,
    router: Arc<ChangeRouter>,
    store: Arc<ResultStore>,
    quick_turns: Semaphore,
    slow_turns: Semaphore,
}

impl Context {
    fn evaluator(&self) -> &Evaluator {
        &self.audit.services.evaluator
    }
}

impl Audit {
    pub(crate) fn new(
        services: Services,
        world: Arc<dyn World>,
        admission: &Admission,
        sets: watch::Receiver<Option<Arc<PolicySet>>>,
    ) -> Arc<Self> {
        let (progress, loading) = (admission.progress(), admission.loading());
        Arc::new(Self { services, world, sets, progress, loading, metrics: Metrics::new() })
    }

    pub(crate) fn register_metrics(&self, registry: &mut Registry) {
        self.metrics.register(registry, self.services.audit_results.subscribe());
    }

    /// Runs for ever.
    pub(crate) async fn run(self: Arc<Self>) {
        while !self.services.options.audit_interval.is_zero() {
            tasks::while_leading(&self.services.leader, self.lead()).await;
            self.services.audit_results.send_replace(None);
        }
        pending().await
    }

    /// Runs until it is dropped.
    async fn lead(self: &Arc<Self>) {
        let services = &self.services;
        let context = Arc::new(Context {
            audit: self.clone(),
            reader: services.cluster.as_service_account(&services.namespace, READER),
            router: Arc::default(),
            store: Arc::default(),
            quick_turns: Semaphore::new(TENANT_TURNS),
            slow_turns: Semaphore::new(1),
        });
        let mut of_cluster = context.store.of_cluster.subscribe();
        let _dispatcher = tasks::spawn("directing audit", dispatch::run(context.clone()));
        let reports = || reports::run(services.clone(), self.world.clone(), context.store.clone());
        let _reports = (!services.options.no_reports).then(|| tasks::spawn("audit's Reports", reports()));
        // Passed on from here, so that a worker which is being stopped cannot publish after the lease is lost.
        while of_cluster.changed().await.is_ok() {
            let Some(results) = of_cluster.borrow_and_update().clone() else { continue };
            self.metrics.duration.observe(results.took.as_secs_f64());
            services.audit_results.send_replace(Some(results));
        }
    }
}

/// Tells values apart within this process. It is never stored.
fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
