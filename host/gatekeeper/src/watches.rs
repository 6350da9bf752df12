//! Watches every kind of Gatekeeper's for as long as its CRD is there, and the objects that show whether Gatekeeper
//! itself is installed. No tenant can forge those.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use kube::api::{ApiResource, ObjectMeta};
use serde::Deserialize;
use serde_json::{Value, json};
use witgate_cluster::{Target, Watch};
use witgate_controller::format::Mode;
use witgate_reconcile::{Problem, Reason, definitions};
use witgate_semantics::{kubernetes::items, objects::text};

use crate::{Controller, definitions::ServedKind, kinds::Group, translate::STATUS_GROUP};

pub(crate) const VALIDATION_WEBHOOK: &str = "validation.gatekeeper.sh";
pub(crate) const MUTATION_WEBHOOK: &str = "mutation.gatekeeper.sh";

pub(crate) struct ObjectWatches {
    controller: Arc<Controller>,
    /// Whether each CRD is established, and what it serves if it is Gatekeeper's.
    definitions: Watch<(bool, Option<Arc<ServedKind>>)>,
    /// The name of each configuration that is Gatekeeper's.
    webhooks: [Watch<Option<String>>; 2],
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
    pub(crate) fn new(controller: &Arc<Controller>) -> Self {
        let project = |json: &str| {
            let crd = serde_json::from_str(json).unwrap_or_default();
            (definitions::is_established(&crd), ServedKind::of(&crd).map(Arc::new))
        };
        let (account, notified) = (controller.services.cluster.account(), controller.clone());
        let definitions = Watch::spawn(account, Target::new(&definitions::resource(), None), project, move |_| {
            notified.kinds_changed.send_replace(());
            notified.wake.notify_one();
        });
        let webhooks = webhook_resources().map(|resource| {
            let project = |json: &str| name_if_gatekeepers(&serde_json::from_str(json).ok()?);
            let notified = controller.clone();
            Watch::spawn(account, Target::new(&resource, None), project, move |_| notified.wake.notify_one())
        });
        Self { controller: controller.clone(), definitions, webhooks, kinds: BTreeMap::new() }
    }

    /// Copies what the watches have seen. An error says what is still to be listed.
    pub(crate) fn refresh(&mut self) -> Result<(), String> {
        let mut before = std::mem::take(&mut self.kinds);
        for served in self.definitions.values().into_iter().filter_map(|(_, served)| served) {
            let group = Group::named(&served.resource.group);
            if group.is_none() && !is_pod_status(&served.resource) {
                continue;
            }
            let mut kind = match before.remove(&served.name()) {
                Some(kind) if kind.served.generation == served.generation => WatchedKind { served, ..kind },
                // A new schema changes how stored objects are read, and no event says so.
                old => {
                    let watch = self.watch(&served.resource, group);
                    WatchedKind { served, group, watch, objects: old.and_then(|old| old.objects) }
                }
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
            None => Target { metadata_only: true, ..Target::new(resource, Some(&self.controller.options.namespace)) },
        };
        let (resource, notified) = (resource.clone(), self.controller.clone());
        let project = move |json: &str| Arc::new(parse(json, &resource));
        Watch::spawn(self.controller.services.cluster.account(), target, project, move |_| notified.wake.notify_one())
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

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct GatekeeperInstallation {
    /// The name of a webhook configuration of Gatekeeper's.
    pub(crate) webhook: Option<String>,
    /// Whether its Pods have left status objects, which are deleted with them.
    pub(crate) pods: bool,
}

impl GatekeeperInstallation {
    /// The mode, and a warning if the installation makes witgate do less than it otherwise would.
    pub(crate) fn mode(&self, chosen: Option<Mode>) -> (Mode, Option<String>) {
        let pods = self.pods.then(|| format!("the {STATUS_GROUP} objects of its Pods"));
        let webhook = self.webhook.as_ref().map(|name| format!("the webhook configuration {name}"));
        let (mode, found, effect) = match (chosen, webhook.or(pods.clone()), pods) {
            (None, Some(found), _) => (Mode::Observe, found, "only observes its kinds"),
            // Both would write each status for ever.
            (Some(Mode::Own), _, Some(found)) => (Mode::Enforce, found, "enforces its kinds and writes none of them"),
            (chosen, ..) => return (chosen.unwrap_or(Mode::Own), None),
        };
        let why = format!("Gatekeeper is installed (see {found}), so witgate {effect}");
        (mode, Some(format!("{why}; `witgate migrate check` gives the next step")))
    }
}

pub(crate) fn is_pod_status(resource: &ApiResource) -> bool {
    resource.group == STATUS_GROUP && ["ConstraintTemplatePodStatus", "MutatorPodStatus"].contains(&&*resource.kind)
}

pub(crate) fn webhook_resources() -> [ApiResource; 2] {
    [ApiResource::erase::<ValidatingWebhookConfiguration>(&()), ApiResource::erase::<MutatingWebhookConfiguration>(&())]
}

/// The entries of a webhook configuration by which Gatekeeper enforces.
pub(crate) fn webhook_entries(configuration: &Value) -> impl Iterator<Item = &Value> {
    items(&configuration["webhooks"])
        .filter(|entry| [VALIDATION_WEBHOOK, MUTATION_WEBHOOK].contains(&text(entry, "/name")))
}

/// A webhook configuration's name, if it is Gatekeeper's.
pub(crate) fn name_if_gatekeepers(configuration: &Value) -> Option<String> {
    webhook_entries(configuration).next().map(|_| text(configuration, "/metadata/name").to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn witgate_owns_only_what_gatekeeper_would_not_write_too() {
        let modes = |webhook: bool, pods| {
            let installation = GatekeeperInstallation { webhook: webhook.then(String::new), pods };
            [None, Some(Mode::Observe), Some(Mode::Enforce), Some(Mode::Own)]
                .map(|chosen| installation.mode(chosen).0.name())
        };
        assert_eq!(modes(false, false), ["own", "observe", "enforce", "own"]);
        assert_eq!(modes(true, false), ["observe", "observe", "enforce", "own"]);
        assert_eq!(modes(false, true), ["observe", "observe", "enforce", "enforce"]);
    }
}
