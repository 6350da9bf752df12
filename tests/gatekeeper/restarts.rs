//! What holds across restarts, outages and missing rights.

use std::time::Duration;

use serde_json::json;
use witgate_tests::{Audit, AuditEntry, Setup, TestCluster, text, wait};

use crate::{settings::lister, support::*};

/// Audit stamps each Constraint's status, and writes reports.
fn writes_but_audits(audit: &Audit) -> Vec<AuditEntry> {
    let is_audits = |write: &AuditEntry| {
        write.uri.contains("openreports.io") || (write.subresource == "status" && write.uri.contains(CONSTRAINTS))
    };
    audit.writes_after_outage().into_iter().filter(|write| !is_audits(write)).collect()
}

#[tokio::test]
async fn nothing_slips_through_a_restart_a_broken_update_or_a_missing_right() {
    let values = json!({"readRules": [{"apiGroups": [""], "resources": ["serviceaccounts", "configmaps"]}],
        "gatekeeper": {"enableDeleteOperations": true, "ignorableNamespaces": ["infra-*"], "cel": false}});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let (admin, tenant, blind) = (cluster.admin(), cluster.tenant("kept").await, cluster.tenant("blind").await);
    let earlier = tenant.create(with(config_map(bad()), "metadata.name", json!("earlier"))).await.unwrap();
    let sound = enforce(&cluster, &with_cel(template("Kept", &lister("v1", "ServiceAccount")), "true")).await;
    enforce(&cluster, &sync_set("accounts", &[("", "ServiceAccount")])).await;
    let kept = enforce(&cluster, &constraint("Kept", "kept", &[tenant.namespace()])).await;
    const DENIAL: &str = r#"[kept] sees ["default"]"#;

    let undeletable = tenant.delete("v1", "ConfigMap", text(&earlier, "/metadata/name")).await.unwrap_err();
    assert_says(&undeletable.message, &[DENIAL]);

    let audit = cluster.audit().settled(Duration::from_secs(1)).await;
    cluster.controller().stop().await;
    cluster.controller().spawn().await;
    let first = wait("an answer", async || {
        submit(&tenant, bad()).await.err().filter(|refusal| !refusal.message.contains("failed calling"))
    })
    .await;
    assert_says(&first.message, &[DENIAL]);
    await_metric(&cluster, "witgate_leader 1").await;
    audit.settled(Duration::from_secs(2)).await;
    assert_eq!(writes_but_audits(&audit), []);

    // The guard fails open, so broken updates can be stored while no replica answers.
    cluster.controller().stop().await;
    apply(&cluster, &template("Kept", "violation[")).await.unwrap();
    apply(&cluster, &with(constraint("Kept", "kept", &[tenant.namespace()]), "spec.enforcementAction", json!("dney")))
        .await
        .unwrap();
    let selector = json!({"matchExpressions": [{"key": "a", "operator": "Is"}]});
    let never = with(constraint("Kept", "never", &[blind.namespace()]), "spec.match.labelSelector", selector);
    let never = with(never, "spec.match.kinds", json!([{"apiGroups": [""], "kinds": ["LimitRange"]}]));
    let never = apply(&cluster, &never).await.unwrap();
    let namespace =
        |name, labels| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}});
    admin.create(namespace("plain", json!({}))).await.unwrap();
    assert_says(
        &admin.create(namespace("labelled", json!({IGNORE: ""}))).await.unwrap_err().message,
        &["failed calling webhook"],
    );
    cluster.controller().start().await;
    assert_eq!(denial(&tenant, bad()).await, DENIAL);
    admin.create(namespace("infra-a", json!({IGNORE: ""}))).await.unwrap();
    cluster.not_ready(&sound, "generation 1, stays in force").await;
    cluster.not_ready(&kept, "did you mean \"deny\"").await;
    assert_eq!(admin.refresh(&sound).await.unwrap()["status"]["byPod"][0]["errors"][0]["code"], "ingest_error");
    cluster.not_ready(&never, "fails on every request").await;
    assert_says(&admin.witgate(["status", "-A"]).await.stdout, &["Kept never  LoadFailed", "Kept kept  Denied"]);
    let range = object("v1", "LimitRange", "any", json!({"limits": []}));
    assert_says(
        &admin.within(blind.namespace()).create(range).await.unwrap_err().message,
        &["[never] the policy is not loaded"],
    );

    // An export has the same revisions in force, and the same failure.
    let exported = tempfile::tempdir().unwrap();
    let objects = format!("{}\n{}", config_map(bad()), object("v1", "LimitRange", "any", json!({})));
    let judged = cluster.file("judged.json", objects);
    let [exported, judged] = [exported.path(), &judged].map(|path| path.to_str().unwrap());
    admin.witgate(["export", exported]).await.success();
    let offline = admin.witgate(["test", "-f", exported, "-f", judged, "-n", tenant.namespace()]).await;
    let expected = [r#"["kept"] Message: "sees [\"default\"]""#, r#"["never"] Message: "the policy is not loaded"#];
    assert_says(&(offline.stdout + &offline.stderr), &expected);

    let secrets = apply(&cluster, &sync_set("secrets", &[("", "Secret")])).await.unwrap();
    cluster.not_ready(&secrets, "resources: [secrets], verbs: [get, list, watch]} to the chart's readRules").await;
    apply(&cluster, &template("Secrets", &lister("v1", "Secret"))).await.unwrap();
    cluster
        .not_ready(
            &apply(&cluster, &constraint("Secrets", "secrets", &[blind.namespace()])).await.unwrap(),
            "readRules",
        )
        .await;
    assert_says(&denial(&blind, json!({})).await, &["[secrets]", "data.inventory is incomplete"]);
    assert_eq!(denial(&tenant, bad()).await, DENIAL);

    let without_crds = r#"[{"op": "remove", "path": "/rules/2"}]"#;
    admin.kubectl(["patch", "clusterrole", "witgate-gatekeeper", "--type=json", "-p", without_crds]).await.success();
    let unborn = apply(&cluster, &template("Unborn", NO_BAD)).await.unwrap();
    cluster.not_ready(&unborn, "resources: [customresourcedefinitions]").await;
    assert_eq!(admin.refresh(&unborn).await.unwrap()["status"]["created"], false);
}

#[tokio::test]
async fn a_constraint_that_has_never_loaded_fails_whatever_part_of_it_is_unreadable() {
    let cluster = TestCluster::start(Setup::new().stopped()).await;
    // A CRD that checks nothing, as an earlier installation may have left it.
    let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": anything, "status": anything}}});
    let version =
        json!({"name": "v1beta1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let names = json!({"kind": "Lax", "plural": "lax"});
    let spec = json!({"group": "constraints.gatekeeper.sh", "scope": "Cluster", "names": names, "versions": [version]});
    apply(&cluster, &object(CRDS, CRD, "lax.constraints.gatekeeper.sh", spec)).await.unwrap();
    let scoped = |action, point| json!([{"action": action, "enforcementPoints": [{"name": point}]}]);
    let faults = [
        ("selector", "spec.match.labelSelector", json!("tier=web"), true),
        ("action", "spec.enforcementAction", json!("Deny"), true),
        ("generated", "spec.scopedEnforcementActions", scoped("deny", "vap.k8s.io"), true),
        ("point", "spec.scopedEnforcementActions", scoped("deny", "validation.gatekeeper"), true),
        ("gentle", "spec.scopedEnforcementActions", scoped("warn", "validation.gatekeeper"), false),
    ];
    let mut stored = Vec::new();
    for (name, field, value, denies) in faults {
        let namespace = cluster.namespace(name).await;
        let action = if value.is_array() { "scoped" } else { "deny" };
        let sound = with(constraint("Lax", name, &[&namespace]), "spec.enforcementAction", json!(action));
        stored.push((apply(&cluster, &with(sound, field, value)).await.unwrap(), namespace, denies));
    }
    cluster.controller().start().await;
    wait("the template's kind", async || cluster.admin().api(TEMPLATES, "ConstraintTemplate").await).await;
    cluster.controller().stop().await;
    apply(&cluster, &with_cel(template("Lax", NO_BAD), "1 +")).await.unwrap();
    cluster.controller().start().await;

    for (constraint, namespace, denies) in stored {
        cluster.not_ready(&constraint, "fails on every request").await;
        let said = denial(&cluster.admin().within(&namespace), json!({})).await;
        let failure = format!("[{}] the policy is not loaded", text(&constraint, "/metadata/name"));
        assert!(if denies { said.starts_with(&failure) && !said.contains("\n[") } else { said.is_empty() }, "{said}");
    }
    assert_eq!(denial(cluster.admin(), json!({})).await, "");
}

#[tokio::test]
async fn a_constraint_that_its_changed_template_does_not_fit_keeps_the_earlier_template_across_a_restart() {
    let cluster = TestCluster::start(Setup::new()).await;
    let tenant = cluster.tenant("retyped").await;
    let saying = |word: &str| {
        let rules = format!(r#"violation[{{"msg": "{word}"}}] {{ input.review.object.metadata.labels }}"#);
        template("Retyped", &rules)
    };
    enforce(&cluster, &saying("earlier")).await;
    let worded = with(constraint("Retyped", "worded", &[tenant.namespace()]), "spec.parameters", json!({"word": "a"}));
    let worded = enforce(&cluster, &worded).await;
    let word_type = "spec.crd.spec.validation.openAPIV3Schema.properties.word.type";
    apply(&cluster, &with(saying("later"), word_type, json!("integer"))).await.unwrap();
    cluster.not_ready(&worded, "stays in force").await;

    cluster.controller().kill();
    cluster.controller().start().await;
    await_denial(&tenant, bad(), "[worded] earlier").await;
    submit(&tenant, json!({})).await.expect("the earlier code admits an object without labels");

    enforce(&cluster, &saying("repaired")).await;
    await_denial(&tenant, bad(), "[worded] repaired").await;
    cluster.ready(&worded).await;
    let repaired = cluster.admin().refresh(&worded).await.unwrap();
    assert!(repaired["status"]["byPod"][0]["lastGoodTemplate"].is_null(), "{repaired}");
}
