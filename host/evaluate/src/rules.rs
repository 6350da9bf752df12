//! Policies that are data and not code: declarative mutators, and expansions of workloads.

pub(crate) mod conflicts;
pub(crate) mod edit;
mod expand;
mod external;
mod footprint;
mod settle;

pub use expand::{Expanded, Generated};
pub(crate) use footprint::Footprint;
pub(crate) use settle::settle;

#[cfg(test)]
mod tests;
