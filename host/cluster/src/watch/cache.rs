//! A watch that keeps only what its user needs of each object, and says when it cannot be trusted.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Target, WatchError, WatchEvent, WatchState, reflector::Subscription, requests::RawObject};
use crate::{Account, Key, ObjectKey};

pub enum Notice<'a, T> {
    /// The object is new or different, or with `None` has left the watch.
    Object(&'a ObjectKey, Option<&'a T>),
    /// The watch has listed everything again, or has failed. Any object may have changed.
    State,
}

/// When a write was answered, to tell whether a watch has seen it yet.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    version: Option<u64>,
    at: Instant,
}

impl Moment {
    pub fn of(answer: &serde_json::Value) -> Self {
        let version = answer["metadata"]["resourceVersion"].as_str().and_then(|text| text.parse().ok());
        Self { version, at: Instant::now() }
    }
}

/// Runs until it is dropped.
pub struct Watch<T> {
    shared: Arc<Shared<T>>,
    _subscription: Subscription,
}

/// What the watch's task writes and a [`Watch`] reads.
struct Shared<T> {
    cache: Mutex<Cache<T>>,
    /// What the list in progress has shown.
    listed: Mutex<Cache<T>>,
    state: WatchState,
}

struct Cache<T> {
    objects: HashMap<Key, T>,
    newest: u64,
    list_began: Instant,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { objects: HashMap::new(), newest: 0, list_began: Instant::now() }
    }
}

impl<T: Clone + PartialEq + Send + 'static> Watch<T> {
    /// `project` turns an object's JSON into what is kept of it. In a list, that JSON may lack `apiVersion` and `kind`.
    /// Neither it nor `notify` may block, since others share the watch.
    pub fn spawn(
        account: &Account,
        target: Target,
        project: impl Fn(&str) -> T + Send + Sync + 'static,
        notify: impl Fn(Notice<T>) + Send + Sync + 'static,
    ) -> Self {
        Self::subscribe(account, target, None, project, notify)
    }

    /// As [`Self::spawn`], for one of the target's objects. It shares the watch of them all.
    pub fn spawn_for_one(
        account: &Account,
        target: Target,
        name: &str,
        project: impl Fn(&str) -> T + Send + Sync + 'static,
        notify: impl Fn(Notice<T>) + Send + Sync + 'static,
    ) -> Self {
        Self::subscribe(account, target, Some(name.to_owned()), project, notify)
    }

    fn subscribe(
        account: &Account,
        target: Target,
        only: Option<String>,
        project: impl Fn(&str) -> T + Send + Sync + 'static,
        notify: impl Fn(Notice<T>) + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new(Shared {
            cache: Mutex::default(),
            listed: Mutex::default(),
            state: WatchState::new(target.clone()),
        });
        let writer = shared.clone();
        let handler = Arc::new(move |event: &WatchEvent| writer.apply(event, &project, &notify));
        Self { shared, _subscription: Subscription::new(account, target, only, handler) }
    }

    pub fn target(&self) -> &Target {
        &self.shared.state.target
    }

    /// Waits for the first list. An error means that the cache must not be believed; a [`Notice::State`] follows when
    /// that changes.
    pub async fn synced(&self) -> Result<(), WatchError> {
        self.shared.state.synced().await
    }

    /// What [`Self::synced`] would say, or None while it would wait.
    pub fn state(&self) -> Option<Result<(), WatchError>> {
        self.shared.state.get()
    }

    pub fn values(&self) -> Vec<T> {
        self.shared.cache.lock().objects.values().cloned().collect()
    }

    pub fn get(&self, namespace: Option<&str>, name: &str) -> Option<T> {
        let key = Key { namespace: namespace.map(str::to_owned), name: name.to_owned() };
        self.shared.cache.lock().objects.get(&key).cloned()
    }

    pub fn keys(&self) -> Vec<ObjectKey> {
        self.shared.cache.lock().objects.keys().map(|key| self.shared.object_key(key)).collect()
    }

    /// Whether the cache is at least as new as a write.
    pub fn has_seen(&self, write: Moment) -> bool {
        let cache = self.shared.cache.lock();
        write.version.is_none_or(|version| version <= cache.newest) || write.at < cache.list_began
    }
}

impl<T: Clone + PartialEq> Shared<T> {
    fn object_key(&self, key: &Key) -> ObjectKey {
        ObjectKey::new(&self.state.target.resource, key.namespace.as_deref(), &key.name)
    }

    fn apply(&self, event: &WatchEvent, project: impl Fn(&str) -> T, notify: impl Fn(Notice<T>)) {
        match event {
            WatchEvent::ListBegan => *self.listed.lock() = Cache::default(),
            WatchEvent::Listed(object) => {
                let mut listed = self.listed.lock();
                listed.newest = listed.newest.max(object.revision());
                listed.objects.insert(Key::of(&object.metadata), project(object.json.get()));
            }
            WatchEvent::ListEnded(_) => {
                // The old objects are dropped outside the lock, so that readers do not wait for that.
                let old = std::mem::replace(&mut *self.cache.lock(), std::mem::take(&mut self.listed.lock()));
                drop(old);
                self.state.follow(event);
                notify(Notice::State);
            }
            WatchEvent::Put(object) => self.put(object, Some(project(object.json.get())), notify),
            WatchEvent::Deleted(object) => self.put(object, None, notify),
            WatchEvent::Failed(_) => {
                if self.state.follow(event) {
                    notify(Notice::State);
                }
            }
        }
    }

    fn put(&self, object: &RawObject, kept: Option<T>, notify: impl Fn(Notice<T>)) {
        let key = Key::of(&object.metadata);
        let mut cache = self.cache.lock();
        cache.newest = cache.newest.max(object.revision());
        let before = match &kept {
            Some(kept) => cache.objects.insert(key.clone(), kept.clone()),
            None => cache.objects.remove(&key),
        };
        drop(cache);
        if before != kept {
            notify(Notice::Object(&self.object_key(&key), kept.as_ref()));
        }
    }
}
