//! Policies across updates, restarts and replicas.

use std::time::Duration;

use serde_json::json;
use witgate_test_guests::bytes;
use witgate_tests::{Setup, TestCluster, wait};

use crate::support::*;

#[tokio::test]
async fn the_last_good_revision_survives_a_broken_module_and_a_restart() {
    let cluster = TestCluster::start(Setup::new()).await;
    let tenant = tenant_with(&cluster, "steady", "misbehave").await;
    let mutated = tenant_with(&cluster, "mutated", "misbehave-mutator").await;
    enforce(
        &cluster,
        &mutated,
        misbehaving("adds", json!({"patch": [{"op": "add", "path": "/data", "value": {"a": "b"}}]})),
    )
    .await;
    let saying = |message: &str| misbehaving("says", json!({"mode": "deny", "message": message}));
    let good = enforce(&cluster, &tenant, saying("first")).await;
    let digest = good["status"]["active"]["digest"].as_str().unwrap();

    let module = upload(&tenant, "misbehave", b"\0asm\x01\0\0\0").await;
    cluster.not_ready(&module, "a core WebAssembly module").await;
    let broken = tenant.apply(saying("second")).await.unwrap();
    mentions(&cluster.not_ready(&broken, "InvalidModule").await.to_string(), &[digest, "stays in force"]);
    refused(probe(&tenant, json!({})).await, &["[says] first"]);

    cluster.audited().await;
    let audit = cluster.audit().settled(Duration::from_secs(1)).await;
    cluster.controller().restart().await;
    cluster.serving().await;
    refused(probe(&tenant, json!({})).await, &["[says] first"]);
    assert_eq!(probe(&mutated, json!({})).await.unwrap()["data"]["a"], "b");
    audit.settled(Duration::from_secs(3)).await;
    assert_eq!(audit.writes_after_outage(), [], "a restart changes neither status nor webhook rules");
    assert_eq!(tenant.refresh(&good).await.unwrap()["status"]["active"], good["status"]["active"]);

    upload(&tenant, "misbehave", &with_note(&bytes("misbehave"), b"repaired")).await;
    assert_ne!(cluster.ready(&broken).await["status"]["active"]["digest"], digest);
    refused(probe(&tenant, json!({})).await, &["[says] second"]);
}

#[tokio::test]
async fn a_slow_load_holds_up_neither_readiness_nor_neighbours_and_admits_nothing_unchecked() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (slow, quick) = (cluster.tenant("slow").await, tenant_with(&cluster, "quick", "misbehave").await);
    enforce(&cluster, &quick, misbehaving("quick", json!({"mode": "deny"}))).await;
    let policy = slow.apply(misbehaving("slow", json!({}))).await.unwrap();
    cluster.not_ready(&policy, "ModuleNotFound").await;
    let module = upload(&slow, "misbehave", &slow_to_compile(&bytes("misbehave"), 1000)).await;

    cluster.controller().restart().await;
    cluster.serving().await;
    refused(probe(&quick, json!({})).await, &["[quick] misbehaving on request"]);
    let late = tenant_with(&cluster, "late", "misbehave-mutator").await;
    enforce(&cluster, &late, misbehaving("late", json!({}))).await;
    refused(probe(&slow, json!({})).await, &["[slow] the policy is not loaded", "still being loaded"]);
    assert!(slow.refresh(&module).await.unwrap()["status"].is_null(), "all that happened while it was compiling");
}

#[tokio::test]
async fn a_change_of_action_or_kinds_is_in_force_once_it_is_ready() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("changes").await;
    let policy = |action: &str, kind| {
        with(rego("labels", NO_BAD_LABEL), json!({"spec": {"action": action, "match": kinds("", kind)}}))
    };
    let bad = json!({"metadata": {"labels": {"bad": "label"}}});
    let service = with(
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": {"ports": [{"port": 80}]}}),
        bad,
    );

    enforce(&cluster, &tenant, policy("dryrun", "ConfigMap")).await;
    probe(&tenant, json!({"bad": "label"})).await.unwrap();
    enforce(&cluster, &tenant, policy("deny", "ConfigMap")).await;
    refused(probe(&tenant, json!({"bad": "label"})).await, &["[labels] label"]);
    enforce(&cluster, &tenant, policy("deny", "Service")).await;
    refused(tenant.create(&service).await, &["[labels] label"]);
    probe(&tenant, json!({"bad": "label"})).await.unwrap();

    tenant.delete(API, "WasmPolicy", "labels").await.unwrap();
    wait("the policy to go", async || tenant.create(&service).await).await;
}

#[tokio::test]
async fn a_policy_that_cannot_even_be_read_stops_no_other() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (odd, plain, admin) = (cluster.tenant("odd").await, cluster.tenant("plain").await, cluster.admin());
    admin.delete("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "witgate-guard").await.unwrap();
    let deep = (0..200).fold(json!(1), |inner, _| json!({"a": inner}));
    let file = cluster.file("deep.json", misbehaving("deep", deep).to_string());
    wait("the guard to go", async || odd.kubectl(["create", "-f", file.to_str().unwrap()]).await.code == Some(0)).await;
    let unguarded = odd.create(rego("typo", "package typo\nviolation[")).await.unwrap();

    cluster.controller().restart().await;
    enforce(&cluster, &plain, rego("labels", NO_BAD_LABEL)).await;
    refused(probe(&plain, json!({"bad": "label"})).await, &["[labels] label"]);
    cluster.not_ready(&unguarded, "spec.source.rego:2").await;
    let status = async || odd.kubectl(["get", "wasmpolicy", "deep", "-o=jsonpath={.status.conditions}"]).await.stdout;
    wait("its status", async || status().await.contains("recursion limit")).await;
}
