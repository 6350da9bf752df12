//! A stored template of any kind, as a worker sees it.

use std::sync::Arc;

use kube::{
    Client, ResourceExt,
    api::{DynamicObject, ObjectMeta, Patch, PatchParams},
};
use serde::Deserialize;
use serde_json::{Value, json};
use witgate_api::{
    model::{Id, Template},
    resources::{InvalidSpec, PAUSED, TemplateStatus},
};
use witgate_reconcile::{MANAGER, Problem, Reason};

use super::TemplateKind;

#[derive(Clone)]
pub(crate) struct Definition {
    pub(crate) id: Id,
    pub(crate) kind: Arc<dyn TemplateKind>,
    /// Its metadata, spec and status.
    pub(crate) object: DynamicObject,
    pub(crate) status: TemplateStatus,
    /// Why the spec is not known.
    pub(crate) unreadable: Option<String>,
    pub(crate) lost_selector: Option<InvalidSpec>,
    /// Whether it was deleted with `--cascade=orphan`. Another finalizer may outlast the one that says so.
    pub(crate) is_orphaning: bool,
}

impl Definition {
    pub(crate) fn new(kind: &Arc<dyn TemplateKind>, object: DynamicObject, unreadable: Option<String>) -> Self {
        Self {
            id: Id { kind: kind.kind().name.to_owned(), namespace: object.namespace(), name: object.name_any() },
            kind: kind.clone(),
            status: Deserialize::deserialize(&object.data["status"]).unwrap_or_default(),
            unreadable,
            lost_selector: kind.lost_selector(&object),
            is_orphaning: object.finalizers().iter().any(|finalizer| finalizer == "orphan"),
            object,
        }
    }

    /// For a field that holds even if the rest of the spec is broken.
    pub(crate) fn spec_field(&self, name: &str) -> &Value {
        &self.object.data["spec"][name]
    }

    pub(crate) fn spec(&self) -> Result<&Value, Problem> {
        if let Some(fault) = &self.lost_selector {
            return Err(Problem::new(Reason::InvalidSpec, format!("{fault}; correct it, and apply the config again")));
        }
        match &self.unreadable {
            Some(cause) => Err(Problem::new(Reason::InvalidSpec, format!("the spec cannot be read: {cause}"))),
            None => Ok(&self.object.data["spec"]),
        }
    }

    pub(crate) fn to_model(&self) -> Result<Template, Problem> {
        self.kind.to_model(&self.id, self.spec()?)
    }

    /// Whether the stored status is about the current spec.
    pub(crate) fn is_reported(&self) -> bool {
        self.status.conditions.first().is_some_and(|ready| ready.observed_generation == Some(self.generation()))
    }

    pub(crate) fn uid(&self) -> &str {
        self.object.metadata.uid.as_deref().unwrap_or_default()
    }

    pub(crate) fn generation(&self) -> i64 {
        self.object.metadata.generation.unwrap_or_default()
    }

    pub(crate) fn is_paused(&self) -> bool {
        is_paused(&self.object.metadata)
    }

    /// Whether nothing may be pruned.
    pub(crate) fn orphans_objects(&self) -> bool {
        self.spec_field("deletionPolicy") == "Orphan" || self.is_orphaning
    }

    /// Whether going from `earlier` to this asks for more than a new status.
    pub(crate) fn differs_from(&self, earlier: &Self) -> bool {
        self.uid() != earlier.uid()
            || self.generation() != earlier.generation()
            || self.is_paused() != earlier.is_paused()
            || self.orphans_objects() != earlier.orphans_objects()
            || self.lost_selector != earlier.lost_selector
    }

    /// Whether it was deleted, and a finalizer of its kind still holds it.
    pub(crate) fn is_held(&self) -> bool {
        self.object.metadata.deletion_timestamp.is_some()
            && self.object.finalizers().iter().any(|finalizer| self.kind.finalizers().contains(&finalizer.as_str()))
    }

    /// Removes those finalizers. The inventory outlives the template, so its objects are deleted afterwards.
    pub(crate) async fn release(&self, client: Client) -> kube::Result<()> {
        let mut others = self.object.finalizers().to_vec();
        others.retain(|finalizer| !self.kind.finalizers().contains(&finalizer.as_str()));
        let patch = json!({"metadata": {"resourceVersion": self.object.resource_version(), "finalizers": others}});
        let params = PatchParams { field_manager: Some(MANAGER.to_owned()), ..PatchParams::default() };
        let api = self.kind.api(client, self.id.namespace.as_deref());
        match api.patch(&self.id.name, &params, &Patch::Merge(patch)).await {
            // The template is gone or has changed, which the watch will show.
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
            answer => answer.map(drop),
        }
    }
}

pub(crate) fn is_paused(template: &ObjectMeta) -> bool {
    template.annotations.as_ref().and_then(|all| all.get(PAUSED)).is_some_and(|value| value == "true")
}
