//! An AdmissionRequest to and from JSON. Policies can tell an empty field from an absent one, so the fields that are
//! left out when empty are the ones that Kubernetes' Go types leave out.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, IntoDeserializer, value::MapAccessDeserializer},
};
use serde_json::{Value, value::RawValue};
use witgate_api::resources::Operation;

use super::{InvalidReview, Review};

/// A request's fields. A [`Review`] takes the first three out, and evaluation never changes the rest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Envelope {
    #[serde(deserialize_with = "operation", skip_serializing)]
    pub(super) operation: Option<Operation>,
    #[serde(skip_serializing)]
    pub(super) object: Option<Box<RawValue>>,
    #[serde(skip_serializing)]
    pub(super) old_object: Option<Box<RawValue>>,
    #[serde(deserialize_with = "nullable")]
    pub(super) uid: String,
    #[serde(deserialize_with = "nullable")]
    pub(super) kind: Kind,
    #[serde(deserialize_with = "nullable")]
    pub(super) resource: Resource,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub(super) sub_resource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) request_kind: Option<Kind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) request_resource: Option<Resource>,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub(super) request_sub_resource: String,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub(super) name: String,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub(super) namespace: String,
    #[serde(deserialize_with = "nullable")]
    pub(super) user_info: UserInfo,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) dry_run: Option<bool>,
    pub(super) options: Option<Box<RawValue>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Kind {
    pub(super) group: String,
    pub(super) version: String,
    pub(super) kind: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Resource {
    group: String,
    version: String,
    resource: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct UserInfo {
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub(super) username: String,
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

/// serde would take an array for a struct's fields in order.
pub(super) fn parse_object<'a, T: Deserialize<'a>>(part: &'static str, json: &'a str) -> Result<T, InvalidReview> {
    if !json.trim_start().starts_with('{') {
        return Err(InvalidReview::NotAnObject(part));
    }
    serde_json::from_str(json).map_err(|cause| InvalidReview::Json { part, cause })
}

/// Reads an AdmissionRequest where it stands in a larger document, so that its text is not scanned a second time.
impl<'de> Deserialize<'de> for Review {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(RequestVisitor)
    }
}

struct RequestVisitor;

impl<'de> de::Visitor<'de> for RequestVisitor {
    type Value = Review;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an AdmissionRequest")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, fields: A) -> Result<Review, A::Error> {
        Review::of_request(Envelope::deserialize(MapAccessDeserializer::new(fields))?).map_err(de::Error::custom)
    }
}

impl Envelope {
    pub(super) fn write(
        &self,
        operation: Option<Operation>,
        object: Option<&str>,
        old_object: Option<&str>,
        namespace: Option<&Value>,
    ) -> String {
        let own = serde_json::to_string(self).expect("strings and maps with string keys serialise");
        [
            r#"{"operation":""#,
            operation.map_or("", Operation::name),
            r#"","object":"#,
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
