//! Compiles and runs guests under limits.
//!
//! Start at [`Sandbox`]. It loads an uploaded [`Component`], or one of witgate's own language [`Engine`]s. Every method
//! blocks, and a thread that calls a guest needs a stack of [`Sandbox::thread_stack_size`].
//!
//! - An uploaded component is compiled in a child process, and gets a fresh instance for every call.
//! - Every call, instantiation included, is bounded in CPU time, wall-clock time, memory, stack, output and log. Going
//!   past one is a [`Breach`](witgate_limits::Breach) that names it.
//! - A guest sees only its arguments and the [`Call`]'s clock and seed, so the same call gives the same result.

mod bindings;
mod cache;
mod call;
mod code;
mod codegen;
mod compiler;
mod component;
mod engine;
mod error;
mod growth;
pub mod package;
mod runtime;
mod store;
mod ticker;
mod wasi;

use std::{ffi::OsString, path::PathBuf, sync::Arc};

use witgate_limits::Limits;

use crate::runtime::Runtime;
pub use crate::{
    bindings::{
        Analysis, Answer, Description, Diagnostic, File, GroupKind, Program, Query, RenderStep, ReviewStep, Source,
        Step, Verdict, Violation,
    },
    call::Call,
    codegen::precompile_engine,
    compiler::{Effort, compile_child},
    component::{Component, GuestKind, digest},
    engine::{Engine, EngineImage, EngineInstance},
    error::{CallError, LoadError, SetupError},
    growth::with_growth_permission,
};

/// How to set up a [`Sandbox`].
#[derive(Clone, Debug)]
pub struct Config {
    pub limits: Limits,
    /// Where compiled code is kept between runs. A directory that cannot be used is reported and left alone.
    pub cache_dir: Option<PathBuf>,
    /// The program and arguments of a process that runs [`compile_child`].
    pub compiler: Vec<OsString>,
}

/// Loads guests. Clones share one pool of instances and one clock thread.
#[derive(Clone)]
pub struct Sandbox(Arc<Runtime>);

impl Sandbox {
    /// Cheap: the pool and the cache are set up when a guest first needs them.
    pub fn new(config: Config) -> Result<Self, SetupError> {
        Ok(Self(Arc::new(Runtime::new(config)?)))
    }

    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// The stack that a thread needs to call a guest. Guests run on the caller's stack.
    pub fn thread_stack_size(&self) -> usize {
        self.0.thread_stack_size()
    }

    /// Checks an untrusted component, compiles it or finds it in the cache, links it, and asks it to describe itself.
    /// Of a [`package`], it takes only the guest or the source.
    pub fn load(&self, bytes: &[u8]) -> Result<Component, LoadError> {
        self.load_hashed(bytes, digest(bytes), Effort::Full)
    }

    /// As [`Self::load`], for a caller that has the bytes' [`digest`] already, and may want it to give up early.
    pub fn load_hashed(&self, bytes: &[u8], digest: String, effort: Effort) -> Result<Component, LoadError> {
        Component::load(&self.0, bytes, digest, effort)
    }

    /// Loads one of witgate's own engines.
    pub fn engine(&self, image: &EngineImage) -> Result<Engine, LoadError> {
        Engine::load(&self.0, image)
    }
}
