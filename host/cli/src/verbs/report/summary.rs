//! Sums results up by policy, namespace and workload. It is also the JSON that `-o json` prints.

use std::{cmp::Reverse, collections::BTreeMap};

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;
use witgate_api::{model::Id, resources::AuditCounts};
use witgate_controller::audit::{ObjectName, ReportedResult};

use super::gaps::{Gap, Gaps};

#[derive(Serialize)]
pub(super) struct Entry {
    #[serde(flatten)]
    pub(super) result: ReportedResult,
    /// The object itself, unless it is part of a workload.
    pub(super) workload: ObjectName,
}

impl Entry {
    pub(super) fn key(&self) -> (&str, &ObjectName, &ReportedResult) {
        (&self.result.namespace, &self.workload, &self.result)
    }
}

/// The first three count what has a violation.
#[derive(Default, Serialize)]
pub(super) struct Totals {
    pub(super) namespaces: usize,
    pub(super) workloads: usize,
    pub(super) objects: usize,
    #[serde(flatten)]
    pub(super) counts: AuditCounts,
}

#[derive(Serialize)]
pub(super) struct Row<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) policy: Option<&'a Id>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) namespace: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) workload: Option<&'a ObjectName>,
    #[serde(flatten)]
    pub(super) totals: Totals,
    /// Never empty.
    #[serde(skip)]
    pub(super) entries: Vec<&'a Entry>,
}

/// What the report is about. None stands for all.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Scope<'a> {
    pub(super) namespace: Option<&'a str>,
    pub(super) policy: Option<String>,
    pub(super) workload: Option<String>,
    pub(super) from_files: bool,
    pub(super) local: bool,
}

#[derive(Serialize)]
pub(super) struct Summary<'a> {
    pub(super) complete: bool,
    pub(super) gaps: Vec<Gap>,
    pub(super) note: Option<&'static str>,
    #[serde(flatten)]
    pub(super) scope: Scope<'a>,
    pub(super) time: String,
    pub(super) total: Totals,
    pub(super) policies: Vec<Row<'a>>,
    pub(super) namespaces: Vec<Row<'a>>,
    pub(super) workloads: Vec<Row<'a>>,
    pub(super) results: &'a [Entry],
}

/// A namespace as people read it.
pub(super) fn place(namespace: &str) -> &str {
    if namespace.is_empty() { "(cluster)" } else { namespace }
}

impl Totals {
    /// `entries` are in order, so equal things are next to each other.
    fn of<'a>(entries: impl Iterator<Item = &'a Entry> + Clone) -> Self {
        let mut counts = AuditCounts::default();
        entries.clone().for_each(|entry| entry.result.result.add_to(&mut counts));
        let violations = entries.filter(|entry| entry.result.result.is_violation());
        let keys = violations.map(|Entry { result, workload }| (&result.namespace, workload, &result.object));
        Self {
            namespaces: keys.clone().map(|key| key.0).filter(|name| !name.is_empty()).dedup().count(),
            workloads: keys.clone().map(|key| (key.0, key.1)).dedup().count(),
            objects: keys.dedup().count(),
            counts,
        }
    }
}

impl<'a> Summary<'a> {
    pub(super) fn new(scope: Scope<'a>, Gaps { all: gaps, note }: Gaps, entries: &'a [Entry]) -> Self {
        let mut workloads = rows(entries, |entry| (None, Some(&entry.result.namespace), Some(&entry.workload)));
        workloads.retain(|row| row.workload.is_some_and(|workload| !workload.name.is_empty()));
        Self {
            complete: gaps.is_empty(),
            gaps,
            note,
            scope,
            time: format!("{:.0}", Timestamp::now()),
            total: Totals::of(entries.iter()),
            policies: rows(entries, |entry| (Some(&entry.result.policy), None, None)),
            namespaces: rows(entries, |entry| (None, Some(&entry.result.namespace), None)),
            workloads,
            results: entries,
        }
    }
}

/// The rows with the most violating workloads come first.
fn rows<'a>(
    entries: &'a [Entry],
    key: impl Fn(&'a Entry) -> (Option<&'a Id>, Option<&'a str>, Option<&'a ObjectName>),
) -> Vec<Row<'a>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    entries.iter().for_each(|entry| groups.entry(key(entry)).or_default().push(entry));
    let rows = groups.into_iter().map(|((policy, namespace, workload), entries)| Row {
        policy,
        namespace,
        workload,
        totals: Totals::of(entries.iter().copied()),
        entries,
    });
    rows.sorted_by_key(|Row { totals, .. }| Reverse((totals.workloads, totals.counts.violations, totals.counts.errors)))
        .collect()
}
