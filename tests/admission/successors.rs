//! A namespace's name passes to another owner, who gets nothing of the last one's.

use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, User, items, text, wait};

use crate::{decisions::decisions, support::*};

/// Has a policy of the tenant's and one of the cluster's refuse a password, and gives the id of the tenant's decision.
async fn leave_a_record(cluster: &TestCluster, tenant: &User) -> String {
    enforce(cluster, tenant, rego("labels", NO_BAD_LABEL)).await;
    enforce(cluster, cluster.admin(), for_cluster(rego("labels", NO_BAD_LABEL), tenant.namespace())).await;
    refused(probe(tenant, json!({"bad": "swordfish"})).await, &["swordfish"]);
    let recorded = wait("both decisions", async || Some(decisions(tenant).await).filter(|all| all.len() == 2)).await;
    text(recorded.iter().find(|decision| decision["replayable"] == true).expect("the tenant's"), "/id").to_owned()
}

async fn recreate(cluster: &TestCluster, name: &str) -> User {
    cluster.admin().delete("v1", "Namespace", name).await.expect("the namespace exists");
    wait("the namespace to be gone", async || cluster.admin().get("v1", "Namespace", name).await.is_none()).await;
    cluster.tenant_named(name).await
}

async fn assert_empty(successor: &User, earlier_id: &str) {
    assert_eq!(decisions(successor).await, [] as [Value; 0]);
    mentions(&successor.witgate(["replay", earlier_id, "-o=json"]).await.failure(), &["there is no decision"]);
}

#[tokio::test]
async fn the_next_owner_of_a_name_reads_only_its_own_decisions() {
    let cluster = TestCluster::shared().await;
    let first = cluster.tenant("handed-on").await;
    let id = leave_a_record(&cluster, &first).await;
    let successor = recreate(&cluster, first.namespace()).await;
    assert_empty(&successor, &id).await;

    enforce(&cluster, &successor, rego("labels", NO_BAD_LABEL)).await;
    refused(probe(&successor, json!({"bad": "fresh"})).await, &["fresh"]);
    let recorded = wait("both decisions", async || Some(decisions(&successor).await).filter(|all| all.len() > 1)).await;
    assert!(recorded.iter().all(|decision| decision["messages"] == json!(["fresh"])), "{recorded:?}");
}

#[tokio::test]
async fn a_replica_that_has_missed_the_deletion_shows_the_next_owner_nothing() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (admin, first) = (cluster.admin(), cluster.tenant("missed").await);
    let id = leave_a_record(&cluster, &first).await;

    // Without these rights, the watches of Namespaces do not come back with the API server.
    let role = admin.get("rbac.authorization.k8s.io/v1", "ClusterRole", "witgate").await.unwrap();
    let mut rules: Vec<_> = items(&role["rules"]).cloned().collect();
    for resources in rules.iter_mut().filter_map(|rule| rule["resources"].as_array_mut()) {
        resources.retain(|resource| resource != "namespaces");
    }
    rules.retain(|rule| rule["resources"] != json!([]));
    rules.push(json!({"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get"]}));
    admin.patch("rbac.authorization.k8s.io/v1", "ClusterRole", "witgate", json!({"rules": rules})).await.unwrap();
    // The namespace's controller has to delete ConfigMaps, and to create one, whatever the replica makes of that.
    admin.kubectl(["delete", "validatingwebhookconfiguration", "witgate"]).await.success();
    cluster.restart_api_server().await;

    assert_empty(&recreate(&cluster, first.namespace()).await, &id).await;
}

#[tokio::test]
async fn a_policy_that_outlives_a_forced_deletion_has_its_new_decisions_shown() {
    let cluster = TestCluster::shared().await;
    let (admin, first) = (cluster.admin(), cluster.tenant("forced").await);
    let held = json!({"metadata": {"finalizers": ["example.com/hold"]}});
    let policy = enforce(&cluster, &first, with(rego("labels", NO_BAD_LABEL), held)).await;
    refused(probe(&first, json!({"bad": "swordfish"})).await, &["swordfish"]);

    let name = first.namespace();
    admin.delete("v1", "Namespace", name).await.unwrap();
    let is_emptied = async || admin.within(name).get("v1", "ServiceAccount", "default").await.is_none();
    wait("all else to be deleted", is_emptied).await;
    let emptied = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}, "spec": {}});
    let (file, path) =
        (cluster.file("emptied.json", emptied.to_string()), format!("/api/v1/namespaces/{name}/finalize"));
    admin.kubectl(["replace", "--raw", &path, "-f", file.to_str().unwrap()]).await.success();
    wait("the namespace to be gone", async || admin.get("v1", "Namespace", name).await.is_none()).await;
    admin.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})).await.unwrap();

    let successor = admin.within(name);
    let recorded = wait("a decision in the new namespace", async || {
        probe(&successor, json!({"bad": "fresh"})).await.err()?;
        Some(decisions(&successor).await).filter(|all| !all.is_empty())
    })
    .await;
    assert!(recorded.iter().all(|decision| decision["messages"] == json!(["fresh"])), "{recorded:?}");
    assert_eq!(successor.refresh(&policy).await.unwrap()["metadata"]["uid"], policy["metadata"]["uid"]);
}
