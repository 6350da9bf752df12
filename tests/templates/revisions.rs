//! A broken update leaves the last good revision in force.

use serde_json::{Value, json};

use crate::site::*;

async fn assert_still_repairs(site: &Site, object: (&str, &str, &str), pointer: &str, value: Value) {
    site.admin.delete(object.0, object.1, object.2).await.expect("nothing was pruned");
    until_field(&site.admin, object, pointer, value).await;
}

#[tokio::test]
async fn the_last_good_revision_stays_in_force_after_a_broken_update_and_a_restart() {
    let site = Site::alone("revisions").await;
    let kept = ("v1", "ConfigMap", "kept");
    let good = site.in_place(&config_map("kept", "a: good"), json!({})).await;
    assert!(text(&good["status"]["active"]["digest"]).starts_with("sha256:"));

    let breakages = [
        (json!({"source": {"module": "absent"}}), "witgate push"),
        (json!({"source": {"jinja": config_map("other", "a: {{ subject.metadata.labels.absent }}")}}), "RenderFailed"),
    ];
    for (breakage, cause) in breakages {
        let template = site.apply("", breakage).await;
        assert_says(text(&site.cluster.not_ready(&template, cause).await["message"]), &["Generation 1 stays in force"]);
        assert_still_repairs(&site, kept, "/data/a", json!("good")).await;
        site.cluster.audit().settled(SEVERAL_SECONDS).await;
        assert_eq!(site.restart().await.writes_after_outage(), []);
        assert_still_repairs(&site, kept, "/data/a", json!("good")).await;
        assert_eq!(site.admin.refresh(&template).await.unwrap()["status"]["active"], good["status"]["active"]);
    }
    let refused = site.apply(&config_map("kept", "'not a key': b"), json!({})).await;
    site.cluster.not_ready(&refused, "Invalid").await;
    assert_still_repairs(&site, kept, "/data/a", json!("good")).await;
    site.restart().await;
    assert_still_repairs(&site, kept, "/data/a", json!("good")).await;

    let mended = site.in_place(&config_map("kept", "a: better"), json!({})).await;
    assert_ne!(mended["status"]["active"]["digest"], good["status"]["active"]["digest"]);

    site.cluster.controller().kill();
    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    site.cluster.controller().start().await;
    until_gone(&site.admin, kept).await;
}

#[tokio::test]
async fn a_template_from_a_module_follows_its_pushes_and_outlasts_the_modules_deletion() {
    let site = Site::new("module").await;
    let template = site.apply("", json!({"source": {"module": site.name}, "parameters": {"quota": {"pods": 3}}})).await;
    site.cluster.not_ready(&template, "witgate push").await;
    let file = site.cluster.file(&format!("{}.wasm", site.name), witgate_test_guests::bytes("namespace-starter"));
    site.admin.witgate(["push", file.to_str().unwrap(), "--cluster", "--name", &site.name]).await.success();
    let active = site.cluster.ready(&template).await["status"]["active"].clone();
    assert_eq!(active["digest"], active["module"]["digest"]);
    assert_eq!(site.admin.witgate(["diff", &site.name]).await.success(), "Nothing would change.\n");

    site.admin.delete(WITGATE, "ClusterWasmModule", &site.name).await.unwrap();
    site.cluster.not_ready(&template, "witgate push").await;
    assert_still_repairs(&site, ("v1", "ResourceQuota", "starter"), "/spec/hard/pods", json!("3")).await;
}
