use witgate_evaluate::LoadError;
use witgate_limits::Breach;

use crate::oci::OciError;

/// Why a source gives no code. Each message ends with the fix, where the owner has one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ModuleError {
    #[error("there is no {kind} {name:?}; upload it with `witgate push`")]
    NotFound { kind: &'static str, name: String },
    #[error(
        "{kind} {name:?} has no revision {digest:?}, and its newest is {newest:?}; pin that, or push the build that you \
         mean and pin the digest that `witgate push` prints, which for a source is not the file's SHA-256"
    )]
    NoRevision { kind: &'static str, name: String, digest: String, newest: String },
    #[error("{0}")]
    NotInLibrary(String),
    #[error("spec.source.file works only offline; upload the file with `witgate push` and set spec.source.module")]
    File,
    #[error("the module's chunk {0} is missing; push the module again")]
    MissingChunk(String),
    #[error("the module is damaged: {0}; push it again")]
    Damaged(String),
    #[error("the module {0}")]
    TooLarge(Breach),
    #[error("with this module, the namespace {0}; delete policies or templates that use others, then change this one")]
    NamespaceFull(Breach),
    /// The bytes are intact, but the sandbox refuses them.
    #[error("the module cannot be loaded: {0}")]
    Refused(String),
    #[error("the module cannot be loaded just now: {0}")]
    Unavailable(String),
    #[error("the module is still being pulled")]
    Pulling,
    #[error("cannot pull {repository}: {}", cause.in_cluster())]
    Pull { repository: String, cause: OciError },
    #[error("the module was pulled, but cannot be stored: {cause}")]
    NotStored { is_full: bool, cause: String },
}

impl From<LoadError> for ModuleError {
    fn from(error: LoadError) -> Self {
        match error {
            LoadError::NotInLibrary(_) => Self::NotInLibrary(error.to_string()),
            _ if error.is_transient() => Self::Unavailable(error.to_string()),
            _ => Self::Refused(error.to_string()),
        }
    }
}

impl ModuleError {
    /// The reason of a `Ready` condition.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NotFound { .. } | Self::NoRevision { .. } | Self::NotInLibrary(_) => "ModuleNotFound",
            Self::File => "InvalidSpec",
            Self::MissingChunk(_) => "ModuleIncomplete",
            Self::Damaged(_) | Self::TooLarge(_) | Self::Refused(_) => "InvalidModule",
            Self::NamespaceFull(_) | Self::NotStored { is_full: true, .. } => "NamespaceFull",
            Self::Unavailable(_) | Self::NotStored { .. } => "Unavailable",
            Self::Pulling => "Pulling",
            Self::Pull { cause, .. } => cause.reason(),
        }
    }

    /// Whether trying again may help although the module has not changed. A pull does its own retries.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::Pulling)
    }
}
