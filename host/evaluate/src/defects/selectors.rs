//! Selectors that no set of labels satisfies, and the namespaces that a policy names and never sees.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use witgate_api::{model::Policy, resources::Match};
use witgate_semantics::{NAMESPACE_NAME_LABEL, names::quoted};

use super::{Entries, LONGEST_LIST, Obstacle};
use crate::{Glob, glob};

/// All that a selector asks of one key.
#[derive(Default)]
struct KeyConditions<'a> {
    /// None for any value.
    allowed: Option<BTreeSet<&'a str>>,
    forbidden: BTreeSet<&'a str>,
    must_exist: bool,
    must_not_exist: bool,
}

impl<'a> KeyConditions<'a> {
    fn allow_only(&mut self, values: BTreeSet<&'a str>) {
        self.must_exist = true;
        self.allowed.get_or_insert_with(|| values.clone()).retain(|value| values.contains(value));
    }

    fn is_contradictory(&self) -> bool {
        (self.must_exist && self.must_not_exist)
            || self.allowed.as_ref().is_some_and(|allowed| allowed.is_subset(&self.forbidden))
    }
}

fn requirements(selector: Option<&LabelSelector>) -> BTreeMap<&str, KeyConditions<'_>> {
    let mut by_key = BTreeMap::<&str, KeyConditions>::new();
    let Some(selector) = selector else { return by_key };
    for (key, value) in selector.match_labels.iter().flatten() {
        by_key.entry(key).or_default().allow_only([value.as_str()].into());
    }
    for expression in selector.match_expressions.iter().flatten() {
        let requirement = by_key.entry(&expression.key).or_default();
        let values = expression.values.iter().flatten().map(String::as_str);
        match expression.operator.as_str() {
            "In" => requirement.allow_only(values.collect()),
            "NotIn" => requirement.forbidden.extend(values),
            "Exists" => requirement.must_exist = true,
            "DoesNotExist" => requirement.must_not_exist = true,
            _ => {}
        }
    }
    by_key
}

pub(super) fn contradiction(selector: Option<&LabelSelector>) -> Option<String> {
    let impossible_value = |(key, requirement): (&str, KeyConditions)| {
        let allowed = requirement.allowed.filter(|allowed| !allowed.iter().copied().any(is_label_value))?;
        let fix = "values are compared as they are, so list them with In, or use Exists";
        Some(format!("the label {} cannot have the value {}; {fix}", quoted(key), quoted(allowed.first()?)))
    };
    contradiction_in_annotations(selector).or_else(|| requirements(selector).into_iter().find_map(impossible_value))
}

/// Whether `wide` is sure to select all that `narrow` does, since `narrow` has each of its conditions.
pub(super) fn includes(wide: &LabelSelector, narrow: &LabelSelector) -> bool {
    let has_label = |label| narrow.match_labels.iter().flatten().any(|other| other == label);
    let has_expression = |expression| narrow.match_expressions.iter().flatten().any(|other| other == expression);
    wide.match_labels.iter().flatten().all(has_label) && wide.match_expressions.iter().flatten().all(has_expression)
}

/// An annotation may have any value.
pub(super) fn contradiction_in_annotations(selector: Option<&LabelSelector>) -> Option<String> {
    let (key, _) = requirements(selector).into_iter().find(|(_, requirement)| requirement.is_contradictory())?;
    let fix = "all of them have to hold, so list alternatives in one In";
    Some(format!("the conditions on {} contradict each other; {fix}", quoted(key)))
}

fn is_label_value(value: &str) -> bool {
    value.len() <= 63 && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

const SELECTOR: &str = "spec.match.namespaceSelector";

/// What a namespace has to get past.
struct Filters<'a> {
    exempt: &'a [String],
    matches: &'a Match,
    by_name: KeyConditions<'a>,
}

pub(super) fn dead_namespaces(policy: &Policy, exempt: &[String]) -> Entries {
    let matches = &policy.matches;
    if let Some(problem) = contradiction(matches.namespace_selector.as_ref()) {
        return Entries::none_left(SELECTOR, Obstacle::new(problem));
    }
    let by_name = requirements(matches.namespace_selector.as_ref()).remove(NAMESPACE_NAME_LABEL).unwrap_or_default();
    if by_name.must_not_exist {
        return Entries::none_left(
            SELECTOR,
            Obstacle::new(format!("every Namespace has the label {NAMESPACE_NAME_LABEL}")),
        );
    }
    let selected: Vec<_> = by_name.allowed.iter().flatten().copied().collect();
    if matches.namespaces.len() + matches.excluded_namespaces.len() + selected.len() > LONGEST_LIST {
        return Entries::default();
    }
    let filters = Filters { exempt, matches, by_name };
    let field = |index| format!("spec.match.namespaces[{index}]");
    let names = matches.namespaces.iter().enumerate();

    if let Some(home) = &policy.id.namespace {
        let alone = format!("a WasmPolicy sees only its own namespace, {home}");
        return match filters.obstacle(home) {
            Some((_, obstacle)) if Glob::any_matches(exempt, home) => {
                Entries::none_left("metadata.namespace", obstacle)
            }
            Some((field, obstacle)) => {
                Entries::none_left(field, Obstacle::new(format!("{alone}, and {}", obstacle.problem)))
            }
            None => {
                let others = names.filter(|(_, name)| !glob::matches(name, home));
                let dead = others.map(|(index, _)| (field(index), Obstacle::new(&alone))).collect();
                Entries { dead, ..Entries::default() }
            }
        };
    }
    let mut dead: Vec<_> = names.filter_map(|(index, name)| Some((field(index), filters.obstacle(name)?.1))).collect();
    let is_none_listed = !dead.is_empty() && dead.len() == matches.namespaces.len();
    let unreachable: Vec<_> = selected.iter().filter_map(|name| filters.obstacle(name)).collect();
    let is_none_selected = !selected.is_empty() && unreachable.len() == selected.len();
    dead.extend(unreachable.into_iter().map(|(_, obstacle)| (SELECTOR.to_owned(), obstacle)));
    Entries { dead, is_none_left: is_none_listed || is_none_selected, ..Entries::default() }
}

/// Whether `excludedNamespaces` leaves no namespace, which is how a policy for cluster-scoped objects may be written.
pub(super) fn excludes_all_namespaces(policy: &Policy) -> bool {
    policy.matches.excluded_namespaces.iter().any(|pattern| !pattern.is_empty() && pattern.trim_matches('*').is_empty())
}

/// For a name or a pattern that no namespace can have.
pub(super) fn impossible_name(pattern: &str) -> Option<Obstacle> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-*".contains(&byte);
    let fix = "write one name to an item, in lower case, with * only at its start or end";
    (pattern.is_empty() || !pattern.bytes().all(is_allowed))
        .then(|| Obstacle::new(format!("no namespace can be named {}; {fix}", quoted(pattern))))
}

impl Filters<'_> {
    /// What keeps every namespace of `pattern` out, with the field that does.
    fn obstacle(&self, pattern: &str) -> Option<(&'static str, Obstacle)> {
        if let Some(obstacle) = impossible_name(pattern) {
            return Some(("spec.match.namespaces", obstacle));
        }
        if self.exempt.iter().any(|exempt| glob::includes(exempt, pattern)) {
            let problem =
                format!("the namespace {pattern} is exempt from all policies; the chart's values say which are");
            return Some(("spec.match.namespaces", Obstacle { reason: "NamespaceExempt", problem }));
        }
        let Match { namespaces: listed, excluded_namespaces: excluded, .. } = self.matches;
        let KeyConditions { allowed, forbidden, .. } = &self.by_name;
        let is_unselected = forbidden.contains(pattern) || allowed.as_ref().is_some_and(|all| !all.contains(pattern));
        let field = if excluded.iter().any(|excluded| glob::includes(excluded, pattern)) {
            "spec.match.excludedNamespaces"
        } else if glob::is_exact(pattern) && !listed.is_empty() && !Glob::any_matches(listed, pattern) {
            "spec.match.namespaces"
        } else if glob::is_exact(pattern) && is_unselected {
            SELECTOR
        } else {
            return None;
        };
        Some((field, Obstacle::new(format!("{field} leaves out {}", quoted(pattern)))))
    }
}
