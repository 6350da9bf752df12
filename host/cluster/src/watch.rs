//! The one watch layer. All who follow the same [`Target`] as the same [`Account`] share one request.
//!
//! kube-runtime's `watcher` is not used. It has no event for a watch that is open again, and logs a warning for every
//! attempt that is refused with 403.
//!
//! The shared part keeps no objects, since some are large and each subscriber needs little of them. So whoever joins a
//! running watch gets a list of its own first. Subscribers use a [`Watch`] (a cache), a stream of [`Change`]s, or for
//! an index of their own a bare [`Subscription`].

mod cache;
mod changes;
mod reflector;
mod requests;
mod state;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

pub use cache::{Moment, Notice, Watch};
pub use changes::Change;
use kube::{api::ApiResource, core::Status};
use parking_lot::Mutex;
pub(crate) use reflector::Reflector;
pub use reflector::Subscription;
pub use requests::RawObject;
pub use state::WatchState;
use weak_table::WeakValueHashMap;

use crate::{Account, Cluster};

/// The objects that a watch covers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub resource: ApiResource,
    pub namespace: Option<String>,
    /// For an account whose rights may be confined by `resourceNames`.
    pub name: Option<String>,
    pub labels: Option<&'static str>,
    pub metadata_only: bool,
    /// Whether verdicts rest on it. It is then renewed, and so authorised again, as often as the controller's own.
    pub is_for_verdicts: bool,
}

impl Target {
    pub fn new(resource: &ApiResource, namespace: Option<&str>) -> Self {
        let namespace = namespace.map(str::to_owned);
        Self {
            resource: resource.clone(),
            namespace,
            name: None,
            labels: None,
            metadata_only: false,
            is_for_verdicts: false,
        }
    }
}

/// Why a watch is not following its objects.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("cannot watch {}: {cause}", target.resource.plural)]
pub struct WatchError {
    pub target: Arc<Target>,
    pub cause: String,
    /// The API server's answer, if it refuses the watch or does not serve the kind. Any other failure is temporary.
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
pub enum WatchEvent {
    ListBegan,
    Listed(Arc<RawObject>),
    /// Holds the list's revision.
    ListEnded(u64),
    Put(Arc<RawObject>),
    Deleted(Arc<RawObject>),
    /// A list follows once the watch works again.
    Failed(WatchError),
}

/// Whom an account impersonates, and what it watches.
type WatchKey = (Option<Arc<str>>, Target);

/// Lets all users of the same objects under the same account share one `W`, which ends with its last user.
pub struct Watches<W>(Mutex<WeakValueHashMap<WatchKey, Weak<W>>>);

impl<W> Default for Watches<W> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<W> Watches<W> {
    pub fn share(&self, account: &Account, target: Target, spawn: impl FnOnce(Target) -> W) -> Arc<W> {
        let key = (account.impersonated().cloned(), target);
        self.0.lock().entry(key).or_insert_with_key(|(_, target)| Arc::new(spawn(target.clone())))
    }
}

impl Cluster {
    /// The watches, of every account, that are not following their objects just now.
    pub fn broken_watches(&self) -> Vec<BrokenWatch> {
        let watches = self.account().connection.watches.0.lock();
        let broken = watches.iter().filter_map(|((impersonated, _), reflector)| {
            let (since, error) = reflector.broken.lock().clone()?;
            Some(BrokenWatch { impersonated: impersonated.clone(), error, broken_for: since.elapsed() })
        });
        broken.collect()
    }
}
