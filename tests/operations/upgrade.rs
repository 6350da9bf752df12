//! What the first release stored, and the values that it was installed with.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::process::Command;
use witgate_tests::{NAMESPACE, Setup, TestCluster, documents, repository, run, text, wait};

use crate::support::*;

const VERSION: &str = "witgate.dev/v1alpha1";
const PASSWORD: &str = "00000000000000000000000000000000";

/// Stores each with its status, unchecked by today's guard, and gives the webhooks a password of another derivation.
async fn store_as_released(cluster: &TestCluster, objects: &[Value]) {
    let admin = cluster.admin();
    admin.delete(WEBHOOKS, VALIDATING, "witgate-guard").await.unwrap();
    for object in objects {
        wait("the guard to be gone", async || admin.create(object).await).await;
        let (kind, name) = (text(object, "/kind"), text(object, "/metadata/name"));
        let status = json!({"status": object["status"]}).to_string();
        admin.kubectl(["patch", kind, name, "--subresource=status", "--type=merge", "-p", &status]).await.success();
    }
    cluster.upgrade(json!({})).await.success();
    let path =
        json!([{"op": "add", "path": "/webhooks/0/clientConfig/service/path", "value": format!("/{PASSWORD}/guard")}]);
    admin.kubectl(["patch", VALIDATING, "witgate-guard", "--type=json", "-p", &path.to_string()]).await.success();
}

#[tokio::test]
async fn stored_policies_stay_in_force_and_can_be_relabelled_and_deleted() {
    let cluster = TestCluster::start(Setup::new().stopped()).await;
    let (admin, mut stored) = (cluster.admin(), documents(include_str!("upgrade/policies.yaml")));
    // Between the upgrade of the CRDs and that of the replicas, nothing drops or refuses an unknown field.
    stored[1]["spec"]["note"] = json!("unknown");
    store_as_released(&cluster, &stored).await;
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": "replica-released", "labels": {"witgate.dev/replica": "true"}},
        "spec": {"holderIdentity": "released", "renewTime": "2100-01-01T00:00:00.000000Z"},
    });
    admin.within(NAMESPACE).create(lease).await.unwrap();
    cluster.controller().start().await;
    cluster.serving().await;
    wait("the outage to be noticed", async || cluster.controller().log().contains("password may be known")).await;
    cluster.audit().settled(Duration::from_secs(3)).await;
    assert_eq!(cluster.controller().secret().await, PASSWORD, "replicas of the release know no other");
    admin.within(NAMESPACE).delete("coordination.k8s.io/v1", "Lease", "replica-released").await.unwrap();
    wait("the release's password to be replaced", async || cluster.controller().secret().await != PASSWORD).await;

    submit(admin, "good").await.unwrap();
    for object in &stored {
        let name = text(object, "/metadata/name");
        let refusal = submit(admin, name).await.unwrap_err();
        assert!(refusal.message.contains(&format!("refused by {name}")), "{refusal}");
        assert_eq!(admin.refresh(object).await.unwrap()["status"]["active"], object["status"]["active"]);
    }

    let patch = async |patch| admin.patch(VERSION, "ClusterWasmPolicy", "slip", patch).await;
    for (change, named) in [(json!({"spec": {"action": "warn"}}), "spec.note"), (json!({"extra": 1}), "extra")] {
        let refusal = patch(change).await.unwrap_err();
        assert!(refusal.message.contains(&format!("{named}: unknown field")), "{refusal}");
    }
    patch(json!({"metadata": {"labels": {"team": "a"}}})).await.unwrap();
    admin.delete(VERSION, "ClusterWasmPolicy", "slip").await.unwrap();
    patch(json!({"metadata": {"finalizers": null}})).await.unwrap();
    wait("the policy to be out of force", async || submit(admin, "slip").await).await;
}

#[tokio::test]
async fn the_chart_renders_with_only_the_values_of_the_release() {
    let copy = tempfile::tempdir().unwrap();
    run(Command::new("cp").arg("-r").arg(repository().join("charts/witgate/.")).arg(copy.path())).await.success();
    std::fs::write(copy.path().join("values.yaml"), include_str!("upgrade/values.yaml")).unwrap();
    let optional = "--set=log.otlpEndpoint=https://collector.example.com,monitoring.serviceMonitor=true";
    let rendered = run(Command::new("helm").args(["template", "witgate", optional]).arg(copy.path())).await.success();
    assert!(rendered.contains("--otlp-endpoint=https://collector.example.com"), "{rendered}");
    for absent in ["--otlp-ca", "--registry", "<nil>", "<no value>"] {
        assert!(!rendered.contains(absent), "{absent}");
    }
}
