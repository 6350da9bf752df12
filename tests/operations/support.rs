//! The one policy and the one template that these tests need.

use std::{cell::Cell, time::Duration};

use serde_json::{Value, json};
use witgate_tests::{Refusal, TestCluster, User, items, wait};

pub(crate) const WEBHOOKS: &str = "admissionregistration.k8s.io/v1";
pub(crate) const VALIDATING: &str = "ValidatingWebhookConfiguration";
pub(crate) const MUTATING: &str = "MutatingWebhookConfiguration";
pub(crate) const DENIAL: &str = "is labelled bad";

const REGO: &str = r#"package bad
violation contains {"msg": "it is labelled bad"} if input.review.object.metadata.labels.bad
"#;

/// Refuses objects that are labelled `bad`. `kind` is the policy's own.
pub(crate) fn policy(kind: &str, name: &str, group: &str, kinds: &[&str]) -> Value {
    json!({
        "apiVersion": "witgate.dev/v1alpha1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"source": {"rego": REGO}, "match": {"kinds": [{"apiGroups": [group], "kinds": kinds}]}},
    })
}

/// Puts a cluster policy on ConfigMaps in force, and gives it.
pub(crate) async fn guard_config_maps(cluster: &TestCluster) -> Value {
    let policy = policy("ClusterWasmPolicy", "config-maps", "", &["ConfigMap"]);
    cluster.ready(&cluster.admin().apply(policy).await.unwrap()).await
}

/// Has a cluster template keep a ResourceQuota in the namespace `default`, and gives that quota.
pub(crate) async fn generate_quota(cluster: &TestCluster) -> Value {
    let template = json!({
        "apiVersion": "witgate.dev/v1alpha1",
        "kind": "ClusterWasmTemplate",
        "metadata": {"name": "quota"},
        "spec": {
            "forEach": {"labelSelector": {"matchLabels": {"kubernetes.io/metadata.name": "default"}}},
            "source": {"jinja": "{apiVersion: v1, kind: ResourceQuota, metadata: {name: kept}, spec: {hard: {pods: 9}}}"},
        },
    });
    cluster.ready(&cluster.admin().apply(template).await.unwrap()).await;
    cluster.admin().get("v1", "ResourceQuota", "kept").await.unwrap()
}

pub(crate) fn object(api_version: &str, kind: &str, label: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "tried", "labels": {label: "yes"}}})
}

/// The CRD of a namespaced kind that takes any fields.
pub(crate) fn definition(group: &str, kind: &str, plural: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced",
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

/// Submits a ConfigMap with a label, without storing it.
pub(crate) async fn submit(user: &User, label: &str) -> Result<Value, Refusal> {
    user.dry_run().create(object("v1", "ConfigMap", label)).await
}

pub(crate) async fn assert_enforced(user: &User) {
    submit(user, "good").await.unwrap();
    let refusal = submit(user, "bad").await.unwrap_err();
    assert!(refusal.message.contains(DENIAL), "{refusal}");
}

const MOST_ROUNDS: usize = 10_000;

/// Runs `disruption` while good and bad objects are submitted. No bad one may get in. Gives the requests that failed.
pub(crate) async fn under_load(cluster: &TestCluster, disruption: impl Future<Output = ()>) -> Vec<Refusal> {
    let mut failures = Vec::new();
    let round = async || {
        let (good, bad) = tokio::join!(submit(cluster.admin(), "good"), submit(cluster.admin(), "bad"));
        let refusal = bad.expect_err("a bad object was admitted");
        failures.extend(good.err());
        if !refusal.message.contains(DENIAL) {
            failures.push(refusal);
        }
    };
    repeat_during(disruption, round).await;
    failures
}

/// Repeats `round` until once after `disruption` has ended, and gives the number of rounds.
pub(crate) async fn repeat_during(disruption: impl Future<Output = ()>, mut round: impl AsyncFnMut()) -> usize {
    let done = Cell::new(false);
    let load = async {
        for count in 1..=MOST_ROUNDS {
            let last = done.get();
            round().await;
            if last {
                return count;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        panic!("the disruption outlasted the load");
    };
    let disruption = async {
        disruption.await;
        done.set(true);
    };
    tokio::join!(load, disruption).0
}

/// The validating entry of a lane such as `cluster-deny`.
pub(crate) async fn entry(cluster: &TestCluster, lane: &str) -> Value {
    let configuration = cluster.admin().get(WEBHOOKS, VALIDATING, "witgate").await.unwrap();
    let name = format!("{lane}.validate.witgate.dev");
    items(&configuration["webhooks"]).find(|entry| entry["name"] == name).unwrap().clone()
}

/// Shows that some replica is writing.
pub(crate) async fn assert_repaired(cluster: &TestCluster, quota: &Value) {
    cluster.admin().delete("v1", "ResourceQuota", "kept").await.unwrap();
    wait("the quota to return", async || cluster.admin().refresh(quota).await).await;
}

pub(crate) fn review_of_bad_config_map(namespace: &str) -> Value {
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "1", "operation": "CREATE", "name": "tried", "namespace": namespace, "userInfo": {},
        "kind": {"group": "", "version": "v1", "kind": "ConfigMap"},
        "resource": {"group": "", "version": "v1", "resource": "configmaps"},
        "object": object("v1", "ConfigMap", "bad"),
    }})
}
