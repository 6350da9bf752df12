//! The Pod spec inside any workload.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    Result,
    json::{nullable, parse_at},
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

/// A Pod's own spec, or that of another kind's Pod template.
pub(crate) fn spec_of<T: DeserializeOwned>(kind: &str, object: &str) -> Result<Option<T>> {
    let paths = if kind == "Pod" { &[&["spec"][..]] } else { TEMPLATES };
    paths.iter().find_map(|path| parse_at("the Pod spec", object, path).transpose()).transpose()
}
