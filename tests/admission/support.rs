//! Manifests and steps that the tests and the benchmark share.

use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_modules::{Package, Store};
use witgate_tests::{Refusal, TestCluster, User};

pub(crate) const API: &str = "witgate.dev/v1alpha1";

/// Denies what has the label `bad`, with its value as the message.
pub(crate) const NO_BAD_LABEL: &str = r#"package labels
violation[{"msg": msg}] {
  msg := input.review.object.metadata.labels.bad
}
"#;

pub(crate) const ADDS_LABEL: &str =
    r#"package m patch contains {"op": "add", "path": "/metadata/labels/seen", "value": "yes"}"#;

pub(crate) fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": API, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub(crate) fn kinds(group: &str, kind: &str) -> Value {
    json!({"kinds": [{"apiGroups": [group], "kinds": [kind]}]})
}

/// A policy on ConfigMaps that runs the module `misbehave`.
pub(crate) fn misbehaving(name: &str, parameters: Value) -> Value {
    let spec = json!({"source": {"module": "misbehave"}, "match": kinds("", "ConfigMap"), "parameters": parameters});
    object("WasmPolicy", name, spec)
}

/// A policy on ConfigMaps.
pub(crate) fn rego(name: &str, source: &str) -> Value {
    object("WasmPolicy", name, json!({"source": {"rego": source}, "match": kinds("", "ConfigMap")}))
}

/// With a JSON merge patch applied.
pub(crate) fn with(mut manifest: Value, patch: Value) -> Value {
    json_patch::merge(&mut manifest, &patch);
    manifest
}

/// The same policy for the whole cluster, matching `namespace` alone and named after it.
pub(crate) fn for_cluster(policy: Value, namespace: &str) -> Value {
    let name = format!("{namespace}-{}", policy["metadata"]["name"].as_str().expect("a name"));
    let spec = json!({"match": {"namespaces": [namespace]}});
    with(policy, json!({"kind": "ClusterWasmPolicy", "metadata": {"name": name}, "spec": spec}))
}

pub(crate) fn config_map(name: &str, labels: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": labels}})
}

pub(crate) fn pod(name: &str, image: &str) -> Value {
    let spec = json!({"containers": [{"name": "app", "image": image}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
}

/// A Deployment, ReplicaSet or StatefulSet, which like its Pods has its name as the label `app`.
pub(crate) fn workload(kind: &str, name: &str, replicas: u32) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": pod(name, "app:1")["spec"]});
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec})
}

pub(crate) fn owned_by(object: Value, owner: &Value) -> Value {
    let (name, uid) = (&owner["metadata"]["name"], &owner["metadata"]["uid"]);
    let reference =
        json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid, "controller": true});
    with(object, json!({"metadata": {"ownerReferences": [reference]}}))
}

pub(crate) fn ingress(name: &str, host: &str) -> Value {
    let spec = json!({"rules": [{"host": host}]});
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": name}, "spec": spec})
}

/// Puts the shipped policy in force for the whole cluster.
pub(crate) async fn unique_hosts(cluster: &TestCluster) -> Value {
    let name = "unique-ingress-hosts";
    enforce(cluster, cluster.admin(), object("ClusterWasmPolicy", name, json!({"source": {"library": name}}))).await
}

/// Has two users create Ingresses that clash, both at once, and gives how many are admitted. Every third pair is a host
/// and a wildcard over it. A request that reaches no replica is sent again.
pub(crate) async fn race(users: [&User; 2], number: usize) -> usize {
    let (name, host) = (format!("pair-{number}"), format!("web.pair-{number}.test"));
    let rival = if number.is_multiple_of(3) { format!("*.pair-{number}.test") } else { host.clone() };
    let is_admitted = async |user: &User, host: &str| {
        witgate_tests::wait("a verdict", async || match user.create(ingress(&name, host)).await {
            Ok(_) => Ok(true),
            Err(refusal) if refusal.message.contains("clashes with") => Ok(false),
            Err(refusal) if refusal.message.contains("failed calling webhook") => Err(refusal),
            Err(refusal) => panic!("{refusal:?}"),
        })
        .await
    };
    let (first, second) = tokio::join!(is_admitted(users[0], &host), is_admitted(users[1], &rival));
    usize::from(first) + usize::from(second)
}

/// Asks whether a ConfigMap with these labels would be admitted.
pub(crate) async fn probe(user: &User, labels: Value) -> Result<Value, Refusal> {
    user.dry_run().create(config_map("probe", labels)).await
}

/// Asserts that a request was refused with every one of `reasons`, and gives the message.
#[track_caller]
pub(crate) fn refused(answer: Result<Value, Refusal>, reasons: &[&str]) -> String {
    let message = answer.expect_err(&format!("expected a refusal with {reasons:?}")).message;
    mentions(&message, reasons);
    message
}

#[track_caller]
pub(crate) fn mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in: {text}");
    }
}

/// Applies a manifest and waits until it is ready.
pub(crate) async fn enforce(cluster: &TestCluster, user: &User, manifest: Value) -> Value {
    cluster.ready(&user.apply(manifest).await.expect("the manifest is admitted")).await
}

/// Stores any bytes as a tenant's module, without the check that `witgate push` makes first.
pub(crate) async fn upload(user: &User, name: &str, bytes: &[u8]) -> Value {
    store(user, Owner::Tenant(user.namespace().to_owned()), name, bytes).await;
    user.get(API, "WasmModule", name).await.expect("the module was stored")
}

pub(crate) async fn store(user: &User, owner: Owner, name: &str, bytes: &[u8]) {
    let package = Package::new(bytes).expect("bytes compress");
    witgate_modules::push(&Store::new(user.client(), owner), name, &package, drop)
        .await
        .expect("the module is admitted");
}

/// A new tenant with a test guest as its module `misbehave`.
pub(crate) async fn tenant_with(cluster: &TestCluster, prefix: &str, guest: &str) -> User {
    let tenant = cluster.tenant(prefix).await;
    upload(&tenant, "misbehave", &witgate_test_guests::bytes(guest)).await;
    tenant
}

/// Gives `subject` these rules in the user's namespace, and waits until the API server knows.
pub(crate) async fn grant(admin: &User, name: &str, subject: Value, rules: Value) {
    let rbac = |kind: &str, fields| {
        with(json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": {"name": name}}), fields)
    };
    admin.apply(rbac("Role", json!({"rules": rules}))).await.expect("the role is admitted");
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name});
    admin
        .apply(rbac("RoleBinding", json!({"roleRef": role, "subjects": [subject]})))
        .await
        .expect("the binding is admitted");

    let own_name = subject["name"].as_str().expect("a subject's name");
    let account = format!("system:serviceaccount:{}:{own_name}", admin.namespace());
    let (rule, user) = (&rules[0], if subject["kind"] == "User" { own_name } else { &account });
    let asked = json!({
        "namespace": admin.namespace(), "group": rule["apiGroups"][0], "resource": rule["resources"][0],
        "verb": rule["verbs"][0], "name": rule["resourceNames"][0],
    });
    let spec = json!({"user": user, "resourceAttributes": asked});
    let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "LocalSubjectAccessReview", "metadata": {}, "spec": spec});
    witgate_tests::wait("the new right", async || {
        admin.create(&review).await.is_ok_and(|answer| answer["status"]["allowed"] == true)
    })
    .await;
}

/// Creates a ServiceAccount that may read these resources of the core group.
pub(crate) async fn reader(tenant: &User, name: &str, resources: &[&str]) {
    tenant
        .apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}))
        .await
        .expect("an account");
    let subject = json!({"kind": "ServiceAccount", "name": name, "namespace": tenant.namespace()});
    grant(tenant, name, subject, json!([{"apiGroups": [""], "resources": resources, "verbs": ["get", "list"]}])).await;
}

/// The same component under another digest.
pub(crate) fn with_note(component: &[u8], note: &[u8]) -> Vec<u8> {
    [component, &section(0, &[b"\x04note", note].concat())].concat()
}

/// The same component with code that is never called, which takes Cranelift about a tenth of a second a function.
pub(crate) fn slow_to_compile(component: &[u8], functions: usize) -> Vec<u8> {
    const SQUARE_AND_DIVIDE: &[u8] = b"\x20\x00\x20\x00\x6c\x20\x00\x6e\x21\x00";
    let body = [&b"\x00"[..], &SQUARE_AND_DIVIDE.repeat(5000), b"\x20\x00\x0b"].concat();
    let module = [
        b"\0asm\x01\0\0\0".to_vec(),
        section(1, b"\x01\x60\x01\x7f\x01\x7f"),
        section(3, &[leb128(functions), vec![0; functions]].concat()),
        section(10, &[leb128(functions), [leb128(body.len()), body].concat().repeat(functions)].concat()),
    ];
    [component, &section(1, &module.concat())].concat()
}

/// The same component with a data segment that is never used, and that compresses to nothing.
pub(crate) fn with_data(component: &[u8], bytes: usize) -> Vec<u8> {
    let passive = section(11, &[b"\x01\x01".to_vec(), leb128(bytes), vec![1; bytes]].concat());
    let used = section(10, b"\x01\x05\x00\xfc\x09\x00\x0b");
    let head = [section(1, b"\x01\x60\x00\x00"), section(3, b"\x01\x00"), section(12, b"\x01")].concat();
    [component, &section(1, &[b"\0asm\x01\0\0\0".to_vec(), head, used, passive].concat())].concat()
}

fn section(id: u8, contents: &[u8]) -> Vec<u8> {
    [&[id], &*leb128(contents.len()), contents].concat()
}

/// Always in five bytes, which the format allows.
fn leb128(value: usize) -> Vec<u8> {
    (0..5).map(|index| (value >> (7 * index)) as u8 & 0x7f | if index < 4 { 0x80 } else { 0 }).collect()
}

/// Bytes that do not compress.
pub(crate) fn noise(length: usize, seed: u64) -> Vec<u8> {
    let next =
        |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407));
    std::iter::successors(Some(seed), next).map(|state| (state >> 56) as u8).take(length).collect()
}

/// What the API server sends for the creation of an object of the core group.
pub(crate) fn admission_review(object: &Value, namespace: &str) -> Value {
    let request = json!({
        "uid": "1", "operation": "CREATE", "kind": {"group": "", "version": "v1", "kind": object["kind"]},
        "name": object["metadata"]["name"], "namespace": namespace, "userInfo": {"username": "someone"}, "object": object,
    });
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
}
