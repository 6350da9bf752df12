//! The types of objects: of the built-in kinds from a table, and of a custom kind from the host.

use std::{
    borrow::Cow,
    cell::RefCell,
    collections::BTreeMap,
    rc::Rc,
    sync::{LazyLock, OnceLock},
};

use serde_json::Value;
use witgate_engine_kit::{Found, Lookups, Query};
use witgate_semantics::{
    kubernetes::{self, QuantityParts, openapi::Type},
    lookup,
};

use crate::library::authorizer::Objects;

/// A line for each kind and each named type: its name, a space, and its JSON. `make generate` writes it.
const TABLE: &str = include_str!("types.txt");

pub(super) enum Schema {
    BuiltIn(&'static Type),
    Custom(Rc<Type>),
}

impl Schema {
    /// None if the kind is not built in, and has no CRD either.
    pub(super) fn find(api_version: &str, kind: &str, lookups: &Lookups<Objects>) -> Result<Option<Self>, String> {
        thread_local!(static LATEST: RefCell<Option<(String, Rc<Type>)>> = const { RefCell::new(None) });

        if let Some(of_kind) = named(&[api_version, "/", kind].concat()) {
            return Ok(Some(Self::BuiltIn(of_kind)));
        }
        let lookup::Query { api_version, kind, namespace, name, label_selector } =
            lookup::Query::of_schema(api_version, kind);
        let found = lookups.find(Query { api_version, kind, namespace, name, label_selector });
        let json = match found.map_err(|unanswered| unanswered.to_string())? {
            Found::Json(objects) => objects.first(),
            Found::Kept(objects) => objects.as_ref()?.first(),
        };
        let Some(json) = json else { return Ok(None) };
        LATEST.with_borrow_mut(|latest| {
            if latest.as_ref().is_none_or(|(known, _)| known != json) {
                let read =
                    serde_json::from_str(json).map_err(|error| format!("the kind's schema cannot be read: {error}"))?;
                *latest = Some((json.clone(), Rc::new(read)));
            }
            Ok(latest.as_ref().map(|(_, of_kind)| Self::Custom(of_kind.clone())))
        })
    }

    pub(super) fn of_object(&self) -> &Type {
        match self {
            Self::BuiltIn(of_object) => of_object,
            Self::Custom(of_object) => of_object,
        }
    }

    pub(super) fn fill_defaults(&self, object: &mut Value) {
        match self {
            Self::BuiltIn(_) => kubernetes::fill_defaults(object),
            Self::Custom(of_object) => fill_declared_defaults(of_object, object),
        }
    }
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
pub(super) fn resolved(of_value: &Type) -> &Type {
    if let Type::Named(name) = of_value { named(name).unwrap_or(&Type::Unknown) } else { of_value }
}

/// The type of a field or an item. None if there can be no such field.
pub(super) fn type_below<'a>(parent: &'a Type, name: &str) -> Option<&'a Type> {
    match resolved(parent) {
        Type::Object(object) => object.fields.get(name).or(object.values.as_ref()),
        Type::List(list) => Some(&list.items),
        Type::Any | Type::Unknown => Some(&Type::Unknown),
        _ => None,
    }
}

pub(super) fn type_at<'a>(of_object: &'a Type, path: &[Cow<'_, str>]) -> Option<&'a Type> {
    path.iter().try_fold(of_object, |parent, name| type_below(parent, name))
}

/// Fails on an unknown field, or a value of the wrong type. An error starts with the path, and never quotes a value.
pub(super) fn check(wanted: &Type, value: &Value) -> Result<(), String> {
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
                let checked = type_below(wanted, name).map(|wanted| check(wanted, field));
                checked.unwrap_or_else(|| Err(": unknown field".to_owned())).map_err(|rest| format!(".{name}{rest}"))
            });
        }
        (Type::List(list), Value::Array(items)) => {
            let mut items = items.iter().enumerate();
            return items.try_for_each(|(at, item)| check(&list.items, item).map_err(|rest| format!("[{at}]{rest}")));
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

fn fill_declared_defaults(of_value: &Type, value: &mut Value) {
    match (of_value, value) {
        (Type::Object(object), Value::Object(fields)) => {
            for (name, default) in &object.defaults {
                fields.entry(name).or_insert_with(|| default.clone());
            }
            for (name, field) in fields {
                fill_declared_defaults(type_below(of_value, name).unwrap_or(&Type::Unknown), field);
            }
        }
        (Type::List(list), Value::Array(items)) => {
            items.iter_mut().for_each(|item| fill_declared_defaults(&list.items, item));
        }
        _ => {}
    }
}
