//! The CRD that a ConstraintTemplate stands for.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::JSONSchemaProps;
use serde::Deserialize;
use serde_json::{Value, json};
use witgate_api::{
    columns::{self, Column},
    schema::{below, label_selector_schema, suggest},
};

use super::{ConstraintTemplate, Faults, refuse};
use crate::{definitions::name_for, kinds::CONSTRAINTS};

const KEEPS_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";
const TYPES: [&str; 6] = ["array", "boolean", "integer", "number", "object", "string"];

impl ConstraintTemplate {
    /// The `metadata` and `spec` of the CRD of its Constraints.
    pub fn crd(&self) -> Value {
        let column = |name, type_, path, description: &str| Column {
            description: Some(description.to_owned()),
            ..columns::column(name, type_, path)
        };
        let columns = [
            column("enforcement-action", "string", ".spec.enforcementAction", "What a violation leads to"),
            column("total-violations", "integer", ".status.totalViolations", "Violations found by the last audit"),
        ];
        let mut crd = CONSTRAINTS.crd("Cluster", &columns, |_| self.schema.clone());
        crd["metadata"] = json!({"name": name_for(&self.name), "labels": self.labels});
        crd["metadata"]["labels"]["gatekeeper.sh/constraint"] = json!("yes");
        crd["spec"]["names"] = json!({
            "kind": self.kind,
            "listKind": format!("{}List", self.kind),
            "plural": self.name,
            "singular": self.name,
            "categories": ["constraint", "constraints"],
        });
        if !self.short_names.is_empty() {
            crd["spec"]["names"]["shortNames"] = json!(self.short_names);
        }
        crd
    }
}

/// The schema of a whole Constraint. Without a schema of `parameters` it takes none, unless the template is `legacy`.
pub(super) fn schema(parameters: Option<Value>, legacy: bool) -> Result<Value, Faults> {
    let points = list(object(json!({"name": string()})));
    let mut spec = json!({
        "match": match_schema(),
        "enforcementAction": {"type": "string", "default": "deny"},
        "scopedEnforcementActions": list(object(json!({"action": string(), "enforcementPoints": points}))),
    });
    if let Some(parameters) = parameters.or_else(|| legacy.then(|| json!({}))) {
        spec["parameters"] = parameters_schema(parameters, legacy)?;
    }
    Ok(object(json!({
        "metadata": object(json!({"name": {"type": "string", "maxLength": 63}})),
        "spec": object(spec),
        "status": {"x-kubernetes-preserve-unknown-fields": true},
    })))
}

/// The schema of `spec.match`, which Constraints and mutators share.
pub(super) fn match_schema() -> Value {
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

fn string() -> Value {
    json!({"type": "string"})
}

fn list(items: Value) -> Value {
    json!({"type": "array", "items": items})
}

fn object(properties: Value) -> Value {
    json!({"type": "object", "properties": properties})
}

/// A legacy schema accepts whatever it does not mention. Any other must be structural. Faults are relative to the schema.
fn parameters_schema(mut schema: Value, legacy: bool) -> Result<Value, Faults> {
    make_structural(&mut schema, legacy)?;
    // The typed form checks the values of the keywords, and drops unknown keywords.
    let typed = JSONSchemaProps::deserialize(schema).or_else(|error| refuse("", error.to_string()))?;
    Ok(json!(typed))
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
