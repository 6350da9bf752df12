//! The CRD types, and the one model behind them.
//!
//! [`resources`] is what users write. [`model`] is what the evaluator runs: witgate's own kinds and other projects'
//! are all translated into it, so a difference between them is a field there and never a second code path.
//! [`format`] is how another project's kinds join.
//!
//! Nothing here knows wasmtime or talks to an API server.

pub mod columns;
pub mod compression;
pub mod format;
pub mod model;
pub mod resources;
pub mod schema;

pub use witgate_semantics::GROUP;

/// The annotation of the controller's Lease in which its holder says what keeps it from doing its job.
pub const LEASE_PROBLEM: &str = "witgate.dev/problem";
/// The annotation of the Lease that lists, one to a line, what other writers have excluded from the webhooks.
pub const LEASE_NARROWED: &str = "witgate.dev/narrowed";
/// On the same Lease: the recommended policies that are not as the chart has them, a line each.
pub const LEASE_UNWRITTEN: &str = "witgate.dev/unwritten-policies";
/// The annotation of the Lease that says, as JSON, how current audit's Reports are.
pub const LEASE_AUDIT: &str = "witgate.dev/audit";
/// The annotation of a replica's Lease that says whether it is ready. Replicas that take only stored passwords lack it.
pub const LEASE_ANSWERING: &str = "witgate.dev/answering";
