use std::{collections::HashMap, pin::pin};

use futures::StreamExt;
use kube::Resource;
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use witgate_cluster::{Change, Cluster, Key};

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

    pub(crate) async fn follow<K>(&self, cluster: &Cluster, keep: fn(K) -> T)
    where
        K: Resource<DynamicType = ()> + DeserializeOwned + Send + 'static,
    {
        let mut changes = pin!(cluster.watch::<K>());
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
