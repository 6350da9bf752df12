//! What `witgate status -n` tells a tenant about the cluster's policies.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, User, items, text, wait};

use crate::{support::*, waivers::waiver};

fn cluster_policy(name: &str, spec: Value) -> Value {
    with(with(rego(name, NO_BAD_LABEL), json!({"kind": "ClusterWasmPolicy"})), json!({"spec": spec}))
}

async fn status_until(user: &User, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    wait(what, async || {
        let report = user.witgate(["status", "-o=json"]).await.json();
        if holds(&report) { Ok(report) } else { Err(report) }
    })
    .await
}

fn troubles(report: &Value) -> Vec<String> {
    let brief = |item| ["/trouble", "/kind", "/name"].map(|field| text(item, field)).join(" ");
    items(&report["items"]).filter(|item| item["trouble"] != "slow").map(brief).collect()
}

async fn refused_rollouts_jobs_and_replica_sets_are_shown(cluster: &TestCluster, tenant: &User) {
    let set_status = async |object: &str, status: Value| {
        let patch = json!({"status": status}).to_string();
        let arguments = ["patch", object, "-n", tenant.namespace(), "--subresource=status", "-p", &patch];
        cluster.admin().kubectl(arguments).await.success();
    };
    let made = json!({"kinds": [{"apiGroups": ["apps", "batch"], "kinds": ["ReplicaSet", "Job"]}]});
    enforce(cluster, cluster.admin(), cluster_policy("made", json!({"match": made}))).await;
    let labelled = |bad: Value| json!({"metadata": {"labels": {"bad": bad}}});
    let broken = json!({"spec": {"template": labelled("label".into())}});
    tenant.create(with(workload("Deployment", "api", 1), broken.clone())).await.unwrap();

    let surge = json!({"replicas": null, "updateStrategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}});
    tenant.create(with(workload("DaemonSet", "agent", 1), json!({"spec": surge}))).await.unwrap();
    tenant.create(workload("StatefulSet", "db", 1)).await.unwrap();
    wait("their Pods", async || {
        let pods = tenant.list("v1", "Pod").await;
        ["agent-", "db-0"].iter().all(|name| pods.iter().any(|pod| text(pod, "/metadata/name").starts_with(name)))
    })
    .await;
    set_status("pod/db-0", json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})).await;
    for (kind, name) in [("DaemonSet", "agent"), ("StatefulSet", "db")] {
        tenant.patch("apps/v1", kind, name, broken.clone()).await.unwrap();
    }

    tenant.kubectl(["create", "cronjob", "yearly", "--image=app:1", "--schedule=0 0 1 1 *"]).await.success();
    let relabel = async |bad| {
        let patch = json!({"spec": {"jobTemplate": labelled(bad)}});
        tenant.patch("batch/v1", "CronJob", "yearly", patch).await.unwrap();
    };
    relabel("label".into()).await;
    set_status("cronjob/yearly", json!({"lastScheduleTime": "2020-06-01T00:00:00Z"})).await;

    let all = ["CronJob yearly", "DaemonSet agent", "Deployment api", "StatefulSet db", "StatefulSet store"];
    let lists = |report: &Value, wanted: &[&str]| {
        troubles(report).iter().filter_map(|line| line.strip_prefix("podsRefused ")).eq(wanted.iter().copied())
    };
    status_until(tenant, "every refused workload", |report| lists(report, &all)).await;
    relabel(Value::Null).await;
    for (kind, name) in [("DaemonSet", "agent"), ("Deployment", "api")] {
        tenant.patch("apps/v1", kind, name, json!({"spec": {"template": labelled(Value::Null)}})).await.unwrap();
    }
    status_until(tenant, "the mended workloads to leave the list", |report| lists(report, &all[3..])).await;
}

#[tokio::test]
async fn a_tenant_sees_what_applies_to_its_namespace_and_nothing_of_its_neighbours() {
    let cluster = TestCluster::start(Setup::new()).await;
    cluster.start_workload_controllers().await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("own").await);
    let (own, other) = (tenant.namespace(), &cluster.namespace("neighbour").await);
    let mut on_pods = kinds("", "Pod");
    on_pods["namespaces"] = json!([own, other]);
    let labels = cluster_policy("labels", json!({"match": on_pods, "parameters": {"friend": other}}));
    let by_label = json!({"matchExpressions": [{"key": "team", "operator": "NotIn", "values": [other]}]});
    let by_name = |name: &str, action| json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}, "action": action});
    let overrides = [by_name(other, "warn"), by_name(own, "deny")];
    let dated = json!({"action": "dryrun", "actionOverrides": overrides, "denyFrom": "2999-01-01T00:00:00Z"});
    for policy in [
        labels.clone(),
        cluster_policy("patching", json!({"match": kinds("apps", "Deployment"), "source": {"rego": ADDS_LABEL}})),
        cluster_policy("selective", with(dated, json!({"match": {"labelSelector": by_label}}))),
        cluster_policy("for-neighbour", json!({"match": {"namespaces": [other]}})),
        cluster_policy("unselected", json!({"match": {"namespaceSelector": {"matchLabels": {"tier": "gold"}}}})),
        cluster_policy("on-volumes", json!({"match": kinds("", "PersistentVolume")})),
    ] {
        enforce(&cluster, admin, policy).await;
    }
    let account = |namespace: &str| format!("system:serviceaccount:{namespace}:deployer");
    let shared = json!({
        "policies": [{"name": "labels"}, {"name": "for-neighbour"}],
        "namespaces": [own, other],
        "workloads": [{"namespace": own, "name": "legacy*"}, {"namespace": other, "name": "neighbours-app"}],
        "users": [account(own), account(other), tenant.name(), "neighbours-user"],
        "messages": [format!("as in {other}")],
        "reason": "Agreed with the neighbour",
    });
    for (name, whom) in [
        ("of-neighbour", json!({"namespaces": [other]})),
        ("of-neighbours-user", json!({"users": ["neighbours-user"]})),
        ("of-neighbours-app", json!({"workloads": [{"namespace": other, "name": "web"}]})),
        ("shared", shared),
    ] {
        enforce(&cluster, admin, waiver(name, &labels, 3600, whom)).await;
    }
    admin.apply(waiver("expired", &labels, -1, json!({"namespaces": [own]}))).await.unwrap();

    let broken = json!({"spec": {"template": {"metadata": {"labels": {"bad": "label"}}}}});
    tenant.create(with(workload("Deployment", "web", 1), broken.clone())).await.unwrap();
    tenant.create(with(workload("StatefulSet", "store", 1), broken)).await.unwrap();
    let workloads = ["podsRefused Deployment web", "podsRefused StatefulSet store"];
    let report = status_until(&tenant, "the workloads, the policy and the waiver", |report| {
        troubles(report) == [workloads[0], workloads[1], "denying ClusterWasmPolicy labels"]
            && report["applying"]["waivers"][0].is_object()
    })
    .await;
    let Value::Array(policies) = &report["applying"]["policies"] else { panic!("{report}") };
    let actions: Vec<_> = policies.iter().map(|policy| (text(policy, "/name"), text(policy, "/action"))).collect();
    assert_eq!(actions, [("labels", "deny"), ("patching", "deny"), ("selective", "warn")]);
    let shown = tenant.witgate(["status"]).await.success();
    let users = format!("including {}, {}\n", account(own), tenant.name());
    mentions(
        &shown,
        &[
            &format!("Workloads whose Pods are refused\n  Deployment {own}/web  Denied\n    [labels] label\n"),
            "Denying in the last hour\n  ClusterWasmPolicy labels  Denied\n",
            "Cluster policies that apply\n  ClusterWasmPolicy labels  deny\n    checks CREATE, UPDATE of Pod\n",
            "checks or patches CREATE, UPDATE of Deployment\n",
            "of ConfigMap, only with certain labels or names",
            "Waivers that apply\n  PolicyWaiver shared  until ",
            "exempts legacy* from ClusterWasmPolicy labels, only for certain violations, only for certain users",
            "ClusterWasmPolicy selective  warn, deny from 2999-01-01T00:00:00Z\n",
            &users,
        ],
    );
    assert_eq!(items(&report["applying"]["waivers"]).count(), 1, "{report}");
    assert!(!format!("{shown}{report}").contains("neighbour") && report["unknown"].is_null(), "{report}");
    assert_eq!(tenant.list(API, "DecisionQuery").await, [] as [Value; 0]);

    let viewer = cluster.user("viewer", own).await;
    admin
        .kubectl(["create", "rolebinding", "viewer", "--clusterrole=view", "--user=viewer", "-n", own])
        .await
        .success();
    wait("the viewer's rights", async || viewer.witgate(["status"]).await.code == Some(0)).await;
    let report = viewer.witgate(["status", "-o=json"]).await.json();
    assert_eq!(troubles(&report), workloads);
    mentions(&report["unknown"].to_string(), &["wasmpolicies.witgate.dev", "that apply here", "forbidden"]);
    mentions(&viewer.witgate(["status", "-n", other]).await.failure(), &["forbidden"]);

    // The Events outlast the trouble.
    tenant.kubectl(["scale", "deployment", "web", "--replicas=0"]).await.success();
    status_until(&tenant, "the Deployment to leave the list", |report| troubles(report)[0] == workloads[1]).await;

    refused_rollouts_jobs_and_replica_sets_are_shown(&cluster, &tenant).await;

    cluster.controller().kill();
    let shown = tenant.witgate(["status"]).await.success();
    mentions(&shown, &["/store", "Could not learn\n  the cluster policies and waivers", "no witgate replica answered"]);
}
