//! Audit's metrics. Only the lease holder has the gauges, so that a standby never looks like a stalled audit.

use std::{collections::BTreeMap, fmt, sync::Arc, time::SystemTime};

use prometheus_client::{
    collector::Collector,
    encoding::DescriptorEncoder,
    metrics::{MetricType, counter::Counter, histogram::Histogram},
    registry::Registry,
};
use tokio::sync::watch;

use super::{AuditResults, result::STATUSES};

const BUCKETS: [f64; 12] = [0.1, 1.0, 5.0, 15.0, 30.0, 60.0, 180.0, 300.0, 600.0, 1200.0, 2400.0, 7200.0];

pub(crate) struct Metrics {
    pub(crate) checks: Counter,
    pub(crate) duration: Histogram,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        Self { checks: Counter::default(), duration: Histogram::new(BUCKETS) }
    }

    pub(crate) fn register(&self, registry: &mut Registry, results: watch::Receiver<Option<Arc<AuditResults>>>) {
        registry.register("witgate_audit_judgements", "Times that audit judged an object", self.checks.clone());
        let help = "Time that audit took to catch up";
        registry.register("gatekeeper_audit_duration_seconds", help, self.duration.clone());
        registry.register_collector(Box::new(Scraper(results)));
    }
}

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
