//! What all owners share: claims, watches, schemas and the secret key.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    ByteString,
    api::core::v1::{Namespace, Secret},
};
use kube::{Client, api::ApiResource};
use serde_json::{Value, json};
use tokio::sync::{Notify, Semaphore};
use witgate_cluster::{Account, Cluster, Notice, Target, Watch, Watches, read_identity};

use crate::{
    Claims, Digester, Endpoint, Grant, Holder, Inventory, ObjectKey, Problem, Reason,
    desired::MANAGED_SELECTOR,
    digest::Cipher,
    form::Observed,
    inventory::{PageWatch, Store},
    record::short_uid,
    schema::Schemas,
};

/// How long to wait for the rest of a restore's pages.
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
    pub claims: Arc<Claims>,
    pub(crate) schemas: Schemas,
    pages: PageWatch,
    pub digester: Digester,
    cipher: Cipher,
    key_replaced: Arc<Notify>,
    _key: Watch<Option<[u8; 64]>>,
    /// The short UID of each namespace.
    namespaces: Watch<Option<Box<str>>>,
    watches: Watches<Watch<Observed>>,
}

impl Reconciler {
    /// Reads the inventories in `namespace`. `wake` is called whenever a holder should reconcile again, and must not
    /// block.
    pub async fn start(
        cluster: Cluster,
        namespace: &str,
        wake: impl Fn(&Holder) + Send + Sync + 'static,
    ) -> Result<(Self, Vec<Arc<Inventory>>), Problem> {
        let key = secret_key(cluster.client(), namespace).await?;
        let cipher = Cipher::new(&key);
        let account = cluster.account();
        let store = Store::open(cluster.client(), namespace).await?;
        let loaded: Vec<_> = store.load().await?.into_iter().map(|inventory| inventory.with_cipher(&cipher)).collect();
        let claims = Arc::new(Claims::restore(&loaded, wake));
        let pages = PageWatch::spawn(account, store);
        let inventories = loaded.into_iter().map(|inventory| pages.add(inventory)).collect();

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
        let namespaces = Target::new(&ApiResource::erase::<Namespace>(&()), None);
        let read_uid = |json: &str| read_identity(json).ok()?.uid.as_deref().map(short_uid);
        let reconciler = Self {
            _key: Watch::spawn(account, Target { name: Some(KEY_SECRET.to_owned()), ..secret }, read_key, |_| {}),
            namespaces: Watch::spawn(account, namespaces, read_uid, |_| {}),
            schemas: Schemas::default(),
            watches: Watches::default(),
            cluster,
            claims,
            pages,
            digester: Digester::new(&key),
            cipher,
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
        self.pages.add(Inventory::new(self.pages.store.clone(), owner).with_cipher(&self.cipher))
    }

    /// The short UID of an object's namespace, if it has one and that is known.
    pub(crate) fn scope_of(&self, key: &ObjectKey) -> Option<Box<str>> {
        self.namespaces.get(None, key.namespace.as_deref()?)?
    }

    /// The one watch of all objects of a kind whose fields `writer` may set. No Role lets a tenant watch its own
    /// Namespace, so those are watched by the controller, which keeps only digests.
    pub(crate) fn watch_all(&self, writer: &Writer, resource: &ApiResource) -> Arc<Watch<Observed>> {
        let kind = ObjectKey::new(resource, None, "");
        let (account, namespace) = if kind.is("", "Namespace") {
            (self.cluster.account(), None)
        } else {
            (&writer.account, writer.namespace.as_deref())
        };
        self.watches.share(account, Target::new(resource, namespace), |target| {
            let (digester, claims) = (self.digester.clone(), self.claims.clone());
            let observe = move |json: &str| Observed::of_any_fields(&json.parse().unwrap_or_default(), &digester);
            Watch::spawn(account, target, observe, move |notice| match notice {
                Notice::Object(key, _) => claims.wake_each(claims.fields.editors_of(key)),
                Notice::State => claims.wake_each(claims.fields.editors_of_kind(&kind)),
            })
        })
    }

    /// The one watch of all generated objects of a kind that `writer` can see.
    pub(crate) fn watch(&self, writer: &Writer, resource: &ApiResource) -> Arc<Watch<Observed>> {
        let target = Target { labels: Some(MANAGED_SELECTOR), ..Target::new(resource, writer.namespace.as_deref()) };
        self.watches.share(&writer.account, target, |target| {
            let kind = ObjectKey::new(resource, None, "");
            let (digester, claims, covered) = (self.digester.clone(), self.claims.clone(), target.clone());
            let observe = move |json: &str| Observed::of(&kind, &json.parse::<Value>().unwrap_or_default(), &digester);
            Watch::spawn(&writer.account, target, observe, move |notice| match notice {
                Notice::Object(key, _) => claims.wake_each(claims.holder(key)),
                Notice::State => claims.wake_all_in(&covered),
            })
        })
    }
}

/// If the key is lost, every object is applied once more and the owners' states are forgotten. Nothing is deleted, and
/// the fields that were set in Secrets are not withdrawn.
async fn secret_key(client: Client, namespace: &str) -> Result<[u8; 64], Problem> {
    let resource = ApiResource::erase::<Secret>(&());
    let failed = |error| Problem::without_values(&error, Grant::new(&resource, Grant::KEEP), None).about(KEY_SECRET);
    let endpoint = Endpoint::new(client, &resource, Some(namespace), KEY_SECRET);
    let stored = match endpoint.get().await.map_err(failed)? {
        Some(stored) => stored,
        None => {
            let data = json!({"key": ByteString(rand::random::<[u8; 64]>().into())});
            let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": KEY_SECRET}, "data": data});
            endpoint.create(&secret, false).await.map_err(failed)?
        }
    };
    let damaged = || Problem::new(Reason::Invalid, "it holds no key of 64 bytes; delete it").about(KEY_SECRET);
    key_in(&stored).ok_or_else(damaged)
}

fn key_in(secret: &Value) -> Option<[u8; 64]> {
    serde_json::from_value::<ByteString>(secret["data"]["key"].clone()).ok()?.0.try_into().ok()
}
