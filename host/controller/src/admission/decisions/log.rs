//! The recent decisions of one replica, in memory and bounded.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use jiff::Timestamp;

use super::{Decision, Outcome};

const RING_ENTRIES: usize = 100;
pub(super) const RING_BYTES: usize = 1 << 20;
const ALL_BYTES: usize = 32 << 20;

/// A namespace has two rings, so that a chatty policy's log lines do not push its denials out.
#[derive(Default)]
pub(crate) struct DecisionLog {
    rings: HashMap<(Readers, bool), Ring>,
    bytes: usize,
}

/// Who may read a decision.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Readers {
    /// The readers of witgate's own namespace.
    Cluster,
    /// The readers of the namespace with this UID. Its name may pass to another owner.
    Namespace(String),
}

pub(crate) struct LoggedDecision {
    pub(crate) decision: Decision,
    /// None for a cluster policy.
    pub(crate) policy: Option<TenantPolicy>,
}

/// Tells a tenant's policy from one of an earlier namespace of the same name.
#[derive(Clone)]
pub(crate) struct TenantPolicy {
    pub(crate) uid: String,
    pub(crate) created: Timestamp,
}

#[derive(Default)]
struct Ring {
    entries: VecDeque<(Arc<LoggedDecision>, usize)>,
    bytes: usize,
}

impl Ring {
    /// Returns the bytes that it freed.
    fn drop_oldest(&mut self) -> usize {
        let freed = self.entries.pop_front().map_or(0, |(_, bytes)| bytes);
        self.bytes -= freed;
        freed
    }
}

impl DecisionLog {
    pub(crate) fn add(&mut self, readers: Readers, recorded: LoggedDecision) {
        let bytes = recorded.decision.weight();
        let ring = self.rings.entry((readers, recorded.decision.outcome == Outcome::Allowed)).or_default();
        ring.entries.push_back((Arc::new(recorded), bytes));
        ring.bytes += bytes;
        self.bytes += bytes;
        while ring.entries.len() > RING_ENTRIES || ring.bytes > RING_BYTES {
            self.bytes -= ring.drop_oldest();
        }
        // The largest ring is halved, so a busy namespace cannot erase a quiet one's record.
        while self.bytes > ALL_BYTES {
            let Some(largest) = self.rings.values_mut().max_by_key(|ring| ring.bytes) else { break };
            let half = largest.bytes / 2;
            while largest.bytes > half {
                self.bytes -= largest.drop_oldest();
            }
            self.rings.retain(|_, ring| ring.bytes > 0);
        }
    }

    pub(crate) fn forget(&mut self, readers: &Readers) {
        for allowed in [false, true] {
            self.bytes -= self.rings.remove(&(readers.clone(), allowed)).map_or(0, |ring| ring.bytes);
        }
    }

    pub(super) fn of(&self, readers: &Readers) -> impl Iterator<Item = &Arc<LoggedDecision>> {
        let rings = [false, true].map(|allowed| self.rings.get(&(readers.clone(), allowed)));
        rings.into_iter().flatten().flat_map(|ring| &ring.entries).map(|(recorded, _)| recorded)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn decision(outcome: &str, bytes: usize) -> LoggedDecision {
        let fields = json!({
            "id": "1", "time": "2030-01-01T00:00:00Z", "replica": "", "outcome": outcome, "digest": "",
            "policy": {"kind": "WasmPolicy", "name": "a"}, "operation": "CREATE", "kind": "Pod", "name": "", "user": "",
            "messages": [], "replayable": false,
        });
        let decision = Decision { log: "x".repeat(bytes), ..serde_json::from_value(fields).unwrap() };
        LoggedDecision { decision, policy: None }
    }

    #[test]
    fn neither_log_lines_nor_busy_neighbours_erase_a_denial() {
        let (mut record, quiet) = (DecisionLog::default(), Readers::Namespace("quiet".to_owned()));
        record.add(quiet.clone(), decision("denied", 0));
        for index in 0..500 {
            record.add(quiet.clone(), decision("allowed", 0));
            record.add(Readers::Namespace(format!("busy-{}", index % 100)), decision("denied", 300_000));
        }
        assert_eq!(record.of(&quiet).filter(|recorded| recorded.decision.outcome == Outcome::Denied).count(), 1);
        assert_eq!(record.of(&quiet).count(), 1 + RING_ENTRIES);

        record.forget(&quiet);
        assert_eq!(record.of(&quiet).count(), 0);
        let entries = record.rings.values().flat_map(|ring| &ring.entries);
        let held: usize = entries.map(|(recorded, _)| recorded.decision.weight()).sum();
        assert!(held == record.bytes && held <= ALL_BYTES, "{held}");
    }
}
