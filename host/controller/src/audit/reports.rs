//! Installs the CRDs of Reports, and keeps the Reports equal to the stored results.

pub(super) mod read;
pub(super) mod shards;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use kube::{api::ApiResource, core::GroupVersionKind};
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use witgate_cluster::Account;
use witgate_evaluate::World;
use witgate_reconcile::{CollectionKeeper, Keeper, ObjectKey, Problem, Reason, definitions, retry_delay};

use super::store::{ReportScope, ResultStore, StaleReports};
use crate::Services;

pub(crate) const GROUP: &str = "openreports.io";
const VERSION: &str = "v1alpha1";
const RESULTS: [&str; 5] = ["pass", "fail", "warn", "error", "skip"];
const REPORT: &str = "Report";
const CLUSTER_REPORT: &str = "ClusterReport";
const FOREIGN_WITHHELD: &str =
    "the message is withheld, since it may quote another namespace; an administrator can read it";
/// How the error begins that takes the place of an object's results.
pub(super) const OVER_LIMIT: &str = "the results of this namespace's policies";
/// The property `controller` of a part of a workload that has none. Release 0.1.0 wrote no such property.
const NO_CONTROLLER: &str = "none";
/// Scopes that are written at a time.
const WRITERS: usize = 4;
/// A platform that refuses writes in its namespaces, as GKE Autopilot does, will not change its mind soon.
const RETRY_WHERE_EXEMPT: Duration = Duration::from_secs(3600);

struct ReportKeepers {
    namespaced: CollectionKeeper,
    cluster: CollectionKeeper,
    world: Arc<dyn World>,
}

/// What is known of one scope's Reports.
#[derive(Default)]
struct Written {
    /// Each Report that may exist, with the fingerprint of what was last put into it.
    reports: HashMap<ObjectKey, Option<u64>>,
    failures: u32,
}

pub(crate) async fn run(services: Services, world: Arc<dyn World>, store: Arc<ResultStore>) {
    let account = services.cluster.account();
    let _keepers = install(account).await;
    let keeper = |kind| {
        let store = store.clone();
        CollectionKeeper::spawn(account, &resource(kind), move |key| match key {
            Some(key) => note_report(&store, key.clone()),
            None => store.wake.notify_one(),
        })
    };
    let keepers = &ReportKeepers { namespaced: keeper(REPORT), cluster: keeper(CLUSTER_REPORT), world };
    let mut written: HashMap<ReportScope, Written> = HashMap::new();
    let mut retries: HashMap<ReportScope, Instant> = HashMap::new();
    let (mut busy, mut jobs) = (HashSet::new(), FuturesUnordered::new());
    loop {
        let is_usable = keepers.is_usable(&store, written.keys());
        while is_usable
            && jobs.len() < WRITERS
            && let Some(stale) = store.take(|scope| !busy.contains(scope))
        {
            let mut known = written.remove(&stale.scope).unwrap_or_default();
            retries.remove(&stale.scope);
            busy.insert(stale.scope.clone());
            jobs.push(async move {
                let result = keepers.write(&stale, &mut known.reports).await;
                (stale.scope, known, result)
            });
        }
        let retry = retries.values().min().copied();
        tokio::select! {
            () = store.wake.notified() => {}
            Some((scope, mut known, result)) = jobs.next() => {
                busy.remove(&scope);
                store.finish(&scope, result.is_ok());
                let is_exempt = services.is_exempt(&scope.namespace);
                if let Some(retry) = known.note(&scope, result, is_exempt) {
                    retries.insert(scope.clone(), retry);
                }
                if !known.reports.is_empty() {
                    written.insert(scope, known);
                }
            }
            () = sleep_until(retry.unwrap_or_else(Instant::now)), if retry.is_some() => {
                retries.extract_if(|_, at| *at <= Instant::now()).for_each(|(scope, _)| store.mark_stale(scope, None));
            }
        }
    }
}

/// For a Report that a watch has shown.
fn note_report(store: &ResultStore, key: ObjectKey) {
    if let Some(scope) = shards::scope_of(&key) {
        store.mark_stale(scope, Some(key));
    }
}

impl Written {
    /// Gives when to try again.
    fn note(&mut self, scope: &ReportScope, result: Result<(), Problem>, is_exempt: bool) -> Option<Instant> {
        let earlier = std::mem::take(&mut self.failures);
        let problem = result.err()?;
        if earlier == 0 {
            tracing::warn!(namespace = scope.namespace, %problem, "cannot write a Report");
        }
        self.failures = earlier.saturating_add(1);
        let is_closed = is_exempt && matches!(problem.reason, Reason::Forbidden | Reason::Refused);
        Some(Instant::now() + if is_closed { RETRY_WHERE_EXEMPT } else { retry_delay(problem.reason, earlier) })
    }
}

impl ReportKeepers {
    /// Whether both kinds have been listed. After each new list, every Report may be wrong.
    fn is_usable<'a>(&self, store: &ResultStore, scopes: impl Iterator<Item = &'a ReportScope>) -> bool {
        let both = [&self.namespaced, &self.cluster];
        if !both.iter().all(|keeper| keeper.is_synced()) {
            return false;
        }
        let listed: Vec<_> = both.iter().filter_map(|keeper| keeper.newly_listed()).collect();
        if !listed.is_empty() {
            scopes.for_each(|scope| store.mark_stale(scope.clone(), None));
        }
        listed.into_iter().flatten().for_each(|key| note_report(store, key));
        true
    }

    fn of(&self, key: &ObjectKey) -> &CollectionKeeper {
        if key.namespace.is_some() { &self.namespaced } else { &self.cluster }
    }

    /// A result that moves to another Report is for a moment in both, and never in neither.
    async fn write(&self, stale: &StaleReports, known: &mut HashMap<ObjectKey, Option<u64>>) -> Result<(), Problem> {
        let StaleReports { scope, results, namespace_uid, seen } = stale;
        for key in seen {
            known.entry(key.clone()).or_default();
        }
        // A worker publishes only when it has caught up, so its results may be about an earlier namespace of this name.
        if let Some(checked_uid) = namespace_uid {
            let current = self.world.namespace(&scope.namespace).await;
            let current = current.map_err(|error| Problem::new(Reason::Unavailable, error.to_string()))?;
            if current.is_none_or(|namespace| namespace["metadata"]["uid"] != *checked_uid) {
                return Err(Problem::new(Reason::Unavailable, "the namespace that was audited has been deleted"));
            }
        }
        let mut obsolete: HashSet<_> = known.keys().cloned().collect();
        for shard in shards::of(scope, results) {
            let (keeper, content) = (self.of(&shard.key), Some(shard.fingerprint()));
            obsolete.remove(&shard.key);
            let written = known.entry(shard.key.clone()).or_default();
            if *written != content || !keeper.holds(&shard.key) {
                *written = None;
                keeper.put(shard.report(&scope.namespace)).await?;
                *written = content;
            }
        }
        for key in obsolete {
            self.of(&key).remove(&key).await?;
            known.remove(&key);
        }
        Ok(())
    }
}

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, VERSION, kind))
}

fn definition(kind: &str, scope: &str) -> Value {
    let count = |name| json!({"name": name, "type": "integer", "jsonPath": format!(".summary.{name}")});
    let age = json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"});
    let columns: Value = RESULTS.into_iter().map(count).chain([age]).collect();
    let version = json!({
        "name": VERSION, "served": true, "storage": true,
        "schema": {"openAPIV3Schema": schema()}, "additionalPrinterColumns": columns,
    });
    let names = json!({"kind": kind, "plural": resource(kind).plural});
    json!({"spec": {"group": GROUP, "scope": scope, "names": names, "versions": [version]}})
}

/// Returns once both kinds are served. They are installed again for as long as the keepers are held. Other tools share
/// the CRDs, so one that another has written is left as it is.
async fn install(account: &Account) -> Vec<Keeper> {
    let mut keepers = Vec::new();
    for (kind, scope) in [(REPORT, "Namespaced"), (CLUSTER_REPORT, "Cluster")] {
        let kept = definitions::shared(format!("{}.{GROUP}", resource(kind).plural));
        let (served, mut is_served) = watch::channel(false);
        let wanted = move |(): &(), live: Option<&Value>| {
            served.send_replace(live.is_some_and(definitions::is_established));
            live.is_none_or(definitions::is_ours_alone).then(|| definition(kind, scope))
        };
        keepers.push(Keeper::spawn(account, kept, watch::channel(()).1, wanted));
        drop(is_served.wait_for(|is| *is).await);
    }
    keepers
}

/// It has the fields that witgate does not write too, since other tools may.
fn schema() -> Value {
    let typed = |name: &str, description: &str| json!({"type": name, "description": description});
    let object =
        |description: &str, properties| json!({"type": "object", "description": description, "properties": properties});
    let list = |description: &str, items| json!({"type": "array", "description": description, "items": items});
    let open = |description: &str| json!({"type": "object", "description": description, "x-kubernetes-preserve-unknown-fields": true});
    let verdict = json!({"type": "string", "description": "How it came out.", "enum": RESULTS});
    let time = json!({"seconds": typed("integer", "Since 1970."), "nanos": typed("integer", "Within that second.")});
    let result = json!({
        "source": typed("string", "The tool that found this."),
        "policy": typed("string", "The policy's name."),
        "rule": typed("string", "A part of the policy."),
        "category": typed("string", "A group of policies. For witgate, the policy's kind."),
        "severity": {"type": "string", "description": "How much it matters.", "enum": ["critical", "high", "medium", "low", "info"]},
        "timestamp": object("When it was found.", time),
        "result": verdict,
        "scored": typed("boolean", "Whether it counts towards a score."),
        "resources": list("The objects that it is about.", open("A reference to an object.")),
        "resourceSelector": open("Selects the objects that it is about by their labels."),
        "message": typed("string", "What the policy said."),
        "properties": {"type": "object", "description": "Further facts. For witgate, action, waiver and controller.", "additionalProperties": {"type": "string"}},
    });
    let counts = RESULTS.into_iter().map(|name| (name, typed("integer", &format!("Results that say {name}."))));
    let limits = json!({
        "maxResults": typed("integer", "The most results that the report holds."),
        "statusFilter": list("The only sorts of result that the report holds.", verdict.clone()),
    });
    let fields = json!({
        "source": typed("string", "The tool that wrote the report."),
        "scope": open("A reference to the object that all results are about."),
        "scopeSelector": open("Selects the objects that all results are about by their labels."),
        "configuration": object("How the report was made.", json!({"limits": object("What it leaves out.", limits)})),
        "summary": object("How many results there are of each sort.", counts.collect()),
        "results": list("What was found.", object("One policy's word on some objects.", result)),
    });
    object("What policies say of objects that exist.", fields)
}
