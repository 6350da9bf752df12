//! How much of its limits each namespace has used.

use std::{
    collections::HashMap,
    fmt::Debug,
    pin::pin,
    time::{Duration, Instant},
};

use futures::StreamExt;
use kube::{Client, Resource, api::PartialObjectMeta, runtime::watcher::Config};
use parking_lot::Mutex;
use tokio::sync::watch;
use witgate_api::resources::{WasmModule, WasmModuleChunk, WasmPolicy, WasmTemplate};
use witgate_cluster::{Change, Key};
use witgate_limits::{Breach, Limit, Limits};

/// How long an admitted object counts before the watch shows it. Something later in admission may have refused it.
const RESERVED_FOR: Duration = Duration::from_secs(10);
/// What any chunk counts as at least, so that their number is bounded too.
const SMALLEST_CHUNK: usize = 16 << 10;

/// The kinds that a namespace may have only so much of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Counted {
    Policies,
    Templates,
    Modules,
    Chunks,
}

impl Counted {
    fn weight(self, name: &str) -> usize {
        if self == Self::Chunks { witgate_modules::chunk_size(name).max(SMALLEST_CHUNK) } else { 1 }
    }

    fn limit(self, limits: &Limits) -> (Limit, usize) {
        match self {
            Self::Chunks => (Limit::NamespaceStorage, limits.namespace_storage.0),
            _ => (Limit::NamespacePolicies, limits.namespace_policies),
        }
    }
}

/// Each object's name and, until the watch shows it, when it was admitted.
type Names = HashMap<String, Option<Instant>>;

#[derive(Default)]
pub(crate) struct Census {
    namespaces: Mutex<HashMap<(Counted, String), Names>>,
    synced: watch::Sender<Vec<Counted>>,
}

impl Census {
    pub(crate) async fn run(&self, client: Client) {
        tokio::join!(
            self.follow::<WasmPolicy>(&client, Counted::Policies),
            self.follow::<WasmTemplate>(&client, Counted::Templates),
            self.follow::<WasmModule>(&client, Counted::Modules),
            self.follow::<WasmModuleChunk>(&client, Counted::Chunks),
        );
    }

    async fn follow<K>(&self, client: &Client, kind: Counted)
    where
        K: Resource<DynamicType = ()> + Clone + Debug + Send + 'static,
    {
        let mut changes =
            pin!(witgate_cluster::watch::<PartialObjectMeta<K>>(client.clone(), Config::default().page_size(100)));
        while let Some(change) = changes.next().await {
            match change {
                Change::Put(object) => self.see(kind, Key::of(&object.metadata), true),
                Change::Unreadable { metadata, .. } => self.see(kind, Key::of(&metadata), true),
                Change::Delete(key) => self.see(kind, key, false),
                Change::Synced if self.synced.borrow().contains(&kind) => {}
                Change::Synced => self.synced.send_modify(|synced| synced.push(kind)),
            }
        }
    }

    fn see(&self, kind: Counted, Key { namespace, name }: Key, exists: bool) {
        let key = (kind, namespace.unwrap_or_default());
        let mut namespaces = self.namespaces.lock();
        let names = namespaces.entry(key.clone()).or_default();
        if exists {
            names.insert(name, None);
        } else {
            names.remove(&name);
        }
        if names.is_empty() {
            namespaces.remove(&key);
        }
    }

    pub(super) async fn synced(&self, kind: Counted) {
        // The sender lives as long as `self`.
        let _ = self.synced.subscribe().wait_for(|synced| synced.contains(&kind)).await;
    }

    /// Makes room for a new object at once, so that many that are created together cannot all take the last place.
    pub(super) fn reserve(
        &self,
        kind: Counted,
        namespace: &str,
        name: &str,
        dry_run: bool,
        limits: &Limits,
    ) -> Result<(), Breach> {
        let mut namespaces = self.namespaces.lock();
        let key = (kind, namespace.to_owned());
        let mut names = namespaces.remove(&key).unwrap_or_default();
        names.retain(|_, admitted| admitted.is_none_or(|admitted| admitted.elapsed() < RESERVED_FOR));
        let others: usize = names.keys().filter(|other| *other != name).map(|other| kind.weight(other)).sum();
        let (limit, most) = kind.limit(limits);
        let fits = others + kind.weight(name) <= most;
        if fits && !dry_run {
            names.entry(name.to_owned()).or_insert_with(|| Some(Instant::now()));
        }
        if !names.is_empty() {
            namespaces.insert(key, names);
        }
        if fits { Ok(()) } else { Err(limits.breach(limit)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_admitted_object_counts_before_the_watch_shows_it() {
        let (census, limits) = (Census::default(), Limits { namespace_policies: 1, ..Limits::default() });
        let reserve = |kind, namespace, name, dry_run| census.reserve(kind, namespace, name, dry_run, &limits);
        reserve(Counted::Policies, "a", "rehearsed", true).unwrap();
        reserve(Counted::Policies, "a", "first", false).unwrap();
        reserve(Counted::Policies, "a", "first", false).unwrap();
        assert_eq!(reserve(Counted::Policies, "a", "second", false).unwrap_err().limit, Limit::NamespacePolicies);
        reserve(Counted::Templates, "a", "second", false).unwrap();
        reserve(Counted::Policies, "b", "second", false).unwrap();

        census.see(Counted::Policies, Key { namespace: Some("a".into()), name: "first".into() }, false);
        reserve(Counted::Policies, "a", "second", false).unwrap();
    }

    #[test]
    fn tiny_chunks_use_up_the_storage_too() {
        let (census, limits) = (Census::default(), Limits::with(&["namespace-storage=1Mi".parse().unwrap()]).unwrap());
        let fits =
            |index: &usize| census.reserve(Counted::Chunks, "a", &format!("sha256-{index}-1"), false, &limits).is_ok();
        assert_eq!((0..100).filter(fits).count(), 64);
    }
}
