//! What an API server adds to the objects in files.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Files;
use crate::objects::text;

impl Files {
    /// Puts a namespaced object that names no namespace into `home`.
    pub fn place(&self, object: &mut Value, home: &str) {
        let is_namespaced = self.namespaced(text(object, "/apiVersion"), text(object, "/kind"));
        if is_namespaced && text(object, "/metadata/namespace").is_empty() {
            object["metadata"]["namespace"] = home.into();
        }
    }

    /// `object` as a cluster would hold it, where `home` is the namespace of those that name none.
    pub fn as_stored(&self, object: &Value, home: &str) -> Value {
        let mut stored = object.clone();
        self.place(&mut stored, home);
        if stored["kind"] == "Namespace" {
            label_namespace(&mut stored);
        }
        stored
    }

    /// A Namespace as a cluster would hold it. `home` is assumed to exist.
    pub fn stored_namespace(&self, name: &str, home: Option<&str>) -> Option<Arc<Value>> {
        self.held_namespace(name).cloned().or_else(|| (home == Some(name)).then(|| bare_namespace(name).into()))
    }
}

/// A Namespace that was made with nothing but its name.
pub fn bare_namespace(name: &str) -> Value {
    let mut namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
    label_namespace(&mut namespace);
    namespace
}

/// Adds the label that the API server gives every Namespace.
pub(super) fn label_namespace(namespace: &mut Value) {
    let name = namespace["metadata"]["name"].clone();
    let labels = &mut namespace["metadata"]["labels"];
    if labels.is_object() || labels.is_null() {
        labels[crate::NAMESPACE_NAME_LABEL] = name;
    }
}
