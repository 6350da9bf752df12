//! The types of objects: of the built-in kinds from a table, and of a custom kind from the host.

use std::{cell::RefCell, rc::Rc};

use serde_json::Value;
use witgate_engine_kit::{Found, Lookups, Query};
use witgate_semantics::{
    kubernetes::{
        self,
        openapi::Type,
        types::{self, type_below},
    },
    lookup,
};

use crate::library::answers::Objects;

pub(super) enum Schema {
    BuiltIn(&'static Type),
    Custom(Rc<Type>),
}

impl Schema {
    /// None if the kind is not built in, and has no CRD either.
    pub(super) fn find(api_version: &str, kind: &str, lookups: &Lookups<Objects>) -> Result<Option<Self>, String> {
        thread_local!(static LATEST: RefCell<Option<(String, Rc<Type>)>> = const { RefCell::new(None) });

        if let Some(of_kind) = types::of_kind(api_version, kind) {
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
