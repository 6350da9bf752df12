//! Every decision, as a pure function of what is desired, what is recorded and what is seen.
//!
//! - `step`: whether a desired object needs a request.
//! - `takeover`: whether an object that exists may be written, and who made it.
//! - `prune_actions`: what becomes of the objects that are no longer desired.
//! - [`of_deletion`]: what the API server's history of a deleted template is evidence of.
//!
//! Something that is merely absent, unreadable or last seen in a cache is no evidence. In doubt, an object stays.

mod evidence;
mod pruning;
mod takeover;

pub use evidence::{Evidence, LastStates, of_deletion};
pub use pruning::{PruneAction, Unwritten, may_return};
pub(crate) use pruning::{PruneInput, by_policy, is_left_over, may_recreate, prune_actions};
pub(crate) use takeover::{ExistingObject, Takeover, inferred_origin, origin_of_new, takeover};
use witgate_api::resources::Ownership;

use crate::{
    Desired, Record,
    form::{Observed, is_strict},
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

#[cfg(test)]
mod tests;
