//! The recent decisions of one replica, in memory and bounded.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use super::{Decision, Outcome};

const RING_ENTRIES: usize = 100;
pub(super) const RING_BYTES: usize = 1 << 20;
const ALL_BYTES: usize = 32 << 20;

/// A namespace has two rings, so that a chatty policy's log lines do not push its denials out.
#[derive(Default)]
pub(crate) struct Record {
    rings: HashMap<(String, bool), Ring>,
    bytes: usize,
}

#[derive(Default)]
struct Ring {
    entries: VecDeque<(Arc<Decision>, usize)>,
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

impl Record {
    pub(crate) fn add(&mut self, namespace: &str, decision: Decision) {
        let bytes = decision.weight();
        let ring = self.rings.entry((namespace.to_owned(), decision.outcome == Outcome::Allowed)).or_default();
        ring.entries.push_back((Arc::new(decision), bytes));
        ring.bytes += bytes;
        self.bytes += bytes;
        while ring.entries.len() > RING_ENTRIES || ring.bytes > RING_BYTES {
            self.bytes -= ring.drop_oldest();
        }
        // Whoever holds the most pays, so a busy namespace cannot erase a quiet one's record.
        while self.bytes > ALL_BYTES {
            let Some(largest) = self.rings.values_mut().max_by_key(|ring| ring.bytes) else { break };
            let half = largest.bytes / 2;
            while largest.bytes > half {
                self.bytes -= largest.drop_oldest();
            }
            self.rings.retain(|_, ring| ring.bytes > 0);
        }
    }

    pub(super) fn of(&self, namespace: &str) -> impl Iterator<Item = &Arc<Decision>> {
        let rings = [false, true].map(|allowed| self.rings.get(&(namespace.to_owned(), allowed)));
        rings.into_iter().flatten().flat_map(|ring| &ring.entries).map(|(decision, _)| decision)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn decision(outcome: &str, bytes: usize) -> Decision {
        let fields = json!({
            "id": "1", "time": "2030-01-01T00:00:00Z", "replica": "", "outcome": outcome, "digest": "",
            "policy": {"kind": "WasmPolicy", "name": "a"}, "operation": "CREATE", "kind": "Pod", "name": "", "user": "",
            "messages": [], "replayable": false,
        });
        Decision { log: "x".repeat(bytes), ..serde_json::from_value(fields).unwrap() }
    }

    #[test]
    fn neither_log_lines_nor_busy_neighbours_erase_a_denial() {
        let mut record = Record::default();
        record.add("quiet", decision("denied", 0));
        (0..500).for_each(|_| record.add("quiet", decision("allowed", 0)));
        (0..500).for_each(|index| record.add(&format!("busy-{}", index % 100), decision("denied", 300_000)));

        assert_eq!(record.of("quiet").filter(|decision| decision.outcome == Outcome::Denied).count(), 1);
        assert_eq!(record.of("quiet").count(), 1 + RING_ENTRIES);
        let held: usize = record.rings.values().flat_map(|ring| &ring.entries).map(|(own, _)| own.weight()).sum();
        assert!(held == record.bytes && held <= ALL_BYTES, "{held}");
    }
}
