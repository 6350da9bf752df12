//! Sends a string where the API's schema wants one and a number or boolean was written.
//!
//! A kind's schema is fetched only after the server has refused such a value, since most output needs none.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kube::{Client, api::ApiResource};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;
use witgate_semantics::kubernetes::{items, text};

use crate::{Problem, Reason};

/// How long a schema is believed though the server refuses what was made to fit it.
const FRESH_FOR: Duration = Duration::from_secs(5);
/// References can make a schema unfold without end.
const DEEPEST: usize = 48;

pub(crate) fn stringify(value: &mut Value) {
    if value.is_number() || value.is_boolean() {
        *value = Value::String(value.to_string());
    }
}

/// Whether the server refused an object for a number or boolean in place of a string.
pub(crate) fn wants_string(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.message.contains("expected string, got"))
}

/// Where a value holds strings.
#[derive(Debug)]
enum Shape {
    Text,
    Map { fields: HashMap<String, Shape>, others: Option<Box<Shape>> },
    List(Box<Shape>),
}

impl Shape {
    fn read<'a>(schema: &'a Value, document: &'a Value, within: &mut Vec<&'a str>) -> Option<Self> {
        let reference = schema["$ref"].as_str().or(schema["allOf"][0]["$ref"].as_str());
        if let Some(reference) = reference {
            if within.contains(&reference) || within.len() > DEEPEST {
                return None;
            }
            within.push(reference);
            let target = reference.strip_prefix('#').and_then(|pointer| document.pointer(pointer));
            let shape = target.and_then(|target| Self::read(target, document, within));
            within.pop();
            return shape;
        }
        let mut read = |schema: &'a Value| Self::read(schema, document, within);
        match text(&schema["type"]) {
            "string" if schema["format"] != "int-or-string" => Some(Self::Text),
            "array" => read(&schema["items"]).map(|item| Self::List(Box::new(item))),
            "object" => {
                let properties = schema["properties"].as_object().into_iter().flatten();
                let fields = properties.filter_map(|(name, field)| Some((name.clone(), read(field)?))).collect();
                Some(Self::Map { fields, others: read(&schema["additionalProperties"]).map(Box::new) })
            }
            _ => None,
        }
    }

    fn fit(&self, value: &mut Value) {
        match (self, value) {
            (Self::Text, value) => stringify(value),
            (Self::List(item), Value::Array(items)) => items.iter_mut().for_each(|value| item.fit(value)),
            (Self::Map { fields, others }, Value::Object(map)) => {
                for (key, value) in map {
                    if let Some(shape) = fields.get(key).or(others.as_deref()) {
                        shape.fit(value);
                    }
                }
            }
            _ => {}
        }
    }
}

#[derive(Default)]
pub(crate) struct Schemas {
    known: Mutex<HashMap<ApiResource, (Arc<Shape>, Instant)>>,
    /// The documents run to megabytes, so they are fetched one at a time.
    fetching: tokio::sync::Mutex<()>,
}

impl Schemas {
    /// Does nothing until the kind has been learned.
    pub(crate) fn fit(&self, resource: &ApiResource, object: &mut Value) {
        let shape = self.known.lock().get(resource).map(|(shape, _)| shape.clone());
        if let Some(shape) = shape {
            shape.fit(object);
        }
    }

    pub(crate) async fn learn(&self, client: &Client, resource: &ApiResource) -> Result<(), Problem> {
        let _turn = self.fetching.lock().await;
        if self.known.lock().get(resource).is_some_and(|(_, fetched)| fetched.elapsed() < FRESH_FOR) {
            return Ok(());
        }
        let shape = fetch(client, resource).await.ok_or_else(|| {
            let message = "a number or boolean stands where a string must, and the API server does not publish the \
                           kind's schema yet; quote the value";
            Problem::new(Reason::Refused, message)
        })?;
        self.known.lock().insert(resource.clone(), (Arc::new(shape), Instant::now()));
        Ok(())
    }
}

async fn fetch(client: &Client, resource: &ApiResource) -> Option<Shape> {
    let root = if resource.group.is_empty() { "api" } else { "apis" };
    let request = http::Request::get(format!("/openapi/v3/{root}/{}", resource.api_version)).body(Vec::new()).ok()?;
    let document = tokio::time::timeout(Duration::from_secs(30), client.request_text(request)).await.ok()?.ok()?;
    let kind = json!({"group": resource.group, "version": resource.version, "kind": resource.kind});
    let read = move || {
        let document: Value = document.parse().ok()?;
        let describes = |schema: &&Value| items(&schema["x-kubernetes-group-version-kind"]).any(|other| *other == kind);
        let schema = document["components"]["schemas"].as_object()?.values().find(describes)?;
        Shape::read(schema, &document, &mut Vec::new())
    };
    tokio::task::spawn_blocking(read).await.ok()?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_schema_calls_a_string_becomes_one() {
        let document = json!({"node": {"type": "object", "properties": {
            "args": {"type": "array", "items": {"type": "string"}},
            "data": {"type": "object", "additionalProperties": {"type": "string"}},
            "port": {"type": "string", "format": "int-or-string"},
            "replicas": {"type": "integer"},
            "next": {"allOf": [{"$ref": "#/node"}]},
        }}});
        let shape = Shape::read(&document["node"], &document, &mut Vec::new()).unwrap();
        let mut object = json!({"args": [1.5], "next": {"data": {"a.b": true}}, "port": 80, "replicas": 2});
        shape.fit(&mut object);
        assert_eq!(object, json!({"args": ["1.5"], "next": {"data": {"a.b": "true"}}, "port": 80, "replicas": 2}));
    }
}
