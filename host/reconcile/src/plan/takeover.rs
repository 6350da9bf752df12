//! Whether an object that exists may be written, and who made it.

use serde::Deserialize;
use serde_json::Value;
use witgate_api::model::Upkeep;
use witgate_semantics::kubernetes::text;

use crate::{
    GENERATED_BY, ObjectKey, Record, claims::Offer, desired::ORIGIN, fields, form::Authorship, record::Origin,
};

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
