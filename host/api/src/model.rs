//! Who owns a policy or template, what it applies to, and which guest it runs.

mod artifact;
mod field_path;
mod identity;
mod policy;
mod rule;
mod settings;
mod source;
mod template;
mod upkeep;

pub use artifact::{Artifact, InvalidReference, Reference, Repository, is_digest};
pub use field_path::{FieldPath, InvalidPath, Segment};
pub use identity::{Id, Owner, Principal, READER};
pub use policy::{Conventions, Enforcement, Point, Policy};
pub use rule::{Change, Child, Edit, Expansion, External, ImageParts, ObjectType, OnFailure, Rule, Step};
pub use settings::{Exclusions, Settings};
pub use source::{Language, Program, Source, SourceFile};
pub use template::{Companion, Template};
pub use upkeep::{FieldNames, FieldRule, PROTECTED_KINDS, Treatment, Upkeep};
