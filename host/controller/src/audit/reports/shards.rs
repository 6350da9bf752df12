//! Divides one scope's results among Reports.
//!
//! Results are ordered by a digest of their object's name, and a range that is too heavy is halved. So the division
//! follows from the results alone, and a change to one object touches one Report. The ranges are numbered as in a heap.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_reconcile::ObjectKey;
use witgate_semantics::kubernetes::is_part_of_workload;

use super::{CLUSTER_REPORT, FOREIGN_WITHHELD, NO_CONTROLLER, REPORT, resource};
use crate::audit::{
    Status, fingerprint,
    result::{AuditResult, AuditedObject, NamespaceResults},
    store::ReportScope,
};

/// Far below what etcd stores, since every change rewrites a whole Report.
const HEAVIEST: usize = 256 << 10;
const SOURCE: &str = "witgate";
const OF_CLUSTER: &str = "witgate-cluster";
const OF_TENANT: &str = "witgate-tenant";
const WITHHELD: &str = "witgate-withheld";

#[derive(Clone, Copy)]
struct PlacedResult<'a> {
    position: u64,
    weight: usize,
    audited: &'a AuditedObject,
    result: &'a AuditResult,
}

/// The content of one Report.
pub(crate) struct Shard<'a> {
    pub(super) key: ObjectKey,
    entries: Vec<PlacedResult<'a>>,
}

pub(crate) fn of<'a>(scope: &ReportScope, results: &'a NamespaceResults) -> Vec<Shard<'a>> {
    let mut entries = Vec::new();
    for audited in results.iter() {
        for (index, result) in (0..).zip(&audited.results) {
            let position = (u64::from(audited.place) << 32) | (index << 1);
            entries.push(PlacedResult { position, weight: audited.weight_of(result), audited, result });
        }
    }
    entries.sort_by_key(|entry| entry.position);
    let withheld: Vec<_> = entries.iter().filter(|entry| entry.result.is_foreign).copied().collect();
    let series = if scope.owner == Owner::Cluster { OF_CLUSTER } else { OF_TENANT };
    let home = Some(scope.namespace.as_str()).filter(|name| !name.is_empty());
    let mut shards = Vec::new();
    halve(&entries, 1, (home, series), &mut shards);
    halve(&withheld, 1, (None, &format!("{WITHHELD}-{}", scope.namespace)), &mut shards);
    shards
}

fn halve<'a>(entries: &[PlacedResult<'a>], range: u64, series: (Option<&str>, &str), shards: &mut Vec<Shard<'a>>) {
    let bit = range.leading_zeros();
    if bit > 0 && entries.iter().map(|entry| entry.weight).sum::<usize>() > HEAVIEST {
        let (low, high) = entries.split_at(entries.partition_point(|entry| (entry.position >> bit) & 1 == 0));
        halve(low, 2 * range, series, shards);
        halve(high, 2 * range + 1, series, shards);
    } else if !entries.is_empty() {
        let (namespace, name) = series;
        let kind = if namespace.is_some() { REPORT } else { CLUSTER_REPORT };
        let key = ObjectKey::new(&resource(kind), namespace, &format!("{name}-{range}"));
        shards.push(Shard { key, entries: entries.to_vec() });
    }
}

/// None for a Report that audit would not have named so.
pub(super) fn scope_of(key: &ObjectKey) -> Option<ReportScope> {
    let (series, _) = key.name.rsplit_once('-').filter(|(_, range)| range.parse::<u64>().is_ok())?;
    let (owner, namespace) = match (series, key.namespace.as_deref()) {
        (OF_CLUSTER, namespace) => (Owner::Cluster, namespace.unwrap_or_default()),
        (OF_TENANT, Some(namespace)) => (Owner::Tenant(namespace.to_owned()), namespace),
        (_, None) => (Owner::Cluster, series.strip_prefix(WITHHELD)?.strip_prefix('-')?),
        _ => return None,
    };
    Some(ReportScope { owner, namespace: namespace.to_owned() })
}

impl Shard<'_> {
    pub(super) fn fingerprint(&self) -> u64 {
        let each = self.entries.iter().map(|entry| (entry.audited, entry.result));
        let each =
            each.map(|(audited, result)| (&audited.kind, &audited.name, &audited.uid, &audited.controller, result));
        fingerprint(each.collect::<Vec<_>>())
    }

    /// It holds no time, so the same results give the same Report. `home` is the namespace of the objects.
    pub(crate) fn report(&self, home: &str) -> Value {
        let kind = resource(&self.key.kind);
        let count = |status| self.entries.iter().filter(|entry| entry.result.status() == status).count();
        let mut report = json!({
            "apiVersion": kind.api_version,
            "kind": kind.kind,
            "metadata": {"name": self.key.name},
            "source": SOURCE,
            "configuration": {"limits": {"statusFilter": Status::ALL}},
            "summary": BTreeMap::from(Status::ALL.map(|status| (status.name(), count(status)))),
        });
        report["results"] = self.entries.iter().map(|entry| self.result(entry, home)).collect();
        if let Some(namespace) = &self.key.namespace {
            report["metadata"]["namespace"] = json!(namespace);
        }
        report
    }

    fn result(&self, PlacedResult { audited, result, .. }: &PlacedResult, home: &str) -> Value {
        let message = if result.is_foreign && self.key.namespace.is_some() { FOREIGN_WITHHELD } else { result.text() };
        let waiver = result.waiver.as_deref().unwrap_or_default();
        let AuditedObject { kind, name, uid, controller, .. } = audited;
        let controller = match controller {
            Some(controller) => controller.to_string(),
            None if is_part_of_workload(&kind.group, &kind.kind) => NO_CONTROLLER.to_owned(),
            None => String::new(),
        };
        let (api_version, kind) = (kind.api_version.as_str(), &kind.kind);
        let object = [("apiVersion", api_version), ("kind", kind), ("namespace", home), ("name", name), ("uid", uid)];
        json!({
            "source": SOURCE,
            "policy": result.policy.name,
            "category": result.policy.kind,
            "result": result.status(),
            "message": message,
            "resources": [without_empty(object)],
            "properties": without_empty([("action", result.action), ("waiver", waiver), ("controller", &controller)]),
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
    use crate::audit::result::tests::audited;

    fn scope() -> ReportScope {
        ReportScope { owner: Owner::Cluster, namespace: "team-1".to_owned() }
    }

    fn reports(objects: &[Arc<AuditedObject>]) -> Vec<Value> {
        let results = NamespaceResults::from(objects);
        let shards = of(&scope(), &results);
        assert!(shards.iter().all(|shard| scope_of(&shard.key) == Some(scope())));
        assert_eq!(shards.iter().map(|shard| &shard.key).collect::<HashSet<_>>().len(), shards.len());
        shards.iter().map(|shard| shard.report("team-1")).collect()
    }

    #[test]
    fn every_result_is_in_one_small_report_and_a_change_touches_one() {
        let mut objects: Vec<_> = (0..3000).map(|number| audited(&format!("pod-{number}"), &["one", "two"])).collect();
        let huge = "\u{1}".repeat(1 << 20);
        objects.push(audited("loud", &[huge.as_str(); 9]));
        let before = reports(&objects);
        assert!(before.iter().all(|report| report.to_string().len() <= HEAVIEST));
        assert_eq!(before.iter().map(|report| report["results"].as_array().unwrap().len()).sum::<usize>(), 6009);

        objects[7] = audited("pod-7", &["one", "six"]);
        assert_eq!(reports(&objects).iter().zip(&before).filter(|(new, old)| new != old).count(), 1);
    }

    #[test]
    fn a_message_about_another_namespace_is_only_in_a_cluster_report() {
        let plain = audited("web", &["clashes with team-2/api"]);
        let foreign = AuditResult { is_foreign: true, ..plain.results[0].clone() };
        let reports = reports(&[plain.with_results(vec![foreign]).unwrap()]);
        let told: Vec<_> =
            reports.iter().map(|report| (&report["kind"], report.to_string().contains("team-2"))).collect();
        assert_eq!(told, [(&json!("Report"), false), (&json!("ClusterReport"), true)]);
    }
}
