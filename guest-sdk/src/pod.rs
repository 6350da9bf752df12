//! The Pod spec inside any workload.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    Result,
    image::{ImageField, SpecImages},
    json::{nullable, parse, parse_at, text_at},
};

/// The parts of a Pod spec that policies use most. For the rest, give [`pod_spec`](crate::Request::pod_spec) another type.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PodSpec {
    #[serde(deserialize_with = "nullable")]
    pub containers: Vec<Container>,
    #[serde(deserialize_with = "nullable")]
    pub init_containers: Vec<Container>,
    #[serde(deserialize_with = "nullable")]
    pub ephemeral_containers: Vec<Container>,
    pub service_account_name: Option<String>,
    #[serde(deserialize_with = "nullable")]
    pub host_network: bool,
    #[serde(deserialize_with = "nullable", rename = "hostPID")]
    pub host_pid: bool,
    #[serde(deserialize_with = "nullable", rename = "hostIPC")]
    pub host_ipc: bool,
    /// Null when absent, as is anything indexed from it.
    pub security_context: Value,
}

impl PodSpec {
    /// Regular, init and ephemeral containers. A check that leaves one sort out can be dodged.
    pub fn into_all_containers(self) -> Vec<Container> {
        self.containers.into_iter().chain(self.init_containers).chain(self.ephemeral_containers).collect()
    }
}

/// The parts of a container that policies use most.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Container {
    #[serde(deserialize_with = "nullable")]
    pub name: String,
    #[serde(deserialize_with = "nullable")]
    pub image: String,
    pub image_pull_policy: Option<String>,
    /// Null when absent, as is anything indexed from it.
    pub resources: Value,
    /// Null when absent, as is anything indexed from it.
    pub security_context: Value,
}

/// Where workloads keep their Pod spec, the most common first.
const TEMPLATES: &[&[&str]] =
    &[&["spec", "template", "spec"], &["spec", "jobTemplate", "spec", "template", "spec"], &["template", "spec"]];

fn places(kind: &str) -> &'static [&'static [&'static str]] {
    if kind == "Pod" { &[&["spec"]] } else { TEMPLATES }
}

/// A Pod's own spec, or that of another kind's Pod template.
pub(crate) fn spec_of<T: DeserializeOwned>(kind: &str, object: &str) -> Result<Option<T>> {
    places(kind).iter().find_map(|path| parse_at("the Pod spec", object, path).transpose()).transpose()
}

/// The images of [`spec_of`].
pub(crate) fn images_of(kind: &str, object: &str) -> Result<Vec<ImageField>> {
    for path in places(kind) {
        if let Some(spec) = parse_at::<SpecImages>("the Pod spec", object, path)? {
            return Ok(spec.into_fields(path));
        }
    }
    Ok(Vec::new())
}

/// The keys that lead to [`spec_of`].
pub(crate) fn path_of(kind: &str, object: &str) -> Result<Option<&'static [&'static str]>> {
    places(kind)
        .iter()
        .find_map(|path| text_at(object, path).map(|found| found.and(Some(*path))).transpose())
        .transpose()
}

/// What holds [`spec_of`] and its `metadata`: a Pod itself, or another kind's Pod template.
pub(crate) fn template_text<'a>(kind: &str, object: &'a str) -> Result<Option<&'a str>> {
    if kind == "Pod" {
        return Ok(Some(object));
    }
    path_of(kind, object)?.map_or(Ok(None), |path| text_at(object, &path[..path.len() - 1]))
}

pub(crate) fn template_of<T: DeserializeOwned>(kind: &str, object: &str) -> Result<Option<T>> {
    template_text(kind, object)?.map(|text| parse("the Pod template", text)).transpose()
}
