//! Objects that move from one template to another.

use serde_json::{Value, json};

use crate::site::*;

const MOVED: (&str, &str, &str) = ("v1", "ConfigMap", "moved");

/// Waits until the object is `template`'s, and asserts that it is still the `original`.
async fn assert_passed_to(site: &Site, template: &Value, original: &Value) -> Value {
    let owner = format!("{CLUSTER_TEMPLATE}/{}", text(&template["metadata"]["name"]));
    let object = until_field(&site.admin, MOVED, "/metadata/annotations/witgate.dev~1generated-by", json!(owner)).await;
    assert_eq!(uid(&object), uid(original));
    site.cluster.ready(template).await;
    object
}

#[tokio::test]
async fn an_object_keeps_its_identity_whichever_template_changes_first_and_through_a_rename() {
    let site = Site::new("moves").await;
    let apply = async |suffix: &str, jinja: &str| {
        site.admin.apply(site.manifest(&format!("{}-{suffix}", site.name), jinja, json!({}))).await.unwrap()
    };
    site.cluster.ready(&apply("a", &config_map("moved", "{by: a, dropped: a}")).await).await;
    let original = site.admin.patch(MOVED.0, MOVED.1, MOVED.2, json!({"data": {"theirs": "kept"}})).await.unwrap();

    let taker = apply("b", &config_map("moved", "by: b")).await;
    site.cluster.not_ready(&taker, "Claimed").await;
    let giver = apply("a", "").await;
    assert_eq!(assert_passed_to(&site, &taker, &original).await["data"], json!({"by": "b", "theirs": "kept"}));
    assert_eq!(site.cluster.ready(&giver).await["status"]["objects"], 0);

    let giver = apply("b", "").await;
    let taker = apply("a", &config_map("moved", "by: b")).await;
    assert_passed_to(&site, &taker, &original).await;
    site.cluster.ready(&giver).await;

    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, text(&taker["metadata"]["name"])).await.unwrap();
    assert_passed_to(&site, &apply("c", &config_map("moved", "by: b")).await, &original).await;
    site.acknowledge(&apply("c", "").await).await;
    assert_eq!(site.config_map("moved").await, None);
}

#[tokio::test]
async fn an_object_follows_its_subject_to_another_template_also_during_downtime() {
    let site = Site::alone("tiers").await;
    let label = async |tier: &str| {
        site.admin.patch("v1", "Namespace", &site.name, json!({"metadata": {"labels": {"tier": tier}}})).await.unwrap();
    };
    let offer = async |tier: &str, role: &str| {
        let grant = binding("RoleBinding", "team", ("ClusterRole", role), (&site.name, "default"));
        let jinja = format!("{grant}\n{}", config_map("moved", &format!("tier: {tier}")));
        let for_each = json!({"forEach": {"labelSelector": {"matchLabels": {"tier": tier}}}});
        site.cluster.ready(&site.admin.apply(site.manifest(tier, &jinja, for_each)).await.unwrap()).await
    };
    label("silver").await;
    let (silver, gold) = (offer("silver", "view").await, offer("gold", "edit").await);
    let (original, grant) = (site.config_map("moved").await.unwrap(), (RBAC, "RoleBinding", "team"));

    // A binding's role cannot change, so that one is pruned and made anew.
    label("gold").await;
    assert_passed_to(&site, &gold, &original).await;
    until_field(&site.admin, grant, "/roleRef/name", json!("edit")).await;
    until_field(&site.admin, (WITGATE, CLUSTER_TEMPLATE, "silver"), "/status/objects", json!(0)).await;
    site.cluster.ready(&gold).await;

    site.cluster.controller().stop().await;
    label("silver").await;
    site.cluster.controller().start().await;
    assert_passed_to(&site, &silver, &original).await;
    until_field(&site.admin, grant, "/roleRef/name", json!("view")).await;
}

#[tokio::test]
async fn an_object_stays_while_its_heir_may_not_write_it() {
    let site = Site::new("weak").await;
    let (jinja, strong) =
        (deployment("web", 1, "web:1").to_string(), json!({"serviceAccountName": site.powerful_account().await}));
    site.in_place(&jinja, strong.clone()).await;
    let web = async || site.admin.get("apps/v1", "Deployment", "web").await.map(|web| uid(&web).to_owned());
    let (original, name) = (web().await, format!("{}-heir", site.name));
    let heir = site.admin.apply(site.manifest(&name, &jinja, json!({}))).await.unwrap();
    site.cluster.not_ready(&heir, "Claimed").await;

    let giver = site.apply("", strong).await;
    site.cluster.not_ready(&heir, "Forbidden").await;
    site.cluster.not_ready(&giver, &format!("it is passing to {CLUSTER_TEMPLATE}/{name}")).await;
    assert_eq!(web().await, original);

    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &name).await.unwrap();
    site.acknowledge(&giver).await;
    assert_eq!(web().await, None);
}

#[tokio::test]
async fn a_tenant_cannot_inherit_what_the_cluster_withdraws() {
    let site = Site::new("withdrawn").await;
    site.in_place(&config_map("moved", "a: b"), json!({})).await;
    let original = site.config_map("moved").await.unwrap();
    site.admin.apply(binding("RoleBinding", "own", ("ClusterRole", "edit"), (&site.name, "default"))).await.unwrap();
    let spec = json!({"serviceAccountName": "default", "source": {"jinja": config_map("moved", "a: tenant")}});
    let tenant_template =
        json!({"apiVersion": WITGATE, "kind": "WasmTemplate", "metadata": {"name": "own"}, "spec": spec});
    site.cluster.not_ready(&site.admin.apply(tenant_template).await.unwrap(), "Claimed").await;

    site.acknowledge(&site.apply("", json!({})).await).await;
    assert_ne!(uid(&until_field(&site.admin, MOVED, "/data/a", json!("tenant")).await), uid(&original));
}

#[tokio::test]
async fn a_kept_namespace_loses_nothing_to_a_template_that_only_labels_it() {
    let site = Site::new("strips").await;
    let (made, account) = (format!("{}-made", site.name), site.powerful_account().await);
    let anywhere = json!({"serviceAccountName": account, "allowOtherNamespaces": true});
    let team = format!("{}\n{}", namespace(&made, json!({"of": site.name})), config_map("beside", "a: b"));
    site.in_place(&team, anywhere.clone()).await;
    let label =
        "{apiVersion: v1, kind: Namespace, metadata: {name: {{ subject.metadata.name }}, labels: {tier: small}}}";
    let spec = merged(merged(anywhere.clone(), json!({"adopt": true})), selecting("of", &site.name));
    let labeller = site.admin.apply(site.manifest(&made, label, spec)).await.unwrap();
    site.cluster.not_ready(&labeller, "Claimed").await;

    site.in_place(&config_map("beside", "a: b"), anywhere).await;
    let labelled = until_field(&site.admin, ("v1", "Namespace", &made), "/metadata/labels/tier", json!("small")).await;
    assert_eq!(labelled["metadata"]["labels"]["of"], *site.name);
}

#[tokio::test]
async fn a_claim_that_moves_to_another_template_keeps_the_fields_that_this_does_not_set() {
    let site = Site::new("keeps").await;
    let account = json!({"serviceAccountName": site.powerful_account().await});
    let claim = |labels: Value| {
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data", "labels": labels}, "spec": spec})
    };
    site.in_place(&claim(json!({"backup": "daily"})).to_string(), account.clone()).await;
    let heir = site.manifest(&format!("{}-heir", site.name), &claim(json!({"tier": "a"})).to_string(), account.clone());
    site.cluster.not_ready(&site.admin.apply(&heir).await.unwrap(), "Claimed").await;
    site.in_place("", account).await;
    site.cluster.ready(&heir).await;
    let labels = site.admin.refresh(&claim(json!({}))).await.unwrap()["metadata"]["labels"].take();
    assert_eq!((&labels["backup"], &labels["tier"]), (&json!("daily"), &json!("a")));
}

#[tokio::test]
async fn diff_shows_a_move_as_an_update_and_ends_with_a_summary() {
    let site = Site::new("canary").await;
    site.in_place(&(config_map("moved", "by: stable") + &config_map("dropped", "a: b")), json!({})).await;
    let stable = site.manifest(&site.name, "", selecting("ring", &site.name));
    let canary = site.manifest(&format!("{}-canary", site.name), &config_map("moved", "by: canary"), json!({}));
    let diff = async |templates: &[&Value]| {
        let text = templates.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n---\n");
        let file = site.cluster.file(&site.name, text);
        site.admin.witgate(["diff", "-f", file.to_str().unwrap()]).await.success()
    };
    let expected =
        [r#"data.by: "stable" -> "canary""#, "waits to be acknowledged", "In all: 1 to update, 1 to delete.\n"];
    assert_says(&diff(&[&stable, &canary]).await, &expected);
    assert_says(&diff(&[&canary]).await, &["already generates it", "In all: 1 blocked.\n"]);
    site.cluster.not_ready(&site.admin.apply(&canary).await.unwrap(), "Claimed").await;
    assert_says(&diff(&[&stable]).await, &expected);
}
