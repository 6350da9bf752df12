//! What keeps a policy, a template or a waiver from ever taking effect, though it loads.
//!
//! These are pure functions, which the guards, statuses and the verbs on files all call. They report only what is
//! certain, apart from a likely misspelling, and they never change a verdict.

mod kinds;
mod known_kinds;
mod selectors;
#[cfg(test)]
mod tests;

use std::fmt;

use itertools::Itertools;
use kinds::Visibility;
pub use known_kinds::{KnownKind, KnownKinds};
use witgate_api::{
    model::{Language, ObjectType, Point, Template},
    resources::{Action, InvalidSpec, Operation, Provenance, Scope, WaiverSpec},
};

use crate::{Glob, LoadedPolicy, PolicySet, TenantRules, existing::judges_only_the_object};

/// More warnings than this are not read.
const MOST_WARNINGS: usize = 8;
/// Longer lists are not examined, since the work grows with the product of two lengths.
const LONGEST_LIST: usize = 500;

const NEVER_MATCHES: &str = "NeverMatches";
const MISSING_KIND: &str = "MissingKind";

/// What is known of the cluster that a policy is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterFacts {
    pub kinds: KnownKinds,
    tenant_rules: TenantRules,
    exempt_namespaces: Vec<String>,
    /// What ExpansionTemplates generate.
    generated: Vec<ObjectType>,
}

impl ClusterFacts {
    /// `set` holds the policies in force.
    pub fn new(kinds: KnownKinds, set: &PolicySet, exempt_namespaces: Vec<String>) -> Self {
        let generated = set.policies().filter_map(|loaded| Some(loaded.policy().expansion()?.child.clone()));
        Self { kinds, tenant_rules: (*set.rules).clone(), exempt_namespaces, generated: generated.collect() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Defects {
    /// Each with its field and the likely fix. The gravest comes first.
    pub warnings: Vec<InvalidSpec>,
    /// The reason for `Ready` to be false, if nothing can match or every lookup has to fail.
    pub not_ready: Option<&'static str>,
}

/// Why a part of a selection matches nothing.
#[derive(Clone)]
struct Obstacle {
    reason: &'static str,
    problem: String,
}

/// What became of the entries of a list of kinds or namespaces.
#[derive(Default)]
struct Entries {
    /// The entries that match nothing, each with its field.
    dead: Vec<(String, Obstacle)>,
    /// What is probably a mistake, or leaves its entry live.
    doubts: Vec<InvalidSpec>,
    is_none_left: bool,
    /// Whether a kind may match an object that no list of namespaces applies to.
    may_be_outside_namespaces: bool,
}

impl Entries {
    fn none_left(field: impl Into<String>, obstacle: Obstacle) -> Self {
        Self { dead: vec![(field.into(), obstacle)], is_none_left: true, ..Self::default() }
    }
}

impl Obstacle {
    fn new(problem: impl Into<String>) -> Self {
        Self { reason: NEVER_MATCHES, problem: problem.into() }
    }
}

impl Defects {
    /// `has_account` is false only where the policy names a ServiceAccount that is known not to exist.
    pub fn of_policy(loaded: &LoadedPolicy, facts: &ClusterFacts, has_account: bool) -> Self {
        let mut defects = Self::default();
        let policy = loaded.policy();
        let matches = &policy.matches;
        let is_admitted = loaded.lane(Point::Admission).is_some();
        if policy.id.namespace.is_some() && matches.scope == Some(Scope::Cluster) {
            let problem = "a WasmPolicy sees only its own namespace; remove the scope, or write a ClusterWasmPolicy";
            defects.stop("spec.match.scope", Obstacle::new(problem));
        }
        if let Some(problem) = selectors::contradiction(matches.label_selector.as_ref()) {
            defects.stop("spec.match.labelSelector", Obstacle::new(problem));
        }
        let kinds = Visibility { policy, facts, is_admitted }.examine_kinds();
        // The cluster's policies audit the exempt namespaces too.
        let exempt = if is_admitted { facts.exempt_namespaces.as_slice() } else { &[] };
        let namespaces = selectors::dead_namespaces(policy, exempt);
        let needs_namespace = policy.id.namespace.is_some() || !kinds.may_be_outside_namespaces;
        if needs_namespace && namespaces.dead.is_empty() && selectors::excludes_all_namespaces(policy) {
            defects.stop("spec.match.excludedNamespaces", Obstacle::new("it leaves out every namespace"));
        }
        defects.add(namespaces.dead, namespaces.is_none_left && needs_namespace);
        defects.add(kinds.dead, kinds.is_none_left);
        defects.warnings.extend(kinds.doubts);

        let is_wanted = |child: &ObjectType| loaded.matcher.covers(&child.group, &child.kind);
        if matches.source == Some(Provenance::Generated) && !facts.generated.iter().any(is_wanted) {
            let problem = "no ExpansionTemplate generates these kinds, so a cluster has no Generated object";
            defects.warn("spec.match.source", format!("{problem}; add one, or remove the source"));
        }
        let can_patch = [Operation::Create, Operation::Update].iter().any(|one| one.is_among(&matches.operations));
        if loaded.mutates() && !can_patch {
            defects.warn("spec.match.operations", "its patch is never applied; add CREATE or UPDATE");
        }
        let is_cel = loaded.guest.checked.as_deref().is_some_and(|checked| checked.language == Language::Cel);
        if is_cel && matches.operations == [Operation::Delete] && loaded.source_mentions("object.") {
            defects.warn("spec.source", "on DELETE `object` is null, so reading its fields fails; read `oldObject`");
        }
        if policy.id.namespace.is_some() && loaded.source_mentions("external_data(") {
            defects.warn("spec.source", "external_data fails in a WasmPolicy; write a ClusterWasmPolicy");
        }
        defects.check_lookups(loaded, has_account);
        defects.check_rollout(loaded);
        for warning in loaded.warnings() {
            let (place, problem) = warning.split_once(": ").unwrap_or(("spec.source", warning));
            defects.warn(place, problem);
        }
        defects.finished()
    }

    pub fn of_template(template: &Template, facts: &ClusterFacts) -> Self {
        let mut defects = Self::default();
        let for_each = &template.for_each;
        if let Some(problem) = selectors::contradiction(for_each.label_selector.as_ref()) {
            defects.stop("spec.forEach.labelSelector", Obstacle::new(problem));
        }
        if let Some(problem) = selectors::contradiction_in_annotations(for_each.annotation_selector.as_ref()) {
            defects.stop("spec.forEach.annotationSelector", Obstacle::new(problem));
        }
        let kinds = Entries::of_subjects(template, &facts.kinds);
        defects.add(kinds.dead, kinds.is_none_left);
        defects.warnings.extend(kinds.doubts);
        defects.finished()
    }

    pub fn of_waiver(waiver: &WaiverSpec, facts: &ClusterFacts) -> Self {
        let mut defects = Self::default();
        for (index, policy) in waiver.policies.iter().enumerate().take(LONGEST_LIST) {
            let problem = match (policy.kind.as_deref(), &policy.namespace) {
                (Some("WasmPolicy"), None) => "a WasmPolicy needs its namespace",
                (Some(kind), Some(_)) if kind != "WasmPolicy" => "only the kind WasmPolicy has a namespace",
                _ => continue,
            };
            defects.warn(format!("spec.policies[{index}]"), problem);
        }
        let names = waiver.namespaces.iter().enumerate();
        let dead: Vec<_> = names
            .filter_map(|(index, name)| Some((format!("spec.namespaces[{index}]"), selectors::impossible_name(name)?)))
            .collect();
        let is_none_left = dead.len() == waiver.namespaces.len();
        defects.add(dead, is_none_left);

        let listed = &waiver.namespaces;
        let mut dead = Vec::new();
        for (index, workload) in waiver.workloads.iter().enumerate().take(LONGEST_LIST) {
            let field = format!("spec.workloads[{index}]");
            let home = workload.namespace.as_str();
            let mut kinds = Entries::of_workload(workload, &field, &facts.kinds);
            defects.warnings.append(&mut kinds.doubts);
            let is_unlisted = !listed.is_empty() && !home.contains('*') && !Glob::any_matches(listed, home);
            let unlisted = || Obstacle::new("spec.namespaces lacks it, and both lists have to match; add it there");
            let impossible = selectors::impossible_name(home).filter(|_| !home.is_empty());
            let misplaced = impossible.or(is_unlisted.then(unlisted));
            dead.extend(kinds.dead.pop().or(misplaced.map(|obstacle| (format!("{field}.namespace"), obstacle))));
        }
        let is_none_left = dead.len() == waiver.workloads.len();
        defects.add(dead, is_none_left);
        defects.finished()
    }

    /// These are not refused, so that setting `action` to `dryrun` always works.
    fn check_rollout(&mut self, loaded: &LoadedPolicy) {
        let rollout = &loaded.policy().rollout;
        for (index, entry) in rollout.action_overrides.iter().enumerate() {
            let given = &entry.namespace_selector;
            let covering =
                |earlier| format!("spec.actionOverrides[{earlier}] selects all of its namespaces; put it first");
            let mut earlier = rollout.action_overrides[..index].iter();
            let earlier = earlier.position(|earlier| selectors::includes(&earlier.namespace_selector, given));
            if let Some(problem) = selectors::contradiction(Some(given)).or(earlier.map(covering)) {
                self.warn(format!("spec.actionOverrides[{index}]"), format!("it never applies: {problem}"));
            }
        }
        if rollout.deny_from.is_some() && loaded.policy().strictest_action(Point::Admission) != Some(Action::Deny) {
            self.warn("spec.denyFrom", "it has no effect, since neither the action nor an override is deny");
        }
        if rollout.allows_existing() && !judges_only_the_object(loaded) {
            let problem = "it has no effect on updates, since the policy reads the user or does not match CREATE; move \
                the rules about requests into another policy";
            self.warn("spec.existingViolations", problem);
        }
    }

    fn check_lookups(&mut self, loaded: &LoadedPolicy, has_account: bool) {
        let policy = loaded.policy();
        let problem = match &policy.service_account {
            _ if !loaded.looks_up() => return,
            None if policy.id.namespace.is_some() => "the policy looks up objects, and without a ServiceAccount each \
                lookup fails; name one that may read them"
                .to_owned(),
            Some(name) if !has_account => {
                format!("the ServiceAccount {name} does not exist, so each lookup fails; create it, or name another")
            }
            _ => return,
        };
        // A module that may read any kind leaves it to its parameters whether it reads at all.
        let reads = loaded.guest.description().map_or(&[][..], |description| &description.reads);
        if reads.iter().all(|read| read.kind != "*") {
            self.not_ready.get_or_insert("NoServiceAccount");
        }
        self.warn("spec.serviceAccountName", problem);
    }

    /// With `is_none_left`, the dead entries are all that their list has.
    fn add(&mut self, dead: Vec<(String, Obstacle)>, is_none_left: bool) {
        for (field, obstacle) in dead {
            if is_none_left {
                self.stop(field, obstacle);
            } else {
                self.warn(field, obstacle.problem);
            }
        }
    }

    fn stop(&mut self, field: impl Into<String>, Obstacle { reason, problem }: Obstacle) {
        if self.not_ready.is_some() {
            return self.warn(field, problem);
        }
        self.not_ready = Some(reason);
        self.warnings.insert(0, InvalidSpec::new(field, format!("nothing can match: {problem}")));
    }

    fn warn(&mut self, field: impl Into<String>, problem: impl Into<String>) {
        self.warnings.push(InvalidSpec::new(field, problem));
    }

    fn finished(mut self) -> Self {
        self.warnings.dedup();
        self.warnings.truncate(MOST_WARNINGS);
        self
    }

    /// The warnings, a line each.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.warnings.iter().map(ToString::to_string)
    }
}

impl fmt::Display for Defects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines().join(". "))
    }
}
