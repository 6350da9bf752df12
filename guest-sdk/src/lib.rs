//! Write witgate policies and templates in Rust.
//!
//! A guest is one function, named in [`policy!`] or [`template!`]:
//!
//! ```
//! use witgate_sdk::prelude::*;
//!
//! #[derive(Deserialize, JsonSchema)]
//! #[serde(deny_unknown_fields)]
//! struct Parameters {
//!     prefix: String,
//! }
//!
//! policy!(review, About::new("Images come from our registry").workloads());
//!
//! fn review(request: &Request, parameters: Parameters) -> Result<Verdict> {
//!     let containers = request.containers()?;
//!     let foreign = containers.iter().filter(|container| !container.image.starts_with(&parameters.prefix));
//!     Ok(foreign.map(|container| format!("{} is not from {}", container.image, parameters.prefix)).collect())
//! }
//! # fn main() {}
//! ```
//!
//! It runs on a fresh instance each time, and again from the start after each round of [`Cluster`] lookups, so it
//! keeps no state. [`testing`] runs it natively in the same way.

mod about;
#[cfg(any(target_arch = "wasm32", test))]
mod arena;
mod claim;
mod cluster;
mod edit;
#[doc(hidden)]
pub mod export;
pub mod image;
mod json;
#[doc(hidden)]
pub mod log;
mod pod;
mod quantity;
mod registry;
mod request;
mod selector;
mod subject;
pub mod testing;
mod verdict;

pub use about::{About, NoParameters};
pub use claim::{Claim, Claimant};
pub use cluster::{Cluster, Lookup};
pub use json::Metadata;
pub use pod::{Container, PodSpec};
pub use quantity::Quantity;
pub use registry::{ImageDetails, ImageLookup, Signature, Signatures};
pub use request::{Operation, Request, User};
pub use subject::Subject;
pub use verdict::{Verdict, Violation};

/// Any error, or a message: `Err("why".into())`. A failure never counts as an allow, and never removes an object.
pub type Error = Box<dyn std::error::Error>;
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// All that most guests need. To derive its traits, a project also depends on `serde` and `schemars`.
pub mod prelude {
    pub use schemars::JsonSchema;
    pub use serde::{Deserialize, Serialize};
    pub use serde_json::{Value, json};

    pub use crate::{
        About, Claim, Claimant, ImageLookup, Lookup, NoParameters, Operation, Request, Result, Subject, Verdict,
        Violation, log, policy, template,
    };
}
