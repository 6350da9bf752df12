//! The rule `claimed_keys`.

use witgate_rego::{Claim, Dialect, Engine};

use crate::{engine_with, files, messages};

const INPUT: &str = r#"{"object": {"hosts": ["a", "b"], "number": 1, "odd": {"key": "a", "owner": "b"}}}"#;

fn claimed(rules: &str) -> Result<Vec<Claim>, String> {
    let (mut engine, id) = engine_with(rules, r#"{"noun": "host"}"#, INPUT);
    assert!(engine.analyze(id).claims);
    engine.claims(id).0.map_err(|error| error.to_string())
}

#[test]
fn claims_are_strings_or_objects_in_a_set_or_an_array() {
    let plain = Ok(vec![Claim::of_key("a"), Claim::of_key("b")]);
    assert_eq!(claimed("claimed_keys contains host if some host in input.review.object.hosts"), plain);
    assert_eq!(claimed("claimed_keys := input.review.object.hosts"), plain);
    assert_eq!(claimed("claimed_keys := input.review.object.absent"), Ok(Vec::new()));
    let whole = r#"claimed_keys := [{"key": "k", "parent": null, "sharedBy": "s", "noun": input.parameters.noun}]"#;
    let expected = Claim { shared_by: Some("s".into()), noun: Some("host".into()), ..Claim::of_key("k") };
    assert_eq!(claimed(whole), Ok(vec![expected]));
}

#[test]
fn each_entry_rule_is_optional_and_has_its_own_reads() {
    let claims = "claimed_keys := input.review.object.hosts";
    let (mut engine, id) = engine_with(claims, "{}", INPUT);
    assert_eq!(messages(engine.review(id, Vec::new())), [""; 0]);

    let violation =
        r#"violation contains {"msg": claimed_keys[0]} if { not input.review.dryRun; not data.inventory.x }"#;
    let (mut engine, id) = engine_with(&format!("{claims}\n{violation}"), "{}", INPUT);
    assert_eq!(messages(engine.review(id, Vec::new())), ["a"]);
    assert_eq!(engine.claims(id).0.unwrap().len(), 2);

    let template = format!("package p\n{claims}\nviolation[{{\"msg\": \"m\"}}] {{ true }}");
    let id = engine.load(files([template]), Dialect::V0, "{}").unwrap().id;
    let analysis = engine.analyze(id);
    assert!(!analysis.claims && analysis.warnings[0].message.contains("never in a ConstraintTemplate"));
}

#[test]
fn what_cannot_claim_the_right_keys_is_refused() {
    let get = r#"witgate.get({"apiVersion": "v1", "kind": "Pod", "name": "a"})"#;
    for (rules, expected) in [
        (r#"claimed_keys := "a""#, "but it is a string"),
        (r#"claimed_keys[host] := true if some host in input.review.object.hosts"#, "but it is an object"),
        ("claimed_keys contains 1", "but it holds a number"),
        ("claimed_keys contains \"a\"\nclaimed_keys contains count(input.review.object)", "but it holds a number"),
        ("claimed_keys(x) := [x]", "must be a rule"),
        (r#"claimed_keys contains {"key": input.review.object.a, "shared_by": "b"}"#, "no field `shared_by`"),
        (r#"claimed_keys := [{"name": host} | some host in input.review.object.hosts]"#, "no field `name`"),
        (&format!("claimed_keys contains name\nname := {get}.metadata.name"), "cannot call witgate.get"),
        (r#"claimed_keys := external_data({"provider": "p", "keys": []})"#, "cannot call external_data"),
        ("claimed_keys := [key | data.inventory.cluster[key]]", "cannot read data.inventory"),
        ("claimed_keys contains input.review.namespace", "cannot read input.review.namespace"),
        ("claimed_keys := [input.review.name | true]", "cannot read input.review.name"),
        ("claimed_keys contains input.object.a", "cannot read input.object"),
        ("claimed_keys contains key if { review := input.review; key := review.name }", "read input.review.name"),
        (r#"claimed_keys contains object.get(input, ["review", "name"], "")"#, "read input.review.name"),
        ("claimed_keys contains \"a\" if every x in [1] { input.review.oldObject[x] }", "input.review.oldObject"),
    ] {
        let refusal = Engine::default().load(files([format!("package p\n{rules}")]), Dialect::Inline, "{}");
        let refusal = refusal.expect_err(rules);
        assert!(refusal.message.contains(expected) && refusal.line > 1, "{rules}: {refusal:?}");
    }
}

#[test]
fn a_wrong_shape_that_depends_on_the_object_is_an_error() {
    for (rules, expected) in [
        ("claimed_keys := input.review.object.number", "but it is of type number"),
        ("claimed_keys contains input.review.object.hosts", "but it holds a value of type array"),
        ("claimed_keys contains input.review.object.odd", "no field `owner`"),
        (r#"claimed_keys contains {"key": input.review.object.number}"#, "`key` must be a string, got number"),
        (r#"claimed_keys contains {"noun": "host"}"#, "needs the field `key`"),
    ] {
        let error = claimed(rules).expect_err(rules);
        assert!(error.contains(expected), "{rules}: {error}");
    }
}
