use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use kube::{
    Client, Resource,
    api::{ObjectMeta, PartialObjectMeta},
};
use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, mpsc, watch};
use witgate_api::{
    model::{Owner, Source},
    resources::{ClusterWasmModule, ClusterWasmModuleChunk, ModuleRevision, WasmModule, WasmModuleChunk},
};
use witgate_cluster::{Change, Cluster, Key, identity, tasks};
use witgate_evaluate::{Code, Evaluator};
use witgate_sandbox::Component;

use crate::{ModuleError, ModuleKey, Puller, Store, catalog::Catalog, collect, loader::Loader, status, store::Module};

const WATCHES: usize = 4;

#[derive(Clone, Debug)]
pub struct Options {
    /// How long a chunk must have gone unused before it is deleted. An upload has this long to write its module.
    pub chunk_grace: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { chunk_grace: Duration::from_secs(300) }
    }
}

/// Every module in the cluster. Clones share one watch and one set of loaded components.
#[derive(Clone)]
pub struct Modules(Arc<Shared>);

struct Shared {
    cluster: Cluster,
    loader: Loader,
    puller: Puller,
    catalog: Mutex<Catalog>,
    synced: watch::Sender<bool>,
    subscribers: Mutex<Vec<mpsc::UnboundedSender<ModuleKey>>>,
}

/// An object as it is now, or its absence.
enum Seen {
    Module(Option<Box<Module>>),
    Chunk(Option<Box<ObjectMeta>>),
}

impl Modules {
    /// It knows no module until [`Self::run`] runs.
    pub fn new(cluster: Cluster, evaluator: Evaluator, puller: Puller) -> Self {
        Self(Arc::new(Shared {
            loader: Loader::new(cluster.client(), evaluator),
            cluster,
            puller,
            catalog: Mutex::default(),
            synced: watch::Sender::new(false),
            subscribers: Mutex::default(),
        }))
    }

    /// Follows the cluster for ever. While `leader`, it also writes the modules' status and collects unused chunks.
    pub async fn run(self, options: Options, leader: watch::Receiver<bool>) {
        tokio::join!(
            self.follow(leader.clone()),
            collect::run(&self, options.chunk_grace, leader),
            self.0.loader.sweep(),
            self.0.puller.sweep()
        );
    }

    /// Waits until every module that existed at the start is known.
    pub async fn synced(&self) {
        // The sender lives as long as `self`.
        let _ = self.0.synced.subscribe().wait_for(|synced| *synced).await;
    }

    /// Names each module whose revisions change, or whose chunks come or go, after [`Self::synced`], and each pull that
    /// has news.
    pub fn subscribe(&self) -> mpsc::UnboundedReceiver<ModuleKey> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.0.subscribers.lock().push(sender);
        receiver
    }

    /// The revision that `source.module` names now.
    pub fn revision(&self, owner: &Owner, reference: &str) -> Result<ModuleRevision, ModuleError> {
        self.catalog().revision(owner, reference)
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
        let complete = self.catalog().is_complete(owner, revision);
        self.0.loader.load(owner, revision, complete).await
    }

    /// The code that a source names now and, for a module, its revision. One in a registry needs [`Self::pull`].
    pub async fn code(&self, owner: &Owner, source: &Source) -> Result<(Code, Option<ModuleRevision>), ModuleError> {
        match source {
            Source::Inline(program) => Ok((Code::Inline(program.clone()), None)),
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

    async fn follow(&self, leader: watch::Receiver<bool>) {
        let mut changes = pin!(self.changes());
        let mut unsynced: HashSet<usize> = (0..WATCHES).collect();
        let mut reporters: HashMap<ModuleKey, (Arc<Notify>, tasks::Task)> = HashMap::new();
        while let Some((index, change)) = changes.next().await {
            let Some((key, seen)) = change else {
                unsynced.remove(&index);
                self.0.synced.send_replace(unsynced.is_empty());
                continue;
            };
            let (touched, changed) = match seen {
                Seen::Module(module) => {
                    let changed = self.catalog().set_module(&key, module.map(|module| *module));
                    (vec![key], changed)
                }
                Seen::Chunk(metadata) => {
                    let (mut catalog, is_lost) = (self.catalog(), metadata.is_none());
                    let changed = catalog.set_chunk(&key.owner, &key.name, metadata.map(|metadata| *metadata));
                    if is_lost {
                        self.0.puller.chunk_lost();
                    }
                    let matters = changed && unsynced.is_empty();
                    (if matters { catalog.modules_with_chunk(&key.owner, &key.name) } else { Vec::new() }, changed)
                }
            };
            for key in touched {
                if changed && unsynced.is_empty() {
                    self.announce(&key);
                }
                if self.catalog().module(&key).is_none() {
                    reporters.remove(&key);
                    continue;
                }
                let (wake, _) = reporters.entry(key).or_insert_with_key(|key| {
                    let wake = Arc::new(Notify::new());
                    let report = status::report(self.clone(), key.clone(), wake.clone(), leader.clone());
                    (wake, tasks::spawn("a module's status", report))
                });
                wake.notify_one();
            }
        }
    }

    /// What the four watches see, each with its index. `None` says that one has caught up.
    fn changes(&self) -> impl Stream<Item = (usize, Option<(ModuleKey, Seen)>)> + use<> {
        let module =
            |metadata, spec, status| Box::new(Module { types: None, metadata: identity(metadata), spec, status });
        let watches: [_; WATCHES] = [
            self.watch(Seen::Module, move |own: WasmModule| module(own.metadata, own.spec, own.status)),
            self.watch(Seen::Module, move |own: ClusterWasmModule| module(own.metadata, own.spec.0, own.status)),
            self.watch(Seen::Chunk, |own: PartialObjectMeta<WasmModuleChunk>| Box::new(own.metadata)),
            self.watch(Seen::Chunk, |own: PartialObjectMeta<ClusterWasmModuleChunk>| Box::new(own.metadata)),
        ];
        stream::select_all(watches.into_iter().enumerate().map(|(index, watch)| watch.map(move |seen| (index, seen))))
    }

    fn watch<K, T: 'static>(
        &self,
        seen: fn(Option<T>) -> Seen,
        convert: impl Fn(K) -> T + Send + 'static,
    ) -> BoxStream<'static, Option<(ModuleKey, Seen)>>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned + Send + 'static,
    {
        let changes = self.0.cluster.watch::<K>();
        let translate = move |change| match change {
            Change::<K>::Put(object) => Some((Key::of(object.meta()).into(), seen(Some(convert(object))))),
            Change::Unreadable { metadata, cause } => {
                tracing::warn!(kind = %K::kind(&()), key = ?Key::of(&metadata), cause, "cannot read an object");
                Some((Key::of(&metadata).into(), seen(None)))
            }
            Change::Delete(key) => Some((key.into(), seen(None))),
            Change::Synced => None,
        };
        changes.map(translate).boxed()
    }

    pub(crate) fn announce(&self, key: &ModuleKey) {
        self.0.subscribers.lock().retain(|subscriber| subscriber.send(key.clone()).is_ok());
    }

    pub(crate) fn puller(&self) -> &Puller {
        &self.0.puller
    }

    pub(crate) fn loader(&self) -> &Loader {
        &self.0.loader
    }

    pub(crate) fn catalog(&self) -> MutexGuard<'_, Catalog> {
        self.0.catalog.lock()
    }

    pub(crate) fn client(&self) -> Client {
        self.0.cluster.client()
    }

    pub(crate) fn store(&self, owner: &Owner) -> Store {
        Store::new(self.client(), owner.clone())
    }
}
