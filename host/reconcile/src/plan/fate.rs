//! What becomes of the objects that are listed and no longer desired.

use std::{cmp::Reverse, collections::HashMap};

use serde_json::Value;
use witgate_api::{
    model::Upkeep,
    resources::{DeletionPolicy, Ownership},
};

use super::Evidence;
use crate::{
    Desired, Doubt, GENERATED_BY, MANAGED, ObjectKey, Reason, Record,
    desired::rank,
    key::text,
    record::{Left, Origin},
};

/// In seconds, how long a leftover's record is kept before its object is looked for. A restore may bring it last.
const RESTORE_TIME: i64 = 24 * 60 * 60;
const RBAC: &str = "rbac.authorization.k8s.io";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Delete,
    /// The template's fields are taken out of it.
    Withdraw,
    /// It was adopted, or is to be the tenant's. It loses witgate's label and annotations, and leaves the inventory.
    Release,
    /// It leaves the inventory and stays as it is, as the template's deletion or policy says.
    Orphan,
    /// Likewise, because its kind may not be deleted without an opt-in.
    Protect,
    /// Something else generates it. With `keeps_fields`, it loses nothing by that, since it was to stay.
    HandOver {
        keeps_fields: bool,
    },
    /// It stays until the object that replaces it has been written.
    AwaitReplacement,
    /// It stays, and stays listed.
    Leave(Left),
    /// As `Leave`, unless a read shows that it is no longer there.
    Recheck(Left),
    /// Its creation was interrupted or refused. A read shows whether it is witgate's.
    Examine,
    /// It stays listed, so that it is not created for the subject again.
    Remember,
    /// It has been the tenant's since its creation, and leaves the inventory.
    Forget,
}

impl Fate {
    /// Whether the brake counts it.
    pub fn removes(self) -> bool {
        matches!(self, Self::Delete | Self::Withdraw)
    }

    /// Whether it cannot be taken back, and so waits for other templates to ask for the object.
    pub fn is_final(self) -> bool {
        self.removes() || matches!(self, Self::Release | Self::Orphan | Self::Protect)
    }
}

/// A desired object that has never been written, and why the last attempt failed.
pub type Unwritten<'a> = (&'a ObjectKey, Option<Reason>);

/// All that the fates of one subject's objects depend on.
pub struct Facts<'a> {
    pub records: &'a [Record],
    pub desired: &'a [Desired],
    pub unwritten: &'a [Unwritten<'a>],
    pub upkeep: &'a Upkeep,
    pub evidence: Evidence,
    /// Whether another subject or template has the object, or waits for it.
    pub has_heir: &'a dyn Fn(&Record) -> bool,
    /// Whether another template would create the object once, and so leave it to the tenant.
    pub is_wanted_once: &'a dyn Fn(&Record) -> bool,
    /// Whether the values that were there before the template's fields can no longer be decrypted.
    pub has_lost_edits: &'a dyn Fn(&Record) -> bool,
    /// In seconds since 1970.
    pub now: i64,
}

/// The recorded objects that are not desired, or under another ownership, in the reverse of the order of creation.
pub fn fates(facts: &Facts) -> Vec<(Record, Fate)> {
    let desired: HashMap<_, _> = facts.desired.iter().map(|desired| (&desired.key, desired.ownership)).collect();
    let with_fate = |record: &Record| match desired.get(&record.key) {
        None => Some((record.clone(), fate(record, facts))),
        Some(ownership) if *ownership != record.ownership => {
            Some((record.clone(), of_earlier_ownership(record, facts)))
        }
        Some(_) => None,
    };
    let mut fates: Vec<_> = facts.records.iter().filter_map(with_fate).collect();
    fates.sort_by_key(|(record, _)| Reverse(rank(&record.key)));
    fates
}

/// The template still gives the object, so it is never deleted.
fn of_earlier_ownership(record: &Record, facts: &Facts) -> Fate {
    match record.ownership {
        Ownership::Objects if (facts.has_heir)(record) => Fate::HandOver { keeps_fields: true },
        Ownership::Objects => Fate::Release,
        Ownership::Fields if facts.upkeep.deletion == DeletionPolicy::Orphan => Fate::Orphan,
        Ownership::Fields => Fate::Withdraw,
        Ownership::Once => Fate::Forget,
    }
}

fn fate(record: &Record, facts: &Facts) -> Fate {
    let by_policy = by_policy(record, facts.upkeep);
    let doubt = match facts.evidence {
        _ if record.unconfirmed => Some(Doubt::Unconfirmed),
        Evidence::None => Some(Doubt::NoEvidence),
        Evidence::TemplateOrphaned => return Fate::Orphan,
        _ if by_policy == Ok(Fate::Withdraw) && (facts.has_lost_edits)(record) => Some(Doubt::KeyLost),
        _ => by_policy.err(),
    };
    if record.ownership.is_objects() && (facts.has_heir)(record) {
        return Fate::HandOver { keeps_fields: doubt.is_some() || by_policy != Ok(Fate::Delete) };
    }
    if record.ownership.is_objects() && (facts.is_wanted_once)(record) {
        return Fate::Release;
    }
    match (doubt, by_policy) {
        (None | Some(Doubt::UnknownOrigin), _) if record.ownership.is_objects() && record.uid.is_none() => {
            if facts.upkeep.deletion == DeletionPolicy::Orphan { Fate::Orphan } else { Fate::Examine }
        }
        (Some(doubt), _) | (_, Err(doubt)) => {
            let since = record.left.map_or(facts.now, |left| left.since);
            let left = Left { doubt, stays_anyway: by_policy.is_ok_and(|fate| !fate.removes()), since };
            if facts.now - since < RESTORE_TIME { Fate::Leave(left) } else { Fate::Recheck(left) }
        }
        (_, Ok(Fate::Delete)) if facts.unwritten.iter().any(|new| replaces(new, &record.key)) => Fate::AwaitReplacement,
        (_, Ok(Fate::Forget)) if matches!(facts.evidence, Evidence::Rendered | Evidence::Deselected) => Fate::Remember,
        (_, Ok(fate)) => fate,
    }
}

/// What the template's spec says of an object that is known to be no longer wanted.
pub(crate) fn by_policy(record: &Record, upkeep: &Upkeep) -> Result<Fate, Doubt> {
    match (record.ownership, record.origin) {
        (Ownership::Once, _) => Ok(Fate::Forget),
        _ if upkeep.deletion == DeletionPolicy::Orphan => Ok(Fate::Orphan),
        (Ownership::Fields, _) => Ok(Fate::Withdraw),
        (_, Some(Origin::Adopted)) if !upkeep.delete_adopted => Ok(Fate::Release),
        _ if !upkeep.may_delete(&record.key.group, &record.key.kind) => Ok(Fate::Protect),
        (_, None | Some(Origin::Unknown)) if !upkeep.delete_adopted => Err(Doubt::UnknownOrigin),
        _ => Ok(Fate::Delete),
    }
}

/// A new object stands for one of its name, or of its kind in its namespace. Whoever holds a grant could keep it for
/// ever by taking the name of its replacement, so then a grant does not wait.
fn replaces((new, failure): &Unwritten, old: &ObjectKey) -> bool {
    let is_alike = new.name == old.name || (new.is(&old.group, &old.kind) && new.namespace == old.namespace);
    is_alike && !(old.group == RBAC && *failure == Some(Reason::AlreadyExists))
}

/// Whether an object that is no longer desired is created again if someone deletes it. Until a held prune is
/// acknowledged, the drop may be a mistake. A grant never returns.
pub fn may_return(key: &ObjectKey, fate: Fate, is_held: bool) -> bool {
    is_held && fate == Fate::Delete && key.group != RBAC
}

/// Whether an object may be deleted in order to change an immutable field that the template names.
pub(crate) fn may_recreate(key: &ObjectKey, origin: Origin, upkeep: &Upkeep) -> bool {
    upkeep.may_delete(&key.group, &key.kind) && (origin != Origin::Adopted || upkeep.delete_adopted)
}

/// Whether `live` is still what the record lists, or a restored copy. Removing witgate's label keeps it for good.
pub(crate) fn is_left_over(record: &Record, live: &Value, owner: &str) -> bool {
    let metadata = &live["metadata"];
    let is_same = record.uid.as_deref() == Some(text(&metadata["uid"]));
    metadata["deletionTimestamp"].is_null()
        && match record.ownership {
            Ownership::Objects => {
                metadata["labels"][MANAGED] == "true" && (is_same || metadata["annotations"][GENERATED_BY] == owner)
            }
            Ownership::Fields => record.may_be_of(live),
            Ownership::Once => false,
        }
}
