//! Semantic versions. OPA accepts some versions that the standard, and so regorus, refuses: `v1.2.3` and `01.2.3`.

use super::{Builtin, pure, truth};
use crate::value::Value;

pub(super) const BUILTINS: &[Builtin] = &[
    pure("semver.is_valid", 1, |_, [text, ..]| truth(Version::parse(text).is_some())),
    pure("semver.compare", 2, |_, [a, b, ..]| Value::small(Version::parse(a)?.cmp(&Version::parse(b)?) as i64)),
];

/// The fields are in their order of precedence.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Version<'a> {
    numbers: [i64; 3],
    is_release: bool,
    /// Numeric identifiers come before the others.
    prerelease: Vec<Result<i64, &'a str>>,
}

impl<'a> Version<'a> {
    fn parse(text: &'a Value) -> Option<Self> {
        let text = text.as_str()?;
        let text = text.strip_prefix('v').unwrap_or(text);
        let (text, build) = text.split_once('+').unwrap_or((text, ""));
        let (numbers, prerelease) = text.split_once('-').unwrap_or((text, ""));
        let is_identifier =
            |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        if ![prerelease, build].iter().all(|parts| parts.is_empty() || parts.split('.').all(is_identifier)) {
            return None;
        }
        Some(Self {
            numbers: numbers
                .split('.')
                .map(|number| number.parse().ok())
                .collect::<Option<Vec<_>>>()?
                .try_into()
                .ok()?,
            is_release: prerelease.is_empty(),
            prerelease: prerelease.split('.').map(|part| part.parse().map_err(|_| part)).collect(),
        })
    }
}
