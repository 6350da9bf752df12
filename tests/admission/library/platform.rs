//! The modules that need more of an API server than a suite has, as the manual installs them.

use serde_json::{Value, json};
use witgate_tests::{TestCluster, User, wait};

use crate::support::*;

pub(super) async fn new_pods_get_requests_and_the_mirror(tenant: &User) {
    let limited =
        json!({"name": "setup", "image": "ghcr.io/team/setup:1", "resources": {"limits": {"memory": "16Mi"}}});
    let written = with(pod("web", "nginx:1"), json!({"spec": {"initContainers": [limited]}}));
    let stored = tenant.apply(&written).await.expect("it is admitted");
    let (app, setup) = (&stored["spec"]["containers"][0], &stored["spec"]["initContainers"][0]);
    assert_eq!(app["image"], "registry.example.com/hub/library/nginx:1");
    assert_eq!(app["resources"]["requests"], json!({"cpu": "50m", "memory": "64Mi"}));
    assert_eq!(setup["image"], "registry.example.com/github/team/setup:1");
    assert_eq!(setup["resources"]["requests"], json!({"cpu": "50m", "memory": "16Mi"}));
    assert_eq!(tenant.apply(&written).await.expect("it can be applied again")["spec"], stored["spec"]);

    let older = tenant.patch("v1", "Pod", "older", json!({"metadata": {"labels": {"a": "b"}}})).await;
    let older = &older.expect("an older Pod can be updated")["spec"]["containers"][0];
    assert_eq!((&older["image"], &older["resources"]), (&json!("nginx:1"), &json!({})));
}

pub(super) async fn only_the_allowed_group_enters_a_pod(cluster: &TestCluster, tenant: &User) {
    let admin = cluster.admin().within(tenant.namespace());
    let on_call = "-n team-b --as=on-call --as-group=sre --as-group=system:masters";
    mentions(&tenant.shell("kubectl exec older -- true").await.failure(), &["may not run a command in the Pod older"]);
    mentions(&tenant.shell("kubectl attach older").await.failure(), &["may not attach to the Pod older"]);
    let debug = "kubectl debug older --image=busybox --profile=general";
    mentions(&admin.shell(&format!("{debug} -n team-b")).await.failure(), &["may not add an ephemeral container"]);

    // No Pod runs here, so a request that is admitted fails later.
    let admitted = admin.shell(&format!("kubectl exec older {on_call} -- true")).await.failure();
    mentions(&admitted, &["does not have a host assigned"]);
    admin.shell(&format!("{debug} {on_call}")).await.success();
    let spec = &tenant.get("v1", "Pod", "older").await.expect("the Pod")["spec"];
    assert_eq!(spec["ephemeralContainers"][0]["image"], "registry.example.com/hub/library/busybox");
    assert_eq!(spec["containers"][0]["image"], "nginx:1");
}

pub(super) async fn copies_follow_the_original_and_outlive_it(cluster: &TestCluster, tenant: &User) {
    const VALUES: [&str; 2] = ["Zmlyc3QgdmFsdWU=", "c2Vjb25kIHZhbHVl"];
    let admin = cluster.admin().within("platform");
    let metadata = json!({"name": "platform", "labels": {"tenant": "true"}});
    admin.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await.expect("a namespace");
    let secret = |value: &str| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "regcred"}, "data": {"key": value}});
    let copy = async || tenant.get("v1", "Secret", "regcred").await;
    for value in VALUES {
        let original = admin.apply(secret(value)).await.expect("a Secret");
        wait("the copy", async || copy().await.is_some_and(|copy| copy["data"]["key"] == value)).await;
        assert_eq!(admin.refresh(&original).await, Some(original), "the original is never written");
    }
    let template = admin.get(API, "ClusterWasmTemplate", "copy-regcred").await.expect("the template");
    assert_eq!(cluster.ready(&template).await["status"]["active"]["library"], "copy-to-namespaces");
    admin.witgate(["diff", "copy-regcred", "--exit-code"]).await.success();

    let kept = copy().await;
    admin.delete("v1", "Secret", "regcred").await.expect("the original can go");
    cluster.not_ready(&template, "the Secret platform/regcred does not exist").await;
    let account = json!({"annotations": {"kubernetes.io/service-account.name": "default"}});
    let token = with(secret(VALUES[0]), json!({"metadata": account, "type": "kubernetes.io/service-account-token"}));
    admin.create(token).await.expect("a token");
    let status = cluster.not_ready(&template, "withheld").await.to_string();
    assert!(!status.contains(VALUES[0]), "{status}");
    assert_eq!(copy().await, kept);
}

pub(super) async fn a_protected_object_outlives_its_namespace(cluster: &TestCluster) {
    let name = cluster.namespace("protected").await;
    let admin = cluster.admin().within(&name);
    let protect = |value: Value| json!({"metadata": {"labels": {"witgate.dev/protected": value}}});
    admin.create(with(config_map("kept", json!({})), protect(json!("true")))).await.expect("a ConfigMap");
    admin.patch("v1", "Namespace", &name, protect(json!("true"))).await.expect("a label");
    for (kind, name) in [("ConfigMap", "kept"), ("Namespace", &name)] {
        let refusal = admin.delete("v1", kind, name).await.expect_err("it is protected");
        mentions(&refusal.message, &[&format!("the {kind} {name} is protected")]);
    }

    admin.patch("v1", "Namespace", &name, protect(Value::Null)).await.expect("anyone may remove the label");
    admin.delete("v1", "Namespace", &name).await.expect("it has no label");
    let namespace = async || admin.get("v1", "Namespace", &name).await;
    wait("the Namespace to say why it stays", async || {
        namespace().await.is_some_and(|stored| stored["status"].to_string().contains("the ConfigMap kept is protected"))
    })
    .await;
    let released = admin.patch("v1", "ConfigMap", "kept", protect(Value::Null)).await.expect("it is still there");
    assert_eq!(released["metadata"]["deletionTimestamp"], Value::Null);
    wait("the Namespace to go", async || namespace().await.is_none()).await;
}
