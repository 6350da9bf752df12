//! What each policy and template has cost so far.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::broadcast;
use witgate_api::model::{Id, Owner};

use crate::Evaluator;

/// A call is slow once it has used this part of its time limit.
const SLOW_PART: u32 = 10;

/// Totals that last across revisions, for as long as one is loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub calls: u64,
    /// Calls that ended in a breach, a trap or an error.
    pub failures: u64,
    pub cpu: Duration,
}

pub(crate) struct Meter {
    id: Id,
    calls: AtomicU64,
    failures: AtomicU64,
    nanoseconds: AtomicU64,
    slow_from: Duration,
    slow_calls: broadcast::Sender<Id>,
}

impl Meter {
    pub(crate) fn count(&self, cpu: Duration, failed: bool) {
        self.calls.fetch_add(1, Relaxed);
        self.nanoseconds.fetch_add(cpu.as_nanos() as u64, Relaxed);
        if failed {
            self.failures.fetch_add(1, Relaxed);
        } else if cpu > self.slow_from {
            let _ = self.slow_calls.send(self.id.clone());
        }
    }

    fn usage(&self) -> Usage {
        let cpu = Duration::from_nanos(self.nanoseconds.load(Relaxed));
        Usage { calls: self.calls.load(Relaxed), failures: self.failures.load(Relaxed), cpu }
    }
}

pub(crate) struct Meters {
    by_id: Mutex<HashMap<Id, Weak<Meter>>>,
    slow_calls: broadcast::Sender<Id>,
}

impl Default for Meters {
    fn default() -> Self {
        Self { by_id: Mutex::default(), slow_calls: broadcast::Sender::new(64) }
    }
}

impl Meters {
    /// In place, since a policy of the next owner may have taken over the meter already.
    pub(crate) fn reset(&self, owner: &Owner) {
        let by_id = self.by_id.lock();
        for meter in by_id.iter().filter(|(id, _)| id.owner() == *owner).filter_map(|(_, meter)| meter.upgrade()) {
            for total in [&meter.calls, &meter.failures, &meter.nanoseconds] {
                total.store(0, Relaxed);
            }
        }
    }
}

impl Evaluator {
    /// Of every loaded policy and template that has been called.
    pub fn usage(&self) -> Vec<(Id, Usage)> {
        let meters: Vec<_> = self.0.meters.by_id.lock().values().filter_map(Weak::upgrade).collect();
        meters.iter().map(|own| (own.id.clone(), own.usage())).filter(|(_, usage)| usage.calls > 0).collect()
    }

    /// Names the policy or template of each call that succeeds with more than a tenth of its time used.
    pub fn slow_calls(&self) -> broadcast::Receiver<Id> {
        self.0.meters.slow_calls.subscribe()
    }

    pub(crate) fn meter(&self, id: &Id) -> Arc<Meter> {
        let Meters { by_id, slow_calls } = &self.0.meters;
        let mut by_id = by_id.lock();
        if let Some(meter) = by_id.get(id).and_then(Weak::upgrade) {
            return meter;
        }
        if by_id.len() == by_id.capacity() {
            by_id.retain(|_, meter| meter.strong_count() > 0);
        }
        let (slow_from, slow_calls) = (self.limits().call_time / SLOW_PART, slow_calls.clone());
        let (calls, failures, nanoseconds) = Default::default();
        let meter = Arc::new(Meter { id: id.clone(), calls, failures, nanoseconds, slow_from, slow_calls });
        by_id.insert(id.clone(), Arc::downgrade(&meter));
        meter
    }
}
