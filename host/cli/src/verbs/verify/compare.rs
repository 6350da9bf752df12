//! How objects differ from what a case expects, whole or in part.

use anyhow::ensure;
use serde_json::Value;
use witgate_manifest::Manifest;

use crate::offline::describe;

/// Differences from an expected result that are listed.
const LISTED: usize = 10;

/// Objects are paired by identity, so their order does not matter.
pub(super) fn compare(expected: &[Manifest], actual: &[Value]) -> anyhow::Result<()> {
    let mut found = Vec::new();
    for wanted in expected.iter().map(|manifest| &*manifest.value) {
        let name = describe(wanted);
        match actual.iter().find(|object| describe(object) == name) {
            Some(object) => found.extend(differences(wanted, object).iter().map(|one| format!("{name}: {one}"))),
            None => found.push(format!("{name} is missing")),
        }
    }
    let unexpected =
        actual.iter().map(describe).filter(|name| !expected.iter().any(|one| describe(&one.value) == *name));
    found.extend(unexpected.map(|name| format!("{name} is not expected")));
    found.truncate(LISTED);
    ensure!(found.is_empty(), "\n{}", found.join("\n"));
    Ok(())
}

pub(super) fn differences(wanted: &Value, actual: &Value) -> Vec<String> {
    let changes = json_patch::diff(wanted, actual);
    let paths = changes.iter().take(LISTED).map(|change| change.path().as_str());
    paths.map(|path| mismatch(path, wanted.pointer(path), actual.pointer(path))).collect()
}

/// The first thing in `part` that `whole` lacks.
///
/// A map holds another if it holds each of its fields, and null stands for an absent one. A list holds another if it has
/// an item that holds each of the other's, but only an empty list holds an empty one.
pub(super) fn shortfall(part: &Value, whole: &Value) -> Option<String> {
    shortfall_at("", part, whole)
}

fn shortfall_at(path: &str, part: &Value, whole: &Value) -> Option<String> {
    match (part, whole) {
        (Value::Object(fields), Value::Object(_) | Value::Null) if !fields.is_empty() || whole.is_object() => {
            fields.iter().find_map(|(name, field)| shortfall_at(&format!("{path}/{name}"), field, &whole[name]))
        }
        (Value::Array(wanted), Value::Array(items)) if !wanted.is_empty() => {
            let lacking = wanted.iter().find(|own| items.iter().all(|item| shortfall(own, item).is_some()));
            lacking.map(|own| format!("{path} is {whole}, and should hold {own}"))
        }
        _ if part == whole => None,
        _ => Some(mismatch(path, Some(part).filter(|own| !own.is_null()), Some(whole).filter(|own| !own.is_null()))),
    }
}

fn mismatch(path: &str, wanted: Option<&Value>, actual: Option<&Value>) -> String {
    let shown = |value: Option<&Value>| value.map_or("nothing".into(), Value::to_string);
    format!("{path} is {}, and should be {}", shown(actual), shown(wanted))
}
