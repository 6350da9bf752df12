//! Checks what is already in a cluster, and reports it.
//!
//! A dispatcher gives each owner of policies a plan and a worker. Watches of metadata tell the workers which objects
//! have changed. A worker reads those, checks them and publishes its results in a store. From there they go into
//! Reports, metrics and statuses. A [`Preview`] checks objects in the same way, once, for `witgate report -f`.
//!
//! - Only the lease holder audits, and only the kinds that some policy matches.
//! - Objects pass through a page at a time. What stays of each is its version and its results.
//! - A policy sees an object again only when something that its verdict follows from has changed.
//! - Owners do not wait for each other: each has its own reads, turns and Reports.
//! - A worker publishes nothing before it has caught up, so a restart rewrites no Report.
//! - No result quotes a Secret, and no namespace's Report quotes another namespace.

pub(crate) mod fetch;
mod kinds;
mod lookups;
mod metrics;
mod plan;
mod preview;
mod reports;
mod result;
mod state;
mod store;
mod worker;

use std::{
    collections::HashSet,
    future::pending,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::Arc,
};

pub use preview::{Preview, WORKLOAD_KINDS};
use prometheus_client::{
    metrics::{counter::Counter, histogram::Histogram},
    registry::Registry,
};
pub use reports::read::{ObjectName, Report, ReportedResult, Reports, Status, Unreported};
pub use result::{AuditResult, AuditedObject, cut};
pub(crate) use state::AuditView;
pub use state::{AuditState, Phase};
pub use store::AuditResults;
use tokio::sync::{Semaphore, watch};
use witgate_api::model::{Owner, READER};
use witgate_cluster::{Account, tasks};
use witgate_evaluate::{Evaluator, PolicySet, World};

use self::{kinds::ChangeRouter, store::ResultStore};
use crate::{
    Services,
    admission::{Admission, Progress},
};

/// How many tenants' objects are checked at a time. Tenants that are slow share one more turn.
const TENANT_TURNS: usize = 4;
const BUCKETS: [f64; 12] = [0.1, 1.0, 5.0, 15.0, 30.0, 60.0, 180.0, 300.0, 600.0, 1200.0, 2400.0, 7200.0];

pub(crate) struct Audit {
    services: Services,
    world: Arc<dyn World>,
    sets: watch::Receiver<Option<Arc<PolicySet>>>,
    progress: watch::Receiver<Progress>,
    /// The owners whose policies in the set only stand in for those that are loading.
    loading: watch::Receiver<HashSet<Owner>>,
    checks: Counter,
    duration: Histogram,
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
        let (checks, duration) = (Counter::default(), Histogram::new(BUCKETS));
        Arc::new(Self { services, world, sets, progress, loading, checks, duration })
    }

    pub(crate) fn register_metrics(&self, registry: &mut Registry) {
        registry.register("witgate_audit_judgements", "Times that audit judged an object", self.checks.clone());
        let help = "Time that audit took to catch up";
        registry.register("gatekeeper_audit_duration_seconds", help, self.duration.clone());
        registry.register_collector(Box::new(metrics::Scraper(self.services.audit.clone())));
    }

    /// Runs for ever.
    pub(crate) async fn run(self: Arc<Self>) {
        while !self.services.options.audit_interval.is_zero() {
            tasks::while_leading(&self.services.leader, self.lead()).await;
            self.services.audit_results.send_replace(None);
            self.services.audit.show(None);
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
        services.audit.show(Some(&context));
        let mut of_cluster = context.store.of_cluster.subscribe();
        let _dispatcher = tasks::spawn("directing audit", plan::dispatch(context.clone()));
        let reports = || reports::run(services.clone(), self.world.clone(), context.store.clone());
        let _reports = (!services.options.no_reports).then(|| tasks::spawn("audit's Reports", reports()));
        // Passed on from here, so that a worker which is being stopped cannot publish after the lease is lost.
        while of_cluster.changed().await.is_ok() {
            let Some(results) = of_cluster.borrow_and_update().clone() else { continue };
            self.duration.observe(results.took.as_secs_f64());
            services.audit_results.send_replace(Some(results));
        }
    }
}

/// Tells values apart within this process. It is never stored.
fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
