//! Watches every kind of Gatekeeper's for as long as its CRD is there, and the webhook configurations.

use std::{collections::BTreeMap, sync::Arc};

use kube::api::{ApiResource, ObjectMeta};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use witgate_cluster::{Account, Target, Watch};
use witgate_reconcile::{Problem, Reason};

use crate::{
    definitions::{self, ServedKind},
    detection::{self, GatekeeperInstallation},
    kinds::Group,
};

pub(crate) struct ObjectWatches {
    account: Account,
    wake: Arc<Notify>,
    /// Where Gatekeeper's Pods would be.
    namespace: String,
    /// Whether each CRD is established, and what it serves if it is Gatekeeper's.
    definitions: Watch<(bool, Option<Arc<ServedKind>>)>,
    /// The name of each configuration that is Gatekeeper's.
    webhooks: [Watch<Option<String>>; 2],
    /// Changes when any CRD comes or goes.
    pub(crate) kinds_changed: watch::Receiver<()>,
    /// By the name of the CRD.
    pub(crate) kinds: BTreeMap<String, WatchedKind>,
}

pub(crate) struct WatchedKind {
    pub(crate) served: Arc<ServedKind>,
    /// None for the status that Gatekeeper's Pods write.
    pub(crate) group: Option<Group>,
    watch: Watch<Arc<Value>>,
    /// As last listed, so a watch that fails loses nothing. None before the first list.
    pub(crate) objects: Option<Vec<Arc<Value>>>,
}

impl ObjectWatches {
    pub(crate) fn new(account: Account, namespace: String, wake: Arc<Notify>) -> Self {
        let project = |json: &str| {
            let crd = serde_json::from_str(json).unwrap_or_default();
            (definitions::is_established(&crd), ServedKind::of(&crd).map(Arc::new))
        };
        let (changed, kinds_changed) = watch::channel(());
        let wake_for_crds = wake.clone();
        let definitions = Watch::spawn(&account, Target::new(&definitions::resource(), None), project, move |_| {
            changed.send_replace(());
            wake_for_crds.notify_one();
        });
        let webhooks = detection::webhook_resources().map(|resource| {
            let project = |json: &str| detection::name_if_gatekeepers(&serde_json::from_str(json).ok()?);
            let wake = wake.clone();
            Watch::spawn(&account, Target::new(&resource, None), project, move |_| wake.notify_one())
        });
        Self { account, wake, namespace, definitions, webhooks, kinds_changed, kinds: BTreeMap::new() }
    }

    /// Copies what the watches have seen. An error says what is still to be listed.
    pub(crate) fn refresh(&mut self) -> Result<(), String> {
        let mut before = std::mem::take(&mut self.kinds);
        for served in self.definitions.values().into_iter().filter_map(|(_, served)| served) {
            let group = Group::named(&served.resource.group);
            if group.is_none() && !detection::is_pod_status(&served.resource) {
                continue;
            }
            let mut kind = match before.remove(&served.name()) {
                Some(kind) if kind.served.generation == served.generation => WatchedKind { served, ..kind },
                // A new schema changes how stored objects are read, and no event says so.
                old => WatchedKind {
                    watch: self.watch(&served.resource, group),
                    served,
                    group,
                    objects: old.and_then(|old| old.objects),
                },
            };
            if kind.watch.state() == Some(Ok(())) {
                kind.objects = Some(kind.watch.values());
            }
            self.kinds.insert(kind.served.name(), kind);
        }
        listed(&self.definitions)?;
        // A missing permission stays missing, and is reported. It must not hold back all other policies.
        if let Some(kind) = self.kinds.values().find(|kind| kind.objects.is_none() && kind.problem().is_none()) {
            return Err(awaited(&kind.watch));
        }
        self.webhooks.iter().try_for_each(listed)
    }

    fn watch(&self, resource: &ApiResource, group: Option<Group>) -> Watch<Arc<Value>> {
        let target = match group {
            Some(_) => Target::new(resource, None),
            None => Target { metadata_only: true, ..Target::new(resource, Some(&self.namespace)) },
        };
        let (resource, wake) = (resource.clone(), self.wake.clone());
        Watch::spawn(&self.account, target, move |json| Arc::new(parse(json, &resource)), move |_| wake.notify_one())
    }

    pub(crate) fn installation(&self) -> GatekeeperInstallation {
        let mut pod_statuses = self.kinds.values().filter(|kind| kind.group.is_none());
        GatekeeperInstallation {
            webhook: self.webhooks.iter().flat_map(Watch::values).flatten().max(),
            pods: pod_statuses.any(|kind| kind.objects.as_ref().is_some_and(|all| !all.is_empty())),
        }
    }
}

impl WatchedKind {
    /// What keeps the objects from being read, until someone does something about it.
    pub(crate) fn problem(&self) -> Option<Problem> {
        self.watch.state()?.err().map(Problem::from).filter(|problem| problem.reason == Reason::Forbidden)
    }
}

/// An error names what has not been listed.
fn listed<T: Clone + PartialEq + Send + 'static>(watch: &Watch<T>) -> Result<(), String> {
    if watch.state() == Some(Ok(())) { Ok(()) } else { Err(awaited(watch)) }
}

fn awaited<T: Clone + PartialEq + Send + 'static>(watch: &Watch<T>) -> String {
    let cause = watch.state().and_then(Result::err).map(|problem| format!(" ({problem})"));
    format!("the list of {}{}", watch.target().resource.plural, cause.unwrap_or_default())
}

/// An object with its type, and without `managedFields`. Of one that is nested too deeply, only the metadata is kept.
pub(crate) fn parse(json: &str, resource: &ApiResource) -> Value {
    #[derive(Default, Deserialize)]
    struct Head {
        metadata: ObjectMeta,
    }
    let mut object = serde_json::from_str(json).ok().filter(Value::is_object).unwrap_or_else(|| {
        let Head { metadata } = serde_json::from_str(json).unwrap_or_default();
        json!({"metadata": metadata, "spec": "nested too deeply to be read"})
    });
    object["apiVersion"] = json!(resource.api_version);
    object["kind"] = json!(resource.kind);
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.remove("managedFields");
    }
    object
}

/// The problem's message, and the RBAC rule to add to `place`, if one is missing.
pub(crate) fn with_fix(problem: &Problem, place: &str) -> String {
    problem.grant.as_ref().map_or_else(|| problem.to_string(), |grant| format!("{problem}; add {grant} to {place}"))
}
