//! Guests and namespaces within their limits, and past them.

use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_modules::{Package, Store};
use witgate_test_guests::bytes;
use witgate_tests::{Setup, TestCluster, User, wait};

use crate::support::*;

/// Each mode, an amount that is within the limits, and what is named without one.
const EXCESSES: [(&str, Option<usize>, &str); 12] = [
    ("spin", Some(1_000_000), "call-time limit"),
    ("sleep", None, "call-time limit"),
    ("grow", Some(16), "memory limit"),
    ("recurse", Some(100), "stack limit"),
    ("recurse-wide", Some(10), "the policy "),
    ("flood-output", None, "output limit"),
    ("flood-log", Some(100), "log limit"),
    ("endless-lookups", Some(5), "lookup-rounds limit"),
    ("many-lookups", Some(20), "lookups limit"),
    ("trap", None, "the policy crashed"),
    ("exit", None, "the policy crashed"),
    ("fail", None, "the policy failed: misbehaving on request"),
];

const ENDLESS_REGO: &str = r#"package endless
violation[{"msg": "never"}] {
  input.review.object.metadata.labels.case == "rego"
  all := numbers.range(1, 3000)
  all[_] + all[_] + all[_] < 0
}"#;

/// A policy that judges only ConfigMaps with the label `case: NAME`.
fn case(name: &str, parameters: Value) -> Value {
    let selector = json!({"labelSelector": {"matchLabels": {"case": name}}});
    with(misbehaving(name, parameters), json!({"spec": {"match": selector, "serviceAccountName": "reader"}}))
}

async fn message_of(tenant: &User, case: &str) -> Value {
    let message = refused(probe(tenant, json!({"case": case})).await, &["denied the request"]);
    serde_json::from_str(message.split_once(&format!("[{case}] ")).expect("its message").1).expect("JSON")
}

#[tokio::test]
async fn each_excess_fails_alone_with_its_limit_named_and_leaves_no_memory_behind() {
    let cluster =
        TestCluster::start(Setup::new().values(json!({"limits": {"call-time": "250ms", "memory": "48Mi"}}))).await;
    let tenant = tenant_with(&cluster, "excess", "misbehave").await;
    reader(&tenant, "reader", &["configmaps"]).await;
    let mut policies = vec![rego("rego", ENDLESS_REGO), rego("steady", NO_BAD_LABEL), misbehaving("tame", json!({}))];
    for (mode, within, _) in EXCESSES {
        policies.push(case(mode, json!({"mode": mode})));
        policies.extend(within.map(|amount| case(&format!("some-{mode}"), json!({"mode": mode, "amount": amount}))));
    }
    let applied = futures::future::try_join_all(policies.into_iter().map(|policy| tenant.apply(policy))).await.unwrap();
    for policy in &applied {
        cluster.ready(policy).await;
    }
    for (mode, ..) in EXCESSES.iter().filter(|(_, within, _)| within.is_some()) {
        probe(&tenant, json!({"case": format!("some-{mode}")})).await.unwrap();
    }

    let level = cluster.controller().usage().memory;
    for (mode, _, named) in EXCESSES.into_iter().chain([("rego", None, "call-time limit")]) {
        let answer = probe(&tenant, json!({"case": mode, "bad": "still-judged"})).await;
        let message = refused(answer, &[&format!("[{mode}] the policy "), named, "[steady] still-judged"]);
        assert_eq!(message.lines().filter(|line| line.contains("] the policy")).count(), 1, "{message}");
    }
    probe(&tenant, json!({})).await.unwrap();
    let usage = || cluster.controller().usage();
    assert!(usage().peak_memory > level + (32 << 20), "the guest did fill its memory");
    wait("memory to return to its level", async || {
        if usage().memory < level + (16 << 20) { Ok(()) } else { Err(format!("{level}, then {:?}", usage())) }
    })
    .await;
}

#[tokio::test]
async fn tenants_at_their_limits_together_stay_within_a_bound_and_slow_modules_hold_up_no_quick_one() {
    const TENANTS: u64 = 16;
    const MEMORY: u64 = 64 << 20;
    let limits = json!({"memory": MEMORY, "call-time": "10s", "request-time": "1m"});
    let cluster =
        TestCluster::start(Setup::new().values(json!({"limits": limits, "webhook": {"timeoutSeconds": 30}}))).await;
    let hog = async |_| {
        let tenant = tenant_with(&cluster, "hog", "misbehave").await;
        enforce(&cluster, &tenant, case("grow", json!({"mode": "grow"}))).await;
        tenant
    };
    let hogs = futures::future::join_all((0..TENANTS).map(hog)).await;
    let level = cluster.controller().usage().peak_memory;
    for answer in futures::future::join_all(hogs.iter().map(|hog| probe(hog, json!({"case": "grow"})))).await {
        refused(answer, &["memory limit of 64Mi"]);
    }
    // Four are large at once, and the others have an eighth.
    let (grown, bound) = (cluster.controller().usage().peak_memory - level, 4 * MEMORY + TENANTS * MEMORY / 8);
    assert!(grown < bound, "{grown} bytes");

    let mut slow = Vec::new();
    for (hog, functions) in hogs.iter().zip(300..304) {
        slow.push(upload(hog, "slow", &slow_to_compile(&bytes("misbehave"), functions)).await);
    }
    cluster.ready(&upload(&hogs[4], "quick", &with_note(&bytes("misbehave"), b"quick")).await).await;
    for module in &slow {
        assert_eq!(cluster.admin().refresh(module).await.unwrap()["status"]["conditions"], Value::Null);
    }
}

#[tokio::test]
async fn a_failure_follows_the_policys_action_and_reaches_its_status() {
    let cluster = TestCluster::shared().await;
    let tenant = tenant_with(&cluster, "action", "misbehave").await;
    let failing =
        |action: &str| with(misbehaving(action, json!({"mode": "grow"})), json!({"spec": {"action": action}}));
    let warning = enforce(&cluster, &tenant, failing("warn")).await;
    enforce(&cluster, &tenant, failing("dryrun")).await;

    let output = tenant.kubectl(["create", "configmap", "admitted"]).await;
    mentions(&output.stderr, &["Warning: [warn] the policy exceeded the memory limit"]);
    assert!(!output.stderr.contains("[dryrun]"), "{}", output.stderr);
    output.success();
    let failure =
        async || tenant.refresh(&warning).await?["status"]["lastFailure"]["message"].as_str().map(str::to_owned);
    mentions(&wait("the failure in the status", failure).await, &["memory limit"]);
}

#[tokio::test]
async fn a_guest_has_a_fresh_instance_and_no_way_out() {
    let cluster = TestCluster::shared().await;
    let tenant = tenant_with(&cluster, "sealed", "misbehave").await;
    for mode in ["report", "probe", "nap"] {
        enforce(&cluster, &tenant, case(mode, json!({"mode": mode}))).await;
    }
    for _ in 0..3 {
        assert_eq!(message_of(&tenant, "report").await["calls"], 1);
    }
    let found = message_of(&tenant, "probe").await;
    assert_eq!([&found["environment"], &found["arguments"], &found["directories"]], [&json!([]); 3]);
    assert!(found["network"].as_array().unwrap().iter().all(Value::is_string), "each attempt fails: {found}");
    probe(&tenant, json!({"case": "nap"})).await.unwrap();
}

#[tokio::test]
async fn a_namespace_keeps_to_its_share_and_unused_chunks_are_collected() {
    let limits = json!({"namespace-policies": 3, "namespace-storage": "1Mi", "lookup-size": "64Ki", "compile-time": "4s", "namespace-code": "8Mi"});
    let cluster =
        TestCluster::start(Setup::new().values(json!({"limits": limits, "extraArgs": ["--chunk-grace=3s"]}))).await;
    let (tenant, neighbour) = (cluster.tenant("full").await, tenant_with(&cluster, "roomy", "misbehave").await);

    let at_once = (0..12).map(|index| tenant.create(rego(&format!("policy-{index}"), NO_BAD_LABEL)));
    let (admitted, others): (Vec<_>, Vec<_>) =
        futures::future::join_all(at_once).await.into_iter().partition(Result::is_ok);
    assert_eq!(admitted.len(), 3);
    others.into_iter().for_each(|answer| drop(refused(answer, &["namespace-policies limit of 3"])));
    for policy in admitted {
        tenant.delete(API, "WasmPolicy", policy.unwrap()["metadata"]["name"].as_str().unwrap()).await.unwrap();
    }

    // The policy keeps its revision in force after the module is gone.
    upload(&tenant, "misbehave", &bytes("misbehave")).await;
    let policy = enforce(&cluster, &tenant, misbehaving("keeper", json!({"mode": "deny"}))).await;
    tenant.delete(API, "WasmModule", "misbehave").await.unwrap();
    let store = Store::new(tenant.client(), Owner::Tenant(tenant.namespace().to_owned()));
    let too_much = witgate_modules::push(&store, "large", &Package::new(&noise(2 << 20, 2)).unwrap(), drop).await;
    mentions(&too_much.unwrap_err().to_string(), &["namespace-storage limit of 1Mi"]);

    let chunks = async |user: &User| user.list(API, "WasmModuleChunk").await.len();
    let in_force = policy["status"]["active"]["module"]["chunks"].as_array().unwrap().len();
    wait("the failed upload to be collected", async || chunks(&tenant).await == in_force).await;

    let slow = upload(&neighbour, "slow", &slow_to_compile(&bytes("misbehave"), 400)).await;
    cluster.not_ready(&slow, "compile-time limit of 4s").await;
    let inflated = upload(&neighbour, "inflated", &with_data(&bytes("misbehave"), 10 << 20)).await;
    cluster.not_ready(&inflated, "namespace-code limit of 8Mi").await;

    reader(&neighbour, "reader", &["configmaps"]).await;
    neighbour
        .create(with(config_map("large", json!({})), json!({"data": {"text": "x".repeat(100_000)}})))
        .await
        .unwrap();
    let queries = json!([{"apiVersion": "v1", "kind": "ConfigMap"}]);
    enforce(&cluster, &neighbour, case("greedy", json!({"mode": "lookup", "queries": queries}))).await;
    refused(probe(&neighbour, json!({"case": "greedy"})).await, &["lookup-size limit of 64Ki"]);

    assert_eq!(chunks(&tenant).await, in_force, "chunks in force outlast several collections");
    tenant.delete(API, "WasmPolicy", "keeper").await.unwrap();
    wait("the last chunks to be collected", async || chunks(&tenant).await == 0).await;
    cluster.ready(&neighbour.get(API, "WasmModule", "misbehave").await.unwrap()).await;
}
