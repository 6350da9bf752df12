//! A control plane with witgate installed.

use std::{
    ffi::OsString,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::{Arc, LazyLock},
    thread,
};

use serde_json::{Value, json};
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};

use crate::{
    Audit, Output, Replica, Usage, User,
    control_plane::{ControlPlane, SELF_SIGNED_NAME},
    process::{free_port, tail},
    proxy::Proxy,
    repository, run,
    user::{items, text},
    wait,
};

/// Where the chart is installed.
pub const NAMESPACE: &str = "witgate-system";
/// Whom the controller acts as.
pub const CONTROLLER_USER: &str = "system:serviceaccount:witgate-system:witgate";

/// Control planes that tests may hold at once, beside the shared one. More only slow each other down.
static SLOTS: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(thread::available_parallelism().map_or(2, usize::from).clamp(3, 4)));

/// How a cluster differs from the default: the chart with its own values, and one controller running.
#[derive(Clone, Debug)]
pub struct Setup {
    chart: Option<PathBuf>,
    helm: OsString,
    values: Value,
    replicas: u8,
    running: bool,
    feature_gates: String,
    on_node: bool,
}

impl Default for Setup {
    fn default() -> Self {
        let chart = Some(repository().join("charts/witgate"));
        let feature_gates = String::new();
        Self {
            chart,
            helm: "helm".into(),
            values: json!({}),
            replicas: 1,
            running: true,
            feature_gates,
            on_node: false,
        }
    }
}

impl Setup {
    pub fn new() -> Self {
        Self::default()
    }

    /// Kubernetes alone, with neither chart nor controller.
    pub fn bare() -> Self {
        Self { chart: None, ..Self::new() }
    }

    /// The chart's values, as in a values file.
    pub fn values(self, values: Value) -> Self {
        Self { values, ..self }
    }

    /// With more than one, each has an address of its own and a proxy listens on the Service's.
    pub fn replicas(self, replicas: u8) -> Self {
        Self { replicas, ..self }
    }

    /// Installs the chart, and leaves starting the controller to the test.
    pub fn stopped(self) -> Self {
        Self { running: false, ..self }
    }

    /// For the API server, such as `ImageVolume=true`, with commas between them.
    pub fn feature_gates(self, gates: &str) -> Self {
        Self { feature_gates: gates.to_owned(), ..self }
    }

    pub(crate) fn on_node(self) -> Self {
        Self { on_node: true, ..self }
    }

    /// Another Helm than the one on PATH.
    pub fn helm(self, program: impl Into<OsString>) -> Self {
        Self { helm: program.into(), ..self }
    }

    /// Another chart than the sources', such as a packaged one.
    pub fn chart(self, path: impl Into<PathBuf>) -> Self {
        Self { chart: Some(path.into()), ..self }
    }
}

/// One test's view of a cluster. Its clients belong to that test's runtime.
pub struct TestCluster {
    installation: Arc<Installation>,
    admin: User,
}

struct Installation {
    proxy: Option<Proxy>,
    replicas: Vec<Arc<Replica>>,
    plane: Arc<ControlPlane>,
    setup: Setup,
    port: u16,
    _slot: Option<SemaphorePermit<'static>>,
}

impl TestCluster {
    /// The default cluster that all tests of this binary share. Keep to namespaces of your own, and make cluster-wide
    /// policies and templates match only those.
    pub async fn shared() -> Self {
        static SHARED: OnceCell<Arc<Installation>> = OnceCell::const_new();
        let launch = async || Self::launch(Setup::new(), None).await.installation.clone();
        Self::view(SHARED.get_or_init(launch).await.clone()).await
    }

    /// A cluster of this test's own, which ends when it is dropped.
    pub async fn start(setup: Setup) -> Self {
        Self::launch(setup, SLOTS.acquire().await.ok()).await
    }

    async fn launch(setup: Setup, slot: Option<SemaphorePermit<'static>>) -> Self {
        let plane = Arc::new(ControlPlane::start(setup.feature_gates.clone(), setup.on_node).await);
        let mut installation =
            Installation { proxy: None, replicas: Vec::new(), plane, setup, port: free_port(), _slot: slot };
        if installation.setup.chart.is_some() {
            installation.install().await;
        }
        let cluster = Self::view(Arc::new(installation)).await;
        let running = cluster.installation.setup.running && !cluster.installation.replicas.is_empty();
        for replica in cluster.replicas().filter(|_| running) {
            replica.spawn().await;
        }
        cluster.plane().start_controller_manager().await;
        if running {
            cluster.serving().await;
        }
        cluster
    }

    async fn view(installation: Arc<Installation>) -> Self {
        Self { admin: installation.plane.admin().await, installation }
    }

    /// Waits until every replica is ready and the API server can call the Service.
    pub async fn serving(&self) {
        for replica in self.replicas() {
            replica.ready().await;
            if let Some(proxy) = &self.installation.proxy {
                wait("the proxy to see a replica ready", async || proxy.endpoints().contains(&replica.address())).await;
            }
        }
        let probe = json!({
            "apiVersion": "witgate.dev/v1alpha1",
            "kind": "ClusterWasmPolicy",
            "metadata": {"name": "probe"},
            "spec": {"source": {}},
        });
        wait("the API server to reach the webhook", async || match self.admin.dry_run().create(&probe).await {
            Err(refusal) if refusal.message.contains("failed calling webhook") => Err(refusal),
            _ => Ok(()),
        })
        .await;
    }

    /// The cluster's administrator, in the namespace `default`.
    pub fn admin(&self) -> &User {
        &self.admin
    }

    /// Someone without any rights, until a binding names them.
    pub async fn user(&self, name: &str, default_namespace: &str) -> User {
        self.plane().user(name, None, default_namespace).await
    }

    /// Another TLS name of the API server, and in PEM the certificate for it, which is its own authority.
    pub fn self_signed_server(&self) -> (&'static str, String) {
        let certificate = std::fs::read_to_string(self.plane().group.path("self-signed.crt"));
        (SELF_SIGNED_NAME, certificate.expect("the control plane wrote it"))
    }

    /// An administrator's certificate of X.509 v1, as MicroK8s issues it, and its key. Both are in PEM.
    pub fn version_1_admin(&self) -> (String, String) {
        self.plane().authority.version_1_client("admin", "system:masters")
    }

    /// A name such as `prefix-7` that no other test has.
    pub fn unique(&self, prefix: &str) -> String {
        self.plane().unique(prefix)
    }

    /// Creates a namespace with a unique name, ready for Pods.
    pub async fn namespace(&self, prefix: &str) -> String {
        let name = self.unique(prefix);
        self.create_namespace(&name).await;
        name
    }

    /// A new namespace with a unique name, and a user who is its `admin` and nothing else.
    pub async fn tenant(&self, prefix: &str) -> User {
        self.tenant_named(&self.unique(prefix)).await
    }

    /// As [`Self::tenant`], for a cluster where the exact name is free.
    pub async fn tenant_named(&self, namespace: &str) -> User {
        self.create_namespace(namespace).await;
        let user = self.user(&format!("{namespace}-admin"), namespace).await;
        let binding = json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "RoleBinding",
            "metadata": {"name": "tenant", "namespace": namespace},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "admin"},
            "subjects": [{"kind": "User", "name": user.name()}],
        });
        self.admin.create(binding).await.expect("the administrator may bind");
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/default");
        wait("the tenant's rights", async || user.get_text(&path).await).await;
        user
    }

    async fn create_namespace(&self, name: &str) {
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        self.admin.create(namespace).await.expect("the namespace is admitted");
        let admin = self.admin.within(name);
        wait("the default ServiceAccount", async || admin.get("v1", "ServiceAccount", "default").await).await;
    }

    /// Waits until `object` is `Ready` at its current generation, and gives it as stored.
    pub async fn ready(&self, object: &Value) -> Value {
        self.ready_condition(object, "True", "").await.0
    }

    /// Waits until `object` is not `Ready` at its current generation, with `cause` in the reason or the message. Gives
    /// the condition.
    pub async fn not_ready(&self, object: &Value, cause: &str) -> Value {
        self.ready_condition(object, "False", cause).await.1
    }

    /// Waits until every policy that has a revision in force has audit's counts, which are its last write. For a cluster
    /// of the test's own, in which audit skips no policy.
    pub async fn audited(&self) {
        for plural in ["clusterwasmpolicies", "wasmpolicies"] {
            wait(&format!("audit's counts in the {plural}"), async || {
                let listed = self.admin.get_text(&format!("/apis/witgate.dev/v1alpha1/{plural}")).await;
                let listed: Value = listed.map_err(|refusal| refusal.message)?.parse().unwrap_or_default();
                let is_due =
                    |policy: &&Value| policy["status"]["active"].is_object() && policy["status"]["audit"].is_null();
                items(&listed["items"])
                    .find(is_due)
                    .map_or(Ok(()), |policy| Err(policy["metadata"]["name"].to_string()))
            })
            .await;
        }
    }

    async fn ready_condition(&self, object: &Value, status: &str, cause: &str) -> (Value, Value) {
        let what = format!("{} {} to have Ready={status} {cause}", object["kind"], object["metadata"]["name"]);
        wait(what.trim_end(), async || {
            let stored = self.admin.refresh(object).await.ok_or("no such object")?;
            let found = items(&stored["status"]["conditions"]).find(|condition| {
                condition["type"] == "Ready"
                    && condition["status"] == status
                    && condition["observedGeneration"] == stored["metadata"]["generation"]
                    && ["/reason", "/message"].iter().any(|field| text(condition, field).contains(cause))
            });
            found.map(|condition| (stored.clone(), condition.clone())).ok_or_else(|| stored["status"].to_string())
        })
        .await
    }

    /// The first replica, which is the only one unless [`Setup::replicas`] says otherwise.
    pub fn controller(&self) -> &Replica {
        self.replicas().next().expect("the chart is installed")
    }

    pub fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.installation.replicas.iter().map(Arc::as_ref)
    }

    pub async fn lease_holder(&self) -> Option<&Replica> {
        let lease = self.admin.within(NAMESPACE).get("coordination.k8s.io/v1", "Lease", "witgate").await?;
        self.replicas().find(|replica| lease["spec"]["holderIdentity"] == replica.name())
    }

    /// The token of a new ServiceAccount that may read all metrics.
    pub async fn scraper_token(&self) -> String {
        let (admin, name) = (&self.admin, self.unique("scraper"));
        let (role, account) = (format!("--clusterrole={name}"), format!("--serviceaccount=default:{name}"));
        admin.kubectl(["create", "serviceaccount", &name]).await.success();
        admin.kubectl(["create", "clusterrole", &name, "--verb=get", "--non-resource-url=/metrics"]).await.success();
        admin.kubectl(["create", "clusterrolebinding", &name, &role, &account]).await.success();
        let token = admin.kubectl(["create", "token", &name]).await.success().trim().to_owned();
        wait("the right to scrape", async || self.controller().scrape(&token).await).await;
        token
    }

    /// The controller's requests from now on.
    pub fn audit(&self) -> Audit {
        Audit::from_now(self.plane().group.path("audit.log"))
    }

    pub fn api_server_usage(&self) -> Usage {
        self.plane().api_server_usage()
    }

    /// Has Kubernetes create the Pods of workloads, with one Node for those of DaemonSets. They still never run.
    pub async fn start_workload_controllers(&self) {
        let controllers = ["deployment", "replicaset", "statefulset", "daemonset", "job", "cronjob"];
        self.plane()
            .start_controllers("workloads", &controllers.map(|name| format!("{name}-controller")).join(","))
            .await;
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}});
        self.admin.create(node).await.expect("the Node is admitted");
        self.admin.patch("v1", "Node", "node", json!({"spec": {"taints": null}})).await.expect("its taint can go");
    }

    /// Has Kubernetes fill in the Secrets that ask for a ServiceAccount's token.
    pub async fn start_token_controller(&self) {
        self.plane().start_controllers("tokens", "serviceaccount-token-controller").await;
    }

    /// Gives the chart's Service another address. Replicas keep listening on the one that it had first.
    pub async fn move_service(&self, address: IpAddr) {
        let admin = self.admin.within(NAMESPACE);
        let mut service = admin.get("v1", "Service", "witgate").await.expect("the chart has a Service");
        (service["spec"]["clusterIP"], service["spec"]["clusterIPs"]) = (json!(address), json!([address]));
        service["metadata"]["resourceVersion"].take();
        admin.delete("v1", "Service", "witgate").await.expect("it exists");
        wait("the address to be free", async || admin.create(&service).await).await;
    }

    pub fn kill_api_server(&self) {
        self.plane().kill_api_server();
    }

    pub async fn start_api_server(&self) {
        self.plane().start_api_server().await;
    }

    pub async fn restart_api_server(&self) {
        self.kill_api_server();
        self.start_api_server().await;
    }

    /// Has the API server forget all but the present, as it does after some minutes.
    pub async fn expire_history(&self) {
        let written = self
            .admin
            .create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"generateName": "now-"}}))
            .await;
        self.plane().compact(text(&written.expect("it is admitted"), "/metadata/resourceVersion")).await;
        self.restart_api_server().await;
    }

    /// `helm upgrade` to other values. Replicas take up new arguments when they next start.
    pub async fn upgrade(&self, values: Value) -> Output {
        self.installation.release("upgrade", &values).await
    }

    /// `helm install` with the first values, after an uninstall. The Service gets a [new address](Self::move_service).
    pub async fn reinstall(&self) -> Output {
        self.installation.release("install", &self.installation.setup.values).await
    }

    /// Runs Helm as the administrator, in witgate's namespace.
    pub async fn helm(&self, arguments: &[&str]) -> Output {
        run(self.admin.command(&self.installation.setup.helm).args(arguments).args(["--namespace", NAMESPACE])).await
    }

    /// Writes a file that lasts as long as the cluster.
    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        self.plane().group.write(&format!("{}-{name}", self.unique("file")), contents)
    }

    pub(crate) fn plane(&self) -> &ControlPlane {
        &self.installation.plane
    }
}

impl Drop for TestCluster {
    fn drop(&mut self) {
        for replica in self.replicas().filter(|_| thread::panicking()) {
            eprintln!("---- the end of {}'s log ----\n{}", replica.name(), tail(&replica.log_path()));
        }
    }
}

impl Installation {
    async fn install(&mut self) {
        self.release("install", &self.setup.values).await.success();
        let admin = self.plane.admin().await.within(NAMESPACE);
        wait("witgate's kinds to be served", async || admin.api("witgate.dev/v1alpha1", "WasmTemplate").await).await;
        let service = admin.get("v1", "Service", "witgate").await.expect("the chart has a Service");
        let ip: Ipv4Addr = text(&service, "/spec/clusterIP").parse().expect("an IPv4 address");
        let replica = |ip: Ipv4Addr| Arc::new(Replica::new(self.plane.clone(), SocketAddr::from((ip, self.port))));
        if self.setup.replicas == 1 {
            self.replicas = vec![replica(ip)];
        } else {
            self.replicas = (1..=self.setup.replicas).map(|host| replica(Ipv4Addr::new(127, 97, 0, host))).collect();
            self.proxy = Some(Proxy::start((ip, self.port).into(), self.replicas.clone()).await);
        }
    }

    async fn release(&self, verb: &str, values: &Value) -> Output {
        let values = self.plane.group.write(&self.plane.unique("values"), values.to_string());
        let mut helm = self.plane.admin().await.command(&self.setup.helm);
        helm.args([verb, "witgate"]).args(&self.setup.chart).arg("--values").arg(values);
        // With no kube-proxy to translate, the Service's port must be the one that the controller listens on.
        helm.arg(format!("--set=port={0},service.port={0}", self.port));
        run(helm.args(["--namespace", NAMESPACE, "--create-namespace"])).await
    }
}
