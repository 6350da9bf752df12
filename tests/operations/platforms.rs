//! What GKE, AKS and OpenShift do to an installation, imitated on the local API server.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use witgate_tests::{NAMESPACE, Rewriter, Setup, TestCluster, User, documents, items, text, wait};

use crate::{
    seeing::{await_status, status},
    support::*,
};

/// Gatekeeper's mutator for labels matches every kind unless it is told otherwise.
fn labeller(name: &str, matches: Value) -> Value {
    json!({
        "apiVersion": "mutations.gatekeeper.sh/v1",
        "kind": "AssignMetadata",
        "metadata": {"name": name},
        "spec": {"match": matches, "location": format!("metadata.labels.{name}"), "parameters": {"assign": {"value": "set"}}},
    })
}

/// Has `user` label its ConfigMaps with `team`.
async fn tenant_mutator(user: &User) -> Value {
    let module = witgate_test_guests::path("default-labels");
    let flags = ["--name=default-labels", "--namespace", user.namespace()];
    user.witgate([&["push", module.to_str().unwrap()][..], &flags].concat()).await.success();
    let mut mutator = policy("WasmPolicy", "labels", "", &["ConfigMap"]);
    mutator["spec"]["source"] = json!({"module": "default-labels"});
    mutator["spec"]["parameters"] = json!({"labels": {"team": "a"}});
    user.apply(mutator).await.unwrap()
}

async fn ready_message(admin: &User, policy: &Value) -> String {
    text(&admin.refresh(policy).await.unwrap(), "/status/conditions/0/message").to_owned()
}

/// Adds `test` to the namespace selectors that a write of a mutating configuration holds.
fn add_to_selectors(object: &mut Value, test: &Value) {
    let is_mutating = object["kind"] == MUTATING;
    let entries = object.get_mut("webhooks").filter(|_| is_mutating).and_then(Value::as_array_mut);
    for entry in entries.into_iter().flatten() {
        if let Some(Value::Array(tests)) = entry.pointer_mut("/namespaceSelector/matchExpressions") {
            tests.push(test.clone());
        }
    }
}

/// Starts the replicas on a platform that adds `test` to what Helm and they write.
async fn start_rewritten(cluster: &TestCluster, test: Value) -> Rewriter {
    let manifest = documents(&cluster.helm(&["get", "manifest", "witgate"]).await.success());
    for mut configuration in manifest.into_iter().filter(|object| object["kind"] == MUTATING) {
        add_to_selectors(&mut configuration, &test);
        cluster.admin().as_manager("helm").apply(configuration).await.unwrap();
    }
    let rewriter = Rewriter::start(cluster, move |object| add_to_selectors(object, &test)).await;
    for replica in cluster.replicas() {
        replica.spawn_through(&rewriter).await;
    }
    cluster.serving().await;
    rewriter
}

async fn autopilot() -> (TestCluster, Rewriter) {
    let cluster = TestCluster::start(Setup::new().replicas(2).stopped()).await;
    let admin = cluster.admin();
    admin.within("kube-system").create(object("v1", "ConfigMap", "bad")).await.unwrap();
    admin.apply(include_str!("platforms/autopilot.yaml")).await.unwrap();
    let rules = json!([{"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"], "operations": ["CREATE"]}]);
    let wildcard = json!([{"op": "add", "path": "/webhooks/0/rules", "value": rules}]).to_string();
    wait("the imitation to be in force", async || {
        let refused =
            admin.kubectl(["patch", MUTATING, "witgate", "--dry-run=server", "--type=json", "-p", &wildcard]).await;
        let is_closed = admin.within("kube-system").dry_run().create(object("v1", "Secret", "good")).await.is_err();
        is_closed && refused.stderr.contains("not allowed in webhook rules")
    })
    .await;
    let managed =
        json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system", "gke-gmp-system"]});
    let rewriter = start_rewritten(&cluster, managed).await;
    wait("Gatekeeper's kinds", async || admin.api("mutations.gatekeeper.sh/v1", "AssignMetadata").await).await;
    (cluster, rewriter)
}

#[tokio::test]
async fn on_autopilot_policies_are_enforced_and_what_it_keeps_from_them_is_said() {
    let (cluster, _rewriter) = autopilot().await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("autopilot").await);
    let guarding = guard_config_maps(&cluster).await;
    cluster.ready(&tenant_mutator(&tenant).await).await;
    assert_enforced(&tenant).await;

    // The rules of one mutator must not hold back those of the others, nor validation.
    cluster.ready(&admin.apply(labeller("all", json!({}))).await.unwrap()).await;
    let of_nodes = labeller("nodes", json!({"kinds": [{"apiGroups": [""], "kinds": ["Node"]}]}));
    cluster.not_ready(&admin.apply(of_nodes).await.unwrap(), "refuses a webhook rule for nodes").await;
    cluster.ready(&admin.apply(policy("ClusterWasmPolicy", "secrets", "", &["Secret"])).await.unwrap()).await;
    assert!(tenant.create(object("v1", "Secret", "bad")).await.unwrap_err().message.contains(DENIAL));
    let labels = submit(&tenant, "good").await.unwrap()["metadata"]["labels"].clone();
    assert_eq!(labels, json!({"good": "yes", "team": "a", "all": "set"}));
    admin.apply(definition("example.com", "Mouse", "mice")).await.unwrap();
    wait("a new kind to be mutated", async || {
        let mouse = admin.dry_run().create(object("example.com/v1", "Mouse", "good")).await;
        mouse.is_ok_and(|mouse| mouse["metadata"]["labels"]["all"] == "set")
    })
    .await;

    // Mutators are kept out of its namespaces, and validation is not.
    let managed = cluster.tenant_named("gke-gmp-system").await;
    let confined = admin.apply(labeller("confined", json!({"namespaces": ["gke-gmp-system"]}))).await.unwrap();
    for left_out in [tenant_mutator(&managed).await, confined] {
        cluster.not_ready(&left_out, "WebhookNarrowed").await;
        admin
            .within(managed.namespace())
            .delete(text(&left_out, "/apiVersion"), text(&left_out, "/kind"), text(&left_out, "/metadata/name"))
            .await
            .unwrap();
    }
    assert_enforced(&managed).await;
    assert!(ready_message(admin, &guarding).await.ends_with("is in force"));
    admin.delete("mutations.gatekeeper.sh/v1", "AssignMetadata", "nodes").await.unwrap();
    let said = admin.witgate(["status", "-A"]).await.success();
    for words in ["Kept from the webhooks", "notin (gke-gmp-system)", "sent no PersistentVolumes"] {
        assert!(said.contains(words), "{said}");
    }

    tenant.create(object("v1", "ConfigMap", "bad")).await.unwrap_err();
    await_status(admin, "-A", "denying config-maps").await;
    let events = admin.within(NAMESPACE).list("v1", "Event").await;
    assert!(events.iter().any(|event| event["involvedObject"]["uid"] == guarding["metadata"]["uid"]), "{events:?}");
    wait("audit to try kube-system", async || {
        cluster.replicas().any(|replica| replica.log().contains("cannot write a Report"))
    })
    .await;
    for replica in cluster.replicas() {
        wait("every replica to agree", async || {
            replica.get("/metrics").await.unwrap().contains("\nwitgate_enforcing 1")
        })
        .await;
    }

    // A retry or a repair would come within 20 seconds.
    let audit = cluster.audit().settled(Duration::from_secs(21)).await;
    cluster.lease_holder().await.unwrap().stop().await;
    wait("another to take the lease", async || cluster.lease_holder().await).await;
    audit.settled(Duration::from_secs(3)).await;
    let mut writes = audit.writes();
    writes.retain(|write| write.resource == "mutatingwebhookconfigurations");
    assert!(writes.len() <= 1 && writes.iter().all(|write| write.code == 200), "{writes:?}");
    assert_eq!(submit(&tenant, "good").await.unwrap()["metadata"]["labels"], labels);
}

/// Adds `test` to the namespace selector of every entry of a configuration, as another field manager.
async fn narrow(admin: &User, configuration: &Value, test: &Value) {
    wait("a write without a conflict", async || {
        let mut live = admin.refresh(configuration).await.unwrap();
        for entry in live["webhooks"].as_array_mut().unwrap() {
            let tests = items(&entry["namespaceSelector"]["matchExpressions"]).chain([test]).cloned().collect();
            entry["namespaceSelector"]["matchExpressions"] = tests;
        }
        let patch =
            json!({"metadata": {"resourceVersion": live["metadata"]["resourceVersion"]}, "webhooks": live["webhooks"]});
        admin
            .as_manager("admissionsenforcer")
            .patch(WEBHOOKS, text(&live, "/kind"), text(&live, "/metadata/name"), patch)
            .await
    })
    .await;
}

#[tokio::test]
async fn the_enforcer_of_aks_leaves_every_webhook_alone() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("aks").await);
    guard_config_maps(&cluster).await;
    let label = json!({"metadata": {"labels": {"control-plane": "true"}}});
    admin.patch("v1", "Namespace", tenant.namespace(), label).await.unwrap();
    for kind in [VALIDATING, MUTATING] {
        for mut configuration in admin.list(WEBHOOKS, kind).await {
            (configuration["apiVersion"], configuration["kind"]) = (json!(WEBHOOKS), json!(kind));
            if configuration["metadata"]["annotations"]["admissions.enforcer/disabled"] != "true" {
                narrow(
                    admin,
                    &configuration,
                    &json!({"key": "control-plane", "operator": "NotIn", "values": ["true"]}),
                )
                .await;
            }
        }
    }
    // Helm 4 stops at a selector that another manager has taken.
    cluster.upgrade(json!({})).await.success();
    assert_enforced(&tenant).await;
    let mut broken = policy("WasmPolicy", "broken", "", &["ConfigMap"]);
    broken["spec"]["source"] = json!({});
    assert!(tenant.apply(broken).await.unwrap_err().message.contains("guard.witgate.dev"));
    tenant.witgate(["decisions"]).await.success();
}

#[tokio::test]
async fn a_selector_that_someone_adds_is_never_silent() {
    let cluster = TestCluster::start(Setup::new().stopped()).await;
    let _rewriter =
        start_rewritten(&cluster, json!({"key": "managed-by", "operator": "NotIn", "values": ["platform"]})).await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("narrowed").await);
    let guarding = guard_config_maps(&cluster).await;
    let mutator = cluster.ready(&tenant_mutator(&tenant).await).await;
    let [enforcing, guard] = ["witgate", "witgate-guard"]
        .map(|name| json!({"apiVersion": WEBHOOKS, "kind": VALIDATING, "metadata": {"name": name}}));

    let opt_out = json!({"key": "control-plane", "operator": "DoesNotExist"});
    narrow(admin, &guard, &opt_out).await;
    wait("the guard to be reported", async || {
        admin.witgate(["status", "-A"]).await.success().contains("the webhook guard.witgate.dev is sent only")
    })
    .await;
    narrow(admin, &enforcing, &opt_out).await;
    wait("the policy to say so", async || ready_message(admin, &guarding).await.contains("`!control-plane`")).await;
    cluster.ready(&guarding).await;
    assert!(cluster.controller().log().contains("cluster-deny.validate.witgate.dev is sent only"));
    wait("the tenants' entry to be repaired", async || {
        !entry(&cluster, "tenant-deny").await["namespaceSelector"].to_string().contains("control-plane")
    })
    .await;

    // Added as the configuration is written, it cannot be repaired. A tenant's status then follows its labels.
    let relabel = async |value: Value| {
        let patch = json!({"metadata": {"labels": {"managed-by": value}}});
        admin.patch("v1", "Namespace", tenant.namespace(), patch).await.unwrap();
    };
    relabel(json!("platform")).await;
    cluster.not_ready(&mutator, "WebhookNarrowed").await;
    relabel(Value::Null).await;
    cluster.ready(&mutator).await;

    narrow(admin, &enforcing, &json!({"key": "chosen", "operator": "Exists"})).await;
    cluster.not_ready(&guarding, "`!control-plane,chosen`").await;
    assert_eq!(status(admin, "-A").await.1, Some(1));
    admin.delete(WEBHOOKS, VALIDATING, "witgate").await.unwrap();
    admin.delete(WEBHOOKS, VALIDATING, "witgate-guard").await.unwrap();
    cluster.upgrade(json!({})).await.success();
    cluster.ready(&guarding).await;
    assert!(ready_message(admin, &guarding).await.ends_with("is in force"));
}

#[tokio::test]
async fn the_network_policy_lets_konnectivity_agents_in_and_no_pod_that_only_has_their_labels() {
    let values = json!({"networkPolicy": {"enabled": true, "from": [{"ipBlock": {"cidr": "127.0.0.0/8"}}]}});
    let cluster = TestCluster::start(Setup::new().values(values).stopped()).await;
    let admin = cluster.admin();
    for (namespace, name, key, value) in [
        ("kube-system", "gke", "k8s-app", "konnectivity-agent"),
        ("kube-system", "aks", "app", "konnectivity-agent"),
        ("kube-system", "dns", "k8s-app", "kube-dns"),
        ("default", "namesake", "app", "konnectivity-agent"),
    ] {
        let spec = json!({"containers": [{"name": "app", "image": "app"}]});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {key: value}}, "spec": spec});
        wait("the namespace's ServiceAccount", async || admin.within(namespace).create(&pod).await).await;
    }
    let stored = admin.within(NAMESPACE).get("networking.k8s.io/v1", "NetworkPolicy", "witgate").await.unwrap();
    let select = async |kind: &str, namespace: &str, selector: &Value| {
        let labels = selector["matchLabels"].as_object().unwrap().iter();
        let labels: Vec<_> = labels.map(|(key, value)| format!("{key}={}", text(value, ""))).collect();
        let names = "-o=jsonpath={.items[*].metadata.name}";
        admin.kubectl(["get", kind, "-n", namespace, "-l", &labels.join(","), names]).await.success()
    };
    let mut admitted = Vec::new();
    for peer in items(&stored["spec"]["ingress"][0]["from"]).filter(|peer| peer["namespaceSelector"].is_object()) {
        for namespace in select("namespaces", "default", &peer["namespaceSelector"]).await.split(' ') {
            admitted.push(select("pods", namespace, &peer["podSelector"]).await);
        }
    }
    assert_eq!(admitted, ["gke", "aks"]);
}

#[tokio::test]
async fn on_openshift_the_pod_is_admitted_and_metrics_are_scraped_without_a_file() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (admin, tenant) = (cluster.admin().within(NAMESPACE), cluster.tenant("openshift").await);
    cluster.start_token_controller().await;
    admin.apply(include_str!("platforms/openshift.yaml")).await.unwrap();
    admin.apply(definition("monitoring.coreos.com", "ServiceMonitor", "servicemonitors")).await.unwrap();
    let start_pod = async || {
        let spec = admin.get("apps/v1", "Deployment", "witgate").await.unwrap()["spec"]["template"]["spec"].take();
        admin
            .dry_run()
            .create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}))
            .await
    };
    wait("a fixed user to be refused", async || {
        start_pod().await.is_err_and(|refusal| refusal.message.contains("constraint"))
    })
    .await;
    wait("its kinds", async || admin.api("monitoring.coreos.com/v1", "ServiceMonitor").await).await;

    cluster.upgrade(json!({"podSecurityContext": {"runAsUser": 1_000_680_001}})).await.success();
    assert_eq!(start_pod().await.unwrap()["spec"]["securityContext"]["runAsUser"], 1_000_680_001);
    cluster.upgrade(json!({"monitoring": {"serviceMonitor": true}})).await.success();
    let security = start_pod().await.unwrap()["spec"]["securityContext"].take();
    assert_eq!(security, json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}}));

    // Its Prometheus for user workloads skips a ServiceMonitor that names any file.
    let monitor = admin.get("monitoring.coreos.com/v1", "ServiceMonitor", "witgate").await.unwrap();
    let endpoint = &monitor["spec"]["endpoints"][0];
    assert!(!endpoint.to_string().contains("File\""), "{endpoint}");
    let read = async |reference: &Value| {
        let secret = admin.get("v1", "Secret", text(reference, "/name")).await?;
        secret["data"][text(reference, "/key")].as_str().map(str::to_owned)
    };
    let authority = read(&endpoint["tlsConfig"]["ca"]["secret"]).await.unwrap();
    cluster.controller().is_trusted_by(&json!({"clientConfig": {"caBundle": authority}})).await.unwrap();
    let token = wait("the token", async || read(&endpoint["authorization"]["credentials"]).await).await;
    let token = String::from_utf8(BASE64_STANDARD.decode(token).unwrap()).unwrap();
    cluster.ready(&tenant.apply(policy("WasmPolicy", "strict", "", &["ConfigMap"])).await.unwrap()).await;
    assert_enforced(&tenant).await;
    let metrics = cluster.controller().scrape(&token).await.unwrap();
    assert!(metrics.contains("\nwitgate_leader 1") && metrics.contains(tenant.namespace()), "{metrics}");
}
