mod kinds;

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::Arc,
};

pub use kinds::{Gap, SyncedKind};
use parking_lot::RwLock;
use serde_json::Value;
use witgate_semantics::{inventory_path, inventory_path_of};

/// The objects below `data.inventory`, kept as a log so that each engine instance takes only what it has not seen.
#[derive(Default)]
pub struct Inventory {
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

/// Deletions are remembered up to this many, or as many as there are objects.
const DELETIONS_KEPT: usize = 4096;

impl Inventory {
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
        self.log.write().record(Change {
            path: inventory_path(namespace.unwrap_or_default(), [api_version, kind, name]).into(),
            object,
        });
    }

    /// Rises with each change.
    pub fn version(&self) -> u64 {
        self.log.read().latest
    }

    pub fn clear(&self) {
        let mut log = self.log.write();
        let paths: Vec<_> = log.versions.keys().cloned().collect();
        paths.into_iter().for_each(|path| log.record(Change { path, object: None }));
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
        (cursor.seen.max(cursor.began) >= log.horizon).then(|| {
            cursor.seen = *version;
            change.clone()
        })
    }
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
            self.forget_older_deletions();
        }
    }

    fn forget_older_deletions(&mut self) {
        let deletions = self.changes.extract_if(.., |_, change| change.object.is_none());
        for (version, change) in deletions.take(self.deletions / 2) {
            self.versions.remove(&change.path);
            self.deletions -= 1;
            self.horizon = version;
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

    fn unread(inventory: &Inventory, cursor: &mut Cursor) -> Vec<(String, bool)> {
        std::iter::from_fn(|| inventory.next(cursor)).map(|c| (c.path.join(" "), c.object.is_some())).collect()
    }

    #[test]
    fn a_reader_gets_only_what_changed() {
        let inventory = Inventory::default();
        ["x", "y", "z"].iter().for_each(|name| inventory.put(&object(name, 1)));
        let mut cursor = inventory.start();
        assert_eq!(unread(&inventory, &mut cursor).len(), 3);
        inventory.put(&object("x", 1));
        inventory.put(&object("y", 2));
        inventory.put(&object("y", 3));
        inventory.delete(&object("z", 0));
        inventory.delete(&object("never there", 0));
        let expected = [("namespace a apps/v1 K y".to_owned(), true), ("namespace a apps/v1 K z".to_owned(), false)];
        assert_eq!(unread(&inventory, &mut cursor), expected);
    }

    #[test]
    fn churn_is_forgotten_and_a_reader_that_missed_it_starts_again() {
        let inventory = Inventory::default();
        inventory.put(&object("stays", 1));
        let (mut idle, mut busy) = (inventory.start(), inventory.start());
        unread(&inventory, &mut idle);
        for name in 0..3 * DELETIONS_KEPT {
            inventory.put(&object(name, 1));
            inventory.delete(&object(name, 1));
            unread(&inventory, &mut busy);
        }
        assert!(inventory.log.read().versions.len() <= DELETIONS_KEPT + 1);
        assert!(inventory.can_continue(busy) && !inventory.can_continue(idle));
        let all = unread(&inventory, &mut inventory.start());
        assert_eq!(all.iter().filter(|(_, exists)| *exists).count(), 1);
    }
}
