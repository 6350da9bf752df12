//! Every decision, as a pure function of what is desired, what is recorded and what is seen.
//!
//! - `step`: whether a desired object needs a request.
//! - `taking`: whether an object that exists may be written, and who made it.
//! - [`fates`]: what becomes of the objects that are no longer desired.
//! - [`of_deletion`]: what the API server's history of a deleted template is evidence of.
//!
//! Something that is merely absent, unreadable or last seen in a cache is no evidence. In doubt, an object stays.

mod evidence;
mod fate;
mod taking;

pub use evidence::{Evidence, LastStates, of_deletion};
pub use fate::{Facts, Fate, Unwritten, fates, may_return};
pub(crate) use fate::{by_policy, is_left_over, may_recreate};
pub(crate) use taking::{Found, Taking, inferred_origin, origin_of_new, taking};
use witgate_api::resources::Ownership;

use crate::{
    Desired, Record,
    form::{Observed, is_strict},
};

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
    /// Wait until someone else creates it.
    Wait,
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
    let needs_live = is_strict(&desired.key)
        || desired.left_alone().next().is_some()
        || record.origin.is_none_or(|origin| desired.joins_pull_secrets(origin));
    match (desired.ownership, record.has_applied(desired), intact) {
        (Ownership::Once, ..) if record.applied.is_some() => Step::Rest,
        (Ownership::Once, ..) => Step::Create,
        (Ownership::Fields, ..) if *seen == Seen::Absent => Step::Wait,
        (_, true, true) => Step::Rest,
        (_, true, false) => Step::Repair,
        (Ownership::Objects, false, true) if !needs_live => Step::Update,
        _ if record.applied.is_none() && *seen == Seen::Absent => Step::Create,
        _ => Step::Examine,
    }
}

#[cfg(test)]
mod tests;
