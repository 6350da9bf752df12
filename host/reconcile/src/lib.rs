//! The normalising reconciler: a pure plan, then its execution on `kube`. It knows no policies, templates or Wasm.
//!
//! An *owner* is a template. It [`prepare`]s the objects for one subject, and [`ManagedObjects`] keeps them in place.
//! The plan gives each dropped object a [`PruneAction`], which a [`Pruner`] carries out once the [`PruneLimiter`]
//! allows it. A [`Keeper`] keeps one fixed object in place, and a [`CollectionKeeper`] many objects that nobody else
//! writes. A [`StatusWriter`] writes a status, and a [`Previewer`] says what reconciling would change.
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

mod changes;
mod claims;
mod collection;
pub mod definitions;
mod desired;
mod digest;
mod edits;
mod field_claims;
mod fields;
mod form;
#[cfg(test)]
mod fuzz;
pub mod history;
mod inventory;
mod keeper;
mod left_alone;
mod leftovers;
mod managed;
pub mod plan;
mod preview;
mod problem;
mod prune;
mod prune_limit;
mod reconciler;
mod record;
mod requests;
mod schema;
mod status;
mod write;

pub use changes::FieldChange;
pub use claims::{Claims, Holder};
pub use collection::CollectionKeeper;
pub use desired::{Desired, GENERATED_BY, MANAGED, prepare};
pub use digest::{Digest, Digester};
pub use field_claims::FieldClaims;
pub use inventory::Inventory;
pub use keeper::{FixedObject, Keeper, KeeperState};
pub use leftovers::{Leftover, leftovers};
pub use managed::{ManagedObjects, ReconcileResult, SubjectContext};
pub use plan::{Evidence, PruneAction};
pub use preview::{Preview, Previewer, Proposal, Verb};
pub use problem::{Grant, Problem, Reason, retry_delay};
pub use prune::{Pruned, Pruner};
pub use prune_limit::{PendingDeletions, PruneLimiter};
pub use reconciler::{Reconciler, Writer};
pub use record::{LeftoverCause, Record};
pub use requests::Endpoint;
pub use status::{StatusWriter, condition, ready};
pub use witgate_cluster::ObjectKey;

/// The field manager of everything that witgate writes.
pub const MANAGER: &str = "witgate";
