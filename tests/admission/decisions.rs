//! How a tenant learns what its policies did.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_sandbox::package::stored_digest;
use witgate_test_guests::{bytes, path};
use witgate_tests::{NAMESPACE, Setup, TestCluster, User, wait};

use crate::support::*;

pub(crate) async fn decisions(user: &User) -> Vec<Value> {
    let listed = user.witgate(["decisions", "-n", user.namespace(), "-o=json"]).await.json();
    listed.as_array().expect("an array").clone()
}

async fn decision_of(user: &User, policy: &str) -> Value {
    let all = decisions(user).await;
    all.iter()
        .rfind(|decision| decision["policy"]["name"] == policy)
        .unwrap_or_else(|| panic!("none of {policy}: {all:?}"))
        .clone()
}

fn id(decision: &Value) -> &str {
    decision["id"].as_str().expect("an id")
}

async fn notes(user: &User) -> Vec<String> {
    let events = user.list("v1", "Event").await;
    events
        .iter()
        .map(|event| format!("{} {} {}", event["involvedObject"]["name"], event["reason"], event["message"]))
        .collect()
}

#[tokio::test]
async fn a_tenant_reads_its_denials_warnings_and_log_lines() {
    let cluster = TestCluster::shared().await;
    let tenant = tenant_with(&cluster, "debugs", "misbehave").await;
    enforce(&cluster, &tenant, rego("labels", NO_BAD_LABEL)).await;
    enforce(&cluster, &tenant, misbehaving("chatty", json!({"log": "hello \u{1b}[2J"}))).await;
    enforce(&cluster, &tenant, with(misbehaving("wary", json!({"mode": "deny"})), json!({"spec": {"action": "warn"}})))
        .await;
    refused(tenant.create(config_map("web", json!({"bad": "label"}))).await, &["[labels]"]);

    let request = format!("CREATE ConfigMap {}/web by {}", tenant.namespace(), tenant.name());
    let text = async || tenant.witgate(["decisions"]).await.success();
    let text =
        wait("both webhooks' decisions", async || Some(text().await).filter(|text| text.contains("warned"))).await;
    mentions(&text, &["denied", "/labels", &request, "\n    label\n", "allowed", r"log: hello \u{1b}[2J"]);
    assert_eq!(tenant.list(API, "DecisionQuery").await, [] as [Value; 0]);
    wait("an Event", async || {
        notes(&tenant).await.iter().any(|note| note.contains(r#""labels" "Denied""#) && note.ends_with("/web: label\""))
    })
    .await;
}

#[tokio::test]
async fn a_module_built_from_source_is_enforced_and_replayed_under_the_digest_that_push_prints() {
    let (cluster, dir) = (TestCluster::shared().await, tempfile::tempdir().unwrap());
    let tenant = cluster.tenant("built").await;
    let build_and_push = async |name: &str, rego: &str| {
        let source = dir.path().join(name).with_extension("rego");
        std::fs::write(&source, rego).unwrap();
        tenant
            .witgate(["build", source.to_str().unwrap(), "--kind=ConfigMap", "--summary=No bad label"])
            .await
            .success();
        let file = source.with_extension("wasm");
        (tenant.witgate(["push", file.to_str().unwrap()]).await, stored_digest(&std::fs::read(file).unwrap()))
    };
    let (pushed, digest) = build_and_push("labels", NO_BAD_LABEL).await;
    mentions(&pushed.success(), &[&digest]);
    assert_eq!(tenant.get(API, "WasmModule", "labels").await.unwrap()["status"]["summary"], "No bad label");
    let policy =
        enforce(&cluster, &tenant, object("WasmPolicy", "labels", json!({"source": {"module": "labels"}}))).await;
    assert_eq!(policy["status"]["active"]["digest"], digest);
    assert_eq!(policy["status"]["active"]["kinds"][0]["kinds"], json!(["ConfigMap"]));

    tenant.create(config_map("good", json!({}))).await.unwrap();
    refused(tenant.create(config_map("web", json!({"bad": "label"}))).await, &["[labels] label"]);
    let decision = decision_of(&tenant, "labels").await;
    mentions(&tenant.witgate(["replay", id(&decision)]).await.success(), &["replayed: denied", "is the same"]);

    let (nosy, _) =
        build_and_push("nosy", "package p\nviolation contains {\"msg\": \"x\"} if data.inventory.cluster").await;
    mentions(&nosy.failure(), &["only a cluster policy may read data.inventory"]);
}

#[tokio::test]
async fn a_replay_comes_to_the_same_verdict_after_the_cluster_has_changed() {
    let cluster = TestCluster::shared().await;
    let tenant = tenant_with(&cluster, "replays", "misbehave").await;
    reader(&tenant, "reader", &["configmaps"]).await;
    tenant.create(config_map("fleeting", json!({}))).await.unwrap();
    let looking = |name, queries: Value| {
        with(
            misbehaving(name, json!({"mode": "lookup", "queries": queries})),
            json!({"spec": {"serviceAccountName": "reader"}}),
        )
    };
    let policies = [
        rego("inline", NO_BAD_LABEL),
        misbehaving("random", json!({"mode": "report"})),
        misbehaving("greedy", json!({"mode": "grow"})),
        looking(
            "looking",
            json!([{"apiVersion": "v1", "kind": "ConfigMap"}, {"apiVersion": "v1", "kind": "ConfigMap", "name": "absent"}]),
        ),
        looking("forbidden", json!([{"apiVersion": "v1", "kind": "Pod"}])),
    ];
    for policy in &policies {
        enforce(&cluster, &tenant, policy.clone()).await;
    }
    refused(probe(&tenant, json!({"bad": "label"})).await, &["fleeting"]);
    tenant.delete("v1", "ConfigMap", "fleeting").await.unwrap();
    upload(&tenant, "misbehave", &bytes("pinned-images")).await;

    let recorded = decisions(&tenant).await;
    assert_eq!(recorded.len(), policies.len());
    for decision in &recorded {
        mentions(
            &tenant.witgate(["replay", id(decision)]).await.success(),
            &["replayed: denied", "The verdict is the same."],
        );
    }
    let inline = decision_of(&tenant, "inline").await;
    let other = tenant.witgate(["replay", id(&inline), "--module", path("misbehave").to_str().unwrap()]).await;
    assert_eq!(other.code, Some(1));
    mentions(&other.stdout, &["recorded: denied", "replayed: allowed", "The verdict differs."]);
    mentions(&tenant.witgate(["replay", "000000"]).await.failure(), &["there is no decision"]);
}

#[tokio::test]
async fn a_replay_refuses_a_patch_that_dodged_a_cluster_policy() {
    let cluster = TestCluster::shared().await;
    let tenant = tenant_with(&cluster, "dodged", "misbehave-mutator").await;
    let selected = json!({"spec": {"match": {"labelSelector": {"matchLabels": {"tier": "public"}}}}});
    enforce(&cluster, cluster.admin(), for_cluster(with(rego("labels", NO_BAD_LABEL), selected), tenant.namespace()))
        .await;
    let patch = json!([{"op": "remove", "path": "/metadata/labels/tier"}]);
    enforce(&cluster, &tenant, misbehaving("dodger", json!({"patch": patch}))).await;
    refused(probe(&tenant, json!({"tier": "public"})).await, &["out of the match"]);

    let replayed = tenant.witgate(["replay", id(&decision_of(&tenant, "dodger").await)]).await.success();
    mentions(&replayed, &["replayed: denied", "out of the match of ClusterWasmPolicy", "The verdict is the same."]);
}

#[tokio::test]
async fn nobody_reads_a_namespaces_decisions_without_the_right() {
    let cluster = TestCluster::shared().await;
    let (tenant, neighbour) = (cluster.tenant("watched").await, cluster.tenant("curious").await);
    enforce(&cluster, &tenant, rego("labels", NO_BAD_LABEL)).await;
    refused(probe(&tenant, json!({"bad": "private"})).await, &["private"]);
    let decision = decision_of(&tenant, "labels").await;

    assert_eq!(decisions(&neighbour).await, [] as [Value; 0]);
    mentions(&neighbour.witgate(["decisions", "-n", tenant.namespace()]).await.failure(), &["forbidden"]);
    mentions(&neighbour.witgate(["replay", id(&decision)]).await.failure(), &["there is no decision"]);

    // A query of one's own proves nothing about another namespace, and a stored one holds no answer.
    let name = witgate_modules::chunk_name(b"secret")[7..71].to_owned();
    neighbour.create(object("DecisionQuery", &name, json!({}))).await.unwrap();
    let ask = async |user: &User| {
        let question = json!({"namespace": user.namespace(), "secret": "secret"}).to_string();
        cluster.controller().post("/decisions/replica", question).await
    };
    ask(&neighbour).await.unwrap();
    mentions(&ask(&tenant).await.unwrap_err().message, &["no recent DecisionQuery"]);
    let stored = neighbour.patch(API, "DecisionQuery", &name, json!({"spec": {"secret": "secret"}})).await.unwrap();
    assert_eq!(stored["spec"], json!({"secret": "secret"}));
}

#[tokio::test]
async fn no_record_event_status_or_log_shows_a_secret_or_another_namespace() {
    const SECRET: &str = "c3dvcmRmaXNo";
    let cluster = TestCluster::shared().await;
    let (tenant, neighbour) = (tenant_with(&cluster, "discreet", "misbehave").await, cluster.tenant("bystander").await);
    let (admin, namespace) = (cluster.admin(), tenant.namespace());
    let secret =
        |name: &str| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": {"key": SECRET}});
    tenant.create(secret("stored")).await.unwrap();
    neighbour.create(config_map("theirs", json!({"value": "neighbours-value"}))).await.unwrap();
    reader(&tenant, "reader", &["secrets"]).await;
    store(admin, Owner::Cluster, "misbehave", &bytes("misbehave")).await;

    let looking =
        |name, query: Value| misbehaving(name, json!({"mode": "lookup", "queries": [query], "log": "a-log-line"}));
    let reads_secret = looking("own", json!({"apiVersion": "v1", "kind": "Secret", "name": "stored"}));
    enforce(&cluster, &tenant, with(reads_secret, json!({"spec": {"serviceAccountName": "reader"}}))).await;
    let far = looking("far", json!({"apiVersion": "v1", "kind": "ConfigMap", "namespace": neighbour.namespace()}));
    enforce(&cluster, admin, for_cluster(far, namespace)).await;
    let echo = with(misbehaving("echo", json!({"mode": "echo"})), json!({"spec": {"match": kinds("", "Secret")}}));
    enforce(&cluster, admin, for_cluster(echo, namespace)).await;
    refused(tenant.create(config_map("web", json!({}))).await, &["denied the request"]);
    refused(tenant.create(secret("new")).await, &[SECRET]);

    let recorded = wait("three decisions", async || Some(decisions(&tenant).await).filter(|all| all.len() == 3)).await;
    for decision in &recorded {
        mentions(&tenant.witgate(["replay", id(decision)]).await.failure(), &["cannot be replayed"]);
    }
    let events = wait("the Event", async || Some(notes(&tenant).await).filter(|notes| !notes.is_empty())).await;
    let seen_by_tenant = json!([
        recorded,
        events,
        tenant.list(API, "WasmPolicy").await.iter().map(|policy| &policy["status"]["lastFailure"]).collect::<Vec<_>>()
    ])
    .to_string();
    for hidden in [SECRET, "neighbours-value", "a-log-line"] {
        assert!(
            !seen_by_tenant.contains(hidden) && !cluster.controller().log().contains(hidden),
            "{hidden}: {seen_by_tenant}"
        );
    }

    let operator = admin.within(NAMESPACE);
    let far = decision_of(&operator, &format!("{namespace}-far")).await;
    mentions(
        &admin.witgate(["replay", id(&far), "-n", NAMESPACE]).await.success(),
        &["neighbours-value", "a-log-line"],
    );
    let seen_by_operator = json!([decisions(&operator).await, notes(&admin.within("kube-system")).await]).to_string();
    assert!(!seen_by_operator.contains(SECRET), "{seen_by_operator}");
}

#[tokio::test]
async fn a_flood_of_denials_leaves_a_bounded_record_and_few_events() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant("flood").await;
    enforce(&cluster, &tenant, rego("labels", NO_BAD_LABEL)).await;
    for index in 0..120 {
        refused(tenant.create(config_map("web", json!({"bad": format!("label-{index}")}))).await, &["[labels]"]);
    }
    let recorded = decisions(&tenant).await;
    assert_eq!((recorded.len(), &recorded[99]["messages"]), (100, &json!(["label-119"])));
    let events = wait("the first Events", async || Some(notes(&tenant).await.len()).filter(|count| *count >= 10)).await;
    assert!(events < 15, "{events} Events");
}

#[tokio::test]
async fn decisions_come_from_every_replica() {
    let cluster = TestCluster::start(Setup::new().replicas(2)).await;
    let tenant = cluster.tenant("replicated").await;
    enforce(&cluster, &tenant, rego("labels", NO_BAD_LABEL)).await;
    // With one replica down at a time, each is sure to decide something.
    let replicas: Vec<_> = cluster.replicas().collect();
    replicas[1].kill();
    let denied = async || {
        probe(&tenant, json!({"bad": "label"})).await.is_err_and(|refusal| refusal.message.contains("[labels] label"))
    };
    wait("a denial by the first", denied).await;
    // The Service may still send the query to the replica that is down.
    let answered = async || Some(tenant.witgate(["decisions"]).await).filter(|output| output.code == Some(0));
    mentions(&wait("an answer by the first", answered).await.stderr, &[replicas[1].name(), "did not answer"]);

    replicas[1].start().await;
    let object =
        with(config_map("direct", json!({"bad": "label"})), json!({"metadata": {"namespace": tenant.namespace()}}));
    let review = admission_review(&object, tenant.namespace());
    mentions(&replicas[1].post("/validate", review.to_string()).await.unwrap(), &["[labels] label"]);
    let recorded = decisions(&tenant).await;
    let heard: BTreeSet<_> = recorded.iter().map(|decision| decision["replica"].as_str().unwrap()).collect();
    assert_eq!(heard, replicas.iter().map(|replica| replica.name()).collect());
    for decision in &recorded {
        tenant.witgate(["replay", id(decision)]).await.success();
    }
}
