//! Holds a mass prune until someone acknowledges it.

use std::{collections::VecDeque, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(60);
const MANY_OBJECTS: usize = 100;
const FEW_OBJECTS: usize = 10;
/// To prune most of an owner's objects is no mass prune if they belong to this many subjects or fewer.
const FEW_SUBJECTS: usize = 3;

/// The deletions that wait.
#[derive(Clone, Copy, Debug, Default)]
pub struct PendingDeletions {
    pub objects: usize,
    pub subjects: usize,
    /// All the objects that the inventory lists, these included.
    pub listed: usize,
    /// Whether no subject is left with any object.
    pub leaves_nothing: bool,
}

/// The part that is serialised must be stored, so that a restart neither lifts a hold nor revives an acknowledgement.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PruneLimiter {
    /// How many holds have ended. It tells one hold from the next, for the token that acknowledges it.
    #[serde(default)]
    pub round: u32,
    /// During a hold, the objects and subjects pruned in the minute before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    held: Option<(usize, usize)>,
    /// Whether the owner has been edited, and its objects have not all followed yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    edited: bool,
    #[serde(skip)]
    recent: VecDeque<(Instant, PendingDeletions)>,
}

impl PruneLimiter {
    /// Whether the pending deletions may go ahead. Recent ones count too, so a mass prune cannot trickle through.
    pub fn allows(&mut self, pending: PendingDeletions, limit: Option<u32>, acknowledged: bool, now: Instant) -> bool {
        if pending.objects == 0 {
            return true;
        }
        self.recent.retain(|(at, _)| now < *at + WINDOW);
        let sum = |part: fn(&PendingDeletions) -> usize| self.recent.iter().map(|(_, pruned)| part(pruned)).sum();
        let before = self.held.unwrap_or_else(|| (sum(|pruned| pruned.objects), sum(|pruned| pruned.subjects)));
        let objects = before.0 + pending.objects;
        let subjects = before.1 + pending.subjects;
        let is_mass = match limit {
            // An edit that leaves nothing may be a mistyped selector.
            _ if self.edited && pending.leaves_nothing => true,
            Some(limit) => objects > limit as usize,
            None => {
                let most = 2 * objects > before.0 + pending.listed;
                objects > MANY_OBJECTS || (objects > FEW_OBJECTS && subjects > FEW_SUBJECTS && most)
            }
        };
        if is_mass {
            self.held = Some(before);
            return acknowledged;
        }
        self.recent.push_back((now, pending));
        true
    }

    /// The owner, which has `listed` objects, has been edited. So what came before no longer counts.
    pub fn note_edit(&mut self, listed: usize) {
        self.release();
        self.edited = listed > 0;
        self.recent.clear();
    }

    /// The objects have followed the last edit.
    pub fn forget_edit(&mut self) {
        self.edited = false;
    }

    /// Ends a hold, once no deletion waits.
    pub fn release(&mut self) {
        if self.held.take().is_some() {
            self.round = self.round.wrapping_add(1);
            self.recent.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(objects: usize, subjects: usize, listed: usize, limit: Option<u32>) -> bool {
        PruneLimiter::default().allows(
            PendingDeletions { objects, subjects, listed, leaves_nothing: false },
            limit,
            false,
            Instant::now(),
        )
    }

    #[test]
    fn a_prune_is_mass_when_it_is_large_or_most_of_everything() {
        assert!(allows(10, 10, 10, None) && allows(100, 20, 10_000, None) && allows(30, 1, 30, None));
        assert!(!allows(11, 11, 12, None) && !allows(101, 1, 10_000, None));
        assert!(allows(500, 500, 500, Some(500)) && !allows(1, 1, 500, Some(0)));
    }

    #[test]
    fn only_an_edit_that_leaves_nothing_is_held_at_any_size() {
        let last = PendingDeletions { objects: 1, subjects: 1, listed: 1, leaves_nothing: true };
        let (mut limiter, now) = (PruneLimiter::default(), Instant::now());
        assert!(limiter.allows(last, None, false, now));
        limiter.note_edit(1);
        assert!(!limiter.allows(last, Some(500), false, now) && limiter.allows(last, None, true, now));
    }

    #[test]
    fn a_trickle_is_held_and_neither_time_nor_a_restart_lifts_the_hold() {
        let (mut limiter, now) = (PruneLimiter::default(), Instant::now());
        let one = PendingDeletions { objects: 5, subjects: 1, listed: 10_000, leaves_nothing: false };
        assert_eq!((0..50).filter(|_| limiter.allows(one, None, false, now)).count(), 20);
        let mut limiter: PruneLimiter = serde_json::from_str(&serde_json::to_string(&limiter).unwrap()).unwrap();
        assert!(!limiter.allows(one, None, false, now + 10 * WINDOW));
        assert!(limiter.allows(one, None, true, now + 10 * WINDOW));
        limiter.release();
        assert_eq!(limiter.round, 1);
    }
}
