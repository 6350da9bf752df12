//! Who owns a policy or template, what it applies to, and which guest it runs.

mod identity;
mod policy;
mod source;
mod template;

pub use identity::{Id, Owner, Principal};
pub use policy::{Enforcement, Origin, Point, Policy};
pub use source::{Language, Program, Source, SourceFile};
pub use template::Template;
