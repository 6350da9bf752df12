//! Whether a policy applies to a review. What cannot be decided is an error, never a skip.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector, SelectorExt};
use serde_json::Value;
use witgate_api::{
    model::FieldNames,
    resources::{ForEach, InvalidSpec, Match, Operation, Provenance, Scope},
};
use witgate_semantics::{NAMESPACE_NAME_LABEL, request::Object, string_map};

use crate::{Failure, Glob, Review, glob};

/// A [`Match`], checked and ready to run.
#[derive(Clone, Debug, Default)]
pub(crate) struct Matcher {
    pub(crate) given: Match,
    pub(crate) labels: Option<Selector>,
    pub(crate) namespace_labels: Option<Selector>,
}

/// One of a review's objects, with the namespace that name lists and selectors test for it.
pub(crate) struct Candidate<'a> {
    pub(crate) object: &'a Object,
    /// A Namespace's own name. None for other cluster-scoped objects.
    pub(crate) namespace: Option<&'a str>,
    /// None when the Namespace is unknown, or there is none.
    pub(crate) namespace_labels: Option<BTreeMap<String, String>>,
    provenance: Provenance,
    operation: Operation,
}

/// The new object and the old. Either may match, so that removing a label escapes nothing.
pub(crate) fn candidates(review: &Review) -> Vec<Candidate<'_>> {
    let metadata = review.namespace_object().map(|namespace| &namespace["metadata"]);
    let candidates = review.objects().map(|object| {
        let (namespace, namespace_labels) = match metadata {
            _ if object.is_namespace() => (Some(object.name.as_str()), Some(object.labels.clone())),
            Some(metadata) => (metadata["name"].as_str().or(Some("")), Some(string_map(&metadata["labels"]))),
            None => (review.namespace(), None),
        };
        Candidate { object, namespace, namespace_labels, provenance: review.provenance, operation: review.operation() }
    });
    candidates.collect()
}

impl Matcher {
    pub(crate) fn new(given: &Match) -> Result<Self, InvalidSpec> {
        check_globs("spec.match.namespaces", &given.namespaces)?;
        check_globs("spec.match.excludedNamespaces", &given.excluded_namespaces)?;
        let labels = selector("spec.match.labelSelector", &given.label_selector)?;
        let namespace_labels = selector("spec.match.namespaceSelector", &given.namespace_selector)?;
        check_globs("spec.match.name", given.name.as_slice())?;
        let name = given.name.clone().filter(|name| !name.is_empty());
        Ok(Self { given: Match { name, ..given.clone() }, labels, namespace_labels })
    }

    pub(crate) fn of_kinds(given: &Match) -> Self {
        let given = Match { kinds: given.kinds.clone(), operations: given.operations.clone(), ..Match::default() };
        Self { given, ..Self::default() }
    }

    /// The keys of the labels that its selectors read.
    pub(crate) fn label_keys(&self) -> impl Iterator<Item = String> {
        let selectors = self.labels.iter().chain(&self.namespace_labels).cloned();
        selectors.flatten().map(key_of)
    }

    /// Whether it reads a label of the Namespace that can change.
    pub(crate) fn selects_namespaces(&self) -> bool {
        self.namespace_labels.iter().cloned().flatten().map(key_of).any(|key| key != NAMESPACE_NAME_LABEL)
    }

    /// Whether `operation` is spelt out, and not just covered by `*`.
    pub(crate) fn lists(&self, operation: Operation) -> bool {
        self.given.operations.contains(&operation)
    }

    pub(crate) fn matches(&self, candidates: &[Candidate]) -> Result<bool, Failure> {
        self.matches_any(candidates.iter().filter(|candidate| self.matches_labels(&candidate.object.labels)))
    }

    pub(crate) fn matches_labels(&self, labels: &BTreeMap<String, String>) -> bool {
        self.labels.as_ref().is_none_or(|selector| selector.matches(labels))
    }

    /// Only the kind and the operation, which are all that a webhook rule tests.
    pub(crate) fn matches_kind(&self, Candidate { object, operation, .. }: &Candidate) -> bool {
        operation.is_among(&self.given.operations) && self.covers(&object.group, &object.kind)
    }

    pub(crate) fn covers(&self, group: &str, kind: &str) -> bool {
        self.given.kinds.is_empty() || self.given.kinds.iter().any(|kinds| kinds.covers(group, kind))
    }

    pub(crate) fn matches_namespace_name(&self, candidate: &Candidate) -> bool {
        candidate.namespace.is_none_or(|name| self.lists_namespace(name))
    }

    pub(crate) fn lists_namespace(&self, name: &str) -> bool {
        (self.given.namespaces.is_empty() || Glob::any_matches(&self.given.namespaces, name))
            && !Glob::any_matches(&self.given.excluded_namespaces, name)
    }

    /// Leaves out the test of the objects' own labels.
    pub(crate) fn matches_any<'a>(&self, candidates: impl Iterator<Item = &'a Candidate<'a>>) -> Result<bool, Failure> {
        candidates.map(|one| self.matches_one(one)).find(|result| *result != Ok(false)).unwrap_or(Ok(false))
    }

    fn matches_one(&self, candidate: &Candidate) -> Result<bool, Failure> {
        let Candidate { object, namespace, .. } = *candidate;
        let is_namespaced = namespace.is_some() && !object.is_namespace();
        let is_named = |name| glob::matches(name, &object.name) || glob::matches_generated(name, &object.generate_name);
        Ok(self.matches_kind(candidate)
            && self.given.scope != Some(if is_namespaced { Scope::Cluster } else { Scope::Namespaced })
            && self.matches_namespace_name(candidate)
            && self.given.name.as_deref().is_none_or(is_named)
            && self.given.source.is_none_or(|source| source == Provenance::All || source == candidate.provenance)
            && self.matches_namespace_labels(candidate)?)
    }

    pub(crate) fn matches_namespace_labels(&self, candidate: &Candidate) -> Result<bool, Failure> {
        let (Some(selector), Some(namespace)) = (&self.namespace_labels, candidate.namespace) else { return Ok(true) };
        if let Some(labels) = &candidate.namespace_labels {
            return Ok(selector.matches(labels));
        }
        // The label with its name is known even of a Namespace that is not.
        let known = BTreeMap::from([(NAMESPACE_NAME_LABEL.to_owned(), namespace.to_owned())]);
        let mut of_name = selector.clone().into_iter().filter(|test| key_of(test.clone()) == NAMESPACE_NAME_LABEL);
        let is_named = of_name.all(|test| test.matches(&known));
        if is_named && self.selects_namespaces() {
            let cause = format!("namespace selector for namespace-scoped object but missing Namespace {namespace:?}");
            return Err(Failure::Match(cause));
        }
        Ok(is_named)
    }
}

fn key_of(expression: Expression) -> String {
    match expression {
        Expression::In(key, _)
        | Expression::NotIn(key, _)
        | Expression::Equal(key, _)
        | Expression::NotEqual(key, _)
        | Expression::Exists(key)
        | Expression::DoesNotExist(key) => key,
    }
}

/// A `*` in the middle would silently match nothing.
pub(crate) fn check_globs(field: &str, patterns: &[String]) -> Result<(), InvalidSpec> {
    match patterns.iter().find(|pattern| pattern.trim_matches('*').contains('*')) {
        Some(pattern) => Err(InvalidSpec::new(field, format!("{pattern:?} may have * only at its start or end"))),
        None => Ok(()),
    }
}

pub(crate) fn selector(field: &str, given: &Option<LabelSelector>) -> Result<Option<Selector>, InvalidSpec> {
    let Some(given) = given else { return Ok(None) };
    for (index, expression) in given.match_expressions.iter().flatten().enumerate() {
        let has_values = expression.values.as_ref().is_some_and(|values| !values.is_empty());
        let problem = match (expression.operator.as_str(), has_values) {
            ("In" | "NotIn", true) | ("Exists" | "DoesNotExist", false) => continue,
            (operator @ ("In" | "NotIn"), false) => format!("{operator} needs values"),
            (operator @ ("Exists" | "DoesNotExist"), true) => format!("{operator} takes no values"),
            (operator, _) => format!("the operator {operator:?} is not In, NotIn, Exists or DoesNotExist"),
        };
        return Err(InvalidSpec::new(format!("{field}.matchExpressions[{index}]"), problem));
    }
    Selector::try_from(given.clone()).map(Some).map_err(|error| InvalidSpec::new(field, error.to_string()))
}

/// A template's selectors of labels and annotations.
#[derive(Debug)]
pub(crate) struct Selection {
    labels: Option<Selector>,
    annotations: Option<Selector>,
}

impl Selection {
    pub(crate) fn new(for_each: &ForEach, names: &FieldNames) -> Result<Self, InvalidSpec> {
        Ok(Self {
            labels: selector(names.label_selector, &for_each.label_selector)?,
            annotations: selector(names.annotation_selector, &for_each.annotation_selector)?,
        })
    }

    pub(crate) fn matches(&self, subject: &Value) -> bool {
        let chooses = |selector: &Option<Selector>, field| {
            selector.as_ref().is_none_or(|selector| selector.matches(&string_map(&subject["metadata"][field])))
        };
        chooses(&self.labels, "labels") && chooses(&self.annotations, "annotations")
    }
}
