//! The watches behind baselines: Namespaces, the built-in workloads, and the baselines' own names.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
    batch::v1::{CronJob, Job},
    core::v1::{Namespace, ReplicationController},
};
use kube::api::ApiResource;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;
use witgate_api::{model::READER, resources::ViolationBaseline};
use witgate_cluster::Target;
use witgate_evaluate::baseline::{digest, template_digest};
use witgate_semantics::{
    kubernetes::{has_controllers_name, owner_of, text},
    string_map,
};

use super::{
    Scope,
    stamps::{Notice, Stamped, Stamps},
};
use crate::Services;

pub(super) type Labels = BTreeMap<String, String>;

/// What is kept of a workload.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Shape {
    /// The digest of its spec, without the fields that scale or pause it.
    pub(super) spec: String,
    pub(super) template: String,
    /// The UID of the Deployment or CronJob that it claims to be of, and is named after. Any other stands for itself.
    pub(super) parent: Option<String>,
}

impl Shape {
    pub(super) fn of(workload: &Value) -> Self {
        let fields = workload["spec"].as_object().into_iter().flatten();
        let fields =
            fields.filter(|(name, _)| !["replicas", "parallelism", "paused", "suspend"].contains(&name.as_str()));
        let parent = owner_of(workload).map(|(reference, _)| reference);
        let parent =
            parent.filter(|parent| has_controllers_name(workload, &json!({"metadata": {"name": parent["name"]}})));
        Self {
            spec: digest(&json!(BTreeMap::from_iter(fields))),
            template: template_digest(workload),
            parent: parent.map(|parent| text(&parent["uid"]).to_owned()),
        }
    }
}

pub(super) struct Workload {
    pub(super) resource: Arc<ApiResource>,
    pub(super) name: String,
    pub(super) stamped: Stamped<Shape>,
}

impl Workload {
    /// Whether it is still on its way from earlier templates to its present one.
    pub(super) fn is_rolling_out(&self, children: &[&Stamped<Shape>]) -> bool {
        self.stamped.is_active && !matches!(&*self.resource.kind, "ReplicaSet" | "Job")
            || children.iter().any(|child| child.is_active && child.value.template != self.stamped.value.template)
    }
}

#[derive(Default)]
pub(super) struct Changes {
    /// Each with whether more has changed than a workload's status or size.
    pub(super) namespaces: HashMap<String, bool>,
    /// Those that have appeared or gone.
    pub(super) baselines: HashSet<Scope>,
}

#[derive(Default)]
struct Inbox {
    changes: Mutex<Changes>,
    arrived: Notify,
}

pub(super) struct Watched {
    pub(super) namespaces: Stamps<Labels>,
    workloads: Vec<(Arc<ApiResource>, Stamps<Shape>)>,
    pub(super) baselines: Stamps<()>,
    inbox: Arc<Inbox>,
}

impl Watched {
    pub(super) fn new(services: &Services) -> Self {
        let inbox = Arc::<Inbox>::default();
        let notify = |note: fn(&mut Changes, Notice)| {
            let inbox = inbox.clone();
            move |notice: Notice| {
                note(&mut inbox.changes.lock(), notice);
                inbox.arrived.notify_one();
            }
        };
        let (own, reader) =
            (services.cluster.account(), services.cluster.as_service_account(&services.namespace, READER));
        let kinds = [
            ApiResource::erase::<Deployment>(&()),
            ApiResource::erase::<ReplicaSet>(&()),
            ApiResource::erase::<StatefulSet>(&()),
            ApiResource::erase::<DaemonSet>(&()),
            ApiResource::erase::<CronJob>(&()),
            ApiResource::erase::<Job>(&()),
            ApiResource::erase::<ReplicationController>(&()),
        ];
        let watch = |resource: ApiResource| {
            let stamps =
                Stamps::spawn(&reader, Target::new(&resource, None), Shape::of, notify(Changes::note_workload));
            (Arc::new(resource), stamps)
        };
        let namespaces = Target::new(&ApiResource::erase::<Namespace>(&()), None);
        let labels = |namespace: &Value| string_map(&namespace["metadata"]["labels"]);
        let baselines =
            Target { metadata_only: true, ..Target::new(&ApiResource::erase::<ViolationBaseline>(&()), None) };
        Self {
            namespaces: Stamps::spawn(own, namespaces, labels, notify(Changes::note_namespace)),
            workloads: kinds.into_iter().map(watch).collect(),
            baselines: Stamps::spawn(own, baselines, |_| (), notify(Changes::note_baseline)),
            inbox,
        }
    }

    /// Whether all watches follow their objects. None while one is listing.
    pub(super) fn state(&self) -> Option<Result<(), String>> {
        let of_workloads = self.workloads.iter().map(|(_, stamps)| stamps.state());
        let states: Vec<_> = of_workloads.chain([self.namespaces.state(), self.baselines.state()]).collect();
        match states.iter().flatten().find_map(|state| state.as_ref().err()) {
            Some(error) if error.refusal.is_some() => Some(Err(format!("{error}; check the chart's readRules"))),
            Some(error) => Some(Err(error.to_string())),
            None => states.iter().all(Option::is_some).then_some(Ok(())),
        }
    }

    pub(super) async fn changed(&self) {
        self.inbox.arrived.notified().await;
    }

    pub(super) fn take_changes(&self) -> Changes {
        std::mem::take(&mut self.inbox.changes.lock())
    }

    pub(super) fn namespace_names(&self) -> HashSet<String> {
        self.namespaces.names().into_iter().collect()
    }

    pub(super) fn workloads_in(&self, namespace: &str) -> Vec<Workload> {
        let of_kinds = self.workloads.iter().flat_map(|(resource, stamps)| {
            let workload = |(name, stamped)| Workload { resource: resource.clone(), name, stamped };
            stamps.in_namespace(namespace).into_iter().map(workload)
        });
        of_kinds.collect()
    }
}

impl Changes {
    fn note_namespace(&mut self, notice: Notice) {
        if let Notice::Changed(key) = notice {
            self.namespaces.insert(key.name.clone(), true);
        }
    }

    fn note_workload(&mut self, notice: Notice) {
        if let Notice::Changed(key) | Notice::Touched(key) = notice {
            *self.namespaces.entry(key.namespace.clone().unwrap_or_default()).or_default() |=
                matches!(notice, Notice::Changed(_));
        }
    }

    fn note_baseline(&mut self, notice: Notice) {
        if let Notice::Changed(key) = notice
            && let Some((namespace, _)) = key.name.split_once('.')
        {
            let of_tenant = key.name == ViolationBaseline::name_for(namespace, true);
            self.baselines.insert(Scope { namespace: namespace.to_owned(), of_tenant });
        }
    }
}
