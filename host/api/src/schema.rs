//! Checks JSON against a schema: a component's parameters, a Constraint, or one of the typed kinds.
//!
//! [`check`] follows JSON Schema. [`conform`] adds what the API server does to a custom resource, and [`decode`] does
//! that with a Rust type's own schema. Tenants supply schemas, so the work and the depth of a check are bounded.

use std::{
    any::TypeId,
    collections::BTreeMap,
    sync::{Arc, PoisonError, RwLock},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use witgate_semantics::schema::{Place, unknown_field, verdict};
pub use witgate_semantics::schema::{below, check, suggest};

use crate::resources::InvalidSpec;

const MOST_UNKNOWN_FIELDS: usize = 20;

/// Treats `value` as the API server treats a custom resource under strict validation: null fields are dropped, defaults
/// are filled in, and a field that the schema does not name is a fault.
pub fn conform(schema: &Value, value: &mut Value) -> Result<(), Vec<InvalidSpec>> {
    let mut faults = Vec::new();
    prune_and_default(schema, value, &Place::Root, &mut faults);
    faults.extend(check(schema, value).err().into_iter().flatten());
    verdict(faults)
}

/// As [`conform`], for a whole object. The schema describes what is beside `apiVersion`, `kind` and `metadata`. What
/// only servers write, `status` and `metadata.managedFields`, is dropped.
pub fn conform_resource(schema: &Value, value: &mut Value) -> Result<(), Vec<InvalidSpec>> {
    let Some(fields) = value.as_object_mut() else { return conform(schema, value) };
    fields.remove("status");
    let mut metadata = fields.remove("metadata").filter(|metadata| !metadata.is_null()).unwrap_or_else(|| json!({}));
    if let Some(metadata) = metadata.as_object_mut() {
        metadata.remove("managedFields");
    }
    let mut faults = below("metadata", conform(&schema_of::<ObjectMeta>(), &mut metadata).err().unwrap_or_default());
    let types = ["apiVersion", "kind"].map(|name| fields.remove_entry(name));
    faults.extend(conform(schema, value).err().into_iter().flatten());
    for (name, field) in types.into_iter().flatten().chain([("metadata".to_owned(), metadata)]) {
        value[name] = field;
    }
    verdict(faults)
}

/// Treats `value` as the API server treats what it has stored: a field that the schema does not name is dropped.
pub fn prune(schema: &Value, value: &mut Value) {
    prune_and_default(schema, value, &Place::Root, &mut Vec::new());
}

fn prune_and_default(schema: &Value, value: &mut Value, place: &Place, faults: &mut Vec<InvalidSpec>) {
    if !schema.is_object() {
        return;
    }
    if let Value::Array(items) = value {
        for (index, item) in items.iter_mut().enumerate() {
            prune_and_default(&schema["items"], item, &Place::Item(place, index), faults);
        }
    }
    let Value::Object(fields) = value else { return };
    let schema_for = |name: &str| schema["properties"].get(name).or_else(|| schema.get("additionalProperties"));
    fields.retain(|name, field| {
        !field.is_null() || schema_for(name).is_none_or(|inner| inner == true || inner["nullable"] == true)
    });
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        if !property["default"].is_null() && !fields.contains_key(name) {
            fields.insert(name.clone(), property["default"].clone());
        }
    }
    let is_map = schema["type"] == "object" || schema["type"][0] == "object";
    let closed = is_map && schema["x-kubernetes-preserve-unknown-fields"] != true;
    let embedded = |name: &str| {
        schema["x-kubernetes-embedded-resource"] == true && ["apiVersion", "kind", "metadata"].contains(&name)
    };
    fields.retain(|name, field| {
        match schema_for(name) {
            Some(inner) => prune_and_default(inner, field, &Place::Field(place, name), faults),
            None if closed && !embedded(name) => {
                if faults.len() < MOST_UNKNOWN_FIELDS {
                    faults.push(unknown_field(place, name, schema));
                }
                return false;
            }
            None => {}
        }
        true
    });
}

/// The schema of a type that is not recursive, with no references.
pub fn schema_of<T: JsonSchema + 'static>() -> Arc<Value> {
    static KNOWN: RwLock<BTreeMap<TypeId, Arc<Value>>> = RwLock::new(BTreeMap::new());
    if let Some(known) = KNOWN.read().unwrap_or_else(PoisonError::into_inner).get(&TypeId::of::<T>()) {
        return known.clone();
    }
    let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let schema = Arc::new(settings.into_generator().into_root_schema_for::<T>().to_value());
    KNOWN.write().unwrap_or_else(PoisonError::into_inner).insert(TypeId::of::<T>(), schema.clone());
    schema
}

/// Reads a `T` strictly, by the rules of [`conform`].
pub fn decode<T: JsonSchema + DeserializeOwned + 'static>(mut value: Value) -> Result<T, Vec<InvalidSpec>> {
    conform(&schema_of::<T>(), &mut value)?;
    deserialize(value)
}

/// As [`decode`], for a whole object, by the rules of [`conform_resource`].
pub fn decode_resource<T: JsonSchema + DeserializeOwned + 'static>(mut value: Value) -> Result<T, Vec<InvalidSpec>> {
    conform_resource(&schema_of::<T>(), &mut value)?;
    deserialize(value)
}

fn deserialize<T: DeserializeOwned>(value: Value) -> Result<T, Vec<InvalidSpec>> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let field = error.path().to_string();
        vec![InvalidSpec::new(field.trim_start_matches('.'), error.inner().to_string())]
    })
}

/// The schema of a label selector, for a CRD that is not derived from a Rust type.
pub fn label_selector_schema() -> Value {
    let text = json!({"type": "string"});
    let expression = json!({
        "type": "object",
        "required": ["key", "operator"],
        "properties": {"key": text, "operator": text, "values": {"type": "array", "items": text}},
    });
    json!({"type": "object", "properties": {
        "matchLabels": {"type": "object", "additionalProperties": text},
        "matchExpressions": {"type": "array", "items": expression},
    }})
}

#[cfg(test)]
mod tests;
