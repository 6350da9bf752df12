//! Reads templates, their modules and their subjects with the caller's credentials, where the controller has watches.

use std::{collections::BTreeMap, sync::Arc};

use kube::{Resource, api::ListParams};
use serde_json::{Value, json};
use witgate_api::{
    model::{Source, Template},
    resources::{ModuleRevision, WasmTemplate},
};
use witgate_evaluate::{Code, LoadedTemplate};
use witgate_modules::{ModuleError, Store, oci::pull_as_user};
use witgate_reconcile::{Endpoint, Grant, ObjectKey, Problem, Reason};

use super::Differ;
use crate::templating::{
    context::account,
    definition::Definition,
    revision::{SubjectKind, load_problem, module_problem},
    watches::as_subject,
};

impl Differ {
    /// The templates of one namespace, or else the cluster's and then those of all namespaces.
    pub(super) async fn list(&self, namespace: Option<&str>) -> kube::Result<Vec<Definition>> {
        let is_asked = |name: &str| namespace.is_none() || name == WasmTemplate::kind(&());
        let mut stored = Vec::new();
        for kind in self.kinds.iter().filter(|kind| kind.is_enabled() && is_asked(kind.kind().name)) {
            let objects = match kind.api(self.cluster.client(), namespace).list(&ListParams::default()).await {
                // The CRD may be absent, and someone who may list witgate's templates need not be allowed to list these.
                Err(kube::Error::Api(status)) if !kind.is_witgates() && matches!(status.code, 403 | 404) => continue,
                listed => listed?,
            };
            stored.extend(objects.into_iter().map(|object| Definition::new(kind, object, None)));
        }
        stored.retain(|definition| !definition.is_held());
        stored.sort_by_key(|definition| definition.id.namespace.is_some());
        Ok(stored)
    }

    pub(super) async fn load_stored(&self, definition: &Definition) -> Result<Arc<LoadedTemplate>, Problem> {
        let in_force = definition.status.active.as_ref().filter(|active| active.generation == definition.generation());
        self.load(definition.to_model()?, in_force.and_then(|active| active.module.clone())).await
    }

    /// The module that the template names is taken from the cluster. One in a registry is pulled, unless `pulled` says
    /// where the controller has stored it.
    pub async fn load(
        &self,
        template: Template,
        pulled: Option<ModuleRevision>,
    ) -> Result<Arc<LoadedTemplate>, Problem> {
        let code = match &template.source {
            Source::Inline(program) => Code::Inline(program.clone()),
            _ => {
                let bytes = self.component(&template, pulled).await?;
                Code::Component(self.evaluator.compile(&template.id.owner(), bytes).await.map_err(load_problem)?)
            }
        };
        self.evaluator.load_template(template, code).await.map_err(load_problem)
    }

    async fn component(&self, template: &Template, pulled: Option<ModuleRevision>) -> Result<Vec<u8>, Problem> {
        let (store, limits) = (Store::new(self.cluster.client(), template.id.owner()), self.evaluator.limits());
        let revision = match (&template.source, pulled) {
            (Source::Module(reference), _) => store.revision(reference).await.map_err(module_problem)?,
            (Source::Oci(_), Some(revision)) => revision,
            (Source::Oci(artifact), None) => {
                return pull_as_user(artifact, limits).await.map_err(|cause| Problem::new(Reason::LoadFailed, cause));
            }
            _ => return Err(module_problem(ModuleError::File)),
        };
        store.fetch(&revision, limits).await.map_err(module_problem)
    }

    pub(super) async fn subjects(
        &self,
        template: &Template,
    ) -> Result<(kube::Client, BTreeMap<ObjectKey, Value>), Problem> {
        let client = account(&self.world, template).await?.client();
        let kind = SubjectKind::of(&self.cluster, template).await?;
        let failed = |error| {
            Problem::of_request(&error, Grant::new(&kind.resource, Grant::READ)).about(template.upkeep.names.subjects)
        };
        let found: Vec<Value> = match &kind.tenant_namespace {
            Some(name) => {
                let namespace = Endpoint::new(client.clone(), &kind.resource, None, name).get().await;
                Vec::from_iter(namespace.map_err(failed)?)
            }
            None => {
                let reader = if kind.is_namespace() { self.cluster.client() } else { client.clone() };
                let resource = witgate_cluster::Resource { api: kind.resource.clone(), namespaced: true };
                let listed = resource.objects(reader, kind.namespace.as_deref()).list(&ListParams::default()).await;
                listed.map_err(failed)?.into_iter().map(|object| json!(object)).collect()
            }
        };
        let subjects = found.into_iter().map(|object| as_subject(object, &kind.resource));
        Ok((client, subjects.map(|subject| (ObjectKey::of(&subject), subject)).collect()))
    }
}
