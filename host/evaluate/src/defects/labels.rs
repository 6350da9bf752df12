//! Selectors that no set of labels satisfies.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use witgate_semantics::names::quoted;

/// All that a selector asks of one key.
#[derive(Default)]
pub(super) struct KeyConditions<'a> {
    /// None for any value.
    pub(super) allowed: Option<BTreeSet<&'a str>>,
    pub(super) forbidden: BTreeSet<&'a str>,
    must_exist: bool,
    pub(super) must_not_exist: bool,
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

pub(super) fn requirements(selector: Option<&LabelSelector>) -> BTreeMap<&str, KeyConditions<'_>> {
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

/// An annotation may have any value.
pub(super) fn contradiction_in_annotations(selector: Option<&LabelSelector>) -> Option<String> {
    let (key, _) = requirements(selector).into_iter().find(|(_, requirement)| requirement.is_contradictory())?;
    let fix = "all of them have to hold, so list alternatives in one In";
    Some(format!("the conditions on {} contradict each other; {fix}", quoted(key)))
}

fn is_label_value(value: &str) -> bool {
    value.len() <= 63 && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
