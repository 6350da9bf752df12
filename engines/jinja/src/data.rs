//! Between JSON and the interpreter's values.

use minijinja::{
    Error, ErrorKind, Value,
    value::{Serde, ValueKind},
};
use serde_json::{Map, Value as Json};
use witgate_yaml::MAX_DEPTH;

use crate::invalid;

pub(crate) fn from_json(json: &Json) -> Value {
    Value::from(Serde(json))
}

/// A Kubernetes object. Its labels and annotations are always there, so that a template can ask for any of them.
pub(crate) fn object(json: &str) -> serde_json::Result<Value> {
    let mut object: Json = serde_json::from_str(json)?;
    if let Some(Json::Object(metadata)) = object.get_mut("metadata") {
        for field in ["labels", "annotations"] {
            let map = metadata.entry(field).or_insert(Json::Null);
            if map.is_null() {
                *map = Map::new().into();
            }
        }
    }
    Ok(from_json(&object))
}

/// Unlike serialising, this refuses what is undefined and what JSON cannot hold.
pub(crate) fn to_json(value: &Value) -> Result<Json, Error> {
    convert(value, 0)
}

/// A value as it is printed within a string.
pub(crate) fn to_text(value: &Value) -> Result<String, Error> {
    Ok(match to_json(value)? {
        Json::String(text) => text,
        other => other.to_string(),
    })
}

fn convert(value: &Value, depth: usize) -> Result<Json, Error> {
    if depth > MAX_DEPTH {
        return Err(invalid(format!("a value is nested deeper than the limit of {MAX_DEPTH} levels")));
    }
    match value.kind() {
        ValueKind::Undefined => Err(ErrorKind::UndefinedError.into()),
        ValueKind::None => Ok(Json::Null),
        ValueKind::Bool => Ok(value.is_true().into()),
        ValueKind::String => Ok(value.as_str().into()),
        // As in YAML, `4 / 2` is the integer 2.
        ValueKind::Number => match witgate_yaml::resolve_plain(&value.to_string()) {
            Ok(number @ Json::Number(_)) => Ok(number),
            _ => Err(invalid("a number is not finite")),
        },
        ValueKind::Seq | ValueKind::Iterable => {
            value.try_iter()?.checked().map(|item| convert(&item?, depth + 1)).collect()
        }
        ValueKind::Map => {
            let entry = |key: Value| {
                let name = match convert(&key, depth + 1)? {
                    Json::String(name) => name,
                    other => other.to_string(),
                };
                Ok((name, convert(&value.get_item(&key)?, depth + 1)?))
            };
            value.try_iter()?.map(entry).collect::<Result<Map<_, _>, _>>().map(Json::Object)
        }
        kind => Err(invalid(format!("cannot print a value of type {kind}"))),
    }
}
