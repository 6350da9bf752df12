//! Config, SyncSet, `data.inventory` and the ignore label.

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, TestCluster, User, text, wait};

use crate::{mutators::assign, support::*};

/// Names the objects of a kind in the request's namespace, if the object has the label `bad`.
pub(crate) fn lister(api_version: &str, kind: &str) -> String {
    format!(
        r#"violation[{{"msg": sprintf("sees %v", [sort(seen)])}}] {{
  input.review.object.metadata.labels.bad
  seen := {{name | data.inventory.namespace[input.review.namespace]["{api_version}"].{kind}[name]}}
}}"#
    )
}

async fn create(user: &User, api_version: &str, kind: &str, name: &str) {
    user.create(json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}})).await.unwrap();
}

fn cluster_policy(name: &str, namespace: &str, rules: &str) -> Value {
    let matches = &constraint("", "", &[namespace])["spec"]["match"];
    let spec = json!({"source": {"rego": format!("package test\n{rules}")}, "match": matches});
    object("witgate.dev/v1alpha1", "ClusterWasmPolicy", name, spec)
}

async fn await_remark(cluster: &TestCluster, object: &Value, remark: &str) -> Value {
    wait(remark, async || {
        let stored = cluster.ready(object).await;
        if text(condition(&stored, "Ready"), "/message").ends_with(remark) { Ok(stored) } else { Err(stored) }
    })
    .await
}

#[tokio::test]
async fn a_policy_says_what_is_not_synced_and_then_follows_each_change() {
    const ROLES: &str = "rbac.authorization.k8s.io/v1";
    let cluster = TestCluster::shared().await;
    let (tenant, other) = (cluster.tenant("synced").await, cluster.tenant("synced").await);
    create(&tenant, ROLES, "Role", "earlier").await;
    enforce(&cluster, &template("Roles", &lister(ROLES, "Role"))).await;
    let roles = enforce(&cluster, &constraint("Roles", "roles", &[tenant.namespace()])).await;
    let wasm_policy = enforce(&cluster, &cluster_policy("roles", other.namespace(), &lister(ROLES, "Role"))).await;
    assert_eq!(condition(&roles, "Synced")["status"], "False");
    for blind in [&roles, &wasm_policy] {
        assert_says(text(condition(blind, "Ready"), "/message"), &["rbac.authorization.k8s.io/v1 Role", "SyncSet"]);
    }

    enforce(&cluster, &sync_set("roles", &[("rbac.authorization.k8s.io", "Role")])).await;
    assert_eq!(denial(&tenant, bad()).await, r#"[roles] sees ["earlier"]"#);
    assert_eq!(condition(&await_remark(&cluster, &roles, "is in force").await, "Synced")["status"], "True");
    await_remark(&cluster, &wasm_policy, "is in force").await;
    await_metric(&cluster, r#"gatekeeper_sync{kind="Role",status="active"}"#).await;

    create(&tenant, ROLES, "Role", "later").await;
    tenant.delete(ROLES, "Role", "earlier").await.unwrap();
    await_denial(&tenant, bad(), r#"[roles] sees ["later"]"#).await;
    cluster.admin().delete("syncset.gatekeeper.sh/v1alpha1", "SyncSet", "roles").await.unwrap();
    await_denial(&tenant, bad(), "[roles] sees []").await;
}

#[tokio::test]
async fn a_kind_that_is_missing_is_named_and_synced_once_it_comes() {
    let cluster = TestCluster::shared().await;
    let mice = apply(&cluster, &sync_set("mice", &[("example.com", "Mouse")])).await.unwrap();
    cluster.not_ready(&mice, r#"serves no kind "Mouse""#).await;
    let version =
        json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let spec = json!({"group": "example.com", "scope": "Cluster", "names": {"kind": "Mouse", "plural": "mice"}, "versions": [version]});
    cluster.admin().create(object(CRDS, CRD, "mice.example.com", spec)).await.unwrap();
    cluster.ready(&mice).await;
    cluster.admin().delete(CRDS, CRD, "mice.example.com").await.unwrap();
    cluster.not_ready(&mice, "MissingKind").await;
}

#[tokio::test]
async fn the_config_excludes_a_namespace_from_each_process_on_its_own() {
    let cluster = TestCluster::shared().await;
    let unjudged = cluster.tenant("excluded-webhook").await;
    let unchanged = cluster.tenant("excluded-mutation-webhook").await;
    let unsynced = cluster.tenant("excluded-sync").await;
    enforce(&cluster, &template("Accounts", &lister("v1", "ServiceAccount"))).await;
    enforce(&cluster, &constraint("Accounts", "accounts", &["excluded-*"])).await;
    enforce(&cluster, &assign("excluded", "excluded-*", "data.mark", json!({"value": "set"}))).await;

    let entry = |process| json!({"excludedNamespaces": [format!("excluded-{process}-*")], "processes": [process]});
    let sync = json!({"syncOnly": [{"group": "", "version": "v1", "kind": "ServiceAccount"}]});
    let spec = json!({"match": (["webhook", "mutation-webhook", "sync"].map(entry)), "sync": sync});
    let config = |namespace| {
        with(
            object("config.gatekeeper.sh/v1alpha1", "Config", "config", spec.clone()),
            "metadata.namespace",
            json!(namespace),
        )
    };
    cluster
        .not_ready(&apply(&cluster, &config(unjudged.namespace())).await.unwrap(), "counts only in gatekeeper-system")
        .await;
    assert_eq!(denial(&unjudged, bad()).await, "[accounts] sees []");

    enforce(&cluster, &config(NAMESPACE)).await;
    assert_eq!(submit(&unjudged, bad()).await.unwrap()["data"]["mark"], "set");
    assert_eq!(submit(&unchanged, json!({})).await.unwrap()["data"], Value::Null);
    assert_eq!(denial(&unchanged, bad()).await, r#"[accounts] sees ["default"]"#);
    assert_eq!(denial(&unsynced, bad()).await, "[accounts] sees []");

    enforce(&cluster, &cluster_policy("unexcluded", unjudged.namespace(), NO_BAD)).await;
    assert_eq!(denial(&unjudged, bad()).await, "[unexcluded] it is bad");
}

#[tokio::test]
async fn only_a_listed_namespace_may_be_labelled_to_be_ignored() {
    let cluster = TestCluster::shared().await;
    let (admin, listed, other) =
        (cluster.admin(), cluster.tenant_named("gatekeeper-system").await, cluster.namespace("unlisted").await);
    enforce(&cluster, &template("Ignored", NO_BAD)).await;
    enforce(&cluster, &constraint("Ignored", "ignored", &[listed.namespace()])).await;
    assert_eq!(denial(&listed, bad()).await, "[ignored] it is bad");

    let label = json!({"metadata": {"labels": {IGNORE: "yes"}}});
    let new = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "new", "labels": {IGNORE: ""}}});
    let through_status =
        ["patch", "namespace", &other, "--subresource=status", "--type=merge", "-p", &label.to_string()];
    for refusal in [
        admin.patch("v1", "Namespace", &other, label.clone()).await.unwrap_err().message,
        admin.create(new).await.unwrap_err().message,
        admin.kubectl(through_status).await.failure(),
    ] {
        assert_says(&refusal, &["Only exempt namespace can have the admission.gatekeeper.sh/ignore label"]);
    }
    admin.patch("v1", "Namespace", listed.namespace(), label).await.unwrap();
    await_denial(&listed, bad(), "").await;
}
