//! What a kubelet would make of the chart's Deployment.

use std::{fs, net::IpAddr, path::Path};

use serde_json::Value;

use crate::{
    NAMESPACE,
    user::{items, text},
};

/// The controller's container in one Pod.
#[derive(Clone, Debug)]
pub struct Container {
    pub arguments: Vec<String>,
    pub environment: Vec<(String, String)>,
    /// Where its empty, writable volumes are mounted.
    pub mounts: Vec<String>,
}

impl Container {
    /// Fills in the downward API and `$(VARIABLE)` references.
    pub fn of(deployment: &Value, pod_name: &str, pod_ip: IpAddr) -> Self {
        let container = &deployment["spec"]["template"]["spec"]["containers"][0];
        let value = |variable: &Value| match variable.pointer("/valueFrom/fieldRef/fieldPath").and_then(Value::as_str) {
            Some("metadata.name") => pod_name.to_owned(),
            Some("metadata.namespace") => NAMESPACE.to_owned(),
            Some("status.podIP") => pod_ip.to_string(),
            _ => text(variable, "/value").to_owned(),
        };
        let environment: Vec<_> =
            items(&container["env"]).map(|variable| (text(variable, "/name").to_owned(), value(variable))).collect();
        let expand = |argument: &Value| {
            let replace = |text: String, (name, value): &(String, String)| text.replace(&format!("$({name})"), value);
            environment.iter().fold(text(argument, "").to_owned(), replace)
        };
        Self {
            arguments: items(&container["args"]).map(expand).collect(),
            mounts: items(&container["volumeMounts"]).map(|mount| text(mount, "/mountPath").to_owned()).collect(),
            environment,
        }
    }

    /// Moves the volumes under `root`, for a process that has no mount namespace of its own.
    pub fn rooted_at(mut self, root: &Path) -> Self {
        let moved = |path: &str| format!("{}{path}", root.display());
        for mount in &self.mounts {
            fs::create_dir_all(moved(mount)).expect("the temporary directory is writable");
        }
        let mounted = |path: &str| self.mounts.iter().any(|mount| Path::new(path).starts_with(mount));
        for argument in &mut self.arguments {
            if let Some((flag, path)) = argument.split_once('=').filter(|(_, path)| mounted(path)) {
                *argument = format!("{flag}={}", moved(path));
            }
        }
        for (_, value) in self.environment.iter_mut().filter(|(_, value)| mounted(value)) {
            *value = moved(value);
        }
        self
    }
}
