//! From Gatekeeper to witgate and back. Gatekeeper is played by the objects that its installation leaves.

use std::time::Duration;

use serde_json::{Value, json};
use witgate_tests::{Audit, JsonServer, NAMESPACE, Setup, TestCluster, User, text, wait};

use crate::support::*;

const WEBHOOKS: &str = "admissionregistration.k8s.io/v1";
const MUTATIONS: &str = "mutations.gatekeeper.sh/v1";
const VALIDATING: &str = "ValidatingWebhookConfiguration";

fn definition(api_version: &str, kind: &str, plural: &str, scope: &str, status: Value) -> Value {
    let (group, version) = api_version.split_once('/').unwrap();
    let properties = json!({"spec": {"x-kubernetes-preserve-unknown-fields": true}, "status": status});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": properties}});
    let version =
        json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let spec =
        json!({"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]});
    object(CRDS, CRD, &format!("{plural}.{group}"), spec)
}

/// Gives its webhook configuration, and the status object of its Pod.
async fn install_gatekeeper(cluster: &TestCluster, server: &JsonServer) -> [Value; 2] {
    let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let strict = json!({"type": "object", "properties": {"created": {"type": "boolean"}, "byPod": {"type": "array", "items": open}}});
    let statuses = "status.gatekeeper.sh/v1beta1";
    for crd in [
        definition(TEMPLATES, "ConstraintTemplate", "constrainttemplates", "Cluster", strict),
        definition(CONSTRAINTS, "Moved", "moved", "Cluster", open.clone()),
        definition(CONSTRAINTS, "Restored", "restored", "Cluster", open.clone()),
        definition(MUTATIONS, "ModifySet", "modifyset", "Cluster", open.clone()),
        definition(statuses, "ConstraintTemplatePodStatus", "constrainttemplatepodstatuses", "Namespaced", open),
    ] {
        cluster.admin().as_manager("gatekeeper").create(crd).await.unwrap();
    }
    cluster.tenant_named("gatekeeper-system").await;
    let entry = json!({
        "name": "validation.gatekeeper.sh",
        "clientConfig": {"url": server.url("v1/admit"), "caBundle": server.ca_bundle()},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Ignore",
    });
    let pod = with(
        object(statuses, "ConstraintTemplatePodStatus", "pod", json!({})),
        "metadata.namespace",
        json!("gatekeeper-system"),
    );
    let webhook =
        json!({"apiVersion": WEBHOOKS, "kind": VALIDATING, "metadata": {"name": "gatekeeper"}, "webhooks": [entry]});
    let labels = json!({"gatekeeper.sh/system": "yes"});
    let args = [
        "--exempt-namespace=gatekeeper-system",
        "--exempt-namespace-prefix=infra-",
        "--mutation-annotations",
        "--enable-generator-resource-expansion=false",
    ];
    let containers = json!([{"name": "manager", "image": "gatekeeper", "args": args}]);
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": {"containers": containers}}});
    let metadata = json!({"name": "manager", "namespace": "gatekeeper-system", "labels": labels});
    for object in [&webhook, &pod, &with(object("apps/v1", "Deployment", "", spec), "metadata", metadata)] {
        apply(cluster, object).await.unwrap();
    }
    [webhook, pod]
}

async fn await_mode(cluster: &TestCluster, mode: &str) {
    await_metric(cluster, &format!(r#"witgate_gatekeeper_mode{{mode="{mode}"}} 1"#)).await;
    await_metric(cluster, "witgate_leader 1").await;
}

async fn switch(cluster: &TestCluster, mode: &str) {
    cluster.upgrade(json!({"gatekeeper": {"mode": mode}})).await.success();
    cluster.controller().stop().await;
    cluster.controller().start().await;
}

async fn assert_untouched(audit: &Audit) {
    audit.settled(Duration::from_secs(1)).await;
    let touches = |uri: &str| uri.contains(".gatekeeper.sh") && !uri.contains("/events");
    assert_eq!(audit.writes().into_iter().filter(|write| touches(&write.uri)).collect::<Vec<_>>(), []);
}

/// Gatekeeper's audit first misses a violation, and then finds it.
async fn compare_audits(cluster: &TestCluster, tenant: &User) {
    tenant.create(with(config_map(bad()), "metadata.name", json!("stored"))).await.unwrap();
    let found = json!({"kind": "ConfigMap", "namespace": tenant.namespace(), "name": "stored", "message": "it is bad"});
    for (violations, disagreements) in [(Vec::new(), 1), (vec![found], 0)] {
        let status = json!({"auditTimestamp": "2030-01-01T00:00:00Z", "totalViolations": violations.len(), "violations": violations});
        let patch = json!({"status": status}).to_string();
        cluster
            .admin()
            .kubectl(["patch", "moved", "moved", "--subresource=status", "--type=merge", "-p", &patch])
            .await
            .success();
        await_metric(cluster, &format!(r#"witgate_audit_disagreements{{kind="Moved",name="moved"}} {disagreements}"#))
            .await;
    }
}

async fn check(cluster: &TestCluster) -> String {
    cluster.admin().witgate(["migrate", "check"]).await.success()
}

#[tokio::test]
async fn witgate_observes_then_enforces_then_owns_and_gives_it_all_back() {
    let cluster = TestCluster::start(Setup::new().stopped()).await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("moving").await);
    let server = JsonServer::start(|_, _| Value::Null).await;
    let [webhook, pod] = install_gatekeeper(&cluster, &server).await;
    let mut moved = template("Moved", NO_BAD);
    moved["spec"]["targets"][0]["operations"] = json!(["CREATE", "DELETE"]);
    let moved = apply(&cluster, &moved).await.unwrap();
    // As Gatekeeper writes it. A restore may drop it, as for `restored`.
    let owners = json!([{
        "apiVersion": "templates.gatekeeper.sh/v1beta1", "kind": "ConstraintTemplate", "name": "moved",
        "uid": moved["metadata"]["uid"], "controller": true, "blockOwnerDeletion": true,
    }]);
    let owned = json!({"metadata": {"ownerReferences": owners}});
    admin.as_manager("gatekeeper").patch(CRDS, CRD, "moved.constraints.gatekeeper.sh", owned).await.unwrap();
    let restored = apply(&cluster, &template("Restored", NO_BAD)).await.unwrap();
    let pods = json!([{"groups": [""], "versions": ["v1"], "kinds": ["Pod"]}]);
    let spec = json!({"applyTo": pods, "location": "spec.words", "parameters": {"values": {"fromList": ["a"]}}});
    apply(&cluster, &object(MUTATIONS, "ModifySet", "dormant", spec)).await.unwrap();
    let stored = apply(&cluster, &constraint("Moved", "moved", &[tenant.namespace()])).await.unwrap();

    let audit = cluster.audit();
    cluster.controller().start().await;
    cluster.serving().await;
    await_mode(&cluster, "observe").await;
    assert_says(&cluster.controller().log(), &["Gatekeeper is installed", "only observes"]);
    let describe = async || admin.kubectl(["describe", "deployment", "witgate", "-n", NAMESPACE]).await.success();
    wait("the Deployment to show the Event", async || describe().await.contains("GatekeeperFound")).await;
    assert_eq!(denial(&tenant, bad()).await, "");
    compare_audits(&cluster, &tenant).await;
    let online = template("Online", r#"violation[{"msg": "down"}] { http.send({}) }"#);
    let file = cluster.file("online.json", online.to_string());
    let applied = admin.kubectl(["apply", "-f", file.to_str().unwrap()]).await;
    assert_says(&applied.stderr, &["Warning: witgate only observes", "would refuse this", "http.send"]);
    let blocked = admin.witgate(["migrate", "check", "-o", "json"]).await;
    let report: Value = serde_json::from_str(&blocked.stdout).unwrap();
    let first = ["level", "about"].map(|field| text(&report[0]["concerns"][0], &format!("/{field}")));
    assert_eq!((blocked.code, first), (Some(1), ["unsupported", "ConstraintTemplate online"]));
    admin.delete(TEMPLATES, "ConstraintTemplate", "online").await.unwrap();
    assert_says(
        &check(&cluster).await,
        &[
            "At risk: Namespace kube-system",
            "webhook.failurePolicy=Ignore",
            "gatekeeper.mode=enforce",
            r#"add "infra-*" to gatekeeper.ignorableNamespaces"#,
            "At risk: --mutation-annotations",
            "At risk: --enable-generator-resource-expansion=false",
            "At risk: ModifySet dormant\n    Gatekeeper has no webhook mutation.gatekeeper.sh",
            "At risk: Moved moved\n    Gatekeeper is sent no DELETE requests",
        ],
    );

    switch(&cluster, "enforce").await;
    await_denial(&tenant, bad(), "[moved] it is bad").await;
    assert_says(&check(&cluster).await, &["Delete Gatekeeper's webhook configurations"]);
    // While its Pods write status, being told to own is not enough.
    switch(&cluster, "own").await;
    await_mode(&cluster, "enforce").await;
    assert_untouched(&audit).await;

    admin.delete(WEBHOOKS, VALIDATING, "gatekeeper").await.unwrap();
    admin.within("gatekeeper-system").delete(text(&pod, "/apiVersion"), text(&pod, "/kind"), "pod").await.unwrap();
    wait("witgate to write the status", async || {
        assert_eq!(denial(&tenant, bad()).await, "[moved] it is bad");
        admin.refresh(&moved).await.unwrap()["status"]["created"] == true
    })
    .await;
    cluster.ready(&stored).await;
    for (template, owners) in [(&moved, owners), (&restored, Value::Null)] {
        let name = format!("{}.constraints.gatekeeper.sh", text(template, "/metadata/name"));
        let is_taken_over = |crd: &Value| crd["metadata"]["annotations"]["witgate.dev/template-revision"].is_string();
        let crd =
            wait("witgate to write the CRD", async || admin.get(CRDS, CRD, &name).await.filter(is_taken_over)).await;
        assert_eq!(crd["metadata"]["ownerReferences"], owners);
        wait("its template", async || admin.refresh(template).await.unwrap()["status"]["created"] == true).await;
    }
    assert_eq!(cluster.controller().log().matches("may not make a template its CRD's owner").count(), 1);
    assert_says(&check(&cluster).await, &["witgate has taken over"]);
    wait("a CRD that was missing", async || admin.get(CRDS, CRD, "assign.mutations.gatekeeper.sh").await).await;
    let gatekeeper_crd = admin.get(CRDS, CRD, "constrainttemplates.templates.gatekeeper.sh").await.unwrap();
    assert_eq!(gatekeeper_crd["metadata"]["generation"], 1);

    // Their CRD drops the conditions, which is no reason to write again.
    let audit = audit.settled(Duration::from_secs(1)).await;
    cluster.controller().stop().await;
    cluster.controller().start().await;
    await_mode(&cluster, "own").await;
    audit.settled(Duration::from_secs(1)).await;
    assert!(audit.writes().iter().all(|write| write.resource != "constrainttemplates"), "{:?}", audit.writes());

    switch(&cluster, "enforce").await;
    let audit = cluster.audit();
    apply(&cluster, &webhook).await.unwrap();
    let short_names = json!({"spec": {"names": {"shortNames": ["mv"]}}});
    admin.as_manager("gatekeeper").patch(CRDS, CRD, "moved.constraints.gatekeeper.sh", short_names).await.unwrap();
    assert_eq!(denial(&tenant, bad()).await, "[moved] it is bad");
    switch(&cluster, "auto").await;
    await_denial(&tenant, bad(), "").await;
    assert_untouched(&audit).await;
}
