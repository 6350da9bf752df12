//! Keys that only one object may hold.

use serde::Deserialize;

use crate::{Metadata, Result, json::parse};

/// A key that an object holds, such as a host name. A string converts to one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[must_use]
pub struct Claim {
    pub key: String,
    pub parent: Option<String>,
    pub shared_by: Option<String>,
    pub noun: Option<String>,
}

impl Claim {
    pub fn new(key: impl Into<String>) -> Self {
        Self { key: key.into(), parent: None, shared_by: None, noun: None }
    }

    /// A wider key that covers this one, as a wildcard covers a host. The claim then clashes with a claim of that key
    /// too, but not with other claims that only have the same parent.
    pub fn parent(self, key: impl Into<String>) -> Self {
        Self { parent: Some(key.into()), ..self }
    }

    /// Claims with the same value here, such as a namespace's name, never clash with each other.
    pub fn shared_by(self, value: impl Into<String>) -> Self {
        Self { shared_by: Some(value.into()), ..self }
    }

    /// What messages call the key, such as `host`.
    pub fn noun(self, noun: impl Into<String>) -> Self {
        Self { noun: Some(noun.into()), ..self }
    }
}

impl From<String> for Claim {
    fn from(key: String) -> Self {
        Self::new(key)
    }
}

impl From<&str> for Claim {
    fn from(key: &str) -> Self {
        Self::new(key)
    }
}

/// The object whose keys are asked for. It may be a stored one, so there is no request and no lookup.
pub struct Claimant<'a> {
    text: &'a str,
}

impl<'a> Claimant<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        Self { text }
    }

    pub fn metadata(&self) -> Result<Metadata> {
        Metadata::of(self.text)
    }

    /// The whole object, as raw JSON or any other type that deserializes. Fields that the type lacks are only skipped.
    pub fn object<T: Deserialize<'a>>(&self) -> Result<T> {
        parse("the object", self.text)
    }
}
