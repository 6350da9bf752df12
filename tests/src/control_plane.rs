//! etcd, the API server and the controller manager.

use std::{
    net::Ipv4Addr,
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    AUDITED_TENANT, CONTROLLER_USER, User,
    authority::{Authority, new_key},
    node,
    process::{Group, Process, Usage, free_port},
    wait,
};

/// Those that tenants and generated objects depend on. Nothing here runs Pods.
const CONTROLLERS: &str = "namespace-controller,garbage-collector-controller,serviceaccount-controller,\
    clusterrole-aggregation-controller,resourcequota-controller,persistentvolumeclaim-protection-controller";

/// To those who ask for it by this name, the API server shows a certificate that is its own authority.
pub(crate) const SELF_SIGNED_NAME: &str = "self-signed.test";

pub(crate) struct ControlPlane {
    // Declared before `group`, so that they have stopped writing when the directory goes.
    api_server: Mutex<Option<Process>>,
    others: Mutex<Vec<Process>>,
    pub(crate) group: Group,
    pub(crate) authority: Authority,
    etcd_url: String,
    pub(crate) port: u16,
    feature_gates: String,
    /// Whether this is inside the namespaces of a [`crate::Node`].
    on_node: bool,
    serial: AtomicUsize,
}

impl ControlPlane {
    pub(crate) async fn start(feature_gates: String, on_node: bool) -> Self {
        let (group, authority) = (Group::new(), Authority::new());
        let kubernetes_service = Ipv4Addr::from_bits(node::SERVICES.to_bits() + 1).to_string();
        let names = ["127.0.0.1", crate::ForwardProxy::HOST, &kubernetes_service, "kubernetes.default.svc"];
        let (server, token_key) = (authority.server_named(&names), new_key());
        let kubelet_client = authority.client("kube-apiserver", None);
        group.write("kubelet-client.pem", kubelet_client.cert.pem() + &kubelet_client.signing_key.serialize_pem());
        group.write("ca.crt", authority.pem());
        group.write("server.crt", server.cert.pem());
        group.write("server.key", server.signing_key.serialize_pem());
        let self_signed = Authority::self_signed(&[SELF_SIGNED_NAME]).server();
        group.write("self-signed.crt", self_signed.cert.pem());
        group.write("self-signed.key", self_signed.signing_key.serialize_pem());
        group.write("tokens.key", token_key.serialize_pem());
        group.write("tokens.pub", token_key.public_key_pem());
        let audit_policy = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["RequestReceived"],
            "rules": [{"level": "Metadata", "users": [CONTROLLER_USER, format!("{AUDITED_TENANT}-admin")]}],
        });
        group.write("audit-policy.json", audit_policy.to_string());

        let [etcd_url, peer_url] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let mut etcd = go_server("etcd");
        etcd.args(["--data-dir=etcd", "--unsafe-no-fsync", "--logger=zap", "--log-level=error"]);
        etcd.args(["--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url]);
        etcd.args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url]);
        etcd.arg(format!("--initial-cluster=default={peer_url}"));
        let others = Mutex::new(vec![group.spawn("etcd", &mut etcd)]);

        let ((api_server, serial), port) = (Default::default(), free_port());
        let plane = Self { api_server, others, group, authority, etcd_url, port, feature_gates, on_node, serial };
        plane.start_api_server().await;
        plane
    }

    pub(crate) fn api_server_usage(&self) -> Usage {
        Usage::of(self.api_server.lock().as_ref().expect("the API server is running").id())
    }

    pub(crate) fn kill_api_server(&self) {
        self.api_server.lock().take();
    }

    pub(crate) async fn start_api_server(&self) {
        let mut command = go_server("kube-apiserver");
        command.args([format!("--etcd-servers={}", self.etcd_url), format!("--secure-port={}", self.port)]);
        command.arg(format!("--feature-gates={}", self.feature_gates));
        if self.feature_gates.contains("AllAlpha=true") {
            // The APIs of those features have a switch of their own.
            command.arg("--runtime-config=api/all=true");
        } else if self.feature_gates.contains("MutatingAdmissionPolicy=true") {
            command.arg("--runtime-config=admissionregistration.k8s.io/v1beta1=true");
        }
        if self.on_node {
            command.arg(format!("--advertise-address={}", node::ADDRESS));
            command.arg(format!("--service-cluster-ip-range={}/16", node::SERVICES));
            command.arg("--kubelet-preferred-address-types=InternalIP");
            command
                .args(["--kubelet-client-certificate=kubelet-client.pem", "--kubelet-client-key=kubelet-client.pem"]);
        } else {
            command.args(["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"]);
            // With Services on loopback, the API server reaches a webhook without kube-proxy.
            command.args(["--service-cluster-ip-range=127.96.0.0/16", "--endpoint-reconciler-type=none"]);
        }
        command.args([
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--tls-sni-cert-key=self-signed.crt,self-signed.key",
            "--client-ca-file=ca.crt",
            "--authorization-mode=Node,RBAC",
            // As in OpenShift.
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-signing-key-file=tokens.key",
            "--service-account-key-file=tokens.pub",
            "--audit-policy-file=audit-policy.json",
            "--audit-log-path=audit.log",
            "--audit-log-maxsize=4096",
            "--allow-privileged=true",
            "--profiling=false",
        ]);
        *self.api_server.lock() = Some(self.group.spawn("kube-apiserver", &mut command));
        let admin = self.admin().await;
        wait("the API server to be ready", async || {
            self.assert_running();
            admin.get_text("/readyz").await
        })
        .await;
    }

    /// Call this after installing CRDs, because the garbage collector is slow to learn new kinds.
    pub(crate) async fn start_controller_manager(&self) {
        let admin = self.admin().await;
        self.start_controllers("kube-controller-manager", if self.on_node { "*" } else { CONTROLLERS }).await;
        wait("the role admin to be aggregated", async || {
            self.assert_running();
            let role = admin.get("rbac.authorization.k8s.io/v1", "ClusterRole", "admin").await?;
            // Secrets come through `edit` and Namespaces through `view`, which takes a round of aggregation each.
            let rules = role["rules"].to_string();
            (rules.contains("\"secrets\"") && rules.contains("\"namespaces\"")).then_some(())
        })
        .await;
    }

    /// Drops every revision before `revision`.
    pub(crate) async fn compact(&self, revision: &str) {
        let etcd = kube::Client::try_from(kube::Config::new(self.etcd_url.parse().expect("a URL"))).expect("a client");
        let request =
            http::Request::post("/v3/kv/compaction").body(format!(r#"{{"revision": {revision}}}"#).into_bytes());
        etcd.request_text(request.expect("a valid path")).await.expect("etcd compacts");
    }

    pub(crate) async fn start_controllers(&self, name: &'static str, controllers: &str) {
        let mut command = go_server("kube-controller-manager");
        // As in a real cluster, each controller has its own identity, which waivers and wildcards go by.
        let user = self.user("system:kube-controller-manager", None, "default").await;
        command.arg("--kubeconfig").arg(user.kubeconfig()).arg(format!("--controllers={controllers}"));
        command.args(["--use-service-account-credentials", "--service-account-private-key-file=tokens.key"]);
        command.arg("--root-ca-file=ca.crt");
        command.args(["--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=1000"]);
        self.start_server(name, &mut command);
    }

    /// Starts a server that runs for as long as the control plane does.
    pub(crate) fn start_server(&self, name: &str, command: &mut Command) {
        self.others.lock().push(self.group.spawn(name, command));
    }

    pub(crate) fn assert_running(&self) {
        for process in self.api_server.lock().iter_mut().chain(self.others.lock().iter_mut()) {
            process.assert_running();
        }
    }

    /// A name that this control plane has not given out before.
    pub(crate) fn unique(&self, prefix: &str) -> String {
        format!("{prefix}-{}", self.serial.fetch_add(1, Ordering::Relaxed))
    }

    pub(crate) async fn admin(&self) -> User {
        self.user("admin", Some("system:masters"), "default").await
    }

    pub(crate) async fn user(&self, name: &str, group: Option<&str>, namespace: &str) -> User {
        let identity = self.authority.client(name, group);
        let credentials = json!({
            "client-certificate-data": BASE64_STANDARD.encode(identity.cert.pem()),
            "client-key-data": BASE64_STANDARD.encode(identity.signing_key.serialize_pem()),
        });
        User::connect(name, self.kubeconfig(&credentials, namespace)).await
    }

    pub(crate) fn kubeconfig(&self, credentials: &Value, namespace: &str) -> PathBuf {
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "witgate",
            "contexts": [{"name": "witgate", "context": {"cluster": "local", "user": "user", "namespace": namespace}}],
            "users": [{"name": "user", "user": credentials}],
            "clusters": [{"name": "local", "cluster": {
                "server": format!("https://127.0.0.1:{}", self.port),
                "certificate-authority-data": BASE64_STANDARD.encode(self.authority.pem()),
            }}],
        });
        self.group.write(&self.unique("kubeconfig"), format!("{config:#}\n"))
    }
}

fn go_server(program: &str) -> Command {
    let mut command = Command::new(program);
    // Much of a short life goes to collecting garbage otherwise. No proxy setting may divert a call from loopback.
    command.env("GOGC", "400").env("NO_PROXY", "*");
    command
}
