//! Keeps a cluster's policies in force.
//!
//! `Admission` follows policies and waivers and hands each new set of them to the webhook. It also guards witgate's
//! own kinds when they are written, and logs decisions and keeps them for `witgate decisions`.
//!
//! - A policy that should be in force and is not fails under its action. It never passes as an allow.
//! - A broken update leaves the last good revision in force. The status holds that revision, so it outlives a restart.
//! - `Ready` is written only once the API server's webhook rules cover the policy, and is withdrawn when they
//!   stop doing so or a watch that the policy rests on stays broken.
//! - Each policy loads on its own, so no tenant waits for another.
//! - What a tenant can read holds no Secret data and nothing from another namespace, nor from an earlier one
//!   of the same name.

mod baselines;
mod coverage;
pub mod decisions;
pub mod guard;
mod observer;
mod policies;
mod reporter;
mod waivers;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    future::ready,
    pin::pin,
    sync::Arc,
};

pub use coverage::{Coverage, Covered, Obstacle, Obstacles, known_kinds};
pub(crate) use coverage::{Dependents, Narrowed, StaleWatch};
use decisions::{DecisionLog, Followers, RecentDecisions, ReplicaRoute};
use futures::StreamExt;
use guard::route;
use k8s_openapi::api::core::v1::Namespace;
use parking_lot::{Mutex, RwLock};
pub use reporter::{Reporter, Reporters};
use tokio::sync::watch;
use witgate_api::model::{Id, Owner};
use witgate_cluster::{Change, Key};
use witgate_evaluate::{Requirement, TenantRules, World};
use witgate_webhook::{Admitter, Route};

use crate::{LogWriter, Services};

/// How far this replica has come. It only moves forward. The text says what it waits for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// The policies are not known, so the webhook must not answer and no rules may be derived.
    Starting(String),
    /// Every policy is in the set, though some only fail in their own name until they have loaded.
    Serving(String),
    /// The cluster's policies have loaded, and so have the tenants', but for any that are slow.
    Ready,
}

pub(crate) struct Admission {
    services: Services,
    tenant_rules: Arc<TenantRules>,
    progress: watch::Sender<Progress>,
    /// The owners whose requests should wait for a load.
    behind: watch::Sender<HashSet<Owner>>,
    policy_info: RwLock<HashMap<Id, Arc<observer::PolicyInfo>>>,
    quotas: guard::Quotas,
    baselines: baselines::Baselines,
    /// The required templates, by name.
    requirements: RwLock<BTreeMap<String, Arc<Requirement>>>,
    decision_log: DecisionLog,
    decisions: Mutex<RecentDecisions>,
    followers: Followers,
}

impl Admission {
    pub(crate) fn new(services: Services, log: Option<LogWriter>) -> Arc<Self> {
        Arc::new(Self {
            tenant_rules: Arc::new(services.options.tenant_rules()),
            decision_log: DecisionLog::new(&services.options.pod_name, services.evaluator.clone(), log),
            services,
            progress: watch::Sender::new(Progress::Starting("the list of policies".to_owned())),
            behind: watch::Sender::default(),
            policy_info: RwLock::default(),
            quotas: guard::Quotas::default(),
            baselines: baselines::Baselines::default(),
            requirements: RwLock::default(),
            decisions: Mutex::default(),
            followers: Followers::default(),
        })
    }

    /// The owners that have a policy which is still loading after a restart.
    pub(crate) fn loading(&self) -> watch::Receiver<HashSet<Owner>> {
        self.behind.subscribe()
    }

    pub(crate) fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }

    /// The paths that admission adds to the webhook server.
    pub(crate) fn routes(self: &Arc<Self>) -> Vec<Arc<dyn Route>> {
        let [for_kinds, for_namespaces, for_queries] = std::array::from_fn(|_| self.clone());
        vec![
            route("/guard", &self.services, move |request| guard::check_write(for_kinds.clone(), request)),
            route("/guard/required", &self.services, move |request| {
                ready(guard::check_namespace(&for_namespaces, &request))
            }),
            route("/decisions", &self.services, move |request| decisions::answer_query(for_queries.clone(), request)),
            Arc::new(ReplicaRoute(self.clone())),
        ]
    }

    /// Runs for ever.
    pub(crate) async fn run(self: Arc<Self>, admitter: Admitter) {
        tokio::join!(
            policies::run(&self, admitter.clone()),
            self.quotas.run(&self.services.cluster),
            self.forget_deleted_namespaces(&admitter)
        );
    }

    /// As the lease holder, keeps the ViolationBaselines. Runs for ever.
    pub(crate) async fn keep_baselines(self: Arc<Self>, admitter: Admitter, world: Arc<dyn World>) {
        self.baselines.run(&self.services, &admitter, &*world).await;
    }

    /// Drops what is kept for a deleted namespace, since its name may pass to another owner. Runs for ever.
    async fn forget_deleted_namespaces(&self, admitter: &Admitter) {
        let mut changes = pin!(self.services.cluster.watch::<Namespace>());
        let mut uids = HashMap::new();
        while let Some(change) = changes.next().await {
            let (name, uid) = match change {
                Change::Put(namespace) => (Key::of(&namespace.metadata).name, namespace.metadata.uid),
                Change::Unreadable { metadata, .. } => (Key::of(&metadata).name, metadata.uid),
                Change::Delete(key) => (key.name, None),
                Change::Synced => continue,
            };
            let earlier = match &uid {
                Some(uid) => uids.insert(name.clone(), uid.clone()),
                None => uids.remove(&name),
            };
            // A watch that has missed a deletion shows only that the name has another UID.
            if let Some(ended) = earlier.filter(|earlier| Some(earlier) != uid.as_ref()) {
                self.decisions.lock().forget_namespace(ended);
                admitter.forget_tenant(&name);
                self.services.events.forget_namespace(&name);
            }
        }
    }
}
