//! Semantic versions.

use std::num::IntErrorKind;

use cel::{
    Env,
    common::types::{CelBool, CelString},
};
use semver::{BuildMetadata, Version};

use super::Declared;

/// Without its build metadata, which has no bearing on order or equality.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Semver(Version);

opaque!(Semver, "kubernetes.Semver");

pub(super) fn declare(environment: &mut Env) -> Declared {
    const MALFORMED: &str = "the text is not a semantic version";
    overloads! { environment;
        function "semver" => |text: CelString| parse(text, false).ok_or(MALFORMED)?;
        function "semver" => |text: CelString, lenient: CelBool| parse(text, *lenient.inner()).ok_or(MALFORMED)?;
        function "isSemver" => |text: CelString| parse(text, false).is_some();
        function "isSemver" => |text: CelString, lenient: CelBool| parse(text, *lenient.inner()).is_some();
        method "major" => |version: Semver| version.0.major as i64;
        method "minor" => |version: Semver| version.0.minor as i64;
        method "patch" => |version: Semver| version.0.patch as i64;
    }
    comparisons!(environment, Semver);
    Ok(())
}

fn parse(text: &str, lenient: bool) -> Option<Semver> {
    let version = if lenient { Version::parse(&normalize(text)?) } else { Version::parse(text) };
    let version = version.ok()?;
    let is_too_large = |part: &str| part.parse::<u64>().is_err_and(|error| *error.kind() == IntErrorKind::PosOverflow);
    let mut numbers = version.pre.split('.').filter(|part| part.bytes().all(|byte| byte.is_ascii_digit()));
    (!numbers.any(is_too_large)).then_some(Semver(Version { build: BuildMetadata::EMPTY, ..version }))
}

/// Drops a leading `v` and leading zeros, and fills in a missing minor and patch number.
fn normalize(text: &str) -> Option<String> {
    let number = |part: &str| match part.trim_start_matches('0') {
        _ if part.len() <= 1 => part.to_owned(),
        rest if rest.starts_with(|c: char| c.is_ascii_digit()) => rest.to_owned(),
        rest => format!("0{rest}"),
    };
    let mut parts: Vec<String> = text.strip_prefix('v').unwrap_or(text).splitn(3, '.').map(number).collect();
    if parts.len() < 3 && parts.last()?.contains(['+', '-']) {
        return None;
    }
    parts.resize(3, "0".to_owned());
    Some(parts.join("."))
}
