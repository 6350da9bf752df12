//! Mutators and ExpansionTemplates.

use serde_json::{Value, json};
use witgate_tests::TestCluster;

use crate::support::*;

/// Changes the ConfigMaps of one namespace.
pub(crate) fn assign(name: &str, namespace: &str, location: &str, assign: Value) -> Value {
    let spec = json!({
        "applyTo": [{"groups": [""], "versions": ["v1"], "kinds": ["ConfigMap"]}],
        "match": {"namespaces": [namespace]},
        "location": location,
        "parameters": {"assign": assign},
    });
    object("mutations.gatekeeper.sh/v1", "Assign", name, spec)
}

#[tokio::test]
async fn mutators_change_what_is_stored_and_say_when_they_conflict() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("mutated").await;
    let setting = |name, location| assign(name, tenant.namespace(), location, json!({"value": "set"}));
    let stored = enforce(&cluster, &setting("sets", "data.key")).await;
    assert_eq!(stored["status"]["byPod"][0]["enforced"], true);
    assert_eq!(tenant.create(config_map(json!({}))).await.unwrap()["data"], json!({"key": "set"}));
    await_metric(&cluster, r#"gatekeeper_mutation_request_count{mutation_status="success"}"#).await;

    enforce(&cluster, &setting("fails", "data.key.deeper")).await;
    let refusal = submit(&tenant, json!({})).await.unwrap_err();
    assert_eq!(refusal.code, 500);
    assert_says(&refusal.message, &["[fails]", "needs a map at data.key"]);
    cluster.admin().delete("mutations.gatekeeper.sh/v1", "Assign", "fails").await.unwrap();

    let by_name = enforce(&cluster, &setting("by-name", "items[name: *].a")).await;
    let by_port = apply(&cluster, &setting("by-port", "items[port: *].a")).await.unwrap();
    cluster.not_ready(&by_name, "by-port").await;
    cluster.not_ready(&by_port, "by-name").await;
    cluster.admin().delete("mutations.gatekeeper.sh/v1", "Assign", "by-port").await.unwrap();
    cluster.ready(&by_name).await;
}

#[tokio::test]
async fn a_workload_is_judged_by_the_pod_that_it_would_make() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("expanded").await;
    let expansion = json!({
        "applyTo": [{"groups": ["apps"], "versions": ["v1"], "kinds": ["Deployment"]}],
        "templateSource": "spec.template",
        "generatedGVK": {"version": "v1", "kind": "Pod"},
    });
    enforce(&cluster, &object("expansion.gatekeeper.sh/v1beta1", "ExpansionTemplate", "pods", expansion)).await;
    enforce(&cluster, &template("Expanded", NO_BAD)).await;
    let kinds = json!([{"apiGroups": [""], "kinds": ["Pod"]}]);
    enforce(&cluster, &with(constraint("Expanded", "no-bad", &[tenant.namespace()]), "spec.match.kinds", kinds)).await;
    let deployment = |labels: Value| {
        let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "a"}]}});
        object("apps/v1", "Deployment", "web", json!({"selector": {"matchLabels": labels}, "template": pod}))
    };
    let refusal = tenant.create(deployment(bad())).await.unwrap_err();
    assert_says(&refusal.message, &["[no-bad] [Implied by pods] it is bad"]);
    tenant.create(deployment(json!({"good": "yes"}))).await.unwrap();
}
