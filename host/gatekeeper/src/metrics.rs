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

use crate::kinds::Role;

const BUCKETS: [f64; 16] = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 2.0, 3.0, 5.0, 10.0];

type Label = (&'static str, &'static str);
type Labels = Vec<(&'static str, String)>;

/// How many objects there are of each sort, by the name of the metric.
#[derive(Debug, Default)]
pub(crate) struct Census(BTreeMap<&'static str, BTreeMap<Labels, u64>>);

impl Census {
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

pub(crate) struct Metrics {
    validations: Timed,
    mutations: Timed,
    template_loads: Timed,
    mutator_loads: Timed,
    provider_errors: Gauge,
    last_sync: Gauge,
    sync_duration: Histogram,
    current: Arc<Current>,
}

#[derive(Debug, Default)]
struct Current {
    census: Mutex<Census>,
    of_audit: Mutex<Census>,
    /// By apiVersion and kind.
    synced: Mutex<BTreeMap<(String, String), usize>>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            validations: Timed::default(),
            mutations: Timed::default(),
            template_loads: Timed::default(),
            mutator_loads: Timed::default(),
            provider_errors: Gauge::default(),
            last_sync: Gauge::default(),
            sync_duration: Histogram::new(BUCKETS),
            current: Arc::default(),
        }
    }
}

impl Metrics {
    pub(crate) fn register_counts(&self, registry: &mut Registry) {
        registry.register_collector(Box::new(Scraper(self.current.clone())));
    }

    pub(crate) fn register(&self, registry: &mut Registry) {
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
        registry.register(
            "sync_duration_seconds",
            "Time to take a change into data.inventory",
            self.sync_duration.clone(),
        );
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
                let status = [(outcome != "allow", "error"), (is_patched, "success")].into_iter().find(|(is, _)| *is);
                self.mutations.observe(("mutation_status", status.map_or("skip", |(_, name)| name)), None, took);
            }
        }
    }

    pub(crate) fn count_load(&self, role: Role, is_sound: bool, took: Duration) {
        match role {
            Role::Template => self.template_loads.observe(status(is_sound), None, took),
            Role::Mutator => self.mutator_loads.observe(status(is_sound), None, took),
            _ => {}
        }
    }

    pub(crate) fn count_provider_error(&self) {
        self.provider_errors.inc();
    }

    /// Without a time, the kind is no longer synced.
    pub(crate) fn count_sync(&self, api_version: &str, kind: &str, objects: usize, took: Option<Duration>) {
        let key = (api_version.to_owned(), kind.to_owned());
        let Some(took) = took else {
            self.current.synced.lock().remove(&key);
            return;
        };
        self.current.synced.lock().insert(key, objects);
        self.sync_duration.observe(took.as_secs_f64());
        self.last_sync.set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed());
    }

    pub(crate) fn replace_audit_counts(&self, counts: Census) {
        *self.current.of_audit.lock() = counts;
    }

    pub(crate) fn replace_census(&self, census: Census) {
        *self.current.census.lock() = census;
    }
}

pub(crate) fn status(is_sound: bool) -> Label {
    ("status", if is_sound { "active" } else { "error" })
}

#[derive(Debug)]
struct Scraper(Arc<Current>);

impl Collector for Scraper {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut synced = Census::default();
        for ((_, kind), objects) in &*self.0.synced.lock() {
            synced.add("gatekeeper_sync", &[("kind", kind), status(true)], *objects);
        }
        for (name, series) in self.0.census.lock().0.iter().chain(&self.0.of_audit.lock().0).chain(&synced.0) {
            let mut metric = encoder.encode_descriptor(name, "How many this replica has.", None, MetricType::Gauge)?;
            for (labels, count) in series {
                match labels.is_empty() {
                    true => metric.encode_gauge(count)?,
                    false => metric.encode_family(labels)?.encode_gauge(count)?,
                }
            }
        }
        Ok(())
    }
}
