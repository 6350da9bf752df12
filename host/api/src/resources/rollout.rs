//! How a policy's action varies by namespace and by date, and which old violations it lets stay.

use std::{collections::BTreeMap, time::SystemTime};

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{LabelSelector, Time},
    jiff::Timestamp,
};
use kube::core::{Selector, SelectorExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Action;

// The fields of a policy's spec that qualify its action.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// Other actions for some namespaces. The first entry that selects a namespace replaces `action` there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub action_overrides: Vec<ActionOverride>,
    /// Until this time, such as 2030-01-31T00:00:00Z, `deny` only warns. That holds for the overrides too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deny_from: Option<Time>,
    #[serde(default, skip_serializing_if = "ExistingViolations::is_default")]
    pub existing_violations: ExistingViolations,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ActionOverride {
    /// Selects by the labels of the object's Namespace.
    pub namespace_selector: LabelSelector,
    pub action: Action,
}

/// With `Allow`, an update may keep the violations of the stored object, and a workload's new Pods may keep those that
/// it had when the policy began to deny. They become warnings. The default is `Deny`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ExistingViolations {
    #[default]
    Deny,
    Allow,
}

impl ExistingViolations {
    fn is_default(&self) -> bool {
        *self == Self::Deny
    }
}

/// Where an object is.
#[derive(Clone, Copy, Debug)]
pub enum Location<'a> {
    /// In no namespace, so no override applies.
    Cluster,
    /// In a Namespace with these labels.
    Namespace(&'a BTreeMap<String, String>),
    /// In a Namespace whose labels are not known. The strictest action that it may have counts.
    Unknown,
}

impl Rollout {
    /// What a policy whose spec says `action` does at `location` and at the time `now`.
    pub fn action_in(&self, action: Action, location: Location, now: SystemTime) -> Action {
        self.action_at(self.final_action_in(action, location), now)
    }

    /// What a final action is at the time `now`.
    pub fn action_at(&self, final_action: Action, now: SystemTime) -> Action {
        if final_action == Action::Deny && self.pending_date(now).is_some() { Action::Warn } else { final_action }
    }

    /// As [`Self::action_in`], once `denyFrom` has passed.
    pub fn final_action_in(&self, action: Action, location: Location) -> Action {
        let mut possible = Action::Dryrun;
        for entry in &self.action_overrides {
            match (location, Selector::try_from(entry.namespace_selector.clone())) {
                (Location::Cluster, _) => break,
                (Location::Namespace(labels), Ok(selector)) if selector.matches(labels) => {
                    return possible.stricter(entry.action);
                }
                (Location::Namespace(_), Ok(_)) => {}
                _ => possible = possible.stricter(entry.action),
            }
        }
        possible.stricter(action)
    }

    /// `denyFrom`, unless it has passed.
    pub fn pending_date(&self, now: SystemTime) -> Option<Timestamp> {
        self.deny_from.as_ref().map(|time| time.0).filter(|date| now < SystemTime::from(*date))
    }

    pub fn allows_existing(&self) -> bool {
        self.existing_violations == ExistingViolations::Allow
    }

    /// The labels that the overrides read.
    pub fn label_keys(&self) -> impl Iterator<Item = &String> {
        self.action_overrides.iter().flat_map(|entry| {
            let LabelSelector { match_labels, match_expressions } = &entry.namespace_selector;
            let of_expressions = match_expressions.iter().flatten().map(|expression| &expression.key);
            match_labels.iter().flat_map(BTreeMap::keys).chain(of_expressions)
        })
    }

    /// For a column: `deny`, `warn until TIME`, or `dryrun, deny by namespace`.
    pub fn summary(&self, action: Action, now: SystemTime) -> String {
        let is_used = |one: &Action| *one == action || self.action_overrides.iter().any(|entry| entry.action == *one);
        let name = |one: Action| match self.pending_date(now) {
            Some(date) if one == Action::Deny => format!("warn until {date}"),
            _ => one.name().to_owned(),
        };
        let names: Vec<_> =
            [Action::Dryrun, Action::Warn, Action::Deny].into_iter().filter(is_used).map(name).collect();
        names.join(", ") + if names.len() > 1 { " by namespace" } else { "" }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    #[test]
    fn the_first_override_wins_and_the_date_holds_back_only_deny() {
        let ring = |values: &[&str], action| {
            let test = json!({"key": "ring", "operator": "In", "values": values});
            json!({"namespaceSelector": {"matchExpressions": [test]}, "action": action})
        };
        let overrides = [ring(&["0"], "dryrun"), ring(&["0", "1"], "deny")];
        let rollout = json!({"actionOverrides": overrides, "denyFrom": "1970-01-01T00:00:10Z"});
        let rollout: Rollout = serde_json::from_value(rollout).unwrap();
        let [before, at] = [9, 10].map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
        let actions =
            |location: Location| [before, at].map(|now| rollout.action_in(Action::Warn, location, now).name());
        let in_ring = |ring: &str| actions(Location::Namespace(&[("ring".to_owned(), ring.to_owned())].into()));
        assert_eq!([in_ring("0"), in_ring("1"), in_ring("2")], [["dryrun"; 2], ["warn", "deny"], ["warn"; 2]]);
        assert_eq!([actions(Location::Cluster), actions(Location::Unknown)], [["warn"; 2], ["warn", "deny"]]);
        assert_eq!(rollout.summary(Action::Deny, before), "dryrun, warn until 1970-01-01T00:00:10Z by namespace");
        assert_eq!(Rollout::default().summary(Action::Deny, at), "deny");
    }
}
