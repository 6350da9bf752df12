//! Finds the few policies that may match a review without visiting the rest.
//!
//! Each policy is filed under its kinds and under one more condition that it cannot match without. The result is a
//! superset, so a hash collision costs only a full match.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use kube::core::{Expression, Selector};
use witgate_api::resources::{KindSelector, Match};

use crate::{
    glob,
    matching::{Candidate, Matcher},
};

#[derive(Clone, Copy, Hash)]
enum Anchor<'a> {
    Always,
    /// Namespace conditions hold for cluster-scoped objects.
    NoNamespace,
    Namespace(&'a str),
    /// A namespace selector has to report this as an error.
    UnknownNamespace,
    /// With no value, the key alone.
    NamespaceLabel(&'a str, Option<&'a str>),
    Label(&'a str, Option<&'a str>),
    Name(&'a str),
}

#[derive(Debug, Default)]
pub(crate) struct Index {
    hasher: RandomState,
    positions: HashMap<u64, Vec<usize>>,
}

impl Index {
    pub(crate) fn insert(&mut self, position: usize, matcher: &Matcher) {
        let required = [&matcher.labels, &matcher.namespace_labels].map(required_label);
        let anchors = anchors_of(matcher, &required);
        for kind in kinds_of(&matcher.given.kinds) {
            for anchor in &anchors {
                self.positions.entry(self.hasher.hash_one((kind, anchor))).or_default().push(position);
            }
        }
    }

    /// In ascending order.
    pub(crate) fn find(&self, candidates: &[Candidate]) -> Vec<usize> {
        let mut found = Vec::new();
        for candidate in candidates {
            for anchor in anchors_met_by(candidate) {
                for kind in [Some(candidate.object.kind.as_str()), None] {
                    found.extend(self.positions.get(&self.hasher.hash_one((kind, anchor))).into_iter().flatten());
                }
            }
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}

/// A list longer than this is not filed, since the entries would multiply with those of another list.
const LONGEST_LIST: usize = 64;

/// None stands for any kind.
fn kinds_of(selectors: &[KindSelector]) -> Vec<Option<&str>> {
    let kinds: Vec<_> = selectors.iter().flat_map(|entry| &entry.kinds).map(|kind| Some(kind.as_str())).collect();
    let is_open = kinds.contains(&Some("*")) || selectors.iter().any(|entry| entry.kinds.is_empty());
    if kinds.is_empty() || is_open || kinds.len() > LONGEST_LIST { vec![None] } else { kinds }
}

/// A key that the selector demands, with the values it may have.
type RequiredLabel = Option<(String, Vec<Option<String>>)>;

fn required_label(selector: &Option<Selector>) -> RequiredLabel {
    let required = selector.clone().into_iter().flatten().filter_map(|expression| match expression {
        Expression::Equal(key, value) => Some((key, vec![Some(value)])),
        Expression::In(key, values) if values.len() <= LONGEST_LIST => {
            Some((key, values.into_iter().map(Some).collect()))
        }
        Expression::In(key, _) | Expression::Exists(key) => Some((key, vec![None])),
        _ => None,
    });
    required.min_by_key(|(_, values)| values.contains(&None))
}

/// Whatever the matcher accepts, or fails on, meets one of these.
fn anchors_of<'a>(matcher: &'a Matcher, [label, namespace_label]: &'a [RequiredLabel; 2]) -> Vec<Anchor<'a>> {
    let Match { namespaces, name, .. } = &matcher.given;
    if (1..=LONGEST_LIST).contains(&namespaces.len()) && namespaces.iter().all(|name| glob::is_exact(name)) {
        return namespaces.iter().map(|name| Anchor::Namespace(name)).chain([Anchor::NoNamespace]).collect();
    }
    if let Some((key, values)) = label {
        return values.iter().map(|value| Anchor::Label(key, value.as_deref())).collect();
    }
    if let Some((key, values)) = namespace_label {
        let labels = values.iter().map(|value| Anchor::NamespaceLabel(key, value.as_deref()));
        return labels.chain([Anchor::NoNamespace, Anchor::UnknownNamespace]).collect();
    }
    match name {
        Some(name) if glob::is_exact(name) && matcher.namespace_labels.is_none() => vec![Anchor::Name(name)],
        _ => vec![Anchor::Always],
    }
}

fn anchors_met_by<'a>(candidate: &'a Candidate) -> Vec<Anchor<'a>> {
    let namespace = candidate.namespace.map_or(Anchor::NoNamespace, Anchor::Namespace);
    let mut anchors = vec![Anchor::Always, namespace, Anchor::Name(&candidate.object.name)];
    for (key, value) in &candidate.object.labels {
        anchors.extend([Anchor::Label(key, None), Anchor::Label(key, Some(value))]);
    }
    for (key, value) in candidate.namespace_labels.iter().flatten() {
        anchors.extend([Anchor::NamespaceLabel(key, None), Anchor::NamespaceLabel(key, Some(value))]);
    }
    if candidate.namespace_labels.is_none() {
        anchors.push(Anchor::UnknownNamespace);
    }
    anchors
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, json};

    use super::*;
    use crate::{Review, matching::candidates};

    fn matchers() -> Vec<Matcher> {
        let expression = |operator, values: Value| json!({"matchExpressions": [{"key": "tier", "operator": operator, "values": values}]});
        let selectors = [
            json!({"matchLabels": {"tier": "web"}}),
            expression("In", json!(["web", "db"])),
            expression("NotIn", json!(["web"])),
            expression("Exists", json!([])),
        ];
        let mut conditions = vec![
            ("kinds", json!([{"kinds": ["Pod"]}, {"apiGroups": [""], "kinds": ["Node"]}])),
            ("kinds", json!([{"kinds": ["Service"]}, {"apiGroups": [""]}])),
            ("namespaces", json!(["a"])),
            ("namespaces", json!(["b", "a*"])),
            ("name", json!("a")),
            ("name", json!("other")),
        ];
        conditions
            .extend(selectors.iter().flat_map(|s| [("labelSelector", s.clone()), ("namespaceSelector", s.clone())]));
        let pairs = conditions.iter().flat_map(|a| conditions.iter().map(move |b| json!({a.0: a.1, b.0: b.1})));
        pairs.map(|given| Matcher::new(&serde_json::from_value(given).unwrap()).unwrap()).collect()
    }

    #[test]
    fn the_index_hides_no_match_and_no_error() {
        let (matchers, mut index, mut skipped) = (matchers(), Index::default(), 0);
        matchers.iter().enumerate().for_each(|(position, matcher)| index.insert(position, matcher));
        let labels = [json!({}), json!({"tier": "web"}), json!({"tier": "db"})];
        for (kind, namespace) in [("Pod", "a"), ("Pod", "c"), ("Node", ""), ("Namespace", "")] {
            for of_object in &labels {
                let object = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "a", "namespace": namespace, "labels": of_object}});
                let known = labels.iter().map(|labels| json!({"metadata": {"name": namespace, "labels": labels}}));
                for namespace_object in known.filter(|_| kind == "Pod").map(|known| Some(Arc::new(known))).chain([None])
                {
                    let review = Review::from_object(&object).unwrap().with_namespace(namespace_object);
                    let candidates = candidates(&review);
                    let found = index.find(&candidates);
                    for (_, hidden) in matchers.iter().enumerate().filter(|(position, _)| !found.contains(position)) {
                        assert_eq!(hidden.matches(&candidates), Ok(false), "{hidden:?} on {review:?}");
                        skipped += 1;
                    }
                }
            }
        }
        assert!(skipped > 1000, "the index should spare work, but skipped only {skipped}");
    }
}
