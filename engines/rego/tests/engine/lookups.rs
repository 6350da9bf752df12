//! Reads that the host answers between rounds.

use witgate_rego::{Answer, Query, Step};

use crate::{engine_with, messages};

const GET: &str = r#"get(name) = witgate.get({"apiVersion": "v1", "kind": "Secret", "name": name})"#;

/// The names asked for in each round, then the messages. Only the Secret `a` exists, and it names `b`.
fn rounds(rules: &str) -> (Vec<String>, Vec<String>) {
    let (mut engine, id) = engine_with(&format!("{GET}\n{rules}"), "{}", r#"["a", "b"]"#);
    let mut asked = Vec::new();
    let mut answers = Vec::new();
    loop {
        let result = engine.review(id, answers.clone());
        let Ok(Step::Needs(queries)) = result.0 else { return (asked, messages(result)) };
        asked.push(queries.iter().filter_map(|query| query.name.clone()).collect());
        let objects =
            |query: &Query| Vec::from_iter((query.name.as_deref() == Some("a")).then(|| r#"{"next": "b"}"#.into()));
        answers.extend(queries.into_iter().map(|query| Answer { objects: objects(&query), query }));
    }
}

#[test]
fn independent_lookups_share_a_round() {
    let (asked, messages) = rounds(r#"violation[{"msg": name}] { name := input.review[_]; not get(name) }"#);
    assert_eq!((asked, messages), (vec!["ab".into()], vec!["b".into()]));
}

#[test]
fn a_lookup_that_depends_on_another_waits_for_it() {
    let (asked, messages) = rounds(r#"violation[{"msg": "m"}] { not get(get("a").next) }"#);
    assert_eq!((asked, messages), (vec!["a".into(), "b".into()], vec!["m".into()]));
}

#[test]
fn nothing_is_asked_on_the_strength_of_an_unanswered_lookup() {
    for absent in [
        r#"absent { not get("a") }"#,
        r#"absent { count([1 | get("a")]) == 0 }"#,
        r#"absent = false { get("a") } else = true"#,
        "default absent = true\nabsent = false { get(\"a\") }",
        "found[1] { get(\"a\") }\nabsent { count(found) == 0 }",
        r#"absent { every name in ["a"] { not get(name) } }"#,
    ] {
        // The second rule meets the memoised outcome.
        let rule = r#"violation[{"msg": "m"}] { absent; not get("forbidden") }"#;
        assert_eq!(rounds(&format!("{absent}\n{rule}\n{rule}")), (vec!["a".into()], vec![]), "{absent}");
    }
}

#[test]
fn a_list_and_external_data_are_asked_as_written_and_read_afresh_for_each_request() {
    let list = r#"witgate.list({"apiVersion": "v1", "kind": "Pod", "namespace": "n", "labelSelector": "a=b"})"#;
    let provider = r#"external_data({"provider": "n", "keys": ["k"]})"#;
    for (call, kind, selector, want) in
        [(list, "Pod", "a=b", "[[1]]"), (provider, "ProviderRequest", r#"["k"]"#, "[1]")]
    {
        let (mut engine, id) = engine_with(&format!("violation[{{\"msg\": json.marshal({call})}}]"), "{}", "{}");
        for _ in 0..2 {
            let Ok(Step::Needs(mut queries)) = engine.review(id, Vec::new()).0 else { panic!("no query") };
            let query = queries.remove(0);
            assert_eq!((&*query.kind, query.label_selector.as_deref()), (kind, Some(selector)));
            assert_eq!(query.namespace.as_deref().xor(query.name.as_deref()), Some("n"));
            assert_eq!(messages(engine.review(id, vec![Answer { query, objects: vec!["[1]".into()] }])), [want]);
        }
    }
}

#[test]
fn a_malformed_query_is_an_error() {
    for (call, want) in [
        (r#"witgate.get("x")"#, "witgate.get: takes an object, got string"),
        (r#"witgate.get({"apiVersion": "v1", "kind": "Pod"})"#, r#"witgate.get: "name" is missing or empty"#),
        (r#"witgate.list({"apiVersion": "v1", "kind": 1})"#, r#"witgate.list: "kind" must be a string, got number"#),
        (r#"witgate.list({"name": "x"})"#, r#"witgate.list: unknown key "name"; the keys are"#),
        (r#"external_data({"provider": "p", "keys": [1]})"#, r#"external_data: "keys" must be an array of strings"#),
    ] {
        let (mut engine, id) = engine_with(&format!("violation[input.review] {{ not {call} }}"), "{}", "{}");
        let error = engine.review(id, Vec::new()).0.unwrap_err().to_string();
        assert!(error.starts_with(want), "{error}");
    }
}
