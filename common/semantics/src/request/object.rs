use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{InvalidReview, Kind, parse_map};
use crate::string_map;

/// An object's JSON, with the few fields that matching reads.
#[derive(Debug, Default)]
pub struct Object {
    pub json: Box<str>,
    pub group: String,
    pub version: String,
    pub kind: String,
    pub name: String,
    pub generate_name: String,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
    pub is_terminating: bool,
    pub has_owners: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Head {
    api_version: Option<String>,
    kind: Option<String>,
    metadata: Option<Metadata>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    generate_name: Option<String>,
    namespace: Option<String>,
    #[serde(default)]
    labels: Value,
    deletion_timestamp: Option<IgnoredAny>,
    owner_references: Option<IgnoredAny>,
}

impl Object {
    /// `of_request` stands in where the object does not state its own kind.
    pub fn parse(part: &'static str, json: Box<str>, of_request: &Kind) -> Result<Arc<Self>, InvalidReview> {
        let Head { api_version, kind, metadata } = parse_map(part, &json)?;
        let (group, version) = match &api_version {
            Some(api_version) => api_version.split_once('/').unwrap_or(("", api_version)),
            None => (of_request.group.as_str(), of_request.version.as_str()),
        };
        let metadata = metadata.unwrap_or_default();
        Ok(Arc::new(Self {
            json,
            group: group.to_owned(),
            version: version.to_owned(),
            kind: kind.unwrap_or_else(|| of_request.kind.clone()),
            name: metadata.name.unwrap_or_default(),
            generate_name: metadata.generate_name.unwrap_or_default(),
            namespace: metadata.namespace.unwrap_or_default(),
            labels: string_map(&metadata.labels),
            is_terminating: metadata.deletion_timestamp.is_some(),
            has_owners: metadata.owner_references.is_some(),
        }))
    }

    pub fn is_namespace(&self) -> bool {
        self.group.is_empty() && self.kind == "Namespace"
    }
}
