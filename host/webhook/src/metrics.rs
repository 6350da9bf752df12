//! The webhook's Prometheus metrics. A policy's series go when it does.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use parking_lot::Mutex;
use prometheus_client::{
    encoding::EncodeLabelSet,
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use witgate_api::model::{Id, Point};
use witgate_evaluate::{Finding, PolicySet};

use crate::Stage;

/// Policies beyond this many share the series of an empty name.
const MOST_POLICIES: usize = 2000;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct RequestLabels {
    stage: &'static str,
    outcome: &'static str,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, EncodeLabelSet)]
struct FindingLabels {
    kind: String,
    policy_namespace: String,
    policy: String,
    action: &'static str,
    result: &'static str,
}

pub(crate) struct Metrics {
    requests: Family<RequestLabels, Histogram, fn() -> Histogram>,
    findings: Family<FindingLabels, Counter>,
    series: Mutex<HashMap<Id, HashSet<FindingLabels>>>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            requests: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_25, 2.0, 16))),
            findings: Family::default(),
            series: Mutex::default(),
        }
    }
}

impl Metrics {
    pub(crate) fn register(&self, registry: &mut Registry) {
        let requests = "Time to answer an admission request, by stage and outcome (allow, deny or error)";
        registry.register("witgate_admission_duration_seconds", requests, self.requests.clone());
        let findings = "Requests that a policy objected to, by result (violation, error or waived)";
        registry.register("witgate_policy_findings", findings, self.findings.clone());
    }

    pub(crate) fn count_request(&self, stage: Stage, outcome: &'static str, took: Duration) {
        let stage = if stage == Stage::Mutate { "mutate" } else { "validate" };
        self.requests.get_or_create(&RequestLabels { stage, outcome }).observe(took.as_secs_f64());
    }

    pub(crate) fn count_findings(&self, findings: &[Finding]) {
        for finding in findings.iter().filter(|finding| finding.objects()) {
            let policy = finding.policy.policy();
            let mut labels = FindingLabels {
                action: policy.enforcement.actions(Point::Admission).next().map_or("", |action| action.name()),
                result: match (&finding.waiver, &finding.error) {
                    (Some(_), _) => "waived",
                    (_, Some(_)) => "error",
                    _ => "violation",
                },
                ..FindingLabels::default()
            };
            let mut series = self.series.lock();
            if series.len() < MOST_POLICIES || series.contains_key(&policy.id) {
                let Id { kind, namespace, name } = &policy.id;
                labels.kind = escaped(kind);
                labels.policy_namespace = escaped(namespace.as_deref().unwrap_or_default());
                labels.policy = escaped(name);
                series.entry(policy.id.clone()).or_default().insert(labels.clone());
            }
            self.findings.get_or_create(&labels).inc();
        }
    }

    pub(crate) fn keep_only(&self, set: &PolicySet) {
        let present: HashSet<_> = set.policies().map(|policy| policy.id()).collect();
        for (_, gone) in self.series.lock().extract_if(|id, _| !present.contains(id)) {
            for labels in &gone {
                self.findings.remove(labels);
            }
        }
    }
}

/// Names from files have passed no API server's checks.
fn escaped(name: &str) -> String {
    name.replace(|c: char| c == '"' || c == '\\' || c.is_control(), "_")
}
