//! Whose object it is: adoption, competing templates, and templates that feed on themselves.

use serde_json::json;

use crate::site::*;

#[tokio::test]
async fn an_existing_object_is_left_alone_until_adoption_is_on_and_then_loses_dropped_fields() {
    let site = Site::new("adopt").await;
    let forged = json!({
        "labels": {"witgate.dev/managed": "true"},
        "annotations": {"witgate.dev/generated-by": format!("ClusterWasmTemplate/{}", site.name)},
    });
    site.admin.as_manager("manager").create(config_map("old", "{a: '1', b: '2', theirs: '3'}")).await.unwrap();
    site.admin.create(config_map("forged", "a: '0'")).await.unwrap();
    let before = [
        site.config_map("old").await.unwrap(),
        site.admin.patch("v1", "ConfigMap", "forged", json!({"metadata": forged})).await.unwrap(),
    ];
    let both = config_map("old", "{a: '1', b: '2'}") + &config_map("forged", "a: '1'");
    let template = site.apply(&both, json!({})).await;
    assert_says(
        text(&site.cluster.not_ready(&template, "AlreadyExists").await["message"]),
        &["spec.adopt", "2 problems"],
    );

    site.in_place("", json!({})).await;
    for object in &before {
        assert_eq!(site.admin.refresh(object).await.as_ref(), Some(object), "neither changed nor pruned");
    }

    site.in_place(&both, json!({"adopt": true})).await;
    site.in_place(&config_map("old", "a: '1'"), json!({"adopt": true})).await;
    let adopted = site.config_map("old").await.unwrap();
    assert_eq!((uid(&adopted), &adopted["data"]), (uid(&before[0]), &json!({"a": "1", "theirs": "3"})));
}

#[tokio::test]
async fn replacing_an_object_or_stripping_its_label_does_not_free_it() {
    let site = Site::new("replace").await;
    site.in_place(&config_map("kept", "a: ours"), json!({})).await;
    let kept = ("v1", "ConfigMap", "kept");
    site.annotate("witgate.dev/paused", json!("true")).await;
    site.cluster.not_ready(&site.manifest(&site.name, "", json!({})), "Paused").await;
    site.admin.delete("v1", "ConfigMap", "kept").await.unwrap();
    let existing = site.admin.create(config_map("kept", "a: theirs")).await.unwrap();
    site.annotate("witgate.dev/paused", json!(null)).await;
    until_field(&site.admin, kept, "/data/a", json!("ours")).await;

    site.admin
        .patch("v1", "ConfigMap", "kept", json!({"metadata": {"labels": null}, "data": {"a": "x"}}))
        .await
        .unwrap();
    assert_eq!(uid(&until_field(&site.admin, kept, "/data/a", json!("ours")).await), uid(&existing));
}

#[tokio::test]
async fn two_templates_that_claim_one_object_are_reported_and_the_second_follows_the_first() {
    let site = Site::new("claim").await;
    let first = site.in_place(&config_map("wanted", "by: first"), json!({})).await;
    let second =
        site.manifest(&format!("{}-second", site.name), &config_map("wanted", "by: second"), json!({"adopt": true}));
    site.admin.apply(&second).await.unwrap();
    let condition = site.cluster.not_ready(&second, "Claimed").await;
    assert_says(text(&condition["message"]), &[&format!("ClusterWasmTemplate/{} already generates it", site.name)]);
    site.assert_at_rest().await;
    site.cluster.ready(&first).await;

    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    site.cluster.ready(&second).await;
    assert_eq!(site.config_map("wanted").await.unwrap()["data"]["by"], "second");
}

#[tokio::test]
async fn a_deleted_template_that_could_never_write_an_object_does_not_keep_it_from_another() {
    let site = Site::new("vacate").await;
    let jinja = deployment("web", 1, "web:1").to_string();
    site.cluster.not_ready(&site.apply(&jinja, json!({})).await, "Forbidden").await;
    let account = json!({"serviceAccountName": site.powerful_account().await});
    let second = site.admin.apply(site.manifest(&format!("{}-second", site.name), &jinja, account)).await.unwrap();
    site.cluster.not_ready(&second, "Claimed").await;

    site.admin.delete(WITGATE, CLUSTER_TEMPLATE, &site.name).await.unwrap();
    site.cluster.ready(&second).await;
    assert!(site.admin.get("apps/v1", "Deployment", "web").await.is_some());
}

#[tokio::test]
async fn an_object_passes_in_place_to_another_subject_that_generates_it_and_goes_with_the_last() {
    let site = Site::new("heir").await;
    let add = async |name: &str| {
        let metadata = json!({"name": name, "labels": {"heir": site.name}});
        site.admin.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})).await.unwrap()
    };
    let for_each = json!({"kind": "ConfigMap", "labelSelector": {"matchLabels": {"heir": site.name}}});
    add("first").await;
    let template =
        site.in_place(&config_map("shared", "by: {{ subject.metadata.name }}"), json!({"forEach": for_each})).await;
    let (shared, original) = (("v1", "ConfigMap", "shared"), site.config_map("shared").await.unwrap());
    add("second").await;
    site.cluster.not_ready(&template, "Claimed").await;

    site.admin.delete("v1", "ConfigMap", "first").await.unwrap();
    assert_eq!(uid(&until_field(&site.admin, shared, "/data/by", json!("second")).await), uid(&original));
    site.cluster.ready(&template).await;

    add("third").await;
    site.cluster.not_ready(&template, "Claimed").await;
    site.admin.kubectl(["delete", "configmaps", "second", "third", "-n", &site.name]).await.success();
    until_gone(&site.admin, shared).await;
    site.cluster.ready(&template).await;
}

#[tokio::test]
async fn subjects_share_an_object_for_as_long_as_they_want_it_identical() {
    let site = Site::alone("share").await;
    let (cluster, admin, shared) = (&site.cluster, &site.admin, ("v1", "ConfigMap", "shared"));
    let want = async |name: &str, team: &str| {
        let metadata = json!({"name": name, "labels": {"team": team}});
        admin.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})).await.unwrap();
    };
    let for_each =
        json!({"kind": "ConfigMap", "labelSelector": {"matchExpressions": [{"key": "team", "operator": "Exists"}]}});
    let (jinja, spec) =
        (config_map("shared", "team: {{ subject.metadata.labels.team }}"), json!({"forEach": for_each}));
    want("a", "red").await;
    let template = site.in_place(&jinja, spec.clone()).await;
    let original = site.config_map("shared").await.unwrap();
    let ready_with = async |subjects: u32| {
        until_field(admin, (WITGATE, CLUSTER_TEMPLATE, &site.name), "/status/subjects", json!(subjects)).await;
        cluster.ready(&template).await;
    };
    for name in ["b", "c", "d"] {
        want(name, "red").await;
    }
    ready_with(4).await;
    site.assert_at_rest().await;
    assert_eq!(site.restart().await.writes_after_outage(), []);

    let changed = cluster
        .file("changed.yaml", site.manifest(&site.name, &jinja.replace("team:", "crew:"), spec.clone()).to_string());
    let shown = admin.witgate(["diff", "-f", changed.to_str().unwrap()]).await.success();
    assert_eq!(shown.matches("~ update").count(), 1, "{shown}");

    // First a subject that only shares it departs from the others, and then its holder.
    for name in ["b", "a"] {
        want(name, "blue").await;
        assert_says(text(&cluster.not_ready(&template, "Claimed").await["message"]), &["already generates it"]);
        want(name, "red").await;
        ready_with(4).await;
    }

    let rival = admin.apply(site.manifest("rival", &config_map("shared", "team: red"), json!({}))).await.unwrap();
    cluster.not_ready(&rival, "Claimed").await;
    admin.delete(WITGATE, CLUSTER_TEMPLATE, "rival").await.unwrap();

    cluster.controller().stop().await;
    admin.delete("v1", "ConfigMap", "a").await.unwrap();
    assert_says(&admin.witgate(["diff"]).await.success(), &["Nothing would change"]);
    cluster.controller().start().await;
    ready_with(3).await;
    for (name, left) in [("b", 2), ("c", 1)] {
        admin.delete("v1", "ConfigMap", name).await.unwrap();
        ready_with(left).await;
    }
    admin.patch("v1", "ConfigMap", "shared", json!({"data": {"team": "edited"}})).await.unwrap();
    assert_eq!(uid(&until_field(admin, shared, "/data/team", json!("red")).await), uid(&original));
    admin.delete("v1", "ConfigMap", "d").await.unwrap();
    until_gone(admin, shared).await;
}

#[tokio::test]
async fn a_template_does_not_render_for_its_own_output() {
    let site = Site::new("copies").await;
    let (selector, jinja) = (
        json!({"matchLabels": {"copy": site.name}}),
        "
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ subject.metadata.name }}-copy
  labels: {{ subject.metadata.labels }}
",
    );
    site.admin.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "seed", "labels": {"copy": site.name}}})).await.unwrap();
    let template = site.apply(jinja, json!({"forEach": {"kind": "ConfigMap", "labelSelector": selector}})).await;
    assert_says(text(&site.cluster.not_ready(&template, "Feedback").await["message"]), &["seed-copy", "spec.forEach"]);
    site.assert_at_rest().await;
    assert!(site.config_map("seed-copy").await.is_some() && site.config_map("seed-copy-copy").await.is_none());
}

#[tokio::test]
async fn output_that_changes_with_each_look_at_itself_is_stopped_and_output_that_settles_is_not() {
    let site = Site::new("counter").await;
    let jinja = |next: &str| {
        let read_count = r#"{% set own = lookup("v1", "ConfigMap", name="counter") %}{% set n = own.data.count | int if own else 0 %}"#;
        format!("{read_count}\n{}", config_map("counter", &format!("count: {{{{ {next} }}}}")))
    };
    site.apply(&jinja("[n + 1, 3] | min"), json!({})).await;
    until_field(&site.admin, ("v1", "ConfigMap", "counter"), "/data/count", json!("3")).await;
    site.cluster.ready(&site.manifest(&site.name, "", json!({}))).await;

    let template = site.apply(&jinja("n + 1"), json!({})).await;
    site.cluster.not_ready(&template, "Feedback").await;
    site.assert_at_rest().await;
    assert!(text(&site.config_map("counter").await.unwrap()["data"]["count"]).parse::<u32>().unwrap() <= 12);
}

#[tokio::test]
async fn a_long_chain_of_templates_is_no_loop() {
    let site = Site::new("chain").await;
    site.admin.apply(config_map("link-0", "a: first")).await.unwrap();
    for link in 1..=9 {
        let lookup = format!(r#"{{% set before = lookup("v1", "ConfigMap", name="link-{}") %}}"#, link - 1);
        let jinja = lookup + &config_map(&format!("link-{link}"), "a: {{ before.data.a }}");
        let template = site.manifest(&format!("{}-{link}", site.name), &jinja, json!({}));
        site.cluster.ready(&site.admin.apply(template).await.unwrap()).await;
    }
    site.admin.apply(config_map("link-0", "a: second")).await.unwrap();
    until_field(&site.admin, ("v1", "ConfigMap", "link-9"), "/data/a", json!("second")).await;
}
