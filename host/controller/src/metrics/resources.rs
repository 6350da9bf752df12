//! The status of policies and templates as metrics, and their slow calls as Events.

use std::{collections::BTreeMap, fmt, pin::pin, sync::Arc};

use futures::{StreamExt, stream};
use k8s_openapi::{api::core::v1::ObjectReference, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{Resource, api::ObjectMeta};
use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeLabelSet},
    metrics::MetricType,
};
use serde::Deserialize;
use witgate_api::{
    model::Id,
    resources::{ClusterWasmPolicy, ClusterWasmTemplate, WasmPolicy, WasmTemplate},
};
use witgate_cluster::{Change, Cluster, Event, Events, Severity};
use witgate_evaluate::Evaluator;
use witgate_limits::Limit;
use witgate_webhook::{MOST_NAMED, labels_of};

use crate::Services;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
    objects: Option<u32>,
}

#[derive(Debug)]
struct ResourceState {
    reference: ObjectReference,
    /// The reason why the resource is not Ready, if it is not.
    not_ready: Option<String>,
    objects: Option<u32>,
}

impl ResourceState {
    fn new(reference: ObjectReference, generation: Option<i64>, status: Status) -> Self {
        let ready = status
            .conditions
            .into_iter()
            .find(|condition| condition.type_ == "Ready" && condition.observed_generation == generation);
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

#[derive(Clone, Debug, Default)]
pub(crate) struct ResourceStates(Arc<Mutex<BTreeMap<Id, ResourceState>>>);

impl ResourceStates {
    pub(crate) async fn run(self, Services { cluster, evaluator, events, .. }: Services) {
        tokio::join!(self.follow(&cluster), self.report_slow_calls(&evaluator, &events));
    }

    async fn follow(&self, cluster: &Cluster) {
        let mut changes = pin!(stream::select_all([
            states!(WasmPolicy, cluster),
            states!(ClusterWasmPolicy, cluster),
            states!(WasmTemplate, cluster),
            states!(ClusterWasmTemplate, cluster),
        ]));
        while let Some((kind, change)) = changes.next().await {
            match change {
                Change::Put(state) => {
                    let ObjectReference { namespace, name, .. } = state.reference.clone();
                    self.0.lock().insert(Id { kind, namespace, name: name.unwrap_or_default() }, state);
                }
                Change::Delete(key) => {
                    self.0.lock().remove(&Id { kind, namespace: key.namespace, name: key.name });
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
            let Some(regarding) = self.0.lock().get(&id).map(|state| state.reference.clone()) else { continue };
            // The same words each time, so that repeats are dropped.
            let note = format!("a call used more than a tenth of the call-time limit of {limit}");
            events.record(Event { regarding, severity: Severity::Warning, reason: "Slow", note });
        }
    }
}

impl Collector for ResourceStates {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let states = self.0.lock();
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

fn encode_gauges(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (impl EncodeLabelSet, u32)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
    series.into_iter().try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
}
