//! Waiting on conditions.

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

/// How long [`wait`] waits. It is generous, because only a failing test uses it up.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// What a condition returns: `true`, `Some` or `Ok` once it holds. The last `Err` is shown if it never does.
pub trait Progress {
    type Done;
    fn done(self) -> Result<Self::Done, String>;
}

impl Progress for bool {
    type Done = ();

    fn done(self) -> Result<(), String> {
        self.then_some(()).done()
    }
}

impl<T> Progress for Option<T> {
    type Done = T;

    fn done(self) -> Result<T, String> {
        self.ok_or_else(String::new)
    }
}

impl<T, E: Debug> Progress for Result<T, E> {
    type Done = T;

    fn done(self) -> Result<T, String> {
        self.map_err(|seen| format!("; last seen: {seen:?}"))
    }
}

/// Polls `condition` until it holds, and panics after [`PATIENCE`].
pub async fn wait<P: Progress>(what: &str, condition: impl AsyncFnMut() -> P) -> P::Done {
    wait_up_to(PATIENCE, what, condition).await
}

pub async fn wait_up_to<P: Progress>(limit: Duration, what: &str, mut condition: impl AsyncFnMut() -> P) -> P::Done {
    let start = Instant::now();
    loop {
        match condition().await.done() {
            Ok(done) => return done,
            Err(seen) if start.elapsed() > limit => panic!("waited {limit:?} in vain for {what}{seen}"),
            // Slower as time passes, so that polling does not starve what it waits for.
            Err(_) => tokio::time::sleep((start.elapsed() / 8).clamp(QUICKEST, SLOWEST)).await,
        }
    }
}

const QUICKEST: Duration = Duration::from_millis(20);
const SLOWEST: Duration = Duration::from_millis(400);
