//! What a change to a looked-up kind costs.

use serde_json::{Value, json};
use witgate_tests::{Audit, metric_in, wait};

use crate::site::*;

const SUBJECTS: usize = 12;
/// Each subject lists the shared settings, reads a large one by name, and lists those for itself alone.
const JINJA: &str = r#"
{% set shared = lookup("v1", "ConfigMap", selector={"shared": "yes"}) %}
{% set large = lookup("v1", "ConfigMap", name="large", namespace=parameters.home) %}
{% set mine = lookup("v1", "ConfigMap", selector={"for": subject.metadata.name}) %}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: output
  annotations: {seen: "{{ shared[0].data.text }} {{ large.data.text }} {{ mine | length }}"}
{% if shared[0].data.text != "prune" %}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: extra}
{% endif %}
"#;

fn settings(name: &str, labels: Value, text: &str) -> Value {
    let padding = "x".repeat(if name == "large" { 50_000 } else { 0 });
    let metadata = json!({"name": name, "labels": labels});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"text": text, "padding": padding}})
}

fn reads(audit: &Audit) -> usize {
    audit.requests().iter().filter(|entry| entry.resource == "configmaps").count()
}

#[tokio::test]
async fn only_the_subjects_whose_answers_changed_are_rendered_and_they_share_each_read() {
    let site = Site::alone("reading").await;
    let (admin, token) = (&site.admin, site.cluster.scraper_token().await);
    let shared = |text| settings("shared", json!({"shared": "yes"}), text);
    admin.apply(shared("a")).await.unwrap();
    admin.apply(settings("large", json!({}), "a")).await.unwrap();
    let names: Vec<_> = (0..SUBJECTS).map(|number| format!("subject-{number}")).collect();
    for name in &names {
        admin.create(namespace(name, json!({"reads": "yes"}))).await.unwrap();
    }
    site.in_place(JINJA, merged(selecting("reads", "yes"), json!({"parameters": {"home": site.name}}))).await;
    let until_seen = async |names: &[String], seen: &str| {
        for name in names {
            until_field(
                &admin.within(name),
                ("v1", "ServiceAccount", "output"),
                "/metadata/annotations/seen",
                json!(seen),
            )
            .await;
        }
    };
    let renders = async || {
        let metrics = site.cluster.controller().scrape(&token).await.unwrap();
        metric_in(&metrics, "witgate_guest_calls_total").unwrap() as usize
    };

    let (audit, before) = (site.cluster.audit().settled(SEVERAL_SECONDS).await, renders().await);
    for round in 0..10 {
        admin.apply(settings("unrelated", json!({"other": "label"}), &round.to_string())).await.unwrap();
    }
    // One watch delivers in order, so this comes after the unrelated edits.
    admin.apply(settings("personal", json!({"for": names[0]}), "")).await.unwrap();
    until_seen(&names[..1], "a a 1").await;
    assert_eq!((reads(&audit), renders().await - before), (0, 1));

    admin.apply(shared("b")).await.unwrap();
    until_seen(&names[1..], "b a 0").await;
    assert_eq!(reads(&audit), 0);
    admin.apply(settings("large", json!({}), "b")).await.unwrap();
    until_seen(&names[1..], "b b 0").await;
    assert_eq!(reads(&audit), 1, "a large object is read once for all subjects");

    let audit = site.cluster.audit().settled(SEVERAL_SECONDS).await;
    site.cluster.expire_history().await;
    site.cluster.audit().settled(SEVERAL_SECONDS).await;
    assert!(audit.writes().iter().all(|write| write.resource != "serviceaccounts"));

    let audit = site.cluster.audit();
    admin.apply(shared("prune")).await.unwrap();
    until_seen(&names[1..], "prune b 0").await;
    let confirmations = || audit.requests().iter().filter(|entry| entry.uri.contains("labelSelector=shared")).count();
    wait("the API server to confirm what leads to deletions", async || confirmations() > 0).await;
    assert_eq!(confirmations(), 1);
}
