//! The Rego engine: answers as OPA does, under Gatekeeper's convention, from inside Wasm.
//!
//! A source passes through four stages. `syntax` reads it with regorus's parser. `compile` resolves names, orders
//! bodies and refuses what OPA would. `plan` folds in one set of parameters and emits instructions, and `machine` runs
//! them on a request that is parsed once for all policies. [`testing`] takes Rego's unit tests through the same stages.
//!
//! Invariants:
//! - Only `syntax` and `compile` refuse a source, and nothing unsupported gets past them.
//! - An error or an unanswered lookup never reads as undefined, so it never becomes an allow.
//! - Whatever an evaluation allocates is freed when it ends; `value` says which heap may point into which.

mod builtins;
mod capabilities;
mod compile;
mod engine;
mod error;
#[cfg(target_arch = "wasm32")]
mod guest;
mod inventory;
mod kept;
mod machine;
mod patch;
mod plan;
mod syntax;
pub mod testing;
mod value;

pub use capabilities::capabilities;
pub use compile::Dialect;
pub use engine::{Engine, Error, Loaded, Moment, PatchStep, Step, Violation, evaluate};
pub use witgate_engine_kit::{Analysis, Answer, Change, Claim, Diagnostic, File, KeptAnswer, Query};
