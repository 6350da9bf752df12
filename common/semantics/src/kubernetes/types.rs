//! The types of the built-in kinds, and whether a value fits a type.

use std::{
    collections::BTreeMap,
    sync::{LazyLock, OnceLock},
};

use serde_json::Value;

use super::{QuantityParts, openapi::Type};

/// A line for each kind and each named type: its name, a space, and its JSON. `make generate` writes it.
const TABLE: &str = include_str!("types.txt");

/// What [`check`] makes of a field that the type lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnknownFields {
    Fail,
    /// The cluster may be newer than the table.
    Pass,
}

/// None if the kind is not built in.
pub fn of_kind(api_version: &str, kind: &str) -> Option<&'static Type> {
    named(&[api_version, "/", kind].concat())
}

/// Each line of the table is parsed when it is first needed.
fn named(name: &str) -> Option<&'static Type> {
    type Line = (&'static str, OnceLock<Option<Type>>);
    static LINES: LazyLock<BTreeMap<&str, Line>> = LazyLock::new(|| {
        let lines = TABLE.lines().filter_map(|line| line.split_once(' '));
        lines.map(|(name, json)| (name, (json, OnceLock::new()))).collect()
    });
    let (json, parsed) = LINES.get(name)?;
    parsed.get_or_init(|| serde_json::from_str(json).ok()).as_ref().map(resolved)
}

/// The type itself, in place of its name.
pub fn resolved(of_value: &Type) -> &Type {
    if let Type::Named(name) = of_value { named(name).unwrap_or(&Type::Unknown) } else { of_value }
}

/// The type of a field or an item. None if there can be no such field.
pub fn type_below<'a>(parent: &'a Type, name: &str) -> Option<&'a Type> {
    match resolved(parent) {
        Type::Object(object) => object.fields.get(name).or(object.values.as_ref()),
        Type::List(list) => Some(&list.items),
        Type::Any | Type::Unknown => Some(&Type::Unknown),
        _ => None,
    }
}

pub fn type_at(of_object: &Type, path: impl IntoIterator<Item = impl AsRef<str>>) -> Option<&Type> {
    path.into_iter().try_fold(of_object, |parent, name| type_below(parent, name.as_ref()))
}

/// Fails on a value of the wrong type. An error starts with the path, and never quotes a value.
pub fn check(wanted: &Type, value: &Value, unknown: UnknownFields) -> Result<(), String> {
    let wanted = resolved(wanted);
    let expected = match (wanted, value) {
        (Type::Any | Type::Unknown, _)
        | (_, Value::Null)
        | (Type::String | Type::IntOrString, Value::String(_))
        | (Type::Number | Type::Quantity, Value::Number(_))
        | (Type::Boolean, Value::Bool(_)) => return Ok(()),
        (Type::Integer | Type::IntOrString, _) if value.is_i64() => return Ok(()),
        (Type::Quantity, Value::String(text)) if !text.is_empty() && QuantityParts::parse(text.trim()).is_some() => {
            return Ok(());
        }
        (Type::Object(_), Value::Object(fields)) => {
            return fields.iter().try_for_each(|(name, field)| {
                let checked = match type_below(wanted, name) {
                    Some(wanted) => check(wanted, field, unknown),
                    None if unknown == UnknownFields::Pass => Ok(()),
                    None => Err(": unknown field".to_owned()),
                };
                checked.map_err(|rest| format!(".{name}{rest}"))
            });
        }
        (Type::List(list), Value::Array(items)) => {
            let mut items = items.iter().enumerate();
            return items
                .try_for_each(|(at, item)| check(&list.items, item, unknown).map_err(|rest| format!("[{at}]{rest}")));
        }
        (Type::String, _) => "a string",
        (Type::Integer, _) => "an integer",
        (Type::Number, _) => "a number",
        (Type::Boolean, _) => "a boolean",
        (Type::IntOrString, _) => "an integer or a string",
        (Type::Quantity, _) => "a quantity",
        (Type::Object(_) | Type::Named(_), _) => "an object",
        (Type::List(_), _) => "a list",
    };
    Err(format!(": expected {expected}"))
}
