//! The Reports that audit would write for policies that are not in the cluster.
//!
//! It lists objects with the caller's rights, and gives them to audit's own plans and checks. Lookups use each policy's
//! ServiceAccount, as in the cluster, so the caller must be allowed to impersonate that. Unlike audit, it also checks
//! what a workload without Pods would make.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    pin::pin,
    sync::Arc,
    time::SystemTime,
};

use futures::{StreamExt, TryStreamExt, future::BoxFuture, stream};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{LimitRange, Namespace};
use kube::api::ApiResource;
use serde_json::Value;
use witgate_api::model::{Id, Owner, Principal, Settings};
use witgate_cluster::{Catalog, Cluster, DiscoveryError};
use witgate_evaluate::{
    ClaimRequest, Evaluator, FileClaims, Files, Found, Freshness, Gap, Glob, LoadedPolicy, Lookup, PolicySet,
    SyncedKind, World, WorldError, baseline::MADE_KINDS,
};
use witgate_lookups::ClusterWorld;
use witgate_modules::Images;
use witgate_reconcile::Problem;
use witgate_semantics::{
    Packed,
    kubernetes::{Plugins, items, owner_of, text},
};

use super::{
    AuditedObject, Reports,
    fetch::{Object, Reader},
    kinds::{Served, auditable, namespace_of},
    lookups::LookupCache,
    plan::{Member, Plan, draft},
    reports::shards,
    store::ReportScope,
    worker::checker::{DueObject, DuePolicies, ObjectCheck, cluster_width},
};
use crate::world::LookupHook;

/// The groups and kinds whose controllers make Pods, directly or not.
pub const WORKLOAD_KINDS: [(&str, &str); 7] = [
    ("", "ReplicationController"),
    ("apps", "DaemonSet"),
    ("apps", "Deployment"),
    ("apps", "ReplicaSet"),
    ("apps", "StatefulSet"),
    ("batch", "CronJob"),
    ("batch", "Job"),
];

pub struct Preview<'a> {
    pub cluster: &'a Cluster,
    pub catalog: &'a Catalog,
    pub evaluator: &'a Evaluator,
    /// The chosen policies, among the cluster's waivers, expansions and mutators.
    pub set: &'a PolicySet,
    pub chosen: &'a HashSet<Id>,
    pub settings: &'a Settings,
    pub images: &'a Images,
    pub witgate_namespace: &'a str,
    /// Without one, all namespaces and the cluster-scoped objects are checked.
    pub namespace: Option<&'a str>,
}

/// The cluster, with claims worked out from one list of their holders.
struct PreviewWorld {
    cluster: ClusterWorld,
    images: Images,
    namespaces: HashMap<String, Arc<Value>>,
    claims: FileClaims,
    /// For each policy that claims keys.
    holders: HashMap<Id, Result<Files, WorldError>>,
}

impl Preview<'_> {
    /// A kind that cannot be listed becomes a result, as in audit.
    pub async fn run(&self) -> Reports {
        let policies = || self.set.policies().filter(|loaded| self.chosen.contains(loaded.id()));
        if policies().any(|loaded| loaded.reads_inventory()) {
            self.fill_inventory().await;
        }
        let served = auditable(self.catalog);
        let mut holders = HashMap::new();
        for loaded in policies().filter(|loaded| loaded.claims_keys()) {
            holders.insert(loaded.id().clone(), self.holders(loaded, &served).await);
        }
        let cluster = ClusterWorld::new(self.cluster.clone(), self.witgate_namespace, self.evaluator.limits().clone());
        let world = PreviewWorld {
            cluster,
            images: self.images.clone(),
            namespaces: self.namespaces().await,
            claims: FileClaims::default(),
            holders,
        };
        let mut reports = Reports::default();
        for (owner, plan) in draft(self.set, SystemTime::now()) {
            for (namespace, objects) in self.check_owner(&owner, &plan, &served, &world).await {
                let (scope, results) = (ReportScope { owner: owner.clone(), namespace }, objects.into());
                let written = shards::of(&scope, &results).into_iter().map(|shard| shard.report(&scope.namespace));
                written.flat_map(serde_json::from_value).for_each(|report| reports.add(report));
            }
        }
        reports
    }

    /// The objects with results, by namespace.
    async fn check_owner(
        &self,
        owner: &Owner,
        plan: &Plan,
        served: &[Served],
        world: &PreviewWorld,
    ) -> BTreeMap<String, Vec<Arc<AuditedObject>>> {
        let home = if let Owner::Tenant(name) = owner { Some(name.as_str()) } else { self.namespace };
        let ids: HashSet<_> = plan.members.keys().filter(|id| self.chosen.contains(&***id)).cloned().collect();
        let policies = DuePolicies::new(plan, ids.clone());
        let check = ObjectCheck { evaluator: self.evaluator, plan, world, cache: &LookupCache::default() };
        let made = served.iter().filter(|kind| MADE_KINDS.contains(&(&kind.api.group, &kind.api.kind))).collect_vec();
        let asks_for_made = |member: &Member| made.iter().any(|kind| member.asks_for(&kind.api));
        let checks_made = plan.members.iter().any(|(id, member)| ids.contains(id) && asks_for_made(member));
        let plugins = if checks_made { self.plugins(home).await } else { Plugins::new([], "") };
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for kind in served.iter().filter(|kind| kind.namespaced || home.is_none()).map(|kind| &kind.api) {
            let implies = checks_made && WORKLOAD_KINDS.contains(&(&kind.group, &kind.kind));
            let asks = |id: &Id, member: &Member| {
                ids.contains(id) && (member.asks_for(kind) || implies && asks_for_made(member))
            };
            if !plan.members.iter().any(|(id, member)| asks(id, member)) {
                continue;
            }
            let mut found = HashMap::new();
            let reader = Reader { client: &self.cluster.client(), kind };
            let objects = reader.pages(home).map_ok(|page| stream::iter(page).map(Ok::<_, Problem>)).try_flatten();
            let verdicts = objects.map_ok(async |object| {
                let namespace = world.namespace_of(&object).await;
                let due =
                    DueObject { namespace: namespace.clone().unwrap_or_default(), object, policies: policies.clone() };
                let mut results = match namespace {
                    Ok(_) => check.verdict(&due).await.results,
                    Err(cause) => plan.errors(asks, &format!("cannot read the object's Namespace: {cause}")),
                };
                if implies && let Some(workload) = due.object.json.parse().ok().filter(may_lack_pods) {
                    results.extend(check.implied(self.set, &plugins, &workload, &due).await);
                }
                let audited = AuditedObject::new(kind, &due.object, results);
                Ok(((due.object.namespace, due.object.name), audited))
            });
            let mut verdicts = pin!(verdicts.try_buffer_unordered(cluster_width()));
            while let Some(verdict) = verdicts.next().await {
                let (key, audited) = verdict.unwrap_or_else(|problem| {
                    let errors =
                        plan.errors(asks, &format!("cannot audit the kind {}: {}", kind.kind, problem.message));
                    (
                        (home.unwrap_or_default().to_owned(), String::new()),
                        AuditedObject::new(kind, &Object::default(), errors),
                    )
                });
                found.extend(audited.map(|audited| (key, audited)));
            }
            for ((namespace, _), audited) in found {
                by_namespace.entry(namespace).or_default().push(audited);
            }
        }
        by_namespace
    }

    async fn list(&self, kind: &ApiResource, namespace: Option<&str>) -> Result<Vec<Object>, Problem> {
        Reader { client: &self.cluster.client(), kind }.pages(namespace).try_concat().await
    }

    /// LimitRanges give Pods the resources that their templates lack.
    async fn plugins(&self, namespace: Option<&str>) -> Plugins {
        let listed = self.list(&ApiResource::erase::<LimitRange>(&()), namespace).await.unwrap_or_default();
        Plugins::new(&listed.iter().flat_map(|range| range.json.parse::<Value>()).collect_vec(), "")
    }

    /// Saves a request for each object. A Namespace that is missing here is read when it is needed.
    async fn namespaces(&self) -> HashMap<String, Arc<Value>> {
        let kind = ApiResource::erase::<Namespace>(&());
        let reader = Reader { client: &self.cluster.client(), kind: &kind };
        let found = match self.namespace {
            Some(name) => reader.get(None, name).await.map(Vec::from_iter),
            None => self.list(&kind, None).await,
        };
        found.into_iter().flatten().map(|namespace| (namespace.name, namespace_of(&namespace.json))).collect()
    }

    async fn holders(&self, policy: &LoadedPolicy, served: &[Served]) -> Result<Files, WorldError> {
        let mut objects = Vec::new();
        let namespace = policy.id().namespace.as_deref();
        let visible = served.iter().filter(|kind| kind.namespaced || namespace.is_none());
        for kind in visible.filter(|kind| policy.claims_for(&kind.api.group, &kind.api.kind)) {
            let listed =
                self.list(&kind.api, namespace).await.map_err(|problem| WorldError::Refused(problem.message))?;
            objects.extend(listed.iter().flat_map(|object| object.json.parse::<Value>()).map(Packed::from));
            if !kind.namespaced {
                objects.push(Files::cluster_scope_of(&kind.api.group, &kind.api.kind, &kind.api.plural).into());
            }
        }
        Ok(Files::new(objects))
    }

    async fn fill_inventory(&self) {
        let (data, unsynced) = (self.evaluator.synced_data(), Glob::list(&self.settings.unsynced_namespaces));
        let mut declared = Vec::new();
        for synced in self.settings.synced.iter().sorted().dedup() {
            let (api_version, kind) = (synced.api_version(), synced.kind.clone());
            let listed = match self.cluster.resolve(&api_version, &kind).await {
                Ok(resource) => self.list(&resource.api, None).await.map_err(|problem| problem.message),
                Err(DiscoveryError::MissingKind { .. }) => Ok(Vec::new()),
                Err(error) => Err(error.to_string()),
            };
            for Object { namespace, name, json, .. } in listed.iter().flatten() {
                let home = if (&*api_version, &*kind) == ("v1", "Namespace") { name } else { namespace };
                if !unsynced.iter().any(|glob| glob.matches(home)) {
                    data.set(&api_version, &kind, Some(namespace), name, Some(as_synced(json).into()));
                }
            }
            declared.push(SyncedKind { api_version, kind, gap: listed.err().map(Gap::Unreadable) });
        }
        data.declare(declared);
    }
}

/// Whether a workload may yet make Pods from its template, and may have none that show what they are like.
fn may_lack_pods(workload: &Value) -> bool {
    let status = &workload["status"];
    let has_none = |field: &str| status[field].as_i64().unwrap_or(0) == 0;
    let has_ended = |one: &Value| matches!(text(&one["type"]), "Complete" | "Failed") && one["status"] == "True";
    let is_owned = items(&workload["metadata"]["ownerReferences"]).any(|owner| owner["controller"] == true);
    match text(&workload["kind"]) {
        // Its Deployment or CronJob has the present template.
        _ if owner_of(workload).is_some() => false,
        "CronJob" => true,
        "DaemonSet" => has_none("updatedNumberScheduled"),
        "Deployment" | "StatefulSet" => has_none("updatedReplicas"),
        "Job" => has_none("active") && !items(&status["conditions"]).any(has_ended),
        // Other controllers keep their old revisions as empty ReplicaSets too.
        _ => has_none("replicas") && !(is_owned && workload["spec"]["replicas"] == 0),
    }
}

fn as_synced(json: &str) -> String {
    let mut object: Value = json.parse().unwrap_or_default();
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("managedFields");
    }
    object.to_string()
}

impl PreviewWorld {
    async fn namespace_of(&self, object: &Object) -> Result<Option<Arc<Value>>, WorldError> {
        if object.namespace.is_empty() { Ok(None) } else { self.namespace(&object.namespace).await }
    }
}

type Answer<'a, T> = BoxFuture<'a, Result<T, WorldError>>;

impl World for PreviewWorld {
    fn namespace<'a>(&'a self, name: &'a str) -> Answer<'a, Option<Arc<Value>>> {
        match self.namespaces.get(name) {
            Some(known) => Box::pin(async { Ok(Some(known.clone())) }),
            None => self.cluster.namespace(name),
        }
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> Answer<'a, bool> {
        self.cluster.is_namespaced(api_version, kind)
    }

    fn lookup<'a>(&'a self, as_whom: &'a Principal, lookup: &'a Lookup, freshness: Freshness) -> Answer<'a, Found> {
        if lookup.is_external() {
            return Box::pin(async { Err(WorldError::Refused("only the controller calls Providers".to_owned())) });
        }
        Box::pin(self.images.lookup(&self.cluster, as_whom, lookup, freshness))
    }

    fn claim<'a>(&'a self, request: &'a ClaimRequest) -> Answer<'a, Vec<String>> {
        Box::pin(async {
            let unknown = || Err(WorldError::Refused("the holders of its keys were not listed".to_owned()));
            let Some(holders) = self.holders.get(request.policy.id()) else { return unknown() };
            self.claims.clashes(holders.as_ref().map_err(Clone::clone)?, request).await
        })
    }
}
