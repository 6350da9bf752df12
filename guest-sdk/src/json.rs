//! Reading only the parts of a JSON text that a guest asks for.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use crate::Result;

/// `what` names the text in an error.
pub(crate) fn parse<'a, T: Deserialize<'a>>(what: &str, text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| format!("cannot read {what}: {error}").into())
}

/// Kubernetes treats a null field as an absent one.
pub(crate) fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// The parts of an object's `metadata` that guests use most. What is absent is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Metadata {
    #[serde(deserialize_with = "nullable")]
    pub name: String,
    #[serde(deserialize_with = "nullable")]
    pub namespace: String,
    #[serde(deserialize_with = "nullable")]
    pub labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "nullable")]
    pub annotations: BTreeMap<String, String>,
}

impl Metadata {
    pub(crate) fn of(object: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Option<Metadata>,
        }
        Ok(parse::<Object>("the object's metadata", object)?.metadata.unwrap_or_default())
    }
}
