//! What is merely absent, or was last seen in a cache, deletes nothing.

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, Setup, TestCluster, wait};

use crate::site::*;

#[tokio::test]
async fn every_way_of_keeping_holds_during_a_failover_and_a_plain_deletion_still_prunes() {
    let site = Site::on(TestCluster::start(Setup::new().replicas(2)).await, "failover").await;
    let (cluster, admin, ways) =
        (&site.cluster, &site.admin, ["cascade", "paused", "policy", "held", "again", "plain"]);
    for way in ways {
        let mut template = site.manifest(way, &config_map(way, "a: b"), json!({}));
        template["metadata"]["finalizers"] = json!(Vec::from_iter((way == "held").then_some("example.com/hold")));
        cluster.ready(&admin.apply(template).await.unwrap()).await;
    }
    let nco = "redhatcop.redhat.io/v1alpha1";
    let here = json!({"matchLabels": {"kubernetes.io/metadata.name": site.name}});
    let spec = json!({"labelSelector": here, "templates": [{"objectTemplate": config_map("config", "a: b")}]});
    let config = json!({"apiVersion": nco, "kind": "NamespaceConfig", "metadata": {"name": "config"}, "spec": spec});
    cluster.ready(&wait("the operator's kinds", async || admin.apply(&config).await).await).await;
    let before = admin.list("v1", "ConfigMap").await;

    wait("a lease holder", async || cluster.lease_holder().await).await.kill();
    let patch = async |name, patch: Value| {
        wait("the other replica", async || admin.patch(WITGATE, CLUSTER_TEMPLATE, name, patch.clone()).await).await
    };
    patch("paused", json!({"metadata": {"annotations": {"witgate.dev/paused": "true"}}})).await;
    patch("policy", json!({"spec": {"deletionPolicy": "Orphan"}})).await;
    admin.kubectl(["delete", CLUSTER_TEMPLATE, "paused", "policy", "plain"]).await.success();
    admin.kubectl(["delete", "namespaceconfig", "config", "--cascade=orphan", "--wait=false"]).await.success();
    admin
        .kubectl(["delete", CLUSTER_TEMPLATE, "cascade", "held", "again", "--cascade=orphan", "--wait=false"])
        .await
        .success();
    until_field(admin, (WITGATE, CLUSTER_TEMPLATE, "held"), "/metadata/finalizers", json!(["example.com/hold"])).await;
    patch("held", json!({"metadata": {"finalizers": null}})).await;
    until_gone(admin, (WITGATE, CLUSTER_TEMPLATE, "again")).await;
    let successor = admin.apply(site.manifest("again", &config_map("other", "a: b"), json!({}))).await.unwrap();

    for name in ["cascade", "paused", "policy", "held", "plain", "config"] {
        site.until_forgotten(name).await;
    }
    cluster.ready(&successor).await;
    for object in before {
        let expected = Some(&object).filter(|object| object["metadata"]["name"] != "plain");
        assert_eq!(site.config_map(text(&object["metadata"]["name"])).await.as_ref().map(uid), expected.map(uid));
    }
}

#[tokio::test]
async fn a_name_in_a_recreated_namespace_is_not_witgates_and_deleted_inventories_return() {
    let site = Site::alone("recreated").await;
    let (cluster, admin, system) = (&site.cluster, &site.admin, site.admin.within(NAMESPACE));
    let other = cluster.namespace("other").await;
    let label =
        async |value| admin.patch("v1", "Namespace", &other, json!({"metadata": {"labels": {"site": value}}})).await;
    label(json!("yes")).await.unwrap();
    site.label("site", json!("yes")).await;
    let template = site.in_place(&config_map("taken", "a: ours"), selecting("site", "yes")).await;
    let pages = system.list(WITGATE, "ObjectInventory").await.len();
    admin.kubectl(["delete", "objectinventories", "--all", "--wait=false", "-n", NAMESPACE]).await.success();
    wait("the inventories to return", async || system.list(WITGATE, "ObjectInventory").await.len() == pages).await;

    cluster.controller().stop().await;
    label(Value::Null).await.unwrap();
    admin.kubectl(["delete", "namespace", &site.name]).await.success();
    admin.create(namespace(&site.name, json!({"site": "yes"}))).await.unwrap();
    let existing = admin.create(config_map("taken", "{a: theirs, b: theirs}")).await.unwrap();
    cluster.controller().start().await;
    cluster.not_ready(&template, "AlreadyExists").await;
    until_gone(&admin.within(&other), ("v1", "ConfigMap", "taken")).await;
    admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    site.until_forgotten(&site.name).await;
    assert_eq!(site.config_map("taken").await, Some(existing));
}

#[tokio::test]
async fn an_old_templates_deletion_is_found_and_one_beyond_the_history_leaves_its_objects_listed() {
    let site = Site::alone("history").await;
    let (cluster, admin) = (&site.cluster, &site.admin);
    for name in ["forgotten", "remembered"] {
        cluster.ready(&admin.apply(site.manifest(name, &config_map(name, "a: b"), json!({}))).await.unwrap()).await;
    }
    cluster.controller().stop().await;
    admin.delete(WITGATE, CLUSTER_TEMPLATE, "forgotten").await.unwrap();
    cluster.expire_history().await;
    admin.delete(WITGATE, CLUSTER_TEMPLATE, "remembered").await.unwrap();
    cluster.controller().start().await;
    until_gone(admin, ("v1", "ConfigMap", "remembered")).await;
    site.leftover("forgotten", "nothing shows that it was meant to go").await;

    let original = site.config_map("forgotten").await.unwrap();
    cluster.serving().await;
    site.in_place(&config_map("forgotten", "a: c"), json!({})).await;
    site.until_forgotten("forgotten").await;
    assert_eq!(uid(&site.config_map("forgotten").await.unwrap()), uid(&original));
}

async fn serve(site: &Site, versions: &[&str]) -> String {
    let group = format!("{}.example.com", site.name);
    site.admin.apply(definition_serving(&group, versions)).await.expect("a CRD");
    for version in ["v1", "v2"] {
        let path = format!("/apis/{group}/{version}/widgets");
        wait("the versions", async || site.admin.get_text(&path).await.is_ok() == versions.contains(&version)).await;
    }
    group
}

fn widget(group: &str, version: &str, name: &str, code: &str) -> Value {
    json!({"apiVersion": format!("{group}/{version}"), "kind": "Widget", "metadata": {"name": name}, "spec": {"code": code}})
}

#[tokio::test]
async fn subjects_whose_version_or_crd_goes_keep_their_objects() {
    let site = Site::new("versions").await;
    let (group, account) = (serve(&site, &["v1", "v2"]).await, site.powerful_account().await);
    let write_all = async |round: usize| {
        for number in 0..10 {
            let large = format!("{round}{}", "x".repeat(20_000));
            site.admin.apply(widget(&group, "v2", &format!("w{number}"), &large)).await.unwrap();
        }
    };
    write_all(0).await;
    let spec = |version| json!({"serviceAccountName": account, "forEach": {"apiVersion": format!("{group}/{version}"), "kind": "Widget"}});
    let jinja = config_map("{{ subject.metadata.name }}", "a: b");
    let template = site.in_place(&jinja, spec("v1")).await;
    let before = site.admin.list("v1", "ConfigMap").await;
    let writing = async {
        for round in 1..12 {
            write_all(round).await;
        }
    };
    tokio::join!(writing, serve(&site, &["v2"]));
    site.cluster.not_ready(&template, "MissingKind").await;
    site.in_place(&jinja, spec("v2")).await;
    assert_eq!(site.admin.list("v1", "ConfigMap").await, before);

    site.admin.kubectl(["delete", "crd", &format!("widgets.{group}")]).await.success();
    serve(&site, &["v2"]).await;
    site.leftover("w0", "restored or replaced").await;
    assert_eq!(site.admin.list("v1", "ConfigMap").await, before);
}

#[tokio::test]
async fn objects_whose_version_goes_are_not_forgotten() {
    let site = Site::new("unserved").await;
    let (group, account) = (serve(&site, &["v1", "v2"]).await, site.powerful_account().await);
    site.in_place(&widget(&group, "v1", "made", "a").to_string(), json!({"serviceAccountName": account})).await;
    serve(&site, &[]).await;
    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    site.leftover("made", "no version of its kind is served").await;
    serve(&site, &["v2"]).await;
    until_gone(&site.admin, (&format!("{group}/v2"), "Widget", "made")).await;
}

#[tokio::test]
async fn what_a_template_leaves_with_its_account_is_listed_with_the_command_that_deletes_it() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("leftover").await;
    let site = Site { admin: cluster.admin().within(tenant.namespace()), name: tenant.namespace().to_owned(), cluster };
    tenant.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "robot"}})).await.unwrap();
    tenant.create(binding("RoleBinding", "robot", ("ClusterRole", "edit"), (&site.name, "robot"))).await.unwrap();
    let spec = json!({"serviceAccountName": "robot", "source": {"jinja": config_map("one", "a: b") + &config_map("two", "a: b")}});
    let template = json!({"apiVersion": WITGATE, "kind": "WasmTemplate", "metadata": {"name": "made"}, "spec": spec});
    site.cluster.ready(&tenant.apply(template).await.unwrap()).await;
    tenant.kubectl(["delete", "rolebinding/robot", "serviceaccount/robot", "wasmtemplate/made"]).await.success();

    let command = site.leftover("one", "ServiceAccount is gone").await;
    wait("the tenant to be told", async || tenant.witgate(["status"]).await.stdout.contains(&command)).await;
    tenant.shell(&command).await.success();
    tenant.kubectl(["label", "configmap", "two", "witgate.dev/managed-"]).await.success();
    assert!(site.admin.leftovers().await.iter().all(|item| item["namespace"] != *site.name));

    tenant.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "robot"}})).await.unwrap();
    tenant.create(binding("RoleBinding", "robot", ("ClusterRole", "edit"), (&site.name, "robot"))).await.unwrap();
    site.until_forgotten("made").await;
    assert!(site.config_map("two").await.is_some());
}
