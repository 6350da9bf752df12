//! Providers, on loopback.

use std::sync::{Arc, Mutex};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use witgate_tests::{ForwardProxy, JsonServer, NAMESPACE, Setup, TestCluster, items, text, wait};

use crate::{mutators::assign, support::*};

type Asked = Arc<Mutex<Vec<Value>>>;

/// Answers each key in upper case, but fails on `unknown`. Only the path `/fickle` is not idempotent.
async fn uppercase_provider() -> (JsonServer, Asked) {
    let asked = Asked::default();
    let log = asked.clone();
    let server = JsonServer::start(move |path, request| {
        log.lock().unwrap().push(request["request"]["keys"].clone());
        let item = |key: &Value| match key.as_str().unwrap() {
            "unknown" => json!({"key": key, "error": "never heard of it"}),
            known => json!({"key": key, "value": known.to_uppercase()}),
        };
        let items: Value = items(&request["request"]["keys"]).map(item).collect();
        json!({"kind": "ProviderResponse", "response": {"idempotent": path != "/fickle", "items": items}})
    });
    (server.await, asked)
}

fn provider(name: &str, url: String, ca_bundle: String) -> Value {
    let spec = json!({"url": url, "timeout": 30, "caBundle": ca_bundle});
    object("externaldata.gatekeeper.sh/v1beta1", "Provider", name, spec)
}

const ASK: &str = r#"violation[{"msg": sprintf("%v %v %v %v", [a.status_code, a.responses, a.errors, a.system_error])}] {
  labels := input.review.object.metadata.labels
  a := external_data({"provider": labels.provider, "keys": split(labels.keys, ".")})
}"#;

#[tokio::test]
async fn a_cluster_policy_gets_the_providers_answer_and_a_tenants_does_not() {
    let cluster = TestCluster::shared().await;
    let (tenant, ((server, asked), (stranger, _))) =
        (cluster.tenant("external").await, (uppercase_provider().await, uppercase_provider().await));
    enforce(&cluster, &provider("shouter", server.url("ask"), server.ca_bundle())).await;
    enforce(&cluster, &provider("impostor", server.url("ask"), stranger.ca_bundle())).await;
    enforce(&cluster, &template("External", ASK)).await;
    enforce(&cluster, &constraint("External", "asks", &[tenant.namespace()])).await;
    let labels = |provider, keys| json!({"provider": provider, "keys": keys});

    let expected = r#"[asks] 200 [["a", "A"]] [["unknown", "never heard of it"]] "#;
    assert_eq!(denial(&tenant, labels("shouter", "a.unknown")).await, expected);
    assert_says(&denial(&tenant, labels("shouter", "a.b.unknown")).await, &[r#"[["a", "A"], ["b", "B"]]"#]);
    assert_says(&denial(&tenant, labels("impostor", "c")).await, &["500 [] []", "certificate"]);
    assert_says(&denial(&tenant, labels("absent", "c")).await, &["400 [] []", "there is no Provider absent"]);

    let nosy = cluster.tenant("nosy").await;
    let matches = json!({"kinds": [{"apiGroups": [""], "kinds": ["ConfigMap"]}]});
    let spec = json!({"source": {"rego": format!("package test\n{ASK}")}, "match": matches});
    cluster.ready(&nosy.apply(object("witgate.dev/v1alpha1", "WasmPolicy", "asks", spec)).await.unwrap()).await;
    assert_says(&denial(&nosy, labels("shouter", "d")).await, &["only a cluster policy may ask for external data"]);
    // A value is remembered, and an error is not.
    assert_eq!(*asked.lock().unwrap(), [json!(["a", "unknown"]), json!(["b", "unknown"])]);
}

#[tokio::test]
async fn a_mutator_writes_what_its_provider_says_or_follows_its_failure_policy() {
    let cluster = TestCluster::shared().await;
    let (tenant, (server, _)) = (cluster.tenant("provided").await, uppercase_provider().await);
    for name in ["steady", "fickle"] {
        enforce(&cluster, &provider(name, server.url(name), server.ca_bundle())).await;
    }
    for (key, external) in [
        ("fail", json!({"provider": "steady"})),
        ("ignore", json!({"provider": "steady", "failurePolicy": "Ignore"})),
        ("default", json!({"provider": "fickle", "failurePolicy": "UseDefault", "default": "plain"})),
        ("user", json!({"provider": "steady", "dataSource": "Username"})),
    ] {
        let location = format!("data.{key}");
        enforce(
            &cluster,
            &assign(&format!("provided-{key}"), tenant.namespace(), &location, json!({"externalData": external})),
        )
        .await;
    }
    let with_data =
        |fail| with(config_map(json!({})), "data", json!({"fail": fail, "ignore": "unknown", "default": "b"}));
    let refusal = tenant.create(with_data("unknown")).await.unwrap_err();
    assert_says(&refusal.message, &["[provided-fail]", "provider steady: never heard of it"]);
    let stored = tenant.create(with_data("a")).await.unwrap();
    let values = ["fail", "ignore", "default", "user"].map(|key| text(&stored["data"], &format!("/{key}")));
    assert_eq!(values, ["A", "unknown", "plain", &tenant.name().to_uppercase()]);
}

#[tokio::test]
async fn a_self_signed_provider_behind_a_proxy_knows_witgate_by_its_certificate() {
    let proxy = ForwardProxy::start("socks5").await;
    let cluster = TestCluster::start(Setup::new().values(json!({"env": {"HTTPS_PROXY": proxy.url()}}))).await;
    let (tenant, home) = (cluster.tenant("mutual").await, cluster.admin().within(NAMESPACE));
    let authority = async || {
        let secret = wait("the Secret", async || home.get("v1", "Secret", "witgate-tls").await).await;
        BASE64_STANDARD.decode(text(&secret, "/data/ca.crt")).unwrap()
    };
    let host = async |name: &str, clients: &[u8]| {
        let answer = json!({"response": {"items": [{"key": "a", "value": "known"}]}});
        let server = JsonServer::start_mutual(clients, move |_, _| answer.clone()).await;
        let url = server.url("ask").replace("127.0.0.1", ForwardProxy::HOST);
        enforce(&cluster, &provider(name, url, server.ca_bundle())).await;
        server
    };
    let hears = async |provider: &str, part: &str| {
        let labels = json!({"provider": provider, "keys": "a"});
        let said = async || Some(denial(&tenant, labels.clone()).await).filter(|said| !said.contains(part));
        wait(part, async || said().await.map_or(Ok(()), Err)).await;
    };
    let _servers = [host("ratify", &authority().await).await, host("wary", proxy.ca().as_bytes()).await];
    enforce(&cluster, &template("External", ASK)).await;
    enforce(&cluster, &constraint("External", "asks", &[tenant.namespace()])).await;
    hears("ratify", r#"200 [["a", "known"]]"#).await;
    hears("wary", "CertificateRequired; have it trust the ca.crt of witgate's Secret witgate-tls").await;
    assert_eq!(proxy.take_targets().len(), 2);

    home.delete("v1", "Secret", "witgate-tls").await.unwrap();
    let _renewed = host("renewed", &authority().await).await;
    hears("renewed", r#"200 [["a", "known"]]"#).await;
}
