//! The rule `patch`.

use serde_json::{Value, json};
use witgate_rego::{Change, Dialect, Engine, PatchStep};

use crate::{engine_with, files, messages};

const INPUT: &str =
    r#"{"object": {"list": [{"n": "a"}, {"n": "b"}, {"n": "c"}], "map": {}, "none": null, "user": 1000680000}}"#;

/// The object after a policy's patch, as the standard applies it.
fn patched(rules: &str) -> Result<Value, String> {
    let (mut engine, id) = engine_with(rules, "{}", INPUT);
    assert!(engine.analyze(id).mutates);
    let step = engine.mutate(id, Vec::new(), Vec::new()).0.map_err(|error| error.to_string())?;
    let PatchStep::Done(patch) = step else { panic!("{step:?}") };
    let patch: json_patch::Patch = serde_json::from_str(patch.as_deref().unwrap_or("[]")).expect("a JSON Patch");
    let mut object = INPUT.parse::<Value>().expect("JSON")["object"].take();
    json_patch::patch(&mut object, &patch).map(|()| object).map_err(|error| error.to_string())
}

fn set_of(operations: &[(&str, &str, Value)]) -> String {
    let rule =
        |(op, path, value): &(_, _, _)| format!("patch contains {}\n", json!({"op": op, "path": path, "value": value}));
    operations.iter().map(rule).collect()
}

#[test]
fn in_a_set_each_index_means_the_item_that_the_policy_saw() {
    let object = patched(&set_of(&[
        ("remove", "/list/0", json!(null)),
        ("remove", "/list/1", json!(null)),
        ("add", "/list/2", json!("x")),
        ("add", "/list/2", json!("y")),
        ("add", "/list/2/seen", json!(true)),
        ("add", "/list/-", json!("last-1")),
        ("add", "/list/-", json!("last-2")),
        ("test", "/list/0/n", json!("a")),
    ]));
    assert_eq!(object.unwrap()["list"], json!(["x", "y", {"n": "c", "seen": true}, "last-1", "last-2"]));
    let twelve = r#"patch contains {"op": "add", "path": "/map/many", "value": numbers.range(0, 11)}
        patch contains {"op": "remove", "path": $"/map/many/{at}"} if some at in [2, 10]"#;
    assert_eq!(patched(twelve).unwrap()["map"]["many"], json!([0, 1, 3, 4, 5, 6, 7, 8, 9, 11]));
}

#[test]
fn an_array_keeps_its_order() {
    let rules = r#"patch := [{"op": "remove", "path": "/list/0"}, {"op": "remove", "path": "/list/1"},
        {"op": "move", "from": "/map", "path": "/moved"}, {"op": "add", "path": "/map/a", "value": 1}]"#;
    let object = patched(rules).unwrap();
    assert_eq!(
        [&object["list"], &object["map"], &object["moved"]],
        [&json!([{"n": "b"}]), &json!({"a": 1}), &json!({})]
    );
}

#[test]
fn adding_makes_the_missing_maps_and_a_missing_list_but_no_missing_item() {
    let object = patched(&set_of(&[
        ("add", "/map/a~1b/c/d", json!(1)),
        ("add", "/map/a~1b/c/e", json!(2)),
        ("add", "/none/8080", json!(3)),
        ("add", "/new/items/-", json!(4)),
        ("add", "/new/items/-", json!(5)),
        ("add", "/list/1/limits/cpu", json!(6)),
    ]));
    let object = object.unwrap();
    assert_eq!(object["map"], json!({"a/b": {"c": {"d": 1, "e": 2}}}));
    assert_eq!([&object["none"], &object["new"]], [&json!({"8080": 3}), &json!({"items": [4, 5]})]);
    assert_eq!(object["list"][1], json!({"n": "b", "limits": {"cpu": 6}}));
    for (op, path) in [("add", "/list/7/a"), ("add", "/new/0/a"), ("add", "/user/a/b"), ("replace", "/new/a")] {
        assert!(patched(&set_of(&[(op, path, json!(1))])).unwrap_err().contains("path is invalid"), "{path}");
    }
}

#[test]
fn a_large_integer_of_the_request_stays_an_integer() {
    let object = patched(r#"patch contains {"op": "add", "path": "/copy", "value": {input.review.object.user}}"#);
    assert_eq!(object.unwrap()["copy"].to_string(), "[1000680000]");
}

#[test]
fn a_wrong_shape_is_refused_or_fails() {
    for (rules, expected) in [("patch := 1", "but it is a number"), ("patch contains \"a\"", "but it holds a string")] {
        let refusal = Engine::default().load(files([format!("package p\n{rules}")]), Dialect::Inline, "{}");
        assert!(refusal.expect_err(rules).message.contains(expected), "{rules}");
    }
    for (rules, expected) in [
        ("patch := input.review.object.map", "but it is of type object"),
        ("patch contains input.review.object.user", "but it holds a value of type number"),
        ("patch := input.review.object.list", "needs a string as its `op`"),
    ] {
        assert!(patched(rules).expect_err(rules).contains(expected), "{rules}");
    }
}

#[test]
fn a_patch_that_may_be_a_helper_of_an_older_policy_changes_nothing() {
    let operation = r#"patch contains {"op": "remove", "path": "/map"}"#;
    let violation = r#"violation contains {"msg": "no"}"#;
    for (rules, warning) in [
        (format!("{operation}\n{violation} if count(patch) > 0"), Some("`violation` uses it")),
        (format!("patch := 3\n{violation}"), Some("but it is a number")),
        (format!("patch := input.review.object.list[2].n\n{violation}"), Some("may be no set or array")),
        (format!("patch(text) := text\n{violation} if patch(true)"), None),
    ] {
        let (mut engine, id) = engine_with(&rules, "{}", INPUT);
        let analysis = engine.analyze(id);
        assert!(analysis.validates && !analysis.mutates, "{rules}");
        assert_eq!(analysis.warnings.len(), usize::from(warning.is_some()), "{:?}", analysis.warnings);
        assert!(analysis.warnings.iter().zip(warning).all(|(found, wanted)| found.message.contains(wanted)), "{rules}");
        assert_eq!(messages(engine.review(id, Vec::new())), ["no"]);
    }
    let (engine, id) = engine_with(&format!("{operation}\n{violation}"), "{}", INPUT);
    let analysis = engine.analyze(id);
    assert!(analysis.validates && analysis.mutates && analysis.warnings.is_empty());

    let mut engine = Engine::default();
    let template =
        "package p\npatch[{\"op\": \"remove\", \"path\": \"/map\"}] { true }\nviolation[{\"msg\": \"m\"}] { true }";
    let id = engine.load(files([template]), Dialect::V0, "{}").unwrap().id;
    let analysis = engine.analyze(id);
    assert!(!analysis.mutates && analysis.warnings[0].message.contains("never by a ConstraintTemplate"));
}

#[test]
fn a_policy_sees_the_changes_to_its_input() {
    let (mut engine, id) = engine_with(r#"violation contains {"msg": json.marshal(input.review.object)}"#, "{}", INPUT);
    let change = |path: &str, had_value, value: Option<&str>| Change {
        path: path.into(),
        had_value,
        value: value.map(Into::into),
    };
    let changes = [
        change("/list/1", false, Some("1")),
        change("/list/0", true, None),
        change("/list/2/n", true, Some("2")),
        change("/map/a~1b", false, Some("[3]")),
        change("/user", true, None),
    ];
    engine.patch_input(&changes).unwrap();
    let expected = json!({"list": [1, {"n": "b"}, {"n": 2}], "map": {"a/b": [3]}, "none": null});
    assert_eq!(messages(engine.review(id, Vec::new())), [expected.to_string()]);
}
