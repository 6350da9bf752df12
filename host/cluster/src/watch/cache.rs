//! A watch that keeps only what its user needs of each object, and says when it cannot be trusted.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::{Event, Subscription, Target, WatchError, requests::Object};
use crate::{Account, Key, ObjectKey};

/// How long a user waits for the first list before it reports that it has not come.
const PATIENCE: Duration = Duration::from_secs(60);

pub enum Notice<'a, T> {
    /// The object is new or different, or with `None` has left the watch.
    Object(&'a ObjectKey, Option<&'a T>),
    /// The watch has listed everything afresh, or has failed. Any object may have changed.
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
    target: Arc<Target>,
    cache: Arc<Mutex<Cache<T>>>,
    state: watch::Receiver<Option<Result<(), WatchError>>>,
    _subscription: Subscription,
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
        let (shared, cache, (sender, state)) =
            (Arc::new(target.clone()), Arc::<Mutex<_>>::default(), watch::channel(None));
        let filler = Filler {
            target: shared.clone(),
            cache: cache.clone(),
            listed: Mutex::default(),
            state: sender,
            project,
            notify,
        };
        let subscription = account.subscribe(target, only, move |event| filler.take(event));
        Self { target: shared, cache, state, _subscription: subscription }
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Waits for the first list. An error means that the cache must not be believed; a [`Notice::State`] follows when
    /// that changes.
    pub async fn synced(&self) -> Result<(), WatchError> {
        let mut state = self.state.clone();
        let known = tokio::time::timeout(PATIENCE, state.wait_for(Option::is_some)).await;
        known.ok().and_then(|known| known.ok()?.clone()).unwrap_or_else(|| {
            let cause = "the API server has not listed them yet".to_owned();
            Err(WatchError { target: self.target.clone(), cause, refusal: None })
        })
    }

    /// What [`Self::synced`] would say, or None while it would wait.
    pub fn state(&self) -> Option<Result<(), WatchError>> {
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
    pub fn has_seen(&self, write: Moment) -> bool {
        let cache = self.cache.lock();
        write.version.is_none_or(|version| version <= cache.newest) || write.at < cache.list_began
    }
}

fn object_key(target: &Target, key: &Key) -> ObjectKey {
    ObjectKey::new(&target.resource, key.namespace.as_deref(), &key.name)
}

struct Filler<T, P, N> {
    target: Arc<Target>,
    cache: Arc<Mutex<Cache<T>>>,
    /// What the list under way has shown.
    listed: Mutex<Cache<T>>,
    state: watch::Sender<Option<Result<(), WatchError>>>,
    project: P,
    notify: N,
}

impl<T: Clone + PartialEq, P: Fn(&str) -> T, N: Fn(Notice<T>)> Filler<T, P, N> {
    fn take(&self, event: &Event) {
        match event {
            Event::ListBegan => *self.listed.lock() = Cache::default(),
            Event::Listed(object) => {
                let mut listed = self.listed.lock();
                listed.newest = listed.newest.max(object.revision());
                listed.objects.insert(Key::of(&object.metadata), (self.project)(object.json.get()));
            }
            Event::ListEnded => {
                *self.cache.lock() = std::mem::take(&mut self.listed.lock());
                self.state.send_replace(Some(Ok(())));
                (self.notify)(Notice::State);
            }
            Event::Put(object) => self.put(object, Some((self.project)(object.json.get()))),
            Event::Deleted(object) => self.put(object, None),
            Event::Failed(error) => {
                // The cause of an outage changes from attempt to attempt, which is no news.
                let is_known = matches!(&*self.state.borrow(), Some(Err(known)) if known.refusal == error.refusal);
                if !is_known {
                    self.state.send_replace(Some(Err(error.clone())));
                    (self.notify)(Notice::State);
                }
            }
        }
    }

    fn put(&self, object: &Object, kept: Option<T>) {
        let key = Key::of(&object.metadata);
        let mut cache = self.cache.lock();
        cache.newest = cache.newest.max(object.revision());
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
