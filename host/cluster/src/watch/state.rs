//! Whether what a subscriber has been told can be believed.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

use super::{Target, WatchError, WatchEvent};

/// How long a user waits for the first list before it reports that it has not come.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(60);

pub struct WatchState {
    pub(super) target: Arc<Target>,
    state: watch::Sender<Option<Result<(), WatchError>>>,
}

impl WatchState {
    pub fn new(target: Target) -> Self {
        Self { target: Arc::new(target), state: watch::Sender::new(None) }
    }

    /// Call it once an event has been applied. Says whether the event ends a list or brings a new kind of failure.
    pub fn follow(&self, event: &WatchEvent) -> bool {
        let new = match event {
            WatchEvent::ListEnded(_) => Ok(()),
            // The cause of an outage changes from attempt to attempt, and that is no news.
            WatchEvent::Failed(error) if !matches!(self.get(), Some(Err(known)) if known.refusal == error.refusal) => {
                Err(error.clone())
            }
            _ => return false,
        };
        self.state.send_replace(Some(new));
        true
    }

    /// Waits for the first list or failure.
    pub async fn synced(&self) -> Result<(), WatchError> {
        let mut state = self.state.subscribe();
        let known = tokio::time::timeout(FIRST_LIST_TIMEOUT, state.wait_for(Option::is_some)).await;
        known.ok().and_then(|known| known.ok()?.clone()).unwrap_or_else(|| {
            let cause = "the API server has not listed them yet".to_owned();
            Err(WatchError { target: self.target.clone(), cause, refusal: None })
        })
    }

    /// What [`Self::synced`] would say, or None while it would wait.
    pub fn get(&self) -> Option<Result<(), WatchError>> {
        self.state.borrow().clone()
    }

    /// The error, if the API server refuses the watch or does not serve the kind.
    pub fn refusal(&self) -> Option<WatchError> {
        self.get()?.err().filter(|error| error.refusal.is_some())
    }
}
