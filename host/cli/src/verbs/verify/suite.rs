//! The `Suite` kind: gator's, with more fields for witgate's own kinds.

use std::path::PathBuf;

use anyhow::{Context, bail};
use regex::Regex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use witgate_api::schema::{decode_resource, schema_of};
use witgate_gatekeeper::translate::drop_unknown_fields;
use witgate_limits::Limits;
use witgate_manifest::{Depth, Site, has_extension};
use witgate_semantics::kubernetes::items;

use super::assertion::Assertion;
use crate::formats::FORMATS;

const GROUP: &str = "test.gatekeeper.sh/";
/// The fields without which a suite checks less, and which are therefore refused in the wrong place.
const CHECK_FIELDS: &str = "assertions cases containing expansion invalid inventory message mutated object parameters \
    patch rendered result tests violations";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Suite {
    pub(super) skip: bool,
    pub(super) tests: Vec<Test>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Test {
    pub(super) name: String,
    template: Option<PathBuf>,
    constraint: Option<PathBuf>,
    expansion: Option<PathBuf>,
    policy: Option<PathBuf>,
    /// A policy or a template: a project, a source file or a component.
    pub(super) module: Option<PathBuf>,
    /// In place of `module`, the name of one in the library.
    pub(super) library: Option<String>,
    pub(super) parameters: Option<Map<String, Value>>,
    pub(super) invalid: bool,
    pub(super) skip: bool,
    pub(super) cases: Vec<Case>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Case {
    #[serde(default)]
    pub(super) name: String,
    /// A path, or the object itself. So is each item of the inventory.
    pub(super) object: Option<Value>,
    #[serde(default)]
    pub(super) inventory: Vec<Value>,
    #[serde(default)]
    pub(super) skip: bool,
    #[serde(default)]
    pub(super) assertions: Vec<Assertion>,
    /// The object once it is mutated, or the objects that templates render for it.
    pub(super) result: Option<PathBuf>,
}

/// Takes `/...` off the end of a path.
pub(super) fn split_depth(path: PathBuf) -> (PathBuf, Depth) {
    match path.parent().filter(|_| path.ends_with("...")) {
        Some(parent) if parent.as_os_str().is_empty() => (".".into(), Depth::All),
        Some(parent) => (parent.to_owned(), Depth::All),
        None => (path, Depth::Top),
    }
}

/// The suites at `path`: a file, a directory, or `directory/...` for all below it.
pub(super) fn find(path: PathBuf, limits: &Limits) -> anyhow::Result<Vec<(Suite, Site)>> {
    let (path, depth) = split_depth(path);
    let mut suites = Vec::new();
    for found in witgate_manifest::find(&[path], depth)?.iter().filter(|found| !found.is_component()) {
        let file = found.read(limits)?;
        // The other files need not even be YAML: they may be a chart's templates.
        if !file.text().contains("Suite") && !file.text().contains(GROUP) || has_extension(&found.path, &["rego"]) {
            continue;
        }
        let manifests = file.manifests_where(&FORMATS, holds_suite)?.objects;
        for manifest in manifests.into_iter().filter(|manifest| holds_suite(&manifest.value)) {
            if !manifest.api_version().starts_with(GROUP) || manifest.kind() != "Suite" {
                bail!(manifest.site.error("apiVersion", format!("expected a Suite of {GROUP}v1alpha1")));
            }
            if let Some(field) = blank_assertion(&manifest.value) {
                bail!(manifest.site.error(&field, format!("{field}: has no value, and so asserts nothing")));
            }
            let mut written = Value::clone(&manifest.value);
            for warning in drop_unknown_fields(&schema_of::<Suite>(), &mut written, CHECK_FIELDS) {
                crate::offline::warn(&manifest.site.invalid([warning]));
            }
            let suite = decode_resource(written).map_err(|faults| manifest.site.invalid(faults))?;
            suites.push((suite, manifest.site));
        }
    }
    Ok(suites)
}

/// Decoding takes a null for an absent field. Only `violations` and `message` may be null, as for gator.
fn blank_assertion(suite: &Value) -> Option<String> {
    for (test_index, test) in items(&suite["tests"]).enumerate() {
        for (case_index, case) in items(&test["cases"]).enumerate() {
            for (index, assertion) in items(&case["assertions"]).enumerate() {
                let is_blank = |field: &&str| assertion.get(field).is_some_and(Value::is_null);
                if let Some(field) = ["patch", "mutated", "rendered", "containing"].into_iter().find(is_blank) {
                    return Some(format!("tests[{test_index}].cases[{case_index}].assertions[{index}].{field}"));
                }
            }
        }
    }
    None
}

/// Whether it is meant as a suite, or is a list with one.
fn holds_suite(document: &Value) -> bool {
    match document.as_array().or(document["items"].as_array()) {
        Some(items) => items.iter().any(holds_suite),
        None if document["apiVersion"].as_str().is_some_and(|version| version.starts_with(GROUP)) => true,
        None => document["kind"] == "Suite" && document.get("tests").is_some(),
    }
}

impl Test {
    /// The files that are under test, each with its field.
    pub(super) fn files(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let Self { template, constraint, expansion, policy, .. } = self;
        let fields = [("template", template), ("constraint", constraint), ("expansion", expansion), ("policy", policy)];
        fields.into_iter().filter_map(|(field, path)| Some((field, path.as_ref().filter(|path| *path != "")?)))
    }
}

impl Case {
    /// Whether an assertion asks for this failure by its message.
    pub(super) fn expects(&self, failure: &str) -> bool {
        let mut patterns = self.assertions.iter().filter_map(|assertion| assertion.pattern().ok()?);
        patterns.any(|pattern| pattern.is_match(failure))
    }
}

/// Compiles a pattern in Go's syntax, as gator does.
pub(super) fn regex(pattern: &str) -> anyhow::Result<Regex> {
    let compile = || anyhow::Ok(Regex::new(&witgate_go_regex::translate(pattern)?)?);
    compile().with_context(|| format!("{pattern:?} is not a regular expression"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn patterns_are_read_as_go_reads_them() {
        let cases = [
            (r#"labels: {"owner"}"#, r#"labels: {"owner"}"#),
            (r"^a{2}b{1,}\{c}$", "aab{c}"),
            (r"container \<a\>", "container <a>"),
            (r"^\Q[a]\E\p{Lu}$", "[a]É"),
        ];
        for (pattern, text) in cases {
            assert!(super::regex(pattern).unwrap().is_match(text), "{pattern}");
        }
        assert!(super::regex("(").unwrap_err().to_string().contains("not a regular expression"));
    }
}
