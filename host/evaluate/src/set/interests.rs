//! What the API server has to send, and what audit has to read, for the policies of a set.

use std::sync::Arc;

use itertools::Itertools;
use witgate_api::{
    model::{Point, Policy},
    resources::{KindSelector, Operation},
};

use crate::{Lane, LoadedPolicy, PolicySet, Requirement, rules::conflicts, subresource::connections_to};

/// The requests that one policy needs to see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interest {
    /// Never empty. For a tenant, already narrowed to the allow list.
    pub kinds: Vec<KindSelector>,
    /// Never empty, and without `*`.
    pub operations: Vec<Operation>,
    pub scaling: Scaling,
    /// The tenant's namespace.
    pub namespace: Option<String>,
}

/// Which requests to `scale` a policy is sent, besides all of them if it names the kind Scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scaling {
    None,
    /// The requests that raise the replicas of one of its kinds.
    Rises,
    /// All, if a wildcard covers the kind Scale.
    AsKind,
}

impl Interest {
    /// The interest in one operation, and in no request to `scale`.
    pub fn in_one(operation: Operation, kinds: Vec<KindSelector>, namespace: Option<String>) -> Self {
        Self { kinds, operations: vec![operation], scaling: Scaling::None, namespace }
    }
}

impl PolicySet {
    /// What the validating or the mutating webhook entry of `lane` has to be sent, in a stable order.
    pub fn interests(&self, lane: Lane, mutating: bool) -> Vec<Interest> {
        let is_in_lane = |policy: &&Arc<LoadedPolicy>| policy.lane(Point::Admission) == Some(lane);
        let policies = self.policies().filter(is_in_lane).sorted_by_key(|policy| policy.id());
        let of_policies = policies.flat_map(|policy| self.interests_of_policy(policy, mutating));
        of_policies.chain(self.interest_of_requirements(lane, mutating)).collect()
    }

    /// One policy's part of [`Self::interests`].
    pub fn interests_of_policy(&self, policy: &LoadedPolicy, mutating: bool) -> Vec<Interest> {
        let is_asked = if mutating { policy.mutates() } else { policy.validates() };
        let mut interests = if is_asked { self.interests_of(policy, mutating) } else { Vec::new() };
        if !mutating {
            interests.extend(self.interests_in_parents(&interests));
        }
        interests
    }

    /// The required templates' part of [`Self::interests`].
    pub fn interest_of_requirements(&self, lane: Lane, mutating: bool) -> Option<Interest> {
        (mutating && lane == Requirement::LANE && !self.requirements.is_empty()).then(|| {
            let pods = KindSelector { api_groups: vec![String::new()], kinds: vec!["Pod".to_owned()] };
            Interest::in_one(Operation::Create, vec![pods], None)
        })
    }

    /// The kinds of stored object that one of its policies has to be shown. None if it does not audit.
    pub fn audited_kinds(&self, loaded: &LoadedPolicy) -> Vec<KindSelector> {
        let policy = loaded.policy();
        if !policy.is_audited() || !loaded.validates() {
            return Vec::new();
        }
        let direct = [Interest::in_one(Operation::Create, self.kinds_of(policy), policy.id.namespace.clone())];
        self.interests_in_parents(&direct).into_iter().chain(direct).flat_map(|interest| interest.kinds).collect()
    }

    fn kinds_of(&self, policy: &Policy) -> Vec<KindSelector> {
        match &policy.matches.kinds {
            wanted if policy.id.namespace.is_some() => self.rules.narrow(wanted),
            wanted if wanted.is_empty() => vec![KindSelector::default()],
            wanted => wanted.clone(),
        }
    }

    /// Whoever judges Pods must also see the workloads that are expanded into Pods.
    fn interests_in_parents(&self, direct: &[Interest]) -> Vec<Interest> {
        let policies = self.expansions.policies.iter().map(|loaded| loaded.policy());
        let mut implied = Vec::new();
        for policy in policies.clone() {
            let Some(expansion) = policy.expansion() else { continue };
            let parents = &policy.matches.kinds;
            let children = conflicts::descendants(&expansion.child, policies.clone().filter_map(Policy::expansion));
            let covers = |kinds: &KindSelector| children.iter().any(|child| kinds.covers(&child.group, &child.kind));
            for interest in direct.iter().filter(|interest| interest.kinds.iter().any(covers)) {
                let kinds = if interest.namespace.is_some() { self.rules.narrow(parents) } else { parents.clone() };
                if !kinds.is_empty() {
                    implied.push(Interest { kinds, scaling: Scaling::None, ..interest.clone() });
                }
            }
        }
        implied.dedup();
        implied
    }

    fn interests_of(&self, loaded: &LoadedPolicy, mutating: bool) -> Vec<Interest> {
        let policy = loaded.policy();
        let kinds = self.kinds_of(policy);
        let mut operations = vec![Operation::Create, Operation::Update];
        if !mutating {
            operations.extend([Operation::Delete, Operation::Connect]);
        }
        operations.retain(|one| one.is_among(&policy.matches.operations) && one.is_among(&policy.admission_operations));
        if kinds.is_empty() || operations.is_empty() {
            return Vec::new();
        }
        let namespace = policy.id.namespace.clone();
        if !policy.conventions.follows_subresources {
            return vec![Interest { kinds, operations, scaling: Scaling::AsKind, namespace }];
        }
        let scaling = if !mutating && operations.contains(&Operation::Update) { Scaling::Rises } else { Scaling::None };
        let connections = connections_to(&kinds).filter(|_| !mutating && loaded.matcher.lists(Operation::Connect));
        let in_connections =
            connections.map(|kind| Interest::in_one(Operation::Connect, vec![kind], namespace.clone()));
        [Interest { kinds, operations, scaling, namespace }].into_iter().chain(in_connections).collect()
    }
}
