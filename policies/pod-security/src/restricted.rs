//! The rules that demand hardening, on top of the baseline.

use crate::{
    Check, Rule,
    baseline::{added_capabilities, seccomp, volume_sources},
    pod::{Pod, at, items},
};

pub(crate) const RULES: &[(Rule, Check)] = &[
    (Rule::DropCapabilities, drop_capabilities),
    (Rule::PrivilegeEscalation, privilege_escalation),
    (Rule::RequireSeccomp, require_seccomp),
    (Rule::RunAsNonRoot, run_as_non_root),
    (Rule::RunAsUser, |pod| pod.forbid("runAsUser", |user| user != 0)),
    (Rule::VolumeTypes, |pod| volume_sources(pod, |source| VOLUME_TYPES.contains(&source))),
];

const VOLUME_TYPES: &[&str] = &[
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
];

fn drop_capabilities(pod: &Pod) -> Vec<String> {
    (pod.containers())
        .filter(|container| {
            !items(at(&container.security_context, "capabilities.drop")).iter().any(|name| name == "ALL")
        })
        .map(|container| format!("{container} must list ALL in securityContext.capabilities.drop"))
        .chain(added_capabilities(pod, &["NET_BIND_SERVICE"]))
        .collect()
}

fn privilege_escalation(pod: &Pod) -> Vec<String> {
    (pod.containers())
        .filter(|container| container.security_context["allowPrivilegeEscalation"] != false)
        .map(|container| format!("{container} must set securityContext.allowPrivilegeEscalation to false"))
        .collect()
}

fn require_seccomp(pod: &Pod) -> Vec<String> {
    [seccomp(pod), pod.require("seccompProfile.type", "RuntimeDefault or Localhost")].concat()
}

fn run_as_non_root(pod: &Pod) -> Vec<String> {
    [pod.forbid("runAsNonRoot", |value| value == true), pod.require("runAsNonRoot", "true")].concat()
}
