//! Exemptions, and who may grant them.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, items, text, wait};

use crate::support::*;

pub(crate) fn waiver(name: &str, policy: &Value, seconds: i64, whom: Value) -> Value {
    let expires = format!("{:.0}", Timestamp::now() + SignedDuration::from_secs(seconds));
    let spec = json!({"policies": [{"name": policy["metadata"]["name"]}], "expires": expires});
    object("PolicyWaiver", name, with(spec, whom))
}

#[tokio::test]
async fn a_waiver_exempts_what_it_names_from_what_it_names_until_it_ends() {
    let cluster = TestCluster::shared().await;
    let (tenant, admin) = (cluster.tenant("waived").await, cluster.admin());
    let namespace = tenant.namespace();
    let policy = enforce(&cluster, admin, for_cluster(rego("labels", NO_BAD_LABEL), namespace)).await;
    let create = async |name| tenant.dry_run().create(config_map(name, json!({"bad": "label"}))).await;
    let workload = json!({"workloads": [{"namespace": namespace, "name": "legacy*"}]});

    refused(tenant.create(waiver(namespace, &policy, 600, workload.clone())).await, &["forbidden"]);
    enforce(&cluster, admin, waiver(namespace, &policy, 600, workload)).await;
    create("legacy-app").await.unwrap();
    refused(create("new-app").await, &["-labels] label"]);

    // Two waivers do not add up to more than each allows.
    let user = json!({"users": [tenant.name()], "namespaces": ["elsewhere"]});
    enforce(&cluster, admin, waiver(&format!("{namespace}-user"), &policy, 600, user)).await;
    refused(create("new-app").await, &["-labels] label"]);

    let tenant_policy = enforce(&cluster, &tenant, rego("own", NO_BAD_LABEL)).await;
    refused(create("legacy-app").await, &["[own] label"]);
    tenant.delete(API, "WasmPolicy", tenant_policy["metadata"]["name"].as_str().unwrap()).await.unwrap();
    wait("the tenant's policy to go", async || create("legacy-app").await).await;

    let ending = admin.apply(waiver(namespace, &policy, 2, json!({"namespaces": [namespace]}))).await.unwrap();
    cluster.not_ready(&ending, "Expired").await;
    refused(create("legacy-app").await, &["-labels] label"]);
}

#[tokio::test]
async fn a_waiver_that_can_have_no_effect_says_so() {
    let cluster = TestCluster::shared().await;
    let (admin, name) = (cluster.admin(), cluster.unique("idle"));
    let absent = json!({"metadata": {"name": "no-such-policy"}});
    refused(admin.create(waiver(&name, &absent, 600, json!({}))).await, &["set at least one of"]);
    let stored = admin.create(waiver(&name, &absent, 600, json!({"users": ["someone"]}))).await.unwrap();
    cluster.not_ready(&stored, "there is no ClusterWasmPolicy no-such-policy").await;
}

const NO_LABELS: &str = r#"package labels
violation contains {"msg": sprintf("label %s", [key])} if some key, _ in input.review.object.metadata.labels
"#;

#[tokio::test]
async fn a_waivers_messages_narrow_it_and_each_part_can_be_replayed() {
    let cluster = TestCluster::shared().await;
    let (tenant, admin) = (cluster.tenant("narrow").await, cluster.admin());
    let namespace = tenant.namespace();
    let tolerant = with(rego("labels", NO_LABELS), json!({"spec": {"existingViolations": "Allow"}}));
    tenant.create(config_map("stored", json!({"old": "x"}))).await.unwrap();
    let policy = enforce(&cluster, &tenant, tolerant).await;
    let narrowed = |pattern: &str| {
        let policies = json!([{"name": "labels", "namespace": namespace}]);
        waiver(namespace, &policy, 600, json!({"policies": policies, "namespaces": [namespace], "messages": [pattern]}))
    };
    refused(admin.create(narrowed("(root")).await, &["spec.messages[0]", "not a regular expression"]);
    enforce(&cluster, admin, narrowed("^label root$")).await;
    probe(&tenant, json!({"root": "x"})).await.unwrap();
    mentions(&tenant.witgate(["status"]).await.success(), &["only for violations that match `^label root$`"]);

    let labels = json!({"metadata": {"labels": {"root": "x", "new": "x"}}});
    let refusal = refused(tenant.patch("v1", "ConfigMap", "stored", labels).await, &["label new"]);
    assert!(!refusal.contains("label root") && !refusal.contains("label old"), "{refusal}");
    let decisions = tenant.witgate(["decisions", "-o", "json"]).await.json();
    let of_update: Vec<_> = items(&decisions).filter(|decision| decision["name"] == "stored").collect();
    let mut parts: Vec<_> = of_update.iter().map(|one| [text(one, "/outcome"), text(one, "/messages/0")]).collect();
    parts.sort_unstable();
    assert_eq!(parts, [["denied", "label new"], ["waived", "label root"], ["warned", "label old"]]);
    for decision in of_update {
        tenant.witgate(["replay", text(decision, "/id")]).await.success();
    }
}

const NO_OLD_IMAGE: &str = r#"package images
violation contains {"msg": "the image is old"} if { walk(input.review.object.spec, [_, "app:1"]) }
violation contains {"msg": "claims are closed"} if input.review.object.kind == "PersistentVolumeClaim"
violation contains {"msg": "it is labelled bad"} if input.review.object.metadata.labels.bad
"#;

#[tokio::test]
async fn a_waiver_covers_what_controllers_make_of_a_workload_and_a_forged_owner_gains_nothing() {
    let cluster = TestCluster::start(Setup::new()).await;
    cluster.start_workload_controllers().await;
    let (tenant, admin) = (cluster.tenant("made").await, cluster.admin());
    let namespace = tenant.namespace();
    let judged = json!(["Pod", "ReplicaSet", "Deployment", "StatefulSet", "Job", "PersistentVolumeClaim"]);
    let on = |kinds| json!({"spec": {"match": {"kinds": [{"apiGroups": ["*"], "kinds": kinds}]}}});
    let policy = for_cluster(with(rego("images", NO_OLD_IMAGE), on(judged)), namespace);
    enforce(&cluster, admin, policy.clone()).await;
    let named = [("Deployment", "agent"), ("StatefulSet", "my-db"), ("Job", "once")];
    let workloads = named.map(|(kind, name)| json!({"namespace": namespace, "kind": kind, "name": name}));
    enforce(&cluster, admin, waiver("made", &policy, 600, json!({"workloads": workloads}))).await;

    let by_user = json!({"workloads": [{"namespace": namespace, "name": "pushed"}], "users": [tenant.name()]});
    enforce(&cluster, admin, waiver("by-user", &policy, 600, by_user)).await;
    tenant.create(workload("Deployment", "pushed", 1)).await.unwrap();
    wait("its Pod", async || tenant.list("v1", "Pod").await.len() == 1).await;
    tenant.kubectl(["delete", "deployment/pushed", "--cascade=foreground", "--timeout=120s"]).await.success();

    let agent = tenant.create(workload("Deployment", "agent", 1)).await.unwrap();
    let size = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claims = json!({"spec": {"volumeClaimTemplates": [{"metadata": {"name": "the-data"}, "spec": size}]}});
    tenant.create(with(workload("StatefulSet", "my-db", 1), claims)).await.unwrap();
    let template = json!({"spec": with(pod("once", "app:1")["spec"].clone(), json!({"restartPolicy": "Never"}))});
    let job =
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "once"}, "spec": {"template": template}});
    tenant.create(job).await.unwrap();
    let pods = wait("a Pod of each workload", async || {
        let pods = tenant.list("v1", "Pod").await;
        if pods.len() == named.len() { Ok(pods) } else { Err(json!(pods).to_string()) }
    })
    .await;
    wait("audit to know the waiver", async || {
        let reports = tenant.list("openreports.io/v1alpha1", "Report").await;
        let results = reports.iter().flat_map(|report| items(&report["results"]));
        let of_pods: Vec<_> = results.filter(|result| result["resources"][0]["kind"] == "Pod").collect();
        let is_waived = of_pods.len() == named.len() && of_pods.iter().all(|result| result["result"] == "skip");
        if is_waived { Ok(()) } else { Err(json!(reports).to_string()) }
    })
    .await;

    // Others may change such a Pod, but not for the worse.
    let label = async |labels| {
        tenant.patch("v1", "Pod", text(&pods[0], "/metadata/name"), json!({"metadata": {"labels": labels}})).await
    };
    label(json!({"seen": "yes"})).await.unwrap();
    refused(label(json!({"bad": "yes"})).await, &["it is labelled bad"]);

    let made = tenant.list("apps/v1", "ReplicaSet").await.remove(0);
    let made = with(made, json!({"apiVersion": "apps/v1", "kind": "ReplicaSet"}));
    let generated = json!({"metadata": {"generateName": format!("{}-", text(&made, "/metadata/name"))}});
    for forged in [owned_by(with(pod("forged", "app:1"), generated), &made), owned_by(pod("forged", "app:1"), &agent)] {
        refused(tenant.create(forged).await, &["the image is old"]);
    }
    let forged = owned_by(workload("ReplicaSet", "agent-forged", 1), &agent);
    refused(tenant.create(&forged).await, &["the image is old"]);

    // Where only Pods are judged, a forged ReplicaSet is stored, and the real controller asks for its Pods.
    enforce(&cluster, admin, with(policy, on(json!(["Pod"])))).await;
    tenant.patch("apps/v1", "Deployment", "agent", json!({"spec": {"paused": true}})).await.unwrap();
    let forged = tenant.create(forged).await.unwrap();
    wait("its Pod to be refused", async || {
        let status = tenant.refresh(&forged).await.ok_or("it is gone")?["status"].to_string();
        if status.contains("the image is old") { Ok(()) } else { Err(status) }
    })
    .await;
}
