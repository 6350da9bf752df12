//! What all owners share: claims, watches, schemas and the secret key.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    ByteString,
    api::core::v1::{Namespace, Secret},
};
use kube::{
    Client,
    api::{ApiResource, ObjectMeta},
};
use serde_json::{Value, json};
use tokio::sync::{Notify, Semaphore};
use witgate_cluster::{Account, Cluster, Notice, Target, Watch, Watches, read_identity};

use crate::{
    Claims, Digester, Endpoint, Grant, Holder, Inventory, ObjectKey, Problem, Reason,
    desired::MANAGED_SELECTOR,
    form::Observed,
    inventory::{PageWatch, Store},
    record::short,
    schema::Schemas,
    seal::Seal,
    sharers::Sharers,
};

/// For the rest of a restore's pages to arrive.
const RESTORE_PAUSE: Duration = Duration::from_secs(1);
const KEY_SECRET: &str = "witgate-inventory-key";

/// As whom objects are watched, read and written. The reconciler's own rights reach only its inventories.
#[derive(Clone)]
pub struct Writer {
    pub account: Account,
    /// The one namespace of a writer that is confined.
    pub namespace: Option<String>,
    /// Bounds the objects that are being written at once.
    pub permits: Arc<Semaphore>,
}

pub struct Reconciler {
    pub(crate) cluster: Cluster,
    pub(crate) claims: Arc<Claims>,
    pub(crate) sharers: Arc<Sharers>,
    pub(crate) schemas: Schemas,
    store: Store,
    pages: PageWatch,
    digester: Digester,
    seal: Seal,
    key_replaced: Arc<Notify>,
    _key: Watch<Option<[u8; 64]>>,
    /// The short UID of each.
    namespaces: Watch<Option<Box<str>>>,
    watches: Watches<Watch<Observed>>,
}

impl Reconciler {
    /// Reads the inventories in `namespace`. `wake` is called, and must not block, whenever a holder should settle
    /// again.
    pub async fn start(
        cluster: Cluster,
        namespace: &str,
        wake: impl Fn(&Holder) + Send + Sync + 'static,
    ) -> Result<(Self, Vec<Arc<Inventory>>), Problem> {
        let key = secret_key(cluster.client(), namespace).await?;
        let (digester, seal, account) = (Digester::new(&key), Seal::new(&key), cluster.account());
        let store = Store::open(cluster.client(), namespace).await?;
        let loaded = store.load().await?;
        let pages = PageWatch::spawn(account, store.clone());
        let inventories: Vec<_> = loaded.into_iter().map(|inventory| pages.add(inventory.unsealed(&seal))).collect();
        let (claims, sharers) = (Arc::new(Claims::new(wake)), Arc::<Sharers>::default());
        claims.restore(inventories.iter().map(Arc::as_ref));
        sharers.restore(inventories.iter().map(Arc::as_ref));

        let key_replaced = Arc::new(Notify::new());
        let secret = Target::new(&ApiResource::erase::<Secret>(&()), Some(namespace));
        let replaced = key_replaced.clone();
        let read_key = move |json: &str| {
            let found = key_in(&json.parse().unwrap_or_default());
            if found.is_some_and(|found| found != key) {
                replaced.notify_one();
            }
            found
        };
        let reconciler = Self {
            _key: Watch::spawn(account, Target { name: Some(KEY_SECRET.to_owned()), ..secret }, read_key, |_| {}),
            namespaces: Watch::spawn(
                account,
                Target::new(&ApiResource::erase::<Namespace>(&()), None),
                |json| read_identity(json).ok()?.uid.as_deref().map(short),
                |_| {},
            ),
            schemas: Schemas::default(),
            watches: Watches::default(),
            cluster,
            claims,
            sharers,
            store,
            pages,
            digester,
            seal,
            key_replaced,
        };
        reconciler.namespaces.synced().await?;
        Ok((reconciler, inventories))
    }

    /// Keeps the inventories stored. It ends when a restore has brought other pages or another key, and the reconciler
    /// must then be started again.
    pub async fn run(&self) {
        tokio::select! {
            () = self.pages.run() => {}
            () = self.key_replaced.notified() => {}
        }
        tracing::info!("reading restored inventories");
        tokio::time::sleep(RESTORE_PAUSE).await;
    }

    /// For an owner that had no inventory at the start.
    pub fn new_inventory(&self, owner: &str) -> Arc<Inventory> {
        self.pages.add(Inventory::new(self.store.clone(), owner).unsealed(&self.seal))
    }

    pub fn digester(&self) -> &Digester {
        &self.digester
    }

    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    /// Who has just set or withdrawn fields of an object. With `version`, only if that write gave this one.
    pub fn last_editor(&self, key: &ObjectKey, version: Option<&str>) -> Option<Holder> {
        self.sharers.last_editor(key, version)
    }

    /// The short UID of an object's namespace, if it has one and that is known.
    pub(crate) fn scope_of(&self, key: &ObjectKey) -> Option<Box<str>> {
        self.namespaces.get(None, key.namespace.as_deref()?)?
    }

    /// The one watch of all objects of a kind whose fields `writer` may set. No Role lets a tenant watch its own
    /// Namespace, so those are watched by the controller, which keeps only digests.
    pub(crate) fn watch_all(&self, writer: &Writer, resource: &ApiResource) -> Arc<Watch<Observed>> {
        let is_namespace = ObjectKey::new(resource, None, "").is("", "Namespace");
        let (account, namespace) =
            if is_namespace { (self.cluster.account(), None) } else { (&writer.account, writer.namespace.as_deref()) };
        self.watches.share(account, Target::new(resource, namespace), |target| {
            let (digester, kind) = (self.digester.clone(), ObjectKey::new(resource, None, ""));
            let observe = move |json: &str| Observed::of_any_fields(&json.parse().unwrap_or_default(), &digester);
            let (claims, sharers) = (self.claims.clone(), self.sharers.clone());
            Watch::spawn(account, target, observe, move |notice| {
                let holders = match notice {
                    Notice::Object(key, _) => sharers.of_object(key),
                    Notice::State => sharers.of_kind(&kind),
                };
                holders.iter().for_each(|holder| claims.wake(holder));
            })
        })
    }

    /// The one watch of all generated objects of a kind that `writer` can see.
    pub(crate) fn watch(&self, writer: &Writer, resource: &ApiResource) -> Arc<Watch<Observed>> {
        let target = Target { labels: Some(MANAGED_SELECTOR), ..Target::new(resource, writer.namespace.as_deref()) };
        self.watches.share(&writer.account, target, |target| {
            let (kind, digester) = (ObjectKey::new(resource, None, ""), self.digester.clone());
            let observe = move |json: &str| Observed::of(&kind, &json.parse::<Value>().unwrap_or_default(), &digester);
            let (claims, covered) = (self.claims.clone(), target.clone());
            Watch::spawn(&writer.account, target, observe, move |notice| match notice {
                Notice::Object(key, _) => claims.wake_holder(key),
                Notice::State => claims.wake_all_in(&covered),
            })
        })
    }
}

/// If the key is lost, every object is applied once more and the heads are forgotten. Nothing is deleted, and
/// the fields that were set in Secrets are not withdrawn.
async fn secret_key(client: Client, namespace: &str) -> Result<[u8; 64], Problem> {
    let resource = ApiResource::erase::<Secret>(&());
    let failed = |error| Problem::without_values(&error, Grant::new(&resource, Grant::KEEP), None).about(KEY_SECRET);
    let endpoint = Endpoint::new(client, &resource, Some(namespace), KEY_SECRET);
    let stored = match endpoint.get().await.map_err(failed)? {
        Some(stored) => stored,
        None => {
            let secret = Secret {
                metadata: ObjectMeta { name: Some(KEY_SECRET.to_owned()), ..ObjectMeta::default() },
                data: Some([("key".to_owned(), ByteString(rand::random::<[u8; 64]>().into()))].into()),
                ..Secret::default()
            };
            endpoint.create(&json!(secret), false).await.map_err(failed)?
        }
    };
    let damaged = || Problem::new(Reason::Invalid, "it holds no key of 64 bytes; delete it").about(KEY_SECRET);
    key_in(&stored).ok_or_else(damaged)
}

fn key_in(secret: &Value) -> Option<[u8; 64]> {
    serde_json::from_value::<ByteString>(secret["data"]["key"].clone()).ok()?.0.try_into().ok()
}
