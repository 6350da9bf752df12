//! Decisions in the controller's log, in the API server's audit log, and for an administrator who follows them.

use std::{fs, time::Duration};

use futures::future::join_all;
use itertools::Itertools;
use serde_json::{Value, json};
use witgate_tests::{AUDITED_TENANT, NAMESPACE, Replica, Setup, TestCluster, User, items, text, wait, witgate_binary};

use crate::{decisions::decisions, support::*};

const REPEATS_ANNOTATION: &str = r#"package repeats
violation[{"msg": msg}] {
  msg := input.review.object.metadata.annotations.say
}
"#;

fn saying(name: &str, words: &str) -> Value {
    with(config_map(name, json!({})), json!({"metadata": {"annotations": {"say": words}}}))
}

/// Leaves out a last line that is still being written.
fn json_lines(text: &str) -> Vec<Value> {
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| line.parse().unwrap_or_else(|error| panic!("{error} in {line}"))).collect()
}

fn logged(cluster: &TestCluster, event: &str, namespace: &str) -> Vec<Value> {
    let lines = cluster.replicas().flat_map(|replica| json_lines(&replica.log()));
    lines.filter(|line| line["event"] == event && line["namespace"] == namespace).collect()
}

fn ids<'a>(decisions: impl IntoIterator<Item = &'a Value>) -> Vec<String> {
    decisions.into_iter().map(|decision| text(decision, "/id").to_owned()).sorted().collect()
}

#[tokio::test]
async fn every_decision_of_a_quiet_tenant_is_logged_listed_and_followed_under_one_id() {
    let cluster = TestCluster::start(Setup::new().replicas(2).values(json!({"log": {"format": "json"}}))).await;
    let (admin, replicas) = (cluster.admin(), cluster.replicas().collect_vec());
    let (quiet, flooder) = (cluster.tenant_named(AUDITED_TENANT).await, cluster.tenant("flooder").await);
    for (name, action) in [("strict", "deny"), ("trial", "dryrun")] {
        let changes = json!({"kind": "ClusterWasmPolicy", "spec": {"action": action}});
        enforce(&cluster, admin, with(rego(name, REPEATS_ANNOTATION), changes)).await;
    }
    enforce(&cluster, &quiet, with(rego("own", REPEATS_ANNOTATION), json!({"spec": {"action": "warn"}}))).await;
    for replica in &replicas {
        wait("each replica to have the policies", async || {
            let review = admission_review(&saying("early", "early"), quiet.namespace());
            let answer = replica.post("/validate", review.to_string()).await.unwrap();
            ["denied", "dryrun", "warned"].iter().all(|outcome| answer.contains(&format!("\"{outcome}\":")))
        })
        .await;
    }
    let first = check_one_request(&cluster, &quiet).await;
    check_who_may_ask(&cluster, &quiet, &first).await;

    let [printed, warnings] = ["followed", "warnings"].map(|name| cluster.file(name, ""));
    let mut follower = admin.command(witgate_binary());
    follower.args(["decisions", "-A", "--follow", "--outcome=denied", "-o=json"]).kill_on_drop(true);
    follower.stdout(fs::File::create(&printed).unwrap()).stderr(fs::File::create(&warnings).unwrap());
    let _follower = follower.spawn().unwrap();
    let followed = || json_lines(&fs::read_to_string(&printed).unwrap());
    let is_followed = async |name: &str| followed().iter().any(|decision| decision["name"] == name);
    wait("the follower to start", async || is_followed("first").await).await;

    // What a replica decides just before it stops still reaches the follower.
    deny_on(replicas[1], &quiet, "before-stop").await;
    replicas[1].stop().await;
    wait("the stopped replica's decision", async || is_followed("before-stop").await).await;

    let mut rounds = 0;
    while rounds < 5 || logged(&cluster, "dropped", flooder.namespace()).is_empty() {
        assert!(rounds < 60, "the flood was never sampled");
        let (flood, one) = (saying("flood", "no"), saying(&format!("quiet-{rounds}"), "no"));
        let requests = (0..50).map(|_| flooder.create(&flood)).chain([quiet.create(&one)]);
        for answer in join_all(requests).await {
            refused(answer, &["[strict] no"]);
        }
        rounds += 1;
    }
    wait("each line of the flood to be logged or counted", async || {
        let counts = logged(&cluster, "dropped", flooder.namespace());
        let dropped: u64 = counts.iter().map(|line| line["count"].as_u64().unwrap()).sum();
        let accounted = logged(&cluster, "decision", flooder.namespace()).len() + dropped as usize;
        if accounted == rounds * 50 * 2 { Ok(()) } else { Err((accounted, rounds)) }
    })
    .await;
    let is_quiets =
        |decision: &&Value| text(decision, "/name").starts_with("quiet-") && decision["outcome"] == "denied";
    let in_log = ids(logged(&cluster, "decision", quiet.namespace()).iter().filter(is_quiets));
    assert_eq!((in_log.len(), logged(&cluster, "dropped", quiet.namespace())), (rounds, Vec::new()));
    assert_eq!(ids(decisions(&quiet).await.iter().filter(is_quiets)), in_log);
    assert_eq!(ids(decisions(&admin.within(NAMESPACE)).await.iter().filter(is_quiets)), in_log);

    replicas[1].start().await;
    deny_on(replicas[1], &quiet, "after-restart").await;
    wait("the restarted replica's decision", async || is_followed("after-restart").await).await;
    let all = wait("the whole flood", async || {
        Some(followed()).filter(|all| all.iter().filter(|decision| decision["name"] == "flood").count() >= rounds * 50)
    })
    .await;
    assert_eq!(ids(all.iter().filter(is_quiets)), in_log);
    assert!(ids(&all).iter().all_unique() && all.iter().all(|decision| decision["outcome"] == "denied"));
    mentions(&fs::read_to_string(&warnings).unwrap(), &[replicas[1].name(), "has restarted"]);
    // While it follows, the replicas ask the API server only for their Leases.
    cluster.audit().settled(Duration::from_secs(3)).await;
}

async fn deny_on(replica: &Replica, tenant: &User, name: &str) {
    let review = admission_review(&saying(name, "no"), tenant.namespace());
    mentions(&replica.post("/validate/cluster-deny", review.to_string()).await.expect("an answer"), &["[strict] no"]);
}

/// Follows one request to everywhere that its decisions go, and gives the id of its denial.
async fn check_one_request(cluster: &TestCluster, tenant: &User) -> String {
    let (admin, audit, words) = (cluster.admin(), cluster.audit(), "a\n{\"event\":\"decision\"}\u{1b}[2J\u{2028}");
    let object = with(saying("first", words), json!({"data": {"key": "part-of-the-object"}}));
    refused(tenant.create(object).await, &["[strict]"]);
    let of_first = |all: Vec<Value>| all.into_iter().filter(|decision| decision["name"] == "first").collect_vec();
    let lines = wait("three lines", async || {
        Some(of_first(logged(cluster, "decision", tenant.namespace()))).filter(|lines| lines.len() == 3)
    })
    .await;
    let line_of = |policy: &str| lines.iter().find(|line| line["policy_name"] == policy).expect("a line for each");
    let (denial, id) = (line_of("strict"), text(line_of("strict"), "/id"));
    let policy = admin.get(API, "ClusterWasmPolicy", "strict").await.expect("the policy");
    let expected = json!({
        "timestamp": denial["timestamp"], "level": "INFO", "target": "witgate::decisions", "event": "decision", "id": id,
        "outcome": "denied", "action": "deny", "policy_kind": "ClusterWasmPolicy", "policy_namespace": "",
        "policy_name": "strict", "digest": policy["status"]["active"]["digest"], "user": tenant.name(),
        "operation": "CREATE", "group": "", "version": "v1", "kind": "ConfigMap", "subresource": "",
        "namespace": tenant.namespace(), "name": "first", "dry_run_request": false, "waiver": "", "failed": false,
        "withheld": "", "message": words,
    });
    assert_eq!(*denial, expected);
    assert!(cluster.replicas().all(|replica| !replica.log().contains("part-of-the-object")));

    let event = wait("the audit event", async || audit.entries().into_iter().find(|entry| entry.name == "first")).await;
    let annotation = |suffix: &str| {
        let mut all = event.annotations.as_object().into_iter().flatten();
        let found = all.find(|(key, _)| key.ends_with(suffix)).and_then(|(_, value)| value.as_str());
        found.unwrap_or_else(|| panic!("no {suffix} in {}", event.annotations)).parse::<Value>().expect("JSON")
    };
    let of_denial = annotation("cluster-deny.validate.witgate.dev/denied");
    assert_eq!(of_denial, json!([{"id": id, "policy": "ClusterWasmPolicy strict"}]));
    assert_eq!(annotation("/warned")[0]["id"], line_of("own")["id"]);
    assert_eq!(annotation("/dryrun")[0]["id"], line_of("trial")["id"]);

    assert_eq!(ids(&of_first(decisions(tenant).await)), ids([denial, line_of("own")]));
    assert_eq!(ids(&of_first(decisions(&admin.within(NAMESPACE)).await)), ids([denial, line_of("trial")]));
    let everywhere = async |filter: &str| {
        let listed = admin.witgate(["decisions", "-A", "-o=json", filter]).await.json();
        ids(&of_first(items(&listed).cloned().collect()))
    };
    assert_eq!(everywhere("--outcome=denied,warned,dryrun").await, ids(&lines));
    assert_eq!(everywhere("--outcome=dryrun").await, ids([line_of("trial")]));
    for own in ["own".to_owned(), format!("WasmPolicy/{}/own", tenant.namespace())] {
        assert_eq!(everywhere(&format!("--policy={own}")).await, ids([line_of("own")]));
    }
    assert_eq!(everywhere("--policy=ClusterWasmPolicy/strict").await, [id]);
    assert_eq!(everywhere("--policy=ClusterWasmPolicy/own").await, [""; 0]);
    let replay = admin.witgate(["replay", id, "-n", NAMESPACE, "-o=json"]).await.json();
    assert_eq!(ids([&replay["recorded"], &replay["replayed"]]), [id, id]);
    id.to_owned()
}

async fn check_who_may_ask(cluster: &TestCluster, tenant: &User, id: &str) {
    mentions(&tenant.witgate(["decisions", "-A"]).await.failure(), &["all namespaces", "forbidden"]);
    let name = witgate_modules::chunk_name(b"secret")[7..71].to_owned();
    tenant.create(object("DecisionQuery", &name, json!({}))).await.expect("the right to ask");
    let ask = async |spec: Value| tenant.dry_run().patch(API, "DecisionQuery", &name, json!({"spec": spec})).await;
    let everything = json!({"allNamespaces": true}).to_string();
    refused(ask(json!({"secret": "secret", "selection": everything})).await, &["may ask about all namespaces"]);

    enforce(cluster, tenant, with(rego("mutator", ADDS_LABEL), json!({"spec": {"match": {"name": "patched"}}}))).await;
    wait("a patch", async || {
        tenant.dry_run().create(config_map("patched", json!({}))).await.expect("no policy objects");
        decisions(tenant).await.iter().any(|decision| decision["outcome"] == "patched")
    })
    .await;

    // Release 0.1.0 asks with nothing but the secret. It needs these fields, and knows no outcome `patched`.
    let answer: Value =
        text(&ask(json!({"secret": "secret"})).await.expect("an answer"), "/spec/answer").parse().expect("JSON");
    assert!(answer["unreachable"] == json!([]) && answer["limits"].is_array(), "{answer}");
    assert!(items(&answer["decisions"]).all(|decision| decision["outcome"] != "patched"), "{answer}");
    let decision = items(&answer["decisions"]).find(|decision| decision["id"] == id).expect("the denial");
    for field in "time replica outcome policy digest operation kind name user messages replayable".split(' ') {
        assert!(!decision[field].is_null(), "no {field} in {decision}");
    }
}
