//! The normalising reconciler: a pure plan, then its execution on `kube`. It knows no policies, templates or Wasm.
//!
//! An owner [`prepare`]s the objects that a subject should have and gives them to a [`Holding`], which settles them.
//! What drops out is [`prune`]d, behind a [`Brake`]. A [`Keeper`] keeps one fixed object in place and a [`Shelf`]
//! many that nobody else writes. A [`StatusWriter`] writes a status, and a [`Previewer`] says what settling would do.
//!
//! Invariants:
//!
//! - The server's answer to an apply is the object's normal form. Watch events are judged against it, so defaults,
//!   canonical quantities and mutating webhooks cost nothing. No answer ever changes a [`Desired`].
//! - An object is listed in a stored [`Inventory`] before it is created, and only what is listed is deleted, with a
//!   UID precondition.
//! - Objects are watched, read and written as their [`Writer`]. Caches are never shared between identities.
//! - No message quotes a value that may come from a Secret, not even as a name.

mod brake;
mod changes;
mod claims;
pub mod definitions;
mod desired;
mod digest;
mod discretion;
mod fields;
mod form;
#[cfg(test)]
mod fuzz;
mod holding;
mod inventory;
mod keeper;
mod key;
mod left_alone;
mod pace;
mod plan;
mod preview;
mod problem;
mod prune;
mod reconciler;
mod requests;
mod schema;
mod seal;
mod shelf;
mod status;
mod write;

pub use brake::{Brake, Pending};
pub use changes::FieldChange;
pub use claims::Holder;
pub use desired::{Desired, GENERATED_BY, MANAGED, prepare};
pub use digest::{Digest, Digester};
pub use holding::{Holding, Outcome, Pass};
pub use inventory::Inventory;
pub use keeper::{Keeper, Kept, KeptState};
pub use pace::retry_delay;
pub use plan::{Fate, Record, obsolete};
pub use preview::{Preview, Previewer, Verb};
pub use problem::{Grant, Problem, Reason};
pub use prune::{Pruned, abandon, prune};
pub use reconciler::{Reconciler, Writer};
pub use requests::Endpoint;
pub use shelf::Shelf;
pub use status::{StatusWriter, condition, ready};
pub use witgate_cluster::ObjectKey;

/// The field manager of everything that witgate writes.
pub const MANAGER: &str = "witgate";
