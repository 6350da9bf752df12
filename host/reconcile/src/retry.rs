//! How soon to try again.

use std::time::Duration;

use tokio::time::Instant;

use crate::Reason;

/// Repairs of one object that are made at once, before backing off.
const PROMPT_REPAIRS: u32 = 5;
const SLOWEST_REPAIR: Duration = Duration::from_secs(30);
/// Longer than the slowest repair, so that repairs stay slow while another writer keeps undoing them.
const RESET_AFTER: Duration = Duration::from_secs(90);

fn doubling(first: Duration, times: u32, most: Duration) -> Duration {
    first.saturating_mul(1 << times.min(16)).min(most)
}

/// The wait after a failure that came `earlier` times before it.
pub fn retry_delay(reason: Reason, earlier: u32) -> Duration {
    let seconds = Duration::from_secs;
    match reason {
        Reason::Unavailable => doubling(Duration::from_millis(250), earlier, seconds(10)),
        // Only a new schema or a new template helps, and the latter is seen at once.
        Reason::Invalid | Reason::Immutable => seconds(600),
        _ => doubling(seconds(1), earlier, seconds(20)),
    }
}

/// The repairs of one object. It never gives up, or editing a quota often enough would defeat it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Repairs {
    count: u32,
    last: Option<Instant>,
}

impl Repairs {
    /// When the next repair may be made, unless that is now.
    pub(crate) fn wait_until(&self, now: Instant) -> Option<Instant> {
        let beyond = self.count.checked_sub(PROMPT_REPAIRS)?;
        Some(self.last? + doubling(Duration::from_secs(2), beyond, SLOWEST_REPAIR)).filter(|due| *due > now)
    }

    pub(crate) fn record(&mut self, now: Instant) {
        let recent = self.last.is_some_and(|last| now < last + RESET_AFTER);
        *self = Self { count: if recent { self.count.saturating_add(1) } else { 1 }, last: Some(now) };
    }

    /// Until when a conflict with another writer is reported, if there is one.
    pub(crate) fn contested_until(&self, now: Instant) -> Option<Instant> {
        Some(self.last? + SLOWEST_REPAIR).filter(|until| self.count >= PROMPT_REPAIRS && *until > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_opponent_that_never_rests_gets_few_repairs_but_one_at_least_every_half_minute() {
        let (mut repairs, start) = (Repairs::default(), Instant::now());
        let mut made = Vec::new();
        for tick in 0..6000 {
            let now = start + Duration::from_millis(100 * tick);
            if repairs.wait_until(now).is_none() {
                repairs.record(now);
                made.push(now - start);
            }
        }
        assert_eq!(made.iter().filter(|at| at.as_secs() < 60).count(), 9);
        assert!(made.windows(2).all(|pair| pair[1] - pair[0] <= SLOWEST_REPAIR));
        assert!(repairs.contested_until(start + Duration::from_secs(600)).is_some());
    }

    #[test]
    fn occasional_edits_are_no_fight() {
        let (mut repairs, mut now) = (Repairs::default(), Instant::now());
        for _ in 0..20 {
            now += RESET_AFTER;
            repairs.record(now);
            assert_eq!((repairs.wait_until(now), repairs.contested_until(now)), (None, None));
        }
    }
}
