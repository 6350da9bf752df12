use serde_json::{Value, json};

use crate::fixture::*;

const ENDLESS: &str = r#"r := numbers.range(1, 2000); r[a] + r[b] + r[c] + r[d] < 0; msg := "never""#;

#[tokio::test]
async fn a_failing_policy_leaves_the_verdicts_of_its_neighbours() {
    let mut fixture = Fixture::new(&["call-time=100ms"]);
    fixture.add("a-before", denying(json!({}))).await;
    fixture.add("b-endless", rego(ENDLESS)).await;
    fixture.add("c-after", denying(json!({}))).await;
    fixture.add("d-spins", guest("misbehave", json!({"mode": "spin"}))).await;
    fixture.add("e-fails", guest("misbehave", json!({"mode": "fail", "message": "oh"}))).await;
    fixture.add("f-allows", guest("misbehave", json!({}))).await;
    for _ in 0..2 {
        let expected = [
            "a-before: no",
            "b-endless: the policy exceeded the call-time limit of 100ms",
            "c-after: no",
            "d-spins: the policy exceeded the call-time limit of 100ms",
            "e-fails: the policy failed: oh",
        ];
        assert_eq!(fixture.judge(&create(&pod("a"))).await, expected);
    }
}

#[tokio::test]
async fn a_spinning_policy_cannot_use_up_the_time_of_those_after_it() {
    let mut fixture = Fixture::new(&["call-time=1m", "request-time=4s"]);
    fixture.add("a-spins", guest("misbehave", json!({"mode": "spin"}))).await;
    fixture.add("b-after", denying(json!({}))).await;
    let expected = ["a-spins: the policy exceeded the request-time limit of 4s", "b-after: no"];
    assert_eq!(fixture.judge(&create(&pod("a"))).await, expected);
}

#[tokio::test]
async fn a_source_that_does_not_compile_is_refused_with_a_caret() {
    let refusal = Fixture::new(&[]).try_add("p", rego("msg := nonesuch(1)")).await.unwrap_err();
    assert!(refusal.starts_with("spec.source.rego:3:8: "), "{refusal}");
    assert!(refusal.ends_with("\n  msg := nonesuch(1)\n         ^"), "{refusal}");
}

#[tokio::test]
async fn what_cannot_run_is_refused_at_load() {
    let mut fixture = Fixture::new(&["source-size=1Ki"]);
    for (spec, cause) in [
        (rego(&format!("msg := \"{}\"", "x".repeat(1024))), "spec.source: exceeded the source-size limit of 1Ki"),
        (guest("misbehave-template", json!({})), "the module is a template, not a policy"),
        (guest("misbehave", json!({"amount": "many"})), "spec.parameters.amount: "),
        (denying(json!({"namespaces": ["a*b"]})), r#"spec.match.namespaces: "a*b" may have * only"#),
        (json!({"source": {}}), "spec.source: set exactly one of"),
    ] {
        let refusal = fixture.try_add("p", spec).await.unwrap_err();
        assert!(refusal.starts_with(cause), "{refusal}");
    }
}

#[tokio::test]
async fn evicted_and_replaced_programs_keep_their_own_parameters() {
    let mut fixture = Fixture::new(&["warm-engines=2"]);
    for round in 0..3 {
        fixture.policies.clear();
        for tenant in ["a", "b", "c", "d"] {
            for name in ["x", "y"] {
                let parameters = json!({"text": format!("{tenant}{name}{round}")});
                let spec = with(rego("msg := input.parameters.text"), "parameters", parameters);
                fixture.add(&format!("{tenant}/{name}"), spec).await;
            }
        }
        for tenant in ["d", "a", "b", "c", "d"] {
            let expected = [format!("x: {tenant}x{round}"), format!("y: {tenant}y{round}")];
            assert_eq!(fixture.judge(&create(&pod(tenant))).await, expected);
        }
    }
}

#[tokio::test]
async fn a_slow_policy_that_denies_has_no_request_refused_in_anothers_name() {
    let mut fixture = Fixture::new(&["call-time=300ms", "request-time=3s"]);
    let slow = json!({"labelSelector": {"matchLabels": {"tier": "web"}}});
    fixture.add("a/innocent", rego(r#"input.review.object.metadata.labels.bad; msg := "no""#)).await;
    fixture.add("a/spins", with(guest("misbehave", json!({"mode": "spin"})), "match", slow)).await;
    let reviews = [create(&pod("a")), create(&object("Pod", "a", "other", json!({})))];
    let answers = futures::future::join_all(reviews.iter().cycle().take(60).map(|review| fixture.judge(review))).await;
    for pair in answers.chunks(2) {
        assert!(matches!(&pair[0][..], [one] if one.starts_with("spins: the policy exceeded")), "{pair:?}");
        assert_eq!(pair[1], [""; 0]);
    }
}

#[tokio::test]
async fn a_terminating_object_is_not_let_off_a_failure_or_a_policy_that_the_update_brings_in() {
    let mut fixture = Fixture::new(&[]);
    fixture.add("always", denying(json!({}))).await;
    fixture.add("fails", guest("misbehave", json!({"mode": "fail", "message": "oh"}))).await;
    fixture.add("web", denying(json!({"labelSelector": {"matchLabels": {"tier": "web"}}}))).await;
    let (mut old, mut new) = (object("Pod", "a", "web", json!({})), pod("a"));
    new["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z");
    let update = |old: &Value| request(json!({"operation": "UPDATE", "object": new, "oldObject": old}));
    assert_eq!(fixture.judge(&update(&old)).await, ["always: no", "fails: the policy failed: oh", "web: no"]);
    old["metadata"]["deletionTimestamp"] = new["metadata"]["deletionTimestamp"].clone();
    assert_eq!(fixture.judge(&update(&old)).await, ["fails: the policy failed: oh", "web: no"]);
}
