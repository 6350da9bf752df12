//! What the cluster's Rego policies see as `data.inventory`, and which kinds it holds.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::Arc,
};

use itertools::Itertools;
use parking_lot::RwLock;
use serde_json::Value;
use witgate_semantics::{inventory_path, inventory_path_of};

use crate::{LoadedPolicy, guest::CheckedSource};

/// The objects below `data.inventory`, kept as a log so that each engine instance takes only what it has not seen.
#[derive(Default)]
pub struct SyncedData {
    log: RwLock<Log>,
    kinds: RwLock<Option<Vec<SyncedKind>>>,
}

#[derive(Default)]
struct Log {
    /// The latest change of each path, by version.
    changes: BTreeMap<u64, Change>,
    versions: HashMap<Arc<[String]>, u64>,
    latest: u64,
    deletions: usize,
    /// Deletions up to this version have been forgotten.
    horizon: u64,
}

#[derive(Clone)]
pub(crate) struct Change {
    pub(crate) path: Arc<[String]>,
    /// None for a deletion.
    pub(crate) object: Option<Arc<str>>,
}

/// How far one instance has read.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    seen: u64,
    /// Deletions before the instance began cannot concern it.
    began: u64,
}

/// A kind that is copied from a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyncedKind {
    pub api_version: String,
    pub kind: String,
    /// None once its objects are in the inventory.
    pub gap: Option<Gap>,
}

/// Why a policy does not see the objects that it reads. The worst comes last.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Gap {
    /// The policy runs, and finds none.
    #[error("it reads {0} from data.inventory, and none are synced; list the kind in a SyncSet or in the Config")]
    Unsynced(String),
    #[error("data.inventory is still being filled")]
    Listing,
    /// The policy fails, since what cannot be read must not pass for absent.
    #[error("data.inventory is incomplete: {0}")]
    Unreadable(String),
}

/// Deletions are remembered up to this many, or as many as there are objects.
const DELETIONS_KEPT: usize = 4096;

impl SyncedData {
    /// Adds or replaces an object.
    pub fn put(&self, object: &Value) {
        let change = Change { path: inventory_path_of(object).into(), object: Some(object.to_string().into()) };
        self.log.write().record(change);
    }

    /// Removes the object with this one's apiVersion, kind, namespace and name.
    pub fn delete(&self, object: &Value) {
        self.log.write().record(Change { path: inventory_path_of(object).into(), object: None });
    }

    /// As [`Self::put`], or with None as [`Self::delete`], for JSON that the caller keeps too.
    pub fn set(&self, api_version: &str, kind: &str, namespace: Option<&str>, name: &str, object: Option<Arc<str>>) {
        let path = inventory_path(namespace.unwrap_or_default(), [api_version, kind, name]).into();
        self.log.write().record(Change { path, object });
    }

    /// Rises with each change.
    pub fn version(&self) -> u64 {
        self.log.read().latest
    }

    pub fn clear(&self) {
        let mut log = self.log.write();
        let paths: Vec<_> = log.versions.keys().cloned().collect();
        for path in paths {
            log.record(Change { path, object: None });
        }
    }

    /// For an instance that holds nothing yet.
    pub(crate) fn start(&self) -> Cursor {
        Cursor { seen: 0, began: self.log.read().latest }
    }

    /// False once a deletion that the reader needs has been forgotten.
    pub(crate) fn can_continue(&self, cursor: Cursor) -> bool {
        cursor.seen.max(cursor.began) >= self.log.read().horizon
    }

    pub(crate) fn next(&self, cursor: &mut Cursor) -> Option<Change> {
        let log = self.log.read();
        let (version, change) = log.changes.range((Bound::Excluded(cursor.seen), Bound::Unbounded)).next()?;
        // A reader that has lost a deletion keeps its place, so that `can_continue` still says so.
        if cursor.seen.max(cursor.began) < log.horizon {
            return None;
        }
        cursor.seen = *version;
        Some(change.clone())
    }

    /// Says what a cluster's inventory is filled from. Files need not: they hold all that there is.
    pub fn declare(&self, kinds: Vec<SyncedKind>) {
        *self.kinds.write() = Some(kinds);
    }

    pub fn gap(&self, policy: &LoadedPolicy) -> Option<Gap> {
        self.gap_of(policy.guest.checked.as_deref()?)
    }

    /// Whether `policy` may find objects of this kind here.
    pub fn shows(&self, policy: &LoadedPolicy, api_version: &str, kind: &str) -> bool {
        let mut reads = policy.guest.checked.iter().flat_map(|checked| &checked.inventory_kinds);
        reads.any(|read| covers(&read.0, api_version) && covers(&read.1, kind))
            && !matches!(self.gap_in(api_version, kind), Some(Gap::Unsynced(_)))
    }

    pub(crate) fn gap_of(&self, CheckedSource { inventory_kinds, .. }: &CheckedSource) -> Option<Gap> {
        inventory_kinds.iter().filter_map(|(api_version, kind)| self.gap_in(api_version, kind)).max()
    }

    /// An empty part stands for any.
    pub fn gap_in(&self, api_version: &str, kind: &str) -> Option<Gap> {
        let declared = self.kinds.read();
        let is_read = |synced: &&SyncedKind| covers(api_version, &synced.api_version) && covers(kind, &synced.kind);
        let worst = declared.as_ref()?.iter().filter(is_read).map(|synced| &synced.gap).max();
        worst.cloned().unwrap_or_else(|| {
            Some(Gap::Unsynced([api_version, kind, "objects"].iter().filter(|part| !part.is_empty()).join(" ")))
        })
    }
}

fn covers(read: &str, synced: &str) -> bool {
    read.is_empty() || read == synced
}

impl Log {
    fn record(&mut self, change: Change) {
        let previous = self.versions.get(&change.path).copied();
        if previous.and_then(|version| self.changes.get(&version)?.object.as_ref()) == change.object.as_ref() {
            return;
        }
        if previous.and_then(|version| self.changes.remove(&version)).is_some_and(|old| old.object.is_none()) {
            self.deletions -= 1;
        }
        self.deletions += usize::from(change.object.is_none());
        self.latest += 1;
        self.versions.insert(change.path.clone(), self.latest);
        self.changes.insert(self.latest, change);
        if self.deletions > DELETIONS_KEPT.max(self.changes.len() / 2) {
            // The older half is forgotten.
            let deletions = self.changes.extract_if(.., |_, change| change.object.is_none());
            for (version, change) in deletions.take(self.deletions / 2) {
                self.versions.remove(&change.path);
                self.deletions -= 1;
                self.horizon = version;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn object(name: impl ToString, data: u32) -> Value {
        json!({"apiVersion": "apps/v1", "kind": "K", "metadata": {"name": name.to_string(), "namespace": "a"}, "data": data})
    }

    fn unread(synced: &SyncedData, cursor: &mut Cursor) -> Vec<(String, bool)> {
        std::iter::from_fn(|| synced.next(cursor)).map(|c| (c.path.join(" "), c.object.is_some())).collect()
    }

    #[test]
    fn a_reader_gets_only_what_changed() {
        let synced = SyncedData::default();
        ["x", "y", "z"].iter().for_each(|name| synced.put(&object(name, 1)));
        let mut cursor = synced.start();
        assert_eq!(unread(&synced, &mut cursor).len(), 3);
        synced.put(&object("x", 1));
        synced.put(&object("y", 2));
        synced.put(&object("y", 3));
        synced.delete(&object("z", 0));
        synced.delete(&object("never there", 0));
        let expected = [("namespace a apps/v1 K y".to_owned(), true), ("namespace a apps/v1 K z".to_owned(), false)];
        assert_eq!(unread(&synced, &mut cursor), expected);
    }

    #[test]
    fn churn_is_forgotten_and_a_reader_that_missed_it_starts_again() {
        let synced = SyncedData::default();
        synced.put(&object("stays", 1));
        let (mut idle, mut busy) = (synced.start(), synced.start());
        unread(&synced, &mut idle);
        for name in 0..3 * DELETIONS_KEPT {
            synced.put(&object(name, 1));
            synced.delete(&object(name, 1));
            unread(&synced, &mut busy);
        }
        assert!(synced.log.read().versions.len() <= DELETIONS_KEPT + 1);
        assert!(synced.can_continue(busy) && !synced.can_continue(idle));
        let all = unread(&synced, &mut synced.start());
        assert_eq!(all.iter().filter(|(_, exists)| *exists).count(), 1);
    }
}
