//! Policies that are data and not code: declarative mutators, and expansions of workloads.

pub(crate) mod conflicts;
mod converge;
mod edit;
mod expand;

pub(crate) use edit::Footprint;
pub use edit::apply_edit;
pub use expand::{Expanded, Generated};
