//! How much of its limits each namespace has used.

use std::{
    collections::HashMap,
    fmt::Debug,
    pin::pin,
    time::{Duration, Instant},
};

use futures::StreamExt;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, PartialObjectMeta},
    core::NamespaceResourceScope,
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::watch;
use witgate_api::resources::{WasmModule, WasmModuleChunk, WasmPolicy, WasmTemplate};
use witgate_cluster::{Change, Cluster, Key, pages};
use witgate_limits::{Breach, Limit, Limits};

/// How long an admitted write counts before the watch shows it. Something later in admission may have refused it.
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

/// A write that asks for room.
pub(super) struct Claim<'a> {
    pub(super) kind: Counted,
    pub(super) namespace: &'a str,
    pub(super) name: &'a str,
    pub(super) spec: &'a Value,
    /// None for a new object.
    pub(super) old_spec: Option<&'a Value>,
    pub(super) dry_run: bool,
}

/// The bytes of one object, as the watch has shown it and as last admitted.
#[derive(Default)]
struct Usage {
    seen: Option<(usize, Instant)>,
    reserved: Option<(usize, Instant)>,
}

impl Usage {
    /// What a list that began at `time` may have missed, or without one all that is known.
    fn bytes_since(&self, time: Option<Instant>) -> Option<usize> {
        let seen = self.seen.filter(|(_, seen)| time.is_none_or(|time| *seen >= time));
        let reserved = self.reserved.filter(|(_, admitted)| admitted.elapsed() < RESERVED_FOR);
        seen.max(reserved).map(|(bytes, _)| bytes)
    }
}

/// One namespace's objects of a kind, as the API server has just listed them.
pub(super) struct Listed {
    began: Instant,
    bytes: HashMap<String, usize>,
}

trait Measured:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned + Send + 'static
{
    fn bytes(&self) -> usize;
}

impl Measured for WasmPolicy {
    fn bytes(&self) -> usize {
        footprint(&json!(self.spec))
    }
}

impl Measured for WasmTemplate {
    fn bytes(&self) -> usize {
        footprint(&json!(self.spec))
    }
}

impl Measured for WasmModule {
    fn bytes(&self) -> usize {
        footprint(&json!(self.spec))
    }
}

impl Measured for PartialObjectMeta<WasmModuleChunk> {
    fn bytes(&self) -> usize {
        chunk_bytes(&self.name_any())
    }
}

impl Listed {
    async fn read<K: Measured>(client: Client, namespace: &str) -> kube::Result<Self> {
        let mut listed = Self { began: Instant::now(), bytes: HashMap::new() };
        let mut pages = pin!(pages(Api::<K>::namespaced(client, namespace), ListParams::default().limit(100)));
        while let Some(page) = pages.next().await {
            listed.bytes.extend(page?.iter().map(|object| (object.name_any(), object.bytes())));
        }
        Ok(listed)
    }
}

#[derive(Default)]
pub(crate) struct Census {
    namespaces: Mutex<HashMap<(Counted, String), HashMap<String, Usage>>>,
    synced: watch::Sender<Vec<Counted>>,
}

impl Census {
    pub(crate) async fn run(&self, cluster: &Cluster) {
        tokio::join!(
            self.follow::<WasmPolicy>(cluster, Counted::Policies),
            self.follow::<WasmTemplate>(cluster, Counted::Templates),
            self.follow::<WasmModule>(cluster, Counted::Modules),
            self.follow::<PartialObjectMeta<WasmModuleChunk>>(cluster, Counted::Chunks),
        );
    }

    async fn follow<K: Measured>(&self, cluster: &Cluster, kind: Counted) {
        let mut changes = pin!(cluster.watch::<K>());
        while let Some(change) = changes.next().await {
            match change {
                Change::Put(object) => self.see(kind, Key::of(object.meta()), Some(object.bytes())),
                Change::Unreadable { metadata, .. } => self.see(kind, Key::of(&metadata), Some(0)),
                Change::Delete(key) => self.see(kind, key, None),
                Change::Synced if self.synced.borrow().contains(&kind) => {}
                Change::Synced => self.synced.send_modify(|synced| synced.push(kind)),
            }
        }
    }

    fn see(&self, kind: Counted, Key { namespace, name }: Key, bytes: Option<usize>) {
        let seen = bytes.map(|bytes| (bytes, Instant::now()));
        self.edit(kind, namespace.unwrap_or_default(), |objects| objects.insert(name, Usage { seen, reserved: None }));
    }

    /// Asks the API server before it refuses, since the watch may not have shown a deletion yet.
    pub(super) async fn reserve(
        &self,
        claim: &Claim<'_>,
        limits: &Limits,
        client: Client,
    ) -> kube::Result<Result<(), Breach>> {
        if self.synced.borrow().contains(&claim.kind) && self.take_room(claim, limits, None).is_ok() {
            return Ok(Ok(()));
        }
        let listed = match claim.kind {
            Counted::Policies => Listed::read::<WasmPolicy>(client, claim.namespace).await,
            Counted::Templates => Listed::read::<WasmTemplate>(client, claim.namespace).await,
            Counted::Modules => Listed::read::<WasmModule>(client, claim.namespace).await,
            Counted::Chunks => Listed::read::<PartialObjectMeta<WasmModuleChunk>>(client, claim.namespace).await,
        };
        Ok(self.take_room(claim, limits, Some(listed?)))
    }

    /// Takes the room at once, so that many writes together cannot all have the last of it. A change that takes no more
    /// than before is always allowed, so a namespace can get back under a limit that was lowered.
    pub(super) fn take_room(&self, claim: &Claim, limits: &Limits, listed: Option<Listed>) -> Result<(), Breach> {
        let Claim { kind, namespace, name, spec, old_spec, dry_run } = *claim;
        let (bytes, limit, room) = match kind {
            Counted::Chunks => (chunk_bytes(name), Limit::NamespaceStorage, limits.namespace_storage.0),
            _ => (footprint(spec), Limit::NamespaceSpecs, limits.namespace_specs.0),
        };
        if old_spec.is_some_and(|old| bytes <= footprint(old)) {
            return Ok(());
        }
        self.edit(kind, namespace.to_owned(), |objects| {
            let (began, mut others) = listed.map_or_else(Default::default, |listed| (Some(listed.began), listed.bytes));
            for (other, usage) in objects.iter() {
                if let Some(bytes) = usage.bytes_since(began) {
                    let known = others.entry(other.clone()).or_default();
                    *known = bytes.max(*known);
                }
            }
            others.remove(name);
            if kind != Counted::Chunks && old_spec.is_none() && others.len() >= limits.namespace_policies {
                return Err(limits.breach(Limit::NamespacePolicies));
            }
            if others.values().sum::<usize>() + bytes > room {
                return Err(limits.breach(limit));
            }
            if !dry_run {
                objects.entry(name.to_owned()).or_default().reserved = Some((bytes, Instant::now()));
            }
            Ok(())
        })
    }

    fn edit<T>(&self, kind: Counted, namespace: String, edit: impl FnOnce(&mut HashMap<String, Usage>) -> T) -> T {
        let (mut namespaces, key) = (self.namespaces.lock(), (kind, namespace));
        let mut objects = namespaces.remove(&key).unwrap_or_default();
        let result = edit(&mut objects);
        objects.retain(|_, usage| usage.bytes_since(None).is_some());
        if !objects.is_empty() {
            namespaces.insert(key, objects);
        }
        result
    }
}

fn chunk_bytes(name: &str) -> usize {
    witgate_modules::chunk_size(name).max(SMALLEST_CHUNK)
}

/// About what a value takes in memory, which for many small objects is a hundred times its text.
fn footprint(value: &Value) -> usize {
    const VALUE: usize = 32;
    const OBJECT: usize = 512;
    VALUE
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(footprint).sum(),
            Value::Object(fields) => {
                OBJECT + fields.iter().map(|(key, item)| key.len() + footprint(item)).sum::<usize>()
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => 0,
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim<'a>(kind: Counted, namespace: &'a str, name: &'a str) -> Claim<'a> {
        Claim { kind, namespace, name, spec: &Value::Null, old_spec: None, dry_run: false }
    }

    #[test]
    fn an_admitted_object_counts_before_the_watch_shows_it() {
        let (census, limits) = (Census::default(), Limits { namespace_policies: 1, ..Limits::default() });
        let reserve = |kind, namespace, name| census.take_room(&claim(kind, namespace, name), &limits, None);
        census
            .take_room(&Claim { dry_run: true, ..claim(Counted::Policies, "a", "rehearsed") }, &limits, None)
            .unwrap();
        reserve(Counted::Policies, "a", "first").unwrap();
        reserve(Counted::Policies, "a", "first").unwrap();
        assert_eq!(reserve(Counted::Policies, "a", "second").unwrap_err().limit, Limit::NamespacePolicies);
        reserve(Counted::Templates, "a", "second").unwrap();
        reserve(Counted::Policies, "b", "second").unwrap();

        census.see(Counted::Policies, Key { namespace: Some("a".into()), name: "first".into() }, None);
        reserve(Counted::Policies, "a", "second").unwrap();
    }

    #[test]
    fn tiny_chunks_use_up_the_storage_too() {
        let (census, limits) = (Census::default(), Limits::with(&["namespace-storage=1Mi".parse().unwrap()]).unwrap());
        let fits = |index: &usize| {
            census.take_room(&claim(Counted::Chunks, "a", &format!("sha256-{index}-1")), &limits, None).is_ok()
        };
        assert_eq!((0..100).filter(fits).count(), 64);
    }

    #[test]
    fn a_spec_may_shrink_but_not_grow_past_the_limit() {
        let (large, larger) = (json!(vec![json!({"a": 1}); 8000]), json!(vec![json!({"a": 1}); 9000]));
        let change = |old, spec| {
            let claim = Claim { spec, old_spec: Some(old), ..claim(Counted::Policies, "a", "one") };
            Census::default().take_room(&claim, &Limits::default(), None)
        };
        assert_eq!(change(&large, &larger).unwrap_err().limit, Limit::NamespaceSpecs);
        change(&larger, &large).unwrap();
    }
}
