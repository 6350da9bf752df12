//! Installing, upgrading, rolling back and uninstalling.

use std::{fs, time::Duration};

use serde_json::{Value, json};
use tokio::process::Command;
use witgate_tests::{NAMESPACE, Setup, TestCluster, items, repository, run, steps, text, wait};

use crate::support::*;

const CRDS: [&str; 2] = ["apiextensions.k8s.io/v1", "CustomResourceDefinition"];

/// `helm` if it has that major version, or else the one that `make test` provides.
pub(crate) async fn helm(major: u8) -> String {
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
    cluster.audited().await;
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
    cluster.audited().await;
    let (before, audit) = (webhooks().await, cluster.audit().settled(Duration::from_secs(1)).await);

    for mode in ["--server-side=true", "--server-side=false"] {
        admin.kubectl(["apply", mode, "--field-manager=gitops", "-n", NAMESPACE, &manifest]).await.success();
        assert_eq!(webhooks().await, before, "{mode}");
    }
    admin.kubectl(["diff", "--server-side", "--field-manager=gitops", &manifest]).await.success();
    audit.settled(Duration::from_secs(1)).await;
    assert_eq!(audit.writes(), []);
}

async fn installs_again_and_again(major: u8) {
    let cluster = TestCluster::start(Setup::new().helm(helm(major).await)).await;
    let (admin, controller) = (cluster.admin(), cluster.controller());
    let quota = generate_quota(&cluster).await;
    // No replica answers for the chart's own objects once the Deployment has gone.
    let mut all = policy("ClusterWasmPolicy", "all", "*", &["*"]);
    all["spec"]["match"]["operations"] = json!(["*"]);
    let all = cluster.ready(&admin.apply(all).await.unwrap()).await;
    controller.stop().await;
    let refusal = admin.delete("rbac.authorization.k8s.io/v1", "ClusterRole", "view").await.unwrap_err();
    assert!(refusal.message.contains("failed calling webhook"), "{refusal}");
    for _ in 0..10 {
        wait("the writer's role to be aggregated", async || {
            let role = admin.get("rbac.authorization.k8s.io/v1", "ClusterRole", "witgate-writer").await?;
            role["rules"].to_string().contains("resourcequotas").then_some(())
        })
        .await;
        cluster.helm(&["uninstall", "witgate"]).await.success();
        let bindings = admin.list("rbac.authorization.k8s.io/v1", "ClusterRoleBinding").await;
        assert_eq!(bindings.iter().find(|binding| text(binding, "/roleRef/name").starts_with("witgate")), None);
        // Aggregation applies this once it sees the aggregated role gone, which may be before it sees this one gone.
        let emptied = "{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: witgate-writer}}";
        admin.as_manager("clusterrole-aggregation-controller").apply(emptied).await.unwrap();
        cluster.reinstall().await.success();
    }
    cluster.move_service(controller.address().ip()).await;
    controller.start().await;
    cluster.serving().await;
    cluster.ready(&all).await;
    wait("enforcement", async || submit(admin, "bad").await.is_err_and(|refusal| refusal.message.contains(DENIAL)))
        .await;
    assert_repaired(&cluster, &quota).await;
}

#[tokio::test]
async fn helm_3_uninstalls_and_installs_ten_times() {
    installs_again_and_again(3).await;
}

#[tokio::test]
async fn helm_4_uninstalls_and_installs_ten_times() {
    installs_again_and_again(4).await;
}

/// The CRDs that the controller installs, once all are there and it is at rest.
async fn offered_crds(cluster: &TestCluster) -> Vec<Value> {
    let offered = async || {
        let mut crds = cluster.admin().list(CRDS[0], CRDS[1]).await;
        crds.retain(|crd| crd["spec"]["group"] != "witgate.dev");
        crds
    };
    wait("the other products' CRDs", async || offered().await.len() == 14).await;
    cluster.audit().settled(Duration::from_secs(1)).await;
    offered().await
}

async fn other_products_charts_install_afterwards(major: u8) {
    let cluster = TestCluster::start(Setup::new().helm(helm(major).await)).await;
    let (admin, dir, crds) = (cluster.admin(), tempfile::tempdir().unwrap(), offered_crds(&cluster).await);
    // The first release kept owning all that it had written.
    let metadata = json!({"name": crds[0]["metadata"]["name"], "annotations": crds[0]["metadata"]["annotations"]});
    let owned = json!({"apiVersion": CRDS[0], "kind": CRDS[1], "metadata": metadata, "spec": crds[0]["spec"]});
    cluster.controller().stop().await;
    admin.as_manager("witgate").apply(owned).await.unwrap();
    let audit = cluster.audit();
    cluster.controller().start().await;
    let written = || audit.writes().into_iter().filter(|write| write.resource == "customresourcedefinitions");
    wait("it to be retained_fields", async || written().count() == 2).await;
    audit.settled(Duration::from_secs(1)).await;
    assert!(written().all(|write| write.name == crds[0]["metadata"]["name"]), "{:?}", audit.writes());

    // Each product keeps its CRDs in that folder of its chart, and has other schemas than witgate.
    for (product, group, folder, flags) in [
        ("gatekeeper", ".gatekeeper.sh", "crds", &[][..]),
        ("operator", "redhatcop.redhat.io", "crds", &[]),
        ("openreports", "openreports.io", "templates", &["--take-ownership"]),
    ] {
        let chart = dir.path().join(product);
        fs::create_dir_all(chart.join(folder)).unwrap();
        fs::write(chart.join("Chart.yaml"), format!("{{apiVersion: v2, name: {product}, version: 1.0.0}}")).unwrap();
        for crd in crds.iter().filter(|crd| text(crd, "/spec/group").ends_with(group)) {
            let (name, mut spec) = (text(crd, "/metadata/name"), crd["spec"].clone());
            spec["versions"][0]["schema"]["openAPIV3Schema"]["description"] = json!("theirs");
            let manifest = json!({"apiVersion": CRDS[0], "kind": CRDS[1], "metadata": {"name": name}, "spec": spec});
            fs::write(chart.join(folder).join(format!("{name}.yaml")), manifest.to_string()).unwrap();
        }
        cluster.helm(&[&["install", product, chart.to_str().unwrap()], flags].concat()).await.success();
    }
    for crd in offered_crds(&cluster).await {
        let is_theirs = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] == "theirs";
        // Helm 3 skips what exists of `crds`.
        assert_eq!(is_theirs, major == 4 || crd["spec"]["group"] == "openreports.io", "{}", crd["metadata"]["name"]);
    }
}

#[tokio::test]
async fn helm_3_installs_the_charts_of_products_whose_crds_witgate_has_installed() {
    other_products_charts_install_afterwards(3).await;
}

#[tokio::test]
async fn helm_4_installs_the_charts_of_products_whose_crds_witgate_has_installed() {
    other_products_charts_install_afterwards(4).await;
}

#[tokio::test]
async fn the_manual_names_and_removes_all_that_an_uninstall_leaves() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (admin, quota) = (cluster.admin(), generate_quota(&cluster).await);
    offered_crds(&cluster).await;
    cluster.controller().stop().await;
    let page = fs::read_to_string(repository().join("docs/administrators/install.md")).unwrap();
    let section = page.split_once("\n## Uninstalling").unwrap().1;
    for crd in admin.list(CRDS[0], CRDS[1]).await {
        let names = ["/spec/group", "/spec/names/kind"].map(|field| text(&crd, field));
        assert!(section.lines().any(|row| names.iter().all(|name| row.contains(name))), "{names:?}");
    }
    for step in steps(section) {
        admin.shell(&step.command).await.success();
    }
    assert_eq!(admin.list(CRDS[0], CRDS[1]).await, [] as [Value; 0]);
    let left = admin.kubectl(["get", "clusterroles,clusterrolebindings,namespaces", "-o=json"]).await.json();
    assert_eq!(items(&left["items"]).find(|object| text(object, "/metadata/name").starts_with("witgate")), None);
    assert!(admin.refresh(&quota).await.is_some());
}
