//! `source.oci` in a cluster: rights, outages and restarts.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use witgate_test_guests::bytes;
use witgate_tests::{Access, NAMESPACE, Setup, Stub, TestCluster, User, items, run, text, wait, witgate_binary};

use super::*;

fn secret(config: &Value) -> Value {
    let (kind, data) = ("kubernetes.io/dockerconfigjson", json!({".dockerconfigjson": config.to_string()}));
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "registry"}, "type": kind, "stringData": data})
}

/// The Secret `registry`, and the ServiceAccount `puller` that may read it.
pub(super) async fn give_secret(tenant: &User, config: &Value) {
    tenant.apply(secret(config)).await.unwrap();
    reader(tenant, "puller", &["secrets", "namespaces"]).await;
}

fn as_account(manifest: Value, account: &str) -> Value {
    with(manifest, json!({"spec": {"serviceAccountName": account}}))
}

fn allowing(registry: &Registry) -> Value {
    json!({"registries": [{"prefix": registry.host(), "ca": registry.ca()}], "shutdownDelaySeconds": 0})
}

#[tokio::test]
async fn a_private_artifact_reaches_only_those_whose_account_may_read_the_secret() {
    let registry = Registry::start(Access::Password).await;
    let values = with(allowing(&registry), json!({"limits": {"namespace-storage": "1Mi"}}));
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let (owner, other) = (cluster.tenant("owner").await, cluster.tenant("other").await);
    let reference = registry.push("judge:1", &bytes("misbehave")).await;
    let source = json!({"oci": reference, "pullSecret": "registry"});
    let private = as_account(denying("private", source.clone()), "puller");
    let login = format!(
        "--docker-server={} --docker-username={} --docker-password={}",
        registry.host(),
        Registry::USER,
        Registry::PASSWORD
    );
    for made in [
        &format!("secret docker-registry registry {login}"),
        "serviceaccount puller",
        "role puller --verb=get --resource=secrets --resource-name=registry",
        &format!("rolebinding puller --role=puller --serviceaccount={}:puller", owner.namespace()),
    ] {
        owner.kubectl(["create"].into_iter().chain(made.split(' '))).await.success();
    }
    let audit = cluster.audit();
    let policy = enforce(&cluster, &owner, private.clone()).await;
    assert_eq!(policy["status"]["active"]["digest"], digest(&bytes("misbehave")));
    refused(probe(&owner, json!({})).await, &["private is in force"]);
    let reads: Vec<_> =
        audit.entries().into_iter().filter(|entry| entry.resource == "secrets" && entry.name == "registry").collect();
    let account = format!("system:serviceaccount:{}:puller", owner.namespace());
    assert!(!reads.is_empty() && reads.iter().all(|read| read.impersonated.as_ref() == Some(&account)), "{reads:?}");

    // An export holds the component itself, and so needs neither the registry nor its password.
    let (exported, judged) =
        (tempfile::tempdir().unwrap(), cluster.file("map.json", config_map("a", json!({})).to_string()));
    let [exported, judged] = [exported.path(), &judged].map(|path| path.to_str().unwrap());
    owner.witgate(["export", exported]).await.success();
    assert!(owner.witgate(["test", "-f", exported, "-f", judged]).await.stdout.contains("private is in force"));

    let denied = async |user: &User, manifest: Value, cause: &str| {
        let condition = cluster.not_ready(&user.apply(manifest).await.unwrap(), cause).await;
        assert_eq!(condition["reason"], "PullDenied");
    };
    denied(&other, denying("anonymous", json!({"oci": reference})), "spec.source.pullSecret").await;
    denied(&owner, denying("no-account", source.clone()), "set spec.serviceAccountName").await;
    denied(&owner, as_account(denying("no-right", source.clone()), "default"), "is forbidden to the ServiceAccount")
        .await;
    reader(&other, "puller", &["secrets"]).await;
    denied(&other, private.clone(), "does not exist in").await;
    other.apply(secret(&registry.docker_config("mistaken"))).await.unwrap();
    denied(&other, private.clone(), "refuses access with these credentials").await;
    refused(probe(&other, json!({})).await, &["[private] the policy is not loaded"]);
    assert_eq!(other.list(API, "WasmModuleChunk").await, [] as [Value; 0]);
    other.apply(secret(&registry.docker_config(Registry::PASSWORD))).await.unwrap();
    cluster.ready(&other.get(API, "WasmPolicy", "private").await.unwrap()).await;

    let author = cluster.user("author", owner.namespace()).await;
    let rules = json!([{"apiGroups": ["witgate.dev"], "resources": ["wasmpolicies"], "verbs": ["create"]}]);
    grant(&owner, "author", json!({"kind": "User", "name": "author"}), rules).await;
    refused(
        author.create(as_account(denying("borrowed", source), "puller")).await,
        &["must be allowed to impersonate"],
    );

    let large = registry.push("judge:2", &with_note(&bytes("misbehave"), &noise(2 << 20, 1))).await;
    let too_large = owner.apply(with(private, json!({"spec": {"source": {"oci": large}}}))).await.unwrap();
    mentions(
        &cluster.not_ready(&too_large, "NamespaceFull").await.to_string(),
        &["namespace-storage", "stays in force"],
    );
    assert!(!cluster.controller().log().contains(Registry::PASSWORD));
}

#[tokio::test]
async fn a_component_that_is_too_large_is_not_asked_for_again() {
    static IS_UP: AtomicBool = AtomicBool::new(false);
    let served = Served::new(Vec::new(), json!({"size": 1 << 30}));
    let artifact = served.clone();
    let stub = Stub::start(move |request| match request.path.contains("/large/") && IS_UP.load(Ordering::Relaxed) {
        true => artifact.reply(request),
        false => Reply::Status(503, "retry-after", "1".to_owned()),
    })
    .await;
    let values = json!({"registries": [{"prefix": stub.host(), "plainHTTP": true}]});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let tenant = cluster.tenant("hopeless").await;
    let apply = async |name: &str| {
        tenant.apply(denying(name, json!({"oci": served.at(&format!("{}/{name}", stub.host()))}))).await.unwrap()
    };
    let asked = |name: &str| stub.requests().iter().filter(|request| request.path.contains(name)).count();
    let large = apply("large").await;
    IS_UP.store(true, Ordering::Relaxed);
    cluster.not_ready(&large, "module-size").await;
    let before = asked("/large/");
    apply("absent").await;
    wait("another pull to be retried", async || asked("/absent/") >= 5).await;
    assert_eq!(asked("/large/"), before);
}

#[tokio::test]
async fn large_components_pass_through_disk_and_take_turns() {
    let registry = Registry::start(Access::Open).await;
    let values = json!({"registries": [{"prefix": registry.host(), "plainHTTP": true}]});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let component = with_note(&bytes("misbehave"), &noise(8 << 20, 1));
    let source = json!({"oci": registry.push("large", &component).await});
    let pull = async |_| enforce(&cluster, &cluster.tenant("large").await, denying("large", source.clone())).await;
    for policy in futures::future::join_all((0..3).map(pull)).await {
        assert_eq!(policy["status"]["active"]["digest"], digest(&component));
    }
}

#[tokio::test]
async fn an_outage_and_new_replicas_leave_the_last_good_revisions_in_force() {
    let registry = Registry::start(Access::Password).await;
    let cluster = TestCluster::start(Setup::new().values(allowing(&registry)).replicas(2)).await;
    let (tenant, ruled) = (cluster.tenant("outage").await, cluster.tenant("ruled").await);
    let pushed = async |name, component: Vec<u8>| json!({"oci": registry.push(name, &component).await, "pullSecret": "registry"});
    let (first, maker) =
        (pushed("judge:1", bytes("misbehave")).await, pushed("maker:1", bytes("misbehave-template")).await);
    let second = pushed("judge:2", with_note(&bytes("misbehave"), b"second")).await;
    let next_maker = pushed("maker:2", with_note(&bytes("misbehave-template"), b"second")).await;
    let config = registry.docker_config(Registry::PASSWORD);
    give_secret(&tenant, &config).await;
    cluster.admin().within(NAMESPACE).apply(secret(&config)).await.unwrap();
    let rules =
        json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list", "watch", "create", "patch"]}]);
    grant(
        &tenant,
        "maker",
        json!({"kind": "ServiceAccount", "name": "puller", "namespace": tenant.namespace()}),
        rules,
    )
    .await;

    let on_probes = json!({"spec": {"serviceAccountName": "puller", "match": {"name": "probe"}}});
    let policy = |source: &Value| with(denying("own", source.clone()), on_probes.clone());
    let template = |source: &Value, text| as_account(generating("made", source.clone(), text), "puller");
    let only_ruled = json!({"labelSelector": {"matchLabels": {"kubernetes.io/metadata.name": ruled.namespace()}}});
    let for_all = json!({"kind": "ClusterWasmTemplate", "spec": {"forEach": only_ruled}});
    let tenant_policy = enforce(&cluster, &tenant, policy(&first)).await;
    enforce(&cluster, &tenant, template(&maker, "first")).await;
    enforce(&cluster, cluster.admin(), with(generating("made", maker.clone(), "for all"), for_all)).await;
    let of_cluster = with(denying("platform", first.clone()), json!({"spec": {"match": {"name": "probe"}}}));
    enforce(&cluster, cluster.admin(), for_cluster(of_cluster, ruled.namespace())).await;
    assert_eq!(ruled.get("v1", "ConfigMap", "made").await.unwrap()["data"]["text"], "for all");
    let all_say = async |user: &User, words: &str| {
        let review = admission_review(&config_map("probe", json!({})), user.namespace()).to_string();
        for replica in cluster.replicas() {
            let denies =
                async || replica.post("/validate", review.clone()).await.is_ok_and(|answer| answer.contains(words));
            wait(words, denies).await;
        }
    };
    let all_enforce = async || {
        all_say(&tenant, "own is in force").await;
        all_say(&ruled, "platform is in force").await;
    };
    let restart = async || {
        for replica in cluster.replicas() {
            replica.stop().await;
            replica.wipe_volumes();
        }
        for replica in cluster.replicas() {
            replica.spawn().await;
        }
        cluster.serving().await;
    };
    all_enforce().await;

    registry.stop();
    cluster.audited().await;
    let audit = cluster.audit().settled(Duration::from_secs(1)).await;
    restart().await;
    all_enforce().await;
    audit.settled(Duration::from_secs(3)).await;
    // The Events are for the denials above.
    let writes: Vec<_> = audit.writes_after_outage().into_iter().filter(|write| write.resource != "events").collect();
    assert_eq!(writes, [], "a restart needs no registry, and changes no status");
    enforce(&cluster, &tenant, template(&maker, "second")).await;
    mentions(&tenant.witgate(["diff"]).await.success(), &["Nothing would change"]);

    let (updated, updated_template) =
        (tenant.apply(policy(&second)).await.unwrap(), tenant.apply(template(&next_maker, "third")).await.unwrap());
    mentions(
        &cluster.not_ready(&updated, "RegistryUnavailable").await.to_string(),
        &["cannot be reached", "stays in force"],
    );
    cluster.not_ready(&updated_template, "cannot be reached").await;
    let newcomer = cluster.tenant("newcomer").await;
    newcomer.apply(denying("new", json!({"oci": first["oci"]}))).await.unwrap();
    all_say(&newcomer, "cannot be reached").await;
    restart().await;
    all_enforce().await;
    all_say(&newcomer, "cannot be reached").await;
    assert_eq!(tenant.refresh(&tenant_policy).await.unwrap()["status"]["active"], tenant_policy["status"]["active"]);
    tenant.delete("v1", "ConfigMap", "made").await.unwrap();
    assert_eq!(
        wait("the repair", async || tenant.get("v1", "ConfigMap", "made").await).await["data"]["text"],
        "second"
    );

    registry.resume().await;
    registry.write("next.yaml", template(&next_maker, "from a file").to_string());
    let mut diff = registry.command(witgate_binary());
    let diff = run(diff.args(["diff", "-f", "next.yaml"]).env("KUBECONFIG", tenant.kubeconfig())).await;
    mentions(&diff.success(), &["~ update", "from a file"]);
    let active = cluster.ready(&updated).await["status"]["active"].take();
    assert_ne!(active["digest"], tenant_policy["status"]["active"]["digest"]);
    cluster.ready(&updated_template).await;
    assert_eq!(tenant.get("v1", "ConfigMap", "made").await.unwrap()["data"]["text"], "third");

    let chunk = text(items(&active["module"]["chunks"]).next().unwrap(), "");
    tenant.delete(API, "WasmModuleChunk", chunk).await.unwrap();
    wait("the lost chunk to be pulled again", async || tenant.get(API, "WasmModuleChunk", chunk).await).await;
}
