//! Why a policy never sees a kind that exists: its owner, its scope or its operations.

use std::collections::BTreeSet;

use witgate_api::{
    model::Policy,
    resources::{KindSelector, Operation, Scope},
};

use super::{
    ClusterFacts, KnownKind, Obstacle,
    kinds::{ANY, KindPattern, Kinds},
};
use crate::{CONNECTIONS, wildcards};

/// What decides whether a policy sees a kind, besides the name of the kind.
pub(super) struct Visibility<'a> {
    pub(super) policy: &'a Policy,
    pub(super) facts: &'a ClusterFacts,
    /// False for a policy that only audits.
    pub(super) is_admitted: bool,
}

impl Visibility<'_> {
    /// For a kind that is spelt right, or may be, and is not on the allow list.
    pub(super) fn refusal_to_tenant(&self, entry: &KindPattern, kinds: &Kinds) -> Option<Obstacle> {
        self.policy.id.namespace.as_ref()?;
        let api_groups = entry.groups.iter().map(|group| (*group).to_owned()).collect();
        let wanted = KindSelector { api_groups, kinds: vec![entry.kind.to_owned()] };
        if !self.facts.tenant_rules.narrow(&[wanted]).is_empty() {
            return None;
        }
        let known = &self.facts.kinds;
        let exists = known.named(entry.kind).any(|kind| entry.has_group(&kind.group));
        let may_exist = || {
            let is_open = entry.groups.iter().any(|group| known.may_lack_kinds_of(Some(group)))
                || (entry.groups.is_empty() && known.may_lack_kinds_of(None));
            is_open || (entry.kind == ANY && known.all().any(|kind| entry.has_group(&kind.group)))
        };
        if !exists && !may_exist() {
            return None;
        }
        let misspelling = if !exists && kinds.has_room() { known.misspelling(&entry.groups, entry.kind) } else { None };
        Some(not_allowed(&entry.name(), entry.kind, misspelling))
    }

    pub(super) fn obstacle(&self, known: &KnownKind, entry: &KindPattern) -> Option<Obstacle> {
        let (policy, kind) = (self.policy, known.kind.as_str());
        let is_tenants = policy.id.namespace.is_some();
        if is_tenants && !self.facts.tenant_rules.kinds.iter().any(|allowed| allowed.covers(&known.group, kind)) {
            return Some(not_allowed(kind, kind, None));
        }
        let problem = match (known.namespaced, policy.matches.scope) {
            (Some(false), _) if is_tenants => {
                format!("{kind} is cluster-scoped, and a WasmPolicy sees only its own namespace")
            }
            _ if is_tenants && known.group == witgate_api::GROUP => {
                "a tenant's policy is never asked about witgate's own kinds".to_owned()
            }
            _ if is_tenants && is_of_subresource(known) => {
                format!("a tenant's policy is never asked about {kind}; name the kind that it acts on")
            }
            (Some(false), Some(Scope::Namespaced)) => format!("{kind} is cluster-scoped; remove spec.match.scope"),
            (Some(true), Some(Scope::Cluster)) => format!("{kind} is namespaced; remove spec.match.scope"),
            _ if !self.is_admitted => return None,
            _ if entry.kind == ANY && wildcards::skips_kind(&known.group, kind) => {
                format!("a wildcard does not cover {kind}; name the kinds")
            }
            _ if known.operations.is_empty() => {
                format!("the API server calls no webhook for {kind}, so at most audit sees it")
            }
            _ => self.missing_operation(known)?,
        };
        Some(Obstacle::new(problem))
    }

    pub(super) fn operations_of(&self, known: &KnownKind) -> BTreeSet<Operation> {
        let mut operations = known.operations.clone();
        let takes_connections = self.policy.conventions.follows_subresources
            && self.policy.matches.operations.contains(&Operation::Connect)
            && known.group.is_empty()
            && CONNECTIONS.iter().any(|(_, parent)| *parent == known.kind);
        if takes_connections {
            operations.insert(Operation::Connect);
        }
        operations
    }

    fn missing_operation(&self, known: &KnownKind) -> Option<String> {
        let (policy, operations) = (self.policy, self.operations_of(known));
        let is_matched = |operation: &&Operation| operation.is_among(&policy.matches.operations);
        if operations.iter().filter(is_matched).any(|operation| operation.is_among(&policy.admission_operations)) {
            return None;
        }
        let names = operations.iter().map(|operation| operation.name()).collect::<Vec<_>>().join(", ");
        let fix = match policy.rule() {
            Some(_) => "a mutator acts on CREATE and UPDATE",
            None => policy.conventions.operations_advice,
        };
        Some(format!("{} comes only with {names}; {fix}", known.kind))
    }
}

fn is_of_subresource(known: &KnownKind) -> bool {
    match (known.group.as_str(), known.kind.as_str()) {
        ("", kind) => CONNECTIONS.iter().any(|(options, _)| *options == kind),
        other => [("autoscaling", "Scale"), ("policy", "Eviction"), ("authentication.k8s.io", "TokenRequest")]
            .contains(&other),
    }
}

fn not_allowed(name: &str, kind: &str, misspelling: Option<String>) -> Obstacle {
    let fix = match CONNECTIONS.iter().find(|(options, _)| *options == kind) {
        Some((_, parent)) => format!("name {parent}, with the operation CONNECT"),
        None if kind == "Scale" => "a policy on a workload judges a rise in its replicas".to_owned(),
        None => "the cluster's administrator lists the kinds in the chart's tenants.kinds".to_owned(),
    };
    let fix = misspelling.unwrap_or(fix);
    Obstacle { reason: "KindNotAllowed", problem: format!("a tenant's policy is never asked about {name}; {fix}") }
}
