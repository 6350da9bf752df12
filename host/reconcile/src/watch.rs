//! A watch that keeps only what its user needs of each object, and says when it cannot be trusted.

use std::{
    borrow::Cow,
    collections::HashMap,
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::StreamExt;
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DynamicObject, ObjectMeta, WatchParams},
    core::DynamicResourceScope,
    runtime::watcher,
};
use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::value::RawValue;
use tokio::{sync::watch, time::Instant};
use tokio_util::task::AbortOnDropHandle;
use witgate_cluster::{Key, read_identity};

use crate::{Grant, ObjectKey, Problem, Reason, pace::retry_delay, requests::code};

/// Refusals after which the wait between attempts stops growing, at 8 s.
const MOST_DOUBLINGS: u32 = 3;
const PAGE: u32 = 250;
/// A tenant decides how large the objects of its namespace are.
const NAMESPACE_PAGE: u32 = 40;
/// How long a user waits for the first list before it reports that it has not come.
const PATIENCE: Duration = Duration::from_secs(60);

/// The objects that a watch covers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub resource: ApiResource,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub labels: Option<&'static str>,
    pub metadata_only: bool,
}

impl Target {
    pub fn new(resource: &ApiResource, namespace: Option<&str>) -> Self {
        let namespace = namespace.map(str::to_owned);
        Self { resource: resource.clone(), namespace, name: None, labels: None, metadata_only: false }
    }
}

pub enum Notice<'a, T> {
    /// The object is new or different, or with `None` has left the watch.
    Object(&'a ObjectKey, Option<&'a T>),
    /// The watch has listed everything afresh, or has failed. Any object may have changed.
    State,
}

/// When a write was answered, to tell whether a watch has seen it yet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment {
    version: Option<u64>,
    at: Instant,
}

impl Moment {
    pub(crate) fn of(answer: &serde_json::Value) -> Self {
        let version = answer["metadata"]["resourceVersion"].as_str().and_then(|text| text.parse().ok());
        Self { version, at: Instant::now() }
    }
}

/// Runs until it is dropped.
pub struct Watch<T> {
    target: Target,
    cache: Arc<Mutex<Cache<T>>>,
    state: watch::Receiver<Option<Result<(), Problem>>>,
    _task: AbortOnDropHandle<()>,
}

struct Cache<T> {
    objects: HashMap<Key, T>,
    newest: u64,
    list_began: Instant,
}

impl<T: Clone + PartialEq + Send + 'static> Watch<T> {
    /// `project` turns an object's JSON into what is kept of it. In a list, that JSON may lack `apiVersion` and `kind`.
    pub fn spawn(
        client: Client,
        target: Target,
        project: impl Fn(&str) -> T + Send + Sync + 'static,
        notify: impl Fn(Notice<T>) + Send + Sync + 'static,
    ) -> Self {
        let cache = Arc::new(Mutex::new(Cache { objects: HashMap::new(), newest: 0, list_began: Instant::now() }));
        let (sender, state) = watch::channel(None);
        let feed = Feed { target: target.clone(), cache: cache.clone(), state: sender, project, notify };
        let task = if target.metadata_only {
            tokio::spawn(async move { feed.run::<true>(client).await })
        } else {
            tokio::spawn(async move { feed.run::<false>(client).await })
        };
        Self { target, cache, state, _task: AbortOnDropHandle::new(task) }
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Waits for the first list. An error means that the cache must not be believed; a [`Notice::State`] follows when
    /// that changes.
    pub async fn synced(&self) -> Result<(), Problem> {
        let mut state = self.state.clone();
        let known = tokio::time::timeout(PATIENCE, state.wait_for(Option::is_some)).await;
        known.ok().and_then(|known| known.ok()?.clone()).unwrap_or_else(|| {
            let message = format!("the API server has not listed {} yet", self.target.resource.plural);
            Err(Problem::new(Reason::Unavailable, message))
        })
    }

    /// What [`Self::synced`] would say, or None while it would wait.
    pub fn state(&self) -> Option<Result<(), Problem>> {
        self.state.borrow().clone()
    }

    pub fn values(&self) -> Vec<T> {
        self.cache.lock().objects.values().cloned().collect()
    }

    pub fn get(&self, namespace: Option<&str>, name: &str) -> Option<T> {
        self.cache.lock().objects.get(&Key { namespace: namespace.map(str::to_owned), name: name.to_owned() }).cloned()
    }

    pub fn keys(&self) -> Vec<ObjectKey> {
        self.cache.lock().objects.keys().map(|key| object_key(&self.target, key)).collect()
    }

    /// Whether the cache is at least as new as a write.
    pub(crate) fn has_seen(&self, write: Moment) -> bool {
        let cache = self.cache.lock();
        write.version.is_none_or(|version| version <= cache.newest) || write.at < cache.list_began
    }
}

fn object_key(target: &Target, key: &Key) -> ObjectKey {
    ObjectKey::new(&target.resource, key.namespace.as_deref(), &key.name)
}

/// Lets all users of the same objects under the same identity share one watch, which ends with its last user.
pub struct Watches<W>(Mutex<HashMap<(String, Target), Weak<W>>>);

impl<W> Default for Watches<W> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<W> Watches<W> {
    pub fn share(&self, identity: &str, target: Target, spawn: impl FnOnce(Target) -> W) -> Arc<W> {
        let (mut watches, key) = (self.0.lock(), (identity.to_owned(), target));
        watches.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let watch = Arc::new(spawn(key.1.clone()));
            watches.retain(|_, watch| watch.strong_count() > 0);
            watches.insert(key, Arc::downgrade(&watch));
            watch
        })
    }
}

struct Feed<T, P, N> {
    target: Target,
    cache: Arc<Mutex<Cache<T>>>,
    state: watch::Sender<Option<Result<(), Problem>>>,
    project: P,
    notify: N,
}

impl<T: Clone + PartialEq, P: Fn(&str) -> T, N: Fn(Notice<T>)> Feed<T, P, N> {
    async fn run<const METADATA: bool>(self, client: Client) {
        let Target { resource, namespace, name, labels, .. } = &self.target;
        let api: Api<Raw<METADATA>> = match namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, resource),
            None => Api::all_with(client, resource),
        };
        let escape = |name: &String| name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        let config = watcher::Config {
            field_selector: name.as_ref().map(|name| format!("metadata.name={}", escape(name))),
            label_selector: labels.map(str::to_owned),
            ..watcher::Config::default().page_size(if namespace.is_some() && !METADATA { NAMESPACE_PAGE } else { PAGE })
        };
        let probe = WatchParams { field_selector: config.field_selector.clone(), ..WatchParams::default().timeout(1) };
        let mut failures = 0;
        loop {
            let mut error = self.follow(watcher(api.clone(), config.clone()), &mut failures).await;
            loop {
                let grant = Grant { name: name.clone(), ..Grant::new(resource, Grant::READ) };
                let problem = Problem::of_request(&error, grant);
                let problem = problem.about(format_args!("cannot watch {}", resource.plural));
                let delay = retry_delay(problem.reason, failures.min(MOST_DOUBLINGS));
                if self.state.send_replace(Some(Err(problem.clone()))) != Some(Err(problem)) {
                    (self.notify)(Notice::State);
                }
                failures = failures.saturating_add(1);
                tokio::time::sleep(delay.min(Duration::from_secs(30))).await;
                // Without this, an identity that may list but not watch would seem to recover after each list.
                match api.watch(&probe, "0").await {
                    Err(still) if is_refusal(&still) => error = still,
                    _ => break,
                }
            }
        }
    }

    /// Ends when a list fails or the API server refuses to go on. Lost connections are resumed.
    async fn follow<const METADATA: bool>(
        &self,
        events: impl futures::Stream<Item = watcher::Result<watcher::Event<Raw<METADATA>>>>,
        failures: &mut u32,
    ) -> kube::Error {
        let mut events = pin!(events);
        let (mut listed, mut newest, mut list_began) = (HashMap::new(), 0, Instant::now());
        loop {
            match events.next().await.unwrap_or(Err(watcher::Error::NoResourceVersion)) {
                Ok(watcher::Event::Init) => (listed, list_began) = (HashMap::new(), Instant::now()),
                Ok(watcher::Event::InitApply(raw)) => {
                    newest = newest.max(raw.revision());
                    listed.insert(Key::of(&raw.metadata), (self.project)(raw.json.get()));
                }
                Ok(watcher::Event::InitDone) => {
                    *self.cache.lock() = Cache { objects: std::mem::take(&mut listed), newest, list_began };
                    self.state.send_replace(Some(Ok(())));
                    (self.notify)(Notice::State);
                    *failures = 0;
                }
                Ok(watcher::Event::Apply(raw)) => {
                    *failures = 0;
                    self.put(&raw, Some((self.project)(raw.json.get())));
                }
                Ok(watcher::Event::Delete(raw)) => self.put(&raw, None),
                Err(watcher::Error::InitialListFailed(error)) => return error,
                Err(watcher::Error::WatchStartFailed(error)) if is_refusal(&error) => return error,
                Err(watcher::Error::WatchError(status)) if matches!(status.code, 403 | 404) => {
                    return kube::Error::Api(status);
                }
                Err(error) => {
                    tracing::debug!(resource = self.target.resource.plural, %error, "a watch was interrupted");
                    tokio::time::sleep(retry_delay(Reason::Unavailable, (*failures).min(MOST_DOUBLINGS))).await;
                    *failures = failures.saturating_add(1);
                }
            }
        }
    }

    fn put<const METADATA: bool>(&self, raw: &Raw<METADATA>, kept: Option<T>) {
        let key = Key::of(&raw.metadata);
        let mut cache = self.cache.lock();
        cache.newest = cache.newest.max(raw.revision());
        let before = match &kept {
            Some(kept) => cache.objects.insert(key.clone(), kept.clone()),
            None => cache.objects.remove(&key),
        };
        drop(cache);
        if before != kept {
            (self.notify)(Notice::Object(&object_key(&self.target, &key), kept.as_ref()));
        }
    }
}

fn is_refusal(error: &kube::Error) -> bool {
    matches!(code(error), 403..=405)
}

/// An object as text, so that one which cannot be parsed does not hide the others.
#[derive(Clone, Debug)]
struct Raw<const METADATA: bool> {
    /// Only its identity and versions.
    metadata: ObjectMeta,
    json: Box<RawValue>,
}

impl<const METADATA: bool> Raw<METADATA> {
    fn revision(&self) -> u64 {
        self.metadata.resource_version.as_deref().and_then(|text| text.parse().ok()).unwrap_or_default()
    }
}

impl<'de, const METADATA: bool> Deserialize<'de> for Raw<METADATA> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        Ok(Self { metadata: read_identity(json.get()).map_err(D::Error::custom)?, json })
    }
}

impl<const METADATA: bool> Resource for Raw<METADATA> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::kind(resource)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::group(resource)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::version(resource)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::plural(resource)
    }

    fn metadata_api() -> bool {
        METADATA
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
