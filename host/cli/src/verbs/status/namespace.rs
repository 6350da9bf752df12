//! The cluster's policies and the waivers of one namespace. A tenant cannot read those, so the replicas are asked.

use std::io::{self, Write};

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use witgate_api::resources::{KindSelector, WorkloadRef};
use witgate_cluster::Cluster;
use witgate_controller::admission::decisions::{Decision, Outcome, Selection};
use witgate_evaluate::{Applying, ApplyingPolicy, ApplyingWaiver};

use super::{Item, RECENT, Report, Trouble, write_section};
use crate::verbs::decisions::ask;

const APPLYING: &str = "the cluster policies and waivers that apply here";

/// Adds the cluster's policies that apply, deny or warn, and the waivers. What cannot be learned is no failure.
pub(super) async fn add_cluster_policies(report: &mut Report, cluster: &Cluster, namespace: &str) {
    let selection =
        Selection { overview: true, outcomes: vec![Outcome::Denied, Outcome::Warned], ..Selection::default() };
    let answer = match ask(cluster, namespace, async |query| query.list(selection).await).await {
        Ok(answer) => answer,
        Err(error) => return report.unknown.push(format!("{APPLYING}, and what they denied: {error}")),
    };
    match answer.applying.transpose() {
        Ok(applying) => report.applying = applying,
        Err(cause) => report.unknown.push(format!("{APPLYING}: {cause}")),
    }
    let silence = |replica| format!("what cluster policies denied on the replica {replica}: it did not answer");
    report.unknown.extend(answer.unreachable.iter().map(silence));
    let recent =
        answer.decisions.iter().rev().filter(|decision| Timestamp::now().duration_since(decision.time) < RECENT);
    report.items.extend(recent.unique_by(|decision| (&decision.policy, decision.outcome)).map(item_of));
}

fn item_of(decision: &Decision) -> Item {
    let (trouble, reason) =
        if decision.outcome == Outcome::Denied { (Trouble::Denying, "Denied") } else { (Trouble::Warning, "Warned") };
    let message = format!("last at {:.0}: {}: {}", decision.time, decision.request(), decision.lines().join("; "));
    Item::new(trouble, decision.policy.clone(), reason.to_owned(), message)
}

pub(super) fn write_applying(out: &mut impl Write, Applying { policies, waivers }: &Applying) -> io::Result<()> {
    write_section(out, "Cluster policies that apply", policies.iter().map(describe_policy))?;
    write_section(out, "Waivers that apply", waivers.iter().map(describe_waiver))
}

fn describe_policy(policy: &ApplyingPolicy) -> (String, [String; 1]) {
    let ApplyingPolicy { id, action, mutates, kinds, operations, only_some_objects, .. } = policy;
    let verb = if *mutates { "checks or patches" } else { "checks" };
    let operations = operations.iter().map(|operation| operation.name()).join(", ");
    let kinds = if kinds.is_empty() { "any kind".to_owned() } else { kinds.iter().map(describe_kinds).join(", ") };
    let limit = if *only_some_objects { ", only with certain labels or names" } else { "" };
    let date = policy.deny_from.map(|date| format!(", deny from {date:.0}")).unwrap_or_default();
    let existing = if policy.allows_existing_violations { "; existing violations may stay" } else { "" };
    let broken = if policy.is_broken { "; it is not loaded, and fails on all of them" } else { "" };
    (format!("{id}  {}{date}", action.name()), [format!("{verb} {operations} of {kinds}{limit}{existing}{broken}")])
}

fn describe_kinds(KindSelector { api_groups, kinds }: &KindSelector) -> String {
    let is_any = |names: &[String]| names.is_empty() || names.iter().any(|name| name == "*");
    let mut groups = api_groups.iter().map(|group| if group.is_empty() { "the core group" } else { group });
    match (is_any(kinds), is_any(api_groups)) {
        (false, _) => kinds.join(", "),
        (true, true) => "any kind".to_owned(),
        (true, false) => format!("any kind in {}", groups.join(" or ")),
    }
}

fn describe_waiver(waiver: &ApplyingWaiver) -> (String, [String; 1]) {
    let ApplyingWaiver { name, policies, expires, workloads, users, only_some_users, only_some_violations, messages } =
        waiver;
    let workload = |WorkloadRef { kind, name, .. }: &WorkloadRef| kind.iter().chain([name]).join(" ");
    let objects =
        if workloads.is_empty() { "all objects".to_owned() } else { workloads.iter().map(workload).join(", ") };
    let requests = match users.as_slice() {
        _ if !only_some_users => String::new(),
        [] => ", only for certain other users".to_owned(),
        users => format!(", only for certain users, including {}", users.join(", ")),
    };
    let violations = match messages.as_slice() {
        _ if !only_some_violations => String::new(),
        [] => ", only for certain violations".to_owned(),
        patterns => format!(", only for violations that match `{}`", patterns.join("` or `")),
    };
    let details = format!("exempts {objects} from {}{violations}{requests}", policies.iter().join(", "));
    (format!("PolicyWaiver {name}  until {expires:.0}"), [details])
}
