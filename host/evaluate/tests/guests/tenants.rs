use std::sync::Arc;

use serde_json::json;
use witgate_evaluate::{EvalOptions, Files, Lane};

use crate::fixture::*;

#[tokio::test]
async fn a_tenants_policy_judges_only_what_is_the_tenants() {
    let mut fixture = Fixture::new(&[]);
    fixture.add("a/all", denying(json!({"operations": ["*"]}))).await;
    let deleted = |mut object: serde_json::Value| {
        object["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z");
        object
    };
    let update =
        |field, value| with(json!({"operation": "UPDATE", "object": pod("a"), "oldObject": pod("a")}), field, value);
    for judged in
        [create(&pod("a")), create(&deleted(pod("a"))), request(update("subResource", json!("ephemeralcontainers")))]
    {
        assert_eq!(fixture.judge(&judged).await, ["all: no"], "{judged:?}");
    }
    let namespace = object("Namespace", "", "a", json!({}));
    for skipped in [
        create(&pod("b")),
        create(&namespace),
        create(&object("Secret", "a", "key", json!({}))),
        create(&object("ResourceQuota", "a", "quota", json!({}))),
        create(&pod("a")).with_namespace(Some(Arc::new(deleted(namespace.clone())))),
        request(update("oldObject", deleted(pod("a")))),
        request(update("subResource", json!("status"))),
        request(update("userInfo", json!({"username": "system:serviceaccount:witgate-system:witgate-writer"}))),
    ] {
        assert_eq!(fixture.judge(&skipped).await, [""; 0], "{skipped:?}");
    }
}

#[tokio::test]
async fn a_tenant_draws_no_request_for_a_kind_off_the_allow_list() {
    let mut fixture = Fixture::new(&[]);
    fixture.add("a/mixed", denying(json!({"kinds": [{"apiGroups": ["*"], "kinds": ["Pod", "Secret"]}]}))).await;
    fixture.add("a/secrets", denying(json!({"kinds": [{"kinds": ["Secret"]}]}))).await;
    let interests = fixture.set().interests(Lane { tenant: true, fail_closed: true }, false);
    let kinds: Vec<_> = interests.iter().map(|interest| &interest.kinds).collect();
    assert_eq!(json!(kinds), json!([[{"apiGroups": [""], "kinds": ["Pod"]}]]));
}

#[tokio::test]
async fn a_tenants_calls_hold_a_bounded_sum_and_small_verdicts_stand() {
    let large = with(object("ConfigMap", "a", "large", json!({})), "data", json!({"text": "x".repeat(60_000)}));
    let looking = rego(r#"msg := witgate.get({"apiVersion": "v1", "kind": "ConfigMap", "name": "large"}).kind"#);
    for hog in [guest("misbehave", json!({"mode": "flood-output", "amount": 60_000})), looking] {
        let mut fixture =
            Fixture { world: Files::new([large.clone()]), ..Fixture::new(&["output=64Ki", "lookup-size=64Ki"]) };
        for number in 0..12 {
            fixture.add(&format!("a/hog-{number}"), hog.clone()).await;
        }
        fixture.add("a/small", denying(json!({}))).await;
        for _ in 0..2 {
            let lines = fixture.judge(&create(&pod("a"))).await;
            let stopped = lines.iter().filter(|line| line.contains("MiB in lookups and results"));
            assert_eq!((stopped.count(), lines.len(), lines[12].as_str()), (4, 13, "small: no"));
        }
    }
}

#[tokio::test]
async fn a_wildcard_spares_a_node_that_is_sent_for_another_policy() {
    let mut fixture = Fixture::new(&[]);
    fixture.add("any", denying(json!({}))).await;
    fixture.add("core", denying(json!({"kinds": [{"apiGroups": [""], "kinds": ["*"]}]}))).await;
    fixture.add("nodes", denying(json!({"kinds": [{"apiGroups": [""], "kinds": ["Node"]}]}))).await;
    for (kind, expected) in [("Node", &["nodes: no"][..]), ("PersistentVolume", &["any: no", "core: no"])] {
        let pass = EvalOptions { lane: Some(Lane { tenant: false, fail_closed: true }), ..fixture.options() };
        let review = create(&object(kind, "", "one", json!({})));
        assert_eq!(lines(&fixture.evaluator.validate(&fixture.set(), &review, pass, &fixture.world).await), expected);
    }
}
