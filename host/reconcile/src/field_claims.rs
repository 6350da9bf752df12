//! Who sets fields of each object, so that holders can share a value and a conflict between them is reported.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;
use witgate_semantics::kubernetes::text;

use crate::{
    Desired, Holder, Inventory, ObjectKey,
    edits::{Edit, Revised, revise, still_wanted},
    record::Origin,
};

/// How long a write counts as the cause of a change to its object, where the versions cannot be compared.
const CAUSE_FOR: Duration = Duration::from_secs(1);
const REMEMBERED_FOR: Duration = Duration::from_secs(30);

/// The UID of an object, and a holder's edits in it. Both are empty while the holder waits for the object.
type FieldClaim = (String, Vec<Edit>);
/// Who wrote and when, with the version that this gave once that is known.
type LastWrite = (Holder, Instant, Option<String>);

pub struct FieldClaims {
    objects: Mutex<HashMap<ObjectKey, BTreeMap<Holder, FieldClaim>>>,
    writes: Mutex<HashMap<ObjectKey, LastWrite>>,
}

impl FieldClaims {
    pub(crate) fn restore(inventories: &[Inventory]) -> Self {
        let mut objects = HashMap::<_, BTreeMap<_, _>>::new();
        for inventory in inventories {
            for (holder, record) in inventory.listed() {
                if record.edits.is_some() && record.leftover.is_none() {
                    let edits = inventory.edits(&record).unwrap_or_default();
                    objects.entry(record.key).or_default().insert(holder, (record.uid.unwrap_or_default(), edits));
                }
            }
        }
        Self { objects: objects.into(), writes: Mutex::default() }
    }

    /// Has the holder woken when the object changes.
    pub(crate) fn join(&self, key: &ObjectKey, holder: &Holder) {
        self.objects.lock().entry(key.clone()).or_default().entry(holder.clone()).or_default();
    }

    pub(crate) fn leave(&self, key: &ObjectKey, holder: &Holder) {
        let mut objects = self.objects.lock();
        if objects.get_mut(key).is_some_and(|editors| editors.remove(holder).is_some() && editors.is_empty()) {
            objects.remove(key);
        }
    }

    /// As [`revise`]. Other holders learn of the edits before the write, so that they do not mistake them for the
    /// tenant's.
    pub(crate) fn revise(
        &self,
        key: &ObjectKey,
        holder: &Holder,
        live: &Value,
        wanted: &Value,
        earlier: &[Edit],
    ) -> Revised {
        let mut objects = self.objects.lock();
        let uid = text(&live["metadata"]["uid"]);
        let editors = objects.entry(key.clone()).or_default();
        let others = editors.iter().filter(|(other, (theirs, _))| *other != holder && theirs == uid);
        let others: Vec<_> =
            others.flat_map(|(other, (_, edits))| edits.iter().map(move |edit| (other, edit))).collect();
        let revised = revise(live, wanted, holder, earlier, &others);
        editors.insert(holder.clone(), (uid.to_owned(), revised.edits.clone()));
        revised
    }

    /// Goes back to the `earlier` edits, after a write that was refused.
    pub(crate) fn reset(&self, key: &ObjectKey, holder: &Holder, earlier: Vec<Edit>) {
        if let Some((_, edits)) = self.objects.lock().get_mut(key).and_then(|editors| editors.get_mut(holder)) {
            *edits = earlier;
        }
    }

    /// Gives up the values that the holder no longer wants, so that templates which change together do not conflict.
    pub(crate) fn drop_changed(&self, desired: &Desired, holder: &Holder) {
        if let Some((_, edits)) = self.objects.lock().get_mut(&desired.key).and_then(|editors| editors.get_mut(holder))
        {
            *edits = still_wanted(std::mem::take(edits), &desired.rendered());
        }
    }

    /// The cluster template whose fields a tenant's template would undo by applying the whole object.
    pub(crate) fn overruled_by(&self, desired: &Desired, holder: &Holder) -> Option<Holder> {
        if holder.is_privileged() {
            return None;
        }
        let objects = self.objects.lock();
        let editors = objects.get(&desired.key)?;
        let whole = LazyCell::new(|| desired.body("", Origin::Created, None));
        let is_undone = |edits: &[Edit]| edits.iter().any(|edit| edit.is_undone_by(&whole));
        let rival = editors.iter().find(|(other, (_, edits))| other.is_privileged() && is_undone(edits));
        rival.map(|(other, _)| other.clone())
    }

    pub(crate) fn editors_of(&self, key: &ObjectKey) -> Vec<Holder> {
        self.objects.lock().get(key).into_iter().flat_map(BTreeMap::keys).cloned().collect()
    }

    pub(crate) fn editors_of_kind(&self, kind: &ObjectKey) -> Vec<Holder> {
        let objects = self.objects.lock();
        let of_kind = objects.iter().filter(|(key, _)| key.is(&kind.group, &kind.kind));
        of_kind.flat_map(|(_, editors)| editors.keys()).cloned().collect()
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

    /// Who has just set or withdrawn fields of an object. With `version`, only if that write gave this one.
    pub fn last_editor(&self, key: &ObjectKey, version: Option<&str>) -> Option<Holder> {
        let writes = self.writes.lock();
        let (holder, at, given) = writes.get(key)?;
        let is_cause =
            version.zip(given.as_deref()).map_or(at.elapsed() < CAUSE_FOR, |(version, given)| version == given);
        is_cause.then(|| holder.clone())
    }
}
