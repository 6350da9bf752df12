//! Why a guest could not be loaded, or a call gave no result.

use std::io;

use witgate_limits::Breach;

/// A call gave no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    #[error(transparent)]
    Breach(#[from] Breach),
    /// The guest crashed, or broke the component model's rules.
    #[error("trapped: {0}")]
    Trap(String),
    /// The guest's own error. An engine instance stays usable after this one only.
    #[error("{0}")]
    Failed(String),
}

/// A guest was refused, or could not be prepared.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoadError {
    #[error("not WebAssembly; `witgate build` makes a component")]
    NotWasm,
    #[error("a core WebAssembly module, not a component; build it with `witgate build`")]
    CoreModule,
    #[error("not a valid component: {0}")]
    Invalid(String),
    #[error("not a policy or template of witgate:guest@0.1.0: {0}")]
    WrongWorld(String),
    #[error("imports `{0}`, which guests do not have; they may import only the WASI 0.2 command interfaces")]
    UnknownImport(String),
    #[error(transparent)]
    Breach(#[from] Breach),
    #[error("`describe` failed: {0}")]
    Describe(CallError),
    /// It would again, so it is the component's error, whoever has the bug.
    #[error("the compiler crashed on it, with {0}; build it with another toolchain or other settings")]
    Crash(String),
    /// The fault is the host's, so the same component may load later.
    #[error("the host could not prepare it: {0}")]
    Host(String),
}

impl LoadError {
    pub(crate) fn invalid(error: wasmtime::Error) -> Self {
        Self::Invalid(excerpt(&format!("{error:#}")))
    }

    pub(crate) fn host(error: impl std::fmt::Display) -> Self {
        Self::Host(format!("{error:#}"))
    }
}

/// The sandbox could not start.
#[derive(Debug, thiserror::Error)]
#[error("cannot start the sandbox's clock thread: {0}")]
pub struct SetupError(#[from] io::Error);

/// The start of a text that a guest's author chose, short enough for a status message.
pub(crate) fn excerpt(text: &str) -> String {
    const LENGTH: usize = 600;
    let text = text.trim();
    match text.char_indices().nth(LENGTH) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
