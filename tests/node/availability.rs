//! Pods come and go behind kube-proxy while requests keep arriving.

use serde_json::Value;
use tokio::process::Command;
use witgate_tests::{NAMESPACE, Node, run, text, wait};

use crate::{install_with_policy, on_node, support::*};

/// Ends a replica's process at once, and waits until the kubelet has seen that.
async fn crash(node: &Node, pod: &Value) {
    run(Command::new("sh").args(["-c", r#"kill -KILL "$1""#, "sh", &node.process_of(pod).await])).await.success();
    let restarts = |pod: &Value| pod["status"]["containerStatuses"][0]["restartCount"].as_u64();
    wait("the container to restart", async || {
        node.cluster().admin().refresh(pod).await.filter(|now| restarts(now) > restarts(pod))
    })
    .await;
}

async fn delete_at_once(node: &Node, pod: &Value) {
    let arguments = ["delete", "pod", text(pod, "/metadata/name"), "--force", "--grace-period=0", "-n", NAMESPACE];
    node.cluster().admin().kubectl(arguments).await.success();
}

#[test]
fn a_rolling_upgrade_and_a_killed_pod_fail_no_request() {
    on_node(async |node| {
        let cluster = node.cluster();
        install_with_policy(&node, &[]).await;
        let quota = generate_quota(cluster).await;
        let before = node.settled(2).await;

        let upgrade = async {
            node.install(&["podAnnotations.revision=second"]).await.success();
            let uids: Vec<_> = node.settled(2).await.iter().map(|pod| pod["metadata"]["uid"].clone()).collect();
            assert!(before.iter().all(|pod| !uids.contains(&pod["metadata"]["uid"])));
        };
        assert_eq!(under_load(cluster, upgrade).await, []);

        // One of the two holds the lease.
        for pod in node.settled(2).await {
            let kill = async {
                delete_at_once(&node, &pod).await;
                node.settled(2).await;
            };
            assert_eq!(under_load(cluster, kill).await, []);
        }
        assert_eq!(cluster.admin().refresh(&quota).await.unwrap()["metadata"]["uid"], quota["metadata"]["uid"]);
        assert_repaired(cluster, &quota).await;
    });
}

/// Calls to a crashed replica fail until the Service has dropped it, so only wrong answers count here.
#[test]
fn crashes_and_the_loss_of_all_replicas_admit_nothing_bad_and_heal_by_themselves() {
    on_node(async |node| {
        let cluster = node.cluster();
        // Such a policy also matches what Kubernetes needs to bring the replicas back.
        install_with_policy(&node, &[]).await;
        cluster.ready(&cluster.admin().apply(policy("ClusterWasmPolicy", "all", "*", &["*"])).await.unwrap()).await;
        let quota = generate_quota(cluster).await;

        let losses = async {
            crash(&node, &node.settled(2).await[0]).await;
            node.settled(2).await;
            let scale = async |count| {
                cluster.admin().kubectl(["scale", "deployment/witgate", count, "-n", NAMESPACE]).await.success();
            };
            scale("--replicas=0").await;
            wait("all replicas to be gone", async || node.replicas().await.is_empty()).await;
            let refusal = submit(cluster.admin(), "good").await.unwrap_err();
            assert!(refusal.message.contains("failed calling webhook"), "{refusal}");
            scale("--replicas=2").await;
            node.settled(2).await;
        };
        for failure in under_load(cluster, losses).await {
            assert!(failure.message.contains("failed calling webhook"), "{failure}");
        }
        assert_enforced(cluster.admin()).await;
        assert_repaired(cluster, &quota).await;
    });
}
