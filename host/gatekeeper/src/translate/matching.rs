//! `spec.match`, which Constraints and mutators share.

use std::sync::LazyLock;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    JSON, JSONSchemaProps, JSONSchemaPropsOrBool,
};
use serde::Deserialize;
use serde_json::{Value, json};
use witgate_api::{
    resources::Match,
    schema::{below, conform},
};

use crate::translate::{
    Faults,
    crd::{list, object, string},
    refuse,
};

pub(crate) fn schema() -> JSONSchemaProps {
    let glob = || JSONSchemaProps { pattern: Some(r"^\*?[-:a-z0-9]*\*?$".to_owned()), ..string() };
    let requirement = JSONSchemaProps {
        required: Some(vec!["key".to_owned(), "operator".to_owned()]),
        ..object([("key", string()), ("operator", string()), ("values", list(string()))])
    };
    let labels = JSONSchemaProps {
        additional_properties: Some(JSONSchemaPropsOrBool::Schema(string().into())),
        properties: None,
        ..object([])
    };
    let selector = object([("matchExpressions", list(requirement)), ("matchLabels", labels)]);
    let sources = ["All", "Generated", "Original"].map(|source| JSON(source.into()));
    object([
        ("kinds", list(object([("apiGroups", list(string())), ("kinds", list(string()))]))),
        ("scope", string()),
        ("namespaces", list(glob())),
        ("excludedNamespaces", list(glob())),
        ("labelSelector", selector.clone()),
        ("namespaceSelector", selector),
        ("name", glob()),
        ("source", JSONSchemaProps { enum_: Some(sources.into()), ..string() }),
    ])
}

/// As [`read`], for a `spec.match` that has not been checked against the schema.
pub(crate) fn check_and_read(given: Option<Value>) -> Result<Match, Faults> {
    static SCHEMA: LazyLock<Value> = LazyLock::new(|| json!(schema()));
    let Some(mut given) = given else { return Ok(Match::default()) };
    conform(&SCHEMA, &mut given).map_err(|faults| below("spec.match", faults))?;
    read(given)
}

/// Without the fields that cannot be read, and so matching more.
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
