//! Audit's metrics. Only the lease holder has the gauges, so that a standby never looks like a stalled audit.

use std::{
    collections::BTreeMap,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::DescriptorEncoder,
    metrics::{MetricType, counter::Counter, histogram::Histogram},
    registry::Registry,
};
use witgate_api::model::Id;

const BUCKETS: [f64; 12] = [0.1, 1.0, 5.0, 15.0, 30.0, 60.0, 180.0, 300.0, 600.0, 1200.0, 2400.0, 7200.0];

/// Of the cluster's policies.
#[derive(Debug)]
pub(crate) struct Summary {
    pub(crate) objects: usize,
    pub(crate) started: SystemTime,
    pub(crate) took: Duration,
    pub(crate) results: BTreeMap<&'static str, usize>,
    /// The Constraints', by action.
    pub(crate) violations: BTreeMap<&'static str, usize>,
    /// For each Constraint that Gatekeeper has audited too.
    pub(crate) disagreements: BTreeMap<Id, usize>,
}

#[derive(Debug)]
pub(crate) struct Metrics {
    judgements: Counter,
    duration: Histogram,
    summary: Mutex<Option<Summary>>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { judgements: Counter::default(), duration: Histogram::new(BUCKETS), summary: Mutex::default() }
    }
}

impl Metrics {
    pub(crate) fn register(self: &Arc<Self>, registry: &mut Registry) {
        registry.register("witgate_audit_judgements", "Times that audit judged an object", self.judgements.clone());
        registry.register(
            "gatekeeper_audit_duration_seconds",
            "Time that audit took to catch up",
            self.duration.clone(),
        );
        registry.register_collector(Box::new(Scraper(self.clone())));
    }

    pub(crate) fn count_judgement(&self) {
        self.judgements.inc();
    }

    pub(crate) fn publish(&self, summary: Summary, is_new_run: bool) {
        if is_new_run {
            self.duration.observe(summary.took.as_secs_f64());
        }
        *self.summary.lock() = Some(summary);
    }

    pub(crate) fn withdraw(&self) {
        *self.summary.lock() = None;
    }
}

#[derive(Debug)]
struct Scraper(Arc<Metrics>);

impl Collector for Scraper {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let summary = self.0.summary.lock();
        let Some(Summary { objects, started, took, results, violations, disagreements }) = &*summary else {
            return Ok(());
        };
        let seconds = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        for (name, help, value) in [
            ("witgate_audit_objects", "Objects that the cluster's policies audit.", *objects as u64),
            ("gatekeeper_audit_last_run_time", "When audit last began to catch up.", seconds(*started)),
            ("gatekeeper_audit_last_run_end_time", "When audit last caught up.", seconds(*started + *took)),
        ] {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
        }
        for (name, help, label, counts) in [
            ("witgate_audit_results", "Results of the cluster's policies.", "result", results),
            ("gatekeeper_violations", "Violations of Constraints.", "enforcement_action", violations),
        ] {
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (value, count) in counts {
                metric.encode_family(&[(label, *value)])?.encode_gauge(&(*count as u64))?;
            }
        }
        let help = "Violations of a Constraint that only witgate's or only Gatekeeper's audit has found.";
        let mut metric = encoder.encode_descriptor("witgate_audit_disagreements", help, None, MetricType::Gauge)?;
        for (id, count) in disagreements {
            metric.encode_family(&[("kind", &*id.kind), ("name", &*id.name)])?.encode_gauge(&(*count as u64))?;
        }
        Ok(())
    }
}
