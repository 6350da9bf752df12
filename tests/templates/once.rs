//! `ownership: Once`.

use serde_json::{Value, json};

use crate::site::*;

#[tokio::test]
async fn an_object_is_created_once_for_a_subject_and_is_then_the_tenants() {
    let site = Site::alone("once").await;
    let (admin, template) = (&site.admin, (WITGATE, CLUSTER_TEMPLATE, &*site.name));
    let jinja =
        |value: &str| ["edited", "deleted", "taken"].map(|name| config_map(name, &format!("a: {value}"))).concat();
    let spec = merged(selecting("site", "yes"), json!({"ownership": "Once"}));
    let taken = admin.create(config_map("taken", "a: theirs")).await.unwrap();
    site.label("site", json!("yes")).await;
    site.in_place(&jinja("first"), spec.clone()).await;
    let edited = admin.patch("v1", "ConfigMap", "edited", json!({"data": {"a": "mine"}})).await.unwrap();
    admin.delete("v1", "ConfigMap", "deleted").await.unwrap();

    site.in_place(&jinja("second"), spec).await;
    for (value, subjects) in [(Value::Null, 0), (json!("yes"), 1)] {
        site.label("site", value).await;
        until_field(admin, template, "/status/subjects", json!(subjects)).await;
    }
    assert_eq!(site.restart().await.writes_after_outage(), []);
    assert_eq!(admin.witgate(["diff"]).await.success(), "Nothing would change.\n");
    let found = [site.config_map("edited").await, site.config_map("deleted").await, site.config_map("taken").await];
    assert_eq!(found, [Some(edited), None, Some(taken)]);

    site.cluster.controller().stop().await;
    admin.kubectl(["delete", "namespace", &site.name]).await.success();
    admin.create(namespace(&site.name, json!({"site": "yes"}))).await.unwrap();
    site.cluster.controller().start().await;
    let again = until_field(admin, ("v1", "ConfigMap", "deleted"), "/data/a", json!("second")).await;
    admin.delete(template.0, template.1, template.2).await.unwrap();
    site.until_forgotten(&site.name).await;
    assert_eq!(site.config_map("deleted").await, Some(again));
}
