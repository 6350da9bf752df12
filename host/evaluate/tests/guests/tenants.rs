use std::sync::Arc;

use serde_json::json;
use witgate_evaluate::Lane;

use crate::court::*;

#[tokio::test]
async fn a_tenants_policy_judges_only_what_is_the_tenants() {
    let mut court = Court::new(&[]);
    court.add("a/all", denying(json!({"operations": ["*"]}))).await;
    let deleted = |mut object: serde_json::Value| {
        object["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z");
        object
    };
    let update =
        |field, value| with(json!({"operation": "UPDATE", "object": pod("a"), "oldObject": pod("a")}), field, value);
    for judged in
        [create(&pod("a")), create(&deleted(pod("a"))), request(update("subResource", json!("ephemeralcontainers")))]
    {
        assert_eq!(court.judge(&judged).await, ["all: no"], "{judged:?}");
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
        assert_eq!(court.judge(&skipped).await, [""; 0], "{skipped:?}");
    }
}

#[tokio::test]
async fn a_tenant_draws_no_request_for_a_kind_off_the_allow_list() {
    let mut court = Court::new(&[]);
    court.add("a/mixed", denying(json!({"kinds": [{"apiGroups": ["*"], "kinds": ["Pod", "Secret"]}]}))).await;
    court.add("a/secrets", denying(json!({"kinds": [{"kinds": ["Secret"]}]}))).await;
    let interests = court.set().interests(Lane { tenant: true, fail_closed: true }, false);
    let kinds: Vec<_> = interests.iter().map(|interest| &interest.kinds).collect();
    assert_eq!(json!(kinds), json!([[{"apiGroups": [""], "kinds": ["Pod"]}]]));
}
