//! Gatekeeper's objects, and ways to try them.

use serde_json::{Value, json};
use witgate_tests::{Refusal, TestCluster, User, items, text, wait};

pub(crate) const TEMPLATES: &str = "templates.gatekeeper.sh/v1";
pub(crate) const CONSTRAINTS: &str = "constraints.gatekeeper.sh/v1beta1";
pub(crate) const CRDS: &str = "apiextensions.k8s.io/v1";
pub(crate) const CRD: &str = "CustomResourceDefinition";
pub(crate) const IGNORE: &str = "admission.gatekeeper.sh/ignore";

/// Refuses objects with the label `bad`.
pub(crate) const NO_BAD: &str = r#"violation[{"msg": "it is bad"}] { input.review.object.metadata.labels.bad }"#;

pub(crate) fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Its Constraints take a string `word`.
pub(crate) fn template(kind: &str, rules: &str) -> Value {
    let schema = json!({"type": "object", "properties": {"word": {"type": "string"}}});
    let spec = json!({
        "crd": {"spec": {"names": {"kind": kind}, "validation": {"openAPIV3Schema": schema}}},
        "targets": [{"target": "admission.k8s.gatekeeper.sh", "rego": format!("package test\n{rules}\n")}],
    });
    object(TEMPLATES, "ConstraintTemplate", &kind.to_lowercase(), spec)
}

/// Adds CEL that says `w from CEL` unless the expression holds.
pub(crate) fn with_cel(mut template: Value, expression: &str) -> Value {
    let source = json!({"validations": [{"expression": expression, "message": "w from CEL"}]});
    template["spec"]["targets"][0]["code"] = json!([{"engine": "K8sNativeValidation", "source": source}]);
    template
}

/// On the ConfigMaps of these namespaces.
pub(crate) fn constraint(kind: &str, name: &str, namespaces: &[&str]) -> Value {
    let matches = json!({"kinds": [{"apiGroups": [""], "kinds": ["ConfigMap"]}], "namespaces": namespaces});
    object(CONSTRAINTS, kind, name, json!({"match": matches}))
}

pub(crate) fn sync_set(name: &str, kinds: &[(&str, &str)]) -> Value {
    let gvks: Value =
        kinds.iter().map(|(group, kind)| json!({"group": group, "version": "v1", "kind": kind})).collect();
    object("syncset.gatekeeper.sh/v1alpha1", "SyncSet", name, json!({"gvks": gvks}))
}

/// Sets a field, and all that leads to it.
pub(crate) fn with(mut object: Value, path: &str, value: Value) -> Value {
    *path.split('.').fold(&mut object, |inner, field| &mut inner[field]) = value;
    object
}

/// Applies an object as the administrator, once its kind is served.
pub(crate) async fn apply(cluster: &TestCluster, object: &Value) -> Result<Value, Refusal> {
    let (admin, [api_version, kind]) = (cluster.admin(), ["/apiVersion", "/kind"].map(|path| text(object, path)));
    wait("the kind to be served", async || admin.api(api_version, kind).await).await;
    admin.apply(object).await
}

pub(crate) async fn enforce(cluster: &TestCluster, object: &Value) -> Value {
    cluster.ready(&apply(cluster, object).await.unwrap()).await
}

pub(crate) fn config_map(labels: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "tried", "labels": labels}})
}

/// Submits a ConfigMap without storing it.
pub(crate) async fn submit(user: &User, labels: Value) -> Result<Value, Refusal> {
    user.dry_run().create(config_map(labels)).await
}

/// What witgate said of a ConfigMap, which is nothing if it was admitted.
pub(crate) async fn denial(user: &User, labels: Value) -> String {
    let said =
        |refusal: Refusal| refusal.message.split_once("denied the request: ").expect(&refusal.message).1.to_owned();
    submit(user, labels).await.err().map(said).unwrap_or_default()
}

pub(crate) async fn await_denial(user: &User, labels: Value, expected: &str) {
    let is_expected =
        async || Some(denial(user, labels.clone()).await).filter(|said| said != expected).map_or(Ok(()), Err);
    wait(&format!("the answer {expected:?}"), is_expected).await;
}

pub(crate) fn bad() -> Value {
    json!({"bad": "yes"})
}

pub(crate) fn condition<'a>(object: &'a Value, name: &str) -> &'a Value {
    items(&object["status"]["conditions"]).find(|condition| condition["type"] == name).unwrap_or(&Value::Null)
}

#[track_caller]
pub(crate) fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in: {text}");
}

/// Waits until the metrics have a line that starts so.
pub(crate) async fn await_metric(cluster: &TestCluster, start: &str) {
    let has_line = async || {
        cluster.controller().get("/metrics").await.is_ok_and(|all| all.lines().any(|line| line.starts_with(start)))
    };
    wait(start, has_line).await;
}
