//! What the tenant of a subject is told, and what the author of a template is warned of.

use serde_json::{Value, json};
use witgate_tests::{User, wait};

use crate::site::*;

async fn note_for(tenant: &User, kind: &str, name: &str, template: &str) -> String {
    let is_it = |event: &Value| {
        (&event["involvedObject"]["kind"], &event["involvedObject"]["name"]) == (&json!(kind), &json!(name))
            && text(&event["message"]).contains(template)
    };
    let event = wait("an Event", async || tenant.list("v1", "Event").await.into_iter().find(is_it)).await;
    assert_eq!([&event["type"], &event["reason"]], ["Warning", "TemplateFailed"]);
    text(&event["message"]).to_owned()
}

#[tokio::test]
async fn a_tenant_is_told_why_its_namespace_lacks_objects_but_nothing_from_elsewhere() {
    let site = Site::new("told").await;
    let tenant = site.cluster.tenant("told").await;
    let home = tenant.namespace();
    site.admin.apply(config_map("private", "value: not-for-tenants")).await.unwrap();
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "stringData": {"value": "hunter2"}});
    tenant.apply(secret).await.unwrap();
    let private = format!("lookup('v1', 'ConfigMap', name='private', namespace='{}').data.value", site.name);
    let abroad = format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: private, namespace: {}}}}}", site.name);
    let more = json!({
        "forEach": {"labelSelector": {"matchLabels": {"kubernetes.io/metadata.name": home}}},
        "allowOtherNamespaces": true,
        "serviceAccountName": site.powerful_account().await,
    });
    for (case, jinja, told) in [
        ("render", "{{ fail('no such tier') }}".to_owned(), ["RenderFailed", "no such tier"]),
        ("object", config_map("flawed", "'not a key': b"), ["Invalid", "not a key"]),
        ("lookup", format!("{{{{ fail({private}) }}}}"), ["RenderFailed", "template's status"]),
        ("quoted", config_map("quoted", &format!("'{{{{ {private} }}}}!': b")), ["Invalid", "template's status"]),
        ("abroad", abroad, ["AlreadyExists", "template's status"]),
        (
            "secret",
            "{{ fail(lookup('v1', 'Secret', name='key').data.value | b64decode) }}".to_owned(),
            ["RenderFailed", "withheld"],
        ),
    ] {
        let name = format!("{home}-{case}");
        site.admin.apply(site.manifest(&name, &jinja, more.clone())).await.unwrap();
        let note = note_for(&tenant, "Namespace", home, &name).await;
        assert_says(&note, &told);
        let note = note.replace(home, "");
        assert!(["not-for-tenants", "hunter2", &site.name].iter().all(|private| !note.contains(private)), "{note}");
    }
}

#[tokio::test]
async fn each_failing_subject_gets_its_own_event_once() {
    let site = Site::new("each").await;
    for name in ["a", "b"] {
        site.admin.apply(deployment(name, 0, "web:1")).await.unwrap();
        site.admin
            .patch("apps/v1", "Deployment", name, json!({"metadata": {"labels": {&site.name: ""}}}))
            .await
            .unwrap();
    }
    let for_each =
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "labelSelector": {"matchLabels": {&site.name: ""}}});
    let more = json!({"forEach": for_each, "serviceAccountName": site.powerful_account().await});
    let template = site.apply("{{ fail(subject.metadata.name ~ ' has no budget') }}", more).await;
    for name in ["a", "b"] {
        assert_says(&note_for(&site.admin, "Deployment", name, &site.name).await, &[&format!("{name} has no budget")]);
    }
    site.cluster.not_ready(&template, "2 problems").await;
    site.admin.patch("apps/v1", "Deployment", "a", json!({"spec": {"paused": true}})).await.unwrap();
    site.cluster.audit().settled(SEVERAL_SECONDS).await;
    assert_eq!(site.admin.list("v1", "Event").await.len(), 2);
}

#[tokio::test]
async fn a_status_that_is_not_written_is_warned_of_until_it_is_removed() {
    let site = Site::new("dropped").await;
    let quota = |more| format!("{{apiVersion: v1, kind: ResourceQuota, metadata: {{name: a}}, {more} }}");
    let message = |template: Value| text(&template["status"]["conditions"][0]["message"]).to_owned();
    let warning = "the status of the generated ResourceQuota is not written";
    assert_says(&message(site.in_place(&quota("status: {used: {pods: 1} }"), json!({})).await), &[warning]);
    assert_says(&site.event("StatusDropped").await, &[warning]);
    assert!(!message(site.in_place(&quota("status: {}"), json!({})).await).contains("Warning"));
}
