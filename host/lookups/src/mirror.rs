use std::{collections::HashMap, fmt::Debug, pin::pin};

use futures::StreamExt;
use kube::{Client, Resource, runtime::watcher::Config};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use witgate_cluster::{Change, Key};

/// Something of each object of a kind. A miss proves nothing, so callers then ask the API server.
pub(crate) struct Mirror<T>(RwLock<HashMap<Key, T>>);

impl<T> Default for Mirror<T> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

impl<T: Clone> Mirror<T> {
    pub(crate) fn get(&self, key: &Key) -> Option<T> {
        self.0.read().get(key).cloned()
    }

    pub(crate) async fn follow<K>(&self, client: Client, keep: fn(K) -> T)
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let mut changes = pin!(witgate_cluster::watch::<K>(client, Config::default()));
        while let Some(change) = changes.next().await {
            match change {
                Change::Put(object) => self.0.write().insert(Key::of(object.meta()), keep(object)),
                Change::Unreadable { metadata, .. } => self.0.write().remove(&Key::of(&metadata)),
                Change::Delete(key) => self.0.write().remove(&key),
                Change::Synced => None,
            };
        }
    }
}
