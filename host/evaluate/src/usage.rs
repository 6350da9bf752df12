//! What each policy and template has cost so far.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::broadcast;
use weak_table::WeakValueHashMap;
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
    by_id: Mutex<WeakValueHashMap<Id, Weak<Meter>>>,
    slow_calls: broadcast::Sender<Id>,
}

impl Default for Meters {
    fn default() -> Self {
        Self { by_id: Mutex::default(), slow_calls: broadcast::Sender::new(64) }
    }
}

impl Meters {
    /// Zeroes the owner's meters in place, since a policy of the next owner may have taken over the meter already.
    pub(crate) fn reset(&self, owner: &Owner) {
        for meter in self.by_id.lock().values().filter(|meter| meter.id.owner() == *owner) {
            for total in [&meter.calls, &meter.failures, &meter.nanoseconds] {
                total.store(0, Relaxed);
            }
        }
    }
}

impl Evaluator {
    /// The usage of every loaded policy and template that has been called.
    pub fn usage(&self) -> Vec<(Id, Usage)> {
        let meters: Vec<_> = self.0.meters.by_id.lock().values().collect();
        meters.iter().map(|meter| (meter.id.clone(), meter.usage())).filter(|(_, usage)| usage.calls > 0).collect()
    }

    /// Names the policy or template of each call that succeeds with more than a tenth of its time used.
    pub fn slow_calls(&self) -> broadcast::Receiver<Id> {
        self.0.meters.slow_calls.subscribe()
    }

    pub(crate) fn meter(&self, id: &Id) -> Arc<Meter> {
        let new_meter = || Meter {
            id: id.clone(),
            calls: AtomicU64::new(0),
            failures: AtomicU64::new(0),
            nanoseconds: AtomicU64::new(0),
            slow_from: self.limits().call_time / SLOW_PART,
            slow_calls: self.0.meters.slow_calls.clone(),
        };
        self.0.meters.by_id.lock().entry(id.clone()).or_insert_with(|| Arc::new(new_meter()))
    }
}
