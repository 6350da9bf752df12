//! Templates, their generated kinds, and Constraints.

use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, TestCluster, text, wait};

use crate::support::*;

#[tokio::test]
async fn a_constraint_denies_in_gatekeepers_words_and_follows_its_template() {
    let cluster = TestCluster::shared().await;
    let (tenant, neighbour) = (cluster.tenant("words").await, cluster.tenant("words").await);
    let rule = |verb| {
        format!(
            r#"violation[{{"msg": sprintf("{verb} %v", [input.parameters.word])}}] {{ input.review.object.metadata.labels.bad }}"#
        )
    };
    let stored = enforce(&cluster, &template("Words", &rule("says"))).await;
    assert_eq!(stored["status"]["created"], true);
    assert_eq!(stored["status"]["byPod"][0]["templateUID"], stored["metadata"]["uid"]);

    let worded =
        |name, word| with(constraint("Words", name, &[tenant.namespace()]), "spec.parameters.word", json!(word));
    enforce(&cluster, &worded("first", "b")).await;
    let second = enforce(&cluster, &worded("second", "a")).await;
    let pod = &second["status"]["byPod"][0];
    assert_eq!((&pod["enforced"], &pod["constraintUID"]), (&json!(true), &second["metadata"]["uid"]));
    assert_eq!(submit(&tenant, bad()).await.unwrap_err().code, 403);
    assert_eq!(denial(&tenant, bad()).await, "[second] says a\n[first] says b");
    assert_eq!((denial(&tenant, json!({})).await, denial(&neighbour, bad()).await), Default::default());
    // kubectl looks for a category in its cache alone, which another test may have filled.
    let cache = format!("--cache-dir={}", cluster.file("kubectl", "").with_extension("cache").display());
    let listed = cluster.admin().kubectl(["get", "constraints", &cache]).await.success();
    assert_says(&listed, &["second", "ENFORCEMENT-ACTION"]);
    await_metric(&cluster, r#"gatekeeper_validation_request_count{admission_status="deny",admission_dryrun="true"} "#)
        .await;
    await_metric(&cluster, r#"gatekeeper_constraints{enforcement_action="unrecognized",status="error"} 0"#).await;

    let decisions =
        cluster.admin().witgate(["decisions", "-n", NAMESPACE, "--policy", "second", "-o", "json"]).await.json();
    cluster.admin().witgate(["replay", "-n", NAMESPACE, text(&decisions, "/0/id")]).await.success();

    enforce(&cluster, &template("Words", &rule("shouts"))).await;
    assert_eq!(denial(&tenant, bad()).await, "[second] shouts a\n[first] shouts b");

    // A parameter that the schema loses is dropped, as the API server drops it.
    let lost = with(template("Words", NO_BAD), "spec.crd.spec.validation.openAPIV3Schema", json!({"type": "object"}));
    enforce(&cluster, &lost).await;
    assert_eq!(denial(&tenant, bad()).await, "[first] it is bad\n[second] it is bad");

    cluster.admin().delete(TEMPLATES, "ConstraintTemplate", "words").await.unwrap();
    await_denial(&tenant, bad(), "").await;
    wait("the kind to go", async || cluster.admin().get(CRDS, CRD, "words.constraints.gatekeeper.sh").await.is_none())
        .await;
}

#[tokio::test]
async fn each_action_has_its_effect_and_what_was_admitted_can_be_deleted() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("actions").await;
    tenant.create(with(config_map(bad()), "metadata.name", json!("earlier"))).await.unwrap();
    enforce(&cluster, &template("Actions", NO_BAD)).await;
    let acting = |name, action| {
        with(constraint("Actions", name, &[tenant.namespace()]), "spec.enforcementAction", json!(action))
    };
    let scoped = |name, action, point| {
        let actions = json!([{"action": action, "enforcementPoints": [{"name": point}]}]);
        with(acting(name, "scoped"), "spec.scopedEnforcementActions", actions)
    };
    for constraint in
        [acting("warns", "warn"), acting("records", "dryrun"), scoped("audits", "deny", "audit.gatekeeper.sh")]
    {
        enforce(&cluster, &constraint).await;
    }
    let file = cluster.file("bad.json", config_map(bad()).to_string());
    let output = tenant.kubectl(["create", "--dry-run=server", "-f", file.to_str().unwrap()]).await;
    assert_eq!(output.stderr, "Warning: [warns] it is bad\n");

    enforce(&cluster, &scoped("denies", "deny", "validation.gatekeeper.sh")).await;
    assert_eq!(denial(&tenant, bad()).await, "[denies] it is bad");
    tenant.delete("v1", "ConfigMap", "earlier").await.unwrap();
}

#[tokio::test]
async fn older_versions_keep_their_lax_schemas_and_cel_wins_over_rego() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("versions").await;
    let rule = r#"violation[{"msg": input.parameters.unlisted}] { input.review.object.metadata.labels.bad }"#;
    let unlisted =
        |kind, name| with(constraint(kind, name, &[tenant.namespace()]), "spec.parameters.unlisted", json!(name));
    for (kind, version) in [("Alpha", "v1alpha1"), ("Beta", "v1beta1")] {
        enforce(
            &cluster,
            &with(template(kind, rule), "apiVersion", json!(format!("templates.gatekeeper.sh/{version}"))),
        )
        .await;
        enforce(&cluster, &unlisted(kind, version)).await;
    }
    enforce(&cluster, &with_cel(template("Both", NO_BAD), "!has(object.metadata.labels.bad)")).await;
    assert_says(&apply(&cluster, &unlisted("Both", "strict")).await.unwrap_err().message, &["unlisted"]);
    enforce(&cluster, &constraint("Both", "both", &[tenant.namespace()])).await;
    assert_eq!(denial(&tenant, bad()).await, "[v1alpha1] v1alpha1\n[v1beta1] v1beta1\n[both] w from CEL");
}

#[tokio::test]
async fn what_could_never_run_is_refused_with_its_place() {
    let cluster = TestCluster::shared().await;
    enforce(&cluster, &template("Guarded", NO_BAD)).await;
    let guarded = |path, value: Value| with(constraint("Guarded", "broken", &["nowhere"]), path, value);
    let selector = json!({"matchExpressions": [{"key": "a", "operator": "In"}]});
    let assign = json!({"location": "spec.a.", "parameters": {"assign": {"value": 1}}});
    let provider = json!({"url": "https://127.0.0.1", "caBundle": "bm9uZQ=="});
    for (broken, cause) in [
        (template("Broken", "violation[{\"msg\": missing(1)}] { true }"), "spec.targets[0].rego:2:"),
        (with_cel(template("Broken", NO_BAD), "1 +"), "validations[0].expression"),
        (with(template("Broken", NO_BAD), "metadata.name", json!("other")), "the kind in lower case"),
        (with(template("Broken", NO_BAD), "spec.crd.spec.validaton", json!({})), "did you mean \"validation\""),
        (guarded("spec.enforcementAction", json!("warning")), "spec.enforcementAction: unknown action"),
        (guarded("spec.match.labelSelector", selector), "In needs values"),
        (object("mutations.gatekeeper.sh/v1", "Assign", "broken", assign), "spec.location"),
        (object("config.gatekeeper.sh/v1alpha1", "Config", "mine", json!({})), "must be \"config\""),
        (
            object("externaldata.gatekeeper.sh/v1beta1", "Provider", "broken", provider),
            "spec.caBundle: holds no certificate",
        ),
    ] {
        let refusal = apply(&cluster, &broken).await.unwrap_err();
        assert_eq!(refusal.code, 422, "{refusal}");
        assert_says(&refusal.message, &[cause]);
        let file = cluster.file("broken.json", broken.to_string());
        assert_says(&cluster.admin().kubectl(["apply", "-f", file.to_str().unwrap()]).await.failure(), &[cause]);
    }
}

#[tokio::test]
async fn what_gator_runs_is_enforced_with_a_warning() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("stray").await;
    let warnings = async |object: &Value| {
        let file = cluster.file("stray.json", object.to_string());
        cluster.admin().kubectl(["apply", "--dry-run=server", "-f", file.to_str().unwrap()]).await.stderr
    };
    let stray = with(template("Stray", NO_BAD), "spec.crd.spec.enforcementAction", json!("warn"));
    assert_says(&warnings(&stray).await, &["Warning: spec.crd.spec.enforcementAction: unknown field"]);
    enforce(&cluster, &stray).await;
    let kinds = json!([{"apiGroups": [""], "kinds": ["ConfigMap", "pods/exec"]}]);
    let partly_dead = with(constraint("Stray", "stray", &[tenant.namespace()]), "spec.match.kinds", kinds);
    enforce(&cluster, &partly_dead).await;
    assert_eq!(denial(&tenant, bad()).await, "[stray] it is bad");
    let other = with(partly_dead, "metadata.name", json!("other"));
    assert_says(&warnings(&other).await, &["Warning: ", "pods/exec"]);
}

#[tokio::test]
async fn a_slip_that_would_widen_a_match_is_refused_without_strict_validation() {
    let cluster = TestCluster::shared().await;
    enforce(&cluster, &template("Lax", NO_BAD)).await;
    let sound = constraint("Lax", "lax", &["nowhere"]);
    let apply_laxly = async |object: &Value| {
        let file = cluster.file("lax.json", object.to_string());
        cluster.admin().kubectl(["apply", "--validate=false", "-f", file.to_str().unwrap()]).await
    };
    let misspelt = with(sound.clone(), "spec.match.excludedNamespace", json!(["a"]));
    assert_says(&apply_laxly(&misspelt).await.failure(), &["did you mean \"excludedNamespaces\""]);
    apply_laxly(&sound).await.success();
    assert_says(&apply_laxly(&misspelt).await.failure(), &["did you mean \"excludedNamespaces\""]);
    let scoped = with(sound, "spec.match.scope", json!("namespaced"));
    assert_says(&apply(&cluster, &scoped).await.unwrap_err().message, &["did you mean \"Namespaced\""]);
}

#[tokio::test]
async fn a_constraint_or_mutator_that_nothing_can_match_gets_a_warning_and_is_not_ready() {
    let cluster = TestCluster::shared().await;
    let namespace = cluster.namespace("idle").await;
    enforce(&cluster, &template("Idle", NO_BAD)).await;
    let on = |name, kind| {
        with(constraint("Idle", name, &[&namespace]), "spec.match.kinds", json!([{"apiGroups": [""], "kinds": [kind]}]))
    };
    let mutator = json!({
        "applyTo": [{"groups": ["apps"], "versions": ["v1beta1"], "kinds": ["Deployment"]}],
        "match": {"namespaces": [namespace]},
        "location": "spec.paused",
        "parameters": {"assign": {"value": true}},
    });
    for (manifest, fix) in [
        (on("group", "Deployment"), "Deployment is in the group apps"),
        (on("exec", "PodExecOptions"), "gatekeeper.enableConnectOperations"),
        (object("mutations.gatekeeper.sh/v1", "Assign", "idle", mutator), "write v1"),
    ] {
        wait("the kind", async || cluster.admin().dry_run().apply(&manifest).await).await;
        let file = cluster.file("idle.json", manifest.to_string());
        let applied = cluster.admin().kubectl(["apply", "-f", file.to_str().unwrap()]).await;
        assert_says(&applied.stderr, &["Warning: ", "nothing can match", fix]);
        cluster.not_ready(&manifest, fix).await;
        let stored = cluster.admin().refresh(&manifest).await.unwrap();
        assert_eq!(stored["status"]["byPod"][0]["errors"], Value::Null, "Gatekeeper's own status has no such error");
    }
}
