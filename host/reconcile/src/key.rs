use std::fmt;

use kube::api::ApiResource;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// An object's identity. It has no version, so a change of `apiVersion` alone updates the object in place.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectKey {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub group: String,
    pub kind: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    pub name: String,
}

impl ObjectKey {
    pub fn new(resource: &ApiResource, namespace: Option<&str>, name: &str) -> Self {
        let (group, kind) = (resource.group.clone(), resource.kind.clone());
        Self { group, kind, namespace: namespace.map(str::to_owned), name: name.to_owned() }
    }

    pub fn of(object: &Value) -> Self {
        let group = text(&object["apiVersion"]).split_once('/').map_or("", |(group, _)| group);
        let namespace = Some(text(&object["metadata"]["namespace"])).filter(|namespace| !namespace.is_empty());
        Self {
            group: group.to_owned(),
            kind: text(&object["kind"]).to_owned(),
            namespace: namespace.map(str::to_owned),
            name: text(&object["metadata"]["name"]).to_owned(),
        }
    }

    pub fn is(&self, group: &str, kind: &str) -> bool {
        self.group == group && self.kind == kind
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind, self.name),
            None => write!(f, "{} {}", self.kind, self.name),
        }
    }
}

/// A string field, or nothing.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
