//! The API server prints a webhook's path when a call fails, so the password in that path is then replaced.

use std::time::Duration;

use serde_json::json;
use tokio::time::timeout;
use witgate_tests::{TestCluster, wait};

use crate::{availability::two_replicas, support::*};

const ENDLESS: &str = r#"package slow
violation contains {"msg": "never"} if {
  some a in numbers.range(1, 9999)
  some b in numbers.range(1, 9999)
  a * b == -1
}
"#;

async fn await_lapse(cluster: &TestCluster, password: &str) {
    let path = format!("/{password}/validate");
    for replica in cluster.replicas() {
        let is_refused = async || replica.post_to(&path, "{}").await.is_err_and(|refusal| refusal.code == 403);
        wait("the password to stop working", is_refused).await;
    }
}

#[tokio::test]
async fn a_password_that_was_printed_in_an_outage_stops_working_and_no_request_fails_for_that() {
    let cluster = two_replicas(json!({"shutdownDelaySeconds": 0})).await;
    let printed = cluster.controller().secret().await;
    for replica in cluster.replicas() {
        assert!(replica.stop().await.success());
    }
    let failure = submit(cluster.admin(), "good").await.unwrap_err();
    assert!(failure.message.contains(&printed), "{failure}");
    for replica in cluster.replicas() {
        replica.spawn().await;
    }
    cluster.serving().await;
    assert_eq!(under_load(&cluster, await_lapse(&cluster, &printed)).await, []);

    let (current, audit) = (cluster.controller().secret().await, cluster.audit());
    audit.settled(Duration::from_secs(6)).await;
    assert_eq!(cluster.controller().secret().await, current, "one outage leads to one replacement");
    assert!(cluster.replicas().all(|replica| !replica.log().contains(&printed) && !replica.log().contains(&current)));
}

#[tokio::test]
async fn a_cut_call_an_untrusted_certificate_and_a_killed_replica_each_replace_the_password() {
    let cluster = two_replicas(json!({})).await;
    let (admin, leader) = (cluster.admin(), wait("a lease holder", async || cluster.lease_holder().await).await);
    let follower = cluster.replicas().find(|replica| replica.name() != leader.name()).unwrap();
    let mut slow = policy("ClusterWasmPolicy", "slow", "", &["ConfigMap"]);
    slow["spec"]["source"]["rego"] = json!(ENDLESS);
    slow["spec"]["match"]["namespaces"] = json!(["slow"]);
    cluster.tenant_named("slow").await;
    cluster.ready(&admin.apply(slow).await.unwrap()).await;

    let first = leader.secret().await;
    let (path, review) = (format!("/{first}/validate/cluster-deny"), review_of_bad_config_map("slow").to_string());
    let cut_calls = wait("a call that is cut off to be noticed", async || {
        let _ = timeout(Duration::from_millis(150), follower.post_to(&path, review.clone())).await;
        leader.secret().await != first
    });
    assert_eq!(under_load(&cluster, cut_calls).await, []);

    let second = leader.secret().await;
    let wipe = json!([{"op": "remove", "path": "/webhooks/2/clientConfig/caBundle"}]).to_string();
    admin.kubectl(["patch", VALIDATING, "witgate", "--type=json", "-p", &wipe]).await.success();
    wait("the password to follow the repair", async || leader.secret().await != second).await;

    let third = leader.secret().await;
    follower.kill();
    wait("the silent replica to be noticed", async || leader.secret().await != third).await;
    assert_enforced(admin).await;
    let refusal = leader.post_to(&path, review).await.unwrap_err();
    assert_eq!(refusal.code, 403, "{refusal}");
}
