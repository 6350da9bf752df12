use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use witgate_api::model::{Language, Principal};
use witgate_sandbox::{Component, Description, Source};

use crate::usage::Meter;

/// Code with its parameters and its rights: what policies and templates have in common.
pub(crate) struct Guest {
    pub(crate) principal: Principal,
    pub(crate) parameters: String,
    pub(crate) code: Runnable,
    /// The file that its code came from. None for inline source.
    pub(crate) module: Option<Arc<Component>>,
    pub(crate) token: Token,
    /// None for a guest that never runs.
    pub(crate) meter: Option<Arc<Meter>>,
    is_slow: AtomicBool,
}

/// Names a guest inside warm engine instances, which unload its program once the token is gone.
pub(crate) type Token = Arc<()>;

pub(crate) enum Runnable {
    Component(Arc<Component>),
    Inline(Arc<CheckedSource>),
    /// Holds the cause.
    Missing(String),
}

/// A source that its engine has accepted.
pub(crate) struct CheckedSource {
    pub(crate) language: Language,
    pub(crate) source: Source,
    pub(crate) digest: String,
    /// The apiVersions and kinds that it reads in `data.inventory`. A part that is computed is empty.
    pub(crate) inventory_kinds: Vec<(String, String)>,
    pub(crate) looks_up: bool,
    pub(crate) warnings: Vec<String>,
}

impl CheckedSource {
    pub(crate) fn reads_inventory(&self) -> bool {
        !self.inventory_kinds.is_empty()
    }
}

impl Guest {
    /// A guest without code, whose every call fails with `cause`.
    pub(crate) fn missing(principal: Principal, cause: String) -> Self {
        Self {
            principal,
            parameters: String::new(),
            code: Runnable::Missing(cause),
            module: None,
            token: Token::default(),
            meter: None,
            is_slow: AtomicBool::new(false),
        }
    }

    pub(crate) fn digest(&self) -> &str {
        let of_source = || self.checked().map(|checked| checked.digest.as_str());
        self.module.as_deref().map(Component::digest).or_else(of_source).unwrap_or_default()
    }

    pub(crate) fn description(&self) -> Option<&Description> {
        self.module.as_deref().map(Component::description)
    }

    pub(crate) fn checked(&self) -> Option<&CheckedSource> {
        if let Runnable::Inline(checked) = &self.code { Some(checked) } else { None }
    }

    /// Whether its last call took long or was stopped. It then runs where it cannot use up others' time.
    pub(crate) fn is_slow(&self) -> bool {
        self.is_slow.load(Ordering::Relaxed)
    }

    pub(crate) fn set_slow(&self, is_slow: bool) {
        self.is_slow.store(is_slow, Ordering::Relaxed);
    }
}

impl fmt::Debug for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guest").field("digest", &self.digest()).finish_non_exhaustive()
    }
}
