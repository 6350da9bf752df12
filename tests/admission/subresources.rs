//! Requests that reach an object without carrying it, and updates that must not be held to old violations.

use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use witgate_tests::{Refusal, Setup, TestCluster, User, text, wait};

use crate::support::*;

fn cel(name: &str, matches: Value, expression: &str, message: &str) -> Value {
    let validation = json!({"expression": expression, "messageExpression": message});
    object("WasmPolicy", name, json!({"match": matches, "source": {"cel": {"validations": [validation]}}}))
}

fn few_replicas(matches: Value, field: &str) -> Value {
    let message = format!("'%d replicas are too many'.format([object.spec.{field}])");
    cel("few", matches, &format!("object.spec.{field} <= 5"), &message)
}

async fn scale(user: &User, [api_version, kind, name]: [&str; 3], replicas: u32) -> Result<Value, Refusal> {
    let patch = Patch::Merge(json!({"spec": {"replicas": replicas}}));
    Ok(json!(user.api(api_version, kind).await?.patch_scale(name, &PatchParams::default(), &patch).await?))
}

/// No Pod runs here, so a request that is admitted fails later, for want of a node.
async fn connect(user: &User, pod: &str, subresource: &str) -> String {
    let path = format!("/api/v1/namespaces/{}/pods/{pod}/{subresource}", user.namespace());
    user.get_text(&path).await.expect_err("there is no node").message
}

#[tokio::test]
async fn connect_on_pod_covers_exec_attach_and_port_forward_and_a_selector_tests_the_pod() {
    let cluster = TestCluster::shared().await;
    let on_pods = with(kinds("", "Pod"), json!({"operations": ["CONNECT"]}));
    let options =
        json!([{"apiGroups": [""], "kinds": ["PodExecOptions", "PodAttachOptions", "PodPortForwardOptions"]}]);
    let selector = json!({"labelSelector": {"matchLabels": {"app": "web"}}});
    let by_options = with(with(on_pods.clone(), json!({"kinds": options})), selector.clone());
    for (is_tenants, matches, covers_other) in [
        (false, on_pods.clone(), true),
        (false, by_options, false),
        (false, with(on_pods.clone(), json!({"name": "we*"})), false),
        (true, with(on_pods.clone(), selector), false),
    ] {
        let tenant = cluster.tenant("exec").await;
        tenant.create(with(pod("web", "web:1"), json!({"metadata": {"labels": {"app": "web"}}}))).await.unwrap();
        tenant.create(pod("other", "other:1")).await.unwrap();
        let policy = cel("no-exec", matches.clone(), "'sre' in request.userInfo.groups", "'only SRE may connect'");
        if is_tenants {
            enforce(&cluster, &tenant, policy).await;
        } else {
            enforce(&cluster, cluster.admin(), for_cluster(policy, tenant.namespace())).await;
        }
        for subresource in ["exec?command=sh&stdout=true", "attach?stdout=true", "portforward?ports=80"] {
            mentions(&connect(&tenant, "web", subresource).await, &["no-exec] only SRE may connect"]);
            let expected = if covers_other { "only SRE may connect" } else { "does not have a host assigned" };
            mentions(&connect(&tenant, "other", subresource).await, &[expected]);
        }
    }

    let tenant = cluster.tenant("proxy").await;
    tenant.create(pod("web", "web:1")).await.unwrap();
    enforce(&cluster, &tenant, cel("no-proxy", with(on_pods, json!({"name": "web"})), "false", "'no proxy'")).await;
    for target in ["web", "web:80", "http:web:80", "https:web:"] {
        mentions(&connect(&tenant, target, "proxy/").await, &["no proxy"]);
    }
    let selecting =
        with(kinds("", "Pod"), json!({"operations": ["CONNECT"], "labelSelector": {"matchLabels": {"a": "b"}}}));
    enforce(&cluster, &tenant, cel("selecting", selecting, "false", "'selected'")).await;
    mentions(&connect(&tenant, "gone", "exec?command=sh&stdout=true").await, &[r#"pods "gone" not found"#]);

    // A policy that was written for Pods would fail on what an exec carries.
    let tenant = cluster.tenant("exec").await;
    let any_operation = with(kinds("", "Pod"), json!({"operations": ["*"]}));
    enforce(&cluster, &tenant, cel("any", any_operation, "size(object.spec.containers) == 1", "'one'")).await;
    tenant.create(pod("web", "web:1")).await.unwrap();
    mentions(&connect(&tenant, "web", "exec?command=sh&stdout=true").await, &["does not have a host assigned"]);
}

#[tokio::test]
async fn a_rise_is_judged_as_the_workload_and_only_for_what_it_adds() {
    let cluster = TestCluster::shared().await;
    for is_tenants in [true, false] {
        let (tenant, shop) = (cluster.tenant("scale").await, ["apps/v1", "Deployment", "shop"]);
        let put = async |policy| match is_tenants {
            true => enforce(&cluster, &tenant, policy).await,
            false => enforce(&cluster, cluster.admin(), for_cluster(policy, tenant.namespace())).await,
        };
        tenant.create(workload("Deployment", "shop", 9)).await.unwrap();
        tenant.create(workload("Deployment", "unselected", 1)).await.unwrap();
        let selected = json!({"labelSelector": {"matchLabels": {"app": "shop"}}});
        put(few_replicas(with(kinds("apps", "Deployment"), selected), "replicas")).await;
        // The Deployment breaks this one already, whatever its size.
        put(cel("owned", kinds("apps", "Deployment"), "has(object.metadata.labels.owner)", "'needs an owner'")).await;

        let refusal = refused(scale(&tenant, shop, 50).await, &["few] 50 replicas are too many"]);
        assert!(!refusal.contains("needs an owner"), "{refusal}");
        for replicas in [8, 8, 0, 5] {
            scale(&tenant, shop, replicas).await.unwrap();
        }
        let stderr = tenant.kubectl(["scale", "deployment/shop", "--replicas=6"]).await.failure();
        mentions(&stderr, &["6 replicas are too many"]);
        scale(&tenant, ["apps/v1", "Deployment", "unselected"], 50).await.unwrap();

        if is_tenants {
            let decisions = tenant.witgate(["decisions", "-o", "json"]).await.json();
            assert_eq!(decisions[0]["messages"], json!(["50 replicas are too many"]), "{decisions}");
            tenant.witgate(["replay", text(&decisions[0], "/id")]).await.success();
        }
    }
}

#[tokio::test]
async fn a_rise_does_not_excuse_itself() {
    let cluster = TestCluster::shared().await;
    let (tenant, shop) = (cluster.tenant("scale").await, ["apps/v1", "Deployment", "shop"]);
    tenant.create(workload("Deployment", "shop", 6)).await.unwrap();
    let deployments = kinds("apps", "Deployment");
    for (name, matches, expression) in [
        ("size", deployments.clone(), "object.spec.replicas <= 5"),
        ("user", deployments.clone(), "'sre' in request.userInfo.?groups.orValue([])"),
        ("freeze", with(deployments, json!({"operations": ["UPDATE"]})), "false"),
    ] {
        enforce(&cluster, &tenant, cel(name, matches, expression, "'no'")).await;
    }
    refused(scale(&tenant, shop, 20).await, &["[size] no", "[user] no", "[freeze] no"]);
    scale(&tenant, shop, 2).await.unwrap();
}

#[tokio::test]
async fn jobs_end_and_owners_go_though_their_pods_break_a_newer_policy() {
    let cluster = TestCluster::start(Setup::new()).await;
    cluster.start_workload_controllers().await;
    let (tenant, admin) = (tenant_with(&cluster, "cleanup", "misbehave-mutator").await, cluster.admin());
    tenant.kubectl(["create", "job", "once", "--image=app:1"]).await.success();
    tenant.create(workload("ReplicaSet", "orphaning", 1)).await.unwrap();
    let pods = wait("the Pods", async || Some(tenant.list("v1", "Pod").await).filter(|pods| pods.len() == 2)).await;
    enforce(&cluster, admin, for_cluster(cel("old", kinds("", "Pod"), "false", "'old'"), tenant.namespace())).await;
    let sidecar = json!([{"op": "add", "path": "/spec/containers/-", "value": {"name": "side", "image": "side:1"}}]);
    let mutator = with(misbehaving("side", json!({"patch": sidecar})), json!({"spec": {"match": kinds("", "Pod")}}));
    enforce(&cluster, &tenant, mutator).await;

    let of_job = pods.iter().map(|pod| text(pod, "/metadata/name")).find(|name| name.starts_with("once")).unwrap();
    let (api, ended) = (admin.within(tenant.namespace()), Patch::Merge(json!({"status": {"phase": "Succeeded"}})));
    api.api("v1", "Pod").await.unwrap().patch_status(of_job, &PatchParams::default(), &ended).await.unwrap();
    tenant.kubectl(["wait", "job/once", "--for=condition=Complete", "--timeout=120s"]).await.success();
    tenant.kubectl(["delete", "replicaset/orphaning", "--cascade=orphan", "--timeout=120s"]).await.success();
}

#[tokio::test]
async fn a_custom_workload_is_scaled_by_its_own_field() {
    let cluster = TestCluster::shared().await;
    let admin = cluster.admin().within(&cluster.namespace("scale").await);
    let version = json!({
        "name": "v1", "served": true, "storage": true,
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
        "subresources": {"scale": {"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"}},
    });
    let names = json!({"kind": "Goose", "plural": "geese"});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "geese.scale.example.com"},
        "spec": {"group": "scale.example.com", "names": names, "scope": "Namespaced", "versions": [version]},
    });
    admin.apply(definition).await.unwrap();
    let flock = ["scale.example.com/v1", "Goose", "flock"];
    let goose = json!({"apiVersion": flock[0], "kind": flock[1], "metadata": {"name": flock[2]}, "spec": {"size": 1}});
    wait("the kind to be served", async || admin.create(&goose).await).await;
    let policy = few_replicas(kinds("scale.example.com", "Goose"), "size");
    enforce(&cluster, &admin, for_cluster(policy, admin.namespace())).await;
    refused(scale(&admin, flock, 6).await, &["6 replicas are too many"]);
    scale(&admin, flock, 5).await.unwrap();
}

#[tokio::test]
async fn scaling_down_takes_effect_and_needs_no_replica() {
    let cluster = TestCluster::start(Setup::new()).await;
    cluster.start_workload_controllers().await;
    let (tenant, shop) = (cluster.tenant("scale").await, ["apps/v1", "Deployment", "shop"]);
    let has_pods = async |count| wait("the Pods", async || tenant.list("v1", "Pod").await.len() == count).await;
    tenant.create(workload("Deployment", "shop", 9)).await.unwrap();
    has_pods(9).await;
    let workloads = json!({"kinds": [{"apiGroups": ["apps"], "kinds": ["Deployment", "ReplicaSet"]}]});
    enforce(&cluster, &tenant, few_replicas(workloads, "replicas")).await;
    // A policy for every kind would refuse a Scale, which has no labels.
    let labelled = cel("labelled", json!({}), "has(object.metadata.labels.app)", "'needs a label'");
    enforce(&cluster, cluster.admin(), for_cluster(labelled, tenant.namespace())).await;

    scale(&tenant, shop, 7).await.unwrap();
    has_pods(7).await;
    cluster.controller().kill();
    scale(&tenant, shop, 0).await.unwrap();
    refused(scale(&tenant, shop, 1).await, &["failed calling webhook"]);
}

#[tokio::test]
async fn a_terminating_object_is_denied_only_a_violation_that_its_update_adds() {
    let cluster = TestCluster::shared().await;
    let (tenant, admin) = (cluster.tenant("terminating").await, cluster.admin());
    let held = json!({"metadata": {"finalizers": ["example.com/hold"], "labels": {"bad-old": "yes"}}});
    tenant.create(with(pod("old", "app:1"), held)).await.unwrap();
    let source = r#"package labels
violation contains {"msg": key} if { some key, _ in input.review.object.metadata.labels; startswith(key, "bad") }"#;
    let policy = object("WasmPolicy", "labels", json!({"match": kinds("", "Pod"), "source": {"rego": source}}));
    enforce(&cluster, admin, for_cluster(policy, tenant.namespace())).await;
    let patch = async |metadata| tenant.patch("v1", "Pod", "old", json!({"metadata": metadata})).await;

    refused(patch(json!({"finalizers": null})).await, &["bad-old"]);
    tenant.delete("v1", "Pod", "old").await.unwrap();
    let refusal = refused(patch(json!({"labels": {"bad-new": "yes"}})).await, &["bad-new"]);
    assert!(!refusal.contains("bad-old"), "{refusal}");
    patch(json!({"labels": {"harmless": "yes"}})).await.unwrap();
    let only_sre = cel("sre", kinds("", "Pod"), "'sre' in request.userInfo.?groups.orValue([])", "'only SRE'");
    enforce(&cluster, admin, for_cluster(only_sre, tenant.namespace())).await;
    refused(patch(json!({"labels": {"harmless": "no"}})).await, &["only SRE"]);
    patch(json!({"finalizers": null})).await.unwrap();
    assert_eq!(tenant.get("v1", "Pod", "old").await, None);
}
