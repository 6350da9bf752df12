//! One owner's objects in the API server: namespaced kinds for a tenant, and `Cluster…` kinds for the cluster.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{
    Api, Client, Resource,
    api::{ApiResource, ListParams, NotUsed, Object},
    core::DynamicResourceScope,
};
use serde::Deserialize;
use witgate_api::{
    model::{Id, Owner},
    resources::{
        ChunkSpec, ClusterWasmModule, ClusterWasmModuleChunk, ClusterWasmPolicy, ClusterWasmTemplate, ModuleReference,
        ModuleRevision, ModuleSpec, ModuleStatus, WasmModule, WasmModuleChunk, WasmPolicy, WasmTemplate,
    },
};
use witgate_cluster::{Key, explain, names};
use witgate_limits::Limits;

use crate::{ModuleError, Package, checked_size, chunk_name};

/// Chunks in transit at once for one module.
pub(crate) const PARALLEL: usize = 4;
const CHUNK_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) type Module = Object<ModuleSpec, ModuleStatus>;
pub(crate) type Chunk = Object<ChunkSpec, NotUsed>;

/// An owner's modules and chunks, as far as a client may see them.
#[derive(Clone)]
pub struct Store {
    client: Client,
    owner: Owner,
}

/// An owner's objects of one kind.
pub(crate) struct Collection<K> {
    pub(crate) api: Api<K>,
    pub(crate) resource: ApiResource,
}

/// A policy or template, as far as modules are concerned.
#[derive(Clone, Debug)]
pub struct Consumer {
    pub id: Id,
    /// Its `spec.source.module`.
    pub module: Option<String>,
    pub service_account: Option<String>,
    /// The revision that it has in force.
    pub(crate) active: Option<ModuleRevision>,
    /// Why it is not ready, unless the cause is temporary.
    pub(crate) failure: Option<String>,
}

impl Store {
    pub fn new(client: Client, owner: Owner) -> Self {
        Self { client, owner }
    }

    /// The revision that `source.module` names, read from the API server.
    pub async fn revision(&self, reference: &str) -> Result<ModuleRevision, ModuleError> {
        let name = ModuleReference::parse(reference).name;
        let found = if names::is_subdomain(name) { self.modules().api.get_opt(name).await } else { Ok(None) };
        let module = found.map_err(|error| ModuleError::Unavailable(explain(&error)))?;
        revision_of(module.as_ref(), &self.owner, reference)
    }

    /// A revision's component, verified.
    pub async fn fetch(&self, revision: &ModuleRevision, limits: &Limits) -> Result<Vec<u8>, ModuleError> {
        checked_size(revision, limits)?;
        let chunks = stream::iter(revision.chunks.clone()).map(|name| self.fetch_chunk(name));
        let compressed = chunks.buffered(PARALLEL).try_concat().await?;
        Arc::new(Package { revision: revision.clone(), compressed }).component(limits).await
    }

    async fn fetch_chunk(&self, name: String) -> Result<Vec<u8>, ModuleError> {
        if !names::is_subdomain(&name) {
            return Err(ModuleError::Damaged(format!("{name:?} is not the name of a chunk")));
        }
        let fetched = tokio::time::timeout(CHUNK_TIMEOUT, self.chunks().api.get_opt(&name)).await;
        let fetched = fetched.map_err(|_| ModuleError::Unavailable(format!("no answer within {CHUNK_TIMEOUT:?}")))?;
        match fetched.map_err(|error| ModuleError::Unavailable(explain(&error)))? {
            Some(chunk) if chunk_name(&chunk.spec.data.0) == name => Ok(chunk.spec.data.0),
            Some(_) => Err(ModuleError::Damaged(format!("the chunk {name} does not match its name"))),
            None => Err(ModuleError::MissingChunk(name)),
        }
    }

    /// The owner's policies and templates as they are now, never from a cache.
    pub async fn consumers(&self) -> kube::Result<Vec<Consumer>> {
        let (mut policies, templates) = tokio::try_join!(
            list_consumers(self.collection::<WasmPolicy, ClusterWasmPolicy, _>()),
            list_consumers(self.collection::<WasmTemplate, ClusterWasmTemplate, _>()),
        )?;
        policies.extend(templates);
        Ok(policies)
    }

    pub(crate) fn modules(&self) -> Collection<Module> {
        self.collection::<WasmModule, ClusterWasmModule, _>()
    }

    pub(crate) fn chunks(&self) -> Collection<Chunk> {
        self.collection::<WasmModuleChunk, ClusterWasmModuleChunk, _>()
    }

    fn collection<OfTenant, OfCluster, K>(&self) -> Collection<K>
    where
        OfTenant: Resource<DynamicType = ()>,
        OfCluster: Resource<DynamicType = ()>,
        K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>,
    {
        if let Owner::Tenant(namespace) = &self.owner {
            let resource = ApiResource::erase::<OfTenant>(&());
            return Collection { api: Api::namespaced_with(self.client.clone(), namespace, &resource), resource };
        }
        let resource = ApiResource::erase::<OfCluster>(&());
        Collection { api: Api::all_with(self.client.clone(), &resource), resource }
    }
}

/// The revision that `reference` names, given the module of that name if there is one.
pub(crate) fn revision_of(
    module: Option<&Module>,
    owner: &Owner,
    reference: &str,
) -> Result<ModuleRevision, ModuleError> {
    let ModuleReference { name, digest } = ModuleReference::parse(reference);
    let kind = if *owner == Owner::Cluster { "ClusterWasmModule" } else { "WasmModule" };
    let module = module.ok_or_else(|| ModuleError::NotFound { kind, name: name.to_owned() })?;
    let found = module.spec.revisions.iter().find(|revision| digest.is_none_or(|digest| revision.digest == digest));
    found.cloned().ok_or_else(|| ModuleError::NoRevision {
        kind,
        name: name.to_owned(),
        digest: digest.unwrap_or_default().to_owned(),
        newest: module.spec.revisions.first().map(|revision| revision.digest.clone()).unwrap_or_default(),
    })
}

pub(crate) fn chunks_of(module: &Module) -> impl Iterator<Item = &String> {
    module.spec.revisions.iter().flat_map(|revision| &revision.chunks)
}

async fn list_consumers(kind: Collection<Object<ConsumerSpec, ConsumerStatus>>) -> kube::Result<Vec<Consumer>> {
    let mut consumers = Vec::new();
    for Object { metadata, spec, status, .. } in kind.api.list(&ListParams::default()).await? {
        let Key { namespace, name } = Key::of(&metadata);
        let ConsumerStatus { active, conditions } = status.unwrap_or_default();
        let failed = conditions.into_iter().find(|ready| is_final_ready(ready) && ready.status == "False");
        consumers.push(Consumer {
            id: Id { kind: kind.resource.kind.clone(), namespace, name },
            module: spec.source.module,
            service_account: spec.service_account_name,
            active: active.and_then(|active| active.module),
            failure: failed.map(|ready| ready.message),
        });
    }
    Ok(consumers)
}

/// Whether this is a `Ready` condition that will last. Two reasons may be about the time before the chunks arrived.
pub(crate) fn is_final_ready(condition: &Condition) -> bool {
    condition.type_ == "Ready" && !matches!(condition.reason.as_str(), "ModuleIncomplete" | "Unavailable")
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConsumerSpec {
    source: WithModule<String>,
    service_account_name: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct ConsumerStatus {
    active: Option<WithModule<ModuleRevision>>,
    #[serde(default)]
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Deserialize)]
struct WithModule<T> {
    module: Option<T>,
}
