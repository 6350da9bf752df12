//! The schema of a template's parameters, made fit for a CRD.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::JSONSchemaProps;
use serde::Deserialize;
use serde_json::{Value, json};
use witgate_api::schema::{below, suggest};

use super::{Faults, refuse};

const KEEPS_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";
const TYPES: [&str; 6] = ["array", "boolean", "integer", "number", "object", "string"];

/// A legacy schema accepts whatever it does not mention. Any other must be structural. Without a schema, Constraints
/// have no parameters. Faults are relative to the schema.
pub(crate) fn schema(given: Option<Value>, legacy: bool) -> Result<Option<Value>, Faults> {
    let Some(mut schema) = given.or_else(|| legacy.then(|| json!({}))) else { return Ok(None) };
    make_structural(&mut schema, legacy)?;
    // The typed form checks the values of the keywords, and drops unknown keywords.
    let typed = JSONSchemaProps::deserialize(schema).or_else(|error| refuse("", error.to_string()))?;
    Ok(Some(json!(typed)))
}

fn make_structural(node: &mut Value, legacy: bool) -> Result<(), Faults> {
    let Some(keywords) = node.as_object_mut() else { return refuse("", "expected a schema, such as {type: string}") };
    keywords.retain(|_, value| !value.is_null());
    // Early examples had `items: string`, which Gatekeeper reads as no schema.
    if keywords.get("items").is_some_and(|items| !items.is_object() && !items.is_array()) {
        keywords.remove("items");
    }
    match node["type"].as_str() {
        None | Some("object") if legacy => node[KEEPS_UNKNOWN] = true.into(),
        Some("array") if legacy && node["items"].is_null() => node["items"] = json!({}),
        _ => {}
    }
    check_structural(node)?;
    for (name, property) in node.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten() {
        if property.is_null() {
            *property = json!({});
        }
        make_structural(property, legacy).map_err(|faults| below(&format!("properties.{name}"), faults))?;
    }
    for keyword in ["items", "additionalProperties"] {
        if let Some(inner) = node.get_mut(keyword).filter(|inner| !inner.is_boolean()) {
            make_structural(inner, legacy).map_err(|faults| below(keyword, faults))?;
        }
    }
    Ok(())
}

fn check_structural(node: &Value) -> Result<(), Faults> {
    let has_properties = node["properties"].as_object().is_some_and(|properties| !properties.is_empty());
    match node["type"].as_str() {
        None if node[KEEPS_UNKNOWN] != true && node["x-kubernetes-int-or-string"] != true => {
            let problem = format!("is required, unless {KEEPS_UNKNOWN} or the template's legacySchema is true");
            return refuse("type", problem);
        }
        Some(name) if !TYPES.contains(&name) => return refuse("type", format!("unknown type{}", suggest(name, TYPES))),
        Some("array") if node["items"].is_null() => return refuse("items", "is required for an array, as a schema"),
        _ => {}
    }
    if has_properties && node.get("additionalProperties").is_some_and(|others| others != true) {
        return refuse("additionalProperties", "a CRD cannot have it beside properties");
    }
    let unsupported = ["$ref", "definitions", "dependencies", "patternProperties", "additionalItems", "uniqueItems"];
    match unsupported.into_iter().find(|keyword| node.get(keyword).is_some_and(|value| value != false)) {
        Some(keyword) => refuse(keyword, "a CRD's schema cannot use it"),
        None => Ok(()),
    }
}
