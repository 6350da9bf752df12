//! The API server reads its own kinds into Go structs, and so loses what is null, empty or zero.

use serde_json::Value;

use super::quantity;

/// Their keys are users', and an empty value is a value.
const TEXT_MAPS: &[&str] = &[
    "labels",
    "annotations",
    "matchLabels",
    "nodeSelector",
    "data",
    "stringData",
    "binaryData",
    "volumeAttributes",
    "options",
];
const QUANTITY_MAPS: &[&str] = &[
    "limits",
    "requests",
    "overhead",
    "podFixed",
    "capacity",
    "hard",
    "max",
    "min",
    "default",
    "defaultRequest",
    "maxLimitRequestRatio",
];
const QUANTITIES: &[&str] = &["sizeLimit", "divisor"];
/// Most other booleans and numbers are pointers, for which zero differs from absent.
const ABSENT_IF_ZERO: &[&str] = &[
    "hostNetwork",
    "hostPID",
    "hostIPC",
    "stdin",
    "stdinOnce",
    "tty",
    "readOnly",
    "hostPort",
    "nodePort",
    "targetPort",
    "paused",
    "initialDelaySeconds",
    "timeoutSeconds",
    "periodSeconds",
    "successThreshold",
    "failureThreshold",
    "minReadySeconds",
    "publishNotReadyAddresses",
];
const PRESENT_IF_EMPTY: &[&str] = &["storageClassName", "ingressClassName", "runtimeClassName"];

pub(super) fn decode(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(decode),
        Value::Object(fields) => fields.retain(|name, field| decode_field(name, field)),
        _ => {}
    }
}

/// Whether the field stays.
fn decode_field(name: &str, field: &mut Value) -> bool {
    let is_among = |names: &[&str]| names.contains(&name);
    match field {
        Value::Null => false,
        Value::Object(map) if is_among(TEXT_MAPS) => {
            map.values_mut().filter(|value| value.is_null()).for_each(|value| *value = "".into());
            !map.is_empty()
        }
        Value::Object(map) if is_among(QUANTITY_MAPS) => {
            map.retain(|_, amount| !amount.is_null());
            map.values_mut().for_each(quantity::normalise);
            !map.is_empty()
        }
        // Here `readOnly` is a pointer.
        Value::Object(source) if name == "csi" && source.get("volumeHandle").is_none() => {
            source.retain(|name, field| name == "readOnly" && !field.is_null() || decode_field(name, field));
            true
        }
        Value::String(_) | Value::Number(_) if is_among(QUANTITIES) => {
            quantity::normalise(field);
            true
        }
        Value::String(text) => !text.is_empty() || is_among(PRESENT_IF_EMPTY),
        Value::Bool(_) | Value::Number(_) => !((*field == false || *field == 0) && is_among(ABSENT_IF_ZERO)),
        Value::Array(_) | Value::Object(_) => {
            decode(field);
            field.as_array().is_none_or(|items| !items.is_empty())
        }
    }
}
