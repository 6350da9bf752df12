//! The decisions, as pure functions of what is desired, what is recorded and what is seen.

use std::{cmp::Reverse, collections::HashSet, sync::Arc};

use serde::{Deserialize, Serialize};
use witgate_api::{model::Upkeep, resources::DeletionPolicy};

use crate::{
    Desired, Digest, ObjectKey,
    desired::rank,
    form::{Form, Observed, is_strict},
};

/// The inventory's record of one object. It is stored before the object is created, so nothing is ever unlisted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    #[serde(flatten)]
    pub key: ObjectKey,
    pub(crate) api_version: String,
    /// Absent while a creation may be under way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) uid: Option<String>,
    /// Once this is set the name is ours, even if someone replaces the object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) applied: Option<Applied>,
    /// A desired form that can never be stored, so that a restart does not try it again at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) invalid: Option<(Digest, String)>,
    /// Its key as it may be shown, if the object was rendered from a Secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) discreet: Option<Box<ObjectKey>>,
    /// The applied form, encrypted, while it is still repaired though no render gives it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) outdated: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Applied {
    pub(crate) desired: Digest,
    pub(crate) form: Form,
}

impl Record {
    pub(crate) fn intent(desired: &Desired) -> Self {
        let (key, api_version) = (desired.key.clone(), desired.api_version.clone());
        let discreet = desired.discretion.as_ref().map(|_| desired.shown(true).into());
        Self { key, api_version, uid: None, applied: None, invalid: None, discreet, outdated: None }
    }

    /// Notes that a render gives `desired`, which may need no write.
    pub(crate) fn confirm(&mut self, desired: &Desired) {
        if self.has_applied(desired) {
            self.outdated = None;
        }
        if desired.discretion.is_some() {
            self.discreet = Some(desired.shown(true).into());
        }
    }

    /// Its key as it may be shown.
    pub fn shown(&self) -> &ObjectKey {
        self.discreet.as_deref().unwrap_or(&self.key)
    }

    pub(crate) fn of_answer(desired: &Desired, answer: Observed) -> Self {
        let applied = Some(Applied { desired: desired.digest, form: answer.form });
        Self { uid: Some(answer.uid), applied, ..Self::intent(desired) }
    }

    /// Whether `desired` is what was last written.
    pub fn has_applied(&self, desired: &Desired) -> bool {
        self.applied.is_some_and(|applied| applied.desired == desired.digest)
    }

    pub(crate) fn describes(&self, observed: &Observed) -> bool {
        self.uid.as_ref() == Some(&observed.uid) && self.applied.is_some_and(|applied| applied.form == observed.form)
    }
}

/// What a watch says of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Seen {
    /// The watch has not reached our last write yet.
    Behind,
    /// Gone, or only stripped of its label.
    Absent,
    Present(Observed),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Rest,
    /// Create it, in a way that fails if it exists.
    Create,
    /// Apply over the recorded object, unread.
    Update,
    /// Read it, then write what that shows to be needed.
    Examine,
    /// As `Examine`, because someone else changed it. Only these are paced.
    Repair,
}

pub(crate) fn step(desired: &Desired, record: &Record, seen: &Seen) -> Step {
    let intact = match seen {
        Seen::Behind => record.uid.is_some(),
        Seen::Absent => false,
        Seen::Present(observed) => record.describes(observed),
    };
    let needs_live = is_strict(&desired.key) || desired.left_alone().next().is_some();
    match (record.has_applied(desired), intact) {
        (true, true) => Step::Rest,
        (true, false) => Step::Repair,
        (false, true) if !needs_live => Step::Update,
        _ if record.applied.is_none() && *seen == Seen::Absent => Step::Create,
        _ => Step::Examine,
    }
}

/// What becomes of an object that is no longer desired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Fate {
    Delete,
    /// It leaves the inventory and stays in the cluster, as the deletion policy says.
    Orphan,
    /// Likewise, because its kind may not be deleted without an opt-in.
    Protect,
}

/// The recorded objects that are not desired, in the reverse of the order of creation.
pub fn obsolete<'a>(records: &'a [Record], desired: &[Desired], upkeep: &Upkeep) -> Vec<(&'a Record, Fate)> {
    let fate = |key: &ObjectKey| match upkeep.deletion {
        DeletionPolicy::Orphan => Fate::Orphan,
        DeletionPolicy::Delete if upkeep.may_delete(&key.group, &key.kind) => Fate::Delete,
        DeletionPolicy::Delete => Fate::Protect,
    };
    let desired: HashSet<_> = desired.iter().map(|desired| &desired.key).collect();
    let undesired = records.iter().filter(|record| !desired.contains(&record.key));
    let mut obsolete: Vec<_> = undesired.map(|record| (record, fate(&record.key))).collect();
    obsolete.sort_by_key(|(record, _)| Reverse(rank(&record.key)));
    obsolete
}

#[cfg(test)]
mod tests;
