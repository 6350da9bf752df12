//! Who owns a policy or template, what it applies to, and which guest it runs.

mod artifact;
mod field_path;
mod identity;
mod policy;
mod rule;
mod source;
mod template;

use std::fmt;

pub use artifact::{Artifact, InvalidReference, Reference, Repository, is_digest};
pub use field_path::{FieldPath, InvalidPath, Segment};
pub use identity::Identity;
pub use policy::{Conventions, Enforcement, Exclusions, Point, Policy, Settings};
pub use rule::{Change, Child, Edit, Expansion, External, ImageParts, ObjectType, OnFailure, Rule, Step};
use serde::{Deserialize, Serialize};
pub use source::{Language, Program, Source, SourceFile};
pub use template::{Companion, FieldNames, FieldRule, PROTECTED_KINDS, Template, Treatment, Upkeep};

/// The resource that a policy or template came from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id {
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
}

impl Id {
    /// Ownership follows from where the resource lives, so it cannot be claimed.
    pub fn owner(&self) -> Owner {
        self.namespace.clone().map_or(Owner::Cluster, Owner::Tenant)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind, self.name),
            None => write!(f, "{} {}", self.kind, self.name),
        }
    }
}

/// The unit of trust, of fairness, and of sharing engine instances.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Owner {
    Cluster,
    /// The administrators of this namespace.
    Tenant(String),
}

/// The identity that makes a guest's lookups and writes its objects.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Principal {
    pub owner: Owner,
    /// A tenant's is in its own namespace, and without one it has no rights. The cluster's is in witgate's namespace,
    /// and defaults to the writer.
    pub service_account: Option<String>,
}

/// The ServiceAccount in witgate's namespace that reads what is synced or audited, and what a request refers to.
pub const READER: &str = "witgate-reader";

impl Principal {
    pub fn reader() -> Self {
        Self { owner: Owner::Cluster, service_account: Some(READER.to_owned()) }
    }
}
