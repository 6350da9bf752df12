//! The webhook rules follow the loaded policies.

use std::time::Duration;

use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, items, wait};

use crate::support::*;

fn resources(entry: &Value) -> Vec<&str> {
    items(&entry["rules"]).flat_map(|rule| items(&rule["resources"])).filter_map(Value::as_str).collect()
}

#[tokio::test]
async fn rules_follow_the_policies_lane_by_lane_and_cost_nothing_at_rest() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("rules").await);
    for lane in ["cluster-deny", "cluster-warn", "tenant-deny", "tenant-warn"] {
        assert_eq!(entry(&cluster, lane).await["rules"], Value::Null, "{lane}");
    }

    guard_config_maps(&cluster).await;
    assert_enforced(&tenant).await;
    let mut warning = policy("WasmPolicy", "pods", "", &["Pod"]);
    warning["spec"]["action"] = json!("warn");
    cluster.ready(&tenant.apply(warning).await.unwrap()).await;

    let (closed, open) = (entry(&cluster, "cluster-deny").await, entry(&cluster, "tenant-warn").await);
    assert_eq!((resources(&closed), &closed["failurePolicy"]), (vec!["configmaps"], &json!("Fail")));
    assert_eq!(resources(&open), ["pods", "pods/ephemeralcontainers", "pods/resize"]);
    assert_eq!(open["failurePolicy"], "Ignore");
    assert_eq!(open["namespaceSelector"]["matchExpressions"][0]["values"], json!([tenant.namespace()]));
    assert_eq!(entry(&cluster, "tenant-deny").await["rules"], Value::Null);
    let mutating = admin.get(WEBHOOKS, MUTATING, "witgate").await.unwrap();
    assert!(items(&mutating["webhooks"]).all(|entry| entry["rules"].is_null()), "no policy mutates");

    cluster.audited().await;
    let audit = cluster.audit().settled(Duration::from_secs(2)).await;
    cluster.controller().restart().await;
    assert_enforced(&tenant).await;
    audit.settled(Duration::from_secs(3)).await;
    assert_eq!(audit.writes_after_outage(), []);

    let wipe = json!([{"op": "remove", "path": "/webhooks/2/rules"}]).to_string();
    admin.kubectl(["patch", VALIDATING, "witgate", "--type=json", "-p", &wipe]).await.success();
    wait("the rules to return", async || entry(&cluster, "cluster-deny").await["rules"] == closed["rules"]).await;

    tenant.delete("witgate.dev/v1alpha1", "WasmPolicy", "pods").await.unwrap();
    wait("the rules to go", async || entry(&cluster, "tenant-warn").await["rules"].is_null()).await;
}

#[tokio::test]
async fn a_kind_that_is_installed_after_its_policy_is_covered() {
    let cluster = TestCluster::shared().await;
    let admin = cluster.admin();
    admin.apply(policy("ClusterWasmPolicy", "mice", "example.com", &["Mouse"])).await.unwrap();
    admin.apply(definition("example.com", "Mouse", "mice")).await.unwrap();
    wait("a denial", async || match admin.dry_run().create(object("example.com/v1", "Mouse", "bad")).await {
        Err(refusal) if refusal.message.contains(DENIAL) => Ok(()),
        other => Err(other),
    })
    .await;
}

#[tokio::test]
async fn a_wildcard_spares_what_a_cluster_needs_to_recover_unless_a_policy_names_it() {
    let cluster = TestCluster::start(Setup::new()).await;
    let admin = cluster.admin().dry_run();
    cluster.ready(&cluster.admin().apply(policy("ClusterWasmPolicy", "all", "*", &["*"])).await.unwrap()).await;
    assert_enforced(&admin).await;
    let sent = entry(&cluster, "cluster-deny").await;
    assert!(
        ["*", "pods/ephemeralcontainers", "deployments/scale"]
            .iter()
            .all(|resource| resources(&sent).contains(resource))
    );

    // With no replica, whatever is sent to the webhook fails.
    cluster.controller().kill();
    assert!(admin.create(object("v1", "Secret", "good")).await.unwrap_err().message.contains("cluster-deny"));
    admin.create(object("v1", "Node", "bad")).await.unwrap();
    admin.create(object("coordination.k8s.io/v1", "Lease", "bad")).await.unwrap();
    let mut drivers = object("storage.k8s.io/v1", "CSINode", "bad");
    drivers["spec"] = json!({"drivers": []});
    admin.create(drivers).await.unwrap();
    admin.create(signing_request()).await.unwrap();
    admin.kubectl(["auth", "can-i", "get", "pods"]).await.success();
    admin.kubectl(["auth", "whoami"]).await.success();
    cluster.controller().start().await;

    cluster.ready(&cluster.admin().apply(policy("ClusterWasmPolicy", "nodes", "", &["Node"])).await.unwrap()).await;
    let refusal = admin.create(object("v1", "Node", "bad")).await.unwrap_err().message;
    assert!(refusal.contains("[nodes]") && !refusal.contains("[all]"), "{refusal}");
    admin.create(object("coordination.k8s.io/v1", "Lease", "bad")).await.unwrap();

    let requests = policy("ClusterWasmPolicy", "requests", "certificates.k8s.io", &["CertificateSigningRequest"]);
    cluster.ready(&cluster.admin().apply(requests).await.unwrap()).await;
    let refusal = admin.create(signing_request()).await.unwrap_err().message;
    assert!(refusal.contains("[requests]") && !refusal.contains("[all]"), "{refusal}");
}

#[tokio::test]
async fn the_control_plane_works_and_starts_under_a_policy_that_denies_every_kind() {
    let cluster = TestCluster::start(Setup::new()).await;
    cluster.start_workload_controllers().await;
    let (admin, mut all) = (cluster.admin(), policy("ClusterWasmPolicy", "all", "*", &["*"]));
    let source = r#"package all
violation contains {"msg": "it is not labelled good"} if not input.review.object.metadata.labels.good"#;
    all["spec"]["source"]["rego"] = json!(source);
    cluster.ready(&admin.apply(all).await.unwrap()).await;

    admin.kubectl(["create", "service", "clusterip", "dns", "--tcp=53", "--namespace=kube-system"]).await.success();
    admin.create(object("v1", "Namespace", "good")).await.unwrap();
    let inside = admin.within("tried");
    wait("the default ServiceAccount", async || inside.get("v1", "ServiceAccount", "default").await).await;
    let mut pod = object("v1", "Pod", "good");
    pod["spec"] = json!({"containers": [{"name": "app", "image": "app:1"}]});
    inside.create(pod).await.unwrap();
    let node =
        json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "tried"}, "target": {"name": "node"}});
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "tried"}});
    let pods = inside.api("v1", "Pod").await.unwrap();
    for (subresource, body) in [("binding", node), ("eviction", eviction)] {
        pods.create_subresource::<_, Value>(subresource, "tried", &Default::default(), &body).await.unwrap();
    }
    // What users write is still judged, in the kinds that the control plane writes too.
    for (api_version, kind) in [("v1", "ServiceAccount"), ("rbac.authorization.k8s.io/v1", "ClusterRole")] {
        let refusal = inside.create(object(api_version, kind, "other")).await.unwrap_err();
        assert!(refusal.message.contains("it is not labelled good"), "{refusal}");
    }

    let restored = [
        ("rbac.authorization.k8s.io/v1", "ClusterRole", "system:basic-user"),
        ("flowcontrol.apiserver.k8s.io/v1", "FlowSchema", "global-default"),
        ("v1", "Service", "kubernetes"),
    ];
    for (api_version, kind, name) in restored {
        admin.delete(api_version, kind, name).await.unwrap();
    }
    cluster.controller().kill();
    cluster.restart_api_server().await;
    for (api_version, kind, name) in restored {
        wait(name, async || admin.get(api_version, kind, name).await).await;
    }
}

fn signing_request() -> Value {
    let pem =
        rcgen::CertificateParams::default().serialize_request(&rcgen::KeyPair::generate().unwrap()).unwrap().pem();
    let pem = k8s_openapi::ByteString(pem.unwrap().into_bytes());
    let mut request = object("certificates.k8s.io/v1", "CertificateSigningRequest", "bad");
    request["spec"] = json!({"request": pem, "signerName": "example.com/nodes", "usages": ["client auth"]});
    request
}

#[tokio::test]
async fn with_no_replica_a_tenant_is_refused_only_what_its_own_policies_match() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (maps, claims) = (cluster.tenant("maps").await, cluster.tenant("claims").await);
    maps.create(object("v1", "ConfigMap", "good")).await.unwrap();
    cluster.ready(&maps.apply(policy("WasmPolicy", "own", "", &["ConfigMap"])).await.unwrap()).await;
    let mut deletions = policy("WasmPolicy", "deletions", "", &["ConfigMap", "PersistentVolumeClaim"]);
    deletions["spec"]["match"]["operations"] = json!(["DELETE"]);
    cluster.ready(&claims.apply(deletions).await.unwrap()).await;
    let refusal = maps.patch("v1", "ConfigMap", "tried", json!({"metadata": {"labels": {"bad": "yes"}}})).await;
    assert!(refusal.unwrap_err().message.contains(DENIAL));

    cluster.controller().kill();
    claims.create(object("v1", "ConfigMap", "bad")).await.unwrap();
    assert!(claims.delete("v1", "ConfigMap", "tried").await.unwrap_err().message.contains("tenant-deny"));
    maps.delete("v1", "ConfigMap", "tried").await.unwrap();
    assert!(submit(&maps, "good").await.unwrap_err().message.contains("tenant-deny"));
}
