//! The rules that stop the known ways out of a container.

use witgate_sdk::prelude::*;

use crate::{
    Check, Rule,
    pod::{Pod, at, is_among, items},
};

pub(crate) const RULES: &[(Rule, Check)] = &[
    (Rule::AppArmor, app_armor),
    (Rule::Capabilities, |pod| added_capabilities(pod, DEFAULT_CAPABILITIES)),
    (Rule::HostNamespaces, host_namespaces),
    (Rule::HostPathVolumes, |pod| volume_sources(pod, |source| source != "hostPath")),
    (Rule::HostPorts, host_ports),
    (Rule::HostProbes, host_probes),
    (Rule::HostProcess, |pod| pod.forbid("windowsOptions.hostProcess", |value| value == false)),
    (Rule::Privileged, |pod| pod.forbid("privileged", |value| value == false)),
    (Rule::ProcMount, |pod| pod.forbid("procMount", |value| value == "Default")),
    (Rule::SeLinux, se_linux),
    (Rule::Seccomp, seccomp),
    (Rule::Sysctls, sysctls),
];

const DEFAULT_CAPABILITIES: &[&str] = &[
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

const SAFE_SYSCTLS: &[&str] = &[
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];

const SE_LINUX_TYPES: &[&str] = &["", "container_engine_t", "container_init_t", "container_kvm_t", "container_t"];

fn is_confined(profile_type: &Value) -> bool {
    is_among(profile_type, &["RuntimeDefault", "Localhost"])
}

fn app_armor(pod: &Pod) -> Vec<String> {
    let mut faults = pod.forbid("appArmorProfile.type", is_confined);
    for (key, value) in pod.annotations() {
        let profile = value.as_str().unwrap_or_default();
        let is_allowed = matches!(profile, "" | "runtime/default") || profile.starts_with("localhost/");
        if key.starts_with("container.apparmor.security.beta.kubernetes.io/") && !is_allowed {
            faults.push(format!("the annotation {key} may not be {value}"));
        }
    }
    faults
}

pub(crate) fn added_capabilities(pod: &Pod, allowed: &[&str]) -> Vec<String> {
    let mut faults = Vec::new();
    for container in pod.containers() {
        for capability in items(at(&container.security_context, "capabilities.add")) {
            if !is_among(capability, allowed) {
                faults.push(format!("{container} may not add the capability {capability}"));
            }
        }
    }
    faults
}

fn host_namespaces(Pod { spec, .. }: &Pod) -> Vec<String> {
    [("hostNetwork", &spec.host_network), ("hostPID", &spec.host_pid), ("hostIPC", &spec.host_ipc)]
        .into_iter()
        .filter(|(_, value)| !value.is_null() && **value != false)
        .map(|(field, value)| format!("the Pod may not set {field} to {value}"))
        .collect()
}

/// A volume with no source is an `emptyDir`.
pub(crate) fn volume_sources(pod: &Pod, is_allowed: fn(&str) -> bool) -> Vec<String> {
    let mut faults = Vec::new();
    for volume in items(&pod.spec.volumes) {
        for (source, settings) in volume.as_object().into_iter().flatten() {
            if source != "name" && !settings.is_null() && !is_allowed(source) {
                let name = volume["name"].as_str().unwrap_or_default();
                faults.push(format!("volume {name} may not be of the type {source}"));
            }
        }
    }
    faults
}

fn host_ports(pod: &Pod) -> Vec<String> {
    let mut faults = Vec::new();
    for container in pod.containers() {
        for port in items(&container.ports).iter().map(|port| &port["hostPort"]) {
            if !port.is_null() && port != 0 {
                faults.push(format!("{container} may not use the hostPort {port}"));
            }
        }
    }
    faults
}

fn host_probes(pod: &Pod) -> Vec<String> {
    let mut faults = Vec::new();
    for container in pod.containers() {
        for (field, handler) in [
            ("livenessProbe", &container.liveness_probe),
            ("readinessProbe", &container.readiness_probe),
            ("startupProbe", &container.startup_probe),
            ("lifecycle.postStart", &container.lifecycle["postStart"]),
            ("lifecycle.preStop", &container.lifecycle["preStop"]),
        ] {
            for action in ["httpGet", "tcpSocket"] {
                let host = &handler[action]["host"];
                if !host.is_null() && host != "" {
                    faults.push(format!("{container} may not set {field}.{action}.host"));
                }
            }
        }
    }
    faults
}

fn se_linux(pod: &Pod) -> Vec<String> {
    let mut faults = pod.forbid("seLinuxOptions.type", |value| is_among(value, SE_LINUX_TYPES));
    faults.extend(pod.forbid("seLinuxOptions.user", |value| value == ""));
    faults.extend(pod.forbid("seLinuxOptions.role", |value| value == ""));
    faults
}

pub(crate) fn seccomp(pod: &Pod) -> Vec<String> {
    pod.forbid("seccompProfile.type", is_confined)
}

fn sysctls(pod: &Pod) -> Vec<String> {
    let names = items(&pod.spec.security_context["sysctls"]).iter().map(|sysctl| &sysctl["name"]);
    let unsafe_names = names.filter(|name| !is_among(name, SAFE_SYSCTLS));
    unsafe_names.map(|name| format!("the Pod may not set the sysctl {name}")).collect()
}
