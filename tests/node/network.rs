//! Who can reach a replica, and whom a replica can reach.

use std::process::Stdio;

use serde_json::json;
use tokio::{net::UdpSocket, process::Command};
use witgate_tests::{CURL_IMAGE, NAMESPACE, Node, run, text, wait};

use crate::{install_with_policy, on_node, support::*};

/// Has a Pod in `namespace` call a webhook, with its password, and gives the answer.
async fn call_from_pod(node: &Node, namespace: &str) -> String {
    let service = node.cluster().admin().within(NAMESPACE).get("v1", "Service", "witgate").await.unwrap();
    let entry = entry(node.cluster(), "cluster-deny").await;
    let url = format!("https://{}{}", text(&service, "/spec/clusterIP"), text(&entry, "/clientConfig/service/path"));
    let review = review_of_bad_config_map("default").to_string();
    // It waits for input that never comes.
    let idle = json!({"image": CURL_IMAGE, "args": ["--config", "-"], "stdin": true});
    let name = node.start_pod(namespace, idle, json!({}), &["Running"]).await;
    let call = ["exec", "--namespace", namespace, &name, "--", "/curl", "--insecure", "--json", &review, &url];
    node.cluster().admin().kubectl(call).await.success()
}

async fn assert_only_the_control_plane_may_call(node: &Node) {
    let tenant = node.cluster().namespace("caller").await;
    // That is where the agents of a control plane's tunnel run.
    let answer = call_from_pod(node, "kube-system").await;
    assert!(answer.contains(DENIAL), "{answer}");
    let answer = call_from_pod(node, &tenant).await;
    assert!(answer.contains(&format!("is a Pod in the namespace {tenant}")), "{answer}");
    assert_enforced(node.cluster().admin()).await;
}

async fn assert_port_forwards(node: &Node) {
    let mut kubectl = node.cluster().admin().command("kubectl");
    kubectl.args(["port-forward", "service/witgate", "9443:443", "--address=127.0.0.1", "--namespace", NAMESPACE]);
    let _forwarding = kubectl.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    wait("the forwarded port to answer", async || {
        let answer = run(Command::new("curl").args(["--insecure", "--fail", "https://127.0.0.1:9443/readyz"])).await;
        if answer.code == Some(0) { Ok(()) } else { Err(answer.stderr) }
    })
    .await;
}

/// Runs the image with only a name for the API server, which a name server here resolves to the Service's address.
async fn assert_resolves_names(node: &Node) {
    let admin = node.cluster().admin();
    let service = admin.get("v1", "Service", "kubernetes").await.unwrap();
    let address: std::net::Ipv4Addr = text(&service, "/spec/clusterIP").parse().unwrap();
    let socket = UdpSocket::bind((node.address(), 53)).await.unwrap();
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query).await {
            let mut reply = query[..length].to_vec();
            let asks_for_ipv4 = reply.ends_with(&[0, 1, 0, 1]);
            // The flags of a response, and its number of answers.
            (reply[2], reply[3], reply[7]) = (0x81, 0x80, asks_for_ipv4.into());
            if asks_for_ipv4 {
                reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4].into_iter().chain(address.octets()));
            }
            socket.send_to(&reply, client).await.unwrap();
        }
    });
    let image = node.replicas().await[0]["spec"]["containers"][0]["image"].clone();
    let host = json!({"name": "KUBERNETES_SERVICE_HOST", "value": "kubernetes.default.svc"});
    let container = json!({"image": image, "args": ["status", "--controller"], "env": [host]});
    let spec =
        json!({"serviceAccountName": "witgate", "dnsPolicy": "None", "dnsConfig": {"nameservers": [node.address()]}});
    let name = node.start_pod(NAMESPACE, container, spec, &["Succeeded", "Failed"]).await;
    let log = admin.kubectl(["logs", &name, "--namespace", NAMESPACE]).await.success();
    assert!(log.contains("1 of 1 ready"), "{log}");
}

/// Drops what is sent to the replicas' port, except by the kubelet's probes, as a control plane's firewall does.
async fn assert_diagnoses_a_firewall(node: &Node) {
    let nft = async |command: &str| run(Command::new("nft").arg(command)).await.success();
    let service = node.cluster().admin().within(NAMESPACE).get("v1", "Service", "witgate").await.unwrap();
    let rule =
        format!("ct original ip daddr {} meta l4proto tcp reject with tcp reset", text(&service, "/spec/clusterIP"));
    nft(&format!("table ip firewall {{ chain output {{ type filter hook output priority 0; {rule}; }}; }}")).await;
    let status = node.cluster().admin().witgate(["status", "-A"]).await;
    assert!(status.code == Some(1) && status.stdout.contains("hostNetwork"), "{status:?}");
    let test = node.cluster().helm(&["test", "witgate", "--logs"]).await;
    assert!(test.code == Some(1) && test.stdout.contains("hostNetwork"), "{test:?}");
    nft("delete table ip firewall").await;
    node.cluster().helm(&["test", "witgate"]).await.success();
}

#[test]
fn a_workload_that_knows_the_password_is_refused_while_operators_get_through() {
    on_node(async |node| {
        install_with_policy(&node, &[]).await;
        assert_port_forwards(&node).await;
        assert_resolves_names(&node).await;
        assert_only_the_control_plane_may_call(&node).await;
        assert_diagnoses_a_firewall(&node).await;
    });
}

#[test]
fn on_the_hosts_network_it_serves_upgrades_and_refuses_workloads() {
    on_node(async |node| {
        // The one node has the port once.
        install_with_policy(&node, &["hostNetwork=true", "replicas=1"]).await;
        assert_eq!(node.settled(1).await[0]["status"]["podIP"], node.address().to_string());
        assert_port_forwards(&node).await;
        assert_only_the_control_plane_may_call(&node).await;

        node.install(&[]).await.success();
        assert!(node.settled(2).await.iter().all(|pod| pod["spec"]["hostNetwork"].is_null()));
        assert_enforced(node.cluster().admin()).await;
    });
}
