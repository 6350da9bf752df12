//! Carries what watches see to the workers that it concerns. A watch never waits for a worker.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use kube::api::ApiResource;
use parking_lot::RwLock;
use weak_table::WeakValueHashMap;
use witgate_api::model::Owner;
use witgate_cluster::Key;

use crate::changes::ChangeQueue;

#[derive(Default)]
pub(crate) struct Changes {
    /// The objects that have changed, each with its version unless it is gone.
    pub(crate) objects: HashMap<Arc<ApiResource>, HashMap<Key, Option<u64>>>,
    /// The kinds of which any object may have changed.
    pub(crate) relisted: HashSet<Arc<ApiResource>>,
    pub(crate) namespaces: HashSet<String>,
    pub(crate) all_namespaces: bool,
}

/// A queue gets changes for as long as its worker holds it.
#[derive(Default)]
pub(crate) struct ChangeRouter(RwLock<WeakValueHashMap<Owner, Weak<ChangeQueue<Changes>>>>);

impl ChangeRouter {
    pub(crate) fn open(&self, owner: &Owner) -> Arc<ChangeQueue<Changes>> {
        let queue = Arc::<ChangeQueue<Changes>>::default();
        self.0.write().insert(owner.clone(), queue.clone());
        queue
    }

    /// Tells the cluster's worker, and the worker of the tenant of `namespace`.
    pub(crate) fn send(&self, namespace: Option<&str>, merge: impl Fn(&mut Changes)) {
        let tenant = namespace.map(|name| Owner::Tenant(name.to_owned()));
        let queues = self.0.read();
        for queue in tenant.iter().chain([&Owner::Cluster]).filter_map(|owner| queues.get(owner)) {
            queue.add(&merge);
        }
    }

    pub(crate) fn send_to_all(&self, merge: impl Fn(&mut Changes)) {
        self.0.read().values().for_each(|queue| queue.add(&merge));
    }
}
