//! One guest's work on one input, and the measuring of its time.

use std::{
    thread,
    time::{Duration, Instant, SystemTime},
};

use rustix::time::{ClockId, clock_gettime};
use witgate_limits::{Limit, Limits};

use crate::{generated::witgate::engine::types::Moment, ticker::TICK};

/// One guest on one input. Its CPU and log budgets span all its lookup rounds.
#[derive(Debug)]
pub struct Call {
    pub(crate) deadline: Instant,
    /// Since the Unix epoch.
    pub(crate) now: Duration,
    pub(crate) seed: u64,
    cpu_time: Duration,
    log: String,
}

impl Call {
    /// The guest is stopped at `deadline`. Its clock reads `now` throughout, and its randomness comes from `seed`.
    pub fn new(deadline: Instant, now: SystemTime, seed: u64) -> Self {
        let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self { deadline, now, seed, cpu_time: Duration::ZERO, log: String::new() }
    }

    /// Moves the deadline for the entries into the guest that follow.
    pub fn set_deadline(&mut self, deadline: Instant) {
        self.deadline = deadline;
    }

    /// For work that no request waits for, which only `call-time` bounds.
    pub(crate) fn without_deadline() -> Self {
        Self::at(SystemTime::UNIX_EPOCH, 0)
    }

    /// As [`Self::without_deadline`], with a clock and a seed.
    pub(crate) fn at(now: SystemTime, seed: u64) -> Self {
        const DAY: Duration = Duration::from_secs(24 * 60 * 60);
        Self::new(Instant::now() + DAY, now, seed)
    }

    pub(crate) fn moment(&self) -> Moment {
        Moment { now: self.now.as_nanos().try_into().unwrap_or(i64::MAX), seed: self.seed }
    }

    /// What the guest has logged, also when it failed.
    pub fn log(&self) -> &str {
        &self.log
    }

    /// What has been counted against `call-time`.
    pub fn cpu_time(&self) -> Duration {
        self.cpu_time
    }

    pub(crate) fn log_room(&self, limits: &Limits) -> usize {
        limits.log.0.saturating_sub(self.log.len())
    }

    /// Keeps as much of `text` as fits.
    pub(crate) fn append_log(&mut self, text: &str, limits: &Limits) -> Result<(), Limit> {
        let fits = text.floor_char_boundary(self.log_room(limits));
        self.log.push_str(&text[..fits]);
        if fits < text.len() { Err(Limit::Log) } else { Ok(()) }
    }

    /// Fails if the guest may not start.
    pub(crate) fn start_stopwatch(&self, limits: &Limits) -> Result<Stopwatch, Limit> {
        let stopwatch = Stopwatch {
            started: Instant::now(),
            deadline: self.deadline,
            allowance: limits.call_time.saturating_sub(self.cpu_time),
            spent: Duration::ZERO,
            last_reading: None,
        };
        stopwatch.check(stopwatch.started).map(|()| stopwatch)
    }

    pub(crate) fn charge(&mut self, mut stopwatch: Stopwatch) {
        self.cpu_time += if stopwatch.last_reading.is_some() { stopwatch.read() } else { stopwatch.estimate() };
    }
}

/// Measures one entry into a guest.
///
/// Reading the thread's CPU clock is a system call, which would cost more than a short call itself. So time up to the
/// first tick is estimated from the wall clock, and the CPU clock is read from there on.
pub(crate) struct Stopwatch {
    started: Instant,
    deadline: Instant,
    allowance: Duration,
    spent: Duration,
    last_reading: Option<Duration>,
}

impl Stopwatch {
    /// Whether the guest may go on. One that has run for a whole tick lets other threads have the core first.
    pub(crate) fn tick(&mut self) -> Result<(), Limit> {
        if self.last_reading.is_some() {
            thread::yield_now();
        }
        self.read();
        self.check(Instant::now())
    }

    fn check(&self, now: Instant) -> Result<(), Limit> {
        if self.spent >= self.allowance {
            Err(Limit::CallTime)
        } else if now >= self.deadline {
            Err(Limit::RequestTime)
        } else {
            Ok(())
        }
    }

    /// Capped, because anything longer was spent waiting for a core.
    fn estimate(&self) -> Duration {
        self.started.elapsed().min(TICK)
    }

    fn read(&mut self) -> Duration {
        let reading = cpu_clock(ClockId::ThreadCPUTime);
        self.spent += match self.last_reading.replace(reading) {
            Some(last) => reading.saturating_sub(last),
            None => self.estimate(),
        };
        self.spent
    }
}

pub(crate) fn cpu_clock(clock: ClockId) -> Duration {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_for_a_core_is_not_charged() {
        let limits = Limits { call_time: 10 * TICK, ..Limits::default() };
        let mut call = Call::without_deadline();
        let mut stopwatch = call.start_stopwatch(&limits).unwrap();
        for _ in 0..2 {
            thread::sleep(limits.call_time);
            assert_eq!(stopwatch.tick(), Ok(()));
        }
        call.charge(stopwatch);
        assert!(call.cpu_time() < limits.call_time);
    }

    #[test]
    fn a_full_log_is_cut_between_characters() {
        let limits = Limits { log: witgate_limits::Bytes(3), ..Limits::default() };
        let mut call = Call::without_deadline();
        assert_eq!(call.append_log("éé", &limits), Err(Limit::Log));
        assert_eq!(call.log(), "é");
    }
}
