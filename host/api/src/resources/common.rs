//! What the kinds share.

use kube::{Resource, ResourceExt};
use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value};

use super::InvalidSpec;
use crate::model::{Id, Source};

pub(super) fn free_form(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub(super) fn parameters(given: &Option<Map<String, Value>>) -> Value {
    Value::Object(given.clone().unwrap_or_default())
}

pub(super) fn cluster_id<K: Resource<DynamicType = ()>>(resource: &K) -> Id {
    Id { kind: K::kind(&()).into_owned(), namespace: None, name: resource.name_any() }
}

/// Only files can lack a namespace, and `kubectl` would put those in `default`.
pub(super) fn tenant_id<K: Resource<DynamicType = ()>>(resource: &K) -> Id {
    let namespace = resource.namespace().filter(|namespace| !namespace.is_empty());
    Id { namespace: Some(namespace.unwrap_or_else(|| "default".to_owned())), ..cluster_id(resource) }
}

/// The one source that is set among `(field, source)` pairs.
pub(super) fn one_source<const N: usize>(choices: [(&str, Option<Source>); N]) -> Result<Source, InvalidSpec> {
    let fields = choices.each_ref().map(|(field, _)| *field).join(", ");
    let mut given = choices.into_iter().filter_map(|(_, source)| source);
    match (given.next(), given.next()) {
        (Some(source), None) => Ok(source),
        _ => Err(InvalidSpec::new("spec.source", format!("set exactly one of {fields}"))),
    }
}
