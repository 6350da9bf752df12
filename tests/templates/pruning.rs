//! What is deleted, and all that keeps a deletion from happening by accident.

use serde_json::{Value, json};

use crate::site::*;

const CLAIM: &str = "---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
";

#[tokio::test]
async fn objects_go_when_they_are_dropped_their_subject_is_deselected_or_their_template_is_deleted() {
    let site = Site::new("prune").await;
    let more = json!({"forEach": {"labelSelector": {"matchLabels": {"site": site.name}}}});
    let label = async |value| {
        site.admin.patch("v1", "Namespace", &site.name, json!({"metadata": {"labels": {"site": value}}})).await.unwrap()
    };
    let (kept, dropped) = (config_map("kept", "a: b"), config_map("dropped", "a: b"));
    label(json!(site.name)).await;
    let template = site.in_place(&(kept.clone() + &dropped), more.clone()).await;
    assert_eq!((&template["status"]["subjects"], &template["status"]["objects"]), (&json!(1), &json!(2)));
    site.in_place(&kept, more).await;
    assert!(site.config_map("dropped").await.is_none());

    let kept = ("v1", "ConfigMap", "kept");
    label(json!(null)).await;
    until_gone(&site.admin, kept).await;
    label(json!(site.name)).await;
    until_field(&site.admin, kept, "/data/a", json!("b")).await;
    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    until_gone(&site.admin, kept).await;
    site.until_forgotten(&site.name).await;
}

#[tokio::test]
async fn orphaned_objects_stay_and_return_to_a_template_of_the_same_name() {
    let site = Site::new("orphan").await;
    let orphan = json!({"deletionPolicy": "Orphan"});
    site.in_place(&(config_map("one", "a: b") + &config_map("two", "a: b")), orphan.clone()).await;
    site.in_place(&config_map("one", "a: b"), orphan).await;
    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    site.until_forgotten(&site.name).await;
    let first = site.config_map("one").await.unwrap();

    site.in_place(&config_map("one", "a: c"), json!({})).await;
    site.admin.kubectl(["delete", "clusterwasmtemplate", &site.name, "--cascade=orphan"]).await.success();
    site.until_forgotten(&site.name).await;
    let again = site.config_map("one").await.unwrap();
    assert_eq!((uid(&again), &again["data"]["a"]), (uid(&first), &json!("c")));
    assert!(site.config_map("two").await.is_some());
}

#[tokio::test]
async fn a_claim_is_deleted_only_with_an_opt_in() {
    let site = Site::new("protected").await;
    let account = json!({"serviceAccountName": site.powerful_account().await});
    site.in_place(CLAIM, account.clone()).await;
    site.in_place("", account.clone()).await;
    assert_says(&site.event("Kept").await, &["PersistentVolumeClaim", "spec.allowDeletionOf"]);
    assert!(
        site.admin.get("v1", "PersistentVolumeClaim", "data").await.unwrap()["metadata"]["deletionTimestamp"].is_null()
    );

    site.in_place(CLAIM, account.clone()).await;
    site.acknowledge(&site.apply("", merged(account, json!({"allowDeletionOf": ["PersistentVolumeClaim"]}))).await)
        .await;
    until_gone(&site.admin, ("v1", "PersistentVolumeClaim", "data")).await;
}

#[tokio::test]
async fn an_object_stays_until_what_replaces_it_is_in_place_and_someone_elses_is_never_deleted() {
    let site = Site::new("rename").await;
    site.in_place(&config_map("old", "a: b"), json!({})).await;
    let template = site.apply(&config_map("new", "'not a key': b"), json!({})).await;
    assert_says(
        text(&site.cluster.not_ready(&template, "Invalid").await["message"]),
        &["not a key", "correct the template"],
    );
    site.assert_at_rest().await;

    // Without the pause, the replacement would be repaired like an edit.
    site.annotate("witgate.dev/paused", json!("true")).await;
    site.cluster.not_ready(&template, "Paused").await;
    site.admin.delete("v1", "ConfigMap", "old").await.expect("it is still there");
    let existing = site.admin.create(config_map("old", "a: theirs")).await.unwrap();
    let mended = site.apply(&config_map("new", "a: b"), json!({})).await;
    site.annotate("witgate.dev/paused", json!(null)).await;
    site.cluster.ready(&mended).await;
    assert_eq!(site.config_map("old").await, Some(existing));
}

#[tokio::test]
async fn an_object_is_repaired_while_its_replacement_is_blocked_or_its_prune_is_held() {
    let site = Site::new("held").await;
    let assert_repairs = async || {
        let old = ("v1", "ConfigMap", "old");
        site.admin.patch(old.0, old.1, old.2, json!({"data": {"a": "edited"}})).await.unwrap();
        until_field(&site.admin, old, "/data/a", json!("b")).await;
    };
    let (old, cautious) = (config_map("old", "a: b"), json!({"pruneLimit": 0}));
    site.in_place(&old, cautious.clone()).await;
    site.admin.create(config_map("taken", "a: theirs")).await.unwrap();
    site.cluster.not_ready(&site.apply(&config_map("taken", "a: b"), cautious.clone()).await, "AlreadyExists").await;
    assert_repairs().await;

    site.in_place(&old, json!({})).await;
    site.cluster.not_ready(&site.apply("", cautious.clone()).await, "PruneHeld").await;
    assert_repairs().await;

    site.in_place(&old, cautious.clone()).await;
    let nobody = json!({"forEach": {"labelSelector": {"matchLabels": {"nobody": site.name}}}});
    let template = site.apply(&old, merged(cautious, nobody)).await;
    let condition = site.cluster.not_ready(&template, "PruneHeld").await;
    assert_repairs().await;
    site.assert_at_rest().await;

    let (_, command) = text(&condition["message"]).split_once("kubectl ").unwrap();
    site.admin.kubectl(command.split(' ')).await.success();
    site.cluster.ready(&template).await;
    site.assert_at_rest().await;
    assert!(site.config_map("old").await.is_none());
}

#[tokio::test]
async fn held_objects_are_repaired_after_a_restart_though_nothing_could_render_them_again() {
    let site = Site::alone("outdated").await;
    let source =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "source"}, "stringData": {"a": "hunter2"}});
    site.admin.create(source).await.unwrap();
    let copy = config_map("copy", "a: {{ found.data.a | b64decode }}");
    let jinja =
        format!("{{% set found = lookup('v1', 'Secret', name='source') %}}{{% if found %}}\n{copy}{{% endif %}}");
    let template = site.in_place(&jinja, json!({"pruneLimit": 0})).await;
    site.admin.delete("v1", "Secret", "source").await.unwrap();
    let condition = site.cluster.not_ready(&template, "PruneHeld").await;
    let inventories = site.admin.within(witgate_tests::NAMESPACE).list(WITGATE, "ObjectInventory").await;
    assert!(!json!(inventories).to_string().contains("hunter2"));

    let copy = ("v1", "ConfigMap", "copy");
    for _ in 0..2 {
        site.cluster.controller().stop().await;
        site.admin.delete(copy.0, copy.1, copy.2).await.unwrap();
        site.cluster.controller().start().await;
        until_field(&site.admin, copy, "/data/a", json!("hunter2")).await;
        site.admin.patch(copy.0, copy.1, copy.2, json!({"data": {"a": "edited"}})).await.unwrap();
        until_field(&site.admin, copy, "/data/a", json!("hunter2")).await;
    }
    let (_, command) = text(&condition["message"]).split_once("kubectl ").unwrap();
    site.admin.kubectl(command.split(' ')).await.success();
    until_gone(&site.admin, copy).await;
}

#[tokio::test]
async fn a_mass_prune_waits_for_an_acknowledgement_across_a_restart_and_each_needs_its_own() {
    let site = Site::alone("mass").await;
    let jinja = format!("{{% for n in range(3) %}}\n{}{{% endfor %}}", config_map("mass-{{ n }}", "a: b"));
    for number in 0..4 {
        let metadata = json!({"name": format!("gold-{number}"), "labels": {"tier": "gold"}});
        site.admin.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await.unwrap();
    }
    let count = async || {
        site.admin
            .kubectl(["get", "configmaps", "-A", "-l", "witgate.dev/managed", "-o", "name"])
            .await
            .success()
            .lines()
            .count()
    };
    for round in 0..2 {
        site.in_place(&jinja, selecting("tier", "gold")).await;
        let template = site.apply(&jinja, selecting("tier", "glod")).await;
        let condition = site.cluster.not_ready(&template, "PruneHeld").await;
        if round == 0 {
            assert_eq!(site.restart().await.writes_after_outage(), []);
        }
        assert_eq!(count().await, 12);
        let (cause, command) = text(&condition["message"]).split_once("kubectl ").unwrap();
        assert_says(cause, &["12 objects"]);
        site.admin.kubectl(command.split(' ')).await.success();
        site.cluster.ready(&template).await;
        assert_eq!(count().await, 0);
    }
}

#[tokio::test]
async fn removing_the_crd_of_templates_or_uninstalling_deletes_nothing() {
    let site = Site::alone("uninstall").await;
    site.in_place(&config_map("kept", "a: b"), json!({})).await;
    let kept = site.config_map("kept").await;
    site.admin.kubectl(["delete", "crd", "clusterwasmtemplates.witgate.dev"]).await.success();
    site.until_forgotten(&site.name).await;
    site.cluster.helm(&["uninstall", "witgate"]).await.success();
    assert_eq!(site.config_map("kept").await, kept);
}

#[tokio::test]
async fn orphaning_is_refused_while_no_controller_could_see_it_and_plain_deletion_is_not() {
    let site = Site::alone("unseen").await;
    site.in_place(&config_map("kept", "a: b"), json!({})).await;
    let other = site.manifest("other", &config_map("dropped", "a: b"), json!({}));
    site.cluster.ready(&site.admin.apply(other).await.unwrap()).await;
    let delete =
        async |name: &str, cascade: &str| site.admin.kubectl(["delete", CLUSTER_TEMPLATE, name, cascade]).await;

    site.cluster.controller().stop().await;
    assert!(delete(&site.name, "--cascade=orphan").await.failure().contains("guard.witgate.dev"));
    delete("other", "--cascade=background").await.success();

    site.cluster.controller().start().await;
    site.cluster.serving().await;
    until_gone(&site.admin, ("v1", "ConfigMap", "dropped")).await;
    delete(&site.name, "--cascade=orphan").await.success();
    site.until_forgotten(&site.name).await;
    assert!(site.config_map("kept").await.is_some());
}

#[tokio::test]
async fn an_edit_that_leaves_no_subject_or_no_object_is_held_at_any_size() {
    let site = Site::new("mistyped").await;
    let jinja = config_map("only", "a: b");
    for (jinja_after, more) in [(&*jinja, selecting("mistyped", &site.name)), ("", json!({"pruneLimit": 500}))] {
        site.in_place(&jinja, json!({})).await;
        let original = site.config_map("only").await;
        site.cluster.not_ready(&site.apply(jinja_after, more).await, "PruneHeld").await;
        site.in_place(&jinja, json!({})).await;
        assert_eq!(site.config_map("only").await, original);
    }
}

#[tokio::test]
async fn a_withdrawal_waits_only_for_its_own_replacement_and_what_is_dropped_never_returns() {
    let site = Site::new("withdrawal").await;
    let grant = |name| binding("RoleBinding", name, ("ClusterRole", "edit"), (&site.name, name));
    let settings = config_map("settings", "a: b");
    site.in_place(&format!("{}\n{settings}{}", grant("first"), config_map("old", "a: b")), json!({})).await;
    site.annotate("witgate.dev/paused", json!("true")).await;
    site.cluster.not_ready(&site.manifest(&site.name, "", json!({})), "Paused").await;
    site.admin.patch("v1", "ConfigMap", "settings", json!({"immutable": true, "data": {"a": "mine"}})).await.unwrap();
    site.admin.create(grant("second")).await.unwrap();
    site.apply(&format!("{}\n{settings}{}", grant("second"), config_map("new", "'not a key': b")), json!({})).await;
    site.annotate("witgate.dev/paused", Value::Null).await;
    until_gone(&site.admin, (RBAC, "RoleBinding", "first")).await;

    site.admin.delete("v1", "ConfigMap", "old").await.expect("it waits for its replacement");
    until_field(&site.admin, (WITGATE, CLUSTER_TEMPLATE, &site.name), "/status/objects", json!(3)).await;
    assert_eq!(site.config_map("old").await, None);
}

#[tokio::test]
async fn a_broken_update_that_orphans_stops_the_last_good_revision_from_pruning() {
    let site = Site::new("broken").await;
    site.label("site", json!(site.name)).await;
    site.in_place(&config_map("kept", "a: b"), selecting("site", &site.name)).await;
    let broken = json!({"deletionPolicy": "Orphan", "source": {"module": "absent"}});
    site.cluster.not_ready(&site.apply("", merged(selecting("site", &site.name), broken)).await, "witgate push").await;
    site.label("site", Value::Null).await;
    until_field(&site.admin, (WITGATE, CLUSTER_TEMPLATE, &site.name), "/status/objects", json!(0)).await;
    assert!(site.config_map("kept").await.is_some());
}
