//! How much of its limits each namespace has used.

use std::{
    collections::{HashMap, HashSet},
    fmt::Debug,
    pin::pin,
    time::{Duration, Instant},
};

use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    api::{ListParams, PartialObjectMeta},
    core::object::HasSpec,
};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use witgate_api::resources::{WasmModule, WasmModuleChunk, WasmPolicy, WasmTemplate};
use witgate_cluster::{Change, Cluster, Key, pages};
use witgate_limits::{Breach, Limit, Limits};
use witgate_semantics::kubernetes::text;

use crate::Services;

/// How long an admitted write counts before the watch shows it. Something later in admission may have refused it.
const RESERVED_FOR: Duration = Duration::from_secs(10);
/// What any chunk counts as at least, so that their number is bounded too.
const SMALLEST_CHUNK: usize = 16 << 10;

/// The kinds that a namespace may have only so much of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum CountedKind {
    Policies,
    Templates,
    Modules,
    Chunks,
}

impl CountedKind {
    /// Also for the cluster-scoped form of the kind.
    pub(super) fn of(object: &Value) -> Option<Self> {
        let kind = text(&object["kind"]);
        Some(match kind.strip_prefix("Cluster").unwrap_or(kind) {
            "WasmPolicy" => Self::Policies,
            "WasmTemplate" => Self::Templates,
            "WasmModule" => Self::Modules,
            "WasmModuleChunk" => Self::Chunks,
            _ => return None,
        })
    }
}

/// A write that asks for room.
pub(super) struct QuotaRequest<'a> {
    pub(super) kind: CountedKind,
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
struct Listed {
    began: Instant,
    bytes: HashMap<String, usize>,
}

impl Listed {
    async fn read<K>(api: Api<K>, bytes: fn(&K) -> usize) -> kube::Result<Self>
    where
        K: Resource + Clone + Debug + DeserializeOwned,
    {
        let mut listed = Self { began: Instant::now(), bytes: HashMap::new() };
        let mut pages = pin!(pages(api, ListParams::default().limit(100)));
        while let Some(page) = pages.next().await {
            listed.bytes.extend(page?.iter().map(|object| (object.name_any(), bytes(object))));
        }
        Ok(listed)
    }
}

#[derive(Default)]
pub(crate) struct Quotas {
    namespaces: Mutex<HashMap<(CountedKind, String), HashMap<String, Usage>>>,
    synced: Mutex<HashSet<CountedKind>>,
}

impl Quotas {
    pub(crate) async fn run(&self, cluster: &Cluster) {
        tokio::join!(
            self.follow(cluster, CountedKind::Policies, spec_bytes::<WasmPolicy>),
            self.follow(cluster, CountedKind::Templates, spec_bytes::<WasmTemplate>),
            self.follow(cluster, CountedKind::Modules, spec_bytes::<WasmModule>),
            self.follow(cluster, CountedKind::Chunks, stored_chunk_bytes),
        );
    }

    async fn follow<K>(&self, cluster: &Cluster, kind: CountedKind, bytes: fn(&K) -> usize)
    where
        K: Resource<DynamicType = ()> + DeserializeOwned + Send + 'static,
    {
        let mut changes = pin!(cluster.watch::<K>());
        while let Some(change) = changes.next().await {
            match change {
                Change::Put(object) => self.observe(kind, Key::of(object.meta()), Some(bytes(&object))),
                Change::Unreadable { metadata, .. } => self.observe(kind, Key::of(&metadata), Some(0)),
                Change::Delete(key) => self.observe(kind, key, None),
                Change::Synced => drop(self.synced.lock().insert(kind)),
            }
        }
    }

    fn observe(&self, kind: CountedKind, Key { namespace, name }: Key, bytes: Option<usize>) {
        let seen = bytes.map(|bytes| (bytes, Instant::now()));
        self.edit(kind, namespace.unwrap_or_default(), |objects| objects.insert(name, Usage { seen, reserved: None }));
    }

    /// Asks the API server before it refuses, since the watch may not have shown a deletion yet.
    pub(super) async fn reserve(
        &self,
        request: &QuotaRequest<'_>,
        services: &Services,
    ) -> kube::Result<Result<(), Breach>> {
        let (client, namespace, limits) = (services.cluster.client(), request.namespace, services.evaluator.limits());
        if self.synced.lock().contains(&request.kind) && self.try_reserve(request, limits, None).is_ok() {
            return Ok(Ok(()));
        }
        let listed = match request.kind {
            CountedKind::Policies => Listed::read(Api::namespaced(client, namespace), spec_bytes::<WasmPolicy>).await,
            CountedKind::Templates => {
                Listed::read(Api::namespaced(client, namespace), spec_bytes::<WasmTemplate>).await
            }
            CountedKind::Modules => Listed::read(Api::namespaced(client, namespace), spec_bytes::<WasmModule>).await,
            CountedKind::Chunks => Listed::read(Api::namespaced(client, namespace), stored_chunk_bytes).await,
        };
        Ok(self.try_reserve(request, limits, Some(listed?)))
    }

    /// Takes the room at once, so that many writes together cannot all have the last of it. A change that takes no more
    /// than before is always allowed, so a namespace can get back under a limit that was lowered.
    fn try_reserve(&self, request: &QuotaRequest, limits: &Limits, listed: Option<Listed>) -> Result<(), Breach> {
        let QuotaRequest { kind, namespace, name, spec, old_spec, dry_run } = *request;
        let (bytes, limit, room) = match kind {
            CountedKind::Chunks => (chunk_bytes(name), Limit::NamespaceStorage, limits.namespace_storage.0),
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
            if kind != CountedKind::Chunks && old_spec.is_none() && others.len() >= limits.namespace_policies {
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

    fn edit<T>(&self, kind: CountedKind, namespace: String, edit: impl FnOnce(&mut HashMap<String, Usage>) -> T) -> T {
        let mut namespaces = self.namespaces.lock();
        let key = (kind, namespace);
        let mut objects = namespaces.remove(&key).unwrap_or_default();
        let result = edit(&mut objects);
        objects.retain(|_, usage| usage.bytes_since(None).is_some());
        if !objects.is_empty() {
            namespaces.insert(key, objects);
        }
        result
    }
}

/// Counts resources against their namespaces' limits, as if they were applied in turn to a cluster without any.
/// `witgate test` uses it to refuse what a cluster would.
#[derive(Default)]
pub struct NamespaceUsage {
    quotas: Quotas,
    specs: HashMap<(CountedKind, String, String), Value>,
}

impl NamespaceUsage {
    /// The error is the guard's refusal.
    pub fn add(&mut self, object: &Value, namespace: &str, limits: &Limits) -> Result<(), String> {
        let kind_name = text(&object["kind"]);
        let spec = &object["spec"];
        let Some(kind) = CountedKind::of(object).filter(|_| !kind_name.starts_with("Cluster")) else { return Ok(()) };
        let name = text(&object["metadata"]["name"]);
        let earlier = self.specs.insert((kind, namespace.to_owned(), name.to_owned()), spec.clone());
        let request = QuotaRequest { kind, namespace, name, spec, old_spec: earlier.as_ref(), dry_run: false };
        self.quotas.try_reserve(&request, limits, None).map_err(|breach| past_limit(kind_name, namespace, &breach))
    }
}

pub(super) fn past_limit(kind: &str, namespace: &str, breach: &Breach) -> String {
    let fix = match breach.limit {
        Limit::NamespaceStorage => "delete modules that are not needed; their chunks go a few minutes later",
        Limit::NamespaceSpecs => "make it smaller, or delete another",
        _ => "delete one that is not needed",
    };
    format!("with this {kind}, the namespace {namespace} {breach}; {fix}")
}

fn spec_bytes<K: HasSpec<Spec: Serialize>>(object: &K) -> usize {
    footprint(&json!(object.spec()))
}

fn stored_chunk_bytes(chunk: &PartialObjectMeta<WasmModuleChunk>) -> usize {
    chunk_bytes(&chunk.name_any())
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

    fn request<'a>(kind: CountedKind, namespace: &'a str, name: &'a str) -> QuotaRequest<'a> {
        QuotaRequest { kind, namespace, name, spec: &Value::Null, old_spec: None, dry_run: false }
    }

    #[test]
    fn an_admitted_object_counts_before_the_watch_shows_it() {
        let (quotas, limits) = (Quotas::default(), Limits { namespace_policies: 1, ..Limits::default() });
        let reserve = |kind, namespace, name| quotas.try_reserve(&request(kind, namespace, name), &limits, None);
        quotas
            .try_reserve(
                &QuotaRequest { dry_run: true, ..request(CountedKind::Policies, "a", "rehearsed") },
                &limits,
                None,
            )
            .unwrap();
        reserve(CountedKind::Policies, "a", "first").unwrap();
        reserve(CountedKind::Policies, "a", "first").unwrap();
        assert_eq!(reserve(CountedKind::Policies, "a", "second").unwrap_err().limit, Limit::NamespacePolicies);
        reserve(CountedKind::Templates, "a", "second").unwrap();
        reserve(CountedKind::Policies, "b", "second").unwrap();

        quotas.observe(CountedKind::Policies, Key { namespace: Some("a".into()), name: "first".into() }, None);
        reserve(CountedKind::Policies, "a", "second").unwrap();
    }

    #[test]
    fn tiny_chunks_use_up_the_storage_too() {
        let (quotas, limits) = (Quotas::default(), Limits::with(&["namespace-storage=1Mi".parse().unwrap()]).unwrap());
        let fits = |index: &usize| {
            quotas.try_reserve(&request(CountedKind::Chunks, "a", &format!("sha256-{index}-1")), &limits, None).is_ok()
        };
        assert_eq!((0..100).filter(fits).count(), 64);
    }

    #[test]
    fn a_spec_may_shrink_but_not_grow_past_the_limit() {
        let (large, larger) = (json!(vec![json!({"a": 1}); 8000]), json!(vec![json!({"a": 1}); 9000]));
        let change = |old, spec| {
            let request = QuotaRequest { spec, old_spec: Some(old), ..request(CountedKind::Policies, "a", "one") };
            Quotas::default().try_reserve(&request, &Limits::default(), None)
        };
        assert_eq!(change(&large, &larger).unwrap_err().limit, Limit::NamespaceSpecs);
        change(&larger, &large).unwrap();
    }
}
