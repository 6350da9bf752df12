//! A component in an OCI registry.

use std::fmt;

use serde::{Deserialize, Serialize};
pub use witgate_semantics::image::{InvalidReference, Reference, Repository, is_digest};

use super::Identity;

/// All that a spec says about pulling its component.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Artifact {
    pub repository: Repository,
    /// The digest of the manifest.
    pub digest: String,
    pub pull_secret: Option<String>,
    /// In PEM.
    pub public_key: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub identities: Vec<Identity>,
}

impl fmt::Display for Artifact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.repository, self.digest)
    }
}
