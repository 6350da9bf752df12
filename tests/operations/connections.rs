//! Reaching the API server through proxies and with the certificates that kubectl takes, and saying why not.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use witgate_tests::{Collector, ForwardProxy, Output, Relay, Setup, TestCluster, run, text, wait, witgate_binary};

use crate::support::*;

const CLUSTER: &str = "/clusters/0/cluster";
const AUTHORITY: &str = "certificate-authority-data";

/// The administrator's, with `fields` in its cluster.
fn kubeconfig(cluster: &TestCluster, fields: Value) -> Value {
    edited(&std::fs::read_to_string(cluster.admin().kubeconfig()).unwrap(), fields)
}

fn edited(kubeconfig: &str, fields: Value) -> Value {
    let mut config: Value = serde_json::from_str(kubeconfig).unwrap();
    config.pointer_mut(CLUSTER).unwrap().as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    config
}

fn setting(cluster: &TestCluster, field: &str) -> String {
    text(&kubeconfig(cluster, json!({})), &format!("{CLUSTER}/{field}")).to_owned()
}

fn port(cluster: &TestCluster) -> String {
    setting(cluster, "server").rsplit(':').next().unwrap().to_owned()
}

/// `line` is `kubectl` or `witgate`, and its arguments.
async fn call(cluster: &TestCluster, line: &str, config: &Value, variables: &[(&str, &str)]) -> Output {
    let (program, arguments) = line.split_once(' ').unwrap();
    let mut command = cluster.admin().command(if program == "witgate" { witgate_binary() } else { program.into() });
    command.args(arguments.split(' ')).env("KUBECONFIG", cluster.file("kubeconfig", config.to_string()));
    run(command.env_remove("NO_PROXY").env_remove("no_proxy").envs(variables.iter().copied())).await
}

const KUBECTL: &str = "kubectl get wasmpolicies -n kube-public";
const STATUS: &str = "witgate status -n kube-public";

#[track_caller]
fn assert_says(said: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| said.contains(part)), "expected {parts:?} in: {said}");
    assert!(!["hidden", "ServiceError", "client error"].iter().any(|part| said.contains(part)), "{said}");
}

#[tokio::test]
async fn a_verb_goes_through_a_proxy_whenever_kubectl_does() {
    let (cluster, proxy) = (TestCluster::shared().await, ForwardProxy::start("http").await);
    let (url, port) = (proxy.url(), port(&cluster));
    let (host, with_port) = (ForwardProxy::HOST, format!("{}:{port}", ForwardProxy::HOST));
    let named = "api.witgate.test";
    for (server, proxy_url, variables, is_proxied) in [
        (host, "", [("HTTPS_PROXY", url.as_str()), ("NO_PROXY", "")], true),
        (host, "", [("https_proxy", url.trim_start_matches("http://")), ("NO_PROXY", "10.0.0.0/8,0.0.0.0:1,")], true),
        (named, "", [("HTTPS_PROXY", &url), ("NO_PROXY", ".api.witgate.test,gate.test,witgate.test:1")], true),
        (host, "", [("HTTPS_PROXY", &url), ("NO_PROXY", "example.com, 0.0.0.0/8")], false),
        (host, "", [("HTTPS_PROXY", &url), ("no_proxy", &with_port)], false),
        (host, "", [("HTTP_PROXY", &url), ("ALL_PROXY", &url)], false),
        ("127.0.0.1", "", [("HTTPS_PROXY", &url), ("NO_PROXY", "")], false),
        ("127.0.0.1", url.as_str(), [("HTTPS_PROXY", &url), ("NO_PROXY", "*")], true),
    ] {
        let server = format!("{server}:{port}");
        let fields =
            json!({"server": format!("https://{server}"), "tls-server-name": "127.0.0.1", "proxy-url": proxy_url});
        for line in [KUBECTL, STATUS] {
            call(&cluster, line, &kubeconfig(&cluster, fields.clone()), &variables).await.success();
            let expected = Vec::from_iter(is_proxied.then(|| server.clone()));
            assert_eq!(proxy.take_targets(), expected, "{line} to {server} with {variables:?}");
        }
    }
}

#[tokio::test]
async fn a_proxy_may_speak_http_https_or_socks_and_its_refusal_is_explained() {
    let cluster = TestCluster::shared().await;
    for scheme in ["http", "https", "socks5"] {
        let proxy = ForwardProxy::start(scheme).await;
        let mut authorities = BASE64_STANDARD.decode(setting(&cluster, AUTHORITY)).unwrap();
        authorities.extend(proxy.ca().bytes());
        let through =
            |url| kubeconfig(&cluster, json!({"proxy-url": url, AUTHORITY: BASE64_STANDARD.encode(&authorities)}));
        let (right, wrong) = (through(proxy.url()), through(proxy.url().replace("word", "guess")));
        for line in [KUBECTL, STATUS] {
            call(&cluster, line, &right, &[]).await.success();
            assert_eq!(proxy.take_targets(), [format!("127.0.0.1:{}", port(&cluster))], "{line} by {scheme}");
        }
        let refused = call(&cluster, STATUS, &wrong, &[]).await.failure();
        assert_says(&refused, &["does not pass the connection on", "correct the kubeconfig's proxy-url"]);
        drop(proxy);
        let absent = call(&cluster, STATUS, &right, &[]).await.failure();
        assert_says(&absent, &["cannot connect to the proxy 127.0.0.1:", "Connection refused"]);
    }
}

#[tokio::test]
async fn the_controller_reaches_the_api_server_and_its_collector_through_a_proxy() {
    let (collector, proxy) = (Collector::start().await, ForwardProxy::start("http").await);
    let endpoint = collector.url().replace("127.0.0.1", ForwardProxy::HOST);
    let values =
        json!({"log": {"otlpEndpoint": endpoint}, "env": {"HTTPS_PROXY": proxy.url(), "HTTP_PROXY": proxy.url()}});
    let cluster = TestCluster::start(Setup::new().values(values).stopped()).await;
    let server = format!("{}:{}", ForwardProxy::HOST, port(&cluster));
    let fields = json!({"server": format!("https://{server}")});
    cluster.controller().spawn_with_kubeconfig(|file| edited(file, fields).to_string()).await;
    cluster.serving().await;
    guard_config_maps(&cluster).await;
    assert_enforced(cluster.admin()).await;
    wait("a span", async || !collector.spans().is_empty()).await;
    let targets = proxy.take_targets();
    assert!(targets.contains(&server) && targets.contains(&endpoint.replace("http://", "")), "{targets:?}");
}

#[tokio::test]
async fn a_verb_takes_the_certificates_that_kubectl_takes() {
    let cluster = TestCluster::shared().await;
    let (name, certificate) = cluster.self_signed_server();
    let self_signed =
        kubeconfig(&cluster, json!({"tls-server-name": name, AUTHORITY: BASE64_STANDARD.encode(certificate)}));
    let unchecked =
        kubeconfig(&cluster, json!({"tls-server-name": name, AUTHORITY: null, "insecure-skip-tls-verify": true}));
    let as_user = |user| {
        let mut config = kubeconfig(&cluster, json!({}));
        config["users"][0]["user"] = user;
        config
    };
    let (certificate, key) = cluster.version_1_admin();
    let files = json!({"client-certificate": cluster.file("crt", certificate), "client-key": cluster.file("key", key)});
    let admin = kubeconfig(&cluster, json!({}));
    let [certificate, key] = ["certificate", "key"].map(|part| {
        let data = text(&admin, &format!("/users/0/user/client-{part}-data"));
        String::from_utf8(BASE64_STANDARD.decode(data).unwrap()).unwrap()
    });
    let (version, status) =
        ("client.authentication.k8s.io/v1", json!({"clientCertificateData": certificate, "clientKeyData": key}));
    let answer =
        cluster.file("answer", json!({"apiVersion": version, "kind": "ExecCredential", "status": status}).to_string());
    let plugin =
        json!({"exec": {"apiVersion": version, "command": "cat", "args": [answer], "interactiveMode": "Never"}});
    for config in [self_signed, unchecked, as_user(files), as_user(plugin)] {
        for line in [KUBECTL, STATUS] {
            call(&cluster, line, &config, &[]).await.success();
        }
    }
}

#[tokio::test]
async fn each_verb_says_why_the_api_server_does_not_answer() {
    let cluster = TestCluster::shared().await;
    let (name, certificate) = cluster.self_signed_server();
    let untrusted = kubeconfig(&cluster, json!({AUTHORITY: BASE64_STANDARD.encode(certificate)}));
    let push = format!("push {} --name pushed", witgate_test_guests::path("misbehave").display());
    let export = format!("export {}", cluster.file("export", "").with_extension("d").display());
    for verb in ["status", "status -A", "diff", "decisions", "replay 1", "migrate check", &export, &push] {
        let said = call(&cluster, &format!("witgate {verb}"), &untrusted, &[]).await.failure();
        assert_says(&said, &["the API server at 127.0.0.1:", "UnknownIssuer", "certificate-authority"]);
        assert_eq!(said.matches("UnknownIssuer").count(), 1, "{said}");
    }
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for (fields, parts) in [
        (json!({"tls-server-name": name}), ["UnknownIssuer", "certificate-authority"]),
        (json!({"tls-server-name": "other.test"}), ["not valid for name", "tls-server-name"]),
        (json!({"server": format!("https://{closed}")}), ["Connection refused", "check that it is running"]),
    ] {
        assert_says(&call(&cluster, STATUS, &kubeconfig(&cluster, fields), &[]).await.failure(), &parts);
    }
}

#[tokio::test]
async fn a_replica_that_cannot_reach_or_trust_the_api_server_says_why_twice_a_minute() {
    let cluster = TestCluster::start(Setup::new().replicas(2).stopped()).await;
    let (relay, replicas) = (Relay::start(&cluster).await, Vec::from_iter(cluster.replicas()));
    relay.cut();
    replicas[0].spawn_behind(&relay).await;
    let stranger = json!({AUTHORITY: BASE64_STANDARD.encode(cluster.self_signed_server().1)});
    replicas[1].spawn_with_kubeconfig(|file| edited(file, stranger).to_string()).await;

    let reminders = |log: &str| -> Vec<String> {
        log.lines().filter(|line| line.contains("reachability")).map(str::to_owned).collect()
    };
    let has_reminded = async || Some(replicas[1].log()).filter(|log| reminders(log).len() >= 2);
    let log = wait("a second warning", has_reminded).await;
    assert!(log.lines().count() <= 12 && reminders(&log).len() == 2, "{log}");
    assert_says(&reminders(&log)[1], &["the API server at 127.0.0.1:", "UnknownIssuer", "certificate-authority"]);

    let log = replicas[0].log();
    assert!(log.lines().count() <= 12, "{log}");
    assert_says(&reminders(&log)[0], &["nothing came within", "check that it is running"]);
    relay.restore();
    replicas[0].ready().await;
    assert_says(&replicas[0].log(), &["the API server answers again"]);
}

#[tokio::test]
async fn port_forward_reaches_probes_and_metrics_but_no_webhook() {
    let cluster = TestCluster::start(Setup::new()).await;
    let (controller, review) = (cluster.controller(), review_of_bad_config_map("default").to_string());
    guard_config_maps(&cluster).await;
    assert_eq!(controller.forward("GET", "/readyz", "").await.unwrap(), "ok\n");
    assert!(controller.forward("GET", "/metrics", "").await.unwrap().contains("\nwitgate_leader 1"));

    assert!(controller.post("/validate/cluster-deny", review.as_str()).await.unwrap().contains(DENIAL));
    for path in [&format!("/{}/validate/cluster-deny", controller.secret().await), "/decisions/replica"] {
        let refusal = controller.forward("POST", path, &review).await.unwrap_err();
        assert!(refusal.code == 403 && refusal.message.contains("serves only /readyz"), "{refusal}");
    }

    // Under hostNetwork, something else may have the port on the node's 127.0.0.1.
    controller.kill();
    let _taken = std::net::TcpListener::bind(("127.0.0.1", controller.address().port())).unwrap();
    controller.start().await;
    assert!(controller.log().contains("cannot listen on 127.0.0.1"));
}
