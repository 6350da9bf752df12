//! One Pod of the controller's Deployment, as a local process.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::{Command, ExitStatus},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::request::Builder;
use kube::{Client, Config, api::PostParams, client::Body};
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpSocket};

use crate::{
    Container, NAMESPACE, Refusal, Relay, Rewriter, Usage,
    control_plane::ControlPlane,
    process::{Process, read_log},
    user::text,
    wait, witgate_binary,
};

/// A restart keeps the Pod's name, address, volumes and log, as a container's restart does.
pub struct Replica {
    process: Mutex<Option<Process>>,
    plane: Arc<ControlPlane>,
    name: String,
    address: SocketAddr,
}

impl Replica {
    pub(crate) fn new(plane: Arc<ControlPlane>, address: SocketAddr) -> Self {
        Self { process: Mutex::default(), name: plane.unique("witgate"), plane, address }
    }

    /// The Pod's name, under which it holds the lease.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Starts it and waits until it is ready.
    pub async fn start(&self) {
        self.spawn().await;
        self.ready().await;
    }

    /// Starts it as the Deployment now says, with the token of the Deployment's ServiceAccount.
    pub async fn spawn(&self) {
        self.spawn_with_kubeconfig(str::to_owned).await;
    }

    /// As [`Self::spawn`], with its requests to the API server passing through `relay`.
    pub async fn spawn_behind(&self, relay: &Relay) {
        self.spawn_for(relay.port).await;
    }

    /// As [`Self::spawn`], with its requests to the API server passing through `rewriter`.
    pub async fn spawn_through(&self, rewriter: &Rewriter) {
        self.spawn_for(rewriter.port).await;
    }

    async fn spawn_for(&self, api_port: u16) {
        let [direct, rerouted] = [self.plane.port, api_port].map(|port| format!("127.0.0.1:{port}"));
        self.spawn_with_kubeconfig(|kubeconfig| kubeconfig.replace(&direct, &rerouted)).await;
    }

    /// As [`Self::spawn`], with what `edit` makes of its kubeconfig.
    pub async fn spawn_with_kubeconfig(&self, edit: impl FnOnce(&str) -> String) {
        let (container, kubeconfig) = self.pod().await;
        let edited = edit(&std::fs::read_to_string(&kubeconfig).expect("a readable kubeconfig"));
        std::fs::write(&kubeconfig, edited).expect("a writable kubeconfig");
        let container = container.rooted_at(&self.plane.group.path(&self.name));
        let mut command = Command::new(witgate_binary());
        command.args(container.arguments).env_clear().envs(container.environment).env("KUBECONFIG", kubeconfig);
        self.spawn_command(&mut command);
    }

    /// Starts it through a command of the test's own, made from [`Self::pod`].
    pub fn spawn_command(&self, command: &mut Command) {
        let mut process = self.process.lock();
        assert!(process.is_none(), "{} is already running", self.name);
        *process = Some(self.plane.group.spawn(&self.name, command));
    }

    /// Its container, and a kubeconfig in place of the mounted token.
    pub async fn pod(&self) -> (Container, PathBuf) {
        let admin = self.plane.admin().await.within(NAMESPACE);
        let deployment = admin.get("apps/v1", "Deployment", "witgate").await.expect("the chart is installed");
        let account = text(&deployment, "/spec/template/spec/serviceAccountName");
        let request = json!({"spec": {"expirationSeconds": 30 * 24 * 3600}});
        let accounts = admin.api("v1", "ServiceAccount").await.expect("a built-in kind");
        let token = accounts.create_subresource("token", account, &PostParams::default(), &request).await;
        let token: Value = token.expect("the ServiceAccount exists");
        let kubeconfig = self.plane.kubeconfig(&json!({"token": token["status"]["token"]}), NAMESPACE);
        (Container::of(&deployment, &self.name, self.address.ip()), kubeconfig)
    }

    pub async fn ready(&self) {
        wait("the controller to be ready", async || {
            self.assert_running();
            self.get("/readyz").await
        })
        .await;
    }

    /// Ends it at once, as a crash would.
    pub fn kill(&self) {
        self.process.lock().take();
    }

    /// Asks it to end, as a kubelet would, and waits until it has.
    pub async fn stop(&self) -> ExitStatus {
        self.with_process(|process| process.terminate());
        let status = wait("the controller to exit", async || self.with_process(Process::exit_status)).await;
        self.kill();
        status
    }

    /// Empties its volumes, as for a new Pod.
    pub fn wipe_volumes(&self) {
        std::fs::remove_dir_all(self.plane.group.path(&self.name)).expect("it has run before");
    }

    /// Kills it and starts it again.
    pub async fn restart(&self) {
        self.kill();
        self.start().await;
    }

    pub fn assert_running(&self) {
        self.with_process(Process::assert_running);
    }

    pub fn usage(&self) -> Usage {
        Usage::of(self.with_process(|process| process.id()))
    }

    /// All that it has logged, across restarts.
    pub fn log(&self) -> String {
        read_log(&self.log_path())
    }

    pub fn log_path(&self) -> PathBuf {
        self.plane.group.path(&format!("{}.log", self.name))
    }

    /// Asks it directly, and like a kubelet's probe without checking its certificate.
    pub async fn get(&self, path: &str) -> Result<String, Refusal> {
        self.send(http::Request::get(path), Vec::new(), None).await
    }

    /// Asks it where `kubectl port-forward` would: on 127.0.0.1, which only one replica of a cluster can have here.
    pub async fn forward(&self, method: &str, path: &str, body: &str) -> Result<String, Refusal> {
        let request = http::Request::builder().method(method).uri(path);
        send((Ipv4Addr::LOCALHOST, self.address.port()).into(), request, body.into(), None).await
    }

    /// Reads its metrics with a bearer token.
    pub async fn scrape(&self, token: &str) -> Result<String, Refusal> {
        self.send(http::Request::get("/metrics").header("authorization", format!("Bearer {token}")), Vec::new(), None)
            .await
    }

    /// As [`Self::post`], from another loopback address.
    pub async fn post_from(&self, source: IpAddr, route: &str, json: impl Into<Vec<u8>>) -> Result<String, Refusal> {
        let relay = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a free port");
        let (address, socket) = (relay.local_addr().expect("an address"), TcpSocket::new_v4().expect("a socket"));
        socket.bind((source, 0).into()).expect("a loopback address");
        let mut onward = socket.connect(self.address).await.expect("the replica listens");
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut relay.accept().await?.0, &mut onward).await });
        let request = http::Request::post(format!("/{}{route}", self.secret().await));
        send(address, request, json.into(), None).await
    }

    /// Calls a route such as `/validate` as the API server would.
    pub async fn post(&self, route: &str, json: impl Into<Vec<u8>>) -> Result<String, Refusal> {
        self.post_to(&format!("/{}{route}", self.secret().await), json).await
    }

    /// Posts to exactly this path.
    pub async fn post_to(&self, path: &str, json: impl Into<Vec<u8>>) -> Result<String, Refusal> {
        self.send(http::Request::post(path).header("content-type", "application/json"), json.into(), None).await
    }

    /// The password that the webhook entries' paths start with.
    pub async fn secret(&self) -> String {
        let admin = self.plane.admin().await;
        let guard =
            admin.get("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "witgate-guard").await;
        let guard = guard.expect("the chart is installed");
        text(&guard, "/webhooks/0/clientConfig/service/path").split('/').nth(1).expect("an absolute path").to_owned()
    }

    /// Connects afresh and checks its certificate as the API server would for a webhook entry.
    pub async fn is_trusted_by(&self, entry: &Value) -> Result<(), Refusal> {
        let pem = BASE64_STANDARD.decode(text(entry, "/clientConfig/caBundle")).expect("base64");
        let roots = CertificateDer::pem_slice_iter(&pem).map(|der| der.expect("PEM").to_vec()).collect();
        self.send(http::Request::get("/healthz"), Vec::new(), Some(roots)).await.map(drop)
    }

    async fn send(&self, request: Builder, body: Vec<u8>, roots: Option<Vec<Vec<u8>>>) -> Result<String, Refusal> {
        send(self.address, request, body, roots).await
    }

    fn with_process<T>(&self, action: impl FnOnce(&mut Process) -> T) -> T {
        action(self.process.lock().as_mut().unwrap_or_else(|| panic!("{} is not running", self.name)))
    }
}

async fn send(
    address: SocketAddr,
    request: Builder,
    body: Vec<u8>,
    roots: Option<Vec<Vec<u8>>>,
) -> Result<String, Refusal> {
    let mut config = Config::new(format!("https://{address}").parse().expect("a valid address"));
    config.accept_invalid_certs = roots.is_none();
    config.root_cert = Some(roots.unwrap_or_default());
    config.tls_server_name = Some(format!("witgate.{NAMESPACE}.svc"));
    config.default_retry = false;
    let response = Client::try_from(config)?.send(request.body(Body::from(body)).expect("a valid path")).await?;
    let status = response.status();
    let message = String::from_utf8_lossy(&response.into_body().collect_bytes().await?).into_owned();
    if status.is_success() { Ok(message) } else { Err(Refusal { code: status.as_u16(), message }) }
}
