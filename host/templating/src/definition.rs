//! A template resource of any kind, as a worker sees it. Another project's kinds join by being translated here.

use kube::{
    Resource, ResourceExt,
    api::{ApiResource, DynamicObject, ObjectMeta},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use witgate_api::{
    model::{Id, Template},
    resources::{ACKNOWLEDGE_PRUNE, ClusterWasmTemplate, InvalidSpec, PAUSED, TemplateSpec, WasmTemplate},
};
use witgate_compat::nco::{Kind, Settings};
use witgate_reconcile::{Problem, Reason};

use crate::config_resource;

#[derive(Clone, Debug)]
pub(crate) struct Definition {
    pub(crate) id: Id,
    /// Its metadata, spec and status.
    pub(crate) object: DynamicObject,
    /// Why the spec is not known.
    unreadable: Option<String>,
    /// The misspelt field for want of which a config would select too much.
    pub(crate) lost_selector: Option<InvalidSpec>,
    /// Whether it was deleted with `--cascade=orphan`. Another finalizer may outlast the one that says so.
    pub(crate) is_orphaning: bool,
}

impl Definition {
    pub(crate) fn new<K: Resource<DynamicType = ()> + Serialize>(resource: &K) -> Self {
        let mut whole = json!(resource);
        let data = json!({"spec": whole["spec"].take(), "status": whole["status"].take()});
        Self::with::<K>(resource.meta().clone(), data, None)
    }

    pub(crate) fn unreadable<K: Resource<DynamicType = ()>>(metadata: ObjectMeta, cause: String) -> Self {
        Self::with::<K>(metadata, json!({}), Some(cause))
    }

    fn with<K: Resource<DynamicType = ()>>(metadata: ObjectMeta, data: Value, unreadable: Option<String>) -> Self {
        let object = DynamicObject { types: None, metadata, data };
        let id = Id { kind: K::kind(&()).into_owned(), namespace: object.namespace(), name: object.name_any() };
        let is_orphaning = object.finalizers().iter().any(|finalizer| finalizer == "orphan");
        let lost_selector = Kind::named(&id.kind).and_then(|kind| kind.check_selection(&json!(object)).err());
        Self { id, object, unreadable, lost_selector, is_orphaning }
    }

    /// Whether it is of one of namespace-configuration-operator's kinds.
    pub(crate) fn is_config(&self) -> bool {
        Kind::named(&self.id.kind).is_some()
    }

    pub(crate) fn may_be_required(&self) -> bool {
        self.id.kind == ClusterWasmTemplate::kind(&())
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.unreadable.is_none()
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

    pub(crate) fn status(&self) -> &Value {
        &self.object.data["status"]
    }

    pub(crate) fn uid(&self) -> &str {
        self.object.metadata.uid.as_deref().unwrap_or_default()
    }

    pub(crate) fn generation(&self) -> i64 {
        self.object.metadata.generation.unwrap_or_default()
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.object.annotations().get(PAUSED).is_some_and(|value| value == "true")
    }

    pub(crate) fn acknowledges(&self, token: &str) -> bool {
        self.object.annotations().get(ACKNOWLEDGE_PRUNE).is_some_and(|value| value == token)
    }

    /// Whether nothing may be pruned. This holds even if the rest of the spec is broken.
    pub(crate) fn outlived_by_objects(&self) -> bool {
        self.object.data["spec"]["deletionPolicy"] == "Orphan" || self.is_orphaning
    }

    /// Whether going from `earlier` to this asks for more than a new status.
    pub(crate) fn differs_from(&self, earlier: &Self) -> bool {
        let essence = |own: &Self| (own.uid().to_owned(), own.generation(), own.is_paused(), own.outlived_by_objects());
        essence(self) != essence(earlier) || self.lost_selector != earlier.lost_selector
    }
}

pub(crate) fn to_model(id: &Id, spec: &Value, configs: &Settings) -> Result<Template, Problem> {
    let model = match Kind::named(&id.kind) {
        Some(kind) => kind.template(&id.name, spec, configs),
        None => TemplateSpec::deserialize(spec)
            .map_err(|error| Problem::new(Reason::InvalidSpec, error.to_string()))?
            .to_model(id.clone()),
    };
    model.map_err(|invalid| Problem::new(Reason::InvalidSpec, invalid.to_string()))
}

pub(crate) fn resource_of(id: &Id) -> ApiResource {
    match (&id.namespace, Kind::named(&id.kind)) {
        (Some(_), _) => ApiResource::erase::<WasmTemplate>(&()),
        (None, Some(kind)) => config_resource(kind),
        (None, None) => ApiResource::erase::<ClusterWasmTemplate>(&()),
    }
}

/// The templates of `id`'s kind and namespace.
pub(crate) fn api_of(client: kube::Client, id: &Id) -> kube::Api<DynamicObject> {
    witgate_cluster::Resource { api: resource_of(id), namespaced: true }.objects(client, id.namespace.as_deref())
}

/// How inventories and generated objects name a template.
pub fn owner_of(id: &Id) -> String {
    [Some(&id.kind), id.namespace.as_ref(), Some(&id.name)].into_iter().flatten().cloned().collect::<Vec<_>>().join("/")
}

/// The reverse of [`owner_of`]. Inventories of other owners give nothing.
pub fn id_of(owner: &str) -> Option<Id> {
    let id = match owner.split('/').collect::<Vec<_>>()[..] {
        [kind, name] => Id { kind: kind.to_owned(), namespace: None, name: name.to_owned() },
        [kind, namespace, name] => {
            Id { kind: kind.to_owned(), namespace: Some(namespace.to_owned()), name: name.to_owned() }
        }
        _ => return None,
    };
    (resource_of(&id).kind == id.kind).then_some(id)
}
