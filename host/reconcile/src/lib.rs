//! The normalising reconciler: a pure plan, then its execution on `kube`. It knows no policies, templates or Wasm.
//!
//! An owner [`prepare`]s the objects that a subject should have and gives them to a [`Holding`], which settles them.
//! What drops out gets its [`Fate`] from [`plan::fates`], which a [`Pruner`] carries out, behind a [`Brake`].
//! A [`Keeper`] keeps one fixed object in place and a [`Shelf`]
//! many that nobody else writes. A [`StatusWriter`] writes a status, and a [`Previewer`] says what settling would do.
//!
//! Invariants:
//!
//! - The server's answer to an apply is the object's normal form. Watch events are judged against it, so defaults,
//!   canonical quantities and mutating webhooks cost nothing. No answer ever changes a [`Desired`].
//! - An object is listed in a stored [`Inventory`] before it is created, and only what is listed is deleted, with a
//!   UID precondition.
//! - Only [`plan`] decides to take, delete, keep, release or hand over an object. It makes no request.
//! - Objects are watched, read and written as their [`Writer`]. Caches are never shared between identities.
//! - No message quotes a value that may come from a Secret, not even as a name.

mod brake;
mod changes;
mod claims;
pub mod definitions;
mod desired;
mod digest;
mod discretion;
mod edits;
mod fields;
mod form;
#[cfg(test)]
mod fuzz;
pub mod history;
mod holding;
mod inventory;
mod keeper;
mod key;
mod left_alone;
mod leftovers;
mod pace;
pub mod plan;
mod preview;
mod problem;
mod prune;
mod pull_secrets;
mod reconciler;
mod record;
mod repeated_keys;
mod requests;
mod schema;
mod seal;
mod sharers;
mod shelf;
mod status;
mod write;

pub use brake::{Brake, Pending};
pub use changes::FieldChange;
pub use claims::{Claims, Holder};
pub use desired::{Desired, GENERATED_BY, MANAGED, prepare};
pub use digest::{Digest, Digester};
pub use holding::{Holding, Outcome, Pass};
pub use inventory::Inventory;
pub use keeper::{Keeper, Kept, KeptState};
pub use leftovers::{Leftover, leftovers};
pub use pace::retry_delay;
pub use plan::{Evidence, Fate};
pub use preview::{Finding, Preview, Previewer, Proposal, Verb};
pub use problem::{Grant, Problem, Reason};
pub use prune::{Pruned, Pruner};
pub use reconciler::{Reconciler, Writer};
pub use record::{Doubt, Record};
pub use requests::Endpoint;
pub use shelf::Shelf;
pub use status::{StatusWriter, condition, ready};
pub use witgate_cluster::ObjectKey;

/// The field manager of everything that witgate writes.
pub const MANAGER: &str = "witgate";
