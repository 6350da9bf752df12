//! Whatever keeps a policy from being enforced shows in its status, in `witgate status` and in the metrics.

use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_modules::{Package, Store};
use witgate_tests::{
    AggregatedApi, Behaviour, NAMESPACE, Relay, Replica, Setup, TestCluster, User, items, wait, witgate_binary,
};

use crate::{
    seeing::{await_status, status},
    support::*,
};

const API: &str = "witgate.dev/v1alpha1";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

async fn gauge(replica: &Replica, name: &str) -> Option<f64> {
    let metrics = replica.get("/metrics").await.ok()?;
    metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

async fn await_enforcing(cluster: &TestCluster, wanted: f64) {
    for replica in cluster.replicas() {
        wait(&format!("witgate_enforcing {wanted}"), async || {
            gauge(replica, "witgate_enforcing").await == Some(wanted)
        })
        .await;
    }
}

/// Takes `verb` on `resources` from a ClusterRole, and gives the rules as they were.
async fn withdraw(admin: &User, role: &str, verb: &str, resources: &[&str]) -> Value {
    let before = admin.get(RBAC, "ClusterRole", role).await.unwrap()["rules"].take();
    let served: Value = admin.get_text(&format!("/apis/{API}")).await.unwrap().parse().unwrap();
    let mut rules = Vec::new();
    for rule in items(&before) {
        let is_wildcard = rule["resources"] == json!(["*"]);
        let all = items(&served["resources"]).map(|resource| &resource["name"]).filter(|_| is_wildcard);
        for resource in all.chain(items(&rule["resources"]).filter(|_| !is_wildcard)) {
            let is_kept = |kept: &&Value| **kept != verb || !resources.iter().any(|name| resource == name);
            let mut single = rule.clone();
            (single["resources"], single["verbs"]) =
                (json!([resource]), items(&rule["verbs"]).filter(is_kept).cloned().collect());
            if single["verbs"] != json!([]) {
                rules.push(single);
            }
        }
    }
    restore(admin, role, rules.into()).await;
    before
}

async fn restore(admin: &User, role: &str, rules: Value) {
    admin.patch(RBAC, "ClusterRole", role, json!({"rules": rules})).await.unwrap();
}

async fn constrain_services(cluster: &TestCluster) -> Value {
    let (admin, rego) = (cluster.admin(), r#"package quiet violation[{"msg": "never"}] { false }"#);
    let spec = json!({"crd": {"spec": {"names": {"kind": "Quiet"}}}, "targets": [{"target": "admission.k8s.gatekeeper.sh", "rego": rego}]});
    let template = json!({"apiVersion": "templates.gatekeeper.sh/v1", "kind": "ConstraintTemplate", "metadata": {"name": "quiet"}, "spec": spec});
    wait("the template to be stored", async || admin.apply(&template).await).await;
    let spec = json!({"match": {"kinds": [{"apiGroups": [""], "kinds": ["Service"]}]}});
    let constraint = json!({"apiVersion": "constraints.gatekeeper.sh/v1beta1", "kind": "Quiet", "metadata": {"name": "quiet"}, "spec": spec});
    wait("the Constraint to be stored", async || admin.apply(&constraint).await).await
}

#[tokio::test]
async fn rules_that_cannot_be_written_are_loud_on_every_replica_and_spare_what_has_its_rules() {
    let cluster = TestCluster::start(Setup::new().replicas(2)).await;
    let (admin, earlier) = (cluster.admin(), guard_config_maps(&cluster).await);
    await_enforcing(&cluster, 1.0).await;
    cluster.audited().await;
    let earlier = admin.refresh(&earlier).await.unwrap();

    let rights = withdraw(admin, "witgate", "patch", &["validatingwebhookconfigurations"]).await;
    let later = admin.apply(policy("ClusterWasmPolicy", "secrets", "", &["Secret"])).await.unwrap();
    let constraint = constrain_services(&cluster).await;
    await_enforcing(&cluster, 0.0).await;
    for object in [&later, &constraint] {
        let condition = cluster.not_ready(object, "RulesNotStored").await;
        assert!(condition["message"].as_str().unwrap().contains("cannot patch"), "{condition}");
    }
    await_status(admin, "-A", "failing witgate").await;
    assert_eq!(status(admin, "-A").await.1, Some(1));
    assert_eq!(admin.refresh(&earlier).await.unwrap()["status"], earlier["status"]);

    restore(admin, "witgate", rights).await;
    cluster.ready(&later).await;
    cluster.ready(&constraint).await;
    await_enforcing(&cluster, 1.0).await;
    wait("all to be well", async || status(admin, "-A").await.1 == Some(0)).await;

    let _dead = AggregatedApi::start(&cluster, "dead.example.com", Behaviour::Dead).await;
    let unknown = admin.apply(policy("ClusterWasmPolicy", "gadgets", "dead.example.com", &["Gadget"])).await.unwrap();
    cluster.not_ready(&unknown, "DiscoveryDown").await;
    await_enforcing(&cluster, 0.0).await;
    assert_eq!(admin.refresh(&earlier).await.unwrap()["status"], earlier["status"]);
    admin.delete("apiregistration.k8s.io/v1", "APIService", "v1.dead.example.com").await.unwrap();
    await_enforcing(&cluster, 1.0).await;
}

#[tokio::test]
async fn a_watch_whose_right_is_withdrawn_is_loud_and_keeps_a_new_replica_unready() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (admin, controller) = (cluster.admin(), cluster.controller());
    let (policy, constraint) = (guard_config_maps(&cluster).await, constrain_services(&cluster).await);
    cluster.ready(&constraint).await;

    let rights = withdraw(admin, "witgate", "watch", &["namespaces"]).await;
    for object in [&policy, &constraint] {
        let condition = cluster.not_ready(object, "StaleView").await;
        assert!(condition["message"].as_str().unwrap().contains("cannot watch namespaces"), "{condition}");
    }
    await_enforcing(&cluster, 0.0).await;
    assert!(gauge(controller, "witgate_view_age_seconds").await.unwrap() > 0.0);
    await_status(admin, "-A", "failing witgate").await;
    assert_enforced(admin).await;

    controller.kill();
    controller.spawn().await;
    wait("readiness to wait for the watch alone", async || match controller.get("/readyz").await {
        Err(refusal) if refusal.message.starts_with("waiting for a current view (cannot watch namespaces") => Ok(()),
        other => Err(other),
    })
    .await;
    restore(admin, "witgate", rights).await;
    cluster.ready(&policy).await;
    cluster.ready(&constraint).await;
    await_enforcing(&cluster, 1.0).await;

    // Each of the two processes has said so once.
    let log = controller.log();
    let count = |said: &str| log.matches(&format!(r#"{said} resource="namespaces""#)).count();
    assert_eq!([count("a watch is broken"), count("a watch works again")], [2, 1], "{log}");
}

#[tokio::test]
async fn a_replica_that_falls_behind_the_lease_holder_fails_closed_or_turns_unready() {
    let cluster = TestCluster::start(Setup::new().replicas(2).stopped()).await;
    let (admin, replicas) = (cluster.admin(), cluster.replicas().collect::<Vec<_>>());
    replicas[0].start().await;
    // The second runs as a user of its own, so that it alone can lose a right.
    let (user, volumes) = (cluster.user("second", NAMESPACE).await, tempfile::tempdir().unwrap());
    let rules = admin.get(RBAC, "ClusterRole", "witgate").await.unwrap()["rules"].take();
    admin
        .create(json!({"apiVersion": RBAC, "kind": "ClusterRole", "metadata": {"name": "second"}, "rules": rules}))
        .await
        .unwrap();
    for (binding, role) in [
        ("clusterrolebinding", "--clusterrole=second"),
        ("clusterrolebinding", "--clusterrole=witgate-gatekeeper"),
        ("rolebinding", "--role=witgate"),
    ] {
        admin
            .kubectl(["create", binding, &cluster.unique("second"), role, "--user=second", "-n", NAMESPACE])
            .await
            .success();
    }
    let container = replicas[1].pod().await.0.rooted_at(volumes.path());
    let mut command = std::process::Command::new(witgate_binary());
    command.args(container.arguments).env_clear().envs(container.environment).env("KUBECONFIG", user.kubeconfig());
    replicas[1].spawn_command(&mut command);
    cluster.serving().await;

    let mut updated = policy("ClusterWasmPolicy", "updated", "", &["ConfigMap"]);
    updated["spec"]["source"] = json!({"rego": r#"package lax violation contains {"msg": "never"} if false"#});
    cluster.ready(&admin.apply(&updated).await.unwrap()).await;
    let verdict = async || {
        let answer = replicas[1].post("/validate/cluster-deny", review_of_bad_config_map("default").to_string()).await;
        answer.unwrap().parse::<Value>().unwrap()["response"].take()
    };
    wait("the first revision to admit", async || verdict().await["allowed"] == true).await;
    let rights = withdraw(admin, "second", "get", &["clusterwasmmodulechunks"]).await;
    push(admin, "misbehave").await;
    updated["spec"]["source"] = json!({"module": "misbehave"});
    cluster.ready(&admin.apply(&updated).await.unwrap()).await;
    wait("the revision that it cannot load to fail", async || verdict().await["allowed"] == false).await;
    restore(admin, "second", rights).await;
    admin.delete(API, "ClusterWasmPolicy", "updated").await.unwrap();

    let rights = withdraw(admin, "second", "watch", &["policywaivers"]).await;
    let is_lagging =
        async || replicas[1].get("/readyz").await.is_err_and(|refusal| refusal.message.contains("policywaivers"));
    wait("the second replica to turn unready", is_lagging).await;
    assert_eq!(gauge(replicas[1], "witgate_enforcing").await, Some(0.0));
    replicas[0].get("/readyz").await.unwrap();
    restore(admin, "second", rights).await;
    replicas[1].ready().await;
}

#[tokio::test]
async fn a_replica_that_is_called_but_cannot_reach_the_api_server_turns_unready() {
    let cluster = TestCluster::start(Setup::new().stopped()).await;
    let (relay, controller) = (Relay::start(&cluster).await, cluster.controller());
    controller.spawn_behind(&relay).await;
    cluster.serving().await;
    guard_config_maps(&cluster).await;
    assert_enforced(cluster.admin()).await;

    relay.cut();
    wait("the replica to turn unready", async || {
        submit(cluster.admin(), "bad").await.unwrap_err();
        controller.get("/readyz").await.is_err_and(|refusal| refusal.message.contains("does not answer it"))
    })
    .await;
    await_enforcing(&cluster, 0.0).await;
    relay.restore();
    controller.ready().await;
    await_enforcing(&cluster, 1.0).await;
}

async fn push(admin: &User, guest: &str) {
    let package = Package::new(&witgate_test_guests::bytes(guest)).unwrap();
    witgate_modules::push(&Store::new(admin.client(), Owner::Cluster), guest, &package, drop).await.unwrap();
}

/// The policy denies, and leaves its kinds to the module.
async fn apply_module_and_policy(admin: &User) -> Value {
    push(admin, "pinned-images").await;
    let spec = json!({"source": {"module": "pinned-images"}});
    admin
        .create(json!({"apiVersion": API, "kind": "ClusterWasmPolicy", "metadata": {"name": "pinned"}, "spec": spec}))
        .await
        .unwrap()
}

#[tokio::test]
async fn a_module_and_its_policy_are_taken_right_after_the_crds_are_installed_again() {
    let cluster = TestCluster::start(Setup::new()).await;
    let admin = cluster.admin();
    let all = admin.list("apiextensions.k8s.io/v1", "CustomResourceDefinition").await;
    let ours: Vec<_> = all
        .iter()
        .filter(|crd| crd["spec"]["group"] == "witgate.dev")
        .map(|crd| crd["metadata"]["name"].as_str().unwrap())
        .collect();
    admin.kubectl(["delete", "crd"].iter().chain(&ours)).await.success();
    // Long enough for a pause that doubles to outlast the upgrade.
    tokio::time::sleep(std::time::Duration::from_secs(15)).await;
    cluster.upgrade(json!({})).await.success();
    admin.kubectl(["wait", "--for=condition=Established", "crd"].iter().chain(&ours)).await.success();
    cluster.ready(&apply_module_and_policy(admin).await).await;
}

#[tokio::test]
async fn the_guard_refuses_nothing_for_what_a_broken_watch_has_missed() {
    let cluster = TestCluster::start(Setup::new().values(json!({"limits": {"namespace-policies": 1}}))).await;
    let (admin, tenant) = (cluster.admin(), cluster.tenant("counted").await);
    cluster.ready(&tenant.apply(policy("WasmPolicy", "first", "", &["Service"])).await.unwrap()).await;
    let rights = withdraw(admin, "witgate", "watch", &["wasmpolicies", "clusterwasmmodules"]).await;
    cluster.restart_api_server().await;
    cluster.serving().await;

    let second = policy("WasmPolicy", "second", "", &["Service"]);
    assert!(tenant.create(&second).await.unwrap_err().message.contains("namespace-policies"));
    tenant.delete(API, "WasmPolicy", "first").await.unwrap();
    let second = tenant.create(&second).await.unwrap();
    let pinned = apply_module_and_policy(admin).await;
    restore(admin, "witgate", rights).await;
    cluster.ready(&second).await;
    cluster.ready(&pinned).await;
}
