//! The recent decisions of one replica, in memory and bounded.
//!
//! Each namespace has a history for each policy and outcome. Denials have memory of their own, so nothing else evicts
//! one. When memory is short, the namespace that holds the most gives up some of its largest history.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Instant,
};

use jiff::{SignedDuration, Timestamp};
use witgate_api::model::Id;
use witgate_evaluate::Review;

use super::{Decision, NAME_BYTES, Outcome, Replay, Selection, query::Position, truncate};

const HISTORY_ENTRIES: usize = 100;
const HISTORY_BYTES: usize = 1 << 20;
/// A history keeps more entries while they are this new, so that `--follow` gets all of a burst.
const FRESH_FOR: SignedDuration = SignedDuration::from_secs(10);
const DENIAL_BYTES: usize = 24 << 20;
const OTHER_BYTES: usize = 8 << 20;

/// Where a request was made.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    /// By its UID, since its name may pass to another owner.
    Namespace(String),
    /// For a request outside any namespace, or in one whose UID is not known. No tenant reads these.
    User(String),
}

impl Origin {
    pub(crate) fn of(review: &Review) -> Self {
        let namespace = review.namespace().and(review.namespace_object());
        match namespace.and_then(|namespace| namespace["metadata"]["uid"].as_str()) {
            Some(uid) => Self::Namespace(uid.to_owned()),
            None => Self::User(truncate(review.user(), NAME_BYTES)),
        }
    }
}

/// Who asks for decisions.
pub(super) enum Readers {
    /// The readers of witgate's own namespace.
    Cluster,
    Tenant(Origin),
}

/// One decision, for each of its readers.
pub(crate) struct Record {
    pub(crate) for_owner: Decision,
    /// What the tenant sees of a cluster policy's decision, or the cluster's administrator of a tenant's.
    pub(crate) for_others: Option<Decision>,
    /// None for a cluster policy.
    pub(crate) policy: Option<TenantPolicy>,
}

/// Tells a tenant's policy from one of an earlier namespace of the same name.
#[derive(Clone)]
pub(crate) struct TenantPolicy {
    pub(crate) uid: String,
    pub(crate) created: Timestamp,
}

#[derive(Clone)]
pub(super) struct Entry {
    /// When it was added. No two are equal. A count would tell a tenant how busy the others are.
    pub(super) added: Timestamp,
    pub(super) record: Arc<Record>,
    replay: Option<Arc<Replay>>,
    record_bytes: usize,
    replay_bytes: usize,
}

impl Entry {
    /// What `readers` may see of it.
    pub(super) fn view(&self, readers: &Readers, with_replay: bool) -> Option<Decision> {
        let Record { for_owner, for_others, .. } = &*self.record;
        if !readers.own(&for_owner.policy) {
            return for_others.clone();
        }
        let replay = self.replay.as_deref().filter(|_| with_replay).cloned();
        Some(Decision { replayable: self.replay.is_some(), replay, ..for_owner.clone() })
    }
}

impl Readers {
    fn own(&self, policy: &Id) -> bool {
        matches!(self, Self::Tenant(_)) == policy.namespace.is_some()
    }
}

/// The entries that a [`Selection`] asks for.
pub(super) struct Selected {
    /// Oldest first.
    pub(super) entries: Vec<Entry>,
    /// Every later entry comes after this.
    pub(super) end: Position,
    /// Whether entries after the selection's position may have been evicted.
    pub(super) has_gap: bool,
}

pub(crate) struct RecentDecisions {
    /// Tells this process from an earlier one of the same replica.
    process: u32,
    clock: Timestamp,
    last_added: Option<Instant>,
    denials: Pool,
    others: Pool,
}

#[derive(Default)]
struct Pool {
    shares: HashMap<Origin, Share>,
    bytes: usize,
    /// The newest entry of the histories that were evicted whole.
    evicted_until: Timestamp,
}

#[derive(Default)]
struct Share {
    histories: HashMap<(Id, Outcome), History>,
    bytes: usize,
}

#[derive(Default)]
struct History {
    entries: VecDeque<Entry>,
    bytes: usize,
    evicted_until: Timestamp,
}

impl Default for RecentDecisions {
    fn default() -> Self {
        let (denials, others) = Default::default();
        Self { process: rand::random(), clock: Timestamp::now(), last_added: None, denials, others }
    }
}

impl RecentDecisions {
    pub(crate) fn add(&mut self, origin: &Origin, record: Record, replay: Option<Replay>) {
        let texts: usize = record.for_others.iter().chain([&record.for_owner]).map(Decision::weight).sum();
        let is_denial = record.for_owner.outcome == Outcome::Denied;
        let entry = Entry {
            added: self.tick(),
            record: Arc::new(record),
            record_bytes: size_of::<Entry>() + size_of::<Record>() + texts,
            replay_bytes: replay.as_ref().map_or(0, |replay| size_of::<Replay>() + replay.weight()),
            replay: replay.map(Arc::new),
        };
        self.last_added = Some(Instant::now());
        if is_denial {
            self.denials.add(origin, entry, DENIAL_BYTES)
        } else {
            self.others.add(origin, entry, OTHER_BYTES)
        }
    }

    /// Drops the decisions of a deleted namespace's own policies. Those of the cluster's stay for the cluster to read.
    pub(crate) fn forget_namespace(&mut self, uid: String) {
        let origin = Origin::Namespace(uid);
        for pool in [&mut self.denials, &mut self.others] {
            let Some(share) = pool.shares.get_mut(&origin) else { continue };
            let own = share.histories.extract_if(|(policy, _), _| policy.namespace.is_some());
            let freed: usize = own.map(|(_, history)| history.bytes).sum();
            pool.note_freed(&origin, freed);
        }
    }

    pub(super) fn last_added(&self) -> Option<Instant> {
        self.last_added
    }

    /// `after` is how far the client has read this replica.
    pub(super) fn select(&mut self, readers: &Readers, selection: &Selection, after: Option<&Position>) -> Selected {
        let end = Position { process: self.process, time: self.tick() };
        let after = after.filter(|after| after.process == self.process).map(|after| after.time);
        let is_unread = |time: Timestamp| after.is_some_and(|after| after < time);
        let most = if selection.overview {
            1
        } else if selection.follow {
            usize::MAX
        } else {
            HISTORY_ENTRIES
        };
        let mut selected = Selected { entries: Vec::new(), end, has_gap: false };
        for pool in [&self.denials, &self.others] {
            selected.has_gap |= is_unread(pool.evicted_until);
            let shares: Vec<_> = match readers {
                Readers::Cluster => pool.shares.values().collect(),
                Readers::Tenant(origin) => pool.shares.get(origin).into_iter().collect(),
            };
            for ((policy, outcome), history) in shares.into_iter().flat_map(|share| &share.histories) {
                let is_wanted = match readers {
                    Readers::Cluster => selection.all_namespaces || policy.namespace.is_none(),
                    Readers::Tenant(_) => !selection.overview || policy.namespace.is_none(),
                };
                let is_shown = |entry: &Entry| readers.own(policy) || entry.record.for_others.is_some();
                if is_wanted && selection.takes(policy, *outcome) && history.entries.back().is_some_and(is_shown) {
                    let newest = history.entries.iter().rev().take(most);
                    selected.entries.extend(newest.take_while(|entry| after < Some(entry.added)).cloned());
                    selected.has_gap |= is_unread(history.evicted_until);
                }
            }
        }
        selected.entries.sort_unstable_by_key(|entry| entry.added);
        selected
    }

    /// The time, but always later than the last.
    fn tick(&mut self) -> Timestamp {
        self.clock = Timestamp::now().max(self.clock + SignedDuration::from_nanos(1));
        self.clock
    }
}

impl Pool {
    fn add(&mut self, origin: &Origin, entry: Entry, most_bytes: usize) {
        let Decision { policy, outcome, .. } = &entry.record.for_owner;
        let share = self.shares.entry(origin.clone()).or_default();
        let history = share.histories.entry((policy.clone(), *outcome)).or_default();
        let bytes = entry.record_bytes + entry.replay_bytes;
        share.bytes += bytes;
        self.bytes += bytes;
        let freed = history.add(entry);
        self.note_freed(origin, freed);
        while self.bytes > most_bytes && self.evict().is_some() {}
    }

    /// Halves the largest history of the largest share.
    fn evict(&mut self) -> Option<()> {
        let (origin, share) = self.shares.iter_mut().max_by_key(|(_, share)| share.bytes)?;
        let (key, history) = share.histories.iter_mut().max_by_key(|(_, history)| history.bytes)?;
        let (origin, key, freed) = (origin.clone(), key.clone(), history.shrink_to(history.bytes / 2));
        if history.entries.is_empty() {
            self.evicted_until = self.evicted_until.max(history.evicted_until);
            share.histories.remove(&key);
        }
        self.note_freed(&origin, freed);
        Some(())
    }

    fn note_freed(&mut self, origin: &Origin, bytes: usize) {
        let Some(share) = self.shares.get_mut(origin) else { return };
        share.bytes -= bytes;
        self.bytes -= bytes;
        if share.histories.is_empty() {
            self.shares.remove(origin);
        }
    }
}

impl History {
    /// Returns the bytes that it freed.
    fn add(&mut self, entry: Entry) -> usize {
        self.bytes += entry.record_bytes + entry.replay_bytes;
        let (before, stale) = (self.bytes, entry.added - FRESH_FOR);
        self.entries.push_back(entry);
        while self.entries.len() > HISTORY_ENTRIES && self.entries.front().is_some_and(|oldest| oldest.added < stale) {
            self.drop_oldest();
        }
        self.shrink_to(HISTORY_BYTES);
        before - self.bytes
    }

    /// Gives up the inputs for replays before the decisions, since those are far larger. Returns the bytes that it freed.
    fn shrink_to(&mut self, bytes: usize) -> usize {
        let before = self.bytes;
        for entry in &mut self.entries {
            if self.bytes <= bytes {
                break;
            }
            entry.replay = None;
            self.bytes -= std::mem::take(&mut entry.replay_bytes);
        }
        while self.bytes > bytes && !self.entries.is_empty() {
            self.drop_oldest();
        }
        self.entries.shrink_to(2 * self.entries.len());
        before - self.bytes
    }

    fn drop_oldest(&mut self) {
        if let Some(oldest) = self.entries.pop_front() {
            self.bytes -= oldest.record_bytes + oldest.replay_bytes;
            self.evicted_until = oldest.added;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn origin(namespace: &str) -> Origin {
        Origin::Namespace(namespace.to_owned())
    }

    /// Of a tenant's policy, or without a namespace of the cluster's.
    fn record(namespace: Option<&str>, policy: &str, outcome: &str, bytes: usize) -> Record {
        let fields = json!({
            "id": "1", "time": "2030-01-01T00:00:00Z", "replica": "", "outcome": outcome, "digest": "",
            "policy": {"kind": "Policy", "namespace": namespace, "name": policy}, "operation": "CREATE", "kind": "Pod",
            "name": "", "user": "", "messages": [], "replayable": false,
        });
        let decision: Decision = serde_json::from_value(fields).unwrap();
        let for_others = (outcome == "denied").then(|| decision.clone());
        Record { for_owner: Decision { log: "x".repeat(bytes), ..decision }, for_others, policy: None }
    }

    #[test]
    fn no_dryrun_policy_other_policy_or_crowd_of_namespaces_evicts_a_denial() {
        let (mut recent, quiet) = (RecentDecisions::default(), origin("quiet"));
        for _ in 0..50 {
            recent.add(&quiet, record(None, "shared", "denied", 0), None);
        }
        for index in 0..2000 {
            let (namespace, policy) = (format!("busy-{}", index % 100), format!("policy-{}", index % 70));
            recent.add(&quiet, record(None, "shared", "dryrun", 30_000), None);
            recent.add(&quiet, record(Some("quiet"), "own", "denied", 1000), None);
            recent.add(&origin(&namespace), record(None, "shared", "denied", 30_000), None);
            recent.add(&origin("many-policies"), record(Some("many-policies"), &policy, "denied", 30_000), None);
        }
        let shared = Selection { policy: "shared".parse().ok(), ..Selection::default() };
        assert_eq!(recent.select(&Readers::Tenant(quiet.clone()), &shared, None).entries.len(), 50);

        recent.forget_namespace("quiet".to_owned());
        assert_eq!(recent.select(&Readers::Tenant(quiet), &Selection::default(), None).entries.len(), 50);
        for (pool, most) in [(&recent.denials, DENIAL_BYTES), (&recent.others, OTHER_BYTES)] {
            let histories = pool.shares.values().flat_map(|share| share.histories.values());
            let held: usize = histories.flat_map(|history| &history.entries).map(|entry| entry.record_bytes).sum();
            assert!(held == pool.bytes && held <= most, "{held}");
        }
    }

    #[test]
    fn a_follower_gets_each_entry_once_or_is_told_of_a_gap() {
        let (mut recent, busy) = (RecentDecisions::default(), origin("busy"));
        let follow = Selection { follow: true, ..Selection::default() };
        let mut after = None;
        let mut read = |recent: &mut RecentDecisions, added: usize, bytes: usize| {
            (0..added).for_each(|_| recent.add(&busy, record(None, "p", "denied", bytes), None));
            let selected = recent.select(&Readers::Cluster, &follow, after.as_ref());
            after = Some(selected.end);
            (selected.entries.len(), selected.has_gap)
        };
        assert_eq!(read(&mut recent, 3, 0), (3, false));
        assert_eq!(read(&mut recent, 0, 0), (0, false));
        assert_eq!(read(&mut recent, 300, 0), (300, false));
        assert_eq!(read(&mut recent, 20, 100_000), (10, true));
        let mut restarted = RecentDecisions::default();
        assert_eq!(read(&mut restarted, 2, 0), (2, false));
    }
}
