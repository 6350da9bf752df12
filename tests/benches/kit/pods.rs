//! An endless supply of valid Pods that all differ. Every third breaks a rule or two.

use rand::{prelude::*, rngs::StdRng};
use serde_json::{Value, json};

use crate::support::with;

/// How large a Pod is.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    /// Two to four containers, and about 4 KB.
    Usual,
    Containers(usize),
    /// Three containers, filled up with environment variables.
    Kilobytes(usize),
}

/// What a set of policies asks of a Pod, where sets differ.
#[derive(Clone, Copy)]
pub(crate) struct Conventions {
    pub(super) registry: &'static str,
    pub(super) label: &'static str,
    pub(super) dropped_capability: &'static str,
}

pub(crate) struct Pods {
    random: StdRng,
    conventions: Conventions,
    shape: Shape,
    made: usize,
}

/// The size of an environment variable as JSON.
const VARIABLE_BYTES: usize = 56;

impl Pods {
    pub(super) fn new(conventions: Conventions, shape: Shape) -> Self {
        Self { random: StdRng::seed_from_u64(super::seed()), conventions, shape, made: 0 }
    }

    pub(crate) fn first(self, count: usize) -> Vec<Value> {
        self.take(count).collect()
    }

    fn word(&mut self) -> String {
        format!("{:08x}", self.random.random::<u32>())
    }

    fn container(&mut self, number: usize) -> Value {
        let count = match self.shape {
            Shape::Kilobytes(size) => size * 1000 / VARIABLE_BYTES / 3,
            _ => self.random.random_range(4..14),
        };
        let variable = |index| json!({"name": format!("OPTION_{index:05}"), "value": self.word() + "-settings-01"});
        let variables: Value = (0..count).map(variable).collect();
        let (name, digest) = (format!("part-{number}"), String::from_iter([(); 8].map(|()| self.word())));
        let mut between = |least: u32, most: u32| self.random.random_range(least..=most);
        let (port, user) = (between(2000, 9000), between(101, 199));
        let amounts = json!({"cpu": format!("{}m", between(25, 190)), "memory": format!("{}Mi", between(32, 960))});
        let probe = |path| json!({"httpGet": {"path": path, "port": port}, "timeoutSeconds": 2});
        json!({
            "name": name,
            "image":
                format!("{}/{name}:{}.{}@sha256:{digest}", self.conventions.registry, between(1, 9), between(0, 40)),
            "command": ["/bin/service", "--listen", format!(":{port}")],
            "env": variables,
            "ports": [{"containerPort": port, "protocol": "TCP"}],
            "resources": {"requests": amounts, "limits": with(amounts.clone(), json!({"ephemeral-storage": "64Mi"}))},
            "livenessProbe": probe("/alive"),
            "readinessProbe": probe("/ready"),
            "volumeMounts": [{"name": "settings", "mountPath": "/etc/service", "readOnly": true}],
            "securityContext": {
                "runAsUser": user, "runAsGroup": user, "runAsNonRoot": true,
                "readOnlyRootFilesystem": true, "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL", self.conventions.dropped_capability]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        })
    }

    /// A merge patch for a container.
    fn fault(&mut self) -> Value {
        let faults = [
            json!({"resources": {"limits": {"cpu": "3", "memory": "6Gi"}}}),
            json!({"resources": {"limits": null}}),
            json!({"livenessProbe": null}),
            json!({"securityContext": {"readOnlyRootFilesystem": false, "allowPrivilegeEscalation": true}}),
            json!({"securityContext": {"runAsUser": 0, "runAsNonRoot": false}}),
            json!({"securityContext": {"capabilities": {"add": ["SYS_PTRACE"], "drop": ["NET_RAW"]}}}),
            json!({"ports": [{"containerPort": 22, "hostPort": 22, "protocol": "TCP"}]}),
            json!({"env": [{"name": "DB_PASSWORD", "value": self.word()}]}),
            json!({"volumeMounts": [{"name": "settings", "mountPath": "/etc/service"}]}),
        ];
        faults[self.random.random_range(0..faults.len())].clone()
    }
}

impl Iterator for Pods {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let count = match self.shape {
            Shape::Usual => self.random.random_range(2..=4),
            Shape::Containers(count) => count,
            Shape::Kilobytes(_) => 3,
        };
        let mut containers: Vec<_> = (0..count).map(|number| self.container(number)).collect();
        if self.made.is_multiple_of(3) {
            let faulty = &mut containers[self.random.random_range(0..count)];
            json_patch::merge(faulty, &self.fault());
            // So that even three Pods give a policy on images something to deny.
            if self.made.is_multiple_of(6) {
                faulty["image"] = json!("elsewhere.example.com/tool:latest");
            }
        }
        self.made += 1;
        let app = format!("shop-{}", self.word());
        Some(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": format!("{app}-{}", self.made),
                "namespace": "default",
                "labels": {"app": app, self.conventions.label: "checkout"},
                "annotations": {"example.com/revision": self.word()},
            },
            "spec": {
                "automountServiceAccountToken": false,
                "securityContext": {"fsGroup": 120, "supplementalGroups": [130]},
                "containers": containers,
                "volumes": [{"name": "settings", "configMap": {"name": app}}],
            },
        }))
    }
}
