//! Notices the failed calls that no replica sees, and brings those that one does see to the lease holder.
//!
//! Each replica renews a Lease of its own, which holds its address and version, and says whether it answers and whether the
//! password is exposed. Calls may have failed if a Lease goes without renewal or is left behind, or if a replica turns
//! ready while no other is.

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use witgate_api::LEASE_ANSWERING;
use witgate_cluster::{Backoff, explain};

use crate::{Services, certificate::Tls, publish};

const LABEL: &str = "witgate.dev/replica";
const ADDRESS: &str = "witgate.dev/address";
const VERSION: &str = "witgate.dev/version";
const EXPOSED: &str = "witgate.dev/exposed-password";

const LIFETIME: SignedDuration = SignedDuration::from_secs(150);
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
    services: Services,
    lease_name: String,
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
    pub(crate) fn new(services: Services) -> Self {
        let lease_name = format!("replica-{}", services.options.pod_name);
        Self { services, lease_name, start: Phase::Unannounced, renewed: None, others: HashMap::new() }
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
        if !is_pending && self.services.tls.passwords.exposed().borrow().is_none() {
            let leases = self.services.leases();
            let _ = timeout(REQUEST_TIMEOUT, leases.delete(&self.lease_name, &DeleteParams::default())).await;
        }
    }

    async fn renew(&mut self, is_ready: bool) -> kube::Result<()> {
        self.follow_start(is_ready).await?;
        let Services { options, tls, leader, .. } = &self.services;
        let annotations = json!({
            ADDRESS: SocketAddr::new(options.address, options.port),
            VERSION: env!("CARGO_PKG_VERSION"),
            // A replica that starts a moment later may not have seen that the installation is new.
            LEASE_ANSWERING: (is_ready || tls.passwords.was_unset_within(FIRST_START)).to_string(),
            EXPOSED: tls.passwords.exposed().borrow().clone().unwrap_or_default(),
        });
        if self.renewed.as_ref().is_some_and(|(written, time)| *written == annotations && time.elapsed() < RENEW_PERIOD)
        {
            return Ok(());
        }
        let lease = Patch::Apply(json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": self.lease_name, "labels": {LABEL: "true"}, "annotations": annotations},
            "spec": {
                "holderIdentity": options.pod_name,
                "leaseDurationSeconds": LIFETIME.as_secs(),
                "renewTime": format!("{:.6}", Timestamp::now()),
            },
        }));
        self.services.leases().patch(&self.lease_name, &PatchParams::apply("witgate").force(), &lease).await?;
        let earlier = self.renewed.replace((annotations, Instant::now()));
        if self.start == Phase::Done && earlier.is_some_and(|(_, time)| time.elapsed() > SILENT_AFTER) {
            self.start = Phase::AfterOutage(Instant::now() + REACHABLE_AFTER);
        }
        if *leader.borrow() {
            return self.check_others().await;
        }
        self.others.clear();
        publish(&tls.all_take_new_passwords, false);
        Ok(())
    }

    async fn follow_start(&mut self, is_ready: bool) -> kube::Result<()> {
        let is_own = |lease: &Lease| lease.name_any() == self.lease_name;
        let passwords = &self.services.tls.passwords;
        match self.start {
            Phase::Unannounced => {
                let crashed = leases(&self.services).await?.iter().any(is_own);
                self.start = Phase::Unready { crashed };
            }
            Phase::Unready { crashed } if is_ready => {
                // If a replica wrongly says that it answers, the lease holder will find that its Lease is not renewed.
                let answers = |lease: &Lease| annotation(lease, LEASE_ANSWERING) == Some("true");
                let was_covered = leases(&self.services).await?.iter().any(|lease| !is_own(lease) && answers(lease));
                let had_outage = crashed || !(was_covered || passwords.was_unset_within(FIRST_START));
                self.start =
                    if had_outage { Phase::AfterOutage(Instant::now() + REACHABLE_AFTER) } else { Phase::Done };
            }
            Phase::AfterOutage(time) if time <= Instant::now() => {
                passwords.expose_current("calls may have failed while this replica did not answer");
                self.start = Phase::Done;
            }
            _ => {}
        }
        Ok(())
    }

    async fn check_others(&mut self) -> kube::Result<()> {
        let Tls { passwords, all_take_new_passwords, .. } = &*self.services.tls;
        let mut leases = leases(&self.services).await?;
        leases.retain(|lease| lease.name_any() != self.lease_name);
        // A replica of release 0.1.0 lacks this annotation.
        let takes_new = |lease: &Lease| annotation(lease, LEASE_ANSWERING).is_some() || !is_current(lease);
        publish(all_take_new_passwords, leases.iter().all(takes_new));

        let mut before = std::mem::take(&mut self.others);
        for lease in &leases {
            let name = lease.name_any();
            let version = lease.resource_version();
            if let Some(password) = annotation(lease, EXPOSED) {
                passwords.expose(password, &format!("the Lease {name} says so"));
            }
            let unchanged = before.remove(&name).filter(|seen| seen.version == version);
            let mut seen = unchanged.unwrap_or(ObservedLease { version, since: Instant::now(), is_silent: false });
            if !seen.is_silent && seen.since.elapsed() > SILENT_AFTER && annotation(lease, LEASE_ANSWERING).is_some() {
                seen.is_silent = true;
                passwords.expose_current(&format!("the Lease {name} is not being renewed"));
            }
            self.others.insert(name, seen);
        }
        leases.retain(|lease| !is_current(lease));
        for lease in leases {
            // A Service goes on sending calls to a lost node for most of a minute, which printed the next password too.
            passwords.expose_current(&format!("the Lease {} has expired", lease.name_any()));
            self.services.leases().delete(&lease.name_any(), &DeleteParams::default()).await?;
        }
        Ok(())
    }
}

/// The names and addresses of the other replicas.
pub(crate) async fn other_replicas(services: &Services) -> kube::Result<Vec<(String, SocketAddr)>> {
    let replica = |lease: Lease| {
        let address = annotation(&lease, ADDRESS)?.parse().ok()?;
        Some((lease.spec?.holder_identity?, address))
    };
    let announced = leases(services).await?.into_iter().filter(is_current).filter_map(replica);
    // A replica that is gone may have left its address to this one.
    let own_address = SocketAddr::new(services.options.address, services.options.port);
    Ok(announced.filter(|(name, address)| *name != services.options.pod_name && *address != own_address).collect())
}

/// The name of a replica that runs an earlier version than this one. Those of release 0.1.0 name no version.
pub(crate) async fn older_replica(services: &Services) -> kube::Result<Option<String>> {
    let numbers = |version: &str| version.split(['.', '-']).map_while(|part| part.parse().ok()).collect::<Vec<u32>>();
    let is_older =
        |lease: &Lease| numbers(annotation(lease, VERSION).unwrap_or_default()) < numbers(env!("CARGO_PKG_VERSION"));
    let older = leases(services).await?.into_iter().filter(is_current).find(is_older);
    Ok(older.and_then(|lease| lease.spec?.holder_identity))
}

async fn leases(services: &Services) -> kube::Result<Vec<Lease>> {
    Ok(services.leases().list(&ListParams::default().labels(LABEL)).await?.items)
}

/// Whether a Lease has not expired.
fn is_current(lease: &Lease) -> bool {
    let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
    renewed.is_some_and(|renewed| Timestamp::now().duration_since(renewed.0) < LIFETIME)
}

fn annotation<'a>(lease: &'a Lease, name: &str) -> Option<&'a str> {
    lease.annotations().get(name).map(String::as_str)
}
