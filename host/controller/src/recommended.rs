//! Writes the chart's recommended policies. Helm cannot: at the first install their kind is unknown and the guard is down.
//!
//! For each policy the chart installs a ClusterRole. It holds the spec, lets the controller write that one name, and
//! becomes the policy's owner. So Kubernetes deletes the policy with its role, and nothing here deletes anything.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, ListParams},
};
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use witgate_api::resources::ClusterWasmPolicy;
use witgate_cluster::{Account, Target, Watch, tasks};
use witgate_reconcile::{FixedObject, Keeper, KeeperState, Problem, Reason};
use witgate_semantics::kubernetes::{items, text};

use crate::{health::Health, publish};

/// Marks the roles, and their policies.
const LABEL: &str = "witgate.dev/recommended";
const SPEC: &str = "witgate.dev/policy-spec";
/// A role's name is its policy's after this.
const ROLE_PREFIX: &str = "witgate-";
/// How often the keepers' states are read, which takes no request.
const PERIOD: Duration = Duration::from_millis(500);

#[derive(Clone, PartialEq)]
struct Role {
    name: String,
    uid: String,
    spec: Value,
}

impl Role {
    /// None for one that is being deleted, which waits for its policy to go.
    fn parse(json: &str) -> Option<Self> {
        let metadata = &json.parse::<Value>().ok()?["metadata"];
        let spec = text(&metadata["annotations"][SPEC]).parse().unwrap_or_default();
        let role = Self { name: text(&metadata["name"]).to_owned(), uid: text(&metadata["uid"]).to_owned(), spec };
        metadata["deletionTimestamp"].is_null().then_some(role)
    }

    fn owns(&self, policy: &Value) -> bool {
        items(&policy["metadata"]["ownerReferences"]).any(|owner| owner["uid"] == self.uid)
    }

    fn policy(&self) -> Value {
        let Self { name, uid, spec } = self;
        let owner =
            json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "name": name, "uid": uid});
        json!({"metadata": {"labels": {LABEL: "true"}, "ownerReferences": [owner]}, "spec": spec})
    }
}

struct KeptPolicy {
    role: watch::Sender<Role>,
    keeper: Keeper,
    /// Whether the name is that of someone else's policy.
    is_taken: Arc<AtomicBool>,
    reported: Option<Problem>,
}

impl KeptPolicy {
    fn new(account: &Account, name: &str, role: Role) -> Self {
        let (role, is_taken) = (watch::Sender::new(role), Arc::<AtomicBool>::default());
        let resource = ApiResource::erase::<ClusterWasmPolicy>(&());
        let object =
            FixedObject { resource, namespace: None, name: name.to_owned(), create: true, retained_fields: None };
        let found_taken = is_taken.clone();
        let keeper = Keeper::spawn(account, object, role.subscribe(), move |role: &Role, live| {
            let is_ours = live.is_none_or(|policy| role.owns(policy));
            found_taken.store(!is_ours, Relaxed);
            is_ours.then(|| role.policy())
        });
        Self { role, keeper, is_taken, reported: None }
    }

    fn problem(&self) -> Option<Problem> {
        if self.is_taken.load(Relaxed) {
            let message = "a policy that is not the chart's has this name, and stays as it is; delete it, or change \
                the chart's `recommended.policies`";
            return Some(Problem::new(Reason::AlreadyExists, message));
        }
        match &*self.keeper.state().borrow() {
            KeeperState::InPlace => None,
            KeeperState::Failed(problem) => Some(problem.clone()),
            KeeperState::Idle | KeeperState::Absent => {
                Some(Problem::new(Reason::Unavailable, "it is about to be written"))
            }
        }
    }
}

/// The names of the recommended policies that are absent or not `Ready`. The Lease tells of them only after a while.
pub async fn not_in_force(client: &Client) -> kube::Result<Vec<String>> {
    let labelled = ListParams::default().labels(LABEL);
    let roles = Api::<ClusterRole>::all(client.clone()).list_metadata(&labelled).await?;
    let policies = Api::<ClusterWasmPolicy>::all(client.clone()).list(&labelled).await?;
    let is_ready = |policy: &&ClusterWasmPolicy| {
        policy.status.iter().flat_map(|status| &status.conditions).any(|one| {
            one.type_ == "Ready" && one.status == "True" && one.observed_generation == policy.metadata.generation
        })
    };
    let ready: Vec<_> = policies.iter().filter(is_ready).map(ResourceExt::name_any).collect();
    let wanted = roles.iter().filter(|role| role.metadata.deletion_timestamp.is_none());
    let names = wanted.filter_map(|role| role.metadata.name.as_deref()?.strip_prefix(ROLE_PREFIX).map(str::to_owned));
    Ok(names.filter(|name| !ready.contains(name)).collect())
}

/// Runs for ever.
pub(crate) async fn run(health: Arc<Health>) {
    loop {
        tasks::while_leading(&health.services.leader, keep(&health)).await;
        health.findings.lock().unwritten = None;
    }
}

async fn keep(health: &Health) {
    let services = &health.services;
    let account = services.cluster.account();
    let changed = Arc::new(Notify::new());
    let notify = changed.clone();
    let all = Target::new(&ApiResource::erase::<ClusterRole>(&()), None);
    let target = Target { labels: Some(LABEL), metadata_only: true, ..all };
    let roles = Watch::spawn(account, target, Role::parse, move |_| notify.notify_one());
    let mut kept: BTreeMap<String, KeptPolicy> = BTreeMap::new();
    loop {
        let named = |role: Role| Some((role.name.strip_prefix(ROLE_PREFIX)?.to_owned(), role));
        let wanted: BTreeMap<_, _> = roles.values().into_iter().flatten().filter_map(named).collect();
        kept.retain(|name, _| wanted.contains_key(name));
        let mut lines = Vec::new();
        for (name, role) in wanted {
            let policy = kept.entry(name.clone()).or_insert_with(|| KeptPolicy::new(account, &name, role.clone()));
            publish(&policy.role, role);
            let problem = policy.problem();
            if let Some(Problem { reason, message, .. }) = &problem {
                let line = format!("cannot write the ClusterWasmPolicy {name}: {}", message.replace('\n', " "));
                // The API server quotes a webhook's address when a call fails, and that holds the password.
                if *reason == Reason::Unavailable {
                    lines.push(format!("the ClusterWasmPolicy {name} is not written yet"));
                    continue;
                }
                if problem != policy.reported {
                    services.events.warn_of_installation(&services.namespace, "PolicyNotWritten", line.clone());
                }
                lines.push(line);
            }
            policy.reported = problem;
        }
        health.findings.lock().unwritten = (!lines.is_empty()).then(|| lines.join("\n"));
        tokio::select! {
            () = changed.notified() => {}
            () = sleep(PERIOD), if !kept.is_empty() => {}
        }
    }
}
