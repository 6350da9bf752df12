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

pub(crate) mod fetch;
mod kinds;
mod lookups;
mod plan;
mod reports;
mod result;
mod store;
mod worker;

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    future::pending,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::Arc,
    time::SystemTime,
};

use prometheus_client::{
    collector::Collector,
    encoding::DescriptorEncoder,
    metrics::{MetricType, counter::Counter, histogram::Histogram},
    registry::Registry,
};
pub use result::{AuditResult, AuditedObject, cut};
pub use store::AuditResults;
use tokio::sync::{Semaphore, watch};
use witgate_api::model::{Owner, READER};
use witgate_cluster::{Account, tasks};
use witgate_evaluate::{Evaluator, PolicySet, World};

use self::{kinds::ChangeRouter, result::STATUSES, store::ResultStore};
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
        registry.register_collector(Box::new(Scraper(self.services.audit_results.subscribe())));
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

/// Only the lease holder has these gauges, so that a standby never looks like a stalled audit.
struct Scraper(watch::Receiver<Option<Arc<AuditResults>>>);

impl fmt::Debug for Scraper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scraper").finish_non_exhaustive()
    }
}

impl Collector for Scraper {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Some(results) = self.0.borrow().clone() else { return Ok(()) };
        let AuditResults { objects, started, took, .. } = *results;
        let seconds = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        for (name, help, value) in [
            ("witgate_audit_objects", "Objects that the cluster's policies audit.", objects as u64),
            ("gatekeeper_audit_last_run_time", "When audit last began to catch up.", seconds(started)),
            ("gatekeeper_audit_last_run_end_time", "When audit last caught up.", seconds(started + took)),
        ] {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
        }
        let mut counts = BTreeMap::from(STATUSES.map(|status| (status, 0_u64)));
        for (_, _, result) in results.iter() {
            *counts.entry(result.status()).or_default() += 1;
        }
        let help = "Results of the cluster's policies.";
        let mut metric = encoder.encode_descriptor("witgate_audit_results", help, None, MetricType::Gauge)?;
        counts.iter().try_for_each(|(result, count)| metric.encode_family(&[("result", *result)])?.encode_gauge(count))
    }
}

/// Tells values apart within this process. It is never stored.
fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
