//! Notices the failed calls that no replica sees, and brings those that one does see to the lease holder.
//!
//! Each replica renews a Lease of its own, which says whether it answers and whether the password is exposed. Calls may
//! have failed if a Lease goes without renewal or is left behind, or if a replica turns ready while no other is.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use witgate_api::LEASE_ANSWERING;
use witgate_cluster::{Backoff, explain};

use crate::{admission::decisions::Replicas, certificate::Tls, publish};

const EXPOSED: &str = "witgate.dev/exposed-password";

/// How often the replica looks at its own state, which takes no request.
const TICK: Duration = Duration::from_millis(250);
const RENEW_PERIOD: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// A replica that has not renewed for this long has ended, hangs or is cut off.
const SILENT_AFTER: Duration = Duration::from_secs(10);
/// Calls go on failing until the kubelet has seen a replica ready and the Service has followed.
const REACHABLE_AFTER: Duration = Duration::from_secs(5);
/// A new installation's first password is kept if the replica is ready this soon after it.
const FIRST_START: Duration = Duration::from_secs(10);

pub(crate) struct Heartbeat {
    replicas: Replicas,
    tls: Tls,
    leading: watch::Receiver<bool>,
    start: Phase,
    /// The annotations of the last renewal, and its time.
    renewed: Option<(Value, Instant)>,
    /// The other replicas' Leases by name, while this one leads.
    others: HashMap<String, ObservedLease>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Unannounced,
    /// With whether an earlier process of this name has left its Lease behind.
    Unready {
        crashed: bool,
    },
    /// The password counts as exposed from this time.
    AfterOutage(Instant),
    Done,
}

/// Timed on this replica's clock.
struct ObservedLease {
    version: Option<String>,
    since: Instant,
    is_silent: bool,
}

impl Heartbeat {
    pub(crate) fn new(replicas: Replicas, tls: Tls, leading: watch::Receiver<bool>) -> Self {
        Self { replicas, tls, leading, start: Phase::Unannounced, renewed: None, others: HashMap::new() }
    }

    /// Runs for ever.
    pub(crate) async fn run(&mut self, is_ready: impl Fn() -> bool) {
        let mut backoff = Backoff::default();
        loop {
            let cause = match timeout(REQUEST_TIMEOUT, self.renew(is_ready())).await {
                Ok(Ok(())) => {
                    backoff.reset();
                    sleep(TICK).await;
                    continue;
                }
                Ok(Err(error)) => explain(&error),
                Err(_) => "no answer in time".to_owned(),
            };
            if !backoff.is_failing() {
                tracing::warn!(cause, "cannot announce this replica to the others");
            }
            sleep(backoff.pause()).await;
        }
    }

    /// Deletes the Lease, unless the password is still to be replaced: one that stays behind leads to that.
    pub(crate) async fn withdraw(&self) {
        let is_pending =
            matches!(self.start, Phase::Unannounced | Phase::Unready { crashed: true } | Phase::AfterOutage(_));
        if !is_pending && self.tls.passwords.exposed().borrow().is_none() {
            let _ = timeout(REQUEST_TIMEOUT, self.replicas.delete(&self.replicas.lease_name())).await;
        }
    }

    async fn renew(&mut self, is_ready: bool) -> kube::Result<()> {
        self.follow_start(is_ready).await?;
        let annotations = json!({
            // A replica that starts a moment later may not have seen that the installation is new.
            LEASE_ANSWERING: (is_ready || self.tls.passwords.was_unset_within(FIRST_START)).to_string(),
            EXPOSED: self.tls.passwords.exposed().borrow().clone().unwrap_or_default(),
        });
        if self.renewed.as_ref().is_some_and(|(written, time)| *written == annotations && time.elapsed() < RENEW_PERIOD)
        {
            return Ok(());
        }
        self.replicas.renew(annotations.clone()).await?;
        let earlier = self.renewed.replace((annotations, Instant::now()));
        if self.start == Phase::Done && earlier.is_some_and(|(_, time)| time.elapsed() > SILENT_AFTER) {
            self.start = Phase::AfterOutage(Instant::now() + REACHABLE_AFTER);
        }
        if *self.leading.borrow() {
            return self.check_others().await;
        }
        self.others.clear();
        publish(&self.tls.all_take_new_passwords, false);
        Ok(())
    }

    async fn follow_start(&mut self, is_ready: bool) -> kube::Result<()> {
        let name = self.replicas.lease_name();
        match self.start {
            Phase::Unannounced => {
                let crashed = self.replicas.leases().await?.iter().any(|lease| lease.name_any() == name);
                self.start = Phase::Unready { crashed };
            }
            Phase::Unready { crashed } if is_ready => {
                // If a replica wrongly says that it answers, the lease holder will find that its Lease is not renewed.
                let answers = |lease: &Lease| annotation(lease, LEASE_ANSWERING) == Some("true");
                let was_covered =
                    self.replicas.leases().await?.iter().any(|lease| lease.name_any() != name && answers(lease));
                let had_outage = crashed || !(was_covered || self.tls.passwords.was_unset_within(FIRST_START));
                self.start =
                    if had_outage { Phase::AfterOutage(Instant::now() + REACHABLE_AFTER) } else { Phase::Done };
            }
            Phase::AfterOutage(time) if time <= Instant::now() => {
                self.tls.passwords.expose_current("calls may have failed while this replica did not answer");
                self.start = Phase::Done;
            }
            _ => {}
        }
        Ok(())
    }

    async fn check_others(&mut self) -> kube::Result<()> {
        let mut leases = self.replicas.leases().await?;
        leases.retain(|lease| lease.name_any() != self.replicas.lease_name());
        // A replica of release 0.1.0 lacks this annotation.
        let takes_new = |lease: &Lease| annotation(lease, LEASE_ANSWERING).is_some() || !Replicas::is_current(lease);
        publish(&self.tls.all_take_new_passwords, leases.iter().all(takes_new));

        let mut before = std::mem::take(&mut self.others);
        for lease in &leases {
            let name = lease.name_any();
            let version = lease.resource_version();
            if let Some(password) = annotation(lease, EXPOSED) {
                self.tls.passwords.expose(password, &format!("the Lease {name} says so"));
            }
            let unchanged = before.remove(&name).filter(|seen| seen.version == version);
            let mut seen = unchanged.unwrap_or(ObservedLease { version, since: Instant::now(), is_silent: false });
            if !seen.is_silent && seen.since.elapsed() > SILENT_AFTER && annotation(lease, LEASE_ANSWERING).is_some() {
                seen.is_silent = true;
                self.tls.passwords.expose_current(&format!("the Lease {name} is not being renewed"));
            }
            self.others.insert(name, seen);
        }
        leases.retain(|lease| !Replicas::is_current(lease));
        for lease in leases {
            // A Service goes on sending calls to a lost node for most of a minute, which printed the next password too.
            self.tls.passwords.expose_current(&format!("the Lease {} has expired", lease.name_any()));
            self.replicas.delete(&lease.name_any()).await?;
        }
        Ok(())
    }
}

fn annotation<'a>(lease: &'a Lease, name: &str) -> Option<&'a str> {
    lease.annotations().get(name).map(String::as_str)
}
