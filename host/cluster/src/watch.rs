//! The one watch layer. All who follow the same [`Target`] as the same [`Account`] share one request.
//!
//! The shared part keeps no objects, since some are large and each subscriber needs little of them. So whoever joins a
//! running watch gets a list of its own first. Subscribers see it as a [`Watch`], which is a cache, or as a stream of
//! [`Change`]s.
//!
//! kube's watcher is not used, because it does not say when a watch is open again, and logs every refused attempt.

mod cache;
mod changes;
mod reflector;
mod requests;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

pub use cache::{Moment, Notice, Watch};
pub use changes::Change;
use kube::{api::ApiResource, core::Status};
use parking_lot::Mutex;
use reflector::Reflector;
use requests::Object;

use crate::Account;

/// The objects that a watch covers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub resource: ApiResource,
    pub namespace: Option<String>,
    /// For an account whose rights may be confined by `resourceNames`.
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

/// Why a watch is not following its objects.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("cannot watch {}: {cause}", target.resource.plural)]
pub struct WatchError {
    pub target: Arc<Target>,
    pub cause: String,
    /// The API server's answer, if it refuses the watch or does not serve the kind. Any other failure should pass.
    pub refusal: Option<Box<Status>>,
}

#[derive(Clone, Debug)]
pub struct BrokenWatch {
    /// None for a watch with the connection's own rights.
    pub impersonated: Option<Arc<str>>,
    pub error: WatchError,
    pub broken_for: Duration,
}

/// What a subscriber is told. A list is complete only with its `ListEnded`, and may begin again before that.
#[derive(Clone)]
enum Event {
    ListBegan,
    Listed(Arc<Object>),
    ListEnded,
    Put(Arc<Object>),
    Deleted(Arc<Object>),
    /// A list follows once the watch works again.
    Failed(WatchError),
}

/// It runs on the shared watch's task, so it must not block.
type Subscriber = dyn Fn(&Event) + Send + Sync;

/// Keeps its subscriber informed until it is dropped. The watch ends with its last subscription.
struct Subscription {
    _subscriber: Arc<Subscriber>,
    _reflector: Arc<Reflector>,
}

impl Account {
    /// With `only`, the subscriber is told of the object of that name alone.
    fn subscribe(
        &self,
        target: Target,
        only: Option<String>,
        subscriber: impl Fn(&Event) + Send + Sync + 'static,
    ) -> Subscription {
        let reflector = self.watches.0.share(self, target, |target| Reflector::spawn(self, target));
        let subscriber: Arc<Subscriber> = Arc::new(subscriber);
        reflector.join(Arc::downgrade(&subscriber), only);
        Subscription { _subscriber: subscriber, _reflector: reflector }
    }
}

/// The running watches of one cluster.
#[derive(Default)]
pub(crate) struct Registry(Watches<Reflector>);

impl Registry {
    pub(crate) fn broken(&self) -> Vec<BrokenWatch> {
        self.0.0.lock().values().filter_map(|reflector| reflector.upgrade()?.broken()).collect()
    }
}

/// Whom an account impersonates, and what it watches.
type Shared = (Option<Arc<str>>, Target);

/// Lets all users of the same objects under the same account share one `W`, which ends with its last user.
pub struct Watches<W>(Mutex<HashMap<Shared, Weak<W>>>);

impl<W> Default for Watches<W> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<W> Watches<W> {
    pub fn share(&self, account: &Account, target: Target, spawn: impl FnOnce(Target) -> W) -> Arc<W> {
        let (mut watches, key) = (self.0.lock(), (account.impersonated().cloned(), target));
        watches.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let watch = Arc::new(spawn(key.1.clone()));
            watches.retain(|_, watch| watch.strong_count() > 0);
            watches.insert(key, Arc::downgrade(&watch));
            watch
        })
    }
}
