//! The webhook's Prometheus metrics. A policy's series go when it does.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    fmt,
};

use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeLabelSet, NoLabelSet},
    metrics::{
        MetricType,
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use witgate_api::model::{Id, Point};
use witgate_evaluate::{Evaluator, Finding, Usage};

use crate::Admitter;

/// How many policies and templates one metric names. Further policies' findings share the series of an empty name.
pub const MOST_NAMED: usize = 2000;

/// The times of admission requests, by stage and outcome.
pub(crate) type Durations = Family<[(&'static str, &'static str); 2], Histogram, fn() -> Histogram>;

pub(crate) fn register(admitter: &Admitter, registry: &mut Registry) -> Durations {
    let durations = Durations::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_25, 2.0, 16)));
    let help = "Time to answer an admission request, by stage and outcome (allow, deny or error)";
    registry.register("witgate_admission_duration_seconds", help, durations.clone());
    let help = "Requests that a policy objected to, by result (violation, error or waived)";
    registry.register("witgate_policy_findings", help, admitter.counts.findings.clone());
    registry.register_collector(Box::new(Costs(admitter.evaluator.clone())));
    durations
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, EncodeLabelSet)]
struct FindingLabels {
    kind: String,
    owner: String,
    name: String,
    action: &'static str,
    result: &'static str,
}

#[derive(Default)]
pub(crate) struct FindingCounts {
    findings: Family<FindingLabels, Counter>,
    series: Mutex<HashMap<Id, HashSet<FindingLabels>>>,
}

impl FindingCounts {
    pub(crate) fn add(&self, findings: &[Finding]) {
        for finding in findings.iter().filter(|finding| finding.objects()) {
            let policy = finding.policy.policy();
            let mut labels = FindingLabels {
                action: finding.enforcement().actions(Point::Admission).next().map_or("", |action| action.name()),
                result: match (&finding.waiver, &finding.error) {
                    (Some(_), _) => "waived",
                    (_, Some(_)) => "error",
                    _ => "violation",
                },
                ..FindingLabels::default()
            };
            let mut series = self.series.lock();
            if series.len() < MOST_NAMED || series.contains_key(&policy.id) {
                [labels.kind, labels.owner, labels.name] = labels_of(&policy.id).map(|(_, value)| value);
                series.entry(policy.id.clone()).or_default().insert(labels.clone());
            }
            self.findings.get_or_create(&labels).inc();
        }
    }

    pub(crate) fn forget(&self, is_gone: impl Fn(&Id) -> bool) {
        for (_, gone) in self.series.lock().extract_if(|id, _| is_gone(id)) {
            for labels in &gone {
                self.findings.remove(labels);
            }
        }
    }
}

/// What each policy and template has cost, the costliest first.
struct Costs(Evaluator);

impl fmt::Debug for Costs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Costs")
    }
}

impl Collector for Costs {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut usage = self.0.usage();
        usage.sort_by_key(|(_, usage)| Reverse(usage.cpu));
        let mut counter = |name, help, value: fn(&Usage) -> f64| {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            usage.iter().take(MOST_NAMED).try_for_each(|(id, usage)| {
                family.encode_family(&labels_of(id))?.encode_counter::<NoLabelSet, _, f64>(&value(usage), None)
            })
        };
        counter("witgate_guest_calls", "Calls of a policy or template.", |usage| usage.calls as f64)?;
        counter("witgate_guest_failures", "Calls that ended in a breach or an error.", |usage| usage.failures as f64)?;
        counter("witgate_guest_cpu_seconds", "CPU time of those calls.", |usage| usage.cpu.as_secs_f64())
    }
}

/// The labels that name a policy or template. Its namespace is `owner`, because scrapers set `namespace` themselves.
pub fn labels_of(Id { kind, namespace, name }: &Id) -> [(&'static str, String); 3] {
    [("kind", escaped(kind)), ("owner", escaped(namespace.as_deref().unwrap_or_default())), ("name", escaped(name))]
}

/// Whether a line of the exposition has a tenant as its `owner`. No label's value holds a quote.
pub(crate) fn names_tenant(line: &str) -> bool {
    line.split_once(r#",owner=""#).is_some_and(|(_, value)| !value.starts_with('"'))
}

/// Names from files have passed no API server's checks.
fn escaped(name: &str) -> String {
    name.replace(|c: char| c == '"' || c == '\\' || c.is_control(), "_")
}
