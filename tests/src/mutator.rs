//! Somebody else's mutating webhook.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::{TestCluster, User, wait};

const API_VERSION: &str = "admissionregistration.k8s.io/v1";
const KIND: &str = "MutatingWebhookConfiguration";
/// The label of the dry run that shows when the API server has picked the webhook up.
const PROBE: &str = "test.witgate.dev/probe";

/// A fail-closed webhook on creations and updates in one namespace. It serves until it is dropped.
pub struct Mutator {
    name: String,
    admin: User,
    handler: Arc<Handler>,
    _server: JoinSet<()>,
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
        let plane = cluster.plane();
        let identity = plane.authority.server();
        let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der()).into();
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, and is the provider that kube uses")]
        let tls = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let tls = tls.with_safe_default_protocol_versions().expect("ring supports them");
        let tls = tls.with_no_client_auth().with_single_cert(vec![identity.cert.into()], key);
        let acceptor = TlsAcceptor::from(Arc::new(tls.expect("a matching key")));
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let address = listener.local_addr().expect("a bound socket");
        let handler = Arc::new(Handler { patch: Box::new(patch), calls: 0.into(), probes: 0.into() });
        let mut server = JoinSet::new();
        server.spawn(serve(listener, acceptor, handler.clone()));

        let entry = |path: &str, resources: &[&str], probe_label: &str| {
            json!({
                "name": format!("{path}.test.witgate.dev"),
                "clientConfig": {
                    "url": format!("https://{address}/{path}"),
                    "caBundle": BASE64_STANDARD.encode(plane.authority.pem()),
                },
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
        let name = plane.unique("test-mutator");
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

async fn serve(listener: TcpListener, acceptor: TlsAcceptor, handler: Arc<Handler>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        let (acceptor, handler) = (acceptor.clone(), handler.clone());
        connections.spawn(async move {
            stream.set_nodelay(true).ok()?;
            let stream = TokioIo::new(acceptor.accept(stream).await.ok()?);
            http1::Builder::new().serve_connection(stream, service_fn(|request| handler.answer(request))).await.ok()
        });
    }
}

impl Handler {
    async fn answer(&self, request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
        let is_probe = request.uri().path() == "/probe";
        let body = request.into_body().collect().await?.to_bytes();
        let review: Value = serde_json::from_slice(&body).expect("the API server sends JSON");
        let (count, patch) =
            if is_probe { (&self.probes, json!([])) } else { (&self.calls, (self.patch)(&review["request"])) };
        count.fetch_add(1, Ordering::Relaxed);
        let answer = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": {
            "uid": review["request"]["uid"],
            "allowed": true,
            "patchType": "JSONPatch",
            "patch": BASE64_STANDARD.encode(patch.to_string()),
        }});
        let response = Response::builder().header("content-type", "application/json");
        Ok(response.body(answer.to_string().into()).expect("a valid response"))
    }
}
