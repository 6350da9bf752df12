//! What a tenant's policy may see and change.

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, TestCluster, User, wait};

use crate::support::*;

/// Denies every operation on every kind that it is asked about.
fn deny_all() -> Value {
    let everything = with(kinds("*", "*"), json!({"operations": ["*"], "namespaces": ["*"]}));
    with(misbehaving("all", json!({"mode": "deny"})), json!({"spec": {"match": everything}}))
}

fn patching(patch: Value) -> Value {
    misbehaving("patching", json!({"patch": patch}))
}

async fn remove_finalizers(user: &User, name: &str) {
    user.patch("v1", "ConfigMap", name, json!({"metadata": {"finalizers": null}}))
        .await
        .expect("the finalizer may be removed");
}

#[tokio::test]
async fn a_policy_for_everything_sees_only_allowed_kinds_in_its_own_namespace() {
    let cluster = TestCluster::shared().await;
    let (tenant, neighbour) = (tenant_with(&cluster, "greedy", "misbehave").await, cluster.tenant("spared").await);
    enforce(&cluster, &tenant, deny_all()).await;
    refused(probe(&tenant, json!({})).await, &["[all]"]);
    refused(tenant.create(pod("web", "app:1")).await, &["[all]"]);

    probe(&neighbour, json!({})).await.unwrap();
    let admin = cluster.admin().within(tenant.namespace());
    let rbac = "rbac.authorization.k8s.io/v1";
    for (api_version, kind) in [("v1", "Secret"), ("v1", "ResourceQuota"), ("v1", "ServiceAccount"), (rbac, "Role")] {
        admin.create(json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "platform"}})).await.unwrap();
    }
    admin.patch("v1", "Namespace", tenant.namespace(), json!({"metadata": {"labels": {"a": "b"}}})).await.unwrap();

    // Cluster templates write as this account.
    let writer = format!("--as=system:serviceaccount:{NAMESPACE}:witgate-writer");
    admin.kubectl(["create", "configmap", "generated", "-n", tenant.namespace(), &writer]).await.success();

    tenant.delete(API, "WasmPolicy", "all").await.unwrap();
    wait("the policy to go", async || probe(&tenant, json!({})).await).await;
}

#[tokio::test]
async fn a_policy_for_a_kind_off_the_allow_list_says_that_it_is_not_in_force() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("off-list").await;
    let policy = with(rego("secrets", NO_BAD_LABEL), json!({"spec": {"match": kinds("", "Secret")}}));
    let condition = cluster.not_ready(&tenant.apply(policy).await.unwrap(), "KindNotAllowed").await;
    mentions(&condition.to_string(), &["Secret", "tenants.kinds"]);

    let exempt = cluster.admin().within("kube-node-lease").apply(rego("exempt", NO_BAD_LABEL)).await.unwrap();
    cluster.not_ready(&exempt, "NamespaceExempt").await;
}

#[tokio::test]
async fn a_policy_cannot_hold_up_a_deletion_that_has_begun_nor_its_namespaces() {
    let cluster = TestCluster::shared().await;
    let tenant = tenant_with(&cluster, "doomed", "misbehave").await;
    let held = |name| with(config_map(name, json!({})), json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    for manifest in [held("leaving"), config_map("staying", json!({})), pod("web", "app:1")] {
        tenant.create(manifest).await.unwrap();
    }
    tenant.delete("v1", "ConfigMap", "leaving").await.unwrap();
    // The finalizer keeps the policy in force until everything else has gone.
    enforce(&cluster, &tenant, with(deny_all(), json!({"metadata": {"finalizers": ["example.com/hold"]}}))).await;
    mentions(&tenant.delete("v1", "ConfigMap", "staying").await.unwrap_err().message, &["[all]"]);
    remove_finalizers(&tenant, "leaving").await;

    let admin = cluster.admin().within(tenant.namespace());
    admin.delete("v1", "Namespace", tenant.namespace()).await.unwrap();
    wait("the namespace to empty", async || {
        admin.list("v1", "ConfigMap").await.is_empty() && admin.list("v1", "Pod").await.is_empty()
    })
    .await;
    admin.patch(API, "WasmPolicy", "all", json!({"metadata": {"finalizers": null}})).await.unwrap();
    wait("the namespace to go", async || admin.get("v1", "Namespace", tenant.namespace()).await.is_none()).await;
}

#[tokio::test]
async fn a_patch_reaches_the_stored_object_but_not_its_identity_finalizers_or_owners() {
    let cluster = TestCluster::shared().await;
    let tenant = tenant_with(&cluster, "patches", "misbehave-mutator").await;
    let add = |path: &str, value: Value| patching(json!([{"op": "add", "path": path, "value": value}]));
    enforce(&cluster, &tenant, add("/data", json!({"added": "yes"}))).await;
    assert_eq!(tenant.create(config_map("stored", json!({}))).await.unwrap()["data"]["added"], "yes");

    let owner = json!([{"apiVersion": "v1", "kind": "Pod", "name": "a", "uid": "1"}]);
    for (path, value, named) in [
        ("/metadata/finalizers", json!(["example.com/hold"]), "finalizers"),
        ("/metadata/ownerReferences", owner, "ownerReferences"),
        ("/metadata/namespace", json!("default"), "namespace"),
        (
            "/metadata",
            json!({"name": "probe", "namespace": tenant.namespace(), "finalizers": ["a/b"]}),
            "returned a patch",
        ),
    ] {
        enforce(&cluster, &tenant, add(path, value)).await;
        refused(probe(&tenant, json!({})).await, &["[patching] the policy returned a patch", named]);
    }
}

#[tokio::test]
async fn a_patch_cannot_loosen_or_dodge_a_cluster_policy() {
    let cluster = TestCluster::shared().await;
    let tenant = tenant_with(&cluster, "dodges", "misbehave-mutator").await;
    let selected = json!({"spec": {"match": {"labelSelector": {"matchLabels": {"tier": "public"}}}}});
    enforce(&cluster, cluster.admin(), for_cluster(with(rego("labels", NO_BAD_LABEL), selected), tenant.namespace()))
        .await;

    enforce(&cluster, &tenant, patching(json!([{"op": "add", "path": "/metadata/labels/bad", "value": "smuggled"}])))
        .await;
    refused(probe(&tenant, json!({"tier": "public"})).await, &["-labels] smuggled"]);

    enforce(&cluster, &tenant, patching(json!([{"op": "remove", "path": "/metadata/labels/tier"}]))).await;
    refused(
        probe(&tenant, json!({"tier": "public", "bad": "hidden"})).await,
        &["out of the match of ClusterWasmPolicy"],
    );

    // Under `warn` the patch is dropped, and the cluster's policy sees the original.
    let warning = tenant.patch(API, "WasmPolicy", "patching", json!({"spec": {"action": "warn"}})).await.unwrap();
    cluster.ready(&warning).await;
    refused(probe(&tenant, json!({"tier": "public", "bad": "hidden"})).await, &["-labels] hidden"]);
}

#[tokio::test]
async fn a_cluster_mutator_has_the_last_word() {
    let cluster = TestCluster::shared().await;
    let (tenant, module) = (tenant_with(&cluster, "overruled", "misbehave-mutator").await, cluster.unique("mutator"));
    store(
        cluster.admin(),
        witgate_api::model::Owner::Cluster,
        &module,
        &witgate_test_guests::bytes("misbehave-mutator"),
    )
    .await;
    let set = |value: &str| patching(json!([{"op": "add", "path": "/data", "value": {"by": value}}]));
    let clusters = with(set("cluster"), json!({"spec": {"source": {"module": module}}}));
    enforce(&cluster, cluster.admin(), for_cluster(clusters, tenant.namespace())).await;
    for action in ["deny", "warn"] {
        enforce(&cluster, &tenant, with(set("tenant"), json!({"spec": {"action": action}}))).await;
        assert_eq!(probe(&tenant, json!({})).await.unwrap()["data"]["by"], "cluster");
    }
}

#[tokio::test]
async fn a_cluster_policy_judges_by_namespace_labels_and_objects_that_are_being_deleted() {
    let cluster = TestCluster::shared().await;
    let (tenant, admin) = (cluster.tenant("selected").await, cluster.admin());
    let selector = json!({"spec": {"match": {"namespaceSelector": {"matchLabels": {"strict": "true"}}}}});
    enforce(&cluster, admin, for_cluster(with(rego("labels", NO_BAD_LABEL), selector), tenant.namespace())).await;
    probe(&tenant, json!({"bad": "unselected"})).await.unwrap();

    admin
        .patch("v1", "Namespace", tenant.namespace(), json!({"metadata": {"labels": {"strict": "true"}}}))
        .await
        .unwrap();
    wait("the label to count", async || probe(&tenant, json!({"bad": "selected"})).await.is_err()).await;
    tenant
        .create(with(config_map("held", json!({})), json!({"metadata": {"finalizers": ["example.com/hold"]}})))
        .await
        .unwrap();
    tenant.delete("v1", "ConfigMap", "held").await.unwrap();
    let relabel = json!({"metadata": {"labels": {"bad": "terminating"}}});
    refused(tenant.patch("v1", "ConfigMap", "held", relabel).await, &["terminating"]);
    remove_finalizers(&tenant, "held").await;
}
