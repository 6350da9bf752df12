//! The library in a cluster.

mod generated;
mod platform;
mod pod_security;
mod versions;

use std::fs;

use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, User, repository, run, steps, text, wait};

use crate::support::*;

/// Runs the commands of the modules' sections as written, and waits for the policies.
async fn install(cluster: &TestCluster) {
    let manual = fs::read_to_string(repository().join("docs/authors/library.md")).expect("the manual");
    for step in steps(&manual[manual.find("\n## pod-security").expect("the first module")..]) {
        run(cluster.admin().command("sh").args(["-c", &step.command]).current_dir(repository())).await.success();
    }
    for (kind, namespace) in [("ClusterWasmPolicy", "default"), ("WasmPolicy", "team-a"), ("WasmPolicy", "team-b")] {
        for policy in cluster.admin().within(namespace).list(API, kind).await {
            let (ready, name) = (cluster.ready(&policy).await, text(&policy, "/spec/source/library"));
            let digest = witgate_sandbox::digest(&witgate_test_guests::bytes(name));
            assert_eq!(
                [text(&ready, "/status/active/library"), text(&ready, "/status/active/digest")],
                [name, &digest]
            );
        }
    }
}

fn deployment(name: &str, spec: Value) -> Value {
    let labels = json!({"app": name, "owner": "shop", "environment": "production"});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let spec = json!({"replicas": 3, "selector": {"matchLabels": {"app": name}}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name, "labels": labels}, "spec": spec})
}

async fn canarys_budget(tenant: &User) -> Option<Value> {
    tenant.get("policy/v1", "PodDisruptionBudget", "canary-deployment").await
}

async fn workloads_are_judged(tenant: &User) {
    let faults = [
        "[pinned-images] container app: image other.test/app is not pinned",
        "[allowed-registries] container app: image other.test/app is not from",
        "[pod-security-restricted] runAsNonRoot: ",
        "[required-labels] the label owner is missing",
        "[resource-bounds] container app: the cpu request is not set",
    ];
    let message = refused(tenant.create(pod("bad", "other.test/app")).await, &faults);
    assert!(!message.contains("environment"), "default-labels supplies it: {message}");

    let spec = json!({
        "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": "app",
            "image": "registry.example.com/app:1",
            "resources": {"limits": {"cpu": 0.5, "memory": "1Gi"}},
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        }],
    });
    let track = json!({"track": "canary"});
    let narrower = json!({"selector": {"matchLabels": track}, "template": {"metadata": {"labels": track}}});
    let canary = with(deployment("good", spec.clone()), json!({"metadata": {"name": "canary"}, "spec": narrower}));
    tenant.create(canary).await.expect("it breaks no policy");
    wait("the canary's budget", async || canarys_budget(tenant).await).await;
    tenant.create(deployment("good", spec)).await.expect("it breaks no policy");

    let change = async |patch| tenant.patch("apps/v1", "Deployment", "older", patch).await;
    change(json!({"spec": {"replicas": 2}})).await.expect("an older workload can be scaled");
    refused(change(json!({"spec": {"template": {"spec": {"hostPID": true}}}})).await, &["hostNamespaces: "]);
}

async fn hosts_are_unique(tenant: &User, neighbour: &User) {
    tenant.create(ingress("web", "web.example.com")).await.expect("the host is free");
    tenant
        .apply(with(ingress("web", "web.example.com"), json!({"metadata": {"labels": {"a": "b"}}})))
        .await
        .expect("its own");
    refused(tenant.create(ingress("twin", "web.example.com")).await, &["of the Ingress web"]);
    let message = refused(neighbour.create(ingress("web", "*.example.com")).await, &["in another namespace"]);
    assert!(!message.contains(tenant.namespace()), "{message}");
    neighbour.create(ingress("web", "blog.example.com")).await.expect("another host is free");
}

async fn a_budget_yields_to_another(tenant: &User) {
    let generated = async || tenant.get("policy/v1", "PodDisruptionBudget", "good-deployment").await;
    let budget = wait("a budget", generated).await;
    assert_eq!(budget["spec"]["maxUnavailable"], "25%");
    wait("the canary's budget to give way", async || canarys_budget(tenant).await.is_none()).await;
    let spec = json!({"minAvailable": 1, "selector": budget["spec"]["selector"]});
    let budget =
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "own"}, "spec": spec});
    tenant.create(budget).await.expect("a budget is admitted");
    wait("the generated budget to go", async || generated().await.is_none()).await;
}

#[tokio::test]
async fn the_manual_installs_the_whole_library() {
    // No module would fit into a namespace, were the library to count.
    let cluster = TestCluster::start(Setup::new().values(json!({"limits": {"namespace-code": "64Ki"}}))).await;
    let (tenant, neighbour) = (cluster.tenant_named("team-a").await, cluster.tenant_named("team-b").await);
    let older = deployment("older", pod("", "app")["spec"].take());
    tenant.create(with(older, json!({"metadata": {"labels": null}}))).await.unwrap();
    neighbour.create(pod("older", "nginx:1")).await.unwrap();
    install(&cluster).await;

    let spec = json!({"source": {"library": "resource-bounds"}, "parameters": {"limits": {"memory": {"max": "4GB"}}}});
    refused(tenant.apply(object("WasmPolicy", "malformed", spec)).await, &["parameters.limits.memory.max", "4GB"]);

    workloads_are_judged(&tenant).await;
    hosts_are_unique(&tenant, &neighbour).await;
    a_budget_yields_to_another(&tenant).await;
    // Before the namespace gets a LimitRange, whose defaults would come first.
    platform::new_pods_get_requests_and_the_mirror(&neighbour).await;
    let label = json!({"metadata": {"labels": {"tenant": "true"}}});
    cluster.admin().patch("v1", "Namespace", neighbour.namespace(), label).await.unwrap();
    let quota = wait("a quota", async || neighbour.get("v1", "ResourceQuota", "starter").await).await;
    assert_eq!(quota["spec"]["hard"]["requests.memory"], "16Gi");

    platform::only_the_allowed_group_enters_a_pod(&cluster, &neighbour).await;
    platform::copies_follow_the_original_and_outlive_it(&cluster, &neighbour).await;
    platform::a_protected_object_outlives_its_namespace(&cluster).await;
    versions::the_commands_use_the_library(&cluster, &tenant).await;
    versions::a_policy_stays_in_force_across_versions(&cluster).await;
}
