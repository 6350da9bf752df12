//! What the API server refuses in an object of any kind, whatever the policies say: its version, name, labels and size.

use serde_json::Value;

use super::{text, type_of};
use crate::{
    InvalidSpec,
    names::{is_label, is_subdomain, quoted},
};

const ANNOTATIONS_SIZE: usize = 256 << 10;
/// Of a ConfigMap or a Secret.
const DATA_SIZE: usize = 1 << 20;
/// etcd's default limit on a request.
const OBJECT_SIZE: usize = 3 << 19;

/// The first fault for which a cluster would refuse to create `object`.
pub fn check_storable(object: &Value) -> Result<(), InvalidSpec> {
    check_version(object)?;
    check_name(object)?;
    check_labels(&object["metadata"])?;
    check_size(object)
}

/// Only versions that are gone for good. A cluster can switch on the alpha and beta versions of newer kinds.
fn check_version(object: &Value) -> Result<(), InvalidSpec> {
    let (api_version, (group, kind)) = (text(&object["apiVersion"]), type_of(object));
    let served = match (group, kind) {
        ("extensions" | "policy", "PodSecurityPolicy") => {
            return Err(InvalidSpec::new("kind", "Kubernetes no longer serves PodSecurityPolicy"));
        }
        ("" | "extensions", "Ingress" | "NetworkPolicy") => "networking.k8s.io/v1".to_owned(),
        ("" | "extensions", "DaemonSet" | "Deployment" | "ReplicaSet" | "StatefulSet") => "apps/v1".to_owned(),
        ("" | "extensions", "CronJob" | "Job") => "batch/v1".to_owned(),
        ("", _) => "v1".to_owned(),
        ("autoscaling", _) if api_version != "autoscaling/v1" => "autoscaling/v2".to_owned(),
        ("apps" | "batch" | "policy" | "apiextensions.k8s.io" | "apiregistration.k8s.io" | "discovery.k8s.io", _)
        | ("flowcontrol.apiserver.k8s.io" | "node.k8s.io" | "rbac.authorization.k8s.io", _)
        | ("admissionregistration.k8s.io", "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration")
        | ("networking.k8s.io", "Ingress" | "IngressClass" | "NetworkPolicy")
        | ("scheduling.k8s.io", "PriorityClass")
        | ("storage.k8s.io", "CSIDriver" | "StorageClass") => format!("{group}/v1"),
        _ => return Ok(()),
    };
    if api_version == served {
        return Ok(());
    }
    Err(InvalidSpec::new("apiVersion", format!("Kubernetes does not serve {kind} in {api_version}; use {served}")))
}

fn check_name(object: &Value) -> Result<(), InvalidSpec> {
    const LABEL: &str = "lower-case letters, digits and dashes";
    const SUBDOMAIN: &str = "lower-case letters, digits, dots and dashes";
    let check = |field: &str, name: &str, is_valid: bool, longest: usize, alphabet: &str| {
        if name.is_empty() || is_valid && name.len() <= longest {
            return Ok(());
        }
        let rule = format!("up to {longest} {alphabet}, with a letter or digit at each end");
        Err(InvalidSpec::new(format!("metadata.{field}"), format!("expected {rule}, found {}", quoted(name))))
    };
    let [name, namespace] = ["name", "namespace"].map(|field| text(&object["metadata"][field]));
    check("namespace", namespace, is_label(namespace), 63, LABEL)?;
    match type_of(object) {
        ("", "Namespace" | "Service") | ("apps", "StatefulSet") => check("name", name, is_label(name), 63, LABEL),
        // A Job's name goes into a label, and a CronJob's into the names of its Jobs.
        ("batch", "CronJob") => check("name", name, is_subdomain(name), 52, SUBDOMAIN),
        ("batch", "Job") if object["spec"]["manualSelector"] != true => {
            check("name", name, is_subdomain(name), 63, SUBDOMAIN)
        }
        ("", "Event" | "PersistentVolume" | "PersistentVolumeClaim") => Ok(()),
        ("" | "apps" | "autoscaling" | "batch" | crate::GROUP, _)
        | ("networking.k8s.io", "Ingress" | "NetworkPolicy") => check("name", name, is_subdomain(name), 253, SUBDOMAIN),
        // RBAC's kinds and those of aggregated APIs have rules of their own.
        _ => Ok(()),
    }
}

fn check_labels(metadata: &Value) -> Result<(), InvalidSpec> {
    const RULE: &str = "up to 63 letters, digits, dots, dashes and underscores, with a letter or digit at each end";
    for map in ["labels", "annotations"] {
        for (key, value) in metadata[map].as_object().into_iter().flatten() {
            // The prefix of an annotation may hold capitals.
            let (prefix, name) = key.split_once('/').unwrap_or(("a", key));
            let prefix = if map == "labels" { prefix.to_owned() } else { prefix.to_ascii_lowercase() };
            let problem = match value {
                _ if !is_subdomain(&prefix) || !is_label_value(name) => {
                    format!("a key is {RULE}, after an optional DNS name and /")
                }
                Value::String(text) if map == "labels" && !text.is_empty() && !is_label_value(text) => {
                    format!("a label's value is {RULE}")
                }
                Value::String(_) | Value::Null => continue,
                _ => "expected a string; quote it".to_owned(),
            };
            return Err(InvalidSpec::new(format!("metadata.{map}.{key}"), problem));
        }
    }
    Ok(())
}

fn is_label_value(text: &str) -> bool {
    is_label(&text.to_ascii_lowercase().replace(['.', '_'], "-"))
}

fn check_size(object: &Value) -> Result<(), InvalidSpec> {
    let check = |field: &str, size: usize, most: usize| {
        let problem = || format!("takes {size} bytes, and the API server stores at most {most}");
        if size > most { Err(InvalidSpec::new(field, problem())) } else { Ok(()) }
    };
    let annotations = object["metadata"]["annotations"].as_object().into_iter().flatten();
    let size = annotations.map(|(key, value)| key.len() + text(value).len()).sum();
    check("metadata.annotations", size, ANNOTATIONS_SIZE)?;
    let texts = |field: &str| object[field].as_object().into_iter().flatten().map(|(_, value)| text(value));
    let plain = |field| texts(field).map(str::len).sum::<usize>();
    let decoded = |field| texts(field).map(|base64| base64.trim_end_matches('=').len() * 3 / 4).sum::<usize>();
    match type_of(object) {
        ("", "ConfigMap") => check("data", plain("data") + decoded("binaryData"), DATA_SIZE),
        ("", "Secret") => check("data", decoded("data").max(plain("stringData")), DATA_SIZE),
        // A custom resource is stored as JSON. Kubernetes' own kinds are stored in a shorter form.
        (group, _) if group.contains('.') && !group.ends_with(".k8s.io") => {
            check("spec", serde_json::to_vec(object).map_or(0, |json| json.len()), OBJECT_SIZE)
        }
        _ => Ok(()),
    }
}
