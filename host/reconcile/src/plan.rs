//! Every decision, as a pure function of what is desired, what is recorded and what is seen.
//!
//! - `step`: whether a desired object needs a request.
//! - `takeover`: whether an object that exists may be written, and who made it.
//! - `prune_actions`: what becomes of the objects that are no longer desired.
//! - [`of_deletion`]: what the API server's history of a deleted template is evidence of.
//!
//! Something that is merely absent, unreadable or last seen in a cache is no evidence. In doubt, an object stays.

use std::{cmp::Reverse, collections::HashMap};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use witgate_api::{
    model::Upkeep,
    resources::{DeletionPolicy, Ownership, PAUSED},
};
use witgate_semantics::kubernetes::{items, text};

use crate::{
    Desired, GENERATED_BY, LeftoverCause, MANAGED, ObjectKey, Reason, Record,
    claims::Offer,
    desired::{ORIGIN, rank},
    fields,
    form::{Authorship, Observed, is_strict},
    record::{LeftoverMark, Origin},
};

/// What a watch says of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cached {
    /// The watch has not reached our last write yet.
    Behind,
    /// Gone, or only stripped of its label.
    Absent,
    Present(Observed),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    InPlace,
    /// Wait until someone else creates it.
    Wait,
    /// Create it, in a way that fails if it exists.
    Create,
    /// Apply over the recorded object, unread.
    Update,
    /// Read it, then write what that shows to be needed.
    Examine,
    /// As `Examine`, because someone else changed the object. Only repairs are slowed down.
    Repair,
}

pub(crate) fn step(desired: &Desired, record: &Record, cached: &Cached) -> Step {
    let intact = match cached {
        Cached::Behind => record.uid.is_some(),
        Cached::Absent => false,
        Cached::Present(observed) => record.describes(observed),
    };
    let needs_live = is_strict(&desired.key)
        || desired.leaves_fields_alone()
        || record.origin.is_none_or(|origin| desired.joins_pull_secrets(origin));
    match (desired.ownership, record.has_applied(desired), intact) {
        (Ownership::Once, ..) if record.applied.is_some() => Step::InPlace,
        (Ownership::Once, ..) => Step::Create,
        (Ownership::Fields, ..) if *cached == Cached::Absent => Step::Wait,
        (_, true, true) => Step::InPlace,
        (_, true, false) => Step::Repair,
        (Ownership::Objects, false, true) if !needs_live => Step::Update,
        _ if record.applied.is_none() && *cached == Cached::Absent => Step::Create,
        _ => Step::Examine,
    }
}

/// A live object, and what else is known of it.
pub(crate) struct ExistingObject<'a> {
    pub(crate) live: &'a Value,
    pub(crate) record: &'a Record,
    pub(crate) owner: &'a str,
    pub(crate) upkeep: &'a Upkeep,
    pub(crate) offer: Option<&'a Offer>,
    /// Whether its namespace is the one that the recorded object was written in, and not a later one of that name.
    pub(crate) is_in_scope: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Takeover {
    pub(crate) origin: Origin,
    /// Whether the fields that witgate wrote for another template stay, though this one does not set them.
    pub(crate) keeps_fields: bool,
}

/// None, if the object is someone else's and must be left alone.
///
/// Whoever can write an object can set its annotations. So they count only beside a record of an earlier write, an
/// offer, or witgate's field manager.
pub(crate) fn takeover(found: &ExistingObject) -> Option<Takeover> {
    let ExistingObject { live, record, owner, upkeep, offer, is_in_scope } = *found;
    let uid = text(&live["metadata"]["uid"]);
    let annotations = &live["metadata"]["annotations"];
    let inferred = || inferred_origin(&record.key, Authorship::of(live), upkeep);
    let marked = || Origin::deserialize(&annotations[ORIGIN]).ok().or(record.origin).unwrap_or_else(inferred);
    if record.uid.as_deref() == Some(uid) {
        return Some(Takeover { origin: record.origin.unwrap_or_else(inferred), keeps_fields: false });
    }
    let was_written = record.applied.is_some();
    if annotations[GENERATED_BY] == owner && (was_written || record.unconfirmed || fields::ours(live).is_some()) {
        return Some(Takeover { origin: marked(), keeps_fields: false });
    }
    if let Some(offer) = offer.filter(|offer| offer.uid == uid || annotations[GENERATED_BY] == *offer.from.owner) {
        return Some(Takeover { origin: marked(), keeps_fields: offer.keeps_fields });
    }
    // Replacing a quota must not free a tenant of it.
    let replaces_ours = was_written && is_in_scope && !record.unconfirmed;
    let is_predecessors = fields::entries(live).any(|entry| entry.is_of(upkeep.predecessor.as_deref()));
    let origin = if is_predecessors {
        Origin::Created
    } else if annotations[GENERATED_BY] == owner && annotations[ORIGIN] == "created" {
        // It may have been restored before its inventory, which will then tell its origin.
        Origin::Unknown
    } else {
        Origin::Adopted
    };
    (upkeep.adopt || replaces_ours).then_some(Takeover { origin, keeps_fields: true })
}

/// Kubernetes makes some objects in every namespace. They are not witgate's though it wins the race to create them.
pub(crate) fn origin_of_new(key: &ObjectKey) -> Origin {
    match (key.group.as_str(), key.kind.as_str(), key.name.as_str()) {
        ("", "ServiceAccount", "default") | ("", "ConfigMap", "kube-root-ca.crt") => Origin::Adopted,
        _ => Origin::Created,
    }
}

/// For an object that version 0.1.0 wrote, which recorded no origin.
pub(crate) fn inferred_origin(key: &ObjectKey, authorship: Authorship, upkeep: &Upkeep) -> Origin {
    match authorship {
        Authorship::AsCreated if !upkeep.adopt => origin_of_new(key),
        // Adoption has taken the predecessor's name out of it.
        Authorship::AsCreated | Authorship::Sole if upkeep.predecessor.is_some() => origin_of_new(key),
        _ => Origin::Unknown,
    }
}

/// What is known of why a subject's objects are no longer desired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Evidence {
    /// A render of the subject has succeeded.
    Rendered,
    /// The subject exists, and is not selected.
    Deselected,
    /// The API server has answered that this very subject is not found, and its CRD is still there.
    SubjectDeleted,
    /// The API server's history shows that the template was deleted, and its objects were to go.
    TemplateDeleted,
    /// The template was deleted in a way that keeps its objects.
    TemplateOrphaned,
    None,
}

/// A deleted template, as the API server had stored it.
#[derive(Clone, Debug)]
pub struct LastStates {
    /// Just before it went.
    pub last: Value,
    /// If finalizers held it: just after it was marked for deletion, unless the history no longer reaches that far.
    pub marked: Option<Value>,
}

/// `finalizers` are those by which another program deletes the template's objects, however it is deleted.
pub fn of_deletion(states: Option<&LastStates>, finalizers: &[&str]) -> Evidence {
    let Some(LastStates { last, marked }) = states else { return Evidence::None };
    let has =
        |template: &Value, name: &str| items(&template["metadata"]["finalizers"]).any(|finalizer| finalizer == name);
    let is_orphaning = [last].into_iter().chain(marked).any(|state| has(state, "orphan"));
    if is_orphaning || last["spec"]["deletionPolicy"] == "Orphan" || last["metadata"]["annotations"][PAUSED] == "true" {
        return Evidence::TemplateOrphaned;
    }
    // The garbage collector removes the finalizer `orphan` at once, so its absence at the end shows nothing.
    let is_start_known = last["metadata"]["deletionTimestamp"].is_null() || marked.is_some();
    if is_start_known || finalizers.iter().any(|name| has(last, name)) {
        Evidence::TemplateDeleted
    } else {
        Evidence::None
    }
}

/// In seconds, how long a leftover's record is kept before its object is looked for. A restore may bring it last.
const RESTORE_TIME: i64 = 24 * 60 * 60;
const RBAC: &str = "rbac.authorization.k8s.io";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PruneAction {
    Delete,
    /// The template's fields are taken out of it.
    Withdraw,
    /// It was adopted, or is to be the tenant's. It loses witgate's label and annotations, and leaves the inventory.
    Release,
    /// It leaves the inventory and stays as it is, as the template's deletion or policy says.
    Orphan,
    /// As `Orphan`, because its kind may not be deleted without an opt-in.
    Protect,
    /// Something else generates the object. With `keeps_fields` it keeps all its fields, since it was not to be
    /// deleted.
    HandOver {
        keeps_fields: bool,
    },
    /// It stays until the object that replaces it has been written.
    AwaitReplacement,
    /// It stays in the cluster and in the inventory, as a leftover.
    Leave(LeftoverMark),
    /// As `Leave`, unless a read shows that it is no longer there.
    Recheck(LeftoverMark),
    /// Its creation was interrupted or refused. A read shows whether it is witgate's.
    Examine,
    /// It stays listed, so that it is not created for the subject again.
    Remember,
    /// It has been the tenant's since its creation, and leaves the inventory.
    Forget,
}

impl PruneAction {
    /// Whether it counts towards the prune limit.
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

/// All that the actions for one subject's objects depend on.
pub(crate) struct PruneInput<'a> {
    pub(crate) unwritten: &'a [Unwritten<'a>],
    pub(crate) upkeep: &'a Upkeep,
    pub(crate) evidence: Evidence,
    /// Whether another subject or template has the object, or waits for it.
    pub(crate) has_recipient: &'a dyn Fn(&Record) -> bool,
    /// Whether another template would create the object once, and so leave it to the tenant.
    pub(crate) is_wanted_once: &'a dyn Fn(&Record) -> bool,
    /// Whether the values that were there before the template's fields can no longer be decrypted.
    pub(crate) has_lost_edits: &'a dyn Fn(&Record) -> bool,
    /// In seconds since 1970.
    pub(crate) now: i64,
}

/// The recorded objects that are not desired, or under another ownership, in the reverse of the order of creation.
pub(crate) fn prune_actions(records: &[Record], desired: &[Desired], input: &PruneInput) -> Vec<(Record, PruneAction)> {
    let desired: HashMap<_, _> = desired.iter().map(|desired| (&desired.key, desired.ownership)).collect();
    let mut actions = Vec::new();
    for record in records {
        match desired.get(&record.key) {
            Some(ownership) if *ownership == record.ownership => {}
            Some(_) => actions.push((record.clone(), of_earlier_ownership(record, input))),
            None => actions.push((record.clone(), of_dropped(record, input))),
        }
    }
    actions.sort_by_key(|(record, _)| Reverse(rank(&record.key)));
    actions
}

/// The template still gives the object, so it is never deleted.
fn of_earlier_ownership(record: &Record, input: &PruneInput) -> PruneAction {
    match record.ownership {
        Ownership::Objects if (input.has_recipient)(record) => PruneAction::HandOver { keeps_fields: true },
        Ownership::Objects => PruneAction::Release,
        Ownership::Fields if input.upkeep.deletion == DeletionPolicy::Orphan => PruneAction::Orphan,
        Ownership::Fields => PruneAction::Withdraw,
        Ownership::Once => PruneAction::Forget,
    }
}

fn of_dropped(record: &Record, input: &PruneInput) -> PruneAction {
    use PruneAction::*;
    let by_policy = by_policy(record, input.upkeep);
    let cause = match input.evidence {
        _ if record.unconfirmed => Some(LeftoverCause::Unconfirmed),
        Evidence::None => Some(LeftoverCause::NoEvidence),
        Evidence::TemplateOrphaned => return Orphan,
        _ if by_policy == Ok(Withdraw) && (input.has_lost_edits)(record) => Some(LeftoverCause::KeyLost),
        _ => by_policy.err(),
    };
    if record.ownership.is_objects() && (input.has_recipient)(record) {
        return HandOver { keeps_fields: cause.is_some() || by_policy != Ok(Delete) };
    }
    if record.ownership.is_objects() && (input.is_wanted_once)(record) {
        return Release;
    }
    match (cause, by_policy) {
        (None | Some(LeftoverCause::UnknownOrigin), _) if record.ownership.is_objects() && record.uid.is_none() => {
            if input.upkeep.deletion == DeletionPolicy::Orphan {
                Orphan
            } else {
                Examine
            }
        }
        (Some(cause), _) | (_, Err(cause)) => {
            let since = record.leftover.map_or(input.now, |leftover| leftover.since);
            let leftover = LeftoverMark { cause, stays_anyway: by_policy.is_ok_and(|action| !action.removes()), since };
            if input.now - since < RESTORE_TIME { Leave(leftover) } else { Recheck(leftover) }
        }
        (_, Ok(Delete)) if input.unwritten.iter().any(|new| replaces(new, &record.key)) => AwaitReplacement,
        (_, Ok(Forget)) if matches!(input.evidence, Evidence::Rendered | Evidence::Deselected) => Remember,
        (_, Ok(action)) => action,
    }
}

/// What the template's spec says of an object that is known to be no longer wanted.
pub(crate) fn by_policy(record: &Record, upkeep: &Upkeep) -> Result<PruneAction, LeftoverCause> {
    match (record.ownership, record.origin) {
        (Ownership::Once, _) => Ok(PruneAction::Forget),
        _ if upkeep.deletion == DeletionPolicy::Orphan => Ok(PruneAction::Orphan),
        (Ownership::Fields, _) => Ok(PruneAction::Withdraw),
        (_, Some(Origin::Adopted)) if !upkeep.delete_adopted => Ok(PruneAction::Release),
        _ if !upkeep.may_delete(&record.key.group, &record.key.kind) => Ok(PruneAction::Protect),
        (_, None | Some(Origin::Unknown)) if !upkeep.delete_adopted => Err(LeftoverCause::UnknownOrigin),
        _ => Ok(PruneAction::Delete),
    }
}

/// A new object replaces one with the same name, or of the same kind in the same namespace. An RBAC object does not
/// wait for a name that is taken, or its user could keep its rights by taking that name.
fn replaces((new, failure): &Unwritten, old: &ObjectKey) -> bool {
    let is_alike = new.name == old.name || (new.is(&old.group, &old.kind) && new.namespace == old.namespace);
    is_alike && !(old.group == RBAC && *failure == Some(Reason::AlreadyExists))
}

/// Whether an object that is no longer desired is created again if someone deletes it. Until a held prune is
/// acknowledged, dropping it may be a mistake. An RBAC object never returns.
pub fn may_return(key: &ObjectKey, action: PruneAction, is_held: bool) -> bool {
    is_held && action == PruneAction::Delete && key.group != RBAC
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

#[cfg(test)]
mod tests;
