//! What a platform or an administrator keeps from the webhook entries, and which policies that concerns.
//!
//! GKE Autopilot adds its own namespaces to every mutating entry as it is written, so no repair could undo that. An
//! addition that leaves something out is reported. One that leaves a policy nothing, or that turns the entry into one
//! for a chosen few, also keeps the policy from being Ready.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;
use witgate_api::model::Point;
use witgate_evaluate::{Glob, LoadedPolicy, PolicySet, Requirement, World};
use witgate_semantics::{
    NAMESPACE_NAME_LABEL,
    kubernetes::{items, text},
    string_map,
};

use super::{
    Configuration, entries, rollout_route_of, route, route_of,
    rules::{self, REFUSED},
    writer::is_restricted,
};
use crate::{
    Services,
    admission::{Narrowed, Obstacle},
};

const NARROWED: &str = "WebhookNarrowed";
/// The one entry to which the chart itself gives an object selector.
const LABEL_GUARD: &str = "ignore-label.guard.witgate.dev";
/// The names of the match conditions that the chart gives the enforcing entries.
const CHART_CONDITIONS: [&str; 3] = ["never-block-deletion", "never-block-uninstall", "exempt-namespaces"];

/// The entries that are sent less than witgate asked for, by route.
pub(super) struct Narrowings(BTreeMap<String, Narrowing>);

/// What was added to one entry, or refused of it.
struct Narrowing {
    entry: String,
    namespaces: Vec<Expression>,
    objects: Vec<Expression>,
    conditions: Vec<String>,
    has_rules: bool,
    is_restricted: bool,
}

impl Narrowings {
    pub(super) fn of(Services { configurations, exempt_namespaces: exempt, .. }: &Services) -> Self {
        let mut found = BTreeMap::new();
        let stored = configurations.borrow();
        for configuration in Configuration::ALL.into_iter().filter(|ours| ours.enforces() || !ours.mutating) {
            let Some(live) = stored.as_ref().and_then(|stored| stored.0.get(&configuration)) else { continue };
            let all = entries(live).map(|entry| (route(entry), Narrowing::of(entry, configuration, live, exempt)));
            found.extend(all.filter(|(_, narrowing)| narrowing.is_restricted || narrowing.addition().is_some()));
        }
        Self(found)
    }

    /// Whether the effect of the narrowings changes with the labels of Namespaces.
    pub(super) fn read_labels(&self) -> bool {
        self.0.values().flat_map(|narrowing| &narrowing.namespaces).any(|test| !is_by_name(test))
    }

    pub(super) async fn apply_to(&self, set: &PolicySet, world: &impl World) -> Narrowed {
        let mut narrowed = Narrowed::default();
        if self.0.is_empty() {
            return narrowed;
        }
        let mut notices: BTreeSet<_> = self.0.values().filter_map(Narrowing::addition).collect();
        for loaded in set.policies() {
            let Some(lane) = loaded.lane(Point::Admission) else { continue };
            let stages = [loaded.validates().then_some(false), loaded.mutates().then_some(true)];
            let rollout = &loaded.policy().rollout;
            let may_vary = lane.fail_closed && (!rollout.action_overrides.is_empty() || rollout.deny_from.is_some());
            let routes = stages.into_iter().flatten().flat_map(|mutating| {
                may_vary.then(|| rollout_route_of(mutating, lane)).into_iter().chain([route_of(mutating, lane)])
            });
            for narrowing in routes.filter_map(|route| self.0.get(&route)).collect::<Vec<_>>() {
                if let Some(obstacle) = narrowing.obstacle(loaded, world).await {
                    narrowed.obstacles.insert(loaded.id().clone(), obstacle);
                    continue;
                }
                let unsent = narrowing.unsent_volumes(loaded);
                notices.extend(unsent.clone());
                let caveats: Vec<_> = narrowing.addition().into_iter().chain(unsent).collect();
                if !caveats.is_empty() && !lane.tenant {
                    narrowed.caveats.insert(loaded.id().clone(), caveats.join(", and "));
                }
            }
        }
        let of_requirements =
            self.0.get(&route_of(true, Requirement::LANE)).filter(|narrowing| narrowing.takes_only_some());
        narrowed.requirements = of_requirements.and_then(Narrowing::as_obstacle);
        narrowed.notices = notices.into_iter().collect();
        narrowed
    }
}

impl Narrowing {
    fn of(entry: &Value, configuration: Configuration, live: &Value, exempt: &[String]) -> Self {
        let mut namespaces = tests(&entry["namespaceSelector"]);
        // The controller's list of tenants, which is a test for a missing name while there are none.
        let is_list = |test: &Expression| is_by_name(test) && !matches!(test, Expression::NotIn(..));
        let of_tenants = text(&entry["name"]).starts_with("tenant-");
        let tenants = namespaces.iter().position(is_list).filter(|_| of_tenants).map(|index| namespaces.remove(index));
        let is_wanted = |name: &String| {
            !Glob::any_matches(exempt, name) && tenants.as_ref().is_none_or(|list| list.matches(&named(name)))
        };
        namespaces.retain_mut(|test| match test {
            Expression::NotIn(key, names) if key == NAMESPACE_NAME_LABEL => {
                names.retain(is_wanted);
                !names.is_empty()
            }
            _ => true,
        });

        let mut objects = tests(&entry["objectSelector"]);
        if entry["name"] == LABEL_GUARD {
            objects.retain(|test| !matches!(test, Expression::Exists(_)));
        }
        let conditions = items(&entry["matchConditions"]).filter_map(|condition| condition["name"].as_str());
        let is_added = |name: &&str| {
            configuration.enforces() && !CHART_CONDITIONS.contains(name) && !rules::CONDITIONS.contains(name)
        };
        Self {
            entry: text(&entry["name"]).to_owned(),
            namespaces,
            objects,
            conditions: conditions.filter(is_added).map(str::to_owned).collect(),
            has_rules: items(&entry["rules"]).next().is_some(),
            is_restricted: is_restricted(live),
        }
    }

    /// What was added, in words. None also while no policy needs the entry.
    fn addition(&self) -> Option<String> {
        let selector = |field: &str, tests: &[Expression]| {
            (!tests.is_empty()).then(|| format!("the {field} `{}`", tests.iter().cloned().collect::<Selector>()))
        };
        let selectors = [selector("namespaceSelector", &self.namespaces), selector("objectSelector", &self.objects)];
        let conditions = self.conditions.iter().map(|name| format!("the match condition {name}"));
        let added = selectors.into_iter().flatten().chain(conditions).join(" and ");
        (self.has_rules && !added.is_empty())
            .then(|| format!("the webhook {} is sent only what passes {added}, which witgate did not add", self.entry))
    }

    /// Whether what has no labels is left out.
    fn takes_only_some(&self) -> bool {
        self.namespaces.iter().chain(&self.objects).any(needs_label)
    }

    fn as_obstacle(&self) -> Option<Obstacle> {
        let message = format!("{}; the cluster's administrator or platform decides that", self.addition()?);
        Some(Obstacle { reason: NARROWED, message })
    }

    async fn obstacle(&self, loaded: &LoadedPolicy, world: &impl World) -> Option<Obstacle> {
        let matches = &loaded.policy().matches;
        let namespace = loaded.id().namespace.as_deref();
        let is_named = |group, kind| matches.kinds.iter().any(|selector| selector.names(group, kind));
        let refused = REFUSED.iter().find(|(group, _, kind)| is_named(group, kind));
        if let Some((_, resource, kind)) = refused.filter(|_| self.is_restricted && namespace.is_none()) {
            let message = format!("this cluster refuses a webhook rule for {resource}; take {kind} out of the match");
            return Some(Obstacle { reason: "RuleRefused", message });
        }
        if let Some(namespace) = namespace {
            // The selector may name other tenants.
            let message = format!(
                "a selector that witgate did not add keeps this namespace's requests from the webhook {}; \
                 `witgate status -A` shows it to the cluster's administrator",
                self.entry
            );
            let is_left_out = self.objects.iter().any(needs_label) || self.leaves_out(namespace, world).await;
            return is_left_out.then_some(Obstacle { reason: NARROWED, message });
        }
        let is_excluded =
            |name: &String| self.namespaces.iter().any(|test| is_by_name(test) && !test.matches(&named(name)));
        let is_none_left = !matches.namespaces.is_empty() && matches.namespaces.iter().all(is_excluded);
        (is_none_left || self.takes_only_some()).then(|| self.as_obstacle()).flatten()
    }

    async fn leaves_out(&self, name: &str, world: &impl World) -> bool {
        let labels = if self.namespaces.iter().all(is_by_name) {
            named(name)
        } else {
            let Ok(Some(namespace)) = world.namespace(name).await else { return true };
            string_map(&namespace["metadata"]["labels"])
        };
        !self.namespaces.iter().all(|test| test.matches(&labels))
    }

    /// A wildcard skips the other refused resources anyway.
    fn unsent_volumes(&self, loaded: &LoadedPolicy) -> Option<String> {
        let kinds = &loaded.policy().matches.kinds;
        let wants = kinds.is_empty() || kinds.iter().any(|selector| selector.covers("", "PersistentVolume"));
        (self.is_restricted && wants && loaded.id().namespace.is_none()).then(|| {
            format!("the webhook {} is sent no PersistentVolumes, since this cluster refuses that", self.entry)
        })
    }
}

/// The API server has checked the selector.
fn tests(selector: &Value) -> Vec<Expression> {
    let LabelSelector { match_labels, match_expressions } = LabelSelector::deserialize(selector).unwrap_or_default();
    let expressions = match_expressions.into_iter().flatten().filter_map(|test| Expression::try_from(test).ok());
    expressions.chain(match_labels.into_iter().flatten().map(|(key, value)| Expression::Equal(key, value))).collect()
}

fn named(name: &str) -> BTreeMap<String, String> {
    BTreeMap::from([(NAMESPACE_NAME_LABEL.to_owned(), name.to_owned())])
}

fn is_by_name(test: &Expression) -> bool {
    use Expression::{DoesNotExist, Equal, Exists, In, NotEqual, NotIn};
    let (In(key, _) | NotIn(key, _) | Equal(key, _) | NotEqual(key, _) | Exists(key) | DoesNotExist(key)) = test;
    key == NAMESPACE_NAME_LABEL
}

/// Whether the test fails for a namespace whose only label is its name.
fn needs_label(test: &Expression) -> bool {
    !test.matches(&named(""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chart_uses_the_names_that_are_taken_to_be_its_own() {
        let chart = concat!(
            include_str!("../../../../charts/witgate/templates/webhooks.yaml"),
            include_str!("../../../../charts/witgate/templates/_helpers.tpl"),
        );
        for name in CHART_CONDITIONS {
            assert!(chart.contains(&format!("- name: {name}\n")), "{name}");
        }
    }
}
