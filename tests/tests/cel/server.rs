//! An API server that judges requests by ValidatingAdmissionPolicies, and tells what a webhook is sent.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use witgate_tests::{JsonServer, Refusal, Setup, TestCluster, User, documents, wait};

use crate::requests::Request;

const GROUP: &str = "admissionregistration.k8s.io/v1";
const POLICIES: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
const BINDINGS: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";
pub(crate) const SAMPLES: &str = "/apis/example.com/v1/namespaces/default/samples";
/// Only this user's requests are judged.
const USER: &str = "tester";
/// An expression that reads the note that [`Server::send`] was given.
pub(crate) const NOTE: &str = "request.userInfo.extra['note'][0]";

const DEFINITION: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: samples.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Sample, plural: samples}
  versions:
  - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
";

pub(crate) struct Server {
    pub(crate) cluster: TestCluster,
    /// The last AdmissionRequest that the webhook was sent.
    heard: Arc<Mutex<Option<Value>>>,
    _webhook: JsonServer,
}

fn every_resource() -> Value {
    json!([{"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"], "operations": ["*"]}])
}

fn only_the_user() -> Value {
    json!({"name": "user", "expression": format!("request.userInfo.username == '{USER}'")})
}

impl Server {
    pub(crate) async fn start() -> Self {
        let (cluster, heard) = (TestCluster::start(Setup::bare()).await, Arc::new(Mutex::new(None)));
        let webhook = JsonServer::start({
            let heard = heard.clone();
            move |_, review| {
                *heard.lock() = Some(review["request"].clone());
                let response = json!({"uid": review["request"]["uid"], "allowed": true});
                json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response})
            }
        });
        let webhook = webhook.await;
        let entry = json!({
            "name": "cel.test.witgate.dev", "clientConfig": {"url": webhook.url(""), "caBundle": webhook.ca_bundle()},
            "rules": every_resource(), "matchConditions": [only_the_user()],
            "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
        });
        let configuration = json!({"apiVersion": GROUP, "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "cel"}, "webhooks": [entry]});
        for object in documents(DEFINITION).into_iter().chain([configuration]) {
            cluster.admin().create(object).await.unwrap();
        }
        let server = Self { cluster, heard, _webhook: webhook };
        wait("the webhook to be called", async || server.admission_request(&Request::probe()).await).await;
        server
    }

    pub(crate) fn admin(&self) -> &User {
        self.cluster.admin()
    }

    /// Creates an object in the collection at `path`. As YAML, it could not hold every character.
    pub(crate) async fn store(&self, path: &str, object: &Value) -> Result<Value, Refusal> {
        let post = http::Request::post(path).header("content-type", "application/json");
        Ok(self.admin().client().request(post.body(object.to_string().into_bytes()).unwrap()).await?)
    }

    /// Sends a dry run. Policies can read `note`.
    pub(crate) async fn send(&self, request: &Request, note: &str) -> Result<(), Refusal> {
        let content_type = if request.method == "PATCH" { "merge-patch+json" } else { "json" };
        let http = http::Request::builder()
            .method(request.method)
            .uri(format!("{}?dryRun=All", request.path))
            .header("content-type", format!("application/{content_type}"))
            .header("impersonate-user", USER)
            .header("impersonate-group", "system:masters")
            .header("impersonate-extra-team", "a")
            .header("impersonate-extra-note", note)
            .body(request.body.as_ref().map(Value::to_string).unwrap_or_default().into_bytes());
        Ok(self.admin().client().request_text(http.unwrap()).await.map(drop)?)
    }

    /// The request as a webhook is sent it, with the object's defaults filled in.
    pub(crate) async fn admission_request(&self, request: &Request) -> Result<Value, String> {
        *self.heard.lock() = None;
        let answer = self.send(request, "none").await;
        self.heard.lock().take().ok_or_else(|| format!("the webhook was not called: {answer:?}"))
    }

    /// Creates a policy with a binding that denies. It judges the requests whose note starts with its name and a comma,
    /// and its parameters are the Sample `params` in the namespace `default`.
    ///
    /// `Warn` would not do: the API server cuts warnings off at 4 KiB, and drops those with a control character.
    pub(crate) async fn enforce(&self, name: &str, params: &str, mut spec: Value) -> Result<(), Refusal> {
        let named = json!({"name": "note", "expression": format!("{NOTE}.startsWith('{name},')")});
        let conditions = spec["matchConditions"].as_array().cloned().unwrap_or_default();
        spec["matchConditions"] = [only_the_user(), named].into_iter().chain(conditions).collect();
        spec["matchConstraints"] = json!({"resourceRules": every_resource()});
        spec["paramKind"] = json!({"apiVersion": "example.com/v1", "kind": "Sample"});
        let reference = json!({"name": params, "namespace": "default", "parameterNotFoundAction": "Allow"});
        let binding = json!({"policyName": name, "paramRef": reference, "validationActions": ["Deny"]});
        let objects =
            [("ValidatingAdmissionPolicy", POLICIES, spec), ("ValidatingAdmissionPolicyBinding", BINDINGS, binding)];
        for (kind, path, spec) in objects {
            self.store(path, &json!({"apiVersion": GROUP, "kind": kind, "metadata": {"name": name}, "spec": spec}))
                .await?;
        }
        Ok(())
    }

    /// The first of a policy's denials, if it has one.
    pub(crate) async fn denial(&self, policy: &str, request: &Request, note: &str) -> Option<String> {
        let refusal = self.send(request, &format!("{policy},{note}")).await.err()?;
        let denial = refusal.message.split_once(&format!("with binding '{policy}' denied request: "));
        Some(denial.unwrap_or_else(|| panic!("{request:?} failed: {refusal}")).1.to_owned())
    }

    /// Waits until all policies created so far are in force. The API server takes them up in order.
    pub(crate) async fn await_in_force(&self, params: &str) {
        let name = self.cluster.unique("last");
        self.enforce(&name, params, json!({"validations": [{"expression": "false"}]})).await.unwrap();
        let is_denied = async || {
            let answer = self.send(&Request::probe(), &format!("{name},")).await;
            answer.is_err_and(|refusal| refusal.message.ends_with("failed expression: false"))
        };
        wait("the policies to be in force", is_denied).await;
    }

    pub(crate) async fn delete_policies(&self) {
        for path in [BINDINGS, POLICIES] {
            let all = http::Request::delete(path).body(Vec::new());
            self.admin().client().request_text(all.unwrap()).await.unwrap();
        }
    }
}
