//! An AdmissionRequest to and from JSON. Policies can tell an empty field from an absent one, so the fields that are
//! left out when empty are the ones that Kubernetes' Go types leave out.

mod object;

use std::{collections::BTreeMap, sync::Arc};

pub use object::Object;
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

#[derive(Debug, thiserror::Error)]
pub enum InvalidReview {
    #[error("{part}: {cause}")]
    Json { part: &'static str, cause: serde_json::Error },
    #[error("{0} must be an object")]
    NotAnObject(&'static str),
    #[error("a DELETE request needs oldObject")]
    NoOldObject,
    #[error("the request has neither object nor oldObject")]
    NoObject,
}

/// An admission request, or an object on its own. The objects stay as the JSON text that came in.
#[derive(Clone, Debug)]
pub struct Request {
    pub envelope: Arc<Envelope>,
    /// None for an object on its own.
    pub operation: Option<Operation>,
    /// In a DELETE this is the old object too.
    pub object: Option<Arc<Object>>,
    pub old_object: Option<Arc<Object>>,
    pub namespace_object: Option<Arc<Value>>,
}

/// The JSON of a request. [`Request::from_envelope`] takes the first three fields out.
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct UserInfo {
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub username: String,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub(crate) uid: String,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Vec::is_empty")]
    pub(crate) groups: Vec<String>,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) extra: BTreeMap<String, Option<Vec<String>>>,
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

impl Request {
    /// From the JSON of an AdmissionRequest.
    pub fn parse(json: &str) -> Result<Self, InvalidReview> {
        Self::from_envelope(parse_map("request", json)?)
    }

    pub fn from_envelope(mut envelope: Envelope) -> Result<Self, InvalidReview> {
        let parse = |part, json: Box<RawValue>| Object::parse(part, json.into(), &envelope.kind);
        let operation = envelope.operation.take();
        let old_object = envelope.old_object.take().map(|json| parse("oldObject", json)).transpose()?;
        let object = match (operation, envelope.object.take()) {
            (Some(Operation::Delete), _) => Some(old_object.clone().ok_or(InvalidReview::NoOldObject)?),
            (_, object) => object.map(|json| parse("object", json)).transpose()?,
        };
        if object.is_none() && old_object.is_none() {
            return Err(InvalidReview::NoObject);
        }
        // The API server puts a Namespace's own name there.
        if envelope.kind.group.is_empty() && envelope.kind.kind == "Namespace" {
            envelope.namespace.clear();
        }
        Ok(Self { envelope: Arc::new(envelope), operation, object, old_object, namespace_object: None })
    }

    /// From the JSON of an object outside any request, as in a file or an audit.
    pub fn of_object(json: &str) -> Result<Self, InvalidReview> {
        let object = Object::parse("object", json.into(), &Kind::default())?;
        let envelope = Envelope {
            kind: Kind { group: object.group.clone(), version: object.version.clone(), kind: object.kind.clone() },
            name: object.name.clone(),
            namespace: object.namespace.clone(),
            ..Envelope::default()
        };
        Ok(Self {
            envelope: Arc::new(envelope),
            operation: None,
            object: Some(object),
            old_object: None,
            namespace_object: None,
        })
    }

    /// An object on its own counts as its CREATE.
    pub fn operation(&self) -> Operation {
        self.operation.unwrap_or(Operation::Create)
    }

    /// Whether it leaves an object to be stored.
    pub fn writes(&self) -> bool {
        matches!(self.operation(), Operation::Create | Operation::Update)
    }

    /// The new object, then the old.
    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.object.iter().chain(&self.old_object).map(Arc::as_ref)
    }

    pub fn object_json(&self) -> Option<&str> {
        self.object.as_ref().map(|object| &*object.json)
    }

    /// None for a cluster-scoped object, Namespaces included. An object in a file may name no namespace, and is then in
    /// the Namespace that it was given.
    pub fn namespace(&self) -> Option<&str> {
        self.stated_namespace().or_else(|| self.namespace_object.as_ref()?["metadata"]["name"].as_str())
    }

    pub fn stated_namespace(&self) -> Option<&str> {
        let in_objects = self.objects().filter(|object| !object.is_namespace()).map(|object| &object.namespace);
        [&self.envelope.namespace].into_iter().chain(in_objects).map(String::as_str).find(|name| !name.is_empty())
    }

    /// The request as a guest is given it, with the JSON `object` as its object. With `completed`, an operation or a
    /// namespace that it lacks is filled in.
    pub fn to_json(&self, object: Option<&str>, completed: bool) -> String {
        let envelope = match self.namespace() {
            Some(namespace) if completed && self.envelope.namespace.is_empty() => {
                &Envelope { namespace: namespace.to_owned(), ..Envelope::clone(&self.envelope) }
            }
            _ => &*self.envelope,
        };
        let other_fields = serde_json::to_string(envelope).expect("strings and maps with string keys serialise");
        let operation = if completed { Some(self.operation()) } else { self.operation };
        let operation = envelope.operation_as_written.as_deref().unwrap_or(operation.map_or("", Operation::name));
        [
            r#"{"operation":"#,
            &Value::from(operation).to_string(),
            r#","object":"#,
            object.unwrap_or("null"),
            r#","oldObject":"#,
            self.old_object.as_ref().map_or("null", |object| &object.json),
            r#","namespaceObject":"#,
            &self.namespace_object.as_deref().unwrap_or(&Value::Null).to_string(),
            ",",
            &other_fields[1..],
        ]
        .concat()
    }
}

/// serde would take an array for a struct's fields in order.
fn parse_map<'a, T: Deserialize<'a>>(part: &'static str, json: &'a str) -> Result<T, InvalidReview> {
    if !json.trim_start().starts_with('{') {
        return Err(InvalidReview::NotAnObject(part));
    }
    serde_json::from_str(json).map_err(|cause| InvalidReview::Json { part, cause })
}

pub fn is_review(object: &Value) -> bool {
    object["kind"] == "AdmissionReview" && group_of(text(object, "/apiVersion")) == "admission.k8s.io"
}

/// The webhook passes over fields that it does not know. In a file they are mistakes.
pub fn check_review(review: &Value) -> Result<(), InvalidSpec> {
    check_fields(review, "", REVIEW_FIELDS).and_then(|()| check_fields(&review["request"], "request.", REQUEST_FIELDS))
}

fn check_fields(value: &Value, prefix: &str, known: &str) -> Result<(), InvalidSpec> {
    let mut fields = value.as_object().into_iter().flat_map(|fields| fields.keys());
    let Some(field) = fields.find(|field| !known.split(' ').any(|name| name == *field)) else { return Ok(()) };
    Err(InvalidSpec::unknown_field(format!("{prefix}{field}"), &suggest(field, known.split(' '))))
}
