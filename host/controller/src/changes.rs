//! Wakes a worker of the templates or of audit.

use parking_lot::Mutex;
use tokio::sync::Notify;

/// Collects changes for one worker. A sender never waits for the worker.
#[derive(Default)]
pub(crate) struct ChangeQueue<T> {
    changes: Mutex<T>,
    added: Notify,
}

impl<T: Default> ChangeQueue<T> {
    pub(crate) fn add(&self, merge: impl FnOnce(&mut T)) {
        merge(&mut self.changes.lock());
        self.added.notify_one();
    }

    pub(crate) fn take(&self) -> T {
        std::mem::take(&mut self.changes.lock())
    }

    pub(crate) async fn changed(&self) {
        self.added.notified().await;
    }
}
