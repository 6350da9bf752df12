//! What is repaired, and what is left to others.

use serde_json::json;

use crate::site::*;

#[tokio::test]
async fn additions_that_weaken_a_quota_a_binding_or_a_network_policy_are_removed() {
    let site = Site::new("strict").await;
    let jinja = "
- {apiVersion: v1, kind: ResourceQuota, metadata: {name: q}, spec: {hard: {pods: 3}}}
- {apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: net}, spec: {podSelector: {}}}
- apiVersion: rbac.authorization.k8s.io/v1
  kind: RoleBinding
  metadata: {name: b}
  roleRef: {kind: ClusterRole, name: edit}
";
    site.in_place(jinja, json!({})).await;
    let scope = json!({"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["rare"]}]});
    let (quota, policy) = (("v1", "ResourceQuota", "q"), (NETWORKING, "NetworkPolicy", "net"));
    let edits = [
        (quota, json!({"spec": {"scopeSelector": scope, "hard": {"cpu": "1"}}}), "/spec/scopeSelector", json!(null)),
        (policy, json!({"spec": {"ingress": [{}]}}), "/spec/ingress", json!(null)),
        (policy, json!({"spec": {"podSelector": {"matchLabels": {"a": "b"}}}}), "/spec/podSelector", json!({})),
        (policy, json!({"spec": {"policyTypes": ["Egress"]}}), "/spec/policyTypes", json!(["Ingress"])),
        ((RBAC, "RoleBinding", "b"), json!({"subjects": [{"kind": "User", "name": "eve"}]}), "/subjects", json!(null)),
    ];
    for (object, edit, pointer, restored) in edits {
        site.admin.patch(object.0, object.1, object.2, edit).await.unwrap();
        until_field(&site.admin, object, pointer, restored).await;
    }
    until_field(&site.admin, quota, "/spec/hard", json!({"cpu": "1", "pods": "3"})).await;
}

#[tokio::test]
async fn what_others_add_to_an_ordinary_object_stays_and_costs_no_request() {
    let site = Site::new("additions").await;
    site.in_place(&config_map("shared", "ours: a"), json!({})).await;
    let audit = site.cluster.audit();
    let addition = json!({"metadata": {"labels": {"theirs": "b"}}, "data": {"theirs": "b"}});
    site.admin.patch("v1", "ConfigMap", "shared", addition).await.unwrap();
    site.admin.patch("v1", "Namespace", &site.name, json!({"metadata": {"labels": {"unused": "c"}}})).await.unwrap();
    site.assert_at_rest().await;
    assert_eq!(site.requests(&audit), []);
    site.in_place(&config_map("shared", "other: a"), json!({})).await;
    assert_eq!(site.config_map("shared").await.unwrap()["data"], json!({"other": "a", "theirs": "b"}));
}

#[tokio::test]
async fn set_once_and_ignored_fields_keep_their_live_values_through_repairs_and_updates() {
    let site = Site::new("once").await;
    let more = json!({
        "serviceAccountName": site.powerful_account().await,
        "setOnce": [{"path": "spec.replicas"}, {"kind": "Deployment", "path": "spec.template.spec.containers[name=web].image"}],
        "ignore": [{"path": "spec.paused"}],
    });
    let jinja = |replicas, image, history| {
        let mut deployment = deployment("web", replicas, image);
        (deployment["spec"]["revisionHistoryLimit"], deployment["spec"]["paused"]) = (json!(history), json!(true));
        deployment.to_string()
    };
    let live = async |history: u32| {
        let spec =
            &until_field(&site.admin, ("apps/v1", "Deployment", "web"), "/spec/revisionHistoryLimit", json!(history))
                .await["spec"];
        json!([spec["replicas"], spec["template"]["spec"]["containers"][0]["image"], spec["paused"]])
    };
    site.in_place(&jinja(2, "web:1", 1), more.clone()).await;
    site.in_place(&jinja(3, "web:2", 2), more.clone()).await;
    assert_eq!(live(2).await, json!([2, "web:1", null]));

    let mut edit = deployment("web", 7, "web:9");
    edit["spec"]["revisionHistoryLimit"] = json!(50);
    site.admin.patch("apps/v1", "Deployment", "web", edit).await.unwrap();
    assert_eq!(live(2).await, json!([7, "web:9", null]));
    site.in_place(&jinja(3, "web:2", 3), more).await;
    assert_eq!(live(3).await, json!([7, "web:9", null]));

    let audit = site.cluster.audit();
    site.admin.patch("apps/v1", "Deployment", "web", json!({"spec": {"replicas": 8}})).await.unwrap();
    site.assert_at_rest().await;
    assert_eq!(site.requests(&audit), []);
}

#[tokio::test]
async fn an_immutable_field_needs_an_opt_in_and_an_invalid_edit_never_costs_the_object() {
    let site = Site::new("immutable").await;
    let jinja = |role: &str, subject_kind: &str| {
        let mut binding = binding("RoleBinding", "team", ("ClusterRole", role), (&site.name, "default"));
        binding["subjects"][0]["kind"] = json!(subject_kind);
        binding.to_string()
    };
    let live = async || site.admin.get(RBAC, "RoleBinding", "team").await.unwrap();
    site.in_place(&jinja("view", "ServiceAccount"), json!({})).await;
    let original = live().await;

    let template = site.apply(&jinja("edit", "ServiceAccount"), json!({})).await;
    assert_says(
        text(&site.cluster.not_ready(&template, "Immutable").await["message"]),
        &["roleRef in spec.recreateFor"],
    );
    let opt_in = json!({"recreateFor": [{"path": "roleRef"}, {"path": "subjects"}]});
    site.cluster.not_ready(&site.apply(&jinja("edit", "Nonsense"), opt_in.clone()).await, "Nonsense").await;
    assert_eq!(live().await, original);

    let template = site.apply(&jinja("cluster-admin", "ServiceAccount"), opt_in.clone()).await;
    let rules = json!([{"apiGroups": ["rbac.authorization.k8s.io"], "resources": ["clusterroles"], "resourceNames": ["cluster-admin"], "verbs": ["bind"]}]);
    assert_eq!(rules_in(&site.cluster.not_ready(&template, "Forbidden").await), rules);

    site.cluster.not_ready(&site.apply(&jinja("edit", "ServiceAccount"), json!({})).await, "Immutable").await;
    site.in_place(&jinja("edit", "ServiceAccount"), opt_in).await;
    assert_eq!(live().await["roleRef"]["name"], "edit");
}

#[tokio::test]
async fn a_key_dropped_from_string_data_leaves_the_secret_and_none_is_readable_in_the_inventory() {
    let site = Site::new("string-data").await;
    let secret = |data| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": data});
    site.in_place(&secret(json!({"a": "1", "b": 2})).to_string(), json!({})).await;
    site.in_place(&secret(json!({"a": "1"})).to_string(), json!({})).await;
    assert_eq!(site.admin.get("v1", "Secret", "s").await.unwrap()["data"], json!({"a": "MQ=="}));
    let inventories =
        json!(site.admin.within(witgate_tests::NAMESPACE).list(WITGATE, "ObjectInventory").await).to_string();
    assert!(inventories.contains(&site.name) && !inventories.contains("stringData"), "{inventories}");
}

#[tokio::test]
async fn a_subjects_values_stay_text_and_annotations_select() {
    let site = Site::new("text").await;
    let jinja = config_map("text", "bare: {{ value }}\n  quoted: \"{{ value }}\"\n  part: <{{ value }}>");
    let selectors = json!({"annotationSelector": {"matchLabels": {"site": site.name}}});
    let template = site
        .in_place(
            &format!("{{% set value = subject.metadata.annotations.value %}}\n{jinja}"),
            json!({"forEach": selectors}),
        )
        .await;
    assert_eq!(template["status"]["subjects"], 0);
    for value in ["007", "no", "a: b", "it's \"so\"", "x\n---\nkind: Secret\n", "{{ 1 }} \u{85}\u{2028}\u{7f}😀"] {
        let annotations = json!({"metadata": {"annotations": {"site": site.name, "value": value}}});
        site.admin.patch("v1", "Namespace", &site.name, annotations).await.unwrap();
        let data = json!({"bare": value, "quoted": value, "part": format!("<{value}>")});
        until_field(&site.admin, ("v1", "ConfigMap", "text"), "/data", data).await;
    }
}

#[tokio::test]
async fn a_name_stays_a_name_in_a_request() {
    let site = Site::new("names").await;
    let role = json!({"apiVersion": RBAC, "kind": "Role", "metadata": {"name": "system:a&b=c;é+"}});
    let names = async || {
        site.admin.list(RBAC, "Role").await.iter().map(|role| role["metadata"]["name"].clone()).collect::<Vec<_>>()
    };
    site.in_place(&role.to_string(), json!({})).await;
    assert_eq!(names().await, ["system:a&b=c;é+"]);
    site.acknowledge(&site.apply("", json!({})).await).await;
    assert!(names().await.is_empty());
}

#[tokio::test]
async fn a_webhook_that_hides_an_object_from_the_watch_is_reported() {
    let site = Site::new("unlabelled").await;
    let strip = |_: &_| json!([{"op": "add", "path": "/metadata/labels", "value": {}}]);
    let webhook = witgate_tests::Mutator::start(&site.cluster, &site.name, &["configmaps"], strip).await;
    let template = site.apply(&config_map("hidden", "a: b"), json!({})).await;
    site.cluster.not_ready(&template, "a webhook removes the label witgate.dev/managed").await;
    webhook.remove().await;
    site.admin.delete("v1", "ConfigMap", "hidden").await.unwrap();
    site.cluster.ready(&template).await;
    assert!(site.config_map("hidden").await.is_some());
}
