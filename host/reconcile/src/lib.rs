//! The normalising reconciler: a pure plan, then its execution on `kube`.
//!
//! It applies server-side and takes the server's answer as the object's normal form. Later watch events are judged
//! against that form, so defaults, canonical quantities and mutating webhooks cost nothing.
//!
//! [`Keeper`] keeps one fixed object in place, and [`StatusWriter`] writes a status when it differs.

mod digest;
mod fields;
mod keeper;
mod key;
mod pace;
mod problem;
mod requests;
mod status;
mod watch;

pub use digest::{Digest, Digester};
pub use keeper::{Keeper, Kept, KeptState};
pub use key::ObjectKey;
pub use pace::retry_delay;
pub use problem::{Grant, Problem, Reason};
pub use requests::Endpoint;
pub use status::{StatusWriter, condition, ready};
pub use watch::{Notice, Target, Watch, Watches};

/// The field manager of everything that witgate writes.
pub const MANAGER: &str = "witgate";
