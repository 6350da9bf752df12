//! The state of this replica, and that of the policies and templates, read at each scrape.
//! Slow calls of policies and templates become Events.

use std::{collections::BTreeMap, fmt, sync::Arc, time::SystemTime};

use futures::{StreamExt, stream};
use k8s_openapi::{api::core::v1::ObjectReference, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{Resource, api::ObjectMeta};
use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeLabelSet, NoLabelSet},
    metrics::MetricType,
};
use serde::Deserialize;
use witgate_api::{
    model::Id,
    resources::{ClusterWasmPolicy, ClusterWasmTemplate, WasmPolicy, WasmTemplate},
};
use witgate_cluster::{Change, Cluster, Event, Events, Severity, tasks};
use witgate_evaluate::Evaluator;
use witgate_limits::Limit;
use witgate_webhook::{MOST_NAMED, labels_of};

use crate::{
    Services,
    admission::Coverage,
    health::{Health, STALE_AFTER},
};

#[derive(Clone)]
pub(crate) struct Metrics {
    pub(crate) health: Arc<Health>,
    pub(crate) resources: Arc<Mutex<BTreeMap<Id, ResourceState>>>,
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Services { cluster, leader, coverage, tls, .. } = &self.health.services;
        let mut gauge = |name, help, value: f64| {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)
        };
        gauge("witgate_leader", "1 on the replica that holds the lease.", (*leader.borrow()).into())?;

        let Coverage { set, obstacles, .. } = coverage.borrow().clone();
        let has_rules = set.is_some() && obstacles.rules.is_none() && obstacles.undiscovered.is_empty();
        let help = "1 while the API server has the rules for all loaded policies.";
        gauge("witgate_rules_stored", help, has_rules.into())?;

        let broken = self.health.broken();
        let age = |of_policies: bool| {
            let watches = broken.iter().filter(|(_, dependents)| !of_policies || dependents.is_some());
            watches.map(|(watch, _)| watch.broken_for).chain(cluster.unreachable_for()).max().unwrap_or_default()
        };
        let help = "How long the longest-broken watch has been so, or 0.";
        gauge("witgate_view_age_seconds", help, age(false).as_secs_f64())?;

        let is_enforcing = has_rules && age(true) < STALE_AFTER;
        let help = "1 while the rules are stored and what policies rest on is current.";
        gauge("witgate_enforcing", help, is_enforcing.into())?;

        let left = tls.issued.borrow().as_ref().map_or(0.0, |identity| identity.validity.part_left(SystemTime::now()));
        gauge("witgate_certificate_remaining_ratio", "The part of the certificate's lifetime that is left.", left)?;

        let help = "Panics in the work for one template, or for one owner's audit, after which that work began again.";
        let restarts: u64 = tasks::restarts().values().sum();
        let mut counter = encoder.encode_descriptor("witgate_task_restarts", help, None, MetricType::Counter)?;
        counter.encode_counter::<NoLabelSet, _, u64>(&restarts, None)?;

        let states = self.resources.lock();
        let mut counts = BTreeMap::new();
        for (id, state) in states.iter() {
            let labels = [("kind", id.kind.as_str()), ("state", state.not_ready.as_deref().unwrap_or("Ready"))];
            *counts.entry(labels).or_default() += 1;
        }
        let help = "Policies and templates, by state: Ready, or the reason why not.";
        encode_gauges(&mut encoder, "witgate_resources", help, counts)?;

        let not_ready = states.iter().filter_map(|(id, state)| {
            let reason = state.not_ready.clone()?;
            let labels: Vec<_> = labels_of(id).into_iter().chain([("reason", reason)]).collect();
            Some((labels, 1))
        });
        let help = "1 for each policy or template that is not Ready.";
        encode_gauges(&mut encoder, "witgate_not_ready", help, not_ready.take(MOST_NAMED))?;

        let objects = states.iter().filter_map(|(id, state)| state.objects.map(|count| (labels_of(id), count)));
        let help = "Objects that a template keeps in place.";
        encode_gauges(&mut encoder, "witgate_template_objects", help, objects.take(MOST_NAMED))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
    objects: Option<u32>,
}

pub(crate) struct ResourceState {
    reference: ObjectReference,
    /// The reason why the resource is not Ready, if it is not.
    not_ready: Option<String>,
    objects: Option<u32>,
}

impl ResourceState {
    fn new(reference: ObjectReference, generation: Option<i64>, status: Status) -> Self {
        let is_current =
            |condition: &Condition| condition.type_ == "Ready" && condition.observed_generation == generation;
        let ready = status.conditions.into_iter().find(is_current);
        let not_ready =
            ready.map_or(Some("Pending".to_owned()), |ready| (ready.status != "True").then_some(ready.reason));
        Self { reference, not_ready, objects: status.objects }
    }
}

/// A stream of a kind's changes that leaves the specs unread.
macro_rules! states {
    ($kind:ty, $cluster:expr) => {{
        #[derive(Clone, Debug, Deserialize, Resource)]
        #[resource(inherit = $kind)]
        struct WithoutSpec {
            metadata: ObjectMeta,
            #[serde(default)]
            status: Status,
        }
        let state =
            |object: WithoutSpec| ResourceState::new(object.object_ref(&()), object.metadata.generation, object.status);
        let changes = $cluster.watch::<WithoutSpec>();
        changes.map(move |change| (<$kind>::kind(&()).into_owned(), change.map(state))).boxed()
    }};
}

impl Metrics {
    pub(crate) async fn run(self) {
        let Services { cluster, evaluator, events, .. } = &self.health.services;
        tokio::join!(self.follow(cluster), self.report_slow_calls(evaluator, events));
    }

    async fn follow(&self, cluster: &Cluster) {
        let mut changes = stream::select_all([
            states!(WasmPolicy, cluster),
            states!(ClusterWasmPolicy, cluster),
            states!(WasmTemplate, cluster),
            states!(ClusterWasmTemplate, cluster),
        ]);
        while let Some((kind, change)) = changes.next().await {
            match change {
                Change::Put(state) => {
                    let ObjectReference { namespace, name, .. } = state.reference.clone();
                    self.resources.lock().insert(Id { kind, namespace, name: name.unwrap_or_default() }, state);
                }
                Change::Delete(key) => {
                    self.resources.lock().remove(&Id { kind, namespace: key.namespace, name: key.name });
                }
                Change::Unreadable { .. } | Change::Synced => {}
            }
        }
    }

    async fn report_slow_calls(&self, evaluator: &Evaluator, events: &Events) {
        let mut slow_calls = evaluator.slow_calls();
        let limit = evaluator.limits().show(Limit::CallTime);
        loop {
            // The only error is for having missed some.
            let Ok(id) = slow_calls.recv().await else { continue };
            let Some(regarding) = self.resources.lock().get(&id).map(|state| state.reference.clone()) else { continue };
            // The same words each time, so that repeats are dropped.
            let note = format!("a call used more than a tenth of the call-time limit of {limit}");
            events.record(Event { regarding, severity: Severity::Warning, reason: "Slow", note });
        }
    }
}

pub(crate) fn encode_gauges(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (impl EncodeLabelSet, u32)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
    series.into_iter().try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
}
