//! `spec.match`, which Constraints and mutators share.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::{Value, json};
use witgate_api::{
    resources::Match,
    schema::{below, conform, label_selector_schema},
};

use super::{
    Faults,
    crd::{list, object, string},
    refuse,
};

pub(crate) fn schema() -> Value {
    let glob = || json!({"type": "string", "pattern": r"^\*?[-:a-z0-9]*\*?$"});
    object(json!({
        "kinds": list(object(json!({"apiGroups": list(string()), "kinds": list(string())}))),
        "scope": string(),
        "namespaces": list(glob()),
        "excludedNamespaces": list(glob()),
        "labelSelector": label_selector_schema(),
        "namespaceSelector": label_selector_schema(),
        "name": glob(),
        "source": {"type": "string", "enum": ["All", "Generated", "Original"]},
    }))
}

/// As [`read`], for a `spec.match` that has not been checked against the schema.
pub(crate) fn check_and_read(given: Option<Value>) -> Result<Match, Faults> {
    static SCHEMA: LazyLock<Value> = LazyLock::new(schema);
    let Some(mut given) = given else { return Ok(Match::default()) };
    conform(&SCHEMA, &mut given).map_err(|faults| below("spec.match", faults))?;
    read(given)
}

/// The match without the fields that cannot be read, so it matches more.
pub(crate) fn readable_part(given: &Value) -> Match {
    let mut fields = given.as_object().cloned().unwrap_or_default();
    fields.retain(|name, value| read(json!({name: value})).is_ok());
    read(fields.into()).unwrap_or_default()
}

pub(crate) fn read(mut given: Value) -> Result<Match, Faults> {
    let Some(fields) = given.as_object_mut() else { return Ok(Match::default()) };
    // To Gatekeeper, an empty name and any other scope match everything.
    fields.retain(|name, value| match name.as_str() {
        "scope" => value == "Cluster" || value == "Namespaced",
        _ => value != "",
    });
    Match::deserialize(given).or_else(|error| refuse("spec.match", error.to_string()))
}
