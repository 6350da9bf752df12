//! What `/readyz` answers.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    admission::Progress,
    certificate::Tls,
    staleness::{STALE_AFTER, WatchHealth},
};

pub(crate) struct Readiness {
    certificate: watch::Receiver<Option<String>>,
    progress: watch::Receiver<Progress>,
    watches: WatchHealth,
    stopping: CancellationToken,
    has_been_ready: AtomicBool,
    /// When the API server first called a replica that could not reach it.
    called_at: Mutex<Option<Instant>>,
    logged: Mutex<Option<String>>,
}

impl Readiness {
    pub(crate) fn new(
        tls: &Tls,
        progress: watch::Receiver<Progress>,
        watches: WatchHealth,
        stopping: CancellationToken,
    ) -> Self {
        let (has_been_ready, called_at, logged) = Default::default();
        Self { certificate: tls.waiting.subscribe(), progress, watches, stopping, has_been_ready, called_at, logged }
    }

    /// Logs each new reason, since the kubelet shows nobody a failed probe's body.
    pub(crate) fn check(&self) -> Result<(), String> {
        let state = self.state();
        if let Err(reason) = &state
            && self.logged.lock().replace(reason.clone()).as_ref() != Some(reason)
        {
            tracing::info!(reason, "not ready");
        }
        state
    }

    /// Notes an admission request. An API server that has stopped listening still finishes its requests for a moment.
    pub(crate) fn note_call(&self) {
        let Some(outage) = self.watches.unreachable_for().filter(|outage| *outage >= STALE_AFTER) else { return };
        if self.called_during(outage).is_none() {
            *self.called_at.lock() = Some(Instant::now());
        }
    }

    /// How long ago the first call within the last `outage` came.
    fn called_during(&self, outage: Duration) -> Option<Duration> {
        self.called_at.lock().map(|at| at.elapsed()).filter(|ago| *ago < outage)
    }

    /// An API server that is down does not make a replica unready, since that would take out all of them at once.
    /// An API server that calls and yet cannot be reached is up, and this replica is missing its changes.
    pub(crate) fn state(&self) -> Result<(), String> {
        if self.stopping.is_cancelled() {
            return Err("shutting down".to_owned());
        }
        let called_ago = self.watches.unreachable_for().and_then(|outage| self.called_during(outage));
        if called_ago.is_some_and(|ago| ago >= STALE_AFTER) {
            return Err("waiting for a connection to the API server, which calls this replica but does not answer it"
                .to_owned());
        }
        if let Some(error) = self.watches.findings().lag_behind_holder {
            return Err(format!("waiting for a view as current as the lease holder's ({error})"));
        }
        if self.has_been_ready.load(Relaxed) {
            return Ok(());
        }
        let mut awaited = Vec::from_iter(self.certificate.borrow().clone());
        if let Progress::Starting(what) | Progress::Serving(what) = &*self.progress.borrow() {
            awaited.push(what.clone());
        }
        // A kind of another project that may not be read is reported, and must not hold back all other policies.
        let is_needed = |group: &str| group.is_empty() || group == witgate_api::GROUP;
        let mut broken = self.watches.broken().into_iter().filter(|(_, dependents)| dependents.is_some());
        if let Some((watch, _)) =
            broken.find(|(watch, _)| watch.impersonated.is_none() && is_needed(&watch.error.target.resource.group))
        {
            awaited.push(format!("a current view ({})", watch.error));
        }
        self.has_been_ready.store(awaited.is_empty(), Relaxed);
        if awaited.is_empty() { Ok(()) } else { Err(format!("waiting for {}", awaited.join("; and for "))) }
    }
}
