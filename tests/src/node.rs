//! A cluster with one node that really runs Pods: a kubelet, containerd, a CNI bridge and kube-proxy.

mod daemons;
mod isolation;

use std::{net::Ipv4Addr, path::PathBuf};

pub(crate) use daemons::{ADDRESS, SERVICES};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{NAMESPACE, Output, Setup, TestCluster, items, run, text, wait};

/// An image that runs `curl`.
pub const CURL_IMAGE: &str = "witgate.invalid/curl:1";
/// An image that runs until it is killed.
pub const PAUSE_IMAGE: &str = "witgate.invalid/pause:1";

/// The test's own cluster, with witgate's image on the node and nothing installed.
pub struct Node {
    cluster: TestCluster,
}

impl Node {
    /// Runs the calling test again, in new user, network, mount and PID namespaces that have no route out, and there
    /// calls `test`. That process has none of the machine's rights, and finds copies of `inputs` with [`Self::input`].
    pub fn test(inputs: impl FnOnce() -> Vec<PathBuf>, test: impl AsyncFnOnce(Self)) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        if isolation::is_inside() {
            runtime.block_on(async { test(Self::start().await).await });
        } else {
            runtime.block_on(isolation::run_test_inside(&inputs()));
        }
    }

    async fn start() -> Self {
        daemons::prepare_host().await;
        let node = Self { cluster: TestCluster::start(Setup::bare().on_node()).await };
        daemons::start(node.cluster.plane()).await;
        for image in isolation::IMAGES {
            node.import(image).await;
        }
        let admin = node.cluster.admin();
        wait("the node to be ready", async || {
            node.cluster.plane().assert_running();
            let stored = admin.get("v1", "Node", daemons::NAME).await?;
            (is_ready(&stored) && stored["spec"]["taints"].is_null()).then_some(())
        })
        .await;
        node
    }

    pub fn cluster(&self) -> &TestCluster {
        &self.cluster
    }

    pub fn address(&self) -> Ipv4Addr {
        ADDRESS
    }

    /// The copy of one of the test's inputs, by its file name.
    pub fn input(&self, name: &str) -> PathBuf {
        isolation::shared_dir().join(name)
    }

    /// Loads an archive among the inputs as kind and k3s do.
    pub async fn import(&self, name: &str) {
        let mut ctr = Command::new("ctr");
        run(ctr.args(["--namespace=k8s.io", "images", "import", "--all-platforms", "--digests"]).arg(self.input(name)))
            .await
            .success();
    }

    /// Installs or upgrades the chart of the sources, and waits for its Pods.
    pub async fn install(&self, values: &[&str]) -> Output {
        self.install_chart("charts/witgate", values).await
    }

    /// As [`Self::install`], with a chart among the inputs.
    pub async fn install_chart(&self, name: &str, values: &[&str]) -> Output {
        let chart = self.input(name).display().to_string();
        let mut arguments = vec!["upgrade", "--install", "witgate", &chart, "--create-namespace", "--wait"];
        // The node has no registry.
        for value in ["image.pullPolicy=Never"].iter().chain(values) {
            arguments.extend(["--set", value]);
        }
        self.cluster.helm(&arguments).await
    }

    /// The Pods of witgate's Deployment, those that are ending included.
    pub async fn replicas(&self) -> Vec<Value> {
        let mut pods = self.cluster.admin().within(NAMESPACE).list("v1", "Pod").await;
        pods.retain(|pod| pod["metadata"]["labels"]["app.kubernetes.io/name"] == "witgate");
        pods
    }

    /// Waits until there are just `count` replicas, all ready, and the API server can call them.
    pub async fn settled(&self, count: usize) -> Vec<Value> {
        let pods = wait("the replicas to be ready", async || {
            let pods = self.replicas().await;
            let serves = |pod: &Value| is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null();
            let states = pods.iter().map(|pod| pod["status"].to_string()).collect::<Vec<_>>();
            if pods.len() == count && pods.iter().all(serves) { Ok(pods) } else { Err(states) }
        })
        .await;
        self.cluster.serving().await;
        pods
    }

    /// The process of a Pod's first container.
    pub async fn process_of(&self, pod: &Value) -> String {
        let id = text(pod, "/status/containerStatuses/0/containerID").trim_start_matches("containerd://");
        let tasks = run(Command::new("ctr").args(["--namespace=k8s.io", "tasks", "list"])).await.success();
        let line = tasks.lines().find(|line| line.starts_with(id)).expect("the container is running");
        line.split_whitespace().nth(1).expect("a process ID").to_owned()
    }

    /// Creates a Pod with `spec` for its other fields, waits for one of `phases`, and gives its name.
    pub async fn start_pod(&self, namespace: &str, mut container: Value, mut spec: Value, phases: &[&str]) -> String {
        let (admin, name) = (self.cluster.admin().within(namespace), self.cluster.unique("run"));
        (container["name"], container["imagePullPolicy"]) = (json!("main"), json!("Never"));
        (spec["containers"], spec["restartPolicy"]) = (json!([container]), json!("Never"));
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        let pod = admin.create(pod).await.expect("the Pod is admitted");
        wait("the Pod's phase", async || {
            let status = admin.refresh(&pod).await.expect("the Pod stays")["status"].take();
            if phases.contains(&text(&status, "/phase")) { Ok(()) } else { Err(status) }
        })
        .await;
        name
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            daemons::print_logs(self.cluster.plane());
        }
    }
}

fn is_ready(object: &Value) -> bool {
    items(&object["status"]["conditions"])
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
