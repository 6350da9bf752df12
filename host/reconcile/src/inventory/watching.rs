//! Writes a page again that someone has deleted or changed, and notices pages that a restore brings.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::Notify;
use witgate_cluster::{Account, Backoff, Notice, Target, Watch, read_identity};

use super::{
    Inventory,
    pages::Stamp,
    store::{Store, resource, split_name},
};
use crate::Problem;

pub(crate) struct PageWatch {
    store: Store,
    watch: Watch<Stamp>,
    news: Arc<News>,
    /// By the stem of their pages' names.
    inventories: Mutex<HashMap<String, Weak<Inventory>>>,
    /// The pages from elsewhere that were there at the start.
    merged: Mutex<HashSet<String>>,
}

/// The names of the pages that have changed, where `None` stands for all.
#[derive(Default)]
struct News {
    names: Mutex<HashSet<Option<String>>>,
    arrived: Notify,
}

impl News {
    fn add(&self, name: Option<String>) {
        self.names.lock().insert(name);
        self.arrived.notify_one();
    }
}

impl PageWatch {
    pub(crate) fn spawn(account: &Account, store: Store) -> Self {
        let (news, target) = (Arc::<News>::default(), Target::new(&resource(), Some(&store.namespace)));
        let stamp = |json: &str| read_identity(json).map(|page| (page.uid, page.generation)).unwrap_or_default();
        let told = news.clone();
        let watch =
            Watch::spawn(account, Target { metadata_only: true, ..target }, stamp, move |notice| match notice {
                Notice::Object(key, _) => told.add(Some(key.name.clone())),
                Notice::State => told.add(None),
            });
        Self { store, watch, news, inventories: Mutex::default(), merged: Mutex::default() }
    }

    pub(crate) fn add(&self, inventory: Inventory) -> Arc<Inventory> {
        self.merged.lock().extend(inventory.state.lock().merged.iter().cloned());
        let (inventory, mut all) = (Arc::new(inventory), self.inventories.lock());
        if all.len().is_power_of_two() {
            all.retain(|_, inventory| inventory.strong_count() > 0);
        }
        all.insert(self.store.stem(&inventory.owner), Arc::downgrade(&inventory));
        inventory
    }

    /// Ends when a page has come that has not been read.
    pub(crate) async fn run(&self) {
        let mut backoff = Backoff::default();
        loop {
            self.news.arrived.notified().await;
            let names = std::mem::take(&mut *self.news.names.lock());
            if self.watch.state() != Some(Ok(())) {
                continue;
            }
            let (mut stems, mut names) = (HashSet::new(), Vec::from_iter(names));
            if names.contains(&None) {
                stems.extend(self.inventories.lock().keys().cloned());
                names.extend(self.watch.keys().into_iter().map(|key| Some(key.name)));
            }
            for name in names.into_iter().flatten() {
                let stem = split_name(&name).map_or(&*name, |(stem, _)| stem);
                if self.store.is_own(stem) {
                    stems.insert(stem.to_owned());
                } else if self.watch.get(Some(&self.store.namespace), &name).is_none() {
                    self.merged.lock().remove(&name);
                } else if !self.merged.lock().contains(&name) {
                    return;
                }
            }
            for stem in stems {
                if let Err(problem) = self.mend(&stem).await {
                    tracing::warn!(%problem, "cannot write an inventory again");
                    tokio::time::sleep(backoff.pause()).await;
                    self.news.add(Some(format!("{stem}-0")));
                }
            }
        }
    }

    async fn mend(&self, stem: &str) -> Result<(), Problem> {
        let Some(inventory) = self.inventories.lock().get(stem).and_then(Weak::upgrade) else { return Ok(()) };
        let mut damaged = Vec::new();
        {
            // The watch may show a write before its answer has come.
            let _turn = inventory.writing.lock().await;
            for (number, page) in &mut inventory.state.lock().pages {
                let Some((stamp, _)) = page.stamp.as_ref().filter(|(_, at)| self.watch.has_seen(*at)) else { continue };
                if self.watch.get(Some(&self.store.namespace), &format!("{stem}-{number}")).as_ref() != Some(stamp) {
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
