//! What Kubernetes itself makes of an object before a webhook sees it, as of 1.34 with its default feature gates.
//!
//! All of it is a pure function of JSON. A value of the wrong type is left as it is, for the policies to object to.

mod creation;
mod defaults;
pub mod openapi;
mod owners;
mod plugins;
mod quantity;
mod refusals;
mod resources;
mod typed;
pub mod types;
mod workloads;

pub use creation::prepare_for_create;
pub use defaults::{fill_defaults, needs_no_defaults};
pub use owners::{
    CONTROLLER_MANAGER, CONTROLLER_PREFIX, controller_of, controller_user, has_controllers_name, is_controller,
    is_made_of, is_part_of_workload, owner_of, pod_template,
};
pub use plugins::{PLUGIN_KINDS, Plugins, TOKEN_PREFIX};
pub use quantity::{QuantityParts, QuantitySuffix};
pub use refusals::check_storable;
use serde_json::{Value, json};
pub use workloads::{Child, children};

/// An object's API group and kind.
pub fn type_of(object: &Value) -> (&str, &str) {
    (text(&object["apiVersion"]).split_once('/').map_or("", |(group, _)| group), text(&object["kind"]))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The AdmissionReview for creating `object`, whose resource is `plural`.
pub fn creation(object: &Value, plural: &str, user: &Value) -> Value {
    let ((group, kind), metadata) = (type_of(object), &object["metadata"]);
    let version = text(&object["apiVersion"]).rsplit('/').next().unwrap_or_default();
    let kind = json!({"group": group, "version": version, "kind": kind});
    let resource = json!({"group": group, "version": version, "resource": plural});
    let mut request = json!({
        "operation": "CREATE", "kind": kind, "requestKind": kind, "resource": resource, "requestResource": resource,
        "name": metadata["name"], "namespace": metadata["namespace"], "userInfo": user,
        "dryRun": false, "options": {"apiVersion": "meta.k8s.io/v1", "kind": "CreateOptions"},
    });
    // `json!` would pass the whole object through a serializer, each time that it is nested.
    request["object"] = object.clone();
    let mut review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"});
    review["request"] = request;
    review
}

/// Visits what exists at a dotted path, in which `*` stands for each item of a list and `a|b` for both fields.
fn each(value: &mut Value, path: &str, visit: &mut dyn FnMut(&mut Value)) {
    match path.split_once('.').unwrap_or((path, "")) {
        ("", _) => visit(value),
        ("*", rest) => {
            for item in value.as_array_mut().into_iter().flatten() {
                each(item, rest, visit);
            }
        }
        (fields, rest) => {
            for field in fields.split('|') {
                if let Some(inner) = value.get_mut(field) {
                    each(inner, rest, visit);
                }
            }
        }
    }
}

/// Sets a field that is absent, and the maps that lead to it. Gives the field, unless something else is in the way.
fn fill<'a>(object: &'a mut Value, path: &str, default: Value) -> Option<&'a mut Value> {
    let fields = object.as_object_mut().filter(|fields| !default.is_null() || fields.contains_key(path))?;
    match path.split_once('.') {
        Some((field, rest)) => fill(fields.entry(field).or_insert_with(|| json!({})), rest, default),
        None => Some(fields.entry(path).or_insert(default)),
    }
}

/// Adds to the map at `path` the entries of `more` that it lacks.
fn fill_entries(object: &mut Value, path: &str, more: &Value) {
    for (key, value) in more.as_object().into_iter().flatten() {
        if let Some(Value::Object(map)) = fill(object, path, json!({})) {
            map.entry(key).or_insert_with(|| value.clone());
        }
    }
}

fn push(object: &mut Value, path: &str, item: Value) {
    if let Some(Value::Array(list)) = fill(object, path, json!([])) {
        list.push(item);
    }
}
