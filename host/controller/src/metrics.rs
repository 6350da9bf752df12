//! The replica's own state, read at each scrape.

use std::{fmt, time::SystemTime};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet},
    metrics::MetricType,
};
use tokio::sync::watch;
use witgate_cluster::tasks;

use crate::{
    admission::Coverage,
    secret::Issued,
    staleness::{BRIEF, Views},
};

pub(crate) struct Gauges {
    pub(crate) leader: watch::Receiver<bool>,
    pub(crate) issued: watch::Receiver<Issued>,
    pub(crate) coverage: watch::Receiver<Coverage>,
    pub(crate) views: Views,
}

impl fmt::Debug for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gauges").finish_non_exhaustive()
    }
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut gauge = |name, help, value: f64| {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)
        };
        gauge("witgate_leader", "1 on the replica that holds the lease.", (*self.leader.borrow()).into())?;

        let Coverage { set, obstacles, .. } = self.coverage.borrow().clone();
        let has_rules = set.is_some() && obstacles.rules.is_none() && obstacles.undiscovered.is_empty();
        gauge(
            "witgate_rules_stored",
            "1 while the API server has the rules for all loaded policies.",
            has_rules.into(),
        )?;
        let broken = self.views.broken();
        let age = |of_policies: bool| {
            let watches = broken.iter().filter(|(_, dependants)| !of_policies || dependants.is_some());
            watches.map(|(watch, _)| watch.broken_for).chain(self.views.unreachable_for()).max().unwrap_or_default()
        };
        gauge(
            "witgate_view_age_seconds",
            "How long the longest-broken watch has been so, or 0.",
            age(false).as_secs_f64(),
        )?;
        let is_enforcing = has_rules && age(true) < BRIEF;
        gauge(
            "witgate_enforcing",
            "1 while the rules are stored and what policies rest on is current.",
            is_enforcing.into(),
        )?;

        let left = self.issued.borrow().as_ref().map_or(0.0, |identity| identity.validity.part_left(SystemTime::now()));
        gauge("witgate_certificate_remaining_ratio", "The part of the certificate's lifetime that is left.", left)?;

        let help = "Panics in the work for one template, or for one owner's audit, after which that work began again.";
        let restarts: u64 = tasks::restarts().values().sum();
        let mut counter = encoder.encode_descriptor("witgate_task_restarts", help, None, MetricType::Counter)?;
        counter.encode_counter::<NoLabelSet, _, u64>(&restarts, None)
    }
}
