//! The failures that users of other controllers report, each of which this one must not have.

use std::time::Duration;

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, wait, wait_up_to};

use crate::site::*;

const QUOTA: &str = "
apiVersion: v1
kind: ResourceQuota
metadata: {name: compute}
spec: {hard: {cpu: 0.5, memory: 1024Mi}}
";
const BINDING: &str = "
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: viewers}
roleRef: {kind: ClusterRole, name: view}
subjects: [{kind: Group, name: team}]
";
/// The API server raises this one's generation at every apply.
const DENY_ALL: &str = "
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: deny-all}
spec: {podSelector: {}, policyTypes: [Ingress, Egress], ingress: [], egress: []}
";

#[tokio::test]
async fn no_generation_moves_at_rest_or_after_a_restart_and_no_spec_is_written_back() {
    let site = Site::alone("rest").await;
    let _stamper = stamper(&site.cluster, &site.name).await;
    let crd = definition("rest.example.com", "Cluster");
    let widget = "{apiVersion: rest.example.com/v1, kind: Widget, metadata: {name: one}, spec: {code: 7, size: 7}}";
    let jinja = [widget, &crd.to_string(), QUOTA, BINDING, DENY_ALL].join("\n---\n");
    let more = json!({"serviceAccountName": site.powerful_account().await, "allowOtherNamespaces": true});
    let applied = site.apply(&jinja, more).await;
    let template = site.cluster.ready(&applied).await;
    assert_eq!((&template["spec"], &template["metadata"]["generation"]), (&applied["spec"], &json!(1)));
    let widget = site.admin.get("rest.example.com/v1", "Widget", "one").await.unwrap();
    assert_eq!(widget["spec"], json!({"code": "7", "size": 7}));

    site.cluster.audit().settled(SEVERAL_SECONDS).await;
    assert_eq!(site.restart().await.writes_after_outage(), []);
    let policy = site.admin.get(NETWORKING, "NetworkPolicy", "deny-all").await.unwrap();
    for object in [crd, widget, policy, template] {
        assert_eq!(site.admin.refresh(&object).await.unwrap()["metadata"]["generation"], 1, "{object}");
    }
}

#[tokio::test]
async fn a_missing_kind_a_missing_right_and_a_refusal_are_explained_and_work_resumes_by_itself() {
    let site = Site::new("causes").await;
    let (name, group) = (&site.name, format!("{}.example.com", site.name));
    let no_room = json!({"hard": {format!("count/widgets.{group}"): 0}});
    let no_room = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "full"}, "spec": no_room});
    site.admin.apply(no_room).await.unwrap();
    let widget = json!({"apiVersion": format!("{group}/v1"), "kind": "Widget", "metadata": {"name": "one"}});
    let template = site.apply(&format!("{widget}\n{}", config_map("beside", "a: b")), json!({})).await;

    let condition = site.cluster.not_ready(&template, "MissingKind").await;
    assert_says(text(&condition["message"]), &["Widget", &group, "install its CRD"]);
    assert!(site.config_map("beside").await.is_some(), "one object's trouble holds back no other");
    site.admin.apply(definition(&group, "Namespaced")).await.unwrap();

    let condition = site.cluster.not_ready(&template, "Forbidden").await;
    assert_says(text(&condition["message"]), &["ServiceAccount witgate-system/witgate-writer", "ClusterRole"]);
    let role =
        json!({"apiVersion": RBAC, "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules_in(&condition)});
    site.admin.apply(role).await.unwrap();
    site.admin
        .apply(binding("ClusterRoleBinding", name, ("ClusterRole", name), (NAMESPACE, "witgate-writer")))
        .await
        .unwrap();

    assert_says(text(&site.cluster.not_ready(&template, "Refused").await["message"]), &["quota: full"]);
    site.admin.delete("v1", "ResourceQuota", "full").await.unwrap();
    site.cluster.ready(&template).await;
    assert!(site.admin.refresh(&widget).await.is_some());
}

#[tokio::test]
async fn a_rival_writer_is_named_and_repair_backs_off_but_goes_on() {
    let site = Site::new("rival").await;
    let rules = |verb: &str| json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": [verb]}]);
    let role = json!({"apiVersion": RBAC, "kind": "Role", "metadata": {"name": "reader"}, "rules": rules("get")});
    let template = site.in_place(&role.to_string(), json!({})).await;

    let (audit, rival) = (site.cluster.audit(), site.admin.as_manager("other-operator"));
    for edit in 0..80 {
        rival.patch(RBAC, "Role", "reader", json!({"rules": rules(&format!("verb{edit}"))})).await.unwrap();
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let blame = ["\"other-operator\"", "rules[0].verbs[0]", "Role", "reader"];
    assert_says(text(&site.cluster.not_ready(&template, "Contested").await["message"]), &blame);
    assert_says(&site.event("Contested").await, &blame);
    let repaired = async || site.admin.refresh(&role).await.is_some_and(|role| role["rules"] == rules("get"));
    wait_up_to(Duration::from_secs(60), "the repair", repaired).await;
    let writes: Vec<_> = site.requests(&audit).into_iter().filter(|entry| entry.is_write()).collect();
    // The Event is in another namespace, and counts too.
    assert!(writes.len() < 20, "{writes:#?}");
}

#[tokio::test]
async fn defaults_numbers_and_webhooks_settle_at_once_and_diff_says_what_differs_and_who_did_it() {
    let site = Site::new("settle").await;
    let stamper = stamper(&site.cluster, &site.name).await;
    let jinja = [QUOTA, BINDING, DENY_ALL].join("---") + &config_map("flags", "{port: 8080, debug: true}");
    site.in_place(&jinja, json!({})).await;
    site.assert_at_rest().await;
    assert!(stamper.calls() >= 4);
    assert_eq!(site.config_map("flags").await.unwrap()["data"], json!({"port": "8080", "debug": "true"}));
    assert_eq!(site.admin.witgate(["diff", &site.name, "--exit-code"]).await.success(), "Nothing would change.\n");

    site.annotate("witgate.dev/paused", json!("true")).await;
    site.cluster.not_ready(&site.manifest(&site.name, "", json!({})), "Paused").await;
    let mallory = site.admin.as_manager("mallory");
    mallory.patch("v1", "ResourceQuota", "compute", json!({"spec": {"hard": {"cpu": "9"}}})).await.unwrap();
    mallory.patch(NETWORKING, "NetworkPolicy", "deny-all", json!({"spec": {"ingress": [{}]}})).await.unwrap();
    let shown = site.admin.witgate(["diff", &site.name]).await.success();
    assert_says(&shown, &["~ update ResourceQuota", r#"spec.hard.cpu: "9" -> "500m"  (written by "mallory")"#]);
    assert_says(&shown, &[r#"spec.ingress: [{}] -> (absent)  (written by "mallory")"#]);
    assert_eq!(shown.lines().count(), 5, "{shown}");
    assert_eq!(site.admin.witgate(["diff", &site.name, "--exit-code"]).await.code, Some(1));

    let unapplied = [&QUOTA.replace("0.5", "9"), BINDING, DENY_ALL].join("---") + &config_map("new", "a: 1");
    // As PowerShell would save it.
    let saved = format!("\u{feff}{:#}", site.manifest(&site.name, &unapplied, json!({}))).replace('\n', "\r\n");
    let file = site.cluster.file(&site.name, saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let listed = site.admin.witgate(["diff", "-o", "json", "-f", file.to_str().unwrap()]).await.json();
    let summary = |difference: &Value| format!("{} {}", text(&difference["verb"]), text(&difference["object"]["name"]));
    let listed: Vec<_> = listed.as_array().unwrap().iter().map(summary).collect();
    assert_eq!(listed, ["update deny-all", "create new", "delete flags"]);
    assert!(site.config_map("new").await.is_none());

    site.annotate("witgate.dev/paused", Value::Null).await;
    until_field(&site.admin, ("v1", "ResourceQuota", "compute"), "/spec/hard/cpu", json!("500m")).await;
    stamper.remove().await;
}

#[tokio::test]
async fn a_deleted_object_returns_and_pasted_server_fields_are_dropped() {
    let site = Site::new("pasted").await;
    let mut pasted = site.admin.create(QUOTA).await.unwrap();
    site.admin.delete("v1", "ResourceQuota", "compute").await.unwrap();
    pasted["status"] = json!({"used": {"cpu": "7"}});
    assert!(pasted["metadata"]["managedFields"].is_array());
    let template = site.in_place(&pasted.to_string(), json!({})).await;

    let mut seen = vec![uid(&pasted).to_owned()];
    for _ in 0..3 {
        let is_new = |quota: &Value| !seen.iter().any(|seen_uid| seen_uid == uid(quota));
        let quota = wait("the quota to return", async || site.admin.refresh(&pasted).await.filter(is_new)).await;
        assert_eq!(quota["spec"], pasted["spec"]);
        assert_ne!(quota["status"]["used"]["cpu"], "7");
        seen.push(uid(&quota).to_owned());
        site.admin.delete("v1", "ResourceQuota", "compute").await.unwrap();
    }
    site.cluster.ready(&template).await;
}
