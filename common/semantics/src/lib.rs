//! The rules around a guest's call: what its parameters must fit, what it may look up, and what becomes of its patch
//! or its objects. [`kubernetes`] adds what a cluster would do to the objects in files.
//!
//! The host applies them, and so does the runner that `witgate build` puts into a component, which is why both give
//! one verdict. Everything here is a pure function that builds for Wasm: no clock, thread, file or Kubernetes client.

pub mod access;
pub mod claims;
mod files;
mod found;
#[cfg(test)]
mod fuzz;
pub mod image;
pub mod index;
pub mod kubernetes;
pub mod lookup;
pub mod names;
pub mod objects;
pub mod output;
mod packed;
pub mod patch;
pub mod provider;
pub mod request;
pub mod schema;
pub mod selector;
mod weight;

pub use files::{Files, bare_namespace, fixtures, string_map};
pub use found::{Found, WeakFound};
pub use lookup::{Lookup, inventory_path, inventory_path_of};
pub use packed::Packed;
pub use weight::weight_of;

/// The API group of witgate's own kinds.
pub const GROUP: &str = "witgate.dev";
/// The label that the API server gives every Namespace, with its name.
pub const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// A spec that fits the schema but cannot be run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct InvalidSpec {
    /// A dotted path from the root of the object.
    pub field: String,
    pub problem: String,
    is_unknown_field: bool,
}

impl InvalidSpec {
    pub fn new(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { field: field.into(), problem: problem.into(), is_unknown_field: false }
    }

    /// For a field that its schema does not name. `hint` ends the message, as [`schema::suggest`] gives it.
    pub fn unknown_field(field: impl Into<String>, hint: &str) -> Self {
        Self { field: field.into(), problem: format!("unknown field{hint}"), is_unknown_field: true }
    }

    /// Whether the fault is a field that its schema does not name.
    pub fn is_unknown_field(&self) -> bool {
        self.is_unknown_field
    }
}
