//! Seeded Pods that the API server finds valid, on both sides of every Pod Security rule.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

pub(super) struct Generated {
    pub(super) pod: Value,
    /// One that may be added to it.
    pub(super) ephemeral_container: Value,
}

/// Chooses a Pod's fields. Each is safe unless a draw against `risk` says otherwise.
struct Chooser {
    random: StdRng,
    risk: f64,
    is_windows: bool,
    is_host_process: bool,
    has_user_namespace: bool,
    ports: u16,
}

pub(super) fn generate(seed: u64) -> Generated {
    let mut random = StdRng::seed_from_u64(seed);
    let (risk, is_windows) = ([0.01, 0.03, 0.08, 0.25][seed as usize % 4], random.random_bool(0.15));
    let is_host_process = is_windows && random.random_bool(0.3);
    let has_user_namespace = !is_windows && random.random_bool(0.35);
    let mut chooser = Chooser { random, risk, is_windows, is_host_process, has_user_namespace, ports: 8000 };

    let mut spec = chooser.spec();
    let inherited = spec["securityContext"].clone();
    spec["containers"] = (0..chooser.random.random_range(1..3))
        .map(|n| chooser.container(&format!("app-{n}"), &inherited, true))
        .collect();
    if chooser.random.random_bool(0.4) {
        let is_sidecar = chooser.random.random();
        spec["initContainers"] = json!([chooser.container("init", &inherited, is_sidecar)]);
        spec["initContainers"][0]["restartPolicy"] = json!(is_sidecar.then_some("Always"));
    }
    let mut metadata = json!({"name": format!("pod-{seed}")});
    // The annotation may not contradict a field.
    let has_profile = |context: &Value| !context["appArmorProfile"].is_null();
    if !is_windows && !has_profile(&inherited) && !has_profile(&spec["containers"][0]["securityContext"]) {
        let profile = chooser.pick(json!([null, null, "", "runtime/default", "localhost/own"]), json!(["unconfined"]));
        if !profile.is_null() {
            metadata["annotations"] = json!({"container.apparmor.security.beta.kubernetes.io/app-0": profile});
        }
    }
    chooser.risk = 0.06;
    let ephemeral_container = chooser.container("debug", &inherited, false);
    Generated {
        pod: json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
        ephemeral_container,
    }
}

impl Chooser {
    fn one_of(&mut self, choices: Value) -> Value {
        let choices = choices.as_array().expect("a list of choices");
        choices[self.random.random_range(0..choices.len())].clone()
    }

    fn pick(&mut self, safe: Value, risky: Value) -> Value {
        let is_risky = self.random.random_bool(self.risk);
        self.one_of(if is_risky { risky } else { safe })
    }

    fn flag(&mut self) -> Value {
        self.pick(json!([null, false]), json!([true]))
    }

    fn spec(&mut self) -> Value {
        let mut spec = json!({"securityContext": self.shared_context(&Value::Null)});
        spec["volumes"] = (0..self.random.random_range(0..3)).map(|index| self.volume(index)).collect();
        if self.is_windows {
            spec["os"] = json!({"name": "windows"});
            spec["hostNetwork"] = json!(self.is_host_process);
            return spec;
        }
        spec["os"] = self.one_of(json!([null, {"name": "linux"}]));
        spec["hostUsers"] = if self.has_user_namespace { json!(false) } else { self.one_of(json!([null, true])) };
        for field in ["hostNetwork", "hostPID", "hostIPC"] {
            spec[field] = if self.has_user_namespace { Value::Null } else { self.flag() };
        }
        // Sysctls are refused for a namespace that the Pod shares with its node.
        if spec["hostNetwork"] != true && spec["hostIPC"] != true && self.random.random_bool(0.7) {
            let safe = json!([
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
            ]);
            let risky = json!(["kernel.msgmax", "net.ipv4.tcp_notsent_lowat", "net/ipv4/tcp_syncookies"]);
            spec["securityContext"]["sysctls"] = json!([{"name": self.pick(safe, risky), "value": "1"}]);
        }
        spec
    }

    fn volume(&mut self, index: usize) -> Value {
        let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let safe = json!([
            {}, {"emptyDir": {}}, {"configMap": {"name": "a"}}, {"secret": {"secretName": "a"}}, {"downwardAPI": {}},
            {"projected": {}}, {"csi": {"driver": "example.com"}}, {"persistentVolumeClaim": {"claimName": "a"}},
            {"ephemeral": {"volumeClaimTemplate": {"spec": claim}}}, {"image": {"reference": "model:1"}},
        ]);
        let risky = json!([
            {"hostPath": {"path": "/"}}, {"hostPath": {"path": "/var/log"}},
            {"nfs": {"server": "files.example.com", "path": "/"}}, {"flexVolume": {"driver": "example.com/a"}},
        ]);
        let mut volume = self.pick(safe, risky);
        volume["name"] = json!(format!("volume-{index}"));
        volume
    }

    /// The fields that a Pod and a container both have. What the Pod sets, a container often leaves out.
    fn shared_context(&mut self, inherited: &Value) -> Value {
        let is_pod = inherited.is_null();
        let optional = |field: &str, mut choices: Vec<Value>| {
            if is_pod || !inherited[field].is_null() {
                choices.push(Value::Null);
            }
            json!(choices)
        };
        let mut context =
            json!({"runAsNonRoot": self.pick(optional("runAsNonRoot", vec![json!(true)]), json!([null, false]))});
        if self.is_windows {
            // Either the Pod says it for all, or each container does.
            let is_said = !inherited["windowsOptions"].is_null();
            if if is_pod { self.random.random() } else { !is_said } {
                context["windowsOptions"] = json!({"hostProcess": self.is_host_process});
            }
            return context;
        }
        let confined = vec![json!({"type": "RuntimeDefault"}), json!({"type": "Localhost", "localhostProfile": "own"})];
        let unconfined = json!({"type": "Unconfined"});
        context["seccompProfile"] = self.pick(optional("seccompProfile", confined.clone()), json!([null, unconfined]));
        context["appArmorProfile"] =
            self.pick(json!([null, null, null, confined[0], confined[1]]), json!([unconfined]));
        context["runAsUser"] = self.pick(json!([null, 1, 1000]), json!([0]));
        let safe = json!([
            null, {"level": "s0:c1"}, {"type": "container_t"}, {"type": "container_init_t"},
            {"type": "container_kvm_t"}, {"type": "container_engine_t"},
        ]);
        context["seLinuxOptions"] =
            self.pick(safe, json!([{"type": "spc_t"}, {"user": "system_u"}, {"role": "system_r"}]));
        context
    }

    /// Only a container that keeps running may have ports, probes and hooks.
    fn container(&mut self, name: &str, inherited: &Value, keeps_running: bool) -> Value {
        let mut context = self.shared_context(inherited);
        if !self.is_windows {
            context["privileged"] = self.flag();
            let escalation = self.pick(json!([false]), json!([null, true]));
            context["allowPrivilegeEscalation"] = if context["privileged"] == true { Value::Null } else { escalation };
            let default = self.one_of(json!([
                "AUDIT_WRITE",
                "CHOWN",
                "DAC_OVERRIDE",
                "FOWNER",
                "FSETID",
                "KILL",
                "MKNOD",
                "SETFCAP",
                "SETGID",
                "SETPCAP",
                "SETUID",
                "SYS_CHROOT",
            ]));
            let risky =
                json!([[default], [default], [default], ["NET_RAW"], [default, "SYS_ADMIN"], ["chown"], ["ALL"]]);
            context["capabilities"] = json!({
                "add": self.pick(json!([null, ["NET_BIND_SERVICE"]]), risky),
                "drop": self.pick(json!([["ALL"], ["KILL", "ALL"]]), json!([null, ["all"], ["NET_RAW"]])),
            });
            let unmasked = if self.has_user_namespace { "Unmasked" } else { "Default" };
            context["procMount"] = self.pick(json!([null, "Default"]), json!([unmasked]));
        }
        let mut container = json!({"name": name, "image": "app:1", "securityContext": context});
        if keeps_running {
            self.ports += 1;
            let host_port = self.pick(json!([null, 0]), json!([self.ports]));
            container["ports"] = json!([{"containerPort": self.ports, "hostPort": host_port}]);
            let action = self.one_of(json!(["httpGet", "tcpSocket"]));
            let host = self.pick(json!([null, ""]), json!(["other.example.com"]));
            let handler = json!({action.as_str().expect("a name"): {"port": 80, "host": host}});
            match self.random.random_range(0..5) {
                hook @ 0..2 => container["lifecycle"] = json!({(["postStart", "preStop"][hook]): handler}),
                probe => container[["livenessProbe", "readinessProbe", "startupProbe"][probe - 2]] = handler,
            }
        }
        container
    }
}
