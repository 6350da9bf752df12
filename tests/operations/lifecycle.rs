//! Installing, upgrading, rolling back and uninstalling.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::process::Command;
use witgate_tests::{NAMESPACE, Setup, TestCluster, repository, run, wait};

use crate::support::*;

/// `helm` if it has that major version, or else the one that `make test` provides.
async fn helm(major: u8) -> String {
    let version = run(Command::new("helm").args(["version", "--short"])).await.success();
    if version.starts_with(&format!("v{major}.")) { "helm".to_owned() } else { format!("helm{major}") }
}

async fn a_release_lives_and_leaves_nothing_in_the_way(setup: Setup) {
    let cluster = TestCluster::start(setup).await;
    let admin = cluster.admin();
    let (guarding, quota) = (guard_config_maps(&cluster).await, generate_quota(&cluster).await);
    let tenant = cluster.tenant("kept").await;
    cluster.ready(&tenant.apply(policy("WasmPolicy", "own", "", &["Pod"])).await.unwrap()).await;
    let lanes = async || [entry(&cluster, "cluster-deny").await, entry(&cluster, "tenant-deny").await];
    let installed = lanes().await;
    let audit = cluster.audit().settled(Duration::from_secs(1)).await;

    // A CRD that has fallen behind is brought up to date.
    let crd = ["customresourcedefinition", "wasmpolicies.witgate.dev"];
    let drop_category = json!([{"op": "remove", "path": "/spec/names/categories"}]).to_string();
    admin.kubectl(["patch", crd[0], crd[1], "--type=json", "-p", &drop_category]).await.success();
    cluster.upgrade(json!({"webhook": {"timeoutSeconds": 12}})).await.success();
    let upgraded = admin.kubectl(["get", crd[0], crd[1], "-o=json"]).await.json();
    assert_eq!(upgraded["spec"]["names"]["categories"], json!(["witgate"]));
    let mut slower = installed.clone();
    slower.iter_mut().for_each(|entry| entry["timeoutSeconds"] = json!(12));
    assert_eq!(lanes().await, slower);
    assert_enforced(admin).await;

    cluster.helm(&["rollback", "witgate"]).await.success();
    assert_eq!(lanes().await, installed);
    assert_enforced(admin).await;
    assert_eq!(audit.writes(), [], "Helm left the controller nothing to repair");

    cluster.helm(&["uninstall", "witgate"]).await.success();
    assert!(cluster.controller().stop().await.success());
    for kind in [VALIDATING, MUTATING] {
        assert_eq!(admin.list(WEBHOOKS, kind).await, [] as [Value; 0]);
    }
    wait("admissions to go unchecked", async || submit(admin, "bad").await).await;
    for kept in [guarding, quota] {
        assert_eq!(admin.refresh(&kept).await.unwrap()["metadata"]["uid"], kept["metadata"]["uid"]);
    }
}

#[tokio::test]
async fn helm_3_installs_upgrades_rolls_back_and_uninstalls() {
    a_release_lives_and_leaves_nothing_in_the_way(Setup::new().helm(helm(3).await)).await;
}

#[tokio::test]
async fn helm_4_does_the_same_with_the_packaged_chart() {
    let (helm, dir) = (helm(4).await, tempfile::tempdir().unwrap());
    run(Command::new(&helm).arg("package").arg(repository().join("charts/witgate")).current_dir(&dir)).await.success();
    let package = dir.path().join(format!("witgate-{}.tgz", env!("CARGO_PKG_VERSION")));
    a_release_lives_and_leaves_nothing_in_the_way(Setup::new().helm(helm).chart(package)).await;
}

#[tokio::test]
async fn a_gitops_tool_that_reapplies_the_chart_does_not_fight_the_controller() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("gitops").await);
    cluster.ready(&admin.apply(policy("ClusterWasmPolicy", "all", "*", &["*"])).await.unwrap()).await;
    cluster.ready(&tenant.apply(policy("WasmPolicy", "own", "", &["Pod"])).await.unwrap()).await;
    let manifest = cluster.file("chart.yaml", cluster.helm(&["get", "manifest", "witgate"]).await.success());
    let manifest = format!("--filename={}", manifest.display());
    let webhooks = async || admin.get(WEBHOOKS, VALIDATING, "witgate").await.unwrap()["webhooks"].clone();
    let (before, audit) = (webhooks().await, cluster.audit().settled(Duration::from_secs(1)).await);

    for mode in ["--server-side=true", "--server-side=false"] {
        admin.kubectl(["apply", mode, "--field-manager=gitops", "-n", NAMESPACE, &manifest]).await.success();
        assert_eq!(webhooks().await, before, "{mode}");
    }
    admin.kubectl(["diff", "--server-side", "--field-manager=gitops", &manifest]).await.success();
    audit.settled(Duration::from_secs(1)).await;
    assert_eq!(audit.writes(), []);
}
