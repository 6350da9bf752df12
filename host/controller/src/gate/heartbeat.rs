//! Notices the failed calls that no replica sees, and brings those that one does see to the lease holder.
//!
//! Each replica renews a Lease of its own, which says whether it answers and whether the password is exposed. Calls may
//! have failed if a Lease goes without renewal or is left behind, or if a replica turns ready while no other is.

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use witgate_api::LEASE_ANSWERING;
use witgate_cluster::{Backoff, explain};

use super::passwords::Passwords;
use crate::{admission::decisions::ReplicaLeases, publish};

const EXPOSED: &str = "witgate.dev/exposed-password";

/// How often the replica looks at its own state, which takes no request.
const TICK: Duration = Duration::from_millis(250);
const RENEW: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(5);
/// A replica that has not renewed for this long has ended, hangs or is cut off.
const SILENCE: Duration = Duration::from_secs(10);
/// Calls go on failing until the kubelet has seen a replica ready and the Service has followed.
const REACHABLE_AFTER: Duration = Duration::from_secs(5);
/// A new installation's first password is kept if the replica is ready this soon after it.
const FIRST_START: Duration = Duration::from_secs(10);

pub(crate) struct Heartbeat {
    leases: ReplicaLeases,
    passwords: Arc<Passwords>,
    leading: watch::Receiver<bool>,
    all_take_new_passwords: watch::Sender<bool>,
    start: Start,
    /// The annotations of the last renewal, and its time.
    renewed: Option<(Value, Instant)>,
    /// The other replicas' Leases by name, while this one leads.
    others: HashMap<String, Seen>,
}

#[derive(Clone, Copy, PartialEq)]
enum Start {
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
struct Seen {
    version: Option<String>,
    since: Instant,
    is_silent: bool,
}

impl Heartbeat {
    pub(crate) fn new(
        leases: ReplicaLeases,
        passwords: Arc<Passwords>,
        leading: watch::Receiver<bool>,
        all_take_new_passwords: watch::Sender<bool>,
    ) -> Self {
        let (start, others) = (Start::Unannounced, HashMap::new());
        Self { leases, passwords, leading, all_take_new_passwords, start, renewed: None, others }
    }

    /// Runs for ever.
    pub(crate) async fn run(&mut self, is_ready: impl Fn() -> bool) {
        let mut backoff = Backoff::default();
        loop {
            let outcome = timeout(PATIENCE, self.beat(is_ready())).await.map_err(|_| "no answer in time".to_owned());
            let outcome = outcome.and_then(|outcome| outcome.map_err(|error| explain(&error)));
            let Err(cause) = outcome else {
                backoff.reset();
                sleep(TICK).await;
                continue;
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
            matches!(self.start, Start::Unannounced | Start::Unready { crashed: true } | Start::AfterOutage(_));
        if !is_pending && self.passwords.exposed().borrow().is_none() {
            let _ = timeout(PATIENCE, self.leases.delete(&self.leases.name())).await;
        }
    }

    async fn beat(&mut self, is_ready: bool) -> kube::Result<()> {
        self.follow_start(is_ready).await?;
        let annotations = json!({
            // A replica that starts a moment later may not have seen that the installation is new.
            LEASE_ANSWERING: (is_ready || self.passwords.was_unset_within(FIRST_START)).to_string(),
            EXPOSED: self.passwords.exposed().borrow().clone().unwrap_or_default(),
        });
        if self.renewed.as_ref().is_some_and(|(written, time)| *written == annotations && time.elapsed() < RENEW) {
            return Ok(());
        }
        self.leases.renew(annotations.clone()).await?;
        let earlier = self.renewed.replace((annotations, Instant::now()));
        if self.start == Start::Done && earlier.is_some_and(|(_, time)| time.elapsed() > SILENCE) {
            self.start = Start::AfterOutage(Instant::now() + REACHABLE_AFTER);
        }
        if *self.leading.borrow() {
            return self.check_others().await;
        }
        self.others.clear();
        publish(&self.all_take_new_passwords, false);
        Ok(())
    }

    async fn follow_start(&mut self, is_ready: bool) -> kube::Result<()> {
        let name = self.leases.name();
        match self.start {
            Start::Unannounced => {
                let crashed = self.leases.list().await?.iter().any(|lease| lease.name_any() == name);
                self.start = Start::Unready { crashed };
            }
            Start::Unready { crashed } if is_ready => {
                // One that says so wrongly will be found silent.
                let answers = |lease: &Lease| annotation(lease, LEASE_ANSWERING) == Some("true");
                let was_covered =
                    self.leases.list().await?.iter().any(|lease| lease.name_any() != name && answers(lease));
                let had_outage = crashed || !(was_covered || self.passwords.was_unset_within(FIRST_START));
                self.start =
                    if had_outage { Start::AfterOutage(Instant::now() + REACHABLE_AFTER) } else { Start::Done };
            }
            Start::AfterOutage(time) if time <= Instant::now() => {
                self.passwords.expose_current("calls may have failed while this replica did not answer");
                self.start = Start::Done;
            }
            _ => {}
        }
        Ok(())
    }

    async fn check_others(&mut self) -> kube::Result<()> {
        let mut leases = self.leases.list().await?;
        leases.retain(|lease| lease.name_any() != self.leases.name());
        let takes_new =
            |lease: &Lease| annotation(lease, LEASE_ANSWERING).is_some() || !ReplicaLeases::is_current(lease);
        publish(&self.all_take_new_passwords, leases.iter().all(takes_new));

        let mut before = std::mem::take(&mut self.others);
        for lease in &leases {
            let (name, version) = (lease.name_any(), lease.resource_version());
            if let Some(password) = annotation(lease, EXPOSED) {
                self.passwords.expose(password, &format!("the Lease {name} says so"));
            }
            let unchanged = before.remove(&name).filter(|seen| seen.version == version);
            let mut seen = unchanged.unwrap_or(Seen { version, since: Instant::now(), is_silent: false });
            if !seen.is_silent && seen.since.elapsed() > SILENCE && annotation(lease, LEASE_ANSWERING).is_some() {
                seen.is_silent = true;
                self.passwords.expose_current(&format!("the Lease {name} is not being renewed"));
            }
            self.others.insert(name, seen);
        }
        let expired: Vec<_> = leases.iter().filter(|lease| !ReplicaLeases::is_current(lease)).collect();
        for lease in expired {
            // A Service goes on sending calls to a lost node for most of a minute, which printed the next password too.
            self.passwords.expose_current(&format!("the Lease {} has expired", lease.name_any()));
            self.leases.delete(&lease.name_any()).await?;
        }
        Ok(())
    }
}

fn annotation<'a>(lease: &'a Lease, name: &str) -> Option<&'a str> {
    lease.annotations().get(name).map(String::as_str)
}
