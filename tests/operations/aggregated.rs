//! No API group, odd or down, affects another.

use serde_json::json;
use witgate_tests::{AggregatedApi, Behaviour, Setup, TestCluster, wait};

use crate::support::*;

#[tokio::test]
async fn policies_are_enforced_audited_and_exported_beside_odd_and_dead_apis() {
    let cluster = TestCluster::start(Setup::new().stopped()).await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("aggregated").await);
    let mut stored = object("v1", "ConfigMap", "bad");
    stored["metadata"]["name"] = json!("stored");
    tenant.create(stored).await.unwrap();
    let _apis = [
        AggregatedApi::start(&cluster, "odd.example.com", Behaviour::Odd).await,
        AggregatedApi::start(&cluster, "dead.example.com", Behaviour::Dead).await,
        AggregatedApi::start(&cluster, "garbled.example.com", Behaviour::Garbled).await,
        AggregatedApi::start(&cluster, "hanging.example.com", Behaviour::Hanging).await,
    ];
    cluster.controller().spawn().await;
    cluster.serving().await;

    // Its wildcard takes in whatever the odd API lists.
    let mut wide = policy("ClusterWasmPolicy", "wide", "", &["ConfigMap"]);
    wide["spec"]["match"]["kinds"]
        .as_array_mut()
        .unwrap()
        .push(json!({"apiGroups": ["odd.example.com"], "kinds": ["*"]}));
    cluster.ready(&admin.apply(wide).await.unwrap()).await;
    assert_enforced(&tenant).await;
    assert!(entry(&cluster, "cluster-deny").await["rules"].to_string().contains("gadgets/spin"));

    wait("audit to report the ConfigMap", async || {
        let reports = admin.get_text("/apis/openreports.io/v1alpha1/reports").await;
        reports.is_ok_and(|reports| reports.contains(DENIAL))
    })
    .await;

    let directory = tempfile::tempdir().unwrap();
    let exported = admin.witgate(["export", directory.path().to_str().unwrap()]).await;
    assert!(exported.stderr.contains("left out: the kinds of dead.example.com"), "{}", exported.stderr);
    assert!(exported.stderr.contains("policies 1,"), "{}", exported.stderr);
    exported.success();
    admin.witgate(["status", "-A"]).await.success();
}

#[tokio::test]
async fn a_lookup_of_an_api_that_answers_503_fails_at_once_with_that_cause() {
    let cluster = TestCluster::start(Setup::new()).await;
    let admin = cluster.admin();
    let api = AggregatedApi::start(&cluster, "odd.example.com", Behaviour::Odd).await;
    grant(admin, "witgate-writer", "odd.example.com", "gadgets").await;
    let mut looking = policy("ClusterWasmPolicy", "looking", "", &["ConfigMap"]);
    looking["spec"]["match"]["name"] = json!("tried");
    looking["spec"]["source"]["rego"] = json!(
        r#"package looking
        violation contains {"msg": "found"} if witgate.get({"apiVersion": "odd.example.com/v1", "kind": "Gadget", "namespace": "default", "name": "one"})"#
    );
    cluster.ready(&admin.apply(looking).await.unwrap()).await;

    let refusal = submit(admin, "good").await.unwrap_err().message;
    assert!(refusal.contains("503 Service Unavailable"), "{refusal}");
    assert_eq!(api.requests().iter().filter(|request| request.path.contains("/gadgets/one")).count(), 1);
}

async fn grant(admin: &witgate_tests::User, account: &str, group: &str, resource: &str) {
    let rbac = "rbac.authorization.k8s.io";
    let object = |kind| json!({"apiVersion": format!("{rbac}/v1"), "kind": kind, "metadata": {"name": resource}});
    let (mut role, mut binding) = (object("ClusterRole"), object("ClusterRoleBinding"));
    role["rules"] = json!([{"apiGroups": [group], "resources": [resource], "verbs": ["get"]}]);
    binding["roleRef"] = json!({"apiGroup": rbac, "kind": "ClusterRole", "name": resource});
    binding["subjects"] = json!([{"kind": "ServiceAccount", "namespace": witgate_tests::NAMESPACE, "name": account}]);
    admin.create(role).await.unwrap();
    admin.create(binding).await.unwrap();
}
