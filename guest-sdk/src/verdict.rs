//! A policy's output.

use serde_json::Value;

use crate::{export::types, json::print};

/// One reason to refuse a request. Any string converts to one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    message: String,
    details: Option<Value>,
}

impl Violation {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), details: None }
    }

    /// Adds data for programs that read the results.
    #[must_use]
    pub fn details(self, details: Value) -> Self {
        Self { details: Some(details), ..self }
    }
}

impl From<String> for Violation {
    fn from(message: String) -> Self {
        Self::new(message)
    }
}

impl From<&str> for Violation {
    fn from(message: &str) -> Self {
        Self::new(message)
    }
}

/// A policy's decision. Collect one from an iterator of messages: none means allowed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Verdict {
    violations: Vec<Violation>,
    patch: Option<Value>,
}

impl Verdict {
    pub fn allow() -> Self {
        Self::default()
    }

    pub fn deny(violation: impl Into<Violation>) -> Self {
        Self::from_iter([violation])
    }

    /// Sets a JSON Patch (RFC 6902) by hand. [`Request::edit`](crate::Request::edit) computes one.
    pub fn with_patch(self, patch: Value) -> Self {
        Self { patch: Some(patch), ..self }
    }

    pub(crate) fn lower(self) -> types::Verdict {
        let lower = |Violation { message, details }| types::Violation { message, details: details.as_ref().map(print) };
        types::Verdict {
            violations: self.violations.into_iter().map(lower).collect(),
            patch: self.patch.as_ref().map(print),
        }
    }
}

impl<V: Into<Violation>> Extend<V> for Verdict {
    fn extend<I: IntoIterator<Item = V>>(&mut self, violations: I) {
        self.violations.extend(violations.into_iter().map(Into::into));
    }
}

impl<V: Into<Violation>> FromIterator<V> for Verdict {
    fn from_iter<I: IntoIterator<Item = V>>(violations: I) -> Self {
        Self { violations: violations.into_iter().map(Into::into).collect(), patch: None }
    }
}
