//! What the watches have shown of modules and chunks.

use std::{collections::HashMap, time::Instant};

use kube::api::ObjectMeta;
use witgate_api::{
    model::Owner,
    resources::{ModuleReference, ModuleRevision},
};
use witgate_cluster::Key;

use crate::{ModuleError, store::Module};

/// Names a module or a chunk, or by its digest an artifact that is pulled.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ModuleKey {
    pub owner: Owner,
    pub name: String,
}

impl ModuleKey {
    /// Whether an owner's `source.module` or `source.oci` names it.
    pub fn serves(&self, owner: &Owner, module: Option<&str>, oci: Option<&str>) -> bool {
        let name = module.map(|text| ModuleReference::parse(text).name);
        let digest = oci.and_then(|text| ModuleReference::parse(text).digest);
        *owner == self.owner && name.or(digest) == Some(&self.name)
    }
}

impl From<Key> for ModuleKey {
    fn from(Key { namespace, name }: Key) -> Self {
        Self { owner: namespace.map_or(Owner::Cluster, Owner::Tenant), name }
    }
}

#[derive(Default)]
pub(crate) struct Cache {
    pub(crate) owners: HashMap<Owner, OwnerCache>,
}

#[derive(Default)]
pub(crate) struct OwnerCache {
    pub(crate) modules: HashMap<String, Module>,
    pub(crate) chunks: HashMap<String, ChunkRecord>,
}

pub(crate) struct ChunkRecord {
    pub(crate) resource_version: Option<String>,
    /// When it was last written, or last seen to be in use.
    pub(crate) last_used: Instant,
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
    })
}

impl Cache {
    pub(crate) fn module(&self, key: &ModuleKey) -> Option<&Module> {
        self.owners.get(&key.owner)?.modules.get(&key.name)
    }

    pub(crate) fn revision(&self, owner: &Owner, reference: &str) -> Result<ModuleRevision, ModuleError> {
        let name = ModuleReference::parse(reference).name;
        revision_of(self.owners.get(owner).and_then(|cached| cached.modules.get(name)), owner, reference)
    }

    pub(crate) fn is_complete(&self, owner: &Owner, revision: &ModuleRevision) -> bool {
        self.owners.get(owner).is_some_and(|cached| revision.chunks.iter().all(|name| cached.chunks.contains_key(name)))
    }

    /// Returns whether the module's revisions changed.
    pub(crate) fn set_module(&mut self, key: &ModuleKey, module: Option<Module>) -> bool {
        let changed = self.module(key).map(|old| &old.spec) != module.as_ref().map(|new| &new.spec);
        self.edit(&key.owner, |cached| match module {
            Some(module) => cached.modules.insert(key.name.clone(), module),
            None => cached.modules.remove(&key.name),
        });
        changed
    }

    /// Returns whether the chunk came or went.
    pub(crate) fn set_chunk(&mut self, key: &ModuleKey, metadata: Option<ObjectMeta>) -> bool {
        self.edit(&key.owner, |cached| match metadata {
            Some(ObjectMeta { resource_version, .. }) => {
                let record = ChunkRecord { resource_version, last_used: Instant::now() };
                cached.chunks.insert(key.name.clone(), record).is_none()
            }
            None => cached.chunks.remove(&key.name).is_some(),
        })
    }

    pub(crate) fn modules_with_chunk(&self, owner: &Owner, chunk: &str) -> Vec<ModuleKey> {
        let modules = self.owners.get(owner).into_iter().flat_map(|cached| &cached.modules);
        let using = modules.filter(|(_, module)| chunks_of(module).any(|name| name == chunk));
        using.map(|(name, _)| ModuleKey { owner: owner.clone(), name: name.clone() }).collect()
    }

    fn edit<T>(&mut self, owner: &Owner, edit: impl FnOnce(&mut OwnerCache) -> T) -> T {
        let cached = self.owners.entry(owner.clone()).or_default();
        let result = edit(cached);
        if cached.modules.is_empty() && cached.chunks.is_empty() {
            self.owners.remove(owner);
        }
        result
    }
}

pub(crate) fn chunks_of(module: &Module) -> impl Iterator<Item = &String> {
    module.spec.revisions.iter().flat_map(|revision| &revision.chunks)
}
