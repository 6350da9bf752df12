//! Turns the cluster's results into Gatekeeper's Constraint status, and compares them with Gatekeeper's own.

use std::{
    collections::{BTreeMap, BinaryHeap, HashMap},
    sync::Arc,
    time::SystemTime,
};

use jiff::Timestamp;
use serde_json::{Value, json};
use witgate_api::{
    model::{Id, Point},
    resources::Action,
};
use witgate_controller::{
    audit::{AuditResults, AuditedObject, cut},
    format::Mode,
};
use witgate_semantics::kubernetes::{items, text};

use crate::{
    Controller, View,
    metrics::{DISAGREEMENTS, Gauges, VIOLATIONS},
};

const LONGEST_MESSAGE: usize = 256;
const SCOPED: &str = "scoped";

/// Ordered as Gatekeeper orders them: by group, version, kind, namespace, name, message and action.
type Violation<'a> = [&'a str; 7];
/// Audit's fields of each Constraint's status, and the gauges.
type Summary = (HashMap<Id, Arc<Value>>, Gauges);

/// One Constraint's results.
#[derive(Default)]
struct ConstraintResults<'a> {
    /// Its actions in audit, if its enforcementAction is `scoped`.
    scoped_actions: Option<Vec<&'static str>>,
    total: usize,
    smallest: BinaryHeap<Violation<'a>>,
    comparison: Option<Comparison<'a>>,
}

/// Gatekeeper gives a count and only the first violations, so this finds the fewest that the two audits must differ by.
struct Comparison<'a> {
    /// The messages that it lists and witgate has not given, by kind, namespace and name.
    unmatched: HashMap<[&'a str; 3], Vec<&'a str>>,
    theirs: usize,
    /// With what is waived, since Gatekeeper knows no waivers.
    ours: usize,
}

/// Runs for ever.
pub(crate) async fn run(controller: &Controller) {
    let mut latest = controller.services.audit_results.subscribe();
    let mut views = controller.view.subscribe();
    let mut last_round = None;
    loop {
        let results = latest.borrow_and_update().clone();
        let view = views.borrow_and_update().clone();
        if last_round.is_some() || results.is_some() {
            let summary = results.as_ref().map(|results| summarize(controller, results, &view, last_round));
            let (statuses, gauges) = summary.unwrap_or_default();
            *controller.audited.lock() = statuses;
            *controller.metrics.gauges.of_audit.lock() = gauges;
            controller.wake.notify_one();
        }
        last_round = results.map(|results| results.round);
        tokio::select! {
            _ = latest.changed() => {}
            Ok(()) = views.changed() => tokio::time::sleep(controller.services.options.audit_gathering()).await,
        }
    }
}

fn summarize(controller: &Controller, results: &AuditResults, view: &View, last_round: Option<SystemTime>) -> Summary {
    let mut by_constraint = BTreeMap::new();
    for (id, stored) in &view.constraints {
        let Some(loaded) = results.policy(id) else { continue };
        let actions = loaded.policy().enforcement.actions(Point::Audit).map(Action::name);
        let scoped_actions = (stored["spec"]["enforcementAction"] == SCOPED).then(|| actions.collect());
        let comparison = Comparison::new(&stored["status"]).filter(|_| view.mode != Mode::Own);
        by_constraint.insert(id, ConstraintResults { scoped_actions, comparison, ..ConstraintResults::default() });
    }
    let actions = [Action::Deny.name(), Action::Dryrun.name(), Action::Warn.name(), SCOPED];
    let mut by_action = BTreeMap::from(actions.map(|action| (action, 0)));
    for (namespace, AuditedObject { kind, name, .. }, result) in results.iter() {
        let Some(constraint) = by_constraint.get_mut(&*result.policy) else { continue };
        if let Some(comparison) = &mut constraint.comparison {
            comparison.add([&kind.kind, namespace, name], result.message.as_deref());
        }
        if result.waiver.is_none() {
            let action = if constraint.scoped_actions.is_some() { SCOPED } else { result.action };
            *by_action.entry(action).or_default() += 1;
            constraint.total += 1;
            constraint.smallest.push([&kind.group, &kind.version, &kind.kind, namespace, name, result.text(), action]);
            if constraint.smallest.len() > controller.options.constraint_violations_limit.into() {
                constraint.smallest.pop();
            }
        }
    }

    let (mut statuses, mut gauges) = Summary::default();
    for (action, count) in by_action {
        gauges.add(VIOLATIONS, &[("enforcement_action", action)], count);
    }
    gauges.declare(DISAGREEMENTS);
    let earlier = controller.audited.lock().clone();
    for (id, constraint) in by_constraint {
        if let Some(comparison) = &constraint.comparison {
            gauges.add(DISAGREEMENTS, &[("kind", &id.kind), ("name", &id.name)], comparison.differences());
        }
        let in_this_round = earlier.get(id).filter(|_| last_round == Some(results.round));
        statuses.insert(id.clone(), constraint.into_status(results.started, in_this_round));
    }
    (statuses, gauges)
}

impl ConstraintResults<'_> {
    /// Between rounds, the time moves only with the results, so that a change elsewhere writes nothing here.
    fn into_status(self, started: SystemTime, in_this_round: Option<&Arc<Value>>) -> Arc<Value> {
        let violation = |[group, version, kind, namespace, name, message, action]: Violation| {
            let mut violation = json!({
                "group": group, "version": version, "kind": kind, "name": name,
                "message": cut(message, LONGEST_MESSAGE), "enforcementAction": action,
            });
            if !namespace.is_empty() {
                violation["namespace"] = json!(namespace);
            }
            if let Some(actions) = &self.scoped_actions {
                violation["enforcementActions"] = json!(actions);
            }
            violation
        };
        let started = Timestamp::try_from(started).unwrap_or_default();
        let mut status = json!({"auditTimestamp": format!("{started:.0}"), "totalViolations": self.total});
        if !self.smallest.is_empty() {
            status["violations"] = self.smallest.into_sorted_vec().into_iter().rev().map(violation).collect();
        }
        let is_same =
            |old: &&Arc<Value>| ["totalViolations", "violations"].iter().all(|name| old[name] == status[name]);
        in_this_round.filter(is_same).cloned().unwrap_or_else(|| Arc::new(status))
    }
}

impl<'a> Comparison<'a> {
    /// None before Gatekeeper has audited the Constraint.
    fn new(status: &'a Value) -> Option<Self> {
        status.get("auditTimestamp")?;
        let mut unmatched: HashMap<_, Vec<_>> = HashMap::new();
        for listed in items(&status["violations"]) {
            let object = ["kind", "namespace", "name"].map(|field| text(&listed[field]));
            unmatched.entry(object).or_default().push(text(&listed["message"]));
        }
        let theirs = status["totalViolations"].as_u64().and_then(|total| total.try_into().ok()).unwrap_or_default();
        Some(Self { unmatched, theirs, ours: 0 })
    }

    /// A withheld message matches any.
    fn add(&mut self, object: [&'a str; 3], message: Option<&str>) {
        self.ours += 1;
        if let Some(listed) = self.unmatched.get_mut(&object) {
            let message = message.map(|text| cut(text, LONGEST_MESSAGE));
            if let Some(index) = listed.iter().position(|theirs| message.as_ref().is_none_or(|ours| ours == theirs)) {
                listed.swap_remove(index);
            }
        }
    }

    fn differences(&self) -> usize {
        let missed: usize = self.unmatched.values().map(Vec::len).sum();
        missed + self.ours.abs_diff(self.theirs.saturating_sub(missed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn audits_differ_by_what_only_one_of_them_has_found() {
        let differences = |total: usize, ours: &[(&str, Option<&str>)]| {
            let listed = json!([{"kind": "Pod", "namespace": "a", "name": "x", "message": "bad"}]);
            let status = json!({"auditTimestamp": "then", "totalViolations": total, "violations": listed});
            let mut comparison = Comparison::new(&status).unwrap();
            ours.iter().for_each(|(name, message)| comparison.add(["Pod", "a", name], *message));
            comparison.differences()
        };
        assert_eq!(differences(2, &[("x", Some("bad")), ("unlisted", Some("bad"))]), 0);
        assert_eq!(differences(1, &[("x", None)]), 0);
        assert_eq!(differences(1, &[]), 1);
        assert_eq!(differences(1, &[("x", Some("other words"))]), 2);
        assert_eq!(differences(4, &[("x", Some("bad"))]), 3);
        assert!(Comparison::new(&json!({"byPod": []})).is_none());
    }
}
