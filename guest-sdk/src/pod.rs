//! The Pod spec inside any workload.

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use crate::{
    Result,
    json::{nullable, parse},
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

/// One level of an object on the way to its Pod spec.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Level<'a> {
    #[serde(borrow)]
    kind: Option<&'a RawValue>,
    #[serde(borrow)]
    spec: Option<&'a RawValue>,
    #[serde(borrow)]
    template: Option<&'a RawValue>,
    #[serde(borrow)]
    job_template: Option<&'a RawValue>,
}

impl<'a> Level<'a> {
    /// Other kinds use the same field names for things that are no objects.
    fn of(value: Option<&'a RawValue>) -> Result<Option<Self>> {
        value.map(RawValue::get).filter(|text| text.starts_with('{')).map(|text| parse("the object", text)).transpose()
    }
}

/// A Pod's own spec, or the spec of the first Pod template found by following `spec`, `jobTemplate` and `template`.
pub(crate) fn find_spec(object: &str) -> Result<Option<&str>> {
    let mut level: Level = parse("the object", object)?;
    if level.kind.is_some_and(|kind| kind.get() == r#""Pod""#) {
        return Ok(level.spec.map(RawValue::get));
    }
    // A CronJob's is the deepest: spec, jobTemplate, spec, template.
    for _ in 0..4 {
        if let Some(template) = Level::of(level.template)? {
            return Ok(template.spec.map(RawValue::get));
        }
        let Some(next) = Level::of(level.job_template.or(level.spec))? else { break };
        level = next;
    }
    Ok(None)
}
