//! Follows all modules and chunks in the cluster.

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures::StreamExt;
use kube::{
    Resource,
    api::{ObjectMeta, PartialObjectMeta},
};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, watch};
use weak_table::WeakValueHashMap;
use witgate_api::{
    model::{Owner, Source},
    resources::{
        ClusterWasmModule, ClusterWasmModuleChunk, ModuleReference, ModuleRevision, WasmModule, WasmModuleChunk,
    },
};
use witgate_cluster::{Change, Cluster, Key, identity};
use witgate_evaluate::{Code, Evaluator};
use witgate_limits::Limits;
use witgate_lookups::ClusterWorld;
use witgate_sandbox::Component;

use crate::{
    ModuleError, Pull, Store, collect,
    loader::Loader,
    oci::{Registry, TrustedRoots},
    pull::Downloader,
    status::StatusTasks,
    store::{Module, chunks_of, revision_of},
};

/// Modules and chunks, of tenants and of the cluster.
const WATCHED_KINDS: usize = 4;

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

/// What the watches have shown of an owner's modules and chunks.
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

/// Every module in the cluster. Clones share one watch and one set of loaded components.
#[derive(Clone)]
pub struct Modules(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) cluster: Cluster,
    pub(crate) leader: watch::Receiver<bool>,
    pub(crate) loader: Loader,
    pub(crate) downloader: Arc<Downloader>,
    /// By owner and receipt, so no owner ever gets what another owner has pulled.
    pub(crate) pulls: Mutex<WeakValueHashMap<(Owner, String), Weak<Pull>>>,
    pub(crate) lost_chunk: watch::Sender<()>,
    pub(crate) cache: Mutex<HashMap<Owner, OwnerCache>>,
    listed_kinds: watch::Sender<HashSet<String>>,
    subscribers: Mutex<Vec<mpsc::UnboundedSender<ModuleKey>>>,
}

impl Modules {
    /// It knows no module until [`Self::run`] runs. `registries` is the administrator's allow list.
    pub fn new(
        cluster: Cluster,
        evaluator: Evaluator,
        world: ClusterWorld,
        registries: Vec<Registry>,
        roots: TrustedRoots,
        leader: watch::Receiver<bool>,
    ) -> Self {
        Self(Arc::new(Shared {
            cluster,
            leader,
            downloader: Arc::new(Downloader::new(registries, roots, world, evaluator.limits().clone())),
            loader: Loader::new(evaluator),
            pulls: Mutex::default(),
            lost_chunk: watch::Sender::default(),
            cache: Mutex::default(),
            listed_kinds: watch::Sender::default(),
            subscribers: Mutex::default(),
        }))
    }

    /// Follows the cluster for ever. The lease holder also writes the modules' status, and deletes the chunks that have
    /// been unused for `chunk_grace`. So an upload has that long to write its module.
    pub async fn run(self, chunk_grace: Duration) {
        let tasks = StatusTasks::default();
        let module = |metadata, spec, status| Module { types: None, metadata: identity(metadata), spec, status };
        let set_module = |key, module| self.set_module(key, module, &tasks);
        let set_chunk = |key, metadata| self.set_chunk(&key, metadata, &tasks);
        tokio::join!(
            self.follow(|new: WasmModule| module(new.metadata, new.spec, new.status), set_module),
            self.follow(|new: ClusterWasmModule| module(new.metadata, new.spec.0, new.status), set_module),
            self.follow(|chunk: PartialObjectMeta<WasmModuleChunk>| chunk.metadata, set_chunk),
            self.follow(|chunk: PartialObjectMeta<ClusterWasmModuleChunk>| chunk.metadata, set_chunk),
            collect::run(&self, chunk_grace),
            self.0.loader.sweep(),
            self.0.downloader.sweep()
        );
    }

    /// Waits until every module that existed at the start is known.
    pub async fn synced(&self) {
        // The sender lives as long as `self`.
        let _ = self.0.listed_kinds.subscribe().wait_for(|kinds| kinds.len() == WATCHED_KINDS).await;
    }

    /// Names each module whose revisions change, or whose chunks come or go, after [`Self::synced`], and each pull
    /// whose result changes.
    pub fn subscribe(&self) -> mpsc::UnboundedReceiver<ModuleKey> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.0.subscribers.lock().push(sender);
        receiver
    }

    /// The revision that `source.module` names now.
    pub fn revision(&self, owner: &Owner, reference: &str) -> Result<ModuleRevision, ModuleError> {
        let name = ModuleReference::parse(reference).name;
        revision_of(self.0.cache.lock().get(owner).and_then(|cached| cached.modules.get(name)), owner, reference)
    }

    /// Waits until the watch has shown a revision that `source.module` names.
    pub async fn knows(&self, owner: &Owner, reference: &str) {
        if self.revision(owner, reference).is_err() {
            let mut changes = self.subscribe();
            while self.revision(owner, reference).is_err() && changes.recv().await.is_some() {}
        }
    }

    /// A revision's component, whether or not a module still lists it.
    pub async fn load(&self, owner: &Owner, revision: &ModuleRevision) -> Result<Arc<Component>, ModuleError> {
        let complete = self.is_complete(owner, revision);
        self.0.loader.load(owner, revision, complete, self.store(owner).fetch(revision, self.limits())).await
    }

    /// The code that a source names now and, for a module, its revision. A source in a registry needs [`Self::pull`].
    pub async fn code(&self, owner: &Owner, source: &Source) -> Result<(Code, Option<ModuleRevision>), ModuleError> {
        match source {
            Source::Inline(program) => Ok((Code::Inline(program.clone()), None)),
            Source::Library(name) => {
                Ok((Code::Component(self.0.loader.evaluator.library_module(owner, name).await?), None))
            }
            Source::Rule(_) => Ok((Code::None, None)),
            Source::File(_) => Err(ModuleError::File),
            Source::Oci(_) => Err(ModuleError::Pulling),
            Source::Module(reference) => {
                self.synced().await;
                let revision = self.revision(owner, reference)?;
                Ok((Code::Component(self.load(owner, &revision).await?), Some(revision)))
            }
        }
    }

    /// Calls `set` with each object of a kind as it is now, or with `None` if it is gone or cannot be read.
    async fn follow<K, T>(&self, convert: impl Fn(K) -> T, set: impl Fn(ModuleKey, Option<T>))
    where
        K: Resource<DynamicType = ()> + DeserializeOwned + Send + 'static,
    {
        let mut changes = pin!(self.0.cluster.watch::<K>());
        while let Some(change) = changes.next().await {
            match change {
                Change::Put(object) => set(Key::of(object.meta()).into(), Some(convert(object))),
                Change::Unreadable { metadata, cause } => {
                    tracing::warn!(kind = %K::kind(&()), key = ?Key::of(&metadata), cause, "cannot read an object");
                    set(Key::of(&metadata).into(), None);
                }
                Change::Delete(key) => set(key.into(), None),
                Change::Synced => self.0.listed_kinds.send_modify(|kinds| kinds.extend([K::kind(&()).into_owned()])),
            }
        }
    }

    fn set_module(&self, key: ModuleKey, module: Option<Module>, tasks: &StatusTasks) {
        let changed = self.edit_cache(&key.owner, |cached| {
            let old = cached.modules.remove(&key.name);
            let changed = old.as_ref().map(|old| &old.spec) != module.as_ref().map(|new| &new.spec);
            cached.modules.extend(module.map(|new| (key.name.clone(), new)));
            changed
        });
        if changed && self.is_synced() {
            self.announce(&key);
        }
        tasks.update(self, key);
    }

    fn set_chunk(&self, key: &ModuleKey, metadata: Option<ObjectMeta>, tasks: &StatusTasks) {
        let is_lost = metadata.is_none();
        let came_or_went = self.edit_cache(&key.owner, |cached| match metadata {
            Some(ObjectMeta { resource_version, .. }) => {
                let record = ChunkRecord { resource_version, last_used: Instant::now() };
                cached.chunks.insert(key.name.clone(), record).is_none()
            }
            None => cached.chunks.remove(&key.name).is_some(),
        });
        if is_lost {
            self.0.lost_chunk.send_replace(());
        }
        if came_or_went && self.is_synced() {
            for module in self.modules_with_chunk(key) {
                self.announce(&module);
                tasks.update(self, module);
            }
        }
    }

    fn edit_cache<T>(&self, owner: &Owner, edit: impl FnOnce(&mut OwnerCache) -> T) -> T {
        let mut cache = self.0.cache.lock();
        let cached = cache.entry(owner.clone()).or_default();
        let result = edit(cached);
        if cached.modules.is_empty() && cached.chunks.is_empty() {
            cache.remove(owner);
        }
        result
    }

    fn modules_with_chunk(&self, chunk: &ModuleKey) -> Vec<ModuleKey> {
        let cache = self.0.cache.lock();
        let modules = cache.get(&chunk.owner).into_iter().flat_map(|cached| &cached.modules);
        let using = modules.filter(|(_, module)| chunks_of(module).any(|name| *name == chunk.name));
        using.map(|(name, _)| ModuleKey { owner: chunk.owner.clone(), name: name.clone() }).collect()
    }

    pub(crate) fn module(&self, key: &ModuleKey) -> Option<MappedMutexGuard<'_, Module>> {
        MutexGuard::try_map(self.0.cache.lock(), |cache| cache.get_mut(&key.owner)?.modules.get_mut(&key.name)).ok()
    }

    pub(crate) fn is_complete(&self, owner: &Owner, revision: &ModuleRevision) -> bool {
        let cache = self.0.cache.lock();
        cache.get(owner).is_some_and(|cached| revision.chunks.iter().all(|name| cached.chunks.contains_key(name)))
    }

    fn is_synced(&self) -> bool {
        self.0.listed_kinds.borrow().len() == WATCHED_KINDS
    }

    pub(crate) fn is_leader(&self) -> bool {
        *self.0.leader.borrow()
    }

    pub(crate) fn announce(&self, key: &ModuleKey) {
        self.0.subscribers.lock().retain(|subscriber| subscriber.send(key.clone()).is_ok());
    }

    pub(crate) fn limits(&self) -> &Limits {
        self.0.loader.evaluator.limits()
    }

    pub(crate) fn store(&self, owner: &Owner) -> Store {
        Store::new(self.0.cluster.client(), owner.clone())
    }
}
