//! Where workers publish their results, and writers find what to write.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use itertools::Itertools;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use witgate_api::{
    model::{Id, Owner},
    resources::AuditCounts,
};
use witgate_evaluate::LoadedPolicy;
use witgate_reconcile::ObjectKey;

use super::{
    plan::Plan,
    result::{AuditResult, AuditedObject, NamespaceResults, ResultsByNamespace},
};

/// One owner's results in one namespace, which have their own Reports.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ReportScope {
    pub(crate) owner: Owner,
    pub(crate) namespace: String,
}

/// All that one owner's policies say, at a moment when its worker had caught up.
pub struct AuditResults {
    pub(crate) plan: Arc<Plan>,
    pub(crate) by_namespace: ResultsByNamespace,
    /// The UIDs that the namespaces had when their objects were checked.
    pub(crate) namespace_uids: HashMap<String, String>,
    pub(crate) objects: usize,
    /// Of each policy that audits some kind.
    pub(crate) counts: BTreeMap<Arc<Id>, AuditCounts>,
    /// When the last round began.
    pub round: SystemTime,
    /// When the work that led to these results began.
    pub started: SystemTime,
    pub(crate) took: Duration,
}

impl AuditResults {
    /// `None` if the policy was not audited.
    pub fn policy(&self, id: &Id) -> Option<&LoadedPolicy> {
        self.plan.members.get(id).map(|member| &*member.loaded)
    }

    /// Whether they are those of this very revision.
    pub(crate) fn is_of(&self, policy: &Arc<LoadedPolicy>) -> bool {
        self.plan.members.get(policy.id()).is_some_and(|member| Arc::ptr_eq(&member.loaded, policy))
    }

    /// Every result with its namespace and its object.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &AuditedObject, &AuditResult)> {
        let namespaces = self.by_namespace.iter();
        let objects = namespaces.flat_map(|(name, objects)| objects.iter().map(move |audited| (&**name, &**audited)));
        objects.flat_map(|(namespace, audited)| audited.results.iter().map(move |result| (namespace, audited, result)))
    }
}

/// A scope whose Reports may be wrong.
pub(crate) struct StaleReports {
    pub(crate) scope: ReportScope,
    pub(crate) results: NamespaceResults,
    pub(crate) namespace_uid: Option<String>,
    /// The Reports of this scope that have been seen.
    pub(crate) seen: HashSet<ObjectKey>,
}

#[derive(Default)]
pub(crate) struct ResultStore {
    state: Mutex<State>,
    /// Wakes the writer of Reports.
    pub(crate) wake: Notify,
    pub(crate) of_cluster: watch::Sender<Option<Arc<AuditResults>>>,
}

#[derive(Default)]
struct State {
    /// None until it is known who has policies. An owner has no results before it has caught up.
    owners: Option<HashMap<Owner, Option<Arc<AuditResults>>>>,
    /// The scopes whose Reports may be wrong, each with Reports of it that have been seen.
    stale: HashMap<ReportScope, HashSet<ObjectKey>>,
    /// The scopes whose Reports are known to lag behind their results.
    unwritten: HashSet<ReportScope>,
}

impl ResultStore {
    /// Any other owner has no results.
    pub(crate) fn set_owners(&self, owners: impl Iterator<Item = Owner>) {
        let mut state = self.state.lock();
        let mut before = state.owners.take().unwrap_or_default();
        state.owners = Some(owners.map(|owner| (owner.clone(), before.remove(&owner).flatten())).collect());
        for (owner, published) in before {
            state.mark_all_stale(&owner, published.iter().flat_map(|published| published.by_namespace.keys()));
        }
        self.wake.notify_one();
    }

    /// Says whether a policy may have other counts than before.
    pub(crate) fn publish(&self, owner: &Owner, published: AuditResults, changed: &HashSet<String>) -> bool {
        let published = Arc::new(published);
        let mut state = self.state.lock();
        let Some(latest) = state.owners.as_mut().and_then(|owners| owners.get_mut(owner)) else { return false };
        let is_same =
            |old: Arc<AuditResults>| Arc::ptr_eq(&old.plan, &published.plan) && old.counts == published.counts;
        let has_new_counts = !latest.replace(published.clone()).is_some_and(is_same);
        state.mark_all_stale(owner, changed.iter());
        if *owner == Owner::Cluster {
            self.of_cluster.send_replace(Some(published));
        }
        self.wake.notify_one();
        has_new_counts
    }

    pub(crate) fn results_of(&self, owner: &Owner) -> Option<Arc<AuditResults>> {
        self.state.lock().owners.as_ref()?.get(owner)?.clone()
    }

    pub(crate) fn all_results(&self) -> BTreeMap<Owner, Arc<AuditResults>> {
        let state = self.state.lock();
        state.owners.iter().flatten().filter_map(|(owner, results)| Some((owner.clone(), results.clone()?))).collect()
    }

    /// Notes how the work on a scope from [`Self::take`] has ended.
    pub(crate) fn finish(&self, scope: &ReportScope, is_written: bool) {
        let mut state = self.state.lock();
        if !is_written {
            state.unwritten.insert(scope.clone());
        } else if !state.stale.contains_key(scope) {
            state.unwritten.remove(scope);
        }
    }

    /// The namespaces whose Reports lag behind their results, in order.
    pub(crate) fn unwritten(&self) -> Vec<String> {
        self.state.lock().unwritten.iter().map(|scope| &scope.namespace).sorted().dedup().cloned().collect()
    }

    pub(crate) fn mark_stale(&self, scope: ReportScope, seen: Option<ObjectKey>) {
        self.state.lock().stale.entry(scope).or_default().extend(seen);
        self.wake.notify_one();
    }

    /// A stale scope whose results are known, and that the caller is free to work on.
    pub(crate) fn take(&self, is_free: impl Fn(&ReportScope) -> bool) -> Option<StaleReports> {
        let mut state = self.state.lock();
        let owners = state.owners.as_ref()?;
        let is_known = |scope: &ReportScope| !matches!(owners.get(&scope.owner), Some(None));
        let scope = state.stale.keys().find(|scope| is_free(scope) && is_known(scope))?.clone();
        let published = owners.get(&scope.owner).and_then(Option::as_ref);
        let results = published.and_then(|published| published.by_namespace.get(&scope.namespace)).cloned();
        let namespace_uid = published.and_then(|published| published.namespace_uids.get(&scope.namespace)).cloned();
        let seen = state.stale.remove(&scope)?;
        Some(StaleReports { scope, results: results.unwrap_or_default(), namespace_uid, seen })
    }
}

impl State {
    fn mark_all_stale<'a>(&mut self, owner: &Owner, namespaces: impl Iterator<Item = &'a String>) {
        for namespace in namespaces {
            let scope = ReportScope { owner: owner.clone(), namespace: namespace.clone() };
            self.unwritten.insert(scope.clone());
            self.stale.entry(scope).or_default();
        }
    }
}
