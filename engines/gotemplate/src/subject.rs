//! The subject as a Go struct, whose fields have Go's names.

use std::rc::Rc;

use serde_json::Value as Json;

use crate::value::{Entries, MapKind, Struct, Value};

/// How a field is read, and what it is when absent.
type Field = (&'static str, &'static str, fn(&Json) -> Value);

const TYPE_META: &[Field] = &[("APIVersion", "apiVersion", string), ("Kind", "kind", string)];

const OBJECT_META: &[Field] = &[
    ("Name", "name", string),
    ("GenerateName", "generateName", string),
    ("Namespace", "namespace", string),
    ("SelfLink", "selfLink", string),
    ("UID", "uid", string),
    ("ResourceVersion", "resourceVersion", string),
    ("Generation", "generation", |json| json.as_i64().unwrap_or(0).into()),
    ("CreationTimestamp", "creationTimestamp", time),
    ("DeletionTimestamp", "deletionTimestamp", |json| if json.is_null() { Value::Nil } else { time(json) }),
    ("DeletionGracePeriodSeconds", "deletionGracePeriodSeconds", loose),
    ("Labels", "labels", strings),
    ("Annotations", "annotations", strings),
    ("OwnerReferences", "ownerReferences", list),
    ("Finalizers", "finalizers", list),
    ("ManagedFields", "managedFields", list),
];

const NAMESPACE: &[Field] = &[
    ("Spec", "spec", |json| known("NamespaceSpec", json, &[("Finalizers", "finalizers", list)])),
    ("Status", "status", |json| {
        known("NamespaceStatus", json, &[("Phase", "phase", string), ("Conditions", "conditions", list)])
    }),
];
const GROUP: &[Field] = &[("Users", "users", list)];
const USER: &[Field] =
    &[("FullName", "fullName", string), ("Identities", "identities", list), ("Groups", "groups", list)];

pub(crate) fn dot(subject: &Json, parameters: Option<&Json>) -> Value {
    let kind = subject["kind"].as_str().unwrap_or("subject");
    let mut all = match (subject["apiVersion"].as_str(), kind) {
        (Some("v1"), "Namespace") => fields(subject, NAMESPACE),
        (Some("user.openshift.io/v1"), "Group") => fields(subject, GROUP),
        (Some("user.openshift.io/v1"), "User") => fields(subject, USER),
        _ => other_fields(subject),
    };
    // Go promotes the fields of an embedded struct.
    for (name, json, table) in [("TypeMeta", subject, TYPE_META), ("ObjectMeta", &subject["metadata"], OBJECT_META)] {
        let promoted = fields(json, table);
        all.extend(promoted.clone());
        let json = table.iter().filter_map(|(_, key, _)| Some((key.to_string(), Value::from_json(json.get(key)?))));
        all.insert(name.to_owned(), structure(name, promoted, Value::map(MapKind::Any, json)));
    }
    if let Some(parameters) = parameters {
        all.insert(
            "Parameters".to_owned(),
            if parameters.is_null() { Entries::new().into() } else { Value::from_json(parameters) },
        );
    }
    structure(kind, all, Value::from_json(subject))
}

fn other_fields(subject: &Json) -> Entries {
    let others = subject
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(key, _)| !matches!(&***key, "apiVersion" | "kind" | "metadata"));
    let capitalised =
        |key: &str| key.split_at_checked(1).map_or(key.to_owned(), |(first, rest)| first.to_uppercase() + rest);
    // Most kinds have some of these, and a struct's field exists even when it is empty.
    let usual = ["Spec", "Status", "Data"].map(|name| (name.to_owned(), Entries::new().into()));
    usual.into_iter().chain(others.map(|(key, value)| (capitalised(key), loose(value)))).collect()
}

fn fields(json: &Json, table: &[Field]) -> Entries {
    table.iter().map(|(name, key, read)| (name.to_string(), read(&json[key]))).collect()
}

fn known(name: &str, json: &Json, table: &[Field]) -> Value {
    structure(name, fields(json, table), if json.is_null() { Entries::new().into() } else { Value::from_json(json) })
}

fn structure(name: &str, fields: Entries, json: Value) -> Value {
    Value::Struct(Rc::new(Struct { name: name.to_owned(), fields, json }))
}

fn string(json: &Json) -> Value {
    json.as_str().unwrap_or("").into()
}

/// As Go prints a time. The API server's times are in UTC.
fn time(json: &Json) -> Value {
    json.as_str().unwrap_or("0001-01-01T00:00:00Z").replace('T', " ").replace('Z', " +0000 UTC").into()
}

fn strings(json: &Json) -> Value {
    Value::map(
        MapKind::Strings,
        json.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), Value::from_json(value))),
    )
}

fn list(json: &Json) -> Value {
    json.as_array().into_iter().flatten().map(loose).collect()
}

fn loose(json: &Json) -> Value {
    Value::from_json_as(json, Value::int_or_float, MapKind::Fields)
}
