//! The kinds that can be audited, and the watches that tell the workers of changes. A watch never waits for a worker.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use k8s_openapi::api::core::v1::Namespace;
use kube::api::ApiResource;
use parking_lot::RwLock;
use serde_json::{Value, json};
use weak_table::WeakValueHashMap;
use witgate_api::model::Owner;
use witgate_cluster::{Catalog, Key, Notice, ServedKind, Target, Watch, Watches};
use witgate_reconcile::Problem;

use super::{Context, fetch::PartialObject, reports};
use crate::changes::ChangeQueue;

/// A kind that can be listed and watched, in its preferred version.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Served {
    pub(crate) api: Arc<ApiResource>,
    pub(crate) namespaced: bool,
    pub(crate) is_aggregated: bool,
}

pub(crate) fn auditable(catalog: &Catalog) -> Vec<Served> {
    let is_readable = |kind: &&ServedKind| ["get", "list", "watch"].iter().all(|verb| kind.supports(verb));
    let resources = catalog.kinds().iter().filter(is_readable).map(|kind| &kind.resource);
    // Checking the Reports would change them.
    let served = resources.filter(|resource| resource.api.group != reports::GROUP).map(|resource| Served {
        api: Arc::new(resource.api.clone()),
        namespaced: resource.namespaced,
        is_aggregated: catalog.is_aggregated(&resource.api.group),
    });
    served.collect()
}

/// The watches that exist while anything is audited.
pub(crate) struct AuditWatches {
    namespaces: Arc<Watch<Arc<Value>>>,
    kinds: Watches<KindWatch>,
}

/// Tells all workers about one kind.
pub(crate) struct KindWatch {
    pub(crate) served: Served,
    namespaces: Arc<Watch<Arc<Value>>>,
    watch: Watch<u64>,
}

impl AuditWatches {
    pub(crate) fn new(context: &Context) -> Self {
        let (account, router) = (context.audit.services.cluster.account(), context.router.clone());
        let target = Target::new(&ApiResource::erase::<Namespace>(&()), None);
        let namespaces = Watch::spawn(account, target, namespace_of, move |notice| match notice {
            Notice::Object(key, _) => router.send(Some(&key.name), |changes| {
                changes.namespaces.insert(key.name.clone());
            }),
            Notice::State => router.send_to_all(|changes| changes.all_namespaces = true),
        });
        Self { namespaces: Arc::new(namespaces), kinds: Watches::default() }
    }

    pub(crate) fn watch(&self, context: &Context, served: &Served) -> Arc<KindWatch> {
        let target = Target { metadata_only: true, ..Target::new(&served.api, None) };
        self.kinds.share(&context.reader, target, |target| {
            let (kind, router) = (served.api.clone(), context.router.clone());
            let version = |json: &str| PartialObject::of(json).version();
            let watch = Watch::spawn(&context.reader, target, version, move |notice| match notice {
                Notice::Object(key, version) => router.send(key.namespace.as_deref(), |changes| {
                    let key = Key { namespace: key.namespace.clone(), name: key.name.clone() };
                    changes.objects.entry(kind.clone()).or_default().insert(key, version.copied());
                }),
                Notice::State => router.send_to_all(|changes| {
                    changes.relisted.insert(kind.clone());
                }),
            });
            KindWatch { served: served.clone(), namespaces: self.namespaces.clone(), watch }
        })
    }
}

impl KindWatch {
    /// Whether every change from now on will be seen. None until that is known, and then the workers are woken.
    pub(crate) fn state(&self) -> Option<Result<(), Problem>> {
        Some(self.watch.state()?.and(self.namespaces.state()?).map_err(Problem::from))
    }

    pub(crate) fn namespace(&self, name: &str) -> Option<Arc<Value>> {
        self.namespaces.get(None, name)
    }
}

/// As policies see it at admission.
pub(super) fn namespace_of(json: &str) -> Arc<Value> {
    let mut namespace: Namespace = serde_json::from_str(json).unwrap_or_default();
    namespace.metadata.managed_fields = None;
    Arc::new(json!(namespace))
}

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
    fn send(&self, namespace: Option<&str>, merge: impl Fn(&mut Changes)) {
        let tenant = namespace.map(|name| Owner::Tenant(name.to_owned()));
        let queues = self.0.read();
        for queue in tenant.iter().chain([&Owner::Cluster]).filter_map(|owner| queues.get(owner)) {
            queue.add(&merge);
        }
    }

    fn send_to_all(&self, merge: impl Fn(&mut Changes)) {
        self.0.read().values().for_each(|queue| queue.add(&merge));
    }
}
