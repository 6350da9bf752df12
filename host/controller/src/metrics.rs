//! The replica's own state, read at each scrape.

use std::{fmt, sync::Arc, time::UNIX_EPOCH};

use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};
use tokio::sync::watch;
use witgate_evaluate::PolicySet;

use crate::{
    secret::Issued,
    stored::{Configuration, Stored},
};

#[derive(Debug)]
pub(crate) struct Gauges {
    pub(crate) leader: watch::Receiver<bool>,
    pub(crate) issued: watch::Receiver<Issued>,
    pub(crate) stored: watch::Receiver<Option<Stored>>,
    pub(crate) sets: watch::Receiver<Option<Arc<PolicySet>>>,
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let leads = u64::from(*self.leader.borrow());
        let end = self.issued.borrow().as_ref().map_or(UNIX_EPOCH, |identity| identity.validity.end);
        let expiry = end.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let enforcing = self.stored.borrow().as_ref().map(|stored| {
            u64::from(Configuration::ALL.into_iter().all(|own| !own.enforces() || stored.get(own).is_some()))
        });
        let policies = self.sets.borrow().as_ref().map(|set| set.policies().count() as u64);
        for (name, help, value) in [
            ("witgate_leader", "1 on the replica that holds the lease.", Some(leads)),
            ("witgate_enforcing", "0 while the webhook configurations are missing.", enforcing),
            ("witgate_policies", "Policies that this replica has.", policies),
            (
                "witgate_certificate_expiry_timestamp_seconds",
                "When the Secret's certificate ends, or 0 if it holds no usable one.",
                Some(expiry),
            ),
        ] {
            if let Some(value) = value {
                encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
            }
        }
        Ok(())
    }
}
