//! Rust types generated from `wit/`.

pub(crate) use generated::witgate::engine::types::Moment;
pub use generated::witgate::{
    engine::types::{Analysis, Diagnostic, File, Program, Source},
    guest::types::{Answer, Description, GroupKind, Query, Verdict, Violation},
};
use wasmtime::component::{ComponentType, Lift};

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

mod generated {
    // One world that mentions every type, so that engines and uploaded components share them.
    wasmtime::component::bindgen!({
        path: ["../../wit", "../../wit/engine"],
        inline: "
            package witgate:host;
            world everything {
                include witgate:engine/engine;
                use witgate:guest/types@0.1.0.{description};
                export describe: func() -> description;
            }
        ",
        world: "witgate:host/everything",
        additional_derives: [PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize],
    });
}
