//! What a worker remembers of the objects of one kind.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use witgate_cluster::Key;

use crate::audit::{
    lookups::RecordedLookup,
    result::{AuditResult, AuditedObject},
};

/// Counts a worker's changes of policy, from 1. An object that was checked at 0 has to be checked by all policies.
pub(super) type Epoch = u64;

#[derive(Default)]
pub(super) struct Record {
    pub(super) version: u64,
    pub(super) checked: Epoch,
    /// The last list that showed it.
    pub(super) listed: u32,
    /// Whether checking it again may go better, though nothing has changed.
    pub(super) is_unsure: bool,
    pub(super) audited: Option<Arc<AuditedObject>>,
    pub(super) lookups: Box<[Arc<RecordedLookup>]>,
}

#[derive(Default)]
pub(super) struct Records {
    namespaces: HashMap<String, HashMap<Box<str>, Record>>,
    /// The namespaces whose results have changed.
    pub(super) changed: HashSet<String>,
    /// The weight of all results.
    pub(super) weight: usize,
}

fn weight(audited: Option<&Arc<AuditedObject>>) -> usize {
    audited.map_or(0, |audited| audited.weight())
}

impl Records {
    pub(super) fn count(&self) -> usize {
        self.namespaces.values().map(|records| records.len() - usize::from(records.contains_key(""))).sum()
    }

    pub(super) fn count_in(&self, namespace: &str) -> usize {
        self.namespaces.get(namespace).map_or(0, HashMap::len)
    }

    /// The record's results must be changed through [`Self::put`].
    pub(super) fn get_mut(&mut self, namespace: &str, name: &str) -> Option<&mut Record> {
        self.namespaces.get_mut(namespace)?.get_mut(name)
    }

    pub(super) fn objects(&self, namespace: &str) -> impl Iterator<Item = &Arc<AuditedObject>> {
        let records = self.namespaces.get(namespace).into_iter().flat_map(HashMap::values);
        records.filter_map(|record| record.audited.as_ref())
    }

    pub(super) fn lookups(&self) -> impl Iterator<Item = &Arc<RecordedLookup>> {
        self.namespaces.values().flat_map(HashMap::values).flat_map(|record| &record.lookups)
    }

    /// With None, forgets the object.
    pub(super) fn put(&mut self, namespace: &str, name: &str, record: Option<Record>) {
        let audited = record.as_ref().and_then(|record| record.audited.clone());
        let records = self.namespaces.entry(namespace.to_owned()).or_default();
        let old = match record {
            Some(record) => records.insert(name.into(), record),
            None => records.remove(name),
        };
        if records.is_empty() {
            self.namespaces.remove(namespace);
        }
        let old = old.and_then(|old| old.audited);
        if old != audited {
            self.weight = self.weight - weight(old.as_ref()) + weight(audited.as_ref());
            self.changed.insert(namespace.to_owned());
        }
    }

    /// Forgets what a complete list, of one namespace or of all, has not shown.
    pub(super) fn retain_listed(&mut self, namespace: Option<&str>, list: u32) {
        for Key { namespace, name } in self.keys(namespace, |record| record.listed != list) {
            self.put(&namespace.unwrap_or_default(), &name, None);
        }
    }

    /// Has these objects checked afresh once they are read, and says which they are.
    pub(super) fn invalidate(&mut self, namespace: Option<&str>, is_stale: impl Fn(&Record) -> bool) -> Vec<Key> {
        let keys = self.keys(namespace, is_stale);
        for Key { namespace, name } in &keys {
            if let Some(record) = self.get_mut(namespace.as_deref().unwrap_or_default(), name) {
                record.checked = 0;
            }
        }
        keys
    }

    pub(super) fn retain_results(&mut self, stays: impl Fn(&AuditResult) -> bool) {
        for (namespace, records) in &mut self.namespaces {
            for record in records.values_mut() {
                let Some(old) = record.audited.take_if(|audited| !audited.results.iter().all(&stays)) else { continue };
                let results = old.results.iter().filter(|result| stays(result)).cloned().collect();
                record.audited = old.with_results(results);
                self.weight -= old.weight() - weight(record.audited.as_ref());
                self.changed.insert(namespace.clone());
            }
        }
    }

    /// Leaves out the record that stands for the kind itself.
    fn keys(&self, namespace: Option<&str>, is_wanted: impl Fn(&Record) -> bool) -> Vec<Key> {
        let namespaces: Vec<_> = match namespace {
            Some(namespace) => self.namespaces.get_key_value(namespace).into_iter().collect(),
            None => self.namespaces.iter().collect(),
        };
        let mut keys = Vec::new();
        for (namespace, records) in namespaces {
            let namespace = Some(namespace).filter(|name| !name.is_empty());
            let wanted = records.iter().filter(|(name, record)| !name.is_empty() && is_wanted(record));
            keys.extend(wanted.map(|(name, _)| Key { namespace: namespace.cloned(), name: name.to_string() }));
        }
        keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::result::tests::audited;

    #[test]
    fn only_a_change_of_results_marks_a_namespace_and_the_weight_follows() {
        let mut records = Records::default();
        let record = |listed, messages: &[&str]| {
            Some(Record { listed, audited: Some(audited("x", messages)), ..Record::default() })
        };
        records.put("a", "x", record(1, &["one", "two"]));
        records.put("b", "x", record(1, &["one"]));
        records.changed.clear();
        records.put("a", "x", record(2, &["two", "one"]));
        records.put("a", "clean", Some(Record::default()));
        records.retain_listed(Some("a"), 2);
        assert_eq!((records.changed.len(), records.count()), (0, 2));

        records.retain_results(|result| result.text() == "one");
        assert_eq!(records.changed, HashSet::from(["a".to_owned()]));
        assert_eq!(records.weight, 2 * audited("x", &["one"]).weight());
        records.retain_listed(None, 3);
        assert_eq!((records.changed.len(), records.count(), records.weight), (2, 0, 0));
    }
}
