use serde_json::{Value, json};
use witgate_api::{
    model::{Change, Child, Conventions, Edit, Enforcement, Id, Policy, Rule, Source, Step},
    resources::Action,
};
use witgate_evaluate::Code;

use crate::fixture::*;

pub(crate) fn labelling(key: &str, value: &str) -> Value {
    let patch = json!([{"op": "add", "path": format!("/metadata/labels/{key}"), "value": value}]);
    guest("misbehave-mutator", json!({"patch": patch}))
}

#[tokio::test]
async fn the_clusters_mutators_have_the_last_word_and_see_what_came_before() {
    let mut fixture = Fixture::new(&[]);
    fixture.add("a/z", labelling("owner", "tenant")).await;
    let if_tenants = json!({"labelSelector": {"matchLabels": {"owner": "tenant"}}});
    fixture.add("b", with(labelling("owner", "cluster"), "match", if_tenants)).await;
    fixture.add("c", with(labelling("tried", "yes"), "action", json!("dryrun"))).await;
    let mutation = fixture.mutate(&create(&pod("a"))).await;
    assert_eq!(mutation.object.unwrap()["metadata"]["labels"], json!({"tier": "web", "owner": "cluster"}));
    assert_eq!(json!(mutation.patch), json!([{"op": "add", "path": "/metadata/labels/owner", "value": "cluster"}]));
    assert!(fixture.mutate(&create(&pod("b"))).await.object.is_none());
}

#[tokio::test]
async fn a_mutator_sees_the_labels_of_those_before_it_and_runs_once() {
    let mut fixture = Fixture::new(&[]);
    let expression =
        |key, operator| json!({"labelSelector": {"matchExpressions": [{"key": key, "operator": operator}]}});
    fixture.add("a-early", with(labelling("early", "1"), "match", expression("first", "Exists"))).await;
    fixture.add("b-first", labelling("first", "1")).await;
    fixture.add("c-unread", labelling("unread", "1")).await;
    fixture.add("d-second", with(labelling("second", "1"), "match", expression("first", "Exists"))).await;
    fixture.add("e-original", with(labelling("original", "1"), "match", expression("second", "DoesNotExist"))).await;
    fixture.add("f-third", with(labelling("third", "1"), "match", expression("second", "Exists"))).await;
    let expected = json!({"tier": "web", "first": "1", "unread": "1", "second": "1", "original": "1", "third": "1"});
    assert_eq!(fixture.mutate(&create(&pod("a"))).await.object.unwrap()["metadata"]["labels"], expected);
}

#[tokio::test]
async fn a_tenant_cannot_patch_its_way_out_of_a_cluster_policy() {
    let mut fixture = Fixture::new(&[]);
    fixture.add("web", denying(json!({"labelSelector": {"matchLabels": {"tier": "web"}}}))).await;
    fixture.add("a/dodge", labelling("tier", "other")).await;
    fixture.add("a/harmless", labelling("team", "a")).await;
    let mutation = fixture.mutate(&create(&pod("a"))).await;
    let refusal =
        "dodge: the policy returned a patch that would take the object out of the match of ClusterWasmPolicy web";
    assert_eq!(lines(&mutation.findings), [refusal]);
    assert_eq!(mutation.object.unwrap()["metadata"]["labels"], json!({"tier": "web", "team": "a"}));
}

#[tokio::test]
async fn a_patch_from_a_module_that_declares_none_is_its_error() {
    let mut fixture = Fixture::new(&[]);
    fixture.add("p", with(labelling("k", "v"), "source", json!({"file": "misbehave"}))).await;
    let expected =
        "p: the policy returned a patch that is not applied, since the module does not describe itself as mutating";
    assert_eq!(fixture.judge(&create(&pod("a"))).await, [expected]);
}

#[tokio::test]
async fn a_tenant_cannot_patch_an_update_out_of_a_declarative_mutator() {
    let mut fixture = Fixture::new(&[]);
    let matches = json!({"labelSelector": {"matchLabels": {"tier": "web"}}});
    let step = |name: &str| Step { to: Child::Field(name.to_owned()), only_if_exists: None };
    let edit =
        Edit { targets: None, location: vec![step("spec"), step("hostNetwork")], change: Change::Set(json!(false)) };
    let assign = Policy {
        id: Id { kind: "Assign".to_owned(), namespace: None, name: "web".to_owned() },
        conventions: Conventions::default(),
        source: Source::Rule(Rule::Edit(edit).into()),
        parameters: json!({}),
        matches: serde_json::from_value(matches).unwrap(),
        admission_operations: Vec::new(),
        enforcement: Enforcement::Everywhere(Action::Deny),
        rollout: Default::default(),
        service_account: None,
    };
    let assign = fixture.evaluator.load_policy(assign, Code::None).await.unwrap();
    fixture.policies.push(assign);
    fixture.add("a/dodge", labelling("tier", "other")).await;
    let mutation =
        fixture.mutate(&request(json!({"operation": "UPDATE", "object": pod("a"), "oldObject": pod("a")}))).await;
    assert!(lines(&mutation.findings)[0].ends_with("out of the match of Assign web"));
    assert_eq!(mutation.object.unwrap()["spec"]["hostNetwork"], false);
}

#[tokio::test]
async fn many_patches_cannot_grow_an_object_past_the_output_limit() {
    let mut fixture = Fixture::new(&["output=16Ki"]);
    for name in ["x", "y"] {
        fixture.add(&format!("a/{name}"), labelling(name, &"v".repeat(10_000))).await;
    }
    let mutation = fixture.mutate(&create(&pod("a"))).await;
    assert_eq!(lines(&mutation.findings), ["y: the policy exceeded the output limit of 16Ki"]);
    assert_eq!(mutation.patch.len(), 1);
}

#[tokio::test]
async fn a_patch_that_leaves_an_unreadable_object_fails_and_spoils_no_other() {
    let mut fixture = Fixture::new(&[]);
    // serde_json reserves this key, and reads no object that starts with it.
    let patch = json!([
        {"op": "add", "path": "/odd", "value": {}},
        {"op": "add", "path": "/odd/$serde_json::private::RawValue", "value": 1},
    ]);
    fixture.add("a/odd", guest("misbehave-mutator", json!({"patch": patch}))).await;
    fixture.add("b", labelling("owner", "cluster")).await;
    let mutation = fixture.mutate(&create(&pod("a"))).await;
    assert_eq!(json!(mutation.patch), json!([{"op": "add", "path": "/metadata/labels/owner", "value": "cluster"}]));
    let failures = lines(&mutation.findings);
    assert!(
        matches!(&failures[..], [one] if one.starts_with("odd: ") && one.contains("no valid object")),
        "{failures:?}"
    );
}

/// Rego, CEL and a component in turn. Each of the first two sets a label to the number of labels that it sees.
fn counting(number: usize) -> Value {
    let key = format!("n{number}");
    let rego = r#"package p
        count_of_labels := $"{count(input.review.object.metadata.labels)}"
        patch contains {"op": "add", "path": $"/metadata/labels/{input.parameters.key}", "value": count_of_labels}"#;
    let expression = "Object{metadata: Object.metadata{labels: {params.key: string(size(object.metadata.labels))}}}";
    let cel =
        json!({"mutations": [{"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": expression}}]});
    match number % 3 {
        0 => json!({"source": {"rego": rego}, "parameters": {"key": key}}),
        1 => json!({"source": {"cel": cel}, "parameters": {"key": key}}),
        _ => labelling(&key, "set"),
    }
}

#[tokio::test]
async fn each_language_sees_the_patches_before_it_and_none_that_was_not_applied() {
    let mut fixture = Fixture::new(&[]);
    let patching = |operations: Value| json!({"source": {"rego": format!("package p\npatch := {operations}")}});
    let add = |path: &str, value: &str| json!({"op": "add", "path": path, "value": value});
    for number in 0..8 {
        let action = if number < 4 { "deny" } else { "warn" };
        fixture.add(&format!("a/{number}"), with(counting(number), "action", json!(action))).await;
    }
    fixture.add("a/2-closed", patching(json!([add("/metadata/labels/x", "y"), add("/metadata/name", "z")]))).await;
    fixture.add("a/2-dryrun", with(counting(30), "action", json!("dryrun"))).await;
    fixture.add("a/2-dryrun-too", with(counting(31), "action", json!("dryrun"))).await;
    // This one is too large to be passed on as a change.
    fixture.add("a/5-large", patching(json!([add("/metadata/annotations/a", &"x".repeat(70_000))]))).await;
    fixture.add("cluster", counting(9)).await;
    let mutation = fixture.mutate(&create(&pod("a"))).await;
    let expected = json!({
        "tier": "web", "n0": "1", "n1": "2", "n2": "set", "n3": "4", "n4": "5", "n5": "set", "n6": "7", "n7": "8", "n9": "9",
    });
    assert_eq!(mutation.object.unwrap()["metadata"]["labels"], expected);
    assert_eq!(
        lines(&mutation.findings),
        ["2-closed: the policy returned a patch that changes metadata.name, which it may not"]
    );

    let of = |name: &str| mutation.findings.iter().find(|finding| finding.policy.id().name == name).unwrap();
    for (name, is_applied, line) in
        [("3", true, r#"n3: "4""#), ("2-dryrun", false, r#"n30: "4""#), ("2-dryrun-too", false, r#"n31: "4""#)]
    {
        let patched = of(name).patched.as_ref().unwrap();
        let diff = Vec::from_iter(patched.changes.iter().flat_map(|change| change.diff_lines(true)));
        assert_eq!((patched.is_applied, diff), (is_applied, vec![format!("+ /metadata/labels/{line}")]));
    }
    for (name, count) in [("3", 4), ("7", 8)] {
        let seen: Value = of(name).earlier_changes.applied_to(&of(name).input).parse().unwrap();
        assert_eq!(seen["object"]["metadata"]["labels"].as_object().unwrap().len(), count);
    }
}

#[tokio::test]
async fn a_source_is_asked_for_its_patch_and_for_its_violations_in_their_own_stages() {
    let mut fixture = Fixture::new(&[]);
    let both = r#"package p
        patch contains {"op": "copy", "from": "/data/a", "path": "/metadata/labels/a"} if {
            print("patching")
            witgate.get({"apiVersion": "v1", "kind": "ConfigMap", "name": "switch"})
        }
        violation contains {"msg": "unlabelled"} if not input.review.object.metadata.labels.a"#;
    fixture.add("a/both", json!({"source": {"rego": both}})).await;
    fixture.add("a/only", counting(0)).await;
    fixture.world = witgate_evaluate::Files::new([object("ConfigMap", "a", "switch", json!({}))]);
    let review = create(&with(pod("a"), "data", json!({"a": "b"})));
    let mutation = fixture.mutate(&review).await;
    assert_eq!(mutation.object.unwrap()["metadata"]["labels"], json!({"tier": "web", "a": "b", "n0": "2"}));
    assert_eq!((lines(&mutation.findings).len(), &*mutation.findings[0].log), (0, "patching\n"));

    let findings = fixture.findings(&review).await;
    assert_eq!((lines(&findings), &*findings[0].log), (vec!["both: unlabelled".to_owned()], ""));
    let lane = witgate_evaluate::Lane { tenant: true, fail_closed: true };
    assert_eq!([true, false].map(|mutating| fixture.set().interests(lane, mutating).len()), [2, 1]);
}
