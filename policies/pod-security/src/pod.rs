//! The parts of a Pod that the rules read. An absent `Value` is null, as is anything indexed from it.

use std::{collections::BTreeMap, fmt};

use witgate_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Pod {
    metadata: Option<Metadata>,
    pub(crate) spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    annotations: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Spec {
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
    ephemeral_containers: Option<Vec<Container>>,
    pub(crate) host_network: Value,
    #[serde(rename = "hostPID")]
    pub(crate) host_pid: Value,
    #[serde(rename = "hostIPC")]
    pub(crate) host_ipc: Value,
    pub(crate) host_users: Value,
    pub(crate) os: Value,
    pub(crate) security_context: Value,
    pub(crate) volumes: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Container {
    name: String,
    image: Option<String>,
    pub(crate) ports: Value,
    pub(crate) security_context: Value,
    pub(crate) liveness_probe: Value,
    pub(crate) readiness_probe: Value,
    pub(crate) startup_probe: Value,
    pub(crate) lifecycle: Value,
}

impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "container {}", self.name)
    }
}

impl Pod {
    pub(crate) fn containers(&self) -> impl Iterator<Item = &Container> {
        let Spec { init_containers, containers, ephemeral_containers, .. } = &self.spec;
        [init_containers, containers, ephemeral_containers].into_iter().flatten().flatten()
    }

    pub(crate) fn annotations(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.metadata.iter().filter_map(|metadata| metadata.annotations.as_object()).flatten()
    }

    /// A fault for each security context, the Pod's or a container's, that sets `field` to what is not allowed.
    pub(crate) fn forbid(&self, field: &str, is_allowed: fn(&Value) -> bool) -> Vec<String> {
        let mut faults = Vec::new();
        let mut check = |owner: &dyn fmt::Display, context: &Value| {
            let value = at(context, field);
            if !value.is_null() && !is_allowed(value) {
                faults.push(format!("{owner} may not set securityContext.{field} to {value}"));
            }
        };
        check(&"the Pod", &self.spec.security_context);
        self.containers().for_each(|container| check(container, &container.security_context));
        faults
    }

    /// A fault for each container that neither sets `field` nor inherits it from the Pod.
    pub(crate) fn require(&self, field: &str, wanted: &str) -> Vec<String> {
        let is_unset = |context| at(context, field).is_null();
        (self.containers())
            .filter(|container| is_unset(&container.security_context) && is_unset(&self.spec.security_context))
            .map(|container| format!("{container} or the Pod must set securityContext.{field} to {wanted}"))
            .collect()
    }

    pub(crate) fn has_other_images_than(&self, old: &Self) -> bool {
        let known: BTreeMap<_, _> = old.containers().map(|container| (&container.name, &container.image)).collect();
        self.containers().any(|container| known.get(&container.name) != Some(&&container.image))
    }
}

/// The value at keys that are joined by dots.
pub(crate) fn at<'a>(value: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(value, |value, key| &value[key])
}

pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn is_among(value: &Value, texts: &[&str]) -> bool {
    value.as_str().is_some_and(|text| texts.contains(&text))
}
