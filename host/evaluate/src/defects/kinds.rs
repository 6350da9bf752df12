//! The entries of a list of kinds that no request can have.
//!
//! An entry is one kind of a selector, with all of that selector's groups. So `{apiGroups: ["", apps], kinds: [Pod,
//! Deployment]}` has two entries, and both are live.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use witgate_api::{
    model::{ObjectType, Policy, Rule, Template},
    resources::{InvalidSpec, KindSelector, Operation, Scope, WorkloadRef},
};
use witgate_semantics::names::{group_of, is_kind, quoted};

use super::{
    ClusterFacts, Entries, KnownKind, KnownKinds, LONGEST_LIST, MISSING_KIND, MOST_WARNINGS, Obstacle,
    known_kinds::group_name,
};
use crate::{CONNECTIONS, wildcards};

const ANY: &str = "*";

struct KindPattern<'a> {
    field: String,
    /// Empty for any.
    groups: Vec<&'a str>,
    kind: &'a str,
    /// Empty for any.
    versions: BTreeSet<&'a str>,
}

impl Entries {
    pub(super) fn of_subjects(template: &Template, known: &KnownKinds) -> Self {
        let (api_version, kind) = (template.for_each.api_version(), template.for_each.kind());
        let versions = api_version.rsplit('/').take(1).collect();
        let entry =
            KindPattern { field: "spec.forEach".to_owned(), groups: vec![group_of(api_version)], kind, versions };
        Self::of_one(&entry, known, |known| {
            let is_hidden = template.id.namespace.is_some() && known.namespaced == Some(false) && kind != "Namespace";
            let problem = || format!("{kind} is cluster-scoped, and a WasmTemplate sees only its own namespace");
            is_hidden.then(|| Obstacle::new(problem()))
        })
    }

    pub(super) fn of_workload(workload: &WorkloadRef, field: &str, known: &KnownKinds) -> Self {
        let Some(kind) = workload.kind.as_deref() else { return Self::default() };
        if kind == ANY {
            let obstacle = Obstacle::new("the kind is compared as it is; leave it out to mean any kind");
            return Self::none_left(format!("{field}.kind"), obstacle);
        }
        let entry = KindPattern { field: format!("{field}.kind"), groups: Vec::new(), kind, versions: BTreeSet::new() };
        Self::of_one(&entry, known, |known| match (known.namespaced?, workload.namespace.trim_matches('*')) {
            (true, _) if workload.namespace.is_empty() => Some(Obstacle::new(format!("{kind} needs its namespace"))),
            (false, name) if !name.is_empty() => {
                Some(Obstacle::new(format!("{kind} is cluster-scoped; write \"\" for its namespace")))
            }
            _ => None,
        })
    }

    fn of_one(entry: &KindPattern, known: &KnownKinds, obstacle: impl Fn(&KnownKind) -> Option<Obstacle>) -> Self {
        let mut kinds = Self::default();
        kinds.examine(entry, known, obstacle);
        Self { is_none_left: !kinds.dead.is_empty(), ..kinds }
    }

    /// The kinds that `entry` can match, which are none if it is dead. None if it may match some that are not known.
    fn examine<'a>(
        &mut self,
        entry: &KindPattern,
        known: &'a KnownKinds,
        obstacle: impl Fn(&KnownKind) -> Option<Obstacle>,
    ) -> Option<Vec<&'a KnownKind>> {
        let is_wildcard = entry.kind == ANY && entry.versions.is_empty();
        let mut found: Vec<_> = if is_wildcard { known.all().collect() } else { known.named(entry.kind).collect() };
        found.retain(|kind| entry.has_group(&kind.group));
        let may_hide_it = |group: &&str| {
            known.may_lack_kinds_of(Some(group)) && (is_wildcard || found.iter().all(|kind| kind.group != *group))
        };
        let is_open = match entry.groups.as_slice() {
            _ if !is_wildcard && !is_kind(entry.kind) => false,
            [] => known.may_lack_kinds_of(None) && (is_wildcard || found.is_empty()),
            groups => groups.iter().any(may_hide_it),
        };
        if is_open {
            if found.is_empty()
                && !is_wildcard
                && self.has_room()
                && let Some(fix) = known.misspelling(&entry.groups, entry.kind)
            {
                self.doubts.push(InvalidSpec::new(&entry.field, format!("{} is not known; {fix}", entry.name())));
            }
            return None;
        }
        let obstacle = |kind: &KnownKind| entry.missing_version(kind).or_else(|| obstacle(kind));
        let live: Vec<_> = found.iter().copied().filter(|kind| obstacle(kind).is_none()).collect();
        if !live.is_empty() {
            return Some(live);
        }
        let cause = found.first().and_then(|kind| obstacle(kind));
        let cause = cause.unwrap_or_else(|| Obstacle { reason: MISSING_KIND, problem: self.absence(entry, known) });
        self.add_dead(entry, cause)
    }

    fn add_dead<'a>(&mut self, entry: &KindPattern, cause: Obstacle) -> Option<Vec<&'a KnownKind>> {
        self.dead.push((entry.field.clone(), cause));
        Some(Vec::new())
    }

    /// Looking for the kind that was meant is the costly part, so it ends with the warnings that are shown.
    fn has_room(&self) -> bool {
        self.dead.len() + self.doubts.len() < MOST_WARNINGS
    }

    fn absence(&self, entry: &KindPattern, known: &KnownKinds) -> String {
        let fix = match (entry.kind, entry.groups.as_slice()) {
            _ if !self.has_room() => return String::new(),
            (kind, groups) if !entry.versions.is_empty() && (kind == ANY || groups.contains(&ANY)) => {
                "applyTo takes no *, so name each group, version and kind".to_owned()
            }
            (ANY, groups) => match groups.first().and_then(|group| known.group_like(group)) {
                Some(group) => format!("did you mean {}?", group_name(group)),
                None => "check the spelling, or install its CRDs".to_owned(),
            },
            (kind, groups) => known.advice(groups, kind),
        };
        format!("{} is not served; {fix}", entry.name())
    }
}

impl KindPattern<'_> {
    fn has_group(&self, group: &str) -> bool {
        self.groups.is_empty() || self.groups.contains(&group)
    }

    /// Such as `Deployment in the group batch`.
    fn name(&self) -> String {
        let kind = if is_kind(self.kind) { self.kind.to_owned() } else { quoted(self.kind) };
        let groups = match self.groups.as_slice() {
            [] if self.kind == ANY => return "any kind".to_owned(),
            [] => return kind,
            [""] => "the core group".to_owned(),
            [group] => group_name(group),
            [first, second] => format!("the groups {} and {}", quoted(first), quoted(second)),
            _ => "these groups".to_owned(),
        };
        if self.kind == ANY && self.versions.is_empty() { groups } else { format!("{kind} in {groups}") }
    }

    fn missing_version(&self, kind: &KnownKind) -> Option<Obstacle> {
        let is_served = |version: &&str| kind.versions.contains(*version);
        let given =
            self.versions.first().filter(|_| !kind.versions.is_empty() && !self.versions.iter().any(is_served))?;
        let served = kind.versions.iter().join(" or ");
        let problem = format!("{} has no version {}; write {served}", kind.kind, quoted(given));
        Some(Obstacle { reason: MISSING_KIND, problem })
    }
}

/// No entry stands for every kind. That is also the result where there are too many to examine.
fn entries_of_selectors(selectors: &[KindSelector]) -> Vec<KindPattern<'_>> {
    let size = |selector: &KindSelector| 1 + selector.api_groups.len() + selector.kinds.len();
    if selectors.iter().map(size).sum::<usize>() > LONGEST_LIST {
        return Vec::new();
    }
    let mut entries = Vec::<KindPattern>::new();
    for (index, selector) in selectors.iter().enumerate() {
        let mut groups: Vec<_> = selector.api_groups.iter().map(String::as_str).collect();
        if groups.contains(&ANY) {
            groups.clear();
        }
        let mut add = |groups, kind| {
            let field = format!("spec.match.kinds[{index}]");
            if !entries.iter().any(|entry| entry.groups == groups && entry.kind == kind) {
                entries.push(KindPattern { field, groups, kind, versions: BTreeSet::new() });
            }
        };
        for kind in selector.kinds.iter().map(String::as_str).chain(selector.kinds.is_empty().then_some(ANY)) {
            if kind == ANY && !groups.is_empty() {
                for group in &groups {
                    add(vec![*group], ANY);
                }
            } else {
                add(groups.clone(), kind);
            }
        }
    }
    entries
}

fn entries_of_types<'a>(types: impl Iterator<Item = &'a ObjectType>) -> Vec<KindPattern<'a>> {
    let mut by_kind = BTreeMap::<&str, (BTreeSet<&str>, BTreeSet<&str>)>::new();
    for ObjectType { group, version, kind } in types {
        let (groups, versions) = by_kind.entry(kind).or_default();
        groups.insert(group);
        versions.insert(version);
    }
    let entry = |(kind, (groups, versions))| KindPattern {
        field: "spec.applyTo".to_owned(),
        groups: Vec::from_iter::<BTreeSet<_>>(groups),
        kind,
        versions,
    };
    by_kind.into_iter().map(entry).collect()
}

/// What decides whether a policy sees a kind, besides the name of the kind.
pub(super) struct Visibility<'a> {
    pub(super) policy: &'a Policy,
    pub(super) facts: &'a ClusterFacts,
    /// False for a policy that only audits.
    pub(super) is_admitted: bool,
}

impl Visibility<'_> {
    pub(super) fn examine_kinds(&self) -> Entries {
        let Self { policy, facts, .. } = *self;
        let mut kinds = Entries::default();
        let entries = match policy.rule() {
            Some(Rule::Expansion(expansion)) => Some(entries_of_types(expansion.parents.iter())),
            Some(Rule::Edit(edit)) => edit.targets.as_ref().map(|all| entries_of_types(all.iter().map(|(one, _)| one))),
            None => None,
        };
        if entries.as_ref().is_some_and(Vec::is_empty) {
            let problem = "it shares no kind with spec.applyTo; name the same kinds in both, or remove these";
            return Entries::none_left("spec.match.kinds", Obstacle::new(problem));
        }
        let entries = entries.unwrap_or_else(|| entries_of_selectors(&policy.matches.kinds));
        let mut operations = BTreeSet::new();
        let mut is_any_uncertain = entries.is_empty();
        for entry in &entries {
            let is_generated = |child: &ObjectType| child.kind == entry.kind && entry.has_group(&child.group);
            let live = match self.refusal_to_tenant(entry, &kinds) {
                Some(refusal) => kinds.add_dead(entry, refusal),
                None if facts.generated.iter().any(is_generated) && facts.kinds.named(entry.kind).next().is_none() => {
                    None
                }
                None => kinds.examine(entry, &facts.kinds, |known| self.obstacle(known, entry)),
            };
            is_any_uncertain |= live.is_none();
            for known in live.into_iter().flatten() {
                operations.extend(self.operations_of(known));
                kinds.may_be_outside_namespaces |= known.namespaced != Some(true) && known.kind != "Namespace";
            }
        }
        kinds.may_be_outside_namespaces |= is_any_uncertain;
        kinds.may_be_outside_namespaces &= policy.matches.scope != Some(Scope::Namespaced);
        kinds.is_none_left = !entries.is_empty() && kinds.dead.len() == entries.len();
        // CREATE and UPDATE may be there by default.
        for operation in [Operation::Delete, Operation::Connect] {
            let is_idle = policy.matches.operations.contains(&operation) && !operations.contains(&operation);
            if is_idle && !is_any_uncertain && !kinds.is_none_left {
                let problem = format!("none of the kinds has the operation {}", operation.name());
                kinds.doubts.push(InvalidSpec::new("spec.match.operations", problem));
            }
        }
        kinds
    }

    /// For a kind that is spelt right, or may be, and is not on the allow list.
    fn refusal_to_tenant(&self, entry: &KindPattern, kinds: &Entries) -> Option<Obstacle> {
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

    fn obstacle(&self, known: &KnownKind, entry: &KindPattern) -> Option<Obstacle> {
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

    fn operations_of(&self, known: &KnownKind) -> BTreeSet<Operation> {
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
        let names = operations.iter().map(|operation| operation.name()).join(", ");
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
