//! A policy that can never fire, or can only fail, says so when it is applied and in its status.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use witgate_cluster::{Cluster, ConnectOptions};
use witgate_controller::admission::known_kinds;
use witgate_evaluate::{KnownKind, KnownKinds};
use witgate_tests::{Setup, TestCluster, User, text, wait};

use crate::support::*;

const LOOKING: &str = r#"package few
violation contains {"msg": "too many"} if count(witgate.list({"apiVersion": "v1", "kind": "Service"})) > 9
"#;

/// Applies a manifest as a user would, and gives it with kubectl's warnings.
async fn apply(cluster: &TestCluster, user: &User, manifest: Value) -> (Value, String) {
    let file = cluster.file("manifest.json", manifest.to_string());
    let output = user.kubectl(["apply", "-f", file.to_str().expect("UTF-8"), "-o=json"]).await;
    let warnings = output.stderr.clone();
    (output.json(), warnings)
}

fn matching(name: &str, matches: Value) -> Value {
    with(rego(name, NO_BAD_LABEL), json!({"spec": {"match": matches}}))
}

#[tokio::test]
async fn a_policy_that_nothing_can_match_gets_a_warning_and_is_not_ready() {
    let cluster = TestCluster::shared().await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("idle").await);
    let of_cluster = |name, matches| for_cluster(matching(name, matches), tenant.namespace());
    let exempt = json!({"spec": {"match": {"namespaces": ["kube-system"]}}});
    let configurations = kinds("admissionregistration.k8s.io", "ValidatingWebhookConfiguration");
    for (policy, reason, fix) in [
        (of_cluster("group", kinds("", "Deployment")), "MissingKind", "Deployment is in the group apps"),
        (of_cluster("plural", kinds("", "Services")), "MissingKind", "did you mean Service?"),
        (of_cluster("exec", kinds("", "PodExecOptions")), "NeverMatches", "only with CONNECT"),
        (of_cluster("webhooks", configurations), "NeverMatches", "calls no webhook"),
        (with(of_cluster("exempt", json!({})), exempt), "NamespaceExempt", "kube-system is exempt"),
        (matching("elsewhere", json!({"namespaces": ["other"]})), "NeverMatches", "only its own namespace"),
        (matching("scope", json!({"scope": "Cluster"})), "NeverMatches", "write a ClusterWasmPolicy"),
        (matching("case", kinds("", "configmap")), "MissingKind", "did you mean ConfigMap?"),
    ] {
        let author = if policy["kind"] == "WasmPolicy" { &tenant } else { admin };
        let (stored, warnings) = apply(&cluster, author, policy).await;
        mentions(&warnings, &["Warning: ", "nothing can match", fix]);
        assert_eq!(cluster.not_ready(&stored, fix).await["reason"], reason);
    }
    // The API server bears out that it asks about no webhook configuration.
    let metadata = json!({"name": "bad", "labels": {"bad": "label"}});
    let kind = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"});
    admin.dry_run().create(with(kind, json!({"metadata": metadata}))).await.unwrap();

    let (repaired, warnings) = apply(&cluster, &tenant, matching("case", kinds("", "ConfigMap"))).await;
    assert_eq!(warnings, "");
    cluster.ready(&repaired).await;
}

#[tokio::test]
async fn what_leaves_a_policy_in_force_is_a_warning_and_a_remark() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("partly").await;
    let two = json!({"kinds": [{"apiGroups": [""], "kinds": ["ConfigMap", "Deployment"]}]});
    let patching = format!("{NO_BAD_LABEL}patch := 3\n");
    for (policy, remark) in [
        (matching("two", two), "Deployment is in the group apps"),
        (matching("generated", json!({"source": "Generated"})), "no ExpansionTemplate"),
        (rego("patching", &patching), "patch"),
    ] {
        let (stored, warnings) = apply(&cluster, &tenant, policy).await;
        mentions(&warnings, &["Warning: ", remark]);
        mentions(text(&cluster.ready(&stored).await, "/status/conditions/0/message"), &["in force, but", remark]);
    }
    refused(probe(&tenant, json!({"bad": "label"})).await, &["[two] label"]);
}

#[tokio::test]
async fn a_kind_that_arrives_later_is_judged_from_its_first_object() {
    let cluster = TestCluster::shared().await;
    let namespace = cluster.namespace("later").await;
    let (admin, group) = (cluster.admin().within(&namespace), format!("{namespace}.example.com"));
    let (policy, warnings) =
        apply(&cluster, &admin, for_cluster(matching("late", kinds(&group, "Latecomer")), &namespace)).await;
    mentions(&warnings, &["install its CRD"]);
    cluster.not_ready(&policy, "MissingKind").await;

    let schema = json!({"openAPIV3Schema": {"type": "object"}});
    let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
    let names = json!({"kind": "Latecomer", "plural": "latecomers"});
    let spec = json!({"group": group, "scope": "Namespaced", "names": names, "versions": versions});
    let (api_version, kind, name) =
        ("apiextensions.k8s.io/v1", "CustomResourceDefinition", format!("latecomers.{group}"));
    admin
        .create(json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}))
        .await
        .unwrap();
    let metadata = json!({"name": "first", "labels": {"bad": "label"}});
    let first = json!({"apiVersion": format!("{group}/v1"), "kind": "Latecomer", "metadata": metadata});
    wait("the kind", async || admin.api(&format!("{group}/v1"), "Latecomer").await).await;
    refused(admin.create(first).await, &["-late] label"]);
    cluster.ready(&policy).await;

    admin.delete(api_version, kind, &name).await.unwrap();
    cluster.not_ready(&policy, "MissingKind").await;
}

#[tokio::test]
async fn a_policy_whose_lookups_have_to_fail_is_not_ready_until_its_account_exists() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("accountless").await;
    let (stored, warnings) = apply(&cluster, &tenant, rego("few", LOOKING)).await;
    mentions(&warnings, &["spec.serviceAccountName", "each lookup fails"]);
    cluster.not_ready(&stored, "NoServiceAccount").await;
    refused(probe(&tenant, json!({})).await, &["sets no spec.serviceAccountName"]);

    let named = with(rego("few", LOOKING), json!({"spec": {"serviceAccountName": "reader"}}));
    let (stored, warnings) = apply(&cluster, &tenant, named).await;
    assert_eq!(warnings.matches("does not exist").count(), 1, "{warnings}");
    cluster.not_ready(&stored, "reader does not exist").await;
    reader(&tenant, "reader", &["services"]).await;
    cluster.ready(&stored).await;
    probe(&tenant, json!({})).await.unwrap();
    tenant.delete("v1", "ServiceAccount", "reader").await.unwrap();
    cluster.not_ready(&stored, "NoServiceAccount").await;

    let nosy = "package p\nviolation contains {\"msg\": \"x\"} if data.inventory.cluster";
    refused(tenant.apply(rego("nosy", nosy)).await, &["only a cluster policy may read data.inventory"]);
}

#[tokio::test]
async fn a_template_and_a_waiver_get_the_same_warnings() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("others").await;
    let spec = json!({"source": {"jinja": ""}, "serviceAccountName": "default", "forEach": {"kind": "Deployment"}});
    let (template, warnings) = apply(&cluster, &tenant, object("WasmTemplate", "each", spec)).await;
    mentions(&warnings, &["spec.forEach", "Deployment is in the group apps"]);
    cluster.not_ready(&template, "MissingKind").await;

    let name = cluster.unique("waived");
    let policy = enforce(&cluster, &tenant, rego("labels", NO_BAD_LABEL)).await;
    let spec = json!({
        "policies": [{"namespace": tenant.namespace(), "name": policy["metadata"]["name"]}],
        "workloads": [{"kind": "configmaps", "namespace": tenant.namespace(), "name": "probe"}],
        "expires": "2100-01-01T00:00:00Z",
    });
    let (waiver, warnings) = apply(&cluster, cluster.admin(), object("PolicyWaiver", &name, spec)).await;
    mentions(&warnings, &["spec.workloads[0].kind", "did you mean ConfigMap?"]);
    cluster.not_ready(&waiver, "did you mean ConfigMap?").await;
}

#[tokio::test]
async fn the_kinds_that_are_known_offline_are_those_of_an_api_server() {
    let cluster = TestCluster::start(Setup::bare().feature_gates("AllAlpha=true,AllBeta=true")).await;
    let options = ConnectOptions { kubeconfig: Some(cluster.admin().kubeconfig().to_owned()), context: None };
    let catalog = Cluster::connect(&options).await.unwrap().discover().await.unwrap();
    let (served, built_in) = (known_kinds(&catalog), KnownKinds::built_in());
    let names = |kinds: &KnownKinds| -> BTreeSet<_> {
        kinds.all().map(|known| (known.group.clone(), known.kind.clone())).collect()
    };
    assert_eq!(names(&built_in), names(&served));
    for (listed, real) in built_in.all().zip(served.all()) {
        assert!(listed.namespaced.is_none() || listed.namespaced == real.namespaced, "{listed:?} {real:?}");
        assert!(listed.versions.is_superset(&real.versions), "{listed:?} {real:?}");
        if let Some(resource) = catalog.kind(&listed.group, &listed.kind) {
            let by_verbs = KnownKind::new("example.com", "Any", None, Some(&resource.verbs)).operations;
            let is_unasked = listed.group == "admissionregistration.k8s.io" && listed.operations.is_empty();
            assert!(listed.operations == by_verbs || is_unasked, "{listed:?} {by_verbs:?}");
        }
    }
}
