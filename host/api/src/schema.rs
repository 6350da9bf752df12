//! Checks JSON against a schema: a component's parameters, a Constraint, or one of the typed kinds.
//!
//! [`check`] follows JSON Schema. [`conform`] adds what the API server does to a custom resource, and [`decode`] does
//! that with a Rust type's own schema. Tenants supply schemas, so the work and the depth of a check are bounded.

mod structural;

pub use structural::{conform, conform_resource, decode, decode_resource, prune, schema_of};
pub use witgate_semantics::schema::{below, check, suggest};

#[cfg(test)]
mod tests;
