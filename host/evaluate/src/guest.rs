use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use witgate_api::model::{Language, Principal};
use witgate_sandbox::{Component, Description, Source};

use crate::{LoadedPolicy, usage::Meter};

/// Code with its parameters and its rights: what policies and templates have in common.
pub(crate) struct Guest {
    pub(crate) principal: Principal,
    pub(crate) parameters: String,
    pub(crate) code: Runnable,
    /// The file that its code came from. None for inline source.
    pub(crate) module: Option<Arc<Component>>,
    pub(crate) token: Token,
    /// None for one that never runs.
    pub(crate) meter: Option<Arc<Meter>>,
    is_slow: AtomicBool,
}

/// Names a guest inside warm engine instances, which unload its program once the token is gone.
pub(crate) type Token = Arc<()>;

pub(crate) enum Runnable {
    Component(Arc<Component>),
    Inline(Arc<Checked>),
    /// With the cause.
    Missing(String),
}

/// A source that its engine has accepted.
pub(crate) struct Checked {
    pub(crate) language: Language,
    pub(crate) source: Source,
    pub(crate) digest: String,
    /// The apiVersions and kinds that it reads in `data.inventory`. A part that is computed is empty.
    pub(crate) inventory_kinds: Vec<(String, String)>,
    pub(crate) looks_up: bool,
    pub(crate) warnings: Vec<String>,
}

impl Checked {
    pub(crate) fn reads_inventory(&self) -> bool {
        !self.inventory_kinds.is_empty()
    }
}

impl Guest {
    pub(crate) fn new(
        principal: Principal,
        parameters: String,
        (code, module): (Runnable, Option<Arc<Component>>),
        token: Token,
        meter: Option<Arc<Meter>>,
    ) -> Arc<Self> {
        Arc::new(Self { principal, parameters, code, module, token, meter, is_slow: AtomicBool::new(false) })
    }

    pub(crate) fn missing(principal: Principal, cause: String) -> Arc<Self> {
        Self::new(principal, String::new(), (Runnable::Missing(cause), None), Token::default(), None)
    }

    pub(crate) fn digest(&self) -> &str {
        let of_source = || self.checked().map(|checked| checked.digest.as_str());
        self.module.as_deref().map(Component::digest).or_else(of_source).unwrap_or_default()
    }

    pub(crate) fn description(&self) -> Option<&Description> {
        self.module.as_deref().map(Component::description)
    }

    pub(crate) fn checked(&self) -> Option<&Checked> {
        if let Runnable::Inline(checked) = &self.code { Some(checked) } else { None }
    }

    pub(crate) fn reads_inventory(&self) -> bool {
        self.checked().is_some_and(Checked::reads_inventory)
    }

    /// Whether its last call took long or was stopped. It then runs where it cannot use up others' time.
    pub(crate) fn is_slow(&self) -> bool {
        self.is_slow.load(Ordering::Relaxed)
    }

    pub(crate) fn set_slow(&self, is_slow: bool) {
        self.is_slow.store(is_slow, Ordering::Relaxed);
    }
}

impl LoadedPolicy {
    /// Whether it may look up the cluster's objects. A compiled module says so in its description.
    pub fn looks_up(&self) -> bool {
        match self.guest.checked() {
            Some(checked) => checked.looks_up,
            None => self.guest.description().is_some_and(|description| !description.reads.is_empty()),
        }
    }

    /// Likely mistakes in its source. Each is one line that starts with its place.
    pub fn warnings(&self) -> &[String] {
        self.guest.checked().map_or(&[], |checked| &checked.warnings)
    }
}

impl fmt::Debug for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guest").field("digest", &self.digest()).finish_non_exhaustive()
    }
}
