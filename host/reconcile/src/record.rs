//! What the inventory stores about one object.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use witgate_api::resources::Ownership;

use crate::{
    Desired, Digest, ObjectKey,
    form::{Form, Observed},
};

/// A record is stored before its object is created, so no object is ever unlisted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    #[serde(flatten)]
    pub key: ObjectKey,
    pub(crate) api_version: String,
    #[serde(default, skip_serializing_if = "Ownership::is_objects")]
    pub(crate) ownership: Ownership,
    /// Absent while a creation may be under way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) uid: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) applied: Option<Applied>,
    /// Absent until the object is written, and in what version 0.1.0 stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) origin: Option<Origin>,
    /// The [`short_uid`] of the object's namespace, or with `Once` of its subject. The record says nothing about a
    /// later namespace or subject of the same name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) scope: Option<Box<str>>,
    /// Whether it comes from another cluster, template or CRD, and no render has given the object since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) unconfirmed: bool,
    #[serde(default, rename = "left", skip_serializing_if = "Option::is_none")]
    pub(crate) leftover: Option<LeftoverMark>,
    /// With `Fields`, what was set and what was there before. Each line is JSON, or JSON that one key encrypted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) edits: Option<Arc<str>>,
    /// A desired form that can never be stored, so that a restart does not try it again at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) invalid: Option<Box<(Digest, String)>>,
    /// The key without the parts that may be secret, if the object was rendered from a Secret.
    #[serde(default, rename = "discreet", skip_serializing_if = "Option::is_none")]
    pub(crate) redacted_key: Option<Box<ObjectKey>>,
    /// The applied form, encrypted, while it is still repaired though no render gives it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) outdated: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Applied {
    pub(crate) desired: Digest,
    pub(crate) form: Form,
}

/// Who made an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Origin {
    Created,
    Adopted,
    Unknown,
}

/// Why an object that nothing generates is still there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LeftoverCause {
    NoEvidence,
    Unconfirmed,
    UnknownOrigin,
    KindNotServed,
    CannotWrite,
    KeyLost,
}

impl LeftoverCause {
    pub(crate) fn explanation(self) -> &'static str {
        match self {
            Self::NoEvidence => "its template or subject is gone, and nothing shows that it was meant to go too",
            Self::Unconfirmed => {
                "no render has given it since its template, its subject's CRD or witgate was restored or replaced"
            }
            Self::UnknownOrigin => "no inventory records whether witgate created or adopted it",
            Self::KindNotServed => "no version of its kind is served",
            Self::CannotWrite => {
                "its deleted template's ServiceAccount is gone or lacks a right, or the write was refused"
            }
            Self::KeyLost => "its earlier values were encrypted with a witgate-inventory-key that is gone",
        }
    }
}

/// Marks a leftover for `witgate status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LeftoverMark {
    #[serde(rename = "doubt")]
    pub(crate) cause: LeftoverCause,
    /// Whether the object would have stayed without this cause too, so that nobody needs to act.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) stays_anyway: bool,
    /// In seconds since 1970. It is renewed whenever the object is found to be there still.
    pub(crate) since: i64,
}

/// Enough of a UID to tell two objects of one name apart.
pub(crate) fn short_uid(uid: &str) -> Box<str> {
    uid[..uid.floor_char_boundary(8)].into()
}

impl Record {
    pub(crate) fn new(desired: &Desired) -> Self {
        Self {
            key: desired.key.clone(),
            api_version: desired.api_version.clone(),
            ownership: desired.ownership,
            uid: None,
            applied: None,
            origin: None,
            scope: None,
            unconfirmed: false,
            leftover: None,
            edits: None,
            invalid: None,
            redacted_key: desired.public_words.as_ref().map(|_| desired.shown(true).into()),
            outdated: None,
        }
    }

    /// Notes that a render gives `desired`, which may need no write.
    pub(crate) fn note_wanted(&mut self, desired: &Desired) {
        self.leftover = None;
        if self.has_applied(desired) {
            self.outdated = None;
        }
        if desired.public_words.is_some() {
            self.redacted_key = Some(desired.shown(true).into());
        }
    }

    /// Notes the API server's answer to a write of `desired`.
    pub(crate) fn note_written(&mut self, desired: &Desired, answer: Observed) {
        let earlier = std::mem::replace(self, Self::new(desired));
        if earlier.has_applied(desired) {
            self.outdated = earlier.outdated;
        }
        // A field that is not written again may keep what an earlier render took from a Secret.
        if self.redacted_key.is_none() && desired.leaves_fields_alone() {
            self.redacted_key = earlier.redacted_key;
        }
        self.origin = earlier.origin;
        self.scope = earlier.scope;
        self.edits = earlier.edits;
        self.uid = Some(answer.uid);
        self.applied = Some(Applied { desired: desired.digest, form: answer.form });
    }

    /// Takes in what a restored record knows better: that the object is ours, who made it, or what its fields
    /// were before witgate set them.
    pub(crate) fn merge(&mut self, restored: Self) {
        if self.ownership != restored.ownership {
            return;
        }
        if self.applied.is_none() || restored.edits.is_some() {
            *self = restored;
        } else if restored.origin == Some(Origin::Adopted)
            || (self.origin == Some(Origin::Unknown) && restored.origin.is_some())
        {
            self.origin = restored.origin;
        }
    }

    pub(crate) fn edit_lines(&self) -> impl Iterator<Item = &str> {
        self.edits.iter().flat_map(|text| text.lines())
    }

    /// Whether `live` is the recorded object, or may be a restored copy of it.
    pub(crate) fn may_be_of(&self, live: &Value) -> bool {
        self.unconfirmed || self.uid.as_deref() == live["metadata"]["uid"].as_str()
    }

    pub(crate) fn is_marked_key_lost(&self) -> bool {
        self.leftover.is_some_and(|leftover| leftover.cause == LeftoverCause::KeyLost)
    }

    /// Whether the object's values must stay out of messages.
    pub(crate) fn is_confidential(&self) -> bool {
        self.redacted_key.is_some() || self.key.is("", "Secret")
    }

    /// Its key as it may be shown.
    pub fn shown(&self) -> &ObjectKey {
        self.redacted_key.as_deref().unwrap_or(&self.key)
    }

    /// Whether `desired` is what was last written.
    pub fn has_applied(&self, desired: &Desired) -> bool {
        self.applied.is_some_and(|applied| applied.desired == desired.digest)
    }

    pub(crate) fn describes(&self, observed: &Observed) -> bool {
        self.uid.as_ref() == Some(&observed.uid) && self.applied.is_some_and(|applied| applied.form == observed.form)
    }

    /// An object that is waited for has nothing to withdraw yet.
    pub(crate) fn is_worth_storing(&self) -> bool {
        self.ownership != Ownership::Fields || self.edits.is_some()
    }
}
