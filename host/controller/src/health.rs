//! How old this replica's view of the cluster is, which policies that concerns, and what `/readyz` answers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;
use witgate_api::model::READER;
use witgate_cluster::{BrokenWatch, WatchError, service_account_user};

use crate::{
    Services,
    admission::{Coverage, Dependents, Obstacle, Progress, StaleWatch},
};

const PERIOD: Duration = Duration::from_millis(500);
/// A watch that has been broken for this long counts as stale.
pub(crate) const STALE_AFTER: Duration = Duration::from_secs(2);
/// How long a watch may fail without being refused, while the API server is up, before statuses say so.
const REPORT_AFTER: Duration = Duration::from_secs(10);

pub(crate) struct Health {
    pub(crate) services: Services,
    pub(crate) stopping: CancellationToken,
    pub(crate) findings: Mutex<Findings>,
    progress: watch::Receiver<Progress>,
    has_been_ready: AtomicBool,
    /// When the API server first called a replica that could not reach it.
    called_at: Mutex<Option<Instant>>,
    logged: Mutex<Option<String>>,
}

#[derive(Clone, Default)]
pub(crate) struct Findings {
    /// What keeps this replica from doing its job.
    pub(crate) problem: Option<String>,
    /// What others keep from the webhooks, a line each.
    pub(crate) narrowed: Option<String>,
    /// The chart's recommended policies that are not as the chart has them, a line each.
    pub(crate) unwritten: Option<String>,
    /// A watch that is broken here alone. No status tells of it, so this replica must not be the one that answers.
    lag_behind_holder: Option<WatchError>,
    healthy_holder_since: Option<Instant>,
}

impl Health {
    pub(crate) fn new(services: Services, progress: watch::Receiver<Progress>) -> Arc<Self> {
        let (stopping, findings, has_been_ready, called_at, logged) = Default::default();
        Arc::new(Self { services, stopping, findings, progress, has_been_ready, called_at, logged })
    }

    /// The controller's own broken watches and those of synced data, each with the policies that rest on it.
    pub(crate) fn broken(&self) -> Vec<(BrokenWatch, Option<Dependents>)> {
        let reader = service_account_user(&self.services.namespace, READER);
        let mut broken = Vec::new();
        for watch in self.services.cluster.broken_watches() {
            let WatchError { target, refusal, .. } = &watch.error;
            let dependents = match watch.impersonated.as_deref() {
                None => Dependents::of(&target.resource, &self.services.formats),
                Some(user) if user == reader && target.is_for_verdicts => {
                    Some(Dependents::Claimants(target.namespace.clone()))
                }
                // Audit watches metadata alone, and a refusal shows in the status of whatever reads the kind.
                Some(user) if user == reader && !target.metadata_only && refusal.is_none() => {
                    Some(Dependents::InventoryReaders)
                }
                Some(_) => continue,
            };
            broken.push((watch, dependents));
        }
        broken.sort_by_cached_key(|(watch, _)| watch.error.target.resource.plural.clone());
        broken
    }

    /// Notes whether another replica is renewing the lease and shows no problem in it.
    pub(crate) fn see_holder(&self, is_healthy: bool) {
        let since = &mut self.findings.lock().healthy_holder_since;
        *since = is_healthy.then(|| since.unwrap_or_else(Instant::now));
    }

    /// Keeps the stale watches in `coverage` current, for ever.
    pub(crate) async fn follow(self: Arc<Self>, coverage: watch::Sender<Coverage>) {
        // Holding the lease shows that the API server is up. So its return is not followed by a write of every status.
        let mut leading_since = Instant::now();
        loop {
            if !*self.services.leader.borrow() {
                leading_since = Instant::now();
            }
            let (mut stale, mut worst, mut lag) = (Vec::new(), None, None);
            let healthy_for =
                self.findings.lock().healthy_holder_since.map(|since| since.elapsed()).unwrap_or_default();
            for (BrokenWatch { error, broken_for, .. }, dependents) in self.broken() {
                let is_refused = error.refusal.is_some() && broken_for >= STALE_AFTER;
                let is_lasting = is_refused || broken_for.min(leading_since.elapsed()) >= REPORT_AFTER;
                let fix = if is_refused { "; `helm upgrade` restores witgate's roles and CRDs" } else { "" };
                let message = is_lasting.then(|| format!("the controller's view is out of date: {error}{fix}"));
                // Its status tells of a tenant's policy that cannot read its objects. The replica does its job.
                let is_tenants = matches!(dependents, Some(Dependents::Claimants(Some(_))));
                worst = worst.or(message.clone().filter(|_| !is_tenants));
                if let Some(dependents) = dependents {
                    let obstacle = message.map(|message| Obstacle { reason: "StaleView", message });
                    stale.push(StaleWatch { resource: error.target.resource.clone(), dependents, obstacle });
                    lag = lag.or((broken_for.min(healthy_for) >= STALE_AFTER && !is_tenants).then_some(error));
                }
            }
            coverage.send_if_modified(|old| std::mem::replace(&mut old.obstacles.stale, stale) != old.obstacles.stale);
            let rules = coverage.borrow().obstacles.rules.as_ref().map(|obstacle| obstacle.message.clone());
            let narrowed = coverage.borrow().obstacles.narrowed.notices.join("\n");
            {
                let mut findings = self.findings.lock();
                findings.narrowed = (!narrowed.is_empty()).then_some(narrowed);
                findings.problem = rules.or(worst);
                findings.lag_behind_holder = lag;
            }
            sleep(PERIOD).await;
        }
    }

    /// Logs each new reason, since the kubelet shows nobody a failed probe's body.
    pub(crate) fn check_readiness(&self) -> Result<(), String> {
        let state = self.readiness();
        if let Err(reason) = &state
            && self.logged.lock().replace(reason.clone()).as_ref() != Some(reason)
        {
            tracing::info!(reason, "not ready");
        }
        state
    }

    /// Notes an admission request. An API server that has stopped listening still finishes its requests for a moment.
    pub(crate) fn note_call(&self) {
        if let Some(outage) = self.services.cluster.unreachable_for()
            && outage >= STALE_AFTER
            && self.called_during(outage).is_none()
        {
            *self.called_at.lock() = Some(Instant::now());
        }
    }

    /// How long ago the first call within the last `outage` came.
    fn called_during(&self, outage: Duration) -> Option<Duration> {
        self.called_at.lock().map(|at| at.elapsed()).filter(|ago| *ago < outage)
    }

    /// An API server that is down does not make a replica unready, since that would take out all of them at once.
    /// An API server that calls and yet cannot be reached is up, and this replica is missing its changes.
    pub(crate) fn readiness(&self) -> Result<(), String> {
        if self.stopping.is_cancelled() {
            return Err("shutting down".to_owned());
        }
        let called_ago = self.services.cluster.unreachable_for().and_then(|outage| self.called_during(outage));
        if called_ago.is_some_and(|ago| ago >= STALE_AFTER) {
            return Err("waiting for a connection to the API server, which calls this replica but does not answer it"
                .to_owned());
        }
        if let Some(error) = &self.findings.lock().lag_behind_holder {
            return Err(format!("waiting for a view as current as the lease holder's ({error})"));
        }
        if self.has_been_ready.load(Relaxed) {
            return Ok(());
        }
        let mut awaited = Vec::from_iter(self.services.tls.waiting.borrow().clone());
        if let Progress::Starting(what) | Progress::Serving(what) = &*self.progress.borrow() {
            awaited.push(what.clone());
        }
        // A kind of another project that may not be read is reported, and must not hold back all other policies.
        let is_needed = |group: &str| group.is_empty() || group == witgate_api::GROUP;
        let needed = self.broken().into_iter().find(|(watch, dependents)| {
            dependents.is_some() && watch.impersonated.is_none() && is_needed(&watch.error.target.resource.group)
        });
        awaited.extend(needed.map(|(watch, _)| format!("a current view ({})", watch.error)));
        self.has_been_ready.store(awaited.is_empty(), Relaxed);
        if awaited.is_empty() { Ok(()) } else { Err(format!("waiting for {}", awaited.join("; and for "))) }
    }
}
