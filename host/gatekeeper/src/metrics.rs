//! The `gatekeeper_*` metrics, under Gatekeeper's names and labels.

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
    metrics::{MetricType, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};
use witgate_webhook::{Answered, Stage};

use crate::kinds::Group;

const BUCKETS: [f64; 16] = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 2.0, 3.0, 5.0, 10.0];

pub(crate) const VIOLATIONS: &str = "gatekeeper_violations";
pub(crate) const DISAGREEMENTS: &str = "witgate_audit_disagreements";

type Label = (&'static str, &'static str);
type Labels = Vec<(&'static str, String)>;

/// The series of some gauges, by the name of the metric.
#[derive(Debug, Default)]
pub(crate) struct Gauges(BTreeMap<&'static str, BTreeMap<Labels, u64>>);

impl Gauges {
    /// Shows the metric even if it has no series.
    pub(crate) fn declare(&mut self, name: &'static str) {
        self.0.entry(name).or_default();
    }

    pub(crate) fn add(&mut self, name: &'static str, labels: &[(&'static str, &str)], count: usize) {
        let labels = labels.iter().map(|(key, value)| (*key, (*value).to_owned())).collect();
        *self.0.entry(name).or_default().entry(labels).or_default() += count as u64;
    }
}

/// A count and a histogram of one sort of event.
#[derive(Clone)]
struct Timed {
    /// As a counter, it would get a suffix that Gatekeeper's lacks.
    count: Family<Vec<Label>, Gauge>,
    duration: Family<[Label; 1], Histogram, fn() -> Histogram>,
}

impl Default for Timed {
    fn default() -> Self {
        Self { count: Family::default(), duration: Family::new_with_constructor(|| Histogram::new(BUCKETS)) }
    }
}

impl Timed {
    fn observe(&self, status: Label, detail: Option<Label>, took: Duration) {
        self.count.get_or_create(&[status].into_iter().chain(detail).collect()).inc();
        self.duration.get_or_create(&[status]).observe(took.as_secs_f64());
    }
}

struct Durations(Histogram);

impl Default for Durations {
    fn default() -> Self {
        Self(Histogram::new(BUCKETS))
    }
}

#[derive(Default)]
pub(crate) struct Metrics {
    validations: Timed,
    mutations: Timed,
    template_loads: Timed,
    mutator_loads: Timed,
    pub(crate) provider_errors: Gauge,
    last_sync: Gauge,
    sync_duration: Durations,
    pub(crate) gauges: Arc<CurrentGauges>,
}

#[derive(Debug, Default)]
pub(crate) struct CurrentGauges {
    pub(crate) of_objects: Mutex<Gauges>,
    pub(crate) of_audit: Mutex<Gauges>,
    /// By apiVersion and kind.
    synced: Mutex<BTreeMap<(String, String), usize>>,
}

impl Metrics {
    pub(crate) fn register(&self, registry: &mut Registry, is_off: bool) {
        registry.register_collector(Box::new(self.gauges.clone()));
        if is_off {
            return;
        }
        let registry = registry.sub_registry_with_prefix("gatekeeper");
        for (name, what, timed) in [
            ("validation_request", "Validations by the cluster's policies", &self.validations),
            ("mutation_request", "Mutations by the cluster's policies", &self.mutations),
            ("constraint_template_ingestion", "Loads of ConstraintTemplates", &self.template_loads),
            ("mutator_ingestion", "Loads of mutators", &self.mutator_loads),
        ] {
            registry.register(format!("{name}_count"), format!("{what}, so far"), timed.count.clone());
            registry.register(format!("{name}_duration_seconds"), format!("{what}, by time"), timed.duration.clone());
        }
        registry.register("provider_error_count", "Failed requests to Providers, so far", self.provider_errors.clone());
        registry.register("sync_last_run_time", "When data.inventory last took a change", self.last_sync.clone());
        let help = "Time to take a change into data.inventory";
        registry.register("sync_duration_seconds", help, self.sync_duration.0.clone());
    }

    pub(crate) fn count_request(&self, answered: &Answered) {
        let Answered { stage, lane, outcome, is_dry_run, is_patched, took } = *answered;
        match stage {
            _ if lane.is_some_and(|lane| lane.tenant) => {}
            Stage::Validate => {
                let dry_run = ("admission_dryrun", if is_dry_run { "true" } else { "false" });
                self.validations.observe(("admission_status", outcome), Some(dry_run), took);
            }
            Stage::Mutate => {
                let status = match outcome {
                    "allow" if is_patched => "success",
                    "allow" => "skip",
                    _ => "error",
                };
                self.mutations.observe(("mutation_status", status), None, took);
            }
        }
    }

    pub(crate) fn count_load(&self, group: Group, is_active: bool, took: Duration) {
        match group {
            Group::Templates => self.template_loads.observe(status(is_active), None, took),
            Group::Mutations => self.mutator_loads.observe(status(is_active), None, took),
            _ => {}
        }
    }

    /// If `took` is None, the kind is no longer synced.
    pub(crate) fn count_sync(&self, api_version: &str, kind: &str, objects: usize, took: Option<Duration>) {
        let key = (api_version.to_owned(), kind.to_owned());
        let Some(took) = took else {
            self.gauges.synced.lock().remove(&key);
            return;
        };
        self.gauges.synced.lock().insert(key, objects);
        self.sync_duration.0.observe(took.as_secs_f64());
        self.last_sync.set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed());
    }
}

pub(crate) fn status(is_active: bool) -> Label {
    ("status", if is_active { "active" } else { "error" })
}

impl Collector for CurrentGauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut synced = Gauges::default();
        for ((_, kind), objects) in &*self.synced.lock() {
            synced.add("gatekeeper_sync", &[("kind", kind), status(true)], *objects);
        }
        for (name, series) in self.of_objects.lock().0.iter().chain(&self.of_audit.lock().0).chain(&synced.0) {
            let help = match *name {
                VIOLATIONS => "Violations of Constraints.",
                DISAGREEMENTS => "Violations of a Constraint that only witgate's or only Gatekeeper's audit has found.",
                _ => "How many this replica has.",
            };
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (labels, count) in series {
                if labels.is_empty() {
                    metric.encode_gauge(count)?;
                } else {
                    metric.encode_family(labels)?.encode_gauge(count)?;
                }
            }
        }
        Ok(())
    }
}
