//! The state of this replica, and that of the policies and templates, read at each scrape.

mod resources;

use std::{fmt, time::SystemTime};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
};
pub(crate) use resources::ResourceStates;
use tokio::sync::watch;
use witgate_cluster::tasks;

use crate::{
    Services,
    admission::Coverage,
    certificate::Issued,
    staleness::{STALE_AFTER, WatchHealth},
};

pub(crate) struct ReplicaMetrics {
    pub(crate) services: Services,
    pub(crate) issued: watch::Receiver<Issued>,
    pub(crate) watches: WatchHealth,
}

impl fmt::Debug for ReplicaMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplicaMetrics").finish_non_exhaustive()
    }
}

impl Collector for ReplicaMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut gauge = |name, help, value: f64| {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)
        };
        gauge("witgate_leader", "1 on the replica that holds the lease.", (*self.services.leader.borrow()).into())?;

        let Coverage { set, obstacles, .. } = self.services.coverage.borrow().clone();
        let has_rules = set.is_some() && obstacles.rules.is_none() && obstacles.undiscovered.is_empty();
        let help = "1 while the API server has the rules for all loaded policies.";
        gauge("witgate_rules_stored", help, has_rules.into())?;

        let broken = self.watches.broken();
        let age = |of_policies: bool| {
            let watches = broken.iter().filter(|(_, dependents)| !of_policies || dependents.is_some());
            watches.map(|(watch, _)| watch.broken_for).chain(self.watches.unreachable_for()).max().unwrap_or_default()
        };
        let help = "How long the longest-broken watch has been so, or 0.";
        gauge("witgate_view_age_seconds", help, age(false).as_secs_f64())?;

        let is_enforcing = has_rules && age(true) < STALE_AFTER;
        let help = "1 while the rules are stored and what policies rest on is current.";
        gauge("witgate_enforcing", help, is_enforcing.into())?;

        let left = self.issued.borrow().as_ref().map_or(0.0, |identity| identity.validity.part_left(SystemTime::now()));
        gauge("witgate_certificate_remaining_ratio", "The part of the certificate's lifetime that is left.", left)?;

        let help = "Panics in the work for one template, or for one owner's audit, after which that work began again.";
        let restarts: u64 = tasks::restarts().values().sum();
        let mut counter = encoder.encode_descriptor("witgate_task_restarts", help, None, MetricType::Counter)?;
        counter.encode_counter::<NoLabelSet, _, u64>(&restarts, None)
    }
}
