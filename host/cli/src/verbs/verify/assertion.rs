//! What a case asserts of the messages, the mutated object and the rendered objects.

use anyhow::{Context, bail, ensure};
use json_patch::Patch;
use regex::Regex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use witgate_manifest::Manifest;

use super::suite::regex;
use crate::offline::describe;

/// How many differences from an expected result are listed.
const LISTED: usize = 10;

/// All fields that are set must hold. With none, it asks for a violation.
#[derive(Deserialize, JsonSchema)]
pub(super) struct Assertion {
    violations: Option<Value>,
    message: Option<String>,
    patch: Option<Value>,
    mutated: Option<Value>,
    rendered: Option<Value>,
    containing: Option<Value>,
}

/// What came of a case.
pub(super) struct Observed<'a> {
    pub(super) messages: &'a [String],
    pub(super) original: &'a Value,
    pub(super) mutated: &'a Value,
    pub(super) rendered: &'a [Value],
}

impl Assertion {
    pub(super) fn is_about_mutation(&self) -> bool {
        self.patch.is_some() || self.mutated.is_some()
    }

    pub(super) fn is_about_rendering(&self) -> bool {
        self.rendered.is_some() || self.containing.is_some()
    }

    pub(super) fn check(&self, observed: &Observed) -> anyhow::Result<()> {
        let is_about_objects = self.is_about_mutation() || self.is_about_rendering();
        if self.violations.is_some() || self.message.is_some() || !is_about_objects {
            self.check_messages(observed.messages)?;
        }
        if let Some(wanted) = &self.patch {
            check_patch(wanted, observed)?;
        }
        if let Some(cause) = part("mutated", &self.mutated)?.and_then(|part| first_missing("", part, observed.mutated))
        {
            bail!("in the mutated object, {cause}");
        }
        if self.is_about_rendering() { self.check_rendered(observed.rendered) } else { Ok(()) }
    }

    fn check_messages(&self, messages: &[String]) -> anyhow::Result<()> {
        let pattern = self.pattern()?;
        let count =
            messages.iter().filter(|message| pattern.as_ref().is_none_or(|regex| regex.is_match(message))).count();
        let Some(wanted) = unmet("violations", &self.violations, count)? else { return Ok(()) };
        let containing = self.message.as_ref().map(|message| format!(" containing {message:?}")).unwrap_or_default();
        bail!(
            "unexpected number of violations: got {count} violations{containing} but want {wanted}: got messages [{}]",
            messages.join(" ")
        )
    }

    fn check_rendered(&self, objects: &[Value]) -> anyhow::Result<()> {
        let part = part("containing", &self.containing)?;
        let causes: Vec<_> =
            objects.iter().map(|object| part.and_then(|part| first_missing("", part, object))).collect();
        let count = causes.iter().filter(|cause| cause.is_none()).count();
        let Some(wanted) = unmet("rendered", &self.rendered, count)? else { return Ok(()) };
        let containing = part.map(|part| format!(" containing {part}")).unwrap_or_default();
        let listed = objects.iter().zip(causes).map(|(object, cause)| {
            format!("\n{}{}", describe(object), cause.map(|cause| format!(": {cause}")).unwrap_or_default())
        });
        bail!("got {count} rendered objects{containing} but want {wanted}{}", listed.collect::<String>())
    }

    pub(super) fn pattern(&self) -> anyhow::Result<Option<Regex>> {
        self.message.as_deref().map(regex).transpose()
    }
}

/// Different patches can have the same effect, so patches are compared by what they make of the object.
fn check_patch(wanted: &Value, Observed { original, mutated, .. }: &Observed) -> anyhow::Result<()> {
    let actual = json_patch::diff(original, mutated);
    match yes_or_no(wanted) {
        Some(true) => ensure!(!actual.is_empty(), "got no patch but want one"),
        Some(false) => ensure!(actual.is_empty(), "got the patch {actual} but want none"),
        None => {
            let patch = Patch::deserialize(wanted).context("patch must be yes, no or a JSON Patch")?;
            let mut expected = Value::clone(original);
            json_patch::patch(&mut expected, &patch).context("the assertion's patch does not apply to the object")?;
            let differences = differences(&expected, mutated);
            ensure!(differences.is_empty(), "got the patch {actual}\n{}", differences.join("\n"));
        }
    }
    Ok(())
}

/// An empty map is a part of anything, and so asserts nothing.
fn part<'a>(field: &str, given: &'a Option<Value>) -> anyhow::Result<Option<&'a Value>> {
    let has_fields = |part: &Value| part.as_object().is_some_and(|fields| !fields.is_empty());
    ensure!(given.iter().all(has_fields), "{field} must be a map with some of an object's fields");
    Ok(given.as_ref())
}

/// What is `wanted` in words, unless `count` meets it.
fn unmet(field: &str, wanted: &Option<Value>, count: usize) -> anyhow::Result<Option<String>> {
    let wanted = wanted.as_ref().unwrap_or(&Value::Bool(true));
    Ok(match yes_or_no(wanted) {
        Some(true) => (count == 0).then(|| "at least 1".to_owned()),
        Some(false) => (count > 0).then(|| "none".to_owned()),
        None => {
            let exact = wanted.as_u64().with_context(|| format!("{field} must be yes, no or a count, not {wanted}"))?;
            (count as u64 != exact).then(|| format!("exactly {exact}"))
        }
    })
}

/// YAML reads an unquoted `yes` or `no` as a boolean.
fn yes_or_no(value: &Value) -> Option<bool> {
    value.as_bool().or((value == "yes").then_some(true)).or((value == "no").then_some(false))
}

/// Objects are paired by identity, so their order does not matter.
pub(super) fn compare(expected: &[Manifest], actual: &[Value]) -> anyhow::Result<()> {
    let mut found = Vec::new();
    for wanted in expected.iter().map(|manifest| &*manifest.value) {
        let name = describe(wanted);
        match actual.iter().find(|object| describe(object) == name) {
            Some(object) => found.extend(differences(wanted, object).iter().map(|change| format!("{name}: {change}"))),
            None => found.push(format!("{name} is missing")),
        }
    }
    let unexpected =
        actual.iter().map(describe).filter(|name| !expected.iter().any(|wanted| describe(&wanted.value) == *name));
    found.extend(unexpected.map(|name| format!("{name} is not expected")));
    found.truncate(LISTED);
    ensure!(found.is_empty(), "\n{}", found.join("\n"));
    Ok(())
}

fn differences(wanted: &Value, actual: &Value) -> Vec<String> {
    let changes = json_patch::diff(wanted, actual);
    let paths = changes.iter().take(LISTED).map(|change| change.path().as_str());
    paths.map(|path| mismatch(path, wanted.pointer(path), actual.pointer(path))).collect()
}

/// The first thing in `part` that `whole` lacks.
///
/// A map holds another if it holds each of its fields, and null stands for an absent one. A list holds another if it has
/// an item that holds each of the other's, but only an empty list holds an empty one.
fn first_missing(path: &str, part: &Value, whole: &Value) -> Option<String> {
    match (part, whole) {
        (Value::Object(fields), Value::Object(_) | Value::Null) if !fields.is_empty() || whole.is_object() => {
            fields.iter().find_map(|(name, field)| first_missing(&format!("{path}/{name}"), field, &whole[name]))
        }
        (Value::Array(wanted), Value::Array(items)) if !wanted.is_empty() => {
            let lacking =
                wanted.iter().find(|wanted| items.iter().all(|item| first_missing("", wanted, item).is_some()));
            lacking.map(|item| format!("{path} is {whole}, and should hold {item}"))
        }
        _ if part == whole => None,
        _ => Some(mismatch(path, (!part.is_null()).then_some(part), (!whole.is_null()).then_some(whole))),
    }
}

fn mismatch(path: &str, wanted: Option<&Value>, actual: Option<&Value>) -> String {
    let shown = |value: Option<&Value>| value.map_or("nothing".into(), Value::to_string);
    format!("{path} is {}, and should be {}", shown(actual), shown(wanted))
}
