//! The `Suite` kind: gator's, with more fields for witgate's own kinds.

use std::path::PathBuf;

use anyhow::Context;
use regex::Regex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use witgate_api::schema::decode_resource;
use witgate_limits::Limits;
use witgate_manifest::{Depth, Site};

use super::assertion::Assertion;

const GROUP: &str = "test.gatekeeper.sh/";

#[derive(Deserialize, JsonSchema)]
pub(super) struct Suite {
    #[serde(default)]
    pub(super) skip: bool,
    #[serde(default)]
    pub(super) tests: Vec<Test>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Test {
    #[serde(default)]
    pub(super) name: String,
    template: Option<PathBuf>,
    constraint: Option<PathBuf>,
    expansion: Option<PathBuf>,
    policy: Option<PathBuf>,
    /// A component: a policy or a template.
    pub(super) module: Option<PathBuf>,
    pub(super) parameters: Option<Map<String, Value>>,
    #[serde(default)]
    pub(super) invalid: bool,
    #[serde(default)]
    pub(super) skip: bool,
    #[serde(default)]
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

/// The suites at `path`: a file, a directory, or `directory/...` for all below it.
pub(super) fn find(path: PathBuf, limits: &Limits) -> anyhow::Result<Vec<(Suite, Site)>> {
    let (path, depth) = match path.parent().filter(|_| path.ends_with("...")) {
        Some(parent) if parent.as_os_str().is_empty() => (".".into(), Depth::All),
        Some(parent) => (parent.to_owned(), Depth::All),
        None => (path, Depth::Top),
    };
    let is_suite = |document: &Value| {
        let in_group = document["apiVersion"].as_str().is_some_and(|version| version.starts_with(GROUP));
        in_group || document["kind"] == "Suite" && document.get("tests").is_some()
    };
    let mut suites = Vec::new();
    for found in witgate_manifest::find(&[path], depth)?.iter().filter(|found| !found.is_component()) {
        let file = found.read(limits)?;
        // The other files need not even be YAML: they may be a chart's templates.
        if !file.text().contains("Suite") && !file.text().contains(GROUP) {
            continue;
        }
        for manifest in file.manifests_where(is_suite)?.objects {
            if !manifest.api_version().starts_with(GROUP) || manifest.kind() != "Suite" {
                return Err(manifest.site.error("apiVersion", format!("expected a Suite of {GROUP}v1alpha1")).into());
            }
            let suite =
                decode_resource(Value::clone(&manifest.value)).map_err(|faults| manifest.site.invalid(faults))?;
            suites.push((suite, manifest.site));
        }
    }
    Ok(suites)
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
        self.assertions.iter().any(|assertion| assertion.names(failure))
    }
}

/// As in Go, a brace that is not part of a repetition stands for itself. Messages are full of them.
pub(super) fn regex(pattern: &str) -> anyhow::Result<Regex> {
    let is_count = |inside: &str| {
        let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        inside
            .split_once(',')
            .map_or(is_number(inside), |(least, most)| is_number(least) && (most.is_empty() || is_number(most)))
    };
    let (mut translated, mut rest) = (String::new(), pattern);
    while let Some(first) = rest.chars().next() {
        let taken = match (first, rest[first.len_utf8()..].chars().next()) {
            ('\\', Some('Q')) => {
                let (literal, after) = rest[2..].split_once(r"\E").unwrap_or((&rest[2..], ""));
                translated.push_str(&regex::escape(literal));
                rest = after;
                continue;
            }
            // Not word boundaries, as they would be here.
            ('\\', Some('<' | '>')) => {
                rest = &rest[1..];
                1
            }
            ('\\', Some('p' | 'P' | 'x')) if rest[2..].starts_with('{') => rest.find('}').map_or(2, |end| end + 1),
            ('\\', Some(escaped)) => 1 + escaped.len_utf8(),
            ('{', _) if !rest[1..].split_once('}').is_some_and(|(inside, _)| is_count(inside)) => {
                translated.push('\\');
                1
            }
            _ => first.len_utf8(),
        };
        translated.push_str(&rest[..taken]);
        rest = &rest[taken..];
    }
    Regex::new(&translated).with_context(|| format!("{pattern:?} is not a regular expression"))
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
