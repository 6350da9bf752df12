//! Stores, pulls, watches and loads modules.
//!
//! [`push`] writes a component as chunks. [`Modules`] follows every module in the cluster and turns a policy's or
//! template's source into code that the evaluator can run. A component from a registry, which [`oci`] fetches, becomes
//! its owner's chunks first.
//!
//! - Bytes are used only after each chunk and the whole have matched their digests, and decompression stops at the
//!   stated size, which is within the `module-size` limit.
//! - An owner gets a component only from its own chunks. Knowing another's digest is worth nothing.
//! - An owner pulls with its own credentials, and gets nothing that another has pulled.
//! - An owner loads one module at a time, so a slow one delays nobody else.
//! - A chunk is deleted only when no module, and no revision in force, has needed it for a while.

mod catalog;
mod collect;
mod error;
mod followers;
mod format;
mod loader;
mod manifests;
pub mod oci;
mod pull;
mod push;
mod status;
mod store;
mod watch;

pub use catalog::ModuleKey;
pub use error::ModuleError;
pub use followers::Followers;
pub use format::{Package, checked_size, chunk_name, chunk_size, unpack};
pub use manifests::Home;
pub use pull::{Pull, Puller};
pub use push::{PushError, Pushed, push, verdict};
pub use store::{Consumer, Store};
pub use watch::{Modules, Options};
