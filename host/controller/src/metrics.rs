//! The replica's own state, read at each scrape.

use std::{fmt, time::SystemTime};

use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};
use tokio::sync::watch;

use crate::{
    secret::Issued,
    stored::{Configuration, Stored},
};

#[derive(Debug)]
pub(crate) struct Gauges {
    pub(crate) leader: watch::Receiver<bool>,
    pub(crate) issued: watch::Receiver<Issued>,
    pub(crate) stored: watch::Receiver<Option<Stored>>,
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut gauge = |name, help, value: f64| {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)
        };
        gauge("witgate_leader", "1 on the replica that holds the lease.", (*self.leader.borrow()).into())?;
        if let Some(stored) = &*self.stored.borrow() {
            let enforcing = Configuration::ALL.into_iter().all(|own| !own.enforces() || stored.get(own).is_some());
            gauge("witgate_enforcing", "0 while the webhook configurations are missing.", enforcing.into())?;
        }
        let left = self.issued.borrow().as_ref().map_or(0.0, |identity| identity.validity.part_left(SystemTime::now()));
        gauge("witgate_certificate_remaining_ratio", "The part of the certificate's lifetime that is left.", left)
    }
}
