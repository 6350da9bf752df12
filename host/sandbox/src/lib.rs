//! Compiles and runs guests under limits.
//!
//! Start at [`Sandbox`]. It loads a [`Component`], uploaded or from the library, or one of witgate's own language
//! [`Engine`]s. Every method blocks, and a thread that calls a guest needs a stack of [`Sandbox::thread_stack_size`].
//!
//! - An uploaded component is compiled in a child process, and gets a fresh instance for every call.
//! - Every call, instantiation included, is bounded in CPU time, wall-clock time, memory, stack, output and log. Going
//!   past one is a [`Breach`](witgate_limits::Breach) that names it.
//! - A guest sees only its arguments and the [`Call`]'s clock and seed, so the same call gives the same result.

mod cache;
mod call;
mod codegen;
mod compiler;
mod component;
mod engine;
mod error;
mod library;
pub mod package;
pub mod rego_tests;
mod runtime;
mod store;
mod ticker;
mod wasi;

use wasmtime::component::{ComponentType, Lift, Lower};

pub use crate::{
    call::Call,
    codegen::precompile,
    compiler::{Effort, compile_child},
    component::{Component, GuestKind, digest},
    engine::{Engine, EngineImage, EngineInstance},
    error::{CallError, LoadError, SetupError},
    library::LibraryImage,
    runtime::{Config, Sandbox},
    store::with_growth_permission,
};
pub use generated::witgate::{
    engine::types::{Analysis, Diagnostic, File, KeptAnswer, Program, Source},
    guest::keys::Claim,
    guest::types::{Description, GroupKind, Query, Verdict, Violation},
};

/// What a query found. It borrows its texts, which are copied only into the guest.
#[derive(Clone, Debug, ComponentType, Lower)]
#[component(record)]
pub struct Answer<'a> {
    pub query: &'a Query,
    pub objects: Vec<&'a str>,
}

/// What a patch has done to one place of a request's object.
#[derive(Clone, Debug, ComponentType, Lower)]
#[component(record)]
pub struct Change<'a> {
    pub path: &'a str,
    #[component(name = "had-value")]
    pub had_value: bool,
    pub value: Option<&'a str>,
}

/// What one round of a guest gives: its result, or the queries that it needs answers to first.
#[derive(Clone, Debug, PartialEq, Eq, ComponentType, Lift)]
#[component(variant)]
pub enum Step<T> {
    #[component(name = "done")]
    Done(T),
    #[component(name = "needs")]
    Needs(Vec<Query>),
}

pub type ReviewStep = Step<Verdict>;
pub type RenderStep = Step<Vec<String>>;

/// Rust types generated from `wit/`.
mod generated {
    // One world that mentions every type, so that engines and uploaded components share them.
    wasmtime::component::bindgen!({
        path: ["../../wit", "../../wit/engine"],
        inline: "
            package witgate:host;
            world everything {
                include witgate:engine/engine;
                include witgate:engine/rego-tester;
                use witgate:guest/types@0.1.0.{description};
                export describe: func() -> description;
            }
        ",
        world: "witgate:host/everything",
        additional_derives: [PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize],
    });
}
