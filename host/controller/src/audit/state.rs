//! What the rest of the controller sees of audit, and what the lease holder tells `witgate report` of it.

use std::{
    collections::BTreeMap,
    future::pending,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use futures::{Stream, stream};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use witgate_api::{LEASE_AUDIT, model::Owner, resources::AuditCounts};
use witgate_evaluate::LoadedPolicy;

use super::{AuditResults, Context, plan::Member};
use crate::{
    Options,
    lease::{is_held, is_recent},
};

/// Results are out of date once a round is this late.
const OVERDUE: Duration = Duration::from_secs(120);
/// The Lease is written every few seconds, and must stay small.
const MOST_LISTED: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Off,
    NoReports,
    /// The cluster's policies have objects to check before their results are whole.
    Checking,
    Current,
    /// No replica holds the lease.
    Stopped,
}

/// How far the Reports can be trusted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AuditState {
    pub phase: Phase,
    time: Timestamp,
    /// The namespaces whose Reports lag behind their results. An empty name stands for cluster-scoped objects.
    pub unwritten: Vec<String>,
    /// Whether there are too many of those to list.
    pub has_more_unwritten: bool,
    /// The namespaced kinds that the cluster's policies match and audit cannot read. Their errors are in a ClusterReport.
    pub unread_kinds: Vec<String>,
}

impl AuditState {
    fn new(phase: Phase) -> Self {
        Self {
            phase,
            time: Timestamp::now(),
            unwritten: Vec::new(),
            has_more_unwritten: false,
            unread_kinds: Vec::new(),
        }
    }

    /// None if the holder does not say, as release 0.1.0 does not.
    pub fn of_lease(lease: Option<&Lease>) -> Option<Self> {
        let Some(lease) = lease.filter(|lease| is_held(lease)) else { return Some(Self::new(Phase::Stopped)) };
        serde_json::from_str(lease.annotations().get(LEASE_AUDIT)?).ok().filter(|state: &Self| is_recent(state.time))
    }

    /// What concerns one namespace. It names no other.
    #[must_use]
    pub fn within(mut self, namespace: &str) -> Self {
        self.unwritten.retain(|name| name == namespace);
        self
    }
}

/// Empty unless this replica is auditing.
#[derive(Default)]
pub(crate) struct AuditView(watch::Sender<Weak<Context>>);

impl AuditView {
    pub(super) fn show(&self, context: Option<&Arc<Context>>) {
        self.0.send_replace(context.map(Arc::downgrade).unwrap_or_default());
    }

    pub(super) fn note_new_counts(&self) {
        self.0.send_modify(|_| {});
    }

    fn context(&self) -> Option<Arc<Context>> {
        self.0.borrow().upgrade()
    }

    /// Yields whenever [`Self::counts`] may have changed.
    pub(crate) fn changes(&self) -> impl Stream<Item = ()> + use<> {
        stream::unfold(self.0.subscribe(), |mut seen| async { seen.changed().await.ok().map(|()| ((), seen)) })
    }

    /// Of the owners that have caught up.
    pub(super) fn results(&self) -> BTreeMap<Owner, Arc<AuditResults>> {
        self.context().map(|context| context.store.all_results()).unwrap_or_default()
    }

    /// None until this revision has checked every object. Then it holds None for a policy that audits no kind.
    pub(crate) fn counts(&self, policy: &Arc<LoadedPolicy>) -> Option<Option<AuditCounts>> {
        let results = self.context()?.store.results_of(&policy.id().owner())?;
        results.is_of(policy).then(|| results.counts.get(policy.id()).copied())
    }

    pub(crate) fn state(&self, options: &Options) -> AuditState {
        match self.context() {
            _ if options.audit_interval.is_zero() => AuditState::new(Phase::Off),
            _ if options.no_reports => AuditState::new(Phase::NoReports),
            Some(context) if !context.is_checking() => {
                // Read second, since new results come with the Reports that they leave to write.
                let mut unwritten = context.store.unwritten();
                let has_more_unwritten = unwritten.len() > MOST_LISTED;
                unwritten.truncate(MOST_LISTED);
                let unread_kinds =
                    context.store.results_of(&Owner::Cluster).map(|results| results.unread_kinds()).unwrap_or_default();
                AuditState { unwritten, has_more_unwritten, unread_kinds, ..AuditState::new(Phase::Current) }
            }
            _ => AuditState::new(Phase::Checking),
        }
    }

    /// Ends once a cluster policy is in force that has no results yet, or none under its present waivers.
    pub(crate) async fn until_checking(&self) {
        let Some(context) = self.context() else { return pending().await };
        let mut sets = context.audit.sets.clone();
        while !context.is_checking() && sets.changed().await.is_ok() {}
    }
}

impl AuditResults {
    fn unread_kinds(&self) -> Vec<String> {
        let is_namespaced =
            |kind| self.plan.kinds.iter().any(|watch| watch.served.namespaced && watch.served.api == kind);
        let of_no_namespace = self.by_namespace.get("").into_iter().flat_map(|objects| objects.iter());
        let unread = of_no_namespace.filter(|audited| audited.name.is_empty() && is_namespaced(audited.kind.clone()));
        unread.map(|audited| audited.kind.kind.clone()).take(MOST_LISTED).collect()
    }
}

impl Context {
    fn is_checking(&self) -> bool {
        let Some(results) = self.store.results_of(&Owner::Cluster) else { return true };
        let next_round = results.started + results.took + self.audit.services.options.audit_interval;
        let set = self.audit.sets.borrow().clone().unwrap_or_default();
        let mut of_cluster =
            set.policies().filter(|loaded| loaded.id().namespace.is_none() && loaded.policy().rule().is_none());
        let now = SystemTime::now();
        let is_checked = |loaded: &Arc<LoadedPolicy>| {
            results.plan.members.get(loaded.id()).is_some_and(|member| member.is_same(&Member::new(&set, loaded, now)))
        };
        now > next_round + OVERDUE || !of_cluster.all(is_checked)
    }
}
