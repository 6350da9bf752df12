//! Somebody else's mutating webhook.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{JsonServer, TestCluster, User, wait};

const API_VERSION: &str = "admissionregistration.k8s.io/v1";
const KIND: &str = "MutatingWebhookConfiguration";
/// The label of the dry run that shows when the API server has picked the webhook up.
const PROBE: &str = "test.witgate.dev/probe";

/// A fail-closed webhook on creations and updates in one namespace. It serves until it is dropped.
pub struct Mutator {
    name: String,
    admin: User,
    handler: Arc<Handler>,
    _server: JsonServer,
}

struct Handler {
    patch: Box<dyn Fn(&Value) -> Value + Send + Sync>,
    calls: AtomicUsize,
    probes: AtomicUsize,
}

impl Mutator {
    /// `patch` turns an AdmissionRequest for one of `resources` (plurals) into a JSON Patch.
    pub async fn start(
        cluster: &TestCluster,
        namespace: &str,
        resources: &[&str],
        patch: impl Fn(&Value) -> Value + Send + Sync + 'static,
    ) -> Self {
        let handler = Arc::new(Handler { patch: Box::new(patch), calls: 0.into(), probes: 0.into() });
        let own_handler = handler.clone();
        let server = JsonServer::start(move |path, review| own_handler.answer(path == "/probe", review)).await;

        let entry = |path: &str, resources: &[&str], probe_label: &str| {
            json!({
                "name": format!("{path}.test.witgate.dev"),
                "clientConfig": {"url": server.url(path), "caBundle": server.ca_bundle()},
                "rules": [{
                    "apiGroups": ["*"], "apiVersions": ["*"], "resources": resources,
                    "operations": ["CREATE", "UPDATE"], "scope": "Namespaced",
                }],
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
                "objectSelector": {"matchExpressions": [{"key": PROBE, "operator": probe_label}]},
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "timeoutSeconds": 30,
            })
        };
        let name = cluster.unique("test-mutator");
        let webhooks = [entry("mutate", resources, "DoesNotExist"), entry("probe", &["configmaps"], "Exists")];
        let admin = cluster.admin().within(namespace);
        let configuration =
            json!({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "webhooks": webhooks});
        admin.create(configuration).await.expect("a valid webhook configuration");

        let mutator = Self { name, admin, handler, _server: server };
        wait("the API server to call the test's webhook", async || mutator.is_called().await).await;
        mutator
    }

    /// How many requests it has patched.
    pub fn calls(&self) -> usize {
        self.handler.calls.load(Ordering::Relaxed)
    }

    /// Takes it out of the cluster. Merely dropped, it refuses the writes that it matches.
    pub async fn remove(self) {
        self.admin.delete(API_VERSION, KIND, &self.name).await.expect("the webhook configuration exists");
        wait("the API server to forget the test's webhook", async || !self.is_called().await).await;
    }

    async fn is_called(&self) -> bool {
        let before = self.handler.probes.load(Ordering::Relaxed);
        let metadata = json!({"name": self.name, "labels": {PROBE: ""}});
        // A policy may refuse the probe after the webhook has seen it.
        let _ =
            self.admin.dry_run().create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})).await;
        self.handler.probes.load(Ordering::Relaxed) > before
    }
}

impl Handler {
    fn answer(&self, is_probe: bool, review: &Value) -> Value {
        let (count, patch) =
            if is_probe { (&self.probes, json!([])) } else { (&self.calls, (self.patch)(&review["request"])) };
        count.fetch_add(1, Ordering::Relaxed);
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": {
            "uid": review["request"]["uid"],
            "allowed": true,
            "patchType": "JSONPatch",
            "patch": BASE64_STANDARD.encode(patch.to_string()),
        }})
    }
}
