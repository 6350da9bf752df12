//! What a replica knows is current soon after the API server returns.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde_json::json;
use witgate_tests::{Relay, Setup, TestCluster, User, wait, wait_up_to};

use crate::support::*;

/// Long enough for a pause that doubles to exceed `RECOVERY`.
const OUTAGE: Duration = Duration::from_secs(30);
/// Several times what recovery takes, for the sake of a busy machine.
const RECOVERY: Duration = Duration::from_secs(12);

/// Two tenants whose bad ConfigMaps are admitted: one for want of a label, and one under a waiver.
async fn exempt_tenants(cluster: &TestCluster) -> [User; 2] {
    let (admin, unlabelled, waived) =
        (cluster.admin(), cluster.tenant("unlabelled").await, cluster.tenant("waived").await);
    label(cluster, &waived).await;
    let mut strict = policy("ClusterWasmPolicy", "strict", "", &["ConfigMap"]);
    strict["spec"]["match"]["namespaceSelector"] = json!({"matchLabels": {"strict": "yes"}});
    cluster.ready(&admin.apply(strict).await.unwrap()).await;
    let expires = format!("{:.0}", jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1));
    let spec = json!({"policies": [{"name": "strict"}], "namespaces": [waived.namespace()], "expires": expires});
    let waiver =
        json!({"apiVersion": "witgate.dev/v1alpha1", "kind": "PolicyWaiver", "metadata": {"name": "w"}, "spec": spec});
    cluster.ready(&admin.apply(waiver).await.unwrap()).await;
    for tenant in [&unlabelled, &waived] {
        submit(tenant, "bad").await.unwrap();
    }
    [unlabelled, waived]
}

async fn label(cluster: &TestCluster, tenant: &User) {
    let labels = json!({"metadata": {"labels": {"strict": "yes"}}});
    cluster.admin().patch("v1", "Namespace", tenant.namespace(), labels).await.unwrap();
}

/// Ends both exemptions and adds a policy that needs a new rule.
async fn assert_recovery(cluster: &TestCluster, [unlabelled, waived]: &[User; 2]) {
    let (admin, returned) = (cluster.admin(), Instant::now());
    label(cluster, unlabelled).await;
    admin.delete("witgate.dev/v1alpha1", "PolicyWaiver", "w").await.unwrap();
    let secrets = admin.apply(policy("ClusterWasmPolicy", "secrets", "", &["Secret"])).await.unwrap();
    for (user, kind) in [(unlabelled, "ConfigMap"), (waived, "ConfigMap"), (admin, "Secret")] {
        let is_denied = async || {
            let answer = user.dry_run().create(object("v1", kind, "bad")).await;
            answer.is_err_and(|refusal| refusal.message.contains(DENIAL))
        };
        wait_up_to(RECOVERY.saturating_sub(returned.elapsed()), &format!("a bad {kind} to be denied"), is_denied).await;
    }
    cluster.ready(&secrets).await;
    eprintln!("all was current {:?} after the API server's return", returned.elapsed());
}

#[tokio::test]
async fn a_replica_is_current_soon_after_a_long_outage_and_logs_its_cause_for_all_watches_at_once() {
    let cluster = TestCluster::start(Setup::new()).await;
    let tenants = exempt_tenants(&cluster).await;
    cluster.kill_api_server();
    tokio::time::sleep(OUTAGE).await;
    cluster.start_api_server().await;
    assert_recovery(&cluster, &tenants).await;

    let log = cluster.controller().log();
    assert!(log.lines().count() < 60 && !log.contains("policywaivers"), "{log}");
    let about_it: Vec<_> = log.lines().filter(|line| line.contains("reachability")).collect();
    let [away, .., back] = about_it[..] else { panic!("{log}") };
    assert!(away.contains("no answer from the API server") && about_it.len() <= 6, "{log}");
    assert!(log.contains("Connection refused") && back.contains("the API server answers again"), "{log}");
}

#[tokio::test]
async fn a_replica_gives_up_connections_that_hang() {
    let cluster = TestCluster::start(Setup::new().stopped()).await;
    let (relay, controller) = (Relay::start(&cluster).await, cluster.controller());
    controller.spawn_behind(&relay).await;
    cluster.serving().await;
    let tenants = exempt_tenants(&cluster).await;
    relay.cut();
    wait("the holder to step down", async || controller.log().contains("lost the lease")).await;
    relay.restore();
    assert_recovery(&cluster, &tenants).await;
}

#[tokio::test]
async fn a_replica_has_one_watch_of_its_own_for_each_kind() {
    let cluster = TestCluster::start(Setup::new()).await;
    guard_config_maps(&cluster).await;
    let quota = generate_quota(&cluster).await;
    assert_repaired(&cluster, &quota).await;
    cluster.audit().settled(Duration::from_secs(2)).await;

    let metrics = cluster.admin().get_text("/metrics").await.unwrap();
    let mut open = BTreeMap::<_, u32>::new();
    for line in
        metrics.lines().filter(|line| line.starts_with("apiserver_longrunning_requests{") && line.contains("WATCH"))
    {
        let resource = line.split_once(",resource=\"").unwrap().1.split('"').next().unwrap();
        *open.entry(resource).or_default() += line.rsplit(' ').next().unwrap().parse::<u32>().unwrap();
    }
    // The controller manager has one of each too, and the API server one of each built-in kind.
    for (resource, most) in
        [("wasmpolicies", 2), ("wasmtemplates", 2), ("wasmmodules", 2), ("customresourcedefinitions", 3)]
    {
        assert!((1..=most).contains(&open[resource]), "{resource}: {open:?}");
    }
}
