//! One owner's objects in the API server, whichever of two twin kinds they are.

use std::{fmt::Debug, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{
    Api, Client, Resource,
    api::{ApiResource, ListParams, NotUsed, Object},
};
use serde::Deserialize;
use witgate_api::{
    model::{Id, Owner},
    resources::{
        ChunkSpec, ClusterWasmModule, ClusterWasmModuleChunk, ClusterWasmPolicy, ClusterWasmTemplate, ModuleRevision,
        ModuleSpec, ModuleStatus, WasmModule, WasmModuleChunk, WasmPolicy, WasmTemplate,
    },
};
use witgate_cluster::explain;
use witgate_limits::Limits;

use crate::{ModuleError, format};

/// Chunks in transit at once for one module.
pub(crate) const PARALLEL: usize = 4;
const CHUNK_PATIENCE: Duration = Duration::from_secs(30);

pub(crate) type Module = Object<ModuleSpec, ModuleStatus>;
pub(crate) type Chunk = Object<ChunkSpec, NotUsed>;

/// An owner's modules and chunks, as far as a client may see them.
#[derive(Clone)]
pub struct Store {
    client: Client,
    owner: Owner,
}

/// A policy or template, as far as modules are concerned.
#[derive(Clone, Debug)]
pub struct Consumer {
    pub id: Id,
    /// Its `spec.source.module`.
    pub module: Option<String>,
    pub service_account: Option<String>,
    /// The revision that it has in force.
    pub active: Option<ModuleRevision>,
    /// Why it is not ready, unless that should pass.
    pub complaint: Option<String>,
}

impl Store {
    pub fn new(client: Client, owner: Owner) -> Self {
        Self { client, owner }
    }

    /// The revision that `source.module` names, read from the API server.
    pub async fn revision(&self, reference: &str) -> Result<ModuleRevision, ModuleError> {
        let name = witgate_api::resources::ModuleReference::parse(reference).name;
        let found =
            if witgate_cluster::names::is_subdomain(name) { self.modules().0.get_opt(name).await } else { Ok(None) };
        let module = found.map_err(|error| ModuleError::Unavailable(explain(&error)))?;
        crate::catalog::revision_of(module.as_ref(), &self.owner, reference)
    }

    /// A revision's component, verified.
    pub async fn fetch(&self, revision: &ModuleRevision, limits: &Limits) -> Result<Vec<u8>, ModuleError> {
        format::checked_size(revision, limits)?;
        let chunks = stream::iter(revision.chunks.clone()).map(|name| self.fetch_chunk(name));
        let compressed = chunks.buffered(PARALLEL).try_concat().await?;
        let (revision, limits) = (revision.clone(), limits.clone());
        let unpacked = tokio::task::spawn_blocking(move || format::unpack(&revision, &compressed, &limits)).await;
        unpacked.map_err(|error| ModuleError::Unavailable(error.to_string()))?
    }

    async fn fetch_chunk(&self, name: String) -> Result<Vec<u8>, ModuleError> {
        if !witgate_cluster::names::is_subdomain(&name) {
            return Err(ModuleError::Damaged(format!("{name:?} is not the name of a chunk")));
        }
        let fetched = tokio::time::timeout(CHUNK_PATIENCE, self.chunks().0.get_opt(&name)).await;
        let fetched = fetched.map_err(|_| ModuleError::Unavailable(format!("no answer within {CHUNK_PATIENCE:?}")))?;
        match fetched.map_err(|error| ModuleError::Unavailable(explain(&error)))? {
            Some(chunk) if format::chunk_name(&chunk.spec.data.0) == name => Ok(chunk.spec.data.0),
            Some(_) => Err(ModuleError::Damaged(format!("the chunk {name} does not match its name"))),
            None => Err(ModuleError::MissingChunk(name)),
        }
    }

    /// The owner's policies and templates as they are now, never from a cache.
    pub async fn consumers(&self) -> kube::Result<Vec<Consumer>> {
        let (mut policies, templates) = tokio::try_join!(
            self.consumers_of(self.api::<WasmPolicy, ClusterWasmPolicy, _, _>()),
            self.consumers_of(self.api::<WasmTemplate, ClusterWasmTemplate, _, _>()),
        )?;
        policies.extend(templates);
        Ok(policies)
    }

    async fn consumers_of(
        &self,
        (api, resource): (Api<Object<ConsumerSpec, ConsumerStatus>>, ApiResource),
    ) -> kube::Result<Vec<Consumer>> {
        let consumer = |Object::<ConsumerSpec, ConsumerStatus> { metadata, spec, status, .. }| Consumer {
            id: Id {
                kind: resource.kind.clone(),
                namespace: metadata.namespace,
                name: metadata.name.unwrap_or_default(),
            },
            module: spec.source.module,
            service_account: spec.service_account_name,
            complaint: status.as_ref().and_then(ConsumerStatus::complaint),
            active: status.and_then(|status| status.active?.module),
        };
        Ok(api.list(&ListParams::default()).await?.into_iter().map(consumer).collect())
    }

    pub(crate) fn modules(&self) -> (Api<Module>, ApiResource) {
        self.api::<WasmModule, ClusterWasmModule, _, _>()
    }

    pub(crate) fn chunks(&self) -> (Api<Chunk>, ApiResource) {
        self.api::<WasmModuleChunk, ClusterWasmModuleChunk, _, _>()
    }

    fn api<Tenant, Cluster, Spec, Status>(&self) -> (Api<Object<Spec, Status>>, ApiResource)
    where
        Tenant: Resource<DynamicType = ()>,
        Cluster: Resource<DynamicType = ()>,
        Spec: Clone + Debug,
        Status: Clone + Debug,
    {
        match &self.owner {
            Owner::Tenant(namespace) => {
                let resource = ApiResource::erase::<Tenant>(&());
                (Api::namespaced_with(self.client.clone(), namespace, &resource), resource)
            }
            Owner::Cluster => {
                let resource = ApiResource::erase::<Cluster>(&());
                (Api::all_with(self.client.clone(), &resource), resource)
            }
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConsumerSpec {
    source: Uses<String>,
    service_account_name: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct ConsumerStatus {
    active: Option<Uses<ModuleRevision>>,
    #[serde(default)]
    conditions: Vec<Condition>,
}

impl ConsumerStatus {
    fn complaint(&self) -> Option<String> {
        let is_complaint = |own: &&Condition| own.type_ == "Ready" && own.status == "False" && is_final(own);
        Some(self.conditions.iter().find(is_complaint)?.message.clone())
    }
}

/// The others may be about the time before a module's chunks were in place.
pub(crate) fn is_final(ready: &Condition) -> bool {
    !matches!(ready.reason.as_str(), "ModuleIncomplete" | "Unavailable")
}

#[derive(Clone, Debug, Deserialize)]
struct Uses<T> {
    module: Option<T>,
}
