//! Background tasks, none of which ends unseen.
//!
//! A task from [`spawn`] runs until it is dropped, and if it panics or returns, [`first_to_fail`] names it so that the
//! process can stop. Work on one owner's objects runs under [`restarting`] instead, so that no tenant can stop the process.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::LazyLock, time::Duration};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

const RESTART_AFTER: Duration = Duration::from_secs(5);

static FAILED: LazyLock<watch::Sender<Option<&'static str>>> = LazyLock::new(watch::Sender::default);
static RESTARTS: Mutex<BTreeMap<&'static str, u64>> = Mutex::new(BTreeMap::new());

/// Ends its task when it is dropped.
pub type Task = AbortOnDropHandle<()>;

/// `name` completes "the task for …".
pub fn spawn(name: &'static str, task: impl Future<Output = ()> + Send + 'static) -> Task {
    let supervised = AssertUnwindSafe(task).catch_unwind().map(move |_| {
        FAILED.send_modify(|failed| *failed = failed.or(Some(name)));
    });
    Task::new(tokio::spawn(supervised))
}

/// Waits until a task from [`spawn`] has panicked or returned, and gives its name.
pub async fn first_to_fail() -> &'static str {
    let mut failed = FAILED.subscribe();
    let name = failed.wait_for(Option::is_some).await.map(|name| *name);
    name.ok().flatten().unwrap_or_default()
}

/// Runs the future from `start` to its end, and after a panic starts a new one. `subject` says whose work it is.
pub async fn restarting<F: Future>(name: &'static str, subject: String, mut start: impl FnMut() -> F) -> F::Output {
    loop {
        if let Ok(output) = AssertUnwindSafe(start()).catch_unwind().await {
            return output;
        }
        *RESTARTS.lock().entry(name).or_default() += 1;
        tracing::error!(subject, "the task for {name} panicked, and starts again in {RESTART_AFTER:?}");
        tokio::time::sleep(RESTART_AFTER).await;
    }
}

/// Waits until this replica holds the lease, then runs `work` until it ends or the lease is lost. Call it in a loop.
pub async fn while_leading(leader: &watch::Receiver<bool>, work: impl Future<Output = ()>) {
    let mut leader = leader.clone();
    if leader.wait_for(|leads| *leads).await.is_err() || leader.has_changed().is_err() {
        // The sender is gone, so the replica is shutting down. To return would make the caller's loop spin.
        return std::future::pending().await;
    }
    tokio::select! {
        // The lease comes first, so that `work` takes no further step after it is lost.
        biased;
        () = leader.wait_for(|leads| !leads).map(drop) => {}
        () = work => {}
    }
}

/// How often the tasks of each name have panicked under [`restarting`].
pub fn restarts() -> BTreeMap<&'static str, u64> {
    RESTARTS.lock().clone()
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    /// One test, since the process has one record of failures.
    #[tokio::test]
    async fn a_task_that_panics_or_returns_is_named_and_one_that_is_dropped_is_not() {
        drop(spawn("something dropped", pending()));
        let _lasting = spawn("something lasting", pending());
        let _panicking = spawn("something broken", async { panic!("on purpose") });
        assert_eq!(first_to_fail().await, "something broken");
        FAILED.send_replace(None);
        let _returning = spawn("something brief", async {});
        assert_eq!(first_to_fail().await, "something brief");
    }

    #[tokio::test]
    async fn work_runs_only_while_the_lease_is_held() {
        let (lease, leader) = watch::channel(false);
        let started = watch::Sender::new(false);
        let work = async {
            started.send_replace(true);
            pending().await
        };
        // `boxed` also checks that the future is `Send`.
        let mut running = while_leading(&leader, work).boxed();
        let mut poll = || ((&mut running).now_or_never().is_some(), *started.borrow());
        assert_eq!(poll(), (false, false));
        lease.send_replace(true);
        assert_eq!(poll(), (false, true));
        lease.send_replace(false);
        assert_eq!(poll(), (true, true));

        lease.send_replace(true);
        drop(lease);
        assert!(while_leading(&leader, async {}).now_or_never().is_none());
    }

    #[tokio::test]
    async fn an_owners_task_that_panics_is_counted_and_starts_again() {
        let mut starts = 0;
        let start = || {
            starts += 1;
            async move {
                assert!(starts > 1, "on purpose");
                starts
            }
        };
        assert_eq!(restarting("an owner", String::new(), start).await, 2);
        assert_eq!(restarts()["an owner"], 1);
    }
}
