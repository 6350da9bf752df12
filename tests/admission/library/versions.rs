//! The library in the commands that read a cluster, and across versions of witgate.

use serde_json::json;
use witgate_tests::{NAMESPACE, TestCluster, User, text, wait};

use crate::{decisions::decisions, support::*};

pub(super) async fn the_commands_use_the_library(cluster: &TestCluster, tenant: &User) {
    let all = decisions(tenant).await;
    let denial = all.iter().find(|decision| decision["policy"]["name"] == "pinned-images").expect("a denial");
    let replayed = tenant.witgate(["replay", text(denial, "/id"), "-n", tenant.namespace()]).await;
    assert_eq!(replayed.stderr, "");
    mentions(&replayed.success(), &["The verdict is the same."]);

    let directory = tempfile::tempdir().expect("a directory");
    let export = directory.path().join("export").display().to_string();
    cluster.admin().witgate(["export", &export]).await.success();
    let twin = with(ingress("twin", "web.example.com"), json!({"metadata": {"namespace": tenant.namespace()}}));
    let twin = cluster.file("twin.json", twin.to_string()).display().to_string();
    let tested = tenant.witgate(["test", "-f", &export, "-f", &twin]).await;
    assert_eq!(tested.code, Some(1), "{tested:?}");
    mentions(&tested.stdout, &["of the Ingress web"]);

    let spec = json!({"source": {"library": "pinned-images"}, "parameters": {"requireDigest": true}});
    let trial = cluster.file("trial.json", object("ClusterWasmPolicy", "trial", spec).to_string());
    let report = cluster.admin().witgate(["report", "-A", "-o=json", "-f", &trial.display().to_string()]).await;
    mentions(&report.stdout, &["image nginx:1 is not pinned to a digest"]);
}

pub(super) async fn a_policy_stays_in_force_across_versions(cluster: &TestCluster) {
    let tenant = cluster.tenant("versions").await;
    let admin = cluster.admin().within(tenant.namespace());
    let policy = |name: &str, module: &str| object("WasmPolicy", name, json!({"source": {"library": module}}));
    let misspelt = tenant.apply(policy("pins", "pinned-image")).await;
    refused(misspelt, &["spec.source.library", r#"no module "pinned-image"; did you mean "pinned-images"?"#]);
    refused(tenant.apply(policy("pins", "namespace-starter")).await, &["is a template, not a policy"]);
    let pins = enforce(cluster, &tenant, policy("pins", "pinned-images")).await;
    let change = async |spec| tenant.patch(API, "WasmPolicy", "pins", json!({"spec": spec})).await;

    // This is how a replica of 0.1.0 announces itself.
    let replicas = cluster.admin().within(NAMESPACE);
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": "replica-released", "labels": {"witgate.dev/replica": "true"}},
        "spec": {"holderIdentity": "released", "renewTime": "2100-01-01T00:00:00.000000Z"},
    });
    replicas.create(lease).await.expect("a Lease");
    refused(tenant.apply(policy("other", "no-exec")).await, &["the replica released runs an older witgate"]);
    refused(change(json!({"parameters": {"requireDigest": true}})).await, &["when the upgrade has finished"]);
    cluster.ready(&change(json!({"match": {"name": "web"}})).await.expect("no module reads its match")).await;
    replicas.delete("coordination.k8s.io/v1", "Lease", "replica-released").await.expect("it exists");

    // Another version leaves a digest whose code is gone, and a spec that only it can load.
    assert!(cluster.controller().stop().await.success());
    admin.kubectl(["delete", "validatingwebhookconfiguration", "witgate-guard"]).await.success();
    wait("the guard to be gone", async || change(json!({"source": {"library": "of-a-later-version"}})).await).await;
    let status = json!({"status": {"active": {"digest": format!("sha256:{}", "0".repeat(64))}}}).to_string();
    let patch = ["patch", "wasmpolicy/pins", "--subresource=status", "--type=merge", "-n", tenant.namespace(), "-p"];
    admin.kubectl(patch.into_iter().chain([&*status])).await.success();
    cluster.controller().start().await;
    let condition = cluster.not_ready(&pins, "ModuleNotFound").await;
    let digest = text(&pins, "/status/active/digest");
    mentions(text(&condition, "/message"), &["has no module", &format!("{digest}, stays in force")]);
    assert_eq!(admin.refresh(&pins).await.expect("the policy")["status"]["active"]["digest"], digest);
    refused(tenant.create(pod("web", "app")).await, &["is not pinned"]);
    tenant.create(pod("web", "app:1")).await.expect("the last good revision admits it");
}
