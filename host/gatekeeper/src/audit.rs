//! Turns the cluster's results into Gatekeeper's Constraint status, and compares them with Gatekeeper's own.

use std::{
    collections::{BTreeMap, BinaryHeap, HashMap},
    sync::Arc,
};

use jiff::Timestamp;
use serde_json::{Value, json};
use witgate_api::{
    model::{Id, Point},
    resources::Action,
};
use witgate_controller::{
    audit::{AuditResult, AuditResults, AuditedObject, cut},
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

/// Audit's part of a Constraint's status.
#[derive(PartialEq)]
pub(crate) struct AuditStatus {
    /// RFC 3339.
    pub(crate) timestamp: String,
    pub(crate) total: usize,
    pub(crate) violations: Vec<Value>,
}

/// One Constraint's results.
#[derive(Default)]
struct ConstraintResults<'a> {
    is_scoped: bool,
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
        let mut statuses = HashMap::new();
        let mut counts = Gauges::default();
        if let Some(results) = &results {
            let by_constraint =
                group_by_constraint(results, &view, controller.options.constraint_violations_limit.into());
            counts = count(results, &by_constraint);
            let earlier = controller.audited.lock().clone();
            for (id, constraint) in by_constraint {
                let in_this_round = earlier.get(id).filter(|_| last_round == Some(results.round));
                statuses.insert(
                    id.clone(),
                    Arc::new(audit_status(results, id, constraint, in_this_round.map(Arc::as_ref))),
                );
            }
        }
        if last_round.is_some() || results.is_some() {
            *controller.audited.lock() = statuses;
            controller.metrics.set_audit_gauges(counts);
            controller.wake.notify_one();
        }
        last_round = results.map(|results| results.round);
        tokio::select! {
            _ = latest.changed() => {}
            Ok(()) = views.changed() => tokio::time::sleep(controller.services.options.audit_gathering()).await,
        }
    }
}

fn group_by_constraint<'a>(
    results: &'a AuditResults,
    view: &'a View,
    limit: usize,
) -> BTreeMap<&'a Id, ConstraintResults<'a>> {
    let audited = view.constraints.iter().filter(|(id, _)| results.policy(id).is_some());
    let start = |(id, stored): (&'a Id, &'a Arc<Value>)| {
        let comparison = Comparison::new(&stored["status"]).filter(|_| view.mode != Mode::Own);
        (
            id,
            ConstraintResults {
                is_scoped: stored["spec"]["enforcementAction"] == SCOPED,
                comparison,
                ..ConstraintResults::default()
            },
        )
    };
    let mut by_constraint: BTreeMap<_, _> = audited.map(start).collect();
    for (namespace, object, result) in results.iter() {
        if let Some(constraint) = by_constraint.get_mut(&*result.policy) {
            constraint.add(namespace, object, result, limit);
        }
    }
    by_constraint
}

impl<'a> ConstraintResults<'a> {
    fn add(&mut self, namespace: &'a str, object: &'a AuditedObject, result: &'a AuditResult, limit: usize) {
        if let Some(comparison) = &mut self.comparison {
            comparison.add([&object.kind.kind, namespace, &object.name], result.message.as_deref());
        }
        if result.waiver.is_none() {
            let (kind, action) = (&object.kind, if self.is_scoped { SCOPED } else { result.action });
            self.total += 1;
            self.smallest.push([
                &kind.group,
                &kind.version,
                &kind.kind,
                namespace,
                &object.name,
                result.text(),
                action,
            ]);
            if self.smallest.len() > limit {
                self.smallest.pop();
            }
        }
    }

    /// In descending order. `actions` are the Constraint's in audit.
    fn violations(self, actions: &[&str]) -> Vec<Value> {
        let violation = |[group, version, kind, namespace, name, message, action]: Violation| {
            let mut violation = json!({
                "group": group, "version": version, "kind": kind, "name": name,
                "message": cut(message, LONGEST_MESSAGE), "enforcementAction": action,
            });
            if !namespace.is_empty() {
                violation["namespace"] = json!(namespace);
            }
            if self.is_scoped {
                violation["enforcementActions"] = json!(actions);
            }
            violation
        };
        self.smallest.into_sorted_vec().into_iter().rev().map(violation).collect()
    }
}

/// Between rounds, the time moves only with the results, so that a change elsewhere writes nothing here.
fn audit_status(
    results: &AuditResults,
    id: &Id,
    constraint: ConstraintResults,
    old: Option<&AuditStatus>,
) -> AuditStatus {
    let enforcement = results.policy(id).map(|loaded| &loaded.policy().enforcement);
    let actions: Vec<_> =
        enforcement.into_iter().flat_map(|enforcement| enforcement.actions(Point::Audit)).map(Action::name).collect();
    let total = constraint.total;
    let violations = constraint.violations(&actions);
    let same = old.filter(|old| old.total == total && old.violations == violations);
    let started = Timestamp::try_from(results.started).unwrap_or_default();
    let timestamp = same.map_or_else(|| format!("{started:.0}"), |old| old.timestamp.clone());
    AuditStatus { timestamp, total, violations }
}

fn count(results: &AuditResults, by_constraint: &BTreeMap<&Id, ConstraintResults>) -> Gauges {
    let actions = [Action::Deny.name(), Action::Dryrun.name(), Action::Warn.name(), SCOPED];
    let mut violations = BTreeMap::from(actions.map(|action| (action, 0)));
    for (_, _, result) in results.iter().filter(|(_, _, result)| result.waiver.is_none()) {
        if let Some(constraint) = by_constraint.get(&*result.policy) {
            *violations.entry(if constraint.is_scoped { SCOPED } else { result.action }).or_default() += 1;
        }
    }
    let mut counts = Gauges::default();
    for (action, count) in violations {
        counts.add(VIOLATIONS, &[("enforcement_action", action)], count);
    }
    counts.declare(DISAGREEMENTS);
    for (id, comparison) in
        by_constraint.iter().filter_map(|(id, constraint)| Some((id, constraint.comparison.as_ref()?)))
    {
        counts.add(DISAGREEMENTS, &[("kind", &id.kind), ("name", &id.name)], comparison.differences());
    }
    counts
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
            if let Some(position) = listed.iter().position(|theirs| message.as_ref().is_none_or(|ours| ours == theirs))
            {
                listed.swap_remove(position);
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
