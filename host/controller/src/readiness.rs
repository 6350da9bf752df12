//! What `/readyz` answers.

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use witgate_admission::Progress;

pub(crate) struct Readiness {
    pub(crate) certificate: watch::Receiver<Option<String>>,
    pub(crate) progress: watch::Receiver<Progress>,
    pub(crate) stopping: CancellationToken,
    pub(crate) logged: parking_lot::Mutex<Option<String>>,
}

impl Readiness {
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

    /// Once ready, only a shutdown changes that: an API server that is away would take out every replica at once.
    pub(crate) fn state(&self) -> Result<(), String> {
        if self.stopping.is_cancelled() {
            return Err("shutting down".to_owned());
        }
        let mut awaited = Vec::from_iter(self.certificate.borrow().clone());
        if let Progress::Starting(what) | Progress::Serving(what) = &*self.progress.borrow() {
            awaited.push(what.clone());
        }
        if awaited.is_empty() { Ok(()) } else { Err(format!("waiting for {}", awaited.join("; and for "))) }
    }
}
