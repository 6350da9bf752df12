//! Actions by namespace and date, old violations, and waivers for some messages.

use std::sync::Arc;

use serde_json::{Value, json};
use witgate_api::{model::Point, resources::PolicyWaiver};
use witgate_evaluate::{Files, Finding, Review, Waiver};

use crate::fixture::*;

/// One violation for each item of the object's `flaws`. The flaw `fails` is a failure.
const FLAWS: &str = r#"package flaws
violation contains {"msg": flaw, "details": index} if some index, flaw in input.review.object.flaws
violation contains {"msg": conflict} if "fails" in input.review.object.flaws
conflict := "a" if "fails" in input.review.object.flaws
conflict := "b" if "fails" in input.review.object.flaws
"#;

fn flawed(flaws: &[&str]) -> Value {
    with(pod("a"), "flaws", json!(flaws))
}

fn update(old: &Value, new: &Value) -> Review {
    request(json!({"operation": "UPDATE", "oldObject": old, "object": new, "userInfo": {"username": "dana"}}))
}

async fn tolerant(source: Value) -> Fixture {
    let mut fixture = Fixture::new(&[]);
    fixture.add("p", with(source, "existingViolations", json!("Allow"))).await;
    fixture
}

/// `outcome message` for each violation, and `outcome failure` for a failure.
async fn outcomes(fixture: &Fixture, review: &Review) -> Vec<String> {
    let lines = |finding: &Finding| {
        let action = finding.enforcement().actions(Point::Admission).next().map(|action| action.name());
        let outcome = finding.waiver.as_deref().or(action).unwrap_or_default();
        let messages = finding.violations.iter().map(|violation| violation.message.as_str());
        let messages = messages.chain(finding.error.as_ref().map(|_| "failure"));
        messages.map(|message| format!("{outcome} {message}")).collect::<Vec<_>>()
    };
    fixture.findings(review).await.iter().flat_map(lines).collect()
}

fn waiver(name: &str, messages: Value) -> Waiver {
    let spec = json!({"policies": [{"name": "p"}], "namespaces": ["a"], "expires": "2999-01-01T00:00:00Z"});
    let spec = if messages.is_null() { spec } else { with(spec, "messages", messages) };
    let spec = serde_json::from_value(spec).expect("a waiver's spec");
    Waiver::new(&PolicyWaiver::new(name, spec)).expect("a valid waiver")
}

#[tokio::test]
async fn old_violations_are_tolerated_one_by_one_and_a_failure_never() {
    let fixture = tolerant(json!({"source": {"rego": FLAWS}})).await;
    for (old, new, expected) in [
        (&["a", "b"][..], &["b", "a"][..], &["warn a", "warn b"][..]),
        (&["a", "b"], &["a", "a", "c"], &["deny a", "deny c", "warn a"]),
        (&[], &["a"], &["deny a"]),
        (&["a", "fails"], &["a"], &["deny a"]),
        (&["a", "fails"], &["a", "fails"], &["deny failure"]),
    ] {
        assert_eq!(outcomes(&fixture, &update(&flawed(old), &flawed(new))).await, expected, "{old:?} to {new:?}");
    }
    assert_eq!(outcomes(&fixture, &create(&flawed(&["a"]))).await, ["deny a"]);
}

#[tokio::test]
async fn what_a_policy_says_of_the_request_is_never_an_old_violation() {
    let sized = |replicas: u32| with(pod("a"), "spec", json!({"replicas": replicas}));
    for rule in [
        r#"input.review.operation == "UPDATE""#,
        "input.review.object.spec != input.review.oldObject.spec",
        r#"object.get(input.review.userInfo, "username", "") != "admin""#,
        "input.review.object.spec.replicas > 5",
    ] {
        let fixture = tolerant(rego(&format!("{rule}\nmsg := \"no\""))).await;
        assert_eq!(outcomes(&fixture, &update(&sized(9), &sized(50))).await, ["deny no"], "{rule}");
    }
    let fixture = tolerant(json!({"source": {"cel": {"validations": [{"expression": "object.absent"}]}}})).await;
    let found = outcomes(&fixture, &update(&sized(1), &sized(1))).await;
    assert!(matches!(&found[..], [only] if only.starts_with("deny expression 'object.absent'")), "{found:?}");
}

#[tokio::test]
async fn a_waivers_messages_leave_other_violations_failures_and_patches_alone() {
    let mut fixture = tolerant(json!({"source": {"rego": FLAWS}})).await;
    fixture.waivers = vec![waiver("first", json!([r"^root\b"])), waiver("second", json!(["root", "(?i)FAIL"]))];
    let found = outcomes(&fixture, &update(&flawed(&["old"]), &flawed(&["root", "rooted", "old", "new"]))).await;
    assert_eq!(found, ["deny new", "first root", "second rooted", "warn old"]);
    fixture.waivers = vec![waiver("all", json!([".+"]))];
    assert_eq!(outcomes(&fixture, &create(&flawed(&["fails"]))).await, ["deny failure"]);

    fixture.policies.clear();
    fixture.add("p", crate::mutation::labelling("k", "v")).await;
    assert!(fixture.mutate(&create(&pod("a"))).await.object.is_some());
    fixture.waivers = vec![waiver("whole", Value::Null)];
    assert_eq!(fixture.mutate(&create(&pod("a"))).await.object, None);
}

#[tokio::test]
async fn verdicts_and_patches_follow_the_overrides_and_the_date() {
    let ring = |ring, action| json!({"namespaceSelector": {"matchLabels": {"ring": ring}}, "action": action});
    let in_rings = |spec| {
        with(with(spec, "action", json!("dryrun")), "actionOverrides", json!([ring("1", "deny"), ring("2", "warn")]))
    };
    let in_ring = |ring: Option<&str>| {
        let namespace = ring.map(|ring| Arc::new(json!({"metadata": {"name": "a", "labels": {"ring": ring}}})));
        create(&flawed(&["a"])).with_namespace(namespace)
    };
    for (date, denied) in [("2000-01-01T00:00:00Z", "deny a"), ("2999-01-01T00:00:00Z", "warn a")] {
        let mut fixture = Fixture::new(&[]);
        fixture.add("p", with(in_rings(json!({"source": {"rego": FLAWS}})), "denyFrom", json!(date))).await;
        fixture.add("m", with(in_rings(crate::mutation::labelling("k", "v")), "denyFrom", json!(date))).await;
        // A Namespace that is not known may be in any ring.
        for (ring, expected) in [(Some("1"), denied), (Some("2"), "warn a"), (Some("3"), "dryrun a"), (None, denied)] {
            assert_eq!(outcomes(&fixture, &in_ring(ring)).await, [expected], "{ring:?} {date}");
            assert_eq!(fixture.mutate(&in_ring(ring)).await.object.is_some(), ring != Some("3"), "{ring:?} {date}");
        }
    }
}

#[tokio::test]
async fn a_clash_is_never_old_and_a_waiver_may_name_it() {
    let rego = r#"package p
        violation contains {"msg": "old"}
        claimed_keys contains {"key": input.review.object.metadata.labels.host, "noun": "host"}"#;
    let mut fixture = tolerant(json!({"source": {"rego": rego}, "match": {"kinds": [{"kinds": ["ConfigMap"]}]}})).await;
    let map = |name, host| object("ConfigMap", "a", name, json!({"host": host}));
    fixture.world = Files::new([map("shop", "x")]);
    let (review, clash) =
        (update(&map("web", "y"), &map("web", "x")), "the host x clashes with x of the ConfigMap shop");
    assert_eq!(outcomes(&fixture, &review).await, ["warn old".to_owned(), format!("deny {clash}")]);
    fixture.waivers = vec![waiver("twins", json!(["clashes"]))];
    assert_eq!(outcomes(&fixture, &review).await, ["warn old".to_owned(), format!("twins {clash}")]);
}
