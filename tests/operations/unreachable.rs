//! `witgate status -A` where the API server cannot call the webhook.

use std::net::IpAddr;

use serde_json::json;
use tokio::net::TcpListener;
use witgate_tests::{NAMESPACE, Setup, TestCluster, wait};

/// The text of a run that fails for `reason`.
async fn diagnosis(cluster: &TestCluster, reason: &str) -> String {
    let output = wait(reason, async || {
        let output = cluster.admin().witgate(["status", "-A"]).await;
        if output.stdout.contains(reason) { Ok(output) } else { Err(output) }
    })
    .await;
    assert_eq!(output.code, Some(1));
    assert!(!output.stdout.contains("https://"), "the URL holds the password: {}", output.stdout);
    output.stdout
}

#[tokio::test]
async fn status_names_the_values_to_try_when_ready_replicas_cannot_be_called() {
    let mut values = json!({"webhook": {"timeoutSeconds": 2}});
    let cluster = TestCluster::start(Setup::new().values(values.clone()).stopped()).await;
    let (admin, controller) = (cluster.admin(), cluster.controller());
    assert!(diagnosis(&cluster, "NoReadyReplica").await.contains("kubectl get pods -n witgate-system"));

    // As behind a firewall, the call is neither answered nor refused.
    let elsewhere = IpAddr::from([127, 96, 0, 9]);
    let silent = TcpListener::bind((elsewhere, controller.address().port())).await.unwrap();
    cluster.move_service(elsewhere).await;
    controller.start().await;
    let (said, port) = (diagnosis(&cluster, "Unreachable").await, format!("port {}", controller.address().port()));
    for words in [&port, "`port`", "`hostNetwork=true`", "deadline exceeded"] {
        assert!(said.contains(words), "{said}");
    }
    assert!(!said.contains("networkPolicy") && !said.contains(&controller.secret().await), "{said}");

    drop(silent);
    values["hostNetwork"] = json!(true);
    values["networkPolicy"] = json!({"enabled": true, "from": [{"ipBlock": {"cidr": "127.1.0.0/16"}}]});
    cluster.upgrade(values).await.success();
    let said = diagnosis(&cluster, "connection refused").await;
    assert!(said.contains("`networkPolicy.from`") && !said.contains("hostNetwork"), "{said}");

    // As `helm test` does, while the Service has no route yet.
    assert_eq!(admin.witgate(["status", "--controller", "--wait=1"]).await.code, Some(1));
    let waiting = admin.witgate(["status", "--controller", "--wait=60"]);
    let mended = async {
        diagnosis(&cluster, "connection refused").await;
        cluster.move_service(controller.address().ip()).await;
    };
    tokio::join!(waiting, mended).0.success();
    cluster.serving().await;
    let well = admin.witgate(["status", "-A"]).await;
    assert_eq!((well.stderr.as_str(), well.stdout.as_str(), well.code), ("", "0 of 0 ready.\n", Some(0)));
    assert!(admin.list("witgate.dev/v1alpha1", "ClusterWasmPolicy").await.is_empty());

    // Someone who may only read is told what went unchecked.
    let (reader, account) = (cluster.user("reader", NAMESPACE).await, "--user=reader");
    admin.kubectl(["create", "clusterrolebinding", "reader", "--clusterrole=witgate-reader", account]).await.success();
    let unchecked = wait("the right to read", async || {
        let output = reader.witgate(["status", "-A"]).await;
        if output.code == Some(0) { Ok(output) } else { Err(output) }
    });
    assert!(unchecked.await.stderr.contains("cannot check that the API server reaches the webhook"));
}
