//! An AdmissionRequest to and from JSON. Policies can tell an empty field from an absent one, so the fields that are
//! left out when empty are the ones that Kubernetes' Go types leave out.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, de::IntoDeserializer};
use serde_json::{Value, value::RawValue};

use crate::{InvalidSpec, names::group_of, objects::text, schema::suggest};

const REVIEW_FIELDS: &str = "apiVersion kind metadata request response";
const REQUEST_FIELDS: &str = "uid kind resource subResource requestKind requestResource requestSubResource name \
    namespace operation userInfo object oldObject dryRun options";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "UPPERCASE")]
pub enum Operation {
    Create,
    Update,
    Delete,
    Connect,
    #[serde(rename = "*")]
    Any,
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Create => "CREATE",
            Self::Update => "UPDATE",
            Self::Delete => "DELETE",
            Self::Connect => "CONNECT",
            Self::Any => "*",
        }
    }

    /// Whether a list of operations takes this one. An empty list takes all.
    pub fn is_among(self, operations: &[Self]) -> bool {
        operations.is_empty() || operations.iter().any(|listed| [self, Self::Any].contains(listed))
    }
}

/// A request's fields. Its reader takes the first three out, and evaluation never changes the rest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Envelope {
    #[serde(deserialize_with = "operation", skip_serializing)]
    pub operation: Option<Operation>,
    #[serde(skip_serializing)]
    pub object: Option<Box<RawValue>>,
    #[serde(skip_serializing)]
    pub old_object: Option<Box<RawValue>>,
    /// An operation that no cluster would send, such as `create` in a sample. Policies are shown it as it is.
    #[serde(skip)]
    pub operation_as_written: Option<String>,
    #[serde(deserialize_with = "nullable")]
    pub uid: String,
    #[serde(deserialize_with = "nullable")]
    pub kind: Kind,
    #[serde(deserialize_with = "nullable")]
    pub resource: Resource,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub sub_resource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_kind: Option<Kind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_resource: Option<Resource>,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub request_sub_resource: String,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    #[serde(deserialize_with = "nullable")]
    pub user_info: UserInfo,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dry_run: Option<bool>,
    pub options: Option<Box<RawValue>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Kind {
    pub group: String,
    pub version: String,
    pub kind: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Resource {
    pub group: String,
    pub version: String,
    pub resource: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct UserInfo {
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub username: String,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    uid: String,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Vec::is_empty")]
    groups: Vec<String>,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "BTreeMap::is_empty")]
    extra: BTreeMap<String, Option<Vec<String>>>,
}

fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

fn operation<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Operation>, D::Error> {
    let name: String = nullable(from)?;
    (!name.is_empty()).then(|| Operation::deserialize(name.into_deserializer())).transpose()
}

impl Kind {
    pub fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.clone() } else { format!("{}/{}", self.group, self.version) }
    }
}

impl Envelope {
    /// The API server puts a Namespace's own name there.
    pub fn settle_namespace(&mut self) {
        if self.kind.group.is_empty() && self.kind.kind == "Namespace" {
            self.namespace.clear();
        }
    }

    /// The request as a guest is given it. The objects are JSON.
    pub fn write(
        &self,
        operation: Option<Operation>,
        object: Option<&str>,
        old_object: Option<&str>,
        namespace: Option<&Value>,
    ) -> String {
        let own = serde_json::to_string(self).expect("strings and maps with string keys serialise");
        let operation = self.operation_as_written.as_deref().unwrap_or(operation.map_or("", Operation::name));
        [
            r#"{"operation":"#,
            &Value::from(operation).to_string(),
            r#","object":"#,
            object.unwrap_or("null"),
            r#","oldObject":"#,
            old_object.unwrap_or("null"),
            r#","namespaceObject":"#,
            &namespace.unwrap_or(&Value::Null).to_string(),
            ",",
            &own[1..],
        ]
        .concat()
    }
}

pub fn is_review(object: &Value) -> bool {
    object["kind"] == "AdmissionReview" && group_of(text(object, "/apiVersion")) == "admission.k8s.io"
}

/// The webhook passes over fields that it does not know. In a file they are slips.
pub fn check_review(review: &Value) -> Result<(), InvalidSpec> {
    check_fields(review, "", REVIEW_FIELDS).and_then(|()| check_fields(&review["request"], "request.", REQUEST_FIELDS))
}

fn check_fields(value: &Value, prefix: &str, known: &str) -> Result<(), InvalidSpec> {
    let mut fields = value.as_object().into_iter().flat_map(|fields| fields.keys());
    let Some(field) = fields.find(|field| !known.split(' ').any(|own| own == *field)) else { return Ok(()) };
    Err(InvalidSpec::new(format!("{prefix}{field}"), format!("unknown field{}", suggest(field, known.split(' ')))))
}
