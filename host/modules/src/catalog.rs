//! What the watches have shown of modules and chunks.

use std::{collections::HashMap, time::Instant};

use kube::api::ObjectMeta;
use witgate_api::{
    model::Owner,
    resources::{ModuleReference, ModuleRevision},
};
use witgate_cluster::Key;

use crate::{ModuleError, store::Module};

/// Names a module, or by its digest an artifact that is pulled.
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
pub(crate) struct Catalog {
    pub(crate) owners: HashMap<Owner, Holdings>,
}

#[derive(Default)]
pub(crate) struct Holdings {
    pub(crate) modules: HashMap<String, Module>,
    pub(crate) chunks: HashMap<String, ChunkRecord>,
}

pub(crate) struct ChunkRecord {
    pub(crate) resource_version: Option<String>,
    /// When it was last written, or last seen to be in use.
    pub(crate) wanted: Instant,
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
    let wanted = module.spec.revisions.iter().find(|revision| digest.is_none_or(|digest| revision.digest == digest));
    wanted.cloned().ok_or_else(|| ModuleError::NoRevision {
        kind,
        name: name.to_owned(),
        digest: digest.unwrap_or_default().to_owned(),
    })
}

impl Catalog {
    pub(crate) fn module(&self, key: &ModuleKey) -> Option<&Module> {
        self.owners.get(&key.owner)?.modules.get(&key.name)
    }

    pub(crate) fn revision(&self, owner: &Owner, reference: &str) -> Result<ModuleRevision, ModuleError> {
        let name = ModuleReference::parse(reference).name;
        revision_of(self.owners.get(owner).and_then(|holdings| holdings.modules.get(name)), owner, reference)
    }

    pub(crate) fn is_complete(&self, owner: &Owner, revision: &ModuleRevision) -> bool {
        self.owners.get(owner).is_some_and(|own| revision.chunks.iter().all(|name| own.chunks.contains_key(name)))
    }

    /// Returns whether its revisions changed.
    pub(crate) fn set_module(&mut self, key: &ModuleKey, module: Option<Module>) -> bool {
        let changed = self.module(key).map(|old| &old.spec) != module.as_ref().map(|new| &new.spec);
        self.edit(&key.owner, |holdings| match module {
            Some(module) => holdings.modules.insert(key.name.clone(), module),
            None => holdings.modules.remove(&key.name),
        });
        changed
    }

    /// Returns whether it came or went.
    pub(crate) fn set_chunk(&mut self, owner: &Owner, name: &str, metadata: Option<ObjectMeta>) -> bool {
        self.edit(owner, |holdings| match metadata {
            Some(ObjectMeta { resource_version, .. }) => holdings
                .chunks
                .insert(name.to_owned(), ChunkRecord { resource_version, wanted: Instant::now() })
                .is_none(),
            None => holdings.chunks.remove(name).is_some(),
        })
    }

    pub(crate) fn modules_with_chunk(&self, owner: &Owner, chunk: &str) -> Vec<ModuleKey> {
        let modules = self.owners.get(owner).into_iter().flat_map(|holdings| &holdings.modules);
        let using = modules.filter(|(_, module)| chunks_of(module).any(|name| name == chunk));
        using.map(|(name, _)| ModuleKey { owner: owner.clone(), name: name.clone() }).collect()
    }

    fn edit<T>(&mut self, owner: &Owner, edit: impl FnOnce(&mut Holdings) -> T) -> T {
        let holdings = self.owners.entry(owner.clone()).or_default();
        let result = edit(holdings);
        if holdings.modules.is_empty() && holdings.chunks.is_empty() {
            self.owners.remove(owner);
        }
        result
    }
}

pub(crate) fn chunks_of(module: &Module) -> impl Iterator<Item = &String> {
    module.spec.revisions.iter().flat_map(|revision| &revision.chunks)
}
