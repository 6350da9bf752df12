//! Whom the controller dials, and what a registry can do to others.

use std::time::Duration;

use witgate_test_guests::bytes;
use witgate_tests::{Access, Setup, Stub, TestCluster, wait};

use super::{pulling::give_secret, *};

#[tokio::test]
async fn by_default_nothing_is_pulled() {
    let (cluster, stub) = (TestCluster::shared().await, Stub::start(|_| Reply::NotFound).await);
    let tenant = cluster.tenant("no-registries").await;
    let source = json!({"oci": format!("{}/judge@{}", stub.host(), digest(b""))});
    refused(tenant.apply(denying("pulled", source.clone())).await, &["not among the registries", "`registries`"]);
    refused(tenant.apply(generating("made", source, "")).await, &["not among the registries"]);
    refused(
        tenant.apply(denying("tag", json!({"oci": format!("{}/judge:1", stub.host())}))).await,
        &["a tag can be moved"],
    );
    refused(tenant.apply(denying("stray", json!({"module": "a", "pullSecret": "b"}))).await, &["no effect without"]);
    assert_eq!(stub.requests(), []);
}

#[tokio::test]
async fn a_registry_leads_only_to_listed_hosts_and_credentials_stay_with_it() {
    let unlisted = Stub::start(|_| Reply::NotFound).await;
    let elsewhere = format!("http://{}/", unlisted.host());
    let served = Served::new(bytes("misbehave"), json!({"urls": [elsewhere]}));
    let artifact = served.clone();
    let storage = Stub::start(move |request| artifact.reply(request)).await;
    let (artifact, in_storage) = (served.clone(), format!("http://{}", storage.host()));
    let challenge = |value: String| Reply::Status(401, "www-authenticate", value);
    let stub = Stub::start(move |request| match request.path.split('/').collect::<Vec<_>>()[3..5] {
        ["realm", _] => challenge(format!(r#"Bearer realm="{elsewhere}""#)),
        ["storage-realm", _] => challenge(format!(r#"Bearer realm="{in_storage}""#)),
        _ if request.authorization.is_none() => challenge(r#"Basic realm="test""#.to_owned()),
        ["redirect", "blobs"] => Reply::Status(307, "location", elsewhere.clone()),
        ["foreign", "blobs"] => Reply::NotFound,
        [_, "blobs"] => Reply::Status(307, "location", format!("{in_storage}{}", request.path)),
        _ => artifact.reply(request),
    })
    .await;
    let (real, without_tls) = (Registry::start(Access::Token).await, Registry::start(Access::Open).await);
    let registries = json!([
        {"prefix": format!("{}/team", stub.host()), "plainHTTP": true, "storageHosts": [storage.host()]},
        {"prefix": real.host(), "plainHTTP": true, "authHosts": [real.token_service().host()]},
        {"prefix": without_tls.host()},
    ]);
    let cluster = TestCluster::start(Setup::new().values(json!({"registries": registries}))).await;
    let tenant = cluster.tenant("detours").await;
    let config = with(
        real.docker_config(Registry::PASSWORD),
        json!({"auths": {stub.host(): {"username": "a", "password": "b"}}}),
    );
    give_secret(&tenant, &config).await;
    let apply = async |name: &str, reference: String| {
        let policy = denying(name, json!({"oci": reference, "pullSecret": "registry"}));
        tenant.apply(with(policy, json!({"spec": {"serviceAccountName": "puller"}}))).await
    };
    let in_stub = |path: &str| served.at(&format!("{}/{path}", stub.host()));

    cluster.ready(&apply("stored", in_stub("team/stored")).await.unwrap()).await;
    assert!(
        matches!(&storage.requests()[..], [StubRequest { authorization: None, .. }, ..]),
        "{:?}",
        storage.requests()
    );
    cluster.ready(&apply("tokens", real.push("judge", &bytes("misbehave")).await).await.unwrap()).await;
    for (name, reason, fix) in [
        ("redirect", "RegistryNotAllowed", "storageHosts"),
        ("realm", "RegistryNotAllowed", "authHosts"),
        ("storage-realm", "RegistryNotAllowed", "authHosts"),
        ("foreign", "ModuleNotFound", "witgate push"),
    ] {
        let policy = apply(name, in_stub(&format!("team/{name}"))).await.unwrap();
        mentions(&cluster.not_ready(&policy, reason).await.to_string(), &[fix]);
    }
    for reference in
        [in_stub("team-b/stored"), in_stub("other/team"), served.at(&format!("{}/team/a", unlisted.host()))]
    {
        refused(apply("outside", reference).await, &["not among the registries"]);
    }
    let plain = denying("plain", json!({"oci": without_tls.push("judge", &bytes("misbehave")).await}));
    mentions(
        &cluster.not_ready(&tenant.apply(plain).await.unwrap(), "RegistryUnavailable").await.to_string(),
        &["plainHTTP"],
    );
    assert_eq!(unlisted.requests(), []);
    assert!(storage.requests().iter().all(|request| request.authorization.is_none()));
    assert!(stub.requests().iter().all(|request| request.path.starts_with("/v2/team/")));
}

#[tokio::test]
async fn a_silent_registry_delays_no_neighbour_and_not_readiness() {
    let served = Served::new(bytes("misbehave"), json!({}));
    let artifact = served.clone();
    let stub = Stub::start(
        move |request| if request.path.contains("silent") { Reply::Never } else { artifact.reply(request) },
    )
    .await;
    let values = json!({"registries": [{"prefix": stub.host(), "plainHTTP": true}], "shutdownDelaySeconds": 0});
    let cluster = TestCluster::start(Setup::new().values(values.clone())).await;
    let source = |name: &str| json!({"oci": served.at(&format!("{}/{name}", stub.host()))});
    // More of them than tenants may load at once.
    let stall = async |index| {
        let tenant = cluster.tenant("stalled").await;
        tenant.apply(denying("stalled", source(&format!("silent-{index}")))).await.unwrap()
    };
    let stalled = futures::future::join_all((0..9).map(stall)).await;
    let of_cluster = for_cluster(denying("stalled", source("silent")), &cluster.namespace("stalled").await);
    let everything = with(of_cluster.clone(), json!({"spec": {"match": null}}));
    refused(cluster.admin().apply(everything).await, &["spec.source.oci", "would refuse every kind"]);
    let of_cluster = cluster.admin().apply(of_cluster).await.unwrap();

    let neighbour = cluster.tenant("quick").await;
    let before = stub.requests().len();
    cluster.controller().stop().await;
    cluster.controller().start().await;
    cluster.serving().await;
    wait("all to wait for the registry", async || stub.requests().len() >= before + 10).await;
    enforce(&cluster, &neighbour, denying("quick", source("quick"))).await;
    refused(probe(&neighbour, json!({})).await, &["quick is in force"]);
    let answered = stub.requests().iter().filter(|request| request.path.contains("quick")).count();
    assert!(
        (2..=4).contains(&answered) && stub.requests().len() == before + 10 + answered,
        "no silent pull has ended yet"
    );

    cluster.upgrade(with(values, json!({"limits": {"pull-time": "300ms"}}))).await.success();
    cluster.controller().stop().await;
    cluster.controller().start().await;
    for policy in [&stalled[0], &of_cluster] {
        cluster.not_ready(policy, "pull-time limit of 300ms").await;
    }
    cluster.audited().await;
    let audit = cluster.audit().settled(Duration::from_secs(1)).await;
    let before = stub.requests().len();
    wait("retries", async || stub.requests().len() >= before + 10).await;
    assert_eq!(audit.writes_after_outage(), [], "the same failure is not reported again");
}
