//! Who sets fields of each object, so that they can share a value and a clash is reported instead of fought.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    Desired, Holder, Inventory, ObjectKey,
    edits::{Edit, Revised, revise, wished_for},
    key::text,
};

/// How long a write counts as the cause of a change to its object, where the versions cannot be compared.
const CAUSE_FOR: Duration = Duration::from_secs(1);
const REMEMBERED_FOR: Duration = Duration::from_secs(30);

/// A holder's edits, and the UID of the object that they are in. One that waits for the object has none.
type Share = (String, Vec<Edit>);
/// Who wrote and when, with the version that this gave once that is known.
type LastWrite = (Holder, Instant, Option<String>);

#[derive(Default)]
pub(crate) struct Sharers {
    objects: Mutex<HashMap<ObjectKey, BTreeMap<Holder, Share>>>,
    writes: Mutex<HashMap<ObjectKey, LastWrite>>,
}

impl Sharers {
    pub(crate) fn restore<'a>(&self, inventories: impl Iterator<Item = &'a Inventory>) {
        for inventory in inventories {
            for (holder, record) in
                inventory.listed().into_iter().filter(|(_, record)| record.edits.is_some() && record.left.is_none())
            {
                let edits = inventory.edits(&record).unwrap_or_default();
                self.objects
                    .lock()
                    .entry(record.key)
                    .or_default()
                    .insert(holder, (record.uid.unwrap_or_default(), edits));
            }
        }
    }

    /// Has the holder woken when the object changes.
    pub(crate) fn join(&self, key: &ObjectKey, holder: &Holder) {
        self.objects.lock().entry(key.clone()).or_default().entry(holder.clone()).or_default();
    }

    pub(crate) fn leave(&self, key: &ObjectKey, holder: &Holder) {
        let mut objects = self.objects.lock();
        if objects.get_mut(key).is_some_and(|sharers| sharers.remove(holder).is_some() && sharers.is_empty()) {
            objects.remove(key);
        }
    }

    /// As [`revise`]. The others learn of the result before it is written, so none takes a value for the tenant's.
    pub(crate) fn revise(
        &self,
        key: &ObjectKey,
        holder: &Holder,
        live: &Value,
        wanted: &Value,
        earlier: &[Edit],
    ) -> Revised {
        let (mut objects, uid) = (self.objects.lock(), text(&live["metadata"]["uid"]));
        let sharers = objects.entry(key.clone()).or_default();
        let others = sharers.iter().filter(|(other, (theirs, _))| *other != holder && theirs == uid);
        let others: Vec<_> =
            others.flat_map(|(other, (_, edits))| edits.iter().map(move |edit| (other, edit))).collect();
        let revised = revise(live, wanted, holder, earlier, &others);
        sharers.insert(holder.clone(), (uid.to_owned(), revised.edits.clone()));
        revised
    }

    /// Goes back to the `earlier` edits, after a write that was refused.
    pub(crate) fn reset(&self, key: &ObjectKey, holder: &Holder, earlier: Vec<Edit>) {
        if let Some((_, edits)) = self.objects.lock().get_mut(key).and_then(|sharers| sharers.get_mut(holder)) {
            *edits = earlier;
        }
    }

    /// Gives up the values that the holder no longer wants, so that templates which change together do not clash.
    pub(crate) fn drop_changed(&self, desired: &Desired, holder: &Holder) {
        if let Some((_, edits)) = self.objects.lock().get_mut(&desired.key).and_then(|sharers| sharers.get_mut(holder))
        {
            *edits = wished_for(std::mem::take(edits), &desired.rendered());
        }
    }

    /// The cluster's template whose fields a tenant's would undo by applying the whole object.
    pub(crate) fn rival_of(&self, desired: &Desired, holder: &Holder) -> Option<Holder> {
        if holder.is_privileged() {
            return None;
        }
        let objects = self.objects.lock();
        let (sharers, whole) = (objects.get(&desired.key)?, desired.body("", crate::record::Origin::Created, None));
        let is_undone = |edits: &[Edit]| edits.iter().any(|edit| edit.is_undone_by(&whole));
        let rival = sharers.iter().find(|(other, (_, edits))| other.is_privileged() && is_undone(edits));
        rival.map(|(other, _)| other.clone())
    }

    pub(crate) fn of_object(&self, key: &ObjectKey) -> Vec<Holder> {
        self.objects.lock().get(key).into_iter().flat_map(BTreeMap::keys).cloned().collect()
    }

    pub(crate) fn of_kind(&self, kind: &ObjectKey) -> Vec<Holder> {
        let objects = self.objects.lock();
        let of_kind = objects.iter().filter(|(key, _)| key.is(&kind.group, &kind.kind));
        of_kind.flat_map(|(_, sharers)| sharers.keys()).cloned().collect()
    }

    /// Called before a write, and again with its answer.
    pub(crate) fn note_write(&self, key: &ObjectKey, holder: &Holder, answer: Option<&Value>) {
        let mut writes = self.writes.lock();
        if writes.len().is_power_of_two() {
            writes.retain(|_, (_, at, _)| at.elapsed() < REMEMBERED_FOR);
        }
        let version = answer.map(|answer| text(&answer["metadata"]["resourceVersion"]).to_owned());
        writes.insert(key.clone(), (holder.clone(), Instant::now(), version));
    }

    pub(crate) fn last_editor(&self, key: &ObjectKey, version: Option<&str>) -> Option<Holder> {
        let writes = self.writes.lock();
        let (holder, at, given) = writes.get(key)?;
        let is_cause =
            version.zip(given.as_deref()).map_or(at.elapsed() < CAUSE_FOR, |(version, given)| version == given);
        is_cause.then(|| holder.clone())
    }
}
