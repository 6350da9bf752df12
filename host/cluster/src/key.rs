//! What names an object.

use std::fmt;

use kube::api::{ApiResource, ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use witgate_semantics::kubernetes::text;

/// Names an object among those of its kind.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub namespace: Option<String>,
    pub name: String,
}

impl Key {
    pub fn of(metadata: &ObjectMeta) -> Self {
        Self { namespace: metadata.namespace.clone(), name: metadata.name.clone().unwrap_or_default() }
    }
}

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
        let namespace = namespace.map(str::to_owned);
        Self { group: resource.group.clone(), kind: resource.kind.clone(), namespace, name: name.to_owned() }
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

/// What is worth keeping of an object's metadata. A tenant may fill the rest with a megabyte.
pub fn identity(metadata: ObjectMeta) -> ObjectMeta {
    let ObjectMeta { name, namespace, uid, generation, resource_version, creation_timestamp, .. } = metadata;
    ObjectMeta { name, namespace, uid, generation, resource_version, creation_timestamp, ..ObjectMeta::default() }
}

/// The [`identity`] of an object's JSON, however deep the rest of it is nested.
pub fn read_identity(json: &str) -> serde_json::Result<ObjectMeta> {
    #[derive(Deserialize)]
    struct Head {
        metadata: Identity,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Identity {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        generation: Option<i64>,
        resource_version: Option<String>,
    }

    let Identity { name, namespace, uid, generation, resource_version } = serde_json::from_str::<Head>(json)?.metadata;
    Ok(ObjectMeta { name, namespace, uid, generation, resource_version, ..ObjectMeta::default() })
}
