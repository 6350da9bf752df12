//! Writes a page again that someone has deleted or changed, and notices pages that a restore brings.

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::Notify;
use weak_table::WeakValueHashMap;
use witgate_cluster::{Account, Backoff, Notice, Target, Watch, read_identity};

use super::{
    Inventory,
    pages::PageVersion,
    store::{Store, prefix_of, resource},
};
use crate::Problem;

pub(crate) struct PageWatch {
    store: Store,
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
                if self.store.is_of_this_cluster(prefix) {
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
