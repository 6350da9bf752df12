//! How policies and templates fare: their status as metrics, and their slow calls as Events.

use std::{collections::BTreeMap, fmt, pin::pin, sync::Arc};

use futures::{StreamExt, stream};
use k8s_openapi::{api::core::v1::ObjectReference, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{Resource, api::ObjectMeta};
use parking_lot::Mutex;
use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};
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
struct State {
    reference: ObjectReference,
    /// `None` while it is ready.
    trouble: Option<String>,
    objects: Option<u32>,
}

impl State {
    fn new(reference: ObjectReference, generation: Option<i64>, status: Status) -> Self {
        let ready =
            status.conditions.into_iter().find(|own| own.type_ == "Ready" && own.observed_generation == generation);
        let trouble =
            ready.map_or(Some("Pending".to_owned()), |ready| (ready.status != "True").then_some(ready.reason));
        Self { reference, trouble, objects: status.objects }
    }
}

/// A stream of a kind's changes that leaves the specs unread.
macro_rules! states {
    ($kind:ty, $cluster:expr) => {{
        #[derive(Clone, Debug, Deserialize, Resource)]
        #[resource(inherit = $kind)]
        struct Brief {
            metadata: ObjectMeta,
            #[serde(default)]
            status: Status,
        }
        let state = |own: Brief| State::new(own.object_ref(&()), own.metadata.generation, own.status);
        let changes = $cluster.watch::<Brief>();
        changes.map(move |change| (<$kind>::kind(&()).into_owned(), change.map(state))).boxed()
    }};
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Health(Arc<Mutex<BTreeMap<Id, State>>>);

impl Health {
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
                    drop(self.0.lock().remove(&Id { kind, namespace: key.namespace, name: key.name }))
                }
                Change::Unreadable { .. } | Change::Synced => {}
            }
        }
    }

    async fn report_slow_calls(&self, evaluator: &Evaluator, events: &Events) {
        let (mut slow_calls, limit) = (evaluator.slow_calls(), evaluator.limits().show(Limit::CallTime));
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

impl Collector for Health {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let states = self.0.lock();
        let mut counts = BTreeMap::<_, u64>::new();
        for (id, state) in states.iter() {
            *counts.entry((id.kind.as_str(), state.trouble.as_deref().unwrap_or("Ready"))).or_default() += 1;
        }
        let help = "Policies and templates, by state: Ready, or the reason why not.";
        let mut family = encoder.encode_descriptor("witgate_resources", help, None, MetricType::Gauge)?;
        for ((kind, state), count) in counts {
            family.encode_family(&[("kind", kind), ("state", state)])?.encode_gauge(&count)?;
        }

        let help = "1 for each policy or template that is not Ready.";
        let mut family = encoder.encode_descriptor("witgate_not_ready", help, None, MetricType::Gauge)?;
        let troubled = states.iter().filter_map(|(id, state)| Some((id, state.trouble.clone()?)));
        for (id, reason) in troubled.take(MOST_NAMED) {
            let labels: Vec<_> = labels_of(id).into_iter().chain([("reason", reason)]).collect();
            family.encode_family(&labels)?.encode_gauge(&1_u32)?;
        }

        let help = "Objects that a template keeps in place.";
        let mut family = encoder.encode_descriptor("witgate_template_objects", help, None, MetricType::Gauge)?;
        for (id, objects) in states.iter().filter_map(|(id, state)| Some((id, state.objects?))).take(MOST_NAMED) {
            family.encode_family(&labels_of(id))?.encode_gauge(&objects)?;
        }
        Ok(())
    }
}
