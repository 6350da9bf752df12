use kube::core::Selector;
use serde::{Deserialize, Serialize};
use witgate_api::model::Id;
use witgate_limits::{Breach, Limit};
use witgate_sandbox::CallError;
use witgate_semantics::{lookup, patch};

use crate::{Lookup, WorldError};

/// Why a guest gave no usable answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Breach(#[from] Breach),
    #[error("crashed: {0}")]
    Trap(String),
    /// The guest's own error.
    #[error("{0}")]
    Reported(String),
    #[error("is not loaded: {0}")]
    NotLoaded(String),
    #[error("unable to match constraints: {0}")]
    Match(String),
    #[error("made an invalid lookup: {0}")]
    Query(String),
    #[error("could not look up {lookup}: {cause}")]
    Lookup { lookup: Box<Lookup>, cause: WorldError },
    #[error("returned a patch that {0}")]
    Patch(String),
    #[error("returned a patch that would take the object out of the match of {}", .0.policy)]
    Dodge(Box<Dodged>),
    /// The failure of a declarative mutator or an expansion.
    #[error("{0}")]
    Rule(String),
    #[error("was stopped, since its namespace's requests hold more than their {0} MiB in lookups and results")]
    TenantMemory(usize),
    #[error("could not be given a thread: {0}")]
    Thread(String),
}

/// A cluster policy that a tenant's patch would escape. Labels are all of a match that a patch can change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dodged {
    pub(crate) policy: Id,
    pub(crate) labels: Selector,
}

impl Failure {
    pub(crate) fn of_lookup(lookup: &Lookup, cause: WorldError) -> Self {
        Self::Lookup { lookup: Box::new(lookup.clone()), cause }
    }

    /// Whether the same call could succeed later with nothing changed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Breach(breach) => matches!(breach.limit, Limit::RequestTime | Limit::Queue),
            Self::Lookup { cause, .. } => matches!(cause, WorldError::Unavailable(_)),
            Self::TenantMemory(_) | Self::Thread(_) => true,
            _ => false,
        }
    }
}

impl From<patch::Error> for Failure {
    fn from(error: patch::Error) -> Self {
        match error {
            patch::Error::Breach(breach) => Self::Breach(breach),
            patch::Error::Refused(problem) => Self::Patch(problem),
        }
    }
}

impl From<lookup::Error> for Failure {
    fn from(error: lookup::Error) -> Self {
        match error {
            lookup::Error::Breach(breach) => Self::Breach(breach),
            lookup::Error::Invalid(problem) => Self::Query(problem),
        }
    }
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Breach(breach) => Self::Breach(breach),
            CallError::Trap(cause) => Self::Trap(cause),
            CallError::Failed(message) => Self::Reported(message),
        }
    }
}
