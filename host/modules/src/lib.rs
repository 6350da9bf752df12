//! Stores, pulls, watches and loads modules.
//!
//! [`push`] writes a component as chunks. [`Modules`] follows every module in the cluster and turns a policy's or
//! template's source into code that the evaluator can run. A component from a registry, which [`oci`] fetches, becomes
//! its owner's chunks first. [`Images`] answers guests' lookups of images through the same client.
//!
//! - Bytes are used only after each chunk and the whole have matched their digests, and decompression stops at the
//!   stated size, which is within the `module-size` limit.
//! - An owner gets a component only from its own chunks. To know another owner's digest gives no access.
//! - An owner pulls with its own credentials, and gets nothing that another owner has pulled.
//! - An owner loads one module at a time, so a slow one delays nobody else.
//! - A chunk is deleted only when no module, and no revision in force, has needed it for a while.

mod collect;
mod error;
mod images;
mod loader;
mod modules;
pub mod oci;
mod package;
mod pull;
mod push;
mod status;
mod store;

pub use error::ModuleError;
pub use images::Images;
pub use modules::{ModuleKey, Modules};
pub use package::{Package, Scope, checked_size, chunk_name, chunk_size, unpack};
pub use pull::Pull;
pub use push::{Followers, PushError, Pushed, push, ready_condition};
pub use store::{Consumer, Store};
