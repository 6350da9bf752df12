//! Which replica writes.
//!
//! The holder steps down before anyone else may take over, also when it cannot reach the API server. Each replica
//! times the lease on its own clock, and every change carries a resource version.
//!
//! The crates kube-leader-election and kube-lease-manager do not time the lease on one clock. They compare the holder's
//! `renewTime` with the candidate's time of day, so two replicas can lead at once if the nodes' clocks differ enough.
//! kube-lease-manager also writes no annotations, in which the holder tells `witgate status` of its problems.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::coordination::v1::Lease,
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube::{Api, ResourceExt, api::PostParams};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};
use witgate_api::{LEASE_AUDIT, LEASE_NARROWED, LEASE_PROBLEM, LEASE_UNWRITTEN};
use witgate_cluster::{Backoff, explain};

use crate::{audit::Phase, health::Health};

pub(crate) const NAME: &str = "witgate";
/// Others take over once the lease has not changed for this long.
const LEASE_DURATION: Duration = Duration::from_secs(15);
/// The holder steps down once it has not renewed for this long.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// For those who only read a Lease. Twice its duration leaves room for clocks that differ.
pub(crate) fn is_recent(time: Timestamp) -> bool {
    Timestamp::now().duration_since(time).as_secs_f64() < 2.0 * LEASE_DURATION.as_secs_f64()
}

pub fn is_renewed(lease: &Lease) -> bool {
    lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref()).is_some_and(|time| is_recent(time.0))
}

pub fn is_held(lease: &Lease) -> bool {
    is_renewed(lease) && lease.spec.as_ref().is_some_and(|spec| spec.holder_identity.is_some())
}

pub(crate) struct LeaderElection {
    health: Arc<Health>,
    api: Api<Lease>,
    identity: String,
    /// The lease's resource version, and when it was first seen.
    seen: Option<(Option<String>, Instant)>,
    /// Whether this replica last wrote that audit is current.
    shows_current_audit: bool,
}

impl LeaderElection {
    pub(crate) fn new(health: Arc<Health>) -> Self {
        let (api, identity) = (health.services.leases(), health.services.options.pod_name.clone());
        Self { api, identity, health, seen: None, shows_current_audit: false }
    }

    /// Takes the lease whenever it is free and keeps it, for ever. As the only steady requests of a replica at rest,
    /// these requests also show when its connections have died with no error.
    pub(crate) async fn run(&mut self, leading: &watch::Sender<bool>) {
        let (renewed, renewals) = watch::channel(None);
        let renew = async {
            let mut backoff = Backoff::default();
            loop {
                let start = Instant::now();
                let outcome = timeout(REQUEST_TIMEOUT, self.acquire_or_renew()).await;
                let error = match outcome.unwrap_or_else(|_| Err(kube::Error::Service("no answer in time".into()))) {
                    Ok(held) => {
                        renewed.send_replace(held.then_some(start));
                        backoff.reset();
                        // A report on a policy that has just turned `Ready` must not look complete.
                        tokio::select! {
                            () = sleep(RETRY_PERIOD) => {}
                            () = self.health.services.audit.until_checking(), if held && self.shows_current_audit => {}
                        }
                        continue;
                    }
                    Err(error) => error,
                };
                self.health.see_holder(false);
                if !backoff.is_failing() {
                    tracing::warn!(cause = explain(&error), "cannot read or renew the lease");
                }
                let next = Instant::now() + backoff.pause();
                if !matches!(error, kube::Error::Api(_)) {
                    self.health.services.cluster.reconnect().await;
                }
                sleep_until(next).await;
            }
        };
        tokio::join!(renew, lead_while_renewed(renewals, leading));
    }

    /// Lets another replica take over at once. Call it only when this one has stopped writing.
    pub(crate) async fn release(&self) {
        let release = async {
            let mut lease = self.api.get(NAME).await?;
            if let Some(spec) = lease.spec.as_mut().filter(|spec| spec.holder_identity.as_ref() == Some(&self.identity))
            {
                spec.holder_identity = None;
                self.api.replace(NAME, &PostParams::default(), &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        if !matches!(timeout(REQUEST_TIMEOUT, release).await, Ok(Ok(()))) {
            tracing::warn!("cannot release the lease; another replica takes over when it expires");
        }
    }

    /// Whether this replica holds the lease after one attempt to take or renew it.
    async fn acquire_or_renew(&mut self) -> kube::Result<bool> {
        let stored = self.api.get_opt(NAME).await?;
        let exists = stored.is_some();
        let metadata = ObjectMeta { name: Some(NAME.to_owned()), ..ObjectMeta::default() };
        let mut lease = stored.unwrap_or(Lease { metadata, spec: None });
        let version = &lease.metadata.resource_version;
        self.seen.take_if(|(seen, _)| seen != version);
        let unchanged_for = self.seen.get_or_insert_with(|| (version.clone(), Instant::now())).1.elapsed();
        let is_healthy = unchanged_for < REQUEST_TIMEOUT && !lease.annotations().contains_key(LEASE_PROBLEM);
        let spec = lease.spec.get_or_insert_default();
        let now = Some(MicroTime(Timestamp::now()));
        match spec.holder_identity.as_deref() {
            Some(holder) if holder == self.identity => {}
            Some(holder) if !holder.is_empty() && unchanged_for < LEASE_DURATION => {
                self.health.see_holder(is_healthy);
                return Ok(false);
            }
            _ => {
                spec.holder_identity = Some(self.identity.clone());
                spec.acquire_time.clone_from(&now);
                spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            }
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = LEASE_DURATION.as_secs().try_into().ok();
        self.health.see_holder(false);
        // A controller in trouble may be unable to write any status, so `witgate status` looks here too.
        let findings = self.health.findings.lock().clone();
        let audit = self.health.services.audit.state(&self.health.services.options);
        self.shows_current_audit = audit.phase == Phase::Current;
        let audit = serde_json::to_string(&audit).ok();
        for (key, text) in [
            (LEASE_PROBLEM, findings.problem),
            (LEASE_NARROWED, findings.narrowed),
            (LEASE_UNWRITTEN, findings.unwritten),
            (LEASE_AUDIT, audit),
        ] {
            match text {
                Some(text) => lease.annotations_mut().insert(key.to_owned(), text),
                None => lease.annotations_mut().remove(key),
            };
        }
        let params = PostParams::default();
        let written =
            if exists { self.api.replace(NAME, &params, &lease).await } else { self.api.create(&params, &lease).await };
        match written {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            written => written.map(|_| true),
        }
    }
}

async fn lead_while_renewed(mut renewals: watch::Receiver<Option<Instant>>, leading: &watch::Sender<bool>) {
    loop {
        let until =
            renewals.borrow_and_update().map(|renewed| renewed + RENEW_DEADLINE).filter(|end| *end > Instant::now());
        if crate::publish(leading, until.is_some()) {
            tracing::info!("{} the lease", if until.is_some() { "took" } else { "lost" });
        }
        tokio::select! {
            Ok(()) = renewals.changed() => {}
            () = sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
            else => return,
        }
    }
}
