//! Extension servers behind real APIServices.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{Reply, Stub, StubRequest, TestCluster, authority::Authority, items, wait};

/// What an [`AggregatedApi`] does with requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behaviour {
    /// Its discovery has subresources without a parent, null verbs and wildcards, as those of metrics adapters do. It
    /// also lists the namespaced kind `Gadget`, and answers 503 to every request for objects.
    Odd,
    /// Answers 200 with something that is not discovery.
    Garbled,
    /// Answers 503 to everything.
    Dead,
    Hanging,
}

/// Serves `v1` of one group on loopback until it is dropped.
///
/// Its APIService stays, and keeps namespaces from being deleted, so use a cluster of the test's own.
pub struct AggregatedApi {
    stub: Stub,
    behaviour: Arc<Mutex<Behaviour>>,
}

impl AggregatedApi {
    /// Returns once the API server's discovery lists the group, with its kinds if it is [`Behaviour::Odd`].
    pub async fn start(cluster: &TestCluster, group: &str, behaviour: Behaviour) -> Self {
        let (current, api_version) = (Arc::new(Mutex::new(behaviour)), format!("{group}/v1"));
        let (shared, discovery_path) = (current.clone(), format!("/apis/{api_version}"));
        let reply = move |request: &StubRequest| {
            let path = request.path.split('?').next().unwrap_or_default();
            match *shared.lock() {
                Behaviour::Hanging => Reply::Never,
                Behaviour::Garbled => Reply::Json(json!({"resources": "none", "kind": 7})),
                Behaviour::Odd if path == discovery_path => Reply::Json(odd_discovery(&api_version)),
                Behaviour::Odd if !path.starts_with(&discovery_path) => Reply::NotFound,
                Behaviour::Odd | Behaviour::Dead => Reply::Status(503, "retry-after", "1".to_owned()),
            }
        };
        let stub = Stub::listen(Some(Authority::new().acceptor()), reply).await;

        // Endpoints may not be on loopback, and this type of Service needs none.
        let name = cluster.unique("extension");
        let spec = json!({"type": "ExternalName", "externalName": "127.0.0.1"});
        let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec});
        cluster.admin().within("kube-system").create(service).await.expect("the Service is admitted");
        let registration = json!({
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": format!("v1.{group}")},
            "spec": {
                "group": group, "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100,
                "service": {"namespace": "kube-system", "name": name, "port": stub.port()}, "insecureSkipTLSVerify": true,
            },
        });
        cluster.admin().apply(registration).await.expect("the APIService is admitted");
        wait("the API server to discover the group", async || {
            let listed = discovered(cluster, group).await?;
            (behaviour != Behaviour::Odd || listed["freshness"] == "Current").then_some(())
        })
        .await;
        Self { stub, behaviour: current }
    }

    /// The API server notices within a minute, or when the APIService next changes.
    pub fn set(&self, behaviour: Behaviour) {
        *self.behaviour.lock() = behaviour;
    }

    pub fn requests(&self) -> Vec<StubRequest> {
        self.stub.requests()
    }
}

async fn discovered(cluster: &TestCluster, group: &str) -> Option<Value> {
    let accept = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
    let request = http::Request::get("/apis").header("accept", accept).body(Vec::new()).ok()?;
    let all: Value = cluster.admin().client().request(request).await.ok()?;
    items(&all["items"]).find(|listed| listed["metadata"]["name"] == group).map(|listed| listed["versions"][0].clone())
}

fn odd_discovery(api_version: &str) -> Value {
    let entry =
        |name, kind, verbs| json!({"name": name, "singularName": "", "namespaced": true, "kind": kind, "verbs": verbs});
    let resources = [
        entry("gadgets", "Gadget", json!(["create", "get", "list", "watch"])),
        entry("gadgets/*", "Gadget", json!(["create"])),
        entry("gadgets/spin", "Gadget", json!(["create"])),
        entry("pods/http_requests", "MetricValueList", json!(["get"])),
        entry("machines/console", "", Value::Null),
        entry("*", "Anything", json!(["create"])),
        entry("verbless", "Verbless", Value::Null),
    ];
    json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": api_version, "resources": resources})
}
