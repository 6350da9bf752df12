//! What a policy can read, and as whom.

use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_tests::{TestCluster, User, wait};

use crate::support::*;

fn looking(account: Option<&str>, query: Value) -> Value {
    let query = with(json!({"apiVersion": "v1", "kind": "ConfigMap"}), query);
    let spec = json!({"serviceAccountName": account, "match": {"name": "probe"}});
    with(misbehaving("looking", json!({"mode": "lookup", "queries": [query]})), json!({"spec": spec}))
}

/// What the policy says: what it found, as JSON, or why it failed.
async fn said(user: &User) -> String {
    refused(probe(user, json!({})).await, &["looking] "]).split_once("looking] ").expect("its message").1.to_owned()
}

async fn look(cluster: &TestCluster, tenant: &User, account: Option<&str>, query: Value) -> String {
    enforce(cluster, tenant, looking(account, query)).await;
    said(tenant).await
}

fn names(found: &str) -> Vec<String> {
    let objects: Vec<Value> = serde_json::from_str(found).unwrap_or_else(|_| panic!("found no objects: {found}"));
    objects.iter().map(|object| format!("{} {}", object["kind"], object["metadata"]["name"]).replace('"', "")).collect()
}

#[tokio::test]
async fn a_policy_reads_its_namespace_as_its_service_account() {
    let cluster = TestCluster::shared().await;
    let (tenant, neighbour) = (tenant_with(&cluster, "reads", "misbehave").await, cluster.tenant("unread").await);
    reader(&tenant, "reader", &["configmaps"]).await;
    for (user, name, tier) in [(&tenant, "one", "a"), (&tenant, "two", "b"), (&neighbour, "theirs", "a")] {
        user.create(config_map(name, json!({"tier": tier}))).await.unwrap();
    }
    let audit = cluster.audit();
    let look = async |query| names(&look(&cluster, &tenant, Some("reader"), query).await);
    assert_eq!(look(json!({})).await, ["ConfigMap one", "ConfigMap two"]);
    assert_eq!(look(json!({"labelSelector": "tier in (a, c)"})).await, ["ConfigMap one"]);
    assert_eq!(look(json!({"name": "two"})).await, ["ConfigMap two"]);
    assert_eq!(look(json!({"name": "theirs"})).await, [""; 0]);

    let mut reads = audit.entries();
    reads.retain(|entry| entry.resource == "configmaps" && entry.namespace == tenant.namespace());
    // Audit reads what the policy matches, which is no lookup.
    let auditor = "system:serviceaccount:witgate-system:witgate-reader";
    reads.retain(|entry| entry.impersonated.as_deref() != Some(auditor));
    let account = format!("system:serviceaccount:{}:reader", tenant.namespace());
    assert!(reads.len() >= 3 && reads.iter().all(|read| read.impersonated.as_ref() == Some(&account)), "{reads:?}");
}

#[tokio::test]
async fn rego_looks_objects_up_too() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("rego-reads").await;
    reader(&tenant, "reader", &["configmaps"]).await;
    let source = r#"package frozen
violation[{"msg": msg}] {
  msg := witgate.get({"apiVersion": "v1", "kind": "ConfigMap", "name": "freeze"}).metadata.labels.why
}"#;
    enforce(&cluster, &tenant, with(rego("frozen", source), json!({"spec": {"serviceAccountName": "reader"}}))).await;
    tenant.create(config_map("freeze", json!({"why": "release"}))).await.unwrap();
    refused(probe(&tenant, json!({})).await, &["[frozen] release"]);
}

#[tokio::test]
async fn a_lookup_that_is_not_allowed_fails_and_never_reads_as_not_found() {
    let cluster = TestCluster::shared().await;
    let (tenant, neighbour) = (tenant_with(&cluster, "oversteps", "misbehave").await, cluster.tenant("private").await);
    reader(&tenant, "reader", &["configmaps"]).await;
    // Even a right that the neighbour has granted does not take a policy out of its namespace.
    let account = json!({"kind": "ServiceAccount", "name": "reader", "namespace": tenant.namespace()});
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"});
    let binding =
        json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "metadata": {"name": "guest"}});
    neighbour.create(with(binding, json!({"roleRef": role, "subjects": [account]}))).await.unwrap();

    for (account, query, cause) in [
        (Some("reader"), json!({"kind": "Secret", "name": "absent"}), "is forbidden"),
        // The controller has these in its caches.
        (Some("reader"), json!({"kind": "Namespace", "name": "default"}), "is forbidden"),
        (Some("reader"), json!({"kind": "ServiceAccount"}), "is forbidden"),
        (Some("reader"), json!({"namespace": neighbour.namespace()}), "only its own namespace"),
        (Some("reader"), json!({"name": "../secrets/token"}), "is not an object's name"),
        (Some("reader"), json!({"name": "%2e%2e"}), "is not an object's name"),
        (Some("reader"), json!({"apiVersion": "v1/namespaces/other"}), "is not an apiVersion"),
        (Some("reader"), json!({"labelSelector": "a&watch=true#"}), "could not look up"),
        (Some("reader"), json!({"kind": "Absent"}), "serves no kind Absent"),
        (Some("ghost"), json!({}), "does not exist"),
        (None, json!({}), "sets no spec.serviceAccountName"),
    ] {
        mentions(&look(&cluster, &tenant, account, query).await, &["the policy ", cause]);
    }
}

#[tokio::test]
async fn a_deleted_service_account_has_no_rights_although_its_bindings_remain() {
    let cluster = TestCluster::shared().await;
    let tenant = tenant_with(&cluster, "revoked", "misbehave").await;
    reader(&tenant, "reader", &["configmaps"]).await;
    assert_eq!(look(&cluster, &tenant, Some("reader"), json!({})).await, "[]");
    tenant.delete("v1", "ServiceAccount", "reader").await.unwrap();
    wait("the account to be missed", async || said(&tenant).await.contains("/reader does not exist")).await;
}

#[tokio::test]
async fn a_cluster_policy_reads_as_the_writer_and_not_as_the_controller() {
    let cluster = TestCluster::shared().await;
    let (tenant, other, admin) = (cluster.tenant("judged").await, cluster.tenant("elsewhere").await, cluster.admin());
    store(admin, Owner::Cluster, "misbehave", &witgate_test_guests::bytes("misbehave")).await;
    other.create(config_map("far", json!({"found-by": tenant.namespace()}))).await.unwrap();
    let look = async |query| {
        enforce(&cluster, admin, for_cluster(looking(None, query), tenant.namespace())).await;
        said(&tenant).await
    };
    assert_eq!(
        names(&look(json!({"labelSelector": format!("found-by={}", tenant.namespace())})).await),
        ["ConfigMap far"]
    );
    mentions(&look(json!({"apiVersion": API, "kind": "WasmPolicy"})).await, &["is forbidden", "witgate-writer"]);
}
