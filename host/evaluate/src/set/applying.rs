//! The cluster's policies and the waivers that apply to one namespace, as its tenant may see them.
//!
//! Parameters, selectors, lists of namespaces and a waiver's reason may name other tenants, so none of them is here.

use std::time::SystemTime;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use witgate_api::{
    model::{Id, Point},
    resources::{Action, KindSelector, Operation, Scope, WorkloadRef},
};

use crate::{Glob, KnownKinds, LoadedPolicy, PolicySet, Review, Waiver, glob, matching::candidates};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Applying {
    pub policies: Vec<ApplyingPolicy>,
    pub waivers: Vec<ApplyingWaiver>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ApplyingPolicy {
    #[serde(flatten)]
    pub id: Id,
    /// The strictest action that holds in the namespace now.
    pub action: Action,
    /// When it will begin to deny in the namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deny_from: Option<Timestamp>,
    #[serde(default)]
    pub allows_existing_violations: bool,
    /// Whether its code is not loaded, so that it fails on all that it matches.
    #[serde(default)]
    pub is_broken: bool,
    pub mutates: bool,
    /// Empty for all kinds.
    pub kinds: Vec<KindSelector>,
    pub operations: Vec<Operation>,
    /// Whether it also selects objects by their labels or names.
    pub only_some_objects: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ApplyingWaiver {
    pub name: String,
    pub policies: Vec<Id>,
    pub expires: Timestamp,
    /// Empty for all objects.
    pub workloads: Vec<WorkloadRef>,
    /// The caller and the namespace's ServiceAccounts, as far as the waiver names them.
    pub users: Vec<String>,
    /// Whether the waiver is only for certain users, who need not be in `users`.
    pub only_some_users: bool,
    #[serde(default)]
    pub only_some_violations: bool,
    /// Its patterns, unless it is for other namespaces too, which they may name.
    #[serde(default)]
    pub messages: Vec<String>,
}

impl PolicySet {
    /// `namespace` is a review of the Namespace, and `caller` is the user who will read the result.
    pub fn applying_to(&self, namespace: &Review, caller: &str, known: &KnownKinds, now: SystemTime) -> Applying {
        let (name, candidates) = (namespace.name(), candidates(namespace));
        let Some(candidate) = candidates.first() else { return Applying::default() };
        let mut policies = Vec::new();
        for group in [&self.cluster, &self.edits] {
            let is_excluded = self.excludes(group, namespace, candidate, Point::Admission);
            let applies = |loaded: &LoadedPolicy| {
                !(is_excluded && loaded.policy().conventions.obeys_exclusions)
                    && loaded.matcher.matches_namespace_name(candidate)
                    && loaded.matcher.matches_namespace_labels(candidate) != Ok(false)
                    && concerns_namespaces(loaded, known)
            };
            let applying = group.policies.iter().filter(|loaded| applies(loaded));
            policies.extend(applying.filter_map(|loaded| ApplyingPolicy::new(loaded, namespace, now)));
        }
        let own = self.tenants.get(name).into_iter().flat_map(|group| &group.policies).map(|loaded| loaded.id());
        let ids = policies.iter().map(|policy| &policy.id).chain(own);
        let named = ids.flat_map(|id| self.waivers_of(id).iter().map(move |waiver| (&waiver.name, (waiver, id))));
        let waivers = named.into_group_map().into_values().filter_map(|uses| {
            let waiver = uses.first().map(|(waiver, _)| waiver).filter(|waiver| now < waiver.expires())?;
            ApplyingWaiver::new(waiver, uses.iter().map(|(_, id)| Id::clone(id)).dedup().collect(), name, caller)
        });
        let waivers = waivers.sorted_by(|one, other| one.name.cmp(&other.name)).collect();
        Applying { policies, waivers }
    }
}

/// Whether it may match a Namespace or an object in one. A policy for Nodes matches whatever its namespaces are.
fn concerns_namespaces(loaded: &LoadedPolicy, known: &KnownKinds) -> bool {
    let matcher = &loaded.matcher;
    let covers_namespaced =
        || known.all().any(|kind| kind.namespaced != Some(false) && matcher.covers(&kind.group, &kind.kind));
    matcher.given.scope != Some(Scope::Namespaced) && matcher.covers("", "Namespace")
        || matcher.given.scope != Some(Scope::Cluster) && covers_namespaced()
}

impl ApplyingPolicy {
    /// None for a policy that only audits.
    fn new(loaded: &LoadedPolicy, namespace: &Review, now: SystemTime) -> Option<Self> {
        let final_action = loaded.final_action_for(namespace);
        let action = loaded.enforcement_at(final_action, now).actions(Point::Admission).next();
        let (policy, given) = (loaded.policy(), &loaded.matcher.given);
        let mut operations = vec![Operation::Create, Operation::Update, Operation::Delete, Operation::Connect];
        operations.retain(|one| one.is_among(&given.operations) && one.is_among(&policy.admission_operations));
        Some(Self {
            id: policy.id.clone(),
            action: action.filter(|_| !operations.is_empty())?,
            deny_from: policy.rollout.pending_date(now).filter(|_| final_action == Some(Action::Deny)),
            allows_existing_violations: policy.rollout.allows_existing(),
            is_broken: policy.rule().is_none() && loaded.digest().is_empty(),
            mutates: loaded.mutates(),
            kinds: given.kinds.clone(),
            operations,
            only_some_objects: given.name.is_some() || loaded.matcher.labels.iter().cloned().flatten().count() > 0,
        })
    }
}

impl ApplyingWaiver {
    /// None if no part of the waiver is the namespace's.
    fn new(waiver: &Waiver, policies: Vec<Id>, namespace: &str, caller: &str) -> Option<Self> {
        let workloads = waiver.workloads.iter().filter(|workload| glob::matches(&workload.namespace, namespace));
        let workloads = workloads.map(|own| WorkloadRef { namespace: namespace.to_owned(), ..own.clone() });
        let workloads = workloads.collect_vec();
        let prefix = format!("system:serviceaccount:{namespace}:");
        let all_accounts = format!("{prefix}*");
        let own_users = |pattern: &String| {
            let accounts = match pattern.starts_with(&prefix) {
                true => Some(pattern.clone()),
                false => glob::includes(pattern, &all_accounts).then(|| all_accounts.clone()),
            };
            accounts.into_iter().chain(glob::matches(pattern, caller).then(|| caller.to_owned()))
        };
        let users = waiver.users.iter().flat_map(own_users).unique().collect_vec();
        // A waiver that names only other people is theirs, although it would cover them here too.
        let is_for_others = waiver.namespaces.is_empty() && waiver.workloads.is_empty() && users.is_empty();
        let applies = (waiver.namespaces.is_empty() || Glob::any_matches(&waiver.namespaces, namespace))
            && waiver.workloads.is_empty() == workloads.is_empty()
            && !is_for_others;
        let is_only_here = waiver.namespaces == [namespace]
            || !waiver.workloads.is_empty() && waiver.workloads.iter().all(|workload| workload.namespace == namespace);
        applies.then(|| Self {
            name: waiver.name.clone(),
            policies,
            expires: Timestamp::try_from(waiver.expires()).unwrap_or(Timestamp::MAX),
            workloads,
            users,
            only_some_users: !waiver.users.is_empty(),
            only_some_violations: !waiver.is_whole(),
            messages: waiver.messages.iter().filter(|_| is_only_here).map(|pattern| pattern.given.clone()).collect(),
        })
    }
}
