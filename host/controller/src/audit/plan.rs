//! What one owner's worker is to do.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use kube::api::ApiResource;
use witgate_api::{
    model::{Id, Owner, Rule},
    resources::KindSelector,
};
use witgate_evaluate::{LoadedPolicy, PolicySet, Waiver, wildcards};

use super::kinds::KindWatch;

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) members: BTreeMap<Arc<Id>, Member>,
    /// The expansions, and what mutates their children. Any verdict may follow from them.
    expanders: Vec<Arc<LoadedPolicy>>,
    /// Holds only the members and the expanders.
    set: PolicySet,
    pub(crate) kinds: Vec<Arc<KindWatch>>,
}

/// A policy whose findings are the owner's results.
pub(crate) struct Member {
    pub(crate) loaded: Arc<LoadedPolicy>,
    /// The waivers that have not expired.
    waivers: Vec<Waiver>,
    kinds: Vec<KindSelector>,
}

impl Member {
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.loaded, &other.loaded) && self.waivers == other.waivers
    }

    pub(crate) fn asks_for(&self, kind: &ApiResource) -> bool {
        self.kinds.iter().any(|selector| wildcards::selects(selector, &kind.group, &kind.kind))
    }

    /// A rule asks for no kind, but can fail on any.
    pub(crate) fn concerns(&self, kind: &ApiResource) -> bool {
        self.asks_for(kind) || self.loaded.policy().rule().is_some()
    }
}

/// The plans of all who have policies, and always the cluster's. They have no watches yet.
pub(crate) fn draft(set: &PolicySet, now: SystemTime) -> BTreeMap<Owner, Plan> {
    let is_expansion = |loaded: &LoadedPolicy| matches!(loaded.policy().rule(), Some(Rule::Expansion(_)));
    let expands = set.policies().any(|loaded| is_expansion(loaded));
    let affects_expansion = |loaded: &&Arc<LoadedPolicy>| expands && (loaded.mutates() || is_expansion(loaded));
    let mut owners = BTreeMap::from([(Owner::Cluster, Vec::new())]);
    for loaded in set.policies().filter(|loaded| expands || loaded.policy().rule().is_none()) {
        owners.entry(loaded.id().owner()).or_default().push(loaded);
    }
    let of_cluster: Vec<_> =
        owners.get(&Owner::Cluster).into_iter().flatten().copied().filter(affects_expansion).collect();
    let plan = |(owner, policies): (Owner, Vec<&Arc<LoadedPolicy>>)| {
        let borrowed = if owner == Owner::Cluster { &[][..] } else { &of_cluster[..] };
        let all = || policies.iter().chain(borrowed).copied();
        let member = |loaded: &&Arc<LoadedPolicy>| {
            let waivers = set.waivers_of(loaded.id()).iter().filter(|waiver| now < waiver.expires()).cloned().collect();
            let member = Member { loaded: Arc::clone(loaded), waivers, kinds: set.audited_kinds(loaded) };
            (Arc::new(loaded.id().clone()), member)
        };
        let members = policies.iter().map(member).collect();
        let expanders = all().filter(affects_expansion).cloned().collect();
        (owner, Plan { members, expanders, set: set.with_only(all().cloned()), kinds: Vec::new() })
    };
    owners.into_iter().map(plan).collect()
}

impl Plan {
    pub(crate) fn is_idle(&self) -> bool {
        self.members.values().all(|member| member.kinds.is_empty())
    }

    pub(crate) fn asks_for(&self, kind: &ApiResource) -> bool {
        self.members.values().any(|member| member.asks_for(kind))
    }

    /// Whether a policy that both have sees the same objects under both.
    pub(crate) fn has_inputs_of(&self, other: &Self) -> bool {
        self.expanders.iter().map(Arc::as_ptr).eq(other.expanders.iter().map(Arc::as_ptr))
            && self.set.exclusions().audit == other.set.exclusions().audit
    }

    pub(crate) fn has_policies_of(&self, other: &Self) -> bool {
        self.has_inputs_of(other)
            && self.members.len() == other.members.len()
            && self.members.values().zip(other.members.values()).all(|(left, right)| left.is_same(right))
    }

    /// A set that checks by the chosen members. The expanders are in it too, chosen or not.
    pub(crate) fn set_of(&self, is_chosen: impl Fn(&Id) -> bool) -> PolicySet {
        let is_expander =
            |loaded: &Arc<LoadedPolicy>| self.expanders.iter().any(|expander| Arc::ptr_eq(expander, loaded));
        self.set.with_only(self.set.policies().filter(|loaded| is_chosen(loaded.id()) || is_expander(loaded)).cloned())
    }
}
