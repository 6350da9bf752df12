//! The kinds of template: witgate's own two, and those of the formats.

use std::sync::Arc;

use futures::{StreamExt, stream::BoxStream};
use kube::{Api, Client, Resource, api::DynamicObject};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use witgate_api::{
    format::{Kind, Role},
    model::{Id, Template},
    resources::{ClusterWasmTemplate, InvalidSpec, KINDS, TemplateSpec, TemplateStatus, WasmTemplate},
};
use witgate_cluster::{Change, Cluster};
use witgate_reconcile::{Problem, Reason};

use crate::format::ClusterFormat;

/// A kind whose objects are templates. The defaults are those of witgate's own kinds.
pub trait TemplateKind: Send + Sync {
    fn kind(&self) -> &'static Kind;

    /// See [`watch_as`].
    fn watch(&self, cluster: &Cluster) -> BoxStream<'static, Change<DynamicObject>>;

    /// Translates a spec that the API server has accepted. The error says what is wrong with it.
    fn translate(&self, id: &Id, spec: &Value) -> Result<Template, String>;

    /// False if the installation does not read the kind at all.
    fn is_enabled(&self) -> bool {
        true
    }

    /// A misspelt selector that the API server has dropped. No revision of such a template may run.
    fn lost_selector(&self, _stored: &DynamicObject) -> Option<InvalidSpec> {
        None
    }

    /// Those by which another program deletes a template's objects. witgate removes them from a deleted template.
    fn finalizers(&self) -> &'static [&'static str] {
        &[]
    }

    /// `status` in the form that the kind's CRD keeps. `problems` are all of them, of which `status` lists the first.
    fn status(&self, _stored: &DynamicObject, status: TemplateStatus, _problems: &[&Problem]) -> Value {
        json!(status)
    }

    /// The reason that all of its Warning Events have.
    fn warning_reason(&self) -> Option<&'static str> {
        None
    }
}

impl dyn TemplateKind {
    pub(super) fn to_model(&self, id: &Id, spec: &Value) -> Result<Template, Problem> {
        self.translate(id, spec).map_err(|cause| Problem::new(Reason::InvalidSpec, cause))
    }

    pub(super) fn api(&self, client: Client, namespace: Option<&str>) -> Api<DynamicObject> {
        witgate_cluster::Resource { api: self.kind().resource(), namespaced: true }.objects(client, namespace)
    }

    pub(super) fn is_witgates(&self) -> bool {
        self.kind().group == witgate_api::GROUP
    }
}

/// Watches the kind as `K`. Each object has its metadata, its spec and its status.
pub fn watch_as<K>(cluster: &Cluster) -> BoxStream<'static, Change<DynamicObject>>
where
    K: Resource<DynamicType = ()> + Serialize + DeserializeOwned + Send + 'static,
{
    let erase = |object: K| {
        let mut whole = json!(object);
        let data = json!({"spec": whole["spec"].take(), "status": whole["status"].take()});
        DynamicObject { types: None, metadata: object.meta().clone(), data }
    };
    cluster.watch::<K>().map(move |change| change.map(erase)).boxed()
}

struct WasmTemplates(&'static Kind);

impl TemplateKind for WasmTemplates {
    fn kind(&self) -> &'static Kind {
        self.0
    }

    fn watch(&self, cluster: &Cluster) -> BoxStream<'static, Change<DynamicObject>> {
        if self.0.name == WasmTemplate::kind(&()) {
            watch_as::<WasmTemplate>(cluster)
        } else {
            watch_as::<ClusterWasmTemplate>(cluster)
        }
    }

    fn translate(&self, id: &Id, spec: &Value) -> Result<Template, String> {
        let spec = TemplateSpec::deserialize(spec).map_err(|error| error.to_string())?;
        spec.to_model(id.clone()).map_err(|fault| fault.to_string())
    }
}

#[derive(Clone)]
pub struct TemplateKinds(Arc<[Arc<dyn TemplateKind>]>);

impl TemplateKinds {
    pub fn new(formats: &[Arc<dyn ClusterFormat>]) -> Self {
        let witgates = KINDS.iter().filter(|kind| kind.role == Role::Template);
        let witgates = witgates.map(|kind| Arc::new(WasmTemplates(kind)) as Arc<dyn TemplateKind>);
        Self(witgates.chain(formats.iter().flat_map(|format| format.template_kinds())).collect())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<dyn TemplateKind>> {
        self.0.iter()
    }

    /// For the ID of a template.
    pub(super) fn of(&self, id: &Id) -> &Arc<dyn TemplateKind> {
        self.iter().find(|kind| kind.kind().name == id.kind).unwrap_or(&self.0[0])
    }

    /// The reverse of [`owner_of`]. Inventories of other owners than templates give nothing.
    pub fn id_of(&self, owner: &str) -> Option<Id> {
        let (kind, rest) = owner.split_once('/')?;
        let (namespace, name) = rest.split_once('/').map_or((None, rest), |(namespace, name)| (Some(namespace), name));
        let id = Id { kind: kind.to_owned(), namespace: namespace.map(str::to_owned), name: name.to_owned() };
        (self.of(&id).kind().name == kind).then_some(id)
    }
}

/// How inventories and generated objects name a template.
pub(super) fn owner_of(Id { kind, namespace, name }: &Id) -> String {
    match namespace {
        Some(namespace) => format!("{kind}/{namespace}/{name}"),
        None => format!("{kind}/{name}"),
    }
}
