//! Gatekeeper's rules for what a policy's modules may be called, import and read.

use crate::{
    error::{Place, Refusal},
    syntax::{self, Module, Version},
    value::Value,
};

/// How a policy's source is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// A Gatekeeper template in Rego v0.
    V0,
    /// A Gatekeeper template in Rego v1.
    V1,
    /// witgate's inline Rego: either syntax, and imports of `rego.v1`, `input` and `data.inventory`.
    Inline,
}

impl Dialect {
    pub(super) fn parse(self, text: &str, file: u32) -> Result<Module, Refusal> {
        match self {
            Self::V0 => syntax::parse(text, file, Version::V0),
            Self::V1 => syntax::parse(text, file, Version::V1),
            // Only a module that uses v1's keywords as names needs the second reading.
            Self::Inline => syntax::parse(text, file, Version::Mixed).or_else(|first| {
                syntax::parse(text, file, Version::V0)
                    .map_err(|second| if second.place.offset > first.place.offset { second } else { first })
            }),
        }
    }
}

pub(super) enum Convention {
    /// Plain Rego.
    None,
    /// Plain Rego with unit tests, which may name a builtin that the engine lacks in order to replace it.
    Tests,
    Gatekeeper,
    /// Inline Rego, with the entry module's package.
    Inline(Vec<Value>),
}

fn starts_with(path: &[Value], names: &[&str]) -> bool {
    path.len() >= names.len() && path.iter().zip(names).all(|(key, name)| key.as_str() == Some(name))
}

impl Convention {
    pub(super) fn check_library(&self, package: &[Value], place: Place) -> Result<(), Refusal> {
        if matches!(self, Self::None | Self::Tests) || (package.len() > 1 && starts_with(package, &["lib"])) {
            return Ok(());
        }
        place.refuse("a library's package must be below `lib`, as in `package lib.helpers`")
    }

    /// `keys` are the constant keys that follow `data`.
    pub(super) fn check_data(&self, keys: &[Value], place: Place) -> Result<(), Refusal> {
        match self {
            Self::None | Self::Tests => Ok(()),
            Self::Inline(package) if keys.starts_with(package) => Ok(()),
            _ if starts_with(keys, &["lib"]) || starts_with(keys, &["inventory"]) => Ok(()),
            _ => place.refuse("disallowed ref: a policy can read only data.inventory and data.lib"),
        }
    }

    pub(super) fn check_import(&self, path: &[Value], place: Place) -> Result<(), Refusal> {
        match self {
            Self::Gatekeeper if !starts_with(path, &["data", "lib"]) && !starts_with(path, &["future"]) => {
                place.refuse("bad import: a ConstraintTemplate can import only data.lib and future.keywords")
            }
            _ if starts_with(path, &["data"]) => self.check_data(&path[1..], place),
            _ => Ok(()),
        }
    }
}
