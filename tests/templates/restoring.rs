//! Restores into an empty cluster, and what version 0.1.0 stored.

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, Setup, TestCluster, User, documents, items, wait};

use crate::site::*;

const TEAM: &str = "team";

fn jinja(value: &str, with_dropped: bool) -> String {
    let field = if with_dropped { ", dropped: field" } else { "" };
    let dropped = config_map("dropped", "a: b") + &config_map("adopted", "a: b");
    config_map("kept", &format!("{{a: {value}{field}}}")) + if with_dropped { &dropped } else { "" }
}

/// As an ordinary tool saves it.
async fn save(admin: &User, what: &[&str]) -> Vec<Value> {
    let listed = admin.kubectl([&["get", "-o", "json"], what].concat()).await.json();
    let mut objects: Vec<_> =
        if listed["items"].is_array() { items(&listed["items"]).cloned().collect() } else { vec![listed] };
    for metadata in objects.iter_mut().filter_map(|object| object["metadata"].as_object_mut()) {
        metadata.retain(|field, _| ["name", "namespace", "labels", "annotations"].contains(&field.as_str()));
    }
    objects
}

/// `order` has a letter each for the namespace's objects, the templates, the inventories and their key. A tool either
/// overwrites what exists, or skips it. A template that `adopts` does not wait for its inventories.
async fn restore(order: &str, overwrites: bool, adopts: bool) {
    let on = async |cluster: TestCluster| Site { admin: cluster.admin().within(TEAM), cluster, name: TEAM.to_owned() };
    let old = on(TestCluster::start(Setup::new()).await).await;
    old.admin.create(namespace(TEAM, json!({}))).await.expect("an empty cluster");
    old.admin.create(config_map("adopted", "a: b") + &config_map("tenants", "a: theirs")).await.expect("a namespace");
    old.in_place(&jinja("first", true), json!({"adopt": true})).await;
    old.in_place(&jinja("first", true), json!({"adopt": adopts})).await;
    let fields = old.manifest("fields", &config_map("tenants", "{a: ours, b: ours}"), json!({"ownership": "Fields"}));
    old.cluster.ready(&old.admin.apply(&fields).await.expect("a template")).await;
    let backup = [
        (
            'o',
            [save(&old.admin, &["namespace", TEAM]).await, save(&old.admin, &["configmaps", "-n", TEAM]).await]
                .concat(),
        ),
        ('t', save(&old.admin, &["clusterwasmtemplates"]).await),
        ('i', save(&old.admin, &["objectinventories", "-n", NAMESPACE]).await),
        ('k', save(&old.admin, &["secret", "witgate-inventory-key", "-n", NAMESPACE]).await),
    ];
    drop(old);

    let site = on(TestCluster::start(Setup::new()).await).await;
    let (cluster, admin, audit) = (&site.cluster, &site.admin, site.cluster.audit());
    wait("a key", async || admin.within(NAMESPACE).get("v1", "Secret", "witgate-inventory-key").await).await;
    for letter in order.chars() {
        for object in backup.iter().filter(|(part, _)| *part == letter).flat_map(|(_, objects)| objects) {
            let written = if overwrites { admin.apply(object).await } else { admin.create(object).await };
            assert!(written.as_ref().err().is_none_or(|refusal| !overwrites && refusal.code == 409), "{written:?}");
        }
        cluster.audit().settled(SEVERAL_SECONDS).await;
    }
    cluster.ready(&site.manifest(TEAM, "", json!({}))).await;
    cluster.ready(&fields).await;
    assert!(audit.writes().iter().all(|write| write.verb != "delete" || write.resource != "configmaps"));
    assert_eq!(admin.leftovers().await, [] as [Value; 0]);

    let kept = ("v1", "ConfigMap", "kept");
    admin.patch(kept.0, kept.1, kept.2, json!({"data": {"a": "edited"}})).await.expect("it was restored");
    until_field(admin, kept, "/data/a", json!("first")).await;
    site.in_place(&jinja("second", false), json!({})).await;
    until_field(admin, kept, "/data", json!({"a": "second"})).await;
    assert!(site.config_map("dropped").await.is_none() && site.config_map("adopted").await.is_some());
    admin.kubectl(["delete", CLUSTER_TEMPLATE, "--all"]).await.success();
    until_gone(admin, kept).await;
    until_field(admin, ("v1", "ConfigMap", "tenants"), "/data", json!({"a": "theirs"})).await;
}

#[tokio::test]
async fn a_restore_that_brings_the_inventories_first_takes_the_objects_up() {
    restore("kiot", true, false).await;
}

#[tokio::test]
async fn a_restore_that_brings_the_inventories_last_and_skips_the_key_takes_the_objects_up() {
    restore("otik", false, true).await;
}

#[tokio::test]
async fn a_restore_that_brings_the_objects_after_their_templates_takes_them_up() {
    restore("tiok", true, false).await;
}

#[tokio::test]
async fn fields_in_a_secret_are_left_over_without_the_key_and_withdrawn_once_it_is_back() {
    let site = Site::alone("keyless").await;
    let (admin, system, shared) = (&site.admin, site.admin.within(NAMESPACE), ("v1", "Secret", "shared"));
    let secret = |data: &str| format!("{{apiVersion: v1, kind: Secret, metadata: {{name: shared}}, data: {data}}}");
    let (theirs, ours) = (json!({"a": "dGhlaXJz"}), json!({"a": "b3Vycw==", "b": "b3Vycw=="}));
    admin.create(secret(&theirs.to_string())).await.unwrap();
    let spec = json!({"ownership": "Fields", "serviceAccountName": site.powerful_account().await});
    site.in_place(&secret(&ours.to_string()), spec.clone()).await;
    let key = save(admin, &["secret", "witgate-inventory-key", "-n", NAMESPACE]).await.remove(0);

    system.delete("v1", "Secret", "witgate-inventory-key").await.unwrap();
    site.restart().await;
    admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    let is_listed = |item: &Value| item["name"] == "shared" && text(&item["message"]).contains("key that is gone");
    wait("a leftover", async || admin.leftovers().await.iter().any(is_listed)).await;
    until_field(admin, shared, "/data", ours.clone()).await;

    system.apply(key).await.unwrap();
    site.restart().await;
    site.in_place(&secret(&ours.to_string()), spec).await;
    admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    until_field(admin, shared, "/data", theirs).await;
    site.until_forgotten(&site.name).await;
}

/// Version 0.1.0 created `made`, `also-made` and `of-deleted`, and adopted `adopted` before `adopt` was switched off.
#[tokio::test]
async fn inventories_of_the_first_version_open_and_err_towards_keeping() {
    let cluster = TestCluster::start(Setup::new().stopped()).await;
    let site = Site { admin: cluster.admin().within(TEAM), cluster, name: TEAM.to_owned() };
    let (admin, mut stored) = (&site.admin, include_str!("restoring/first-version.yaml").to_owned());
    admin.create(namespace(TEAM, json!({}))).await.unwrap();
    admin.create(config_map("adopted", "{a: b, precious: data}")).await.unwrap();
    for mut object in documents(&stored.clone()).into_iter().filter(|object| object["kind"] == "ConfigMap") {
        let earlier = object["metadata"].as_object_mut().unwrap().remove("uid").unwrap();
        stored = stored.replace(text(&earlier), uid(&admin.as_manager("witgate").apply(object).await.unwrap()));
    }
    for object in documents(&stored).into_iter().filter(|object| object["kind"] != "ConfigMap") {
        admin.create(object).await.unwrap();
    }
    let audit = site.cluster.audit();
    site.cluster.controller().start().await;
    site.cluster.serving().await;
    let generating = |names: &[&str]| names.iter().map(|name| config_map(name, "a: b")).collect::<String>();
    site.in_place(&generating(&["made", "also-made", "adopted"]), json!({})).await;
    site.leftover("of-deleted", "restored or replaced").await;
    assert!(audit.writes().iter().all(|write| write.resource != "configmaps"), "{:#?}", audit.writes());

    site.in_place(&generating(&["made"]), json!({})).await;
    assert!(site.config_map("also-made").await.is_none());
    site.leftover("adopted", "no inventory records whether witgate created or adopted it").await;
}
