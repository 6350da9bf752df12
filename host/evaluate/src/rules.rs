//! Policies that are data and not code: declarative mutators, and expansions of workloads.

pub(crate) mod conflicts;
mod converge;
mod edit;
mod expand;
mod external;
mod footprint;

pub use edit::apply_edit;
pub use expand::{Expanded, Generated};
pub(crate) use footprint::Footprint;
