//! The thread that interrupts running guests, so that their time can be checked.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::Duration,
};

pub(crate) const TICK: Duration = Duration::from_millis(5);

/// Ticks with no call before the thread sleeps. Waking it is a system call, which steady traffic should not pay.
const LINGER: u32 = 10;

#[derive(Default)]
struct Shared {
    entered: AtomicUsize,
    left: AtomicUsize,
    asleep: AtomicBool,
    stopped: AtomicBool,
}

/// Calls a function at every [`TICK`] while any guest runs. The thread ends when this is dropped.
pub(crate) struct Ticker {
    shared: Arc<Shared>,
    thread: Thread,
}

/// Keeps the ticker awake.
pub(crate) struct Running<'a>(&'a Shared);

impl Ticker {
    pub(crate) fn start(tick: impl Fn() + Send + 'static) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let watched = shared.clone();
        let handle = thread::Builder::new().name("witgate-ticker".into()).spawn(move || watched.run(tick))?;
        Ok(Self { shared, thread: handle.thread().clone() })
    }

    pub(crate) fn enter(&self) -> Running<'_> {
        self.shared.entered.fetch_add(1, SeqCst);
        if self.shared.asleep.load(SeqCst) {
            self.thread.unpark();
        }
        Running(&self.shared)
    }
}

impl Shared {
    fn run(&self, tick: impl Fn()) {
        let (mut finished, mut idle_ticks) = (0, LINGER);
        while !self.stopped.load(SeqCst) {
            if idle_ticks >= LINGER {
                // Announced before the last look, so a caller either is seen here or sees that it must wake us.
                self.asleep.store(true, SeqCst);
                if self.entered.load(SeqCst) == finished {
                    thread::park();
                }
                self.asleep.store(false, SeqCst);
            }
            thread::sleep(TICK);
            tick();
            idle_ticks = if self.entered.load(SeqCst) == finished { idle_ticks + 1 } else { 0 };
            finished = self.left.load(SeqCst);
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.left.fetch_add(1, SeqCst);
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        self.thread.unpark();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, RecvTimeoutError};

    use super::*;

    #[test]
    fn it_ticks_while_a_guest_runs_then_sleeps_and_ends_with_its_owner() {
        const PATIENCE: Duration = Duration::from_secs(60);
        let (sender, ticks) = mpsc::channel();
        let ticker = Ticker::start(move || sender.send(()).unwrap()).unwrap();
        for _ in 0..2 {
            let running = ticker.enter();
            for _ in 0..2 * LINGER {
                ticks.recv_timeout(PATIENCE).unwrap();
            }
            drop(running);
            let mut lingering = 0..1000;
            while ticks.recv_timeout(20 * TICK).is_ok() {
                assert!(lingering.next().is_some(), "it never went to sleep");
            }
        }
        drop(ticker);
        let end = std::iter::repeat_with(|| ticks.recv_timeout(PATIENCE)).take(1000).find_map(Result::err);
        assert_eq!(end, Some(RecvTimeoutError::Disconnected));
    }
}
