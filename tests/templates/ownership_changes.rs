//! An object passes from one `ownership` to another, within a template or between two.

use serde_json::{Value, json};

use crate::site::*;

fn owning(ownership: &str) -> Value {
    json!({"ownership": ownership})
}

#[tokio::test]
async fn an_object_that_moves_to_a_template_which_creates_it_once_stays_and_is_the_tenants() {
    let site = Site::new("to-once").await;
    let (cluster, admin, jinja) = (&site.cluster, &site.admin, config_map("moved", "a: b"));
    site.label(&site.name, json!("whole")).await;
    site.in_place(&jinja, selecting(&site.name, "whole")).await;
    let once =
        site.manifest(&format!("{}-once", site.name), &jinja, merged(selecting(&site.name, "once"), owning("Once")));
    cluster.ready(&admin.apply(&once).await.unwrap()).await;
    let original = admin.patch("v1", "ConfigMap", "moved", json!({"data": {"theirs": "c"}})).await.unwrap();

    site.label(&site.name, json!("once")).await;
    let released = until_field(admin, ("v1", "ConfigMap", "moved"), "/metadata/labels", Value::Null).await;
    assert_eq!((uid(&released), &released["data"]), (uid(&original), &original["data"]));
    until_field(admin, (WITGATE, CLUSTER_TEMPLATE, text(&once["metadata"]["name"])), "/status/objects", json!(1)).await;
    cluster.ready(&once).await;
}

#[tokio::test]
async fn an_object_is_released_when_its_template_stops_owning_it_whole() {
    for ownership in ["Once", "Fields"] {
        let site = Site::new("to-part").await;
        let (admin, jinja) = (&site.admin, config_map("kept", "a: b"));
        site.in_place(&jinja, json!({})).await;
        let original = site.config_map("kept").await.unwrap();
        site.in_place(&jinja, owning(ownership)).await;
        let released = site.config_map("kept").await.unwrap();
        assert_eq!((uid(&released), &released["metadata"]["labels"]), (uid(&original), &Value::Null));

        site.cluster.not_ready(&site.apply(&config_map("kept", "a: c"), json!({})).await, "AlreadyExists").await;
        admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
        site.until_forgotten(&site.name).await;
        assert_eq!(site.config_map("kept").await.unwrap()["data"], json!({"a": "b"}));
    }
}

#[tokio::test]
async fn fields_are_withdrawn_when_their_template_takes_another_ownership() {
    for ownership in ["Once", "Objects"] {
        let site = Site::new("from-fields").await;
        let jinja = config_map("theirs", "{a: ours, b: ours}");
        site.admin.create(config_map("theirs", "a: theirs")).await.unwrap();
        site.in_place(&jinja, owning("Fields")).await;
        site.apply(&jinja, owning(ownership)).await;
        until_field(&site.admin, ("v1", "ConfigMap", "theirs"), "/data", json!({"a": "theirs"})).await;
    }
}
