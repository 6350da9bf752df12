//! Rate limits for any number of senders.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    time::{Duration, Instant},
};

pub struct Rate {
    pub burst: u32,
    pub every: Duration,
}

/// Token buckets, each kept as the time at which it is full again. A full bucket takes no memory.
#[derive(Default)]
pub struct Throttle {
    full_at: HashMap<u64, Instant>,
    hasher: RandomState,
    sweep_at: usize,
}

impl Throttle {
    /// Takes a token, if the bucket has one.
    pub fn allows(&mut self, bucket: impl Hash, rate: &Rate, now: Instant) -> bool {
        self.keep_if_all(&[self.spend(bucket, rate, now)], now)
    }

    /// The bucket as it would be with one token less, unless it is empty.
    pub(crate) fn spend(&self, bucket: impl Hash, rate: &Rate, now: Instant) -> Option<(u64, Instant)> {
        let key = self.hasher.hash_one(bucket);
        let full_at = self.full_at.get(&key).map_or(now, |full_at| now.max(*full_at)) + rate.every;
        (full_at <= now + rate.every * rate.burst).then_some((key, full_at))
    }

    /// Takes the tokens if every bucket had one, and says whether it did.
    pub(crate) fn keep_if_all(&mut self, spent: &[Option<(u64, Instant)>], now: Instant) -> bool {
        if spent.contains(&None) {
            return false;
        }
        self.full_at.extend(spent.iter().flatten().copied());
        if self.full_at.len() > self.sweep_at {
            self.full_at.retain(|_, full_at| *full_at > now);
            self.sweep_at = 2 * self.full_at.len();
        }
        true
    }

    pub(crate) fn refill(&mut self, bucket: impl Hash) {
        self.full_at.remove(&self.hasher.hash_one(bucket));
    }
}
