//! What witgate did not create stays.

use serde_json::{Value, json};

use crate::site::*;

const MANAGED: &str = "/metadata/labels/witgate.dev~1managed";

#[tokio::test]
async fn an_adopted_account_keeps_its_tenants_pull_secrets_and_is_released() {
    let site = Site::new("account").await;
    let account = ("v1", "ServiceAccount", "default");
    let with = |name| json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}, "imagePullSecrets": [{"name": name}]});
    let original = site.admin.apply(with("theirs")).await.unwrap();
    site.label("site", json!(site.name)).await;
    let spec = merged(selecting("site", &site.name), json!({"adopt": true}));
    for name in ["first", "second"] {
        site.in_place(&with(name).to_string(), spec.clone()).await;
        assert_eq!(
            site.admin.refresh(&original).await.unwrap()["imagePullSecrets"],
            json!([{"name": "theirs"}, {"name": name}])
        );
    }
    site.assert_at_rest().await;

    site.label("site", Value::Null).await;
    assert_eq!(uid(&until_field(&site.admin, account, MANAGED, Value::Null).await), uid(&original));
}

#[tokio::test]
async fn an_adopted_object_is_deleted_only_with_an_opt_in_however_it_changes_hands() {
    let site = Site::new("opt-in").await;
    let (adopted, jinja) = (("v1", "ConfigMap", "theirs"), config_map("theirs", "a: b"));
    let original = site.admin.create(config_map("theirs", "{a: b, precious: data}")).await.unwrap();
    site.in_place(&jinja, json!({"adopt": true})).await;
    site.admin.kubectl(["delete", CLUSTER_TEMPLATE, &site.name, "--cascade=orphan"]).await.success();
    site.until_forgotten(&site.name).await;
    site.in_place(&jinja, json!({})).await;
    let heir = site.admin.apply(site.manifest(&format!("{}-heir", site.name), &jinja, json!({}))).await.unwrap();
    site.in_place("", json!({})).await;
    site.cluster.ready(&heir).await;
    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, text(&heir["metadata"]["name"])).await.unwrap();
    let released = until_field(&site.admin, adopted, MANAGED, Value::Null).await;
    assert_eq!((uid(&released), &released["data"]), (uid(&original), &original["data"]));

    site.in_place(&jinja, json!({"adopt": true, "deleteAdopted": true})).await;
    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    until_gone(&site.admin, adopted).await;
}

#[tokio::test]
async fn a_subject_that_its_template_adopts_outlasts_its_deselection() {
    let site = Site::new("stamp").await;
    let settings = ("v1", "ConfigMap", "settings");
    let label = async |value| {
        site.admin.patch("v1", "ConfigMap", "settings", json!({"metadata": {"labels": {"stamp": value}}})).await
    };
    let original = site.admin.create(config_map("settings", "precious: data")).await.unwrap();
    label(json!(site.name)).await.unwrap();
    let jinja = "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings, annotations: {reviewed: 'true'}}}";
    let for_each = json!({"kind": "ConfigMap", "labelSelector": {"matchLabels": {"stamp": site.name}}});
    site.in_place(jinja, json!({"adopt": true, "forEach": for_each})).await;
    label(Value::Null).await.unwrap();
    assert_eq!(uid(&until_field(&site.admin, settings, MANAGED, Value::Null).await), uid(&original));
}
