//! Divides a sheet among Reports.
//!
//! Results are ordered by a digest of their object's name, and a range that is too heavy is halved. So the division
//! follows from the results alone, and a change to one object touches one Report. The ranges are numbered as in a heap.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_reconcile::ObjectKey;

use super::definitions::ReportKind;
use crate::audit::{
    board::Topic,
    case::{Case, Outcome, Sheet},
    fingerprint,
};

/// Far below what etcd stores, since every change rewrites a whole Report.
const HEAVIEST: usize = 256 << 10;
const SOURCE: &str = "witgate";
const OF_CLUSTER: &str = "witgate-cluster";
const OF_TENANT: &str = "witgate-tenant";
const WITHHELD: &str = "witgate-withheld";
const RESULTS: [&str; 4] = ["fail", "warn", "error", "skip"];

#[derive(Clone, Copy)]
struct Entry<'a> {
    position: u64,
    weight: usize,
    case: &'a Case,
    outcome: &'a Outcome,
}

/// The content of one Report.
pub(super) struct Shard<'a> {
    pub(super) key: ObjectKey,
    entries: Vec<Entry<'a>>,
}

pub(super) fn of<'a>(topic: &Topic, sheet: &'a Sheet) -> Vec<Shard<'a>> {
    let mut entries = Vec::new();
    for case in sheet.iter() {
        for (index, outcome) in (0..).zip(&case.outcomes) {
            let position = (u64::from(case.place) << 32) | (index << 1);
            entries.push(Entry { position, weight: case.weight_of(outcome), case, outcome });
        }
    }
    entries.sort_by_key(|entry| entry.position);
    let withheld: Vec<_> = entries.iter().filter(|entry| entry.outcome.is_foreign).copied().collect();
    let series = if topic.owner == Owner::Cluster { OF_CLUSTER } else { OF_TENANT };
    let home = Some(topic.namespace.as_str()).filter(|name| !name.is_empty());
    let mut shards = Vec::new();
    halve(&entries, 1, (home, series), &mut shards);
    halve(&withheld, 1, (None, &format!("{WITHHELD}-{}", topic.namespace)), &mut shards);
    shards
}

fn halve<'a>(entries: &[Entry<'a>], range: u64, series: (Option<&str>, &str), shards: &mut Vec<Shard<'a>>) {
    let bit = range.leading_zeros();
    if bit > 0 && entries.iter().map(|entry| entry.weight).sum::<usize>() > HEAVIEST {
        let (low, high) = entries.split_at(entries.partition_point(|entry| (entry.position >> bit) & 1 == 0));
        halve(low, 2 * range, series, shards);
        halve(high, 2 * range + 1, series, shards);
    } else if !entries.is_empty() {
        let (namespace, name) = series;
        let key = ObjectKey::new(&ReportKind::of(namespace).resource(), namespace, &format!("{name}-{range}"));
        shards.push(Shard { key, entries: entries.to_vec() });
    }
}

/// None for a Report that audit would not have named so.
pub(super) fn topic_of(key: &ObjectKey) -> Option<Topic> {
    let (series, _) = key.name.rsplit_once('-').filter(|(_, range)| range.parse::<u64>().is_ok())?;
    let (owner, namespace) = match (series, key.namespace.as_deref()) {
        (OF_CLUSTER, namespace) => (Owner::Cluster, namespace.unwrap_or_default()),
        (OF_TENANT, Some(namespace)) => (Owner::Tenant(namespace.to_owned()), namespace),
        (_, None) => (Owner::Cluster, series.strip_prefix(WITHHELD)?.strip_prefix('-')?),
        _ => return None,
    };
    Some(Topic { owner, namespace: namespace.to_owned() })
}

impl Shard<'_> {
    pub(super) fn fingerprint(&self) -> u64 {
        let each = self.entries.iter().map(|Entry { case, outcome, .. }| (&case.kind, &case.name, &case.uid, outcome));
        fingerprint(each.collect::<Vec<_>>())
    }

    /// It holds no time, so the same results give the same Report. `home` is the namespace of the objects.
    pub(super) fn report(&self, home: &str) -> Value {
        let kind = ReportKind::of(self.key.namespace.as_deref()).resource();
        let count = |result| self.entries.iter().filter(|entry| entry.outcome.result() == result).count();
        let mut report = json!({
            "apiVersion": kind.api_version,
            "kind": kind.kind,
            "metadata": {"name": self.key.name},
            "source": SOURCE,
            "configuration": {"limits": {"statusFilter": RESULTS}},
            "summary": BTreeMap::from(RESULTS.map(|result| (result, count(result)))),
        });
        report["results"] = self.entries.iter().map(|entry| self.result(entry, home)).collect();
        if let Some(namespace) = &self.key.namespace {
            report["metadata"]["namespace"] = json!(namespace);
        }
        report
    }

    fn result(&self, Entry { case, outcome, .. }: &Entry, home: &str) -> Value {
        let message = match outcome.is_foreign && self.key.namespace.is_some() {
            true => "the message is withheld, since it may quote another namespace; an administrator can read it",
            false => outcome.text(),
        };
        let waiver = outcome.waiver.as_deref().unwrap_or_default();
        let (api_version, kind) = (&case.kind.api_version, &case.kind.kind);
        let object = [
            ("apiVersion", &**api_version),
            ("kind", kind),
            ("namespace", home),
            ("name", &case.name),
            ("uid", &case.uid),
        ];
        json!({
            "source": SOURCE,
            "policy": outcome.policy.name,
            "category": outcome.policy.kind,
            "result": outcome.result(),
            "message": message,
            "resources": [without_empty(object)],
            "properties": without_empty([("action", outcome.action), ("waiver", waiver)]),
        })
    }
}

fn without_empty<'a>(fields: impl IntoIterator<Item = (&'a str, &'a str)>) -> BTreeMap<&'a str, &'a str> {
    fields.into_iter().filter(|(_, value)| !value.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use std::{collections::HashSet, sync::Arc};

    use super::*;
    use crate::audit::case::tests::case;

    fn topic() -> Topic {
        Topic { owner: Owner::Cluster, namespace: "team-1".to_owned() }
    }

    fn reports(cases: &[Arc<Case>]) -> Vec<Value> {
        let sheet = Sheet::from(cases);
        let shards = of(&topic(), &sheet);
        assert!(shards.iter().all(|shard| topic_of(&shard.key) == Some(topic())));
        assert_eq!(shards.iter().map(|shard| &shard.key).collect::<HashSet<_>>().len(), shards.len());
        shards.iter().map(|shard| shard.report("team-1")).collect()
    }

    #[test]
    fn every_result_is_in_one_small_report_and_a_change_touches_one() {
        let mut cases: Vec<_> = (0..3000).map(|number| case(&format!("pod-{number}"), &["one", "two"])).collect();
        let huge = "\u{1}".repeat(1 << 20);
        cases.push(case("loud", &[huge.as_str(); 9]));
        let before = reports(&cases);
        assert!(before.iter().all(|report| report.to_string().len() <= HEAVIEST));
        assert_eq!(before.iter().map(|report| report["results"].as_array().unwrap().len()).sum::<usize>(), 6009);

        cases[7] = case("pod-7", &["one", "six"]);
        assert_eq!(reports(&cases).iter().zip(&before).filter(|(new, old)| new != old).count(), 1);
    }

    #[test]
    fn a_message_about_another_namespace_is_only_in_a_cluster_report() {
        let plain = case("web", &["clashes with team-2/api"]);
        let foreign = Outcome { is_foreign: true, ..plain.outcomes[0].clone() };
        let reports = reports(&[Case::new(&plain.kind, "web", "uid", vec![foreign]).unwrap()]);
        let told: Vec<_> = reports.iter().map(|own| (&own["kind"], own.to_string().contains("team-2"))).collect();
        assert_eq!(told, [(&json!("Report"), false), (&json!("ClusterReport"), true)]);
    }
}
