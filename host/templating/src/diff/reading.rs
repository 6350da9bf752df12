//! Reads templates, their modules and their subjects with the caller's credentials, where the controller has watches.

use std::{collections::BTreeMap, sync::Arc};

use kube::{Api, api::ListParams};
use serde_json::{Value, json};
use witgate_api::{
    model::{Source, Template},
    resources::{ActiveTemplate, ClusterWasmTemplate, ModuleRevision, WasmTemplate},
};
use witgate_evaluate::{Code, LoadedTemplate};
use witgate_modules::{ModuleError, Store, oci::pull_as_user};
use witgate_reconcile::{Endpoint, Grant, ObjectKey, Problem, Reason};

use super::Differ;
use crate::{
    config::{Config, is_held},
    context::account,
    definition::{Definition, to_model},
    feeds::as_subject,
    revision::{SubjectKind, load_problem, module_problem},
};

/// The component that the current spec runs, if that spec is in force.
fn module_in_force(definition: &Definition) -> Option<ModuleRevision> {
    let active: ActiveTemplate = serde_json::from_value(definition.status()["active"].clone()).ok()?;
    active.module.filter(|_| active.generation == definition.generation())
}

impl Differ {
    /// The templates of one namespace, or else of the cluster and all namespaces.
    pub(super) async fn list(&self, namespace: Option<&str>) -> kube::Result<Vec<Definition>> {
        let (client, all, mut stored) = (self.cluster.client(), ListParams::default(), Vec::new());
        if namespace.is_none() {
            stored
                .extend(Api::<ClusterWasmTemplate>::all(client.clone()).list(&all).await?.iter().map(Definition::new));
        }
        if namespace.is_none() && self.configs.is_some() {
            stored.extend([self.stored::<0>().await?, self.stored::<1>().await?, self.stored::<2>().await?].concat());
        }
        let tenants: Api<WasmTemplate> =
            namespace.map_or_else(|| Api::all(client.clone()), |namespace| Api::namespaced(client.clone(), namespace));
        stored.extend(tenants.list(&all).await?.iter().map(Definition::new));
        Ok(stored)
    }

    /// The CRD may be absent, and someone who may list witgate's templates need not be allowed to list these.
    async fn stored<const KIND: usize>(&self) -> kube::Result<Vec<Definition>> {
        match Api::<Config<KIND>>::all(self.cluster.client()).list(&ListParams::default()).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Ok(Vec::new()),
            listed => Ok(listed?.iter().map(Definition::new).filter(|config| !is_held(config)).collect()),
        }
    }

    pub(super) async fn load_stored(&self, definition: &Definition) -> Result<Arc<LoadedTemplate>, Problem> {
        let template = to_model(&definition.id, definition.spec()?, &self.configs.clone().unwrap_or_default())?;
        self.load(template, module_in_force(definition)).await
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
        let client = account(&self.world, &template.principal()).await?.client();
        let kind = SubjectKind::of(&self.cluster, template).await?;
        let failed = |error| Problem::of_request(&error, Grant::new(&kind.resource, Grant::READ)).about("spec.forEach");
        let found: Vec<Value> = match &kind.own_namespace {
            Some(own) => Endpoint::new(client.clone(), &kind.resource, None, own)
                .get()
                .await
                .map_err(failed)?
                .into_iter()
                .collect(),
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
