//! The namespaces that a policy names and never sees.

use witgate_api::model::Policy;
use witgate_semantics::names::quoted;

use super::{LONGEST_LIST, Obstacle, labels};
use crate::{Glob, glob::any_matches};

/// Every Namespace has this label, with its name as the value.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";
const SELECTOR: &str = "spec.match.namespaceSelector";

#[derive(Default)]
pub(super) struct Namespaces {
    /// The entries that match nothing, each with its field.
    pub(super) dead: Vec<(String, Obstacle)>,
    pub(super) is_none_left: bool,
}

/// What a namespace has to get past.
struct Filters<'a> {
    exempt: &'a [String],
    listed: Vec<Glob>,
    excluded: Vec<Glob>,
    by_name: labels::KeyConditions<'a>,
}

pub(super) fn of(policy: &Policy, exempt: &[String]) -> Namespaces {
    let matches = &policy.matches;
    let none_left = |field: &str, obstacle| Namespaces { dead: vec![(field.to_owned(), obstacle)], is_none_left: true };
    if let Some(problem) = labels::contradiction(matches.namespace_selector.as_ref()) {
        return none_left(SELECTOR, Obstacle::new(problem));
    }
    let by_name = labels::requirements(matches.namespace_selector.as_ref()).remove(NAME_LABEL).unwrap_or_default();
    if by_name.must_not_exist {
        return none_left(SELECTOR, Obstacle::new(format!("every Namespace has the label {NAME_LABEL}")));
    }
    let selected: Vec<_> = by_name.allowed.iter().flatten().copied().collect();
    if matches.namespaces.len() + matches.excluded_namespaces.len() + selected.len() > LONGEST_LIST {
        return Namespaces::default();
    }
    let (listed, excluded) = (Glob::list(&matches.namespaces), Glob::list(&matches.excluded_namespaces));
    let filters = Filters { exempt, listed, excluded, by_name };
    let field = |index| format!("spec.match.namespaces[{index}]");
    let names = matches.namespaces.iter().enumerate();

    if let Some(home) = &policy.id.namespace {
        let alone = format!("a WasmPolicy sees only its own namespace, {home}");
        return match filters.obstacle(home) {
            Some((_, obstacle)) if Glob::any_matches(exempt, home) => none_left("metadata.namespace", obstacle),
            Some((field, obstacle)) => none_left(field, Obstacle::new(format!("{alone}, and {}", obstacle.problem))),
            None => {
                let others = names.filter(|(_, name)| !Glob::new(name).matches(home));
                let dead = others.map(|(index, _)| (field(index), Obstacle::new(&alone))).collect();
                Namespaces { dead, is_none_left: false }
            }
        };
    }
    let mut dead: Vec<_> = names.filter_map(|(index, name)| Some((field(index), filters.obstacle(name)?.1))).collect();
    let is_none_listed = !dead.is_empty() && dead.len() == matches.namespaces.len();
    let unreachable: Vec<_> = selected.iter().filter_map(|name| filters.obstacle(name)).collect();
    let is_none_selected = !selected.is_empty() && unreachable.len() == selected.len();
    dead.extend(unreachable.into_iter().map(|(_, obstacle)| (SELECTOR.to_owned(), obstacle)));
    Namespaces { dead, is_none_left: is_none_listed || is_none_selected }
}

/// Whether `excludedNamespaces` leaves no namespace, which is how a policy for cluster-scoped objects may be written.
pub(super) fn excludes_all(policy: &Policy) -> bool {
    policy.matches.excluded_namespaces.iter().any(|pattern| !pattern.is_empty() && pattern.trim_matches('*').is_empty())
}

/// For a name or a pattern that no namespace can have.
pub(super) fn impossible(pattern: &str) -> Option<Obstacle> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-*".contains(&byte);
    let fix = "write one name to an item, in lower case, with * only at its start or end";
    (pattern.is_empty() || !pattern.bytes().all(is_allowed))
        .then(|| Obstacle::new(format!("no namespace can be named {}; {fix}", quoted(pattern))))
}

impl Filters<'_> {
    /// What keeps every namespace of `pattern` out, with the field that does.
    fn obstacle(&self, pattern: &str) -> Option<(&'static str, Obstacle)> {
        if let Some(obstacle) = impossible(pattern) {
            return Some(("spec.match.namespaces", obstacle));
        }
        if self.exempt.iter().any(|exempt| includes(&Glob::new(exempt), &Glob::new(pattern))) {
            let problem =
                format!("the namespace {pattern} is exempt from all policies; the chart's values say which are");
            return Some(("spec.match.namespaces", Obstacle { reason: "NamespaceExempt", problem }));
        }
        let (glob, by_name) = (Glob::new(pattern), &self.by_name);
        let is_unselected = |name| {
            by_name.forbidden.contains(name) || by_name.allowed.as_ref().is_some_and(|allowed| !allowed.contains(name))
        };
        let field = if self.excluded.iter().any(|excluded| includes(excluded, &glob)) {
            "spec.match.excludedNamespaces"
        } else if glob.exact().is_some_and(|name| !self.listed.is_empty() && !any_matches(&self.listed, name)) {
            "spec.match.namespaces"
        } else if glob.exact().is_some_and(is_unselected) {
            SELECTOR
        } else {
            return None;
        };
        Some((field, Obstacle::new(format!("{field} leaves out {}", quoted(pattern)))))
    }
}

/// Whether `outer` matches every name that `inner` does.
fn includes(outer: &Glob, inner: &Glob) -> bool {
    match (outer, inner) {
        (_, Glob::Exact(text))
        | (Glob::Prefix(_), Glob::Prefix(text))
        | (Glob::Suffix(_), Glob::Suffix(text))
        | (Glob::Part(_), Glob::Prefix(text) | Glob::Suffix(text) | Glob::Part(text)) => outer.matches(text),
        (Glob::Prefix(text) | Glob::Suffix(text), _) => text.is_empty(),
        (Glob::Exact(_), _) => false,
    }
}
