//! Watches every kind of Gatekeeper's for as long as its CRD is there.

use std::{collections::BTreeMap, sync::Arc};

use kube::api::{ApiResource, ObjectMeta};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use witgate_cluster::{Account, Target, Watch};
use witgate_reconcile::{Problem, Reason};

use crate::{
    definitions::{self, Served},
    kinds::Role,
    presence,
};

pub(crate) struct Mirror {
    account: Account,
    wake: Arc<Notify>,
    /// Where Gatekeeper's Pods would be.
    namespace: String,
    /// Whether each CRD is established, and what it serves if it is Gatekeeper's.
    definitions: Watch<(bool, Option<Arc<Served>>)>,
    /// Changes when any CRD comes or goes.
    pub(crate) kinds_changed: watch::Receiver<()>,
    /// By the name of the CRD.
    pub(crate) kinds: BTreeMap<String, Kind>,
}

pub(crate) struct Kind {
    pub(crate) served: Arc<Served>,
    /// None for the status that Gatekeeper's Pods write.
    pub(crate) role: Option<Role>,
    watch: Watch<Arc<Value>>,
    /// As last listed, so a watch that fails loses nothing. None before the first list.
    pub(crate) objects: Option<Vec<Arc<Value>>>,
}

impl Mirror {
    pub(crate) fn new(account: Account, namespace: String, wake: Arc<Notify>) -> Self {
        let project = |json: &str| {
            let crd = serde_json::from_str(json).unwrap_or_default();
            (definitions::is_established(&crd), Served::of(&crd).map(Arc::new))
        };
        let ((changed, kinds_changed), own_wake) = (watch::channel(()), wake.clone());
        let definitions = Watch::spawn(&account, Target::new(&definitions::resource(), None), project, move |_| {
            changed.send_replace(());
            own_wake.notify_one();
        });
        Self { account, wake, namespace, definitions, kinds_changed, kinds: BTreeMap::new() }
    }

    /// Takes in what the watches have seen. An error says what is still to be listed.
    pub(crate) fn refresh(&mut self) -> Result<(), String> {
        let mut before = std::mem::take(&mut self.kinds);
        for served in self.definitions.values().into_iter().filter_map(|(_, served)| served) {
            let role = Role::of(&served.resource.group);
            if role.is_none() && !presence::is_pod_status(&served.resource) {
                continue;
            }
            let mut kind = match before.remove(&served.name()) {
                Some(kind) if kind.served.generation == served.generation => Kind { served, ..kind },
                // A new schema changes how stored objects are read, and no event says so.
                old => Kind {
                    watch: self.watch(&served.resource, role),
                    served,
                    role,
                    objects: old.and_then(|old| old.objects),
                },
            };
            if kind.watch.state() == Some(Ok(())) {
                kind.objects = Some(kind.watch.values());
            }
            self.kinds.insert(kind.served.name(), kind);
        }
        listed(&self.definitions)?;
        // A right that is missing will stay so, and is reported. It must not hold back all other policies.
        let may_come = |kind: &&Kind| kind.objects.is_none() && kind.problem().is_none();
        self.kinds.values().filter(may_come).try_for_each(|kind| Err(awaited(&kind.watch)))
    }

    fn watch(&self, resource: &ApiResource, role: Option<Role>) -> Watch<Arc<Value>> {
        let target = match role {
            Some(_) => Target::new(resource, None),
            None => Target { metadata_only: true, ..Target::new(resource, Some(&self.namespace)) },
        };
        let (resource, wake) = (resource.clone(), self.wake.clone());
        Watch::spawn(&self.account, target, move |json| Arc::new(parse(json, &resource)), move |_| wake.notify_one())
    }

    pub(crate) fn shows_gatekeepers_pods(&self) -> bool {
        self.kinds.values().any(|kind| kind.role.is_none() && kind.objects.as_ref().is_some_and(|all| !all.is_empty()))
    }
}

impl Kind {
    /// What keeps the objects from being read, until someone does something about it.
    pub(crate) fn problem(&self) -> Option<Problem> {
        self.watch.state()?.err().map(Problem::from).filter(|problem| problem.reason == Reason::Forbidden)
    }
}

/// An error names what has not been listed.
pub(crate) fn listed<T: Clone + PartialEq + Send + 'static>(watch: &Watch<T>) -> Result<(), String> {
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
    (object["apiVersion"], object["kind"]) = (json!(resource.api_version), json!(resource.kind));
    object["metadata"].as_object_mut().and_then(|metadata| metadata.remove("managedFields"));
    object
}

/// A problem with the rule that would remove it.
pub(crate) fn with_fix(problem: &Problem, place: &str) -> String {
    problem.grant.as_ref().map_or_else(|| problem.to_string(), |grant| format!("{problem}; add {grant} to {place}"))
}
