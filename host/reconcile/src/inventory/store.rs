//! The ObjectInventories that hold the pages, and their watch.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Weak},
};

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, ListParams, ObjectMeta},
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Notify;
use weak_table::WeakValueHashMap;
use witgate_api::resources::{InventorySpec, ObjectInventory};
use witgate_cluster::{Account, Backoff, Moment, Notice, Target, Watch, read_identity};

use super::{
    Inventory,
    pages::{Contents, PageVersion},
};
use crate::{Digester, Endpoint, Grant, Problem, Reason, record::short_uid};

#[derive(Clone)]
pub(crate) struct Store {
    client: Client,
    namespace: String,
    /// The start of the namespace's UID. It is in every page's name, so that a page restored from another cluster never
    /// has the name of a page of this cluster.
    installation: Box<str>,
}

fn resource() -> ApiResource {
    ApiResource::erase::<ObjectInventory>(&())
}

fn failed(error: kube::Error) -> Problem {
    // Whatever the cause, it is not the owner's to fix.
    let problem = Problem::of_request(&error, Grant::new(&resource(), Grant::KEEP));
    Problem { reason: Reason::Unavailable, grant: None, ..problem }.about("cannot use the inventory")
}

/// An answer to a write, of which the records are not parsed again.
#[derive(Deserialize)]
struct Written {
    metadata: ObjectMeta,
}

fn version_of(metadata: ObjectMeta) -> (PageVersion, Moment) {
    let moment = Moment::of(&json!({"metadata": {"resourceVersion": metadata.resource_version}}));
    ((metadata.uid, metadata.generation), moment)
}

/// A page's name without its number.
fn prefix_of(name: &str) -> &str {
    name.rsplit_once('-').filter(|(_, number)| number.parse::<u32>().is_ok()).map_or(name, |(prefix, _)| prefix)
}

impl Store {
    pub(crate) async fn open(client: Client, namespace: &str) -> Result<Self, Problem> {
        let found = Api::<Namespace>::all(client.clone()).get_metadata(namespace).await.map_err(failed)?;
        Ok(Self { client, namespace: namespace.to_owned(), installation: short_uid(&found.uid().unwrap_or_default()) })
    }

    /// What the names of an owner's pages start with.
    fn prefix(&self, owner: &str) -> String {
        let readable = owner.chars().take(60).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' });
        let readable = readable.collect::<String>().to_ascii_lowercase();
        format!("{readable}-{}-{}", Digester::default().digest(json!(owner)), self.installation)
    }

    pub(crate) async fn load(&self) -> Result<Vec<Inventory>, Problem> {
        let api = Api::<ObjectInventory>::namespaced(self.client.clone(), &self.namespace);
        let mut pages =
            witgate_cluster::pages(api, ListParams::default().limit(50)).try_concat().await.map_err(failed)?;
        pages.sort_by_key(|page| page.spec.page);
        let mut all = BTreeMap::new();
        let mut foreign = BTreeMap::<_, Contents>::new();
        for ObjectInventory { metadata, spec: InventorySpec { owner, page, records } } in pages {
            let inventory = all.entry(owner.clone()).or_insert_with(|| Inventory::new(self.clone(), &owner));
            let name = metadata.name.clone().unwrap_or_default();
            let mut contents = inventory.contents.get_mut();
            if name == format!("{}-{page}", self.prefix(&owner)) {
                contents.pages.entry(page).or_default().version = Some(version_of(metadata));
            } else {
                let prefix = prefix_of(&name).to_owned();
                contents.merged.push(name);
                contents = foreign.entry((owner.clone(), prefix)).or_default();
            }
            if let Err(error) = contents.read(page, records) {
                tracing::warn!(owner, page, %error, "part of an inventory cannot be read, so its objects will not be pruned");
            }
        }
        for ((owner, _), other) in foreign {
            if let Some(inventory) = all.get_mut(&owner) {
                inventory.contents.get_mut().merge(other);
            }
        }
        Ok(all.into_values().collect())
    }

    /// An empty page is deleted.
    pub(super) async fn write(
        &self,
        owner: &str,
        page: u32,
        records: String,
    ) -> Result<Option<(PageVersion, Moment)>, Problem> {
        let name = format!("{}-{page}", self.prefix(owner));
        if records.is_empty() {
            return self.delete(&name).await.map(|()| None);
        }
        let object = ObjectInventory::new(&name, InventorySpec { owner: owner.to_owned(), page, records });
        let answer: Written = self.endpoint(&name).apply(&json!(object), false).await.map_err(failed)?;
        Ok(Some(version_of(answer.metadata)))
    }

    pub(super) async fn delete(&self, name: &str) -> Result<(), Problem> {
        self.endpoint(name).delete(None).await.map_err(failed)
    }

    fn endpoint(&self, name: &str) -> Endpoint {
        Endpoint::new(self.client.clone(), &resource(), Some(&self.namespace), name)
    }
}

/// Writes a page again that someone has deleted or changed, and notices pages that a restore brings.
pub(crate) struct PageWatch {
    pub(crate) store: Store,
    watch: Watch<PageVersion>,
    changed: Arc<ChangedPages>,
    /// By the prefix of their pages' names.
    inventories: Mutex<WeakValueHashMap<String, Weak<Inventory>>>,
    /// The restored pages that were merged in at the start.
    merged: Mutex<HashSet<String>>,
}

/// The names of the pages that have changed, where `None` stands for all.
#[derive(Default)]
struct ChangedPages {
    names: Mutex<HashSet<Option<String>>>,
    arrived: Notify,
}

impl ChangedPages {
    fn add(&self, name: Option<String>) {
        self.names.lock().insert(name);
        self.arrived.notify_one();
    }
}

impl PageWatch {
    pub(crate) fn spawn(account: &Account, store: Store) -> Self {
        let changed = Arc::<ChangedPages>::default();
        let target = Target { metadata_only: true, ..Target::new(&resource(), Some(&store.namespace)) };
        let version = |json: &str| read_identity(json).map(|page| (page.uid, page.generation)).unwrap_or_default();
        let sender = changed.clone();
        let watch = Watch::spawn(account, target, version, move |notice| match notice {
            Notice::Object(key, _) => sender.add(Some(key.name.clone())),
            Notice::State => sender.add(None),
        });
        Self { store, watch, changed, inventories: Mutex::default(), merged: Mutex::default() }
    }

    pub(crate) fn add(&self, inventory: Inventory) -> Arc<Inventory> {
        self.merged.lock().extend(inventory.contents.lock().merged.iter().cloned());
        let inventory = Arc::new(inventory);
        self.inventories.lock().insert(self.store.prefix(&inventory.owner), inventory.clone());
        inventory
    }

    /// Ends when a restore has brought a page that is not merged in.
    pub(crate) async fn run(&self) {
        let mut backoff = Backoff::default();
        loop {
            self.changed.arrived.notified().await;
            let mut names = std::mem::take(&mut *self.changed.names.lock());
            if self.watch.state() != Some(Ok(())) {
                continue;
            }
            let mut prefixes = HashSet::new();
            if names.contains(&None) {
                prefixes.extend(self.inventories.lock().keys().cloned());
                names.extend(self.watch.keys().into_iter().map(|key| Some(key.name)));
            }
            for name in names.into_iter().flatten() {
                let prefix = prefix_of(&name);
                if prefix.ends_with(&*self.store.installation) {
                    prefixes.insert(prefix.to_owned());
                } else if self.watch.get(Some(&self.store.namespace), &name).is_none() {
                    self.merged.lock().remove(&name);
                } else if !self.merged.lock().contains(&name) {
                    return;
                }
            }
            for prefix in prefixes {
                if let Err(problem) = self.rewrite_damaged(&prefix).await {
                    tracing::warn!(%problem, "cannot write an inventory again");
                    tokio::time::sleep(backoff.pause()).await;
                    self.changed.add(Some(format!("{prefix}-0")));
                }
            }
        }
    }

    async fn rewrite_damaged(&self, prefix: &str) -> Result<(), Problem> {
        let Some(inventory) = self.inventories.lock().get(prefix) else { return Ok(()) };
        let mut damaged = Vec::new();
        {
            // The watch may show a write before its answer has come.
            let _turn = inventory.writing.lock().await;
            for (number, page) in &mut inventory.contents.lock().pages {
                let Some((version, written)) = &page.version else { continue };
                let cached = || self.watch.get(Some(&self.store.namespace), &format!("{prefix}-{number}"));
                if self.watch.has_seen(*written) && cached().as_ref() != Some(version) {
                    page.edits += 1;
                    damaged.push(*number);
                }
            }
        }
        for number in damaged {
            inventory.store(number).await?;
        }
        Ok(())
    }
}
