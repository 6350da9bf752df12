//! Registries with self-signed certificates, behind proxies, and with older pull secrets.

use witgate_test_guests::bytes;
use witgate_tests::{Access, ForwardProxy, Setup, TestCluster, run, witgate_binary};

use super::*;

#[tokio::test]
async fn a_push_reaches_a_self_signed_registry_through_any_proxy_unless_no_proxy_names_it() {
    let registry = Registry::start(Access::SelfSigned).await;
    let host = registry.host().replace("127.0.0.1", ForwardProxy::HOST);
    let login = &registry.docker_config(Registry::PASSWORD)["auths"][registry.host()];
    registry.write("config.json", json!({"auths": {&host: login}}).to_string());
    registry.write("pushed.wasm", bytes("misbehave"));
    registry.write("registry.pem", registry.ca());
    for scheme in ["http", "https", "socks5"] {
        let proxy = ForwardProxy::start(scheme).await;
        registry.write("ca.pem", proxy.ca());
        let push = async |flags: &[&str], no_proxy: &str| {
            let mut command = registry.command(witgate_binary());
            command.args(["push", "pushed.wasm", &format!("oci://{host}/judge")]).args(flags);
            run(command.env("HTTPS_PROXY", proxy.url()).env("NO_PROXY", no_proxy)).await
        };
        push(&["--ca-file=registry.pem"], &host).await.success();
        assert_eq!(proxy.take_targets(), [""; 0]);
        push(&["--ca-file=registry.pem"], "0.0.0.0:1").await.success();
        assert_eq!(proxy.take_targets(), [host.as_str()], "{scheme}");
        mentions(&push(&[], &host).await.failure(), &["UnknownIssuer", "SSL_CERT_FILE"]);
    }
}

#[tokio::test]
async fn the_controller_pulls_from_a_self_signed_registry_through_a_proxy_with_a_dockercfg_secret() {
    let (registry, proxy) = (Registry::start(Access::SelfSigned).await, ForwardProxy::start("http").await);
    let reference = registry.push("judge:1", &bytes("misbehave")).await.replace("127.0.0.1", ForwardProxy::HOST);
    let host = registry.host().replace("127.0.0.1", ForwardProxy::HOST);
    let values = json!({"registries": [{"prefix": host, "ca": registry.ca()}], "env": {"HTTPS_PROXY": proxy.url()}});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let tenant = cluster.tenant("old-secret").await;
    let logins = json!({&host: {"username": Registry::USER, "password": Registry::PASSWORD, "email": "a@example.com"}});
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "registry"},
        "type": "kubernetes.io/dockercfg",
        "stringData": {".dockercfg": logins.to_string()},
    });
    tenant.apply(secret).await.unwrap();
    reader(&tenant, "puller", &["secrets"]).await;
    let policy = denying("private", json!({"oci": reference, "pullSecret": "registry"}));
    enforce(&cluster, &tenant, with(policy, json!({"spec": {"serviceAccountName": "puller"}}))).await;
    refused(probe(&tenant, json!({})).await, &["private is in force"]);
    assert_eq!(proxy.take_targets(), [host]);
}
