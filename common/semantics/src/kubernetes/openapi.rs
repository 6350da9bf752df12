//! What a merge has to know of a kind's OpenAPI schema: its fields, and the keys of its lists.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{items, text};
use crate::Found;

const METADATA: &str = "meta.v1.ObjectMeta";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Type {
    String,
    Integer,
    Number,
    Boolean,
    IntOrString,
    Quantity,
    /// A declared field that has no type. A list in it is atomic.
    Any,
    /// What an object holds beside its declared fields.
    Unknown,
    Object(Box<ObjectType>),
    List(Box<ListType>),
    /// One of Kubernetes' own, by its [`short_name`].
    #[serde(untagged)]
    Named(String),
}

/// A struct or a map.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ObjectType {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub atomic: bool,
    /// Only a custom kind's. The API server's code has those of the built-in kinds.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub defaults: BTreeMap<String, Value>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, Type>,
    /// The type below every other key, if there may be others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<Type>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListType {
    pub items: Type,
    /// The fields that identify an item, each with its default or null. A set has none. None if the list is atomic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<BTreeMap<String, Value>>,
}

/// `core.v1.Pod` for `io.k8s.api.core.v1.Pod`.
pub fn short_name(name: &str) -> &str {
    name.rmatch_indices('.').nth(2).map_or(name, |(dot, _)| &name[dot + 1..])
}

impl Type {
    /// From one of the `schemas` that the API server publishes for its own kinds.
    pub fn of_built_in(schema: &Value, schemas: &Value) -> Self {
        Reader { schemas: Some(schemas), keeps_unknown_fields: false }.read(schema)
    }

    fn into_resource(mut self) -> Self {
        if let Self::Object(object) = &mut self {
            let fields =
                [("apiVersion", Self::String), ("kind", Self::String), ("metadata", Self::Named(METADATA.into()))];
            object.fields.extend(fields.map(|(name, of_field)| (name.to_owned(), of_field)));
        }
        self
    }
}

/// The [`Type`] of each version of a custom kind, as a lookup finds it.
#[derive(Debug, Default)]
pub struct Schemas(BTreeMap<String, Found>);

impl Schemas {
    /// From a CustomResourceDefinition.
    pub fn of(definition: &Value) -> Self {
        let of_version = |version: &Value| {
            let reader = Reader { schemas: None, keeps_unknown_fields: false };
            let of_kind = reader.read(version["schema"].get("openAPIV3Schema")?).into_resource();
            Some((text(&version["name"]).to_owned(), Found::from_iter(serde_json::to_string(&of_kind))))
        };
        Self(items(&definition["spec"]["versions"]).filter_map(of_version).collect())
    }

    pub fn find(&self, version: &str) -> Found {
        self.0.get(version).cloned().unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    /// None for a custom kind, whose schema has no references.
    schemas: Option<&'a Value>,
    /// A schema passes this on to all that is below it.
    keeps_unknown_fields: bool,
}

impl<'a> Reader<'a> {
    fn read(mut self, schema: &'a Value) -> Type {
        if let Some((name, target)) = self.referred_to_by(schema) {
            return match (short_name(name), schema["x-kubernetes-map-type"].as_str()) {
                ("api.resource.Quantity", _) => Type::Quantity,
                ("util.intstr.IntOrString", _) => Type::IntOrString,
                (_, Some(map_type)) => {
                    Type::Object(ObjectType { atomic: map_type == "atomic", ..self.object(target) }.into())
                }
                (name, None) if target["properties"].is_object() => Type::Named(name.to_owned()),
                (_, None) => self.read(target),
            };
        }
        self.keeps_unknown_fields |= schema["x-kubernetes-preserve-unknown-fields"] == true;
        match text(&schema["type"]) {
            "string" => Type::String,
            // A fraction in a custom resource is refused only after admission.
            "integer" if self.schemas.is_some() => Type::Integer,
            "integer" | "number" => Type::Number,
            "boolean" => Type::Boolean,
            "array" => Type::List(self.list(schema).into()),
            "" if schema["properties"].is_null() => Type::Any,
            _ if schema["x-kubernetes-embedded-resource"] == true => {
                Type::Object(self.object(schema).into()).into_resource()
            }
            _ => Type::Object(self.object(schema).into()),
        }
    }

    fn referred_to_by(self, schema: &'a Value) -> Option<(&'a str, &'a Value)> {
        let reference = schema["$ref"].as_str().or(schema["allOf"][0]["$ref"].as_str())?;
        let name = reference.rsplit('/').next()?;
        Some((name, self.schemas?.get(name)?))
    }

    fn object(self, schema: &'a Value) -> ObjectType {
        let properties = || schema["properties"].as_object().into_iter().flatten();
        let defaults = properties().filter(|_| self.schemas.is_none());
        let defaults = defaults.filter_map(|(name, field)| Some((name.clone(), field.get("default")?.clone())));
        let values = match &schema["additionalProperties"] {
            Value::Null => (self.keeps_unknown_fields || properties().next().is_none()).then_some(Type::Unknown),
            Value::Bool(is_allowed) => is_allowed.then_some(Type::Unknown),
            values => Some(self.read(values)),
        };
        ObjectType {
            atomic: schema["x-kubernetes-map-type"] == "atomic",
            defaults: defaults.collect(),
            fields: properties().map(|(name, field)| (name.clone(), self.read(field))).collect(),
            values,
        }
    }

    fn list(self, schema: &'a Value) -> ListType {
        let item = self.referred_to_by(&schema["items"]).map_or(&schema["items"], |(_, target)| target);
        let keys = items(&schema["x-kubernetes-list-map-keys"]).map(text);
        let keys = keys.map(|key| (key.to_owned(), item["properties"][key]["default"].clone()));
        let is_merged = matches!(text(&schema["x-kubernetes-list-type"]), "map" | "set");
        ListType { items: self.read(&schema["items"]), keys: is_merged.then(|| keys.collect()) }
    }
}
