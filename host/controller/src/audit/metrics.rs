//! The gauges of audit's results. Only the lease holder has them, so that a standby never looks like a stalled audit.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    fmt,
    sync::Arc,
    time::SystemTime,
};

use itertools::Itertools;
use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};
use witgate_api::model::Owner;
use witgate_webhook::{MOST_NAMED, labels_of};

use super::{AuditResults, AuditView, Status};
use crate::metrics::encode_gauges;

pub(super) struct Scraper(pub(super) Arc<AuditView>);

impl fmt::Debug for Scraper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scraper").finish_non_exhaustive()
    }
}

impl Collector for Scraper {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let all = self.0.results();
        let Some(of_cluster) = all.get(&Owner::Cluster) else { return Ok(()) };
        encode_cluster(&mut encoder, of_cluster)?;

        let policies = all.values().flat_map(|results| &results.counts).map(|(id, counts)| (id, counts.violations));
        // Tenants cannot take the series of the cluster's policies.
        let policies = policies.sorted_by_key(|(id, count)| (id.namespace.is_some(), Reverse(*count), *id));
        let series = policies.take(MOST_NAMED).map(|(id, count)| (labels_of(id), count));
        let help = "Violations of a policy that no waiver covers.";
        encode_gauges(&mut encoder, "witgate_audit_policy_violations", help, series)?;

        let help = "Violations in a namespace that no waiver covers, of the cluster's policies or of its own.";
        encode_gauges(&mut encoder, "witgate_audit_namespace_violations", help, by_namespace(&all))
    }
}

fn encode_cluster(encoder: &mut DescriptorEncoder, results: &AuditResults) -> fmt::Result {
    let AuditResults { objects, started, took, .. } = *results;
    let seconds = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    for (name, help, value) in [
        ("witgate_audit_objects", "Objects that the cluster's policies audit.", objects as u64),
        ("gatekeeper_audit_last_run_time", "When audit last began to catch up.", seconds(started)),
        ("gatekeeper_audit_last_run_end_time", "When audit last caught up.", seconds(started + took)),
    ] {
        encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
    }
    let mut counts = BTreeMap::from(Status::ALL.map(|status| ([("result", status.name())], 0)));
    for (_, _, result) in results.iter() {
        *counts.entry([("result", result.status().name())]).or_default() += 1;
    }
    encode_gauges(encoder, "witgate_audit_results", "Results of the cluster's policies.", counts)
}

/// The namespace is `owner`, and not the first label: that is how the server finds the series that name a tenant.
fn by_namespace(all: &BTreeMap<Owner, Arc<AuditResults>>) -> Vec<([(&'static str, String); 2], u32)> {
    const POLICIES: [&str; 2] = ["cluster", "tenant"];
    let mut counts = HashMap::from([("", [0, 0])]);
    for (owner, results) in all {
        for (namespace, _, _) in results.iter().filter(|(_, _, result)| result.status().is_violation()) {
            counts.entry(namespace).or_default()[usize::from(*owner != Owner::Cluster)] += 1;
        }
    }
    let worst = counts.into_iter().sorted_by_key(|(name, counts)| (!name.is_empty(), Reverse(*counts), *name));
    let series = worst.take(MOST_NAMED).flat_map(|(namespace, counts)| {
        let present = POLICIES
            .into_iter()
            .zip(counts)
            .filter(move |(policies, count)| *count > 0 || (*policies, namespace) == ("cluster", ""));
        present
            .map(move |(policies, count)| ([("policies", policies.to_owned()), ("owner", namespace.to_owned())], count))
    });
    series.collect()
}
