//! What all owners share: claims, watches, schemas and the secret key.

use std::sync::Arc;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Client,
    api::{ApiResource, ObjectMeta},
};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use witgate_cluster::{Account, Cluster, Notice, Target, Watch, Watches};

use crate::{
    Digester, Endpoint, Grant, Holder, Inventory, ObjectKey, Problem, Reason, claims::Claims,
    desired::MANAGED_SELECTOR, form::Observed, schema::Schemas, seal::Seal,
};

const KEY_SECRET: &str = "witgate-inventory-key";

/// As whom objects are watched, read and written. The reconciler's own rights reach only its inventories.
#[derive(Clone)]
pub struct Writer {
    pub account: Account,
    /// The one namespace of a writer that is confined. Its claims yield to those of a writer that is not.
    pub namespace: Option<String>,
    /// Bounds the objects that are being written at once.
    pub permits: Arc<Semaphore>,
}

pub struct Reconciler {
    pub(crate) cluster: Cluster,
    pub(crate) claims: Arc<Claims>,
    pub(crate) schemas: Schemas,
    namespace: String,
    digester: Digester,
    seal: Seal,
    watches: Watches<Watch<Observed>>,
}

impl Reconciler {
    /// Reads the inventories in `namespace`. `wake` is called, and must not block, whenever a holder should settle
    /// again. `is_confined` tells which owners write within one namespace.
    pub async fn start(
        cluster: Cluster,
        namespace: &str,
        is_confined: impl Fn(&str) -> bool,
        wake: impl Fn(&Holder) + Send + Sync + 'static,
    ) -> Result<(Self, Vec<Inventory>), Problem> {
        let key = secret_key(cluster.client(), namespace).await?;
        let (digester, seal) = (Digester::new(&key), Seal::new(&key));
        let inventories = Inventory::load(&cluster.client(), namespace).await?;
        let inventories: Vec<_> = inventories.into_iter().map(|inventory| inventory.unsealed(&seal)).collect();
        let claims = Arc::new(Claims::new(wake));
        // Those that have written an object come before those that only meant to.
        for applied in [true, false] {
            for (inventory, subject) in
                inventories.iter().flat_map(|own| own.subjects().into_iter().map(move |s| (own, s)))
            {
                let records = inventory.records(&subject);
                let holder = Holder { owner: inventory.owner().into(), subject: Arc::new(subject) };
                for record in records.iter().filter(|record| record.applied.is_some() == applied) {
                    // A loser finds out when it settles.
                    let wish = record.applied.map(|applied| applied.desired);
                    claims.take(&record.key, &holder, !is_confined(&holder.owner), wish);
                }
            }
        }
        let (namespace, schemas, watches) = (namespace.to_owned(), Schemas::default(), Watches::default());
        Ok((Self { cluster, claims, schemas, namespace, digester, seal, watches }, inventories))
    }

    /// For an owner that had no inventory at the start.
    pub fn new_inventory(&self, owner: &str) -> Inventory {
        Inventory::new(self.cluster.client(), &self.namespace, owner).unsealed(&self.seal)
    }

    pub fn digester(&self) -> &Digester {
        &self.digester
    }

    /// Who generates an object, if anyone does.
    pub fn holder(&self, key: &ObjectKey) -> Option<Holder> {
        self.claims.holder(key)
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

/// If the key is lost, every object is applied once more and the heads are forgotten. Nothing is deleted.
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
                immutable: Some(true),
                ..Secret::default()
            };
            endpoint.create(&json!(secret), false).await.map_err(failed)?
        }
    };
    let key = serde_json::from_value::<ByteString>(stored["data"]["key"].clone()).ok();
    let key = key.and_then(|key| <[u8; 64]>::try_from(key.0).ok());
    let damaged = || Problem::new(Reason::Invalid, "it holds no key of 64 bytes; delete it").about(KEY_SECRET);
    key.ok_or_else(damaged)
}
