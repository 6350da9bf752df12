//! Lookups that a watch answers.

use serde_json::{Value, json};
use witgate_tests::{AuditEntry, Relay, Setup, TestCluster, User, wait};

use crate::support::*;

/// Denies unless the ConfigMap that the label `needs` names exists, and while one with the label `freeze` does.
const NEEDS: &str = r#"package needs
violation contains {"msg": "absent"} if {
  name := input.review.object.metadata.labels.needs
  not witgate.get({"apiVersion": "v1", "kind": "ConfigMap", "name": name})
}
violation contains {"msg": "frozen"} if {
  input.review.object.metadata.labels.needs
  count(witgate.list({"apiVersion": "v1", "kind": "ConfigMap", "labelSelector": "freeze"})) > 0
}
"#;

async fn may(tenant: &User, verbs: &[&str]) {
    let subject = json!({"kind": "ServiceAccount", "name": "reader", "namespace": tenant.namespace()});
    grant(tenant, "reader", subject, json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": verbs}])).await;
}

fn reads_of(tenant: &User, entries: Vec<AuditEntry>) -> Vec<AuditEntry> {
    let account = format!("system:serviceaccount:{}:reader", tenant.namespace());
    entries
        .into_iter()
        .filter(|entry| entry.impersonated.as_ref() == Some(&account) && entry.resource == "configmaps")
        .collect()
}

/// A tenant whose policy is answered from a watch.
async fn watched(cluster: &TestCluster, prefix: &str) -> User {
    let tenant = cluster.tenant(prefix).await;
    reader(&tenant, "reader", &["configmaps"]).await;
    may(&tenant, &["watch", "get", "list"]).await;
    tenant.create(config_map("settings", json!({}))).await.expect("no policy yet");
    enforce(cluster, &tenant, with(rego("needs", NEEDS), json!({"spec": {"serviceAccountName": "reader"}}))).await;
    wait("the watch to answer", async || {
        let audit = cluster.audit();
        for _ in 0..5 {
            probe(&tenant, json!({"needs": "settings"})).await.expect("it exists");
        }
        reads_of(&tenant, audit.requests()).is_empty()
    })
    .await;
    tenant
}

#[tokio::test]
async fn a_repeated_lookup_makes_no_request_and_sees_each_write_that_came_before_it() {
    let cluster = TestCluster::shared().await;
    let tenant = watched(&cluster, "repeats").await;
    let audit = cluster.audit();
    for number in 0..20 {
        tenant.create(config_map(&format!("unrelated-{number}"), json!({"needs": "settings"}))).await.unwrap();
    }
    assert_eq!(reads_of(&tenant, audit.requests()), []);

    for number in 0..20 {
        let name = format!("new-{number}");
        refused(probe(&tenant, json!({"needs": name})).await, &["absent"]);
        tenant.create(config_map(&name, json!({}))).await.unwrap();
        probe(&tenant, json!({"needs": name})).await.unwrap();
        tenant.create(config_map("freeze", json!({"freeze": "yes"}))).await.unwrap();
        refused(probe(&tenant, json!({"needs": name})).await, &["frozen"]);
        tenant.delete("v1", "ConfigMap", "freeze").await.unwrap();
        probe(&tenant, json!({"needs": name})).await.unwrap();
    }
}

#[tokio::test]
async fn a_denial_for_an_absent_object_is_confirmed_with_the_api_server() {
    let cluster = TestCluster::shared().await;
    let tenant = watched(&cluster, "confirms").await;
    let audit = cluster.audit();
    refused(probe(&tenant, json!({"needs": "missing"})).await, &["absent"]);
    let is_confirmation = |read: &AuditEntry| read.verb == "get" && read.name == "missing" && read.code == 404;
    wait("the confirmation", async || reads_of(&tenant, audit.requests()).iter().any(is_confirmation)).await;
}

#[tokio::test]
async fn a_withdrawn_right_ends_the_answers_and_another_account_never_gets_them() {
    let cluster = TestCluster::shared().await;
    let tenant = watched(&cluster, "withdrawn").await;
    tenant.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "other"}})).await.unwrap();
    let spec = json!({"serviceAccountName": "other", "match": {"labelSelector": {"matchLabels": {"as": "other"}}}});
    enforce(&cluster, &tenant, with(rego("other", NEEDS), json!({"spec": spec}))).await;
    for _ in 0..5 {
        refused(probe(&tenant, json!({"needs": "settings", "as": "other"})).await, &["[other]", "is forbidden"]);
    }

    // The watch itself stays allowed.
    may(&tenant, &["watch"]).await;
    let is_forbidden = |answer: Result<Value, witgate_tests::Refusal>| {
        answer.is_err_and(|refusal| refusal.message.contains("is forbidden"))
    };
    wait("the right to be missed", async || is_forbidden(probe(&tenant, json!({"needs": "settings"})).await)).await;
}

#[tokio::test]
async fn a_broken_watch_gives_no_answer() {
    let cluster = TestCluster::start(Setup::new().stopped()).await;
    let relay = Relay::start(&cluster).await;
    cluster.controller().spawn_behind(&relay).await;
    cluster.controller().ready().await;
    cluster.serving().await;
    let tenant = watched(&cluster, "broken").await;
    relay.cut();
    tenant.delete("v1", "ConfigMap", "settings").await.unwrap();
    let is_refused = async |cause: &str| {
        probe(&tenant, json!({"needs": "settings"})).await.is_err_and(|refusal| refusal.message.contains(cause))
    };
    wait("the watch to be given up", async || is_refused("[needs] the policy").await).await;
    relay.restore();
    wait("the deletion to be seen", async || is_refused("absent").await).await;
}
