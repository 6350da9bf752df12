//! Gatekeeper's convention: input, results, errors, the inventory and the log.

use witgate_rego::{Dialect, Engine, Moment, Step, Violation};

use crate::{engine_with, files, messages};

fn verdict(rules: &str, parameters: &str, review: &str) -> Vec<String> {
    let (mut engine, id) = engine_with(rules, parameters, review);
    messages(engine.review(id, Vec::new()))
}

fn failure(rules: &str) -> String {
    let (mut engine, id) = engine_with(rules, "{}", r#"{"xs": [1, 2]}"#);
    engine.review(id, Vec::new()).0.expect_err("an error").to_string()
}

/// A rule whose message shows the expression.
fn showing(expression: &str) -> String {
    format!("violation[{{\"msg\": sprintf(\"%v\", [{expression}])}}]")
}

#[test]
fn input_holds_exactly_the_review_and_the_parameters() {
    assert_eq!(
        verdict(&showing("input"), r#"{"a": 1}"#, r#"{"b": 2}"#),
        [r#"{"parameters": {"a": 1}, "review": {"b": 2}}"#]
    );
    assert_eq!(verdict(&showing("input.parameters"), "null", "{}"), ["{}"]);
    assert_eq!(verdict(&showing("input.other"), "{}", "{}"), [""; 0]);
}

#[test]
fn numbers_of_the_review_pass_through_a_float_and_parameters_do_not() {
    let numbers = "[999999, 1000000, 1.50, 9007199254740993]";
    assert_eq!(verdict(&showing("input.review"), "{}", numbers), ["[999999, 1e+06, 1.5, 9.007199254740992e+15]"]);
    assert_eq!(verdict(&showing("input.parameters"), numbers, "{}"), [numbers]);
}

#[test]
fn results_lose_other_keys_and_then_collapse() {
    let rules = r#"violation[v] { v := [{"msg": "b", "x": 1}, {"msg": "b", "details": {}}, {"msg": "a", "details": {2, 1}}][_] }"#;
    let (mut engine, id) = engine_with(rules, "{}", "{}");
    let violation = |message: &str, details: &str| Violation { message: message.into(), details: details.into() };
    assert_eq!(
        engine.review(id, Vec::new()).0.unwrap(),
        Step::Done(vec![violation("a", "[1,2]"), violation("b", "{}")])
    );
}

#[test]
fn inline_rego_takes_either_syntax() {
    for rules in [
        r#"violation[{"msg": "m"}] { in := 1; in == 1 }"#,
        r#"violation contains {"msg": "m"} if 1 in [1]"#,
        r#"violation[{"msg": "m"}] if true"#,
        "import rego.v1\nimport input.review\nviolation contains {\"msg\": \"m\"} if review",
    ] {
        assert_eq!(verdict(rules, "{}", "{}"), ["m"], "{rules}");
    }
}

#[test]
fn an_error_fails_the_review_even_under_negation() {
    let conflict = "f(_) = x { x := input.review.xs[_] }\n";
    for body in ["f(1)", "not f(1)", "[1 | f(1)]", "f(1); input.parameters.absent[_]"] {
        let error = failure(&format!("{conflict}violation[{{\"msg\": \"m\"}}] {{ {body} }}"));
        assert_eq!(error, "m0:2: eval_conflict_error: functions must not produce multiple outputs for same inputs");
    }
    assert!(failure(&showing(r#"{1: x | x := input.review.xs[_]}"#)).ends_with("object keys must be unique"));
    assert!(failure(&showing(r#"regex.match(`\pL{900}\pL{900}`, "")"#)).contains("limit of 4 MiB"));
}

#[test]
fn programs_of_one_source_keep_their_own_parameters_across_requests() {
    let rules = r#"package p
        allowed := {name | name := lower(input.parameters.names[_])}
        violation[{"msg": name}] { name := input.review[_]; not allowed[name] }"#;
    let mut engine = Engine::default();
    let ids = [r#"{"names": ["A", "B"]}"#, r#"{"names": ["B", "C"]}"#]
        .map(|parameters| engine.load(files([rules]), Dialect::V0, parameters).unwrap().id);
    for (review, want) in [(r#"["a", "c"]"#, [["c"], ["a"]]), (r#"["b", "d"]"#, [["d"], ["d"]])] {
        engine.set_input(review, Moment::default()).unwrap();
        assert_eq!(ids.map(|id| messages(engine.review(id, Vec::new()))), want);
    }
    engine.unload(ids[0]);
    assert_eq!(engine.review(ids[0], Vec::new()).0.unwrap_err().to_string(), "no program 0 is loaded");
    assert_eq!(messages(engine.review(ids[1], Vec::new())), ["d"]);
}

#[test]
fn the_inventory_follows_puts_and_deletes() {
    let (mut engine, id) = engine_with(&showing("data.inventory"), "{}", "{}");
    let mut after = |path: &[&str], object| {
        engine.update_inventory(path, object).unwrap();
        messages(engine.review(id, Vec::new())).remove(0)
    };
    assert_eq!(after(&["a", "x"], None), "{}");
    assert_eq!(after(&["a", "y"], Some("1")), r#"{"a": {"y": 1}}"#);
    assert_eq!(after(&["a", "x"], Some(r#"{"k": "v"}"#)), r#"{"a": {"x": {"k": "v"}, "y": 1}}"#);
    assert_eq!(after(&["a", "y"], Some("2")), r#"{"a": {"x": {"k": "v"}, "y": 2}}"#);
    assert_eq!(after(&["a", "x"], None), r#"{"a": {"y": 2}}"#);
    assert_eq!(after(&["a", "y"], None), "{}");
}

#[test]
fn a_program_says_which_kinds_of_the_inventory_it_mentions() {
    for (expression, want) in [
        ("1", vec![]),
        (r#"data.inventory.cluster.v1.Node[_]"#, vec![("v1", "Node")]),
        (r#"data.inventory.namespace[_][_].Ingress"#, vec![("", "Ingress")]),
        (r#"data["inventory"]"#, vec![("", "")]),
    ] {
        let mut engine = Engine::default();
        let program = engine.load(files([format!("package p\n{}", showing(expression))]), Dialect::V0, "{}").unwrap();
        let kinds = engine.analyze(program.id).inventory_kinds;
        assert_eq!(kinds.iter().map(|(version, kind)| (&**version, &**kind)).collect::<Vec<_>>(), want);
        assert_eq!(program.reads_inventory, !want.is_empty());
    }
}

#[test]
fn print_goes_to_a_bounded_log() {
    let (mut engine, id) =
        engine_with(r#"violation[{"msg": "m"}] { print("a", input.review[_], input.none) }"#, "{}", "[1, 2]");
    assert_eq!(engine.review(id, Vec::new()).1, "a 1 <undefined>\na 2 <undefined>\n");
    let (mut engine, id) = engine_with("violation[input.review] { print(numbers.range(1, 99999)[_]) }", "{}", "{}");
    assert_eq!(engine.review(id, Vec::new()).1.len(), 256 << 10);
}

#[test]
fn time_and_randomness_come_from_the_moment() {
    let (mut engine, id) = engine_with(&showing(r#"[time.now_ns(), uuid.rfc4122("k")]"#), "{}", "{}");
    let [first, again, other] = [(7, 1), (7, 1), (1_800_000_000_000_000_000, 2)].map(|(now, seed)| {
        engine.set_input("{}", Moment { now, seed }).unwrap();
        messages(engine.review(id, Vec::new())).remove(0)
    });
    assert_eq!(first, again);
    assert!(first.starts_with("[7, ") && other.starts_with("[1800000000000000000, "), "{first} {other}");
    assert_ne!(first.split(' ').next_back(), other.split(' ').next_back());
}

#[test]
fn a_request_that_cannot_be_read_is_refused_and_the_last_one_is_not_judged_in_its_place() {
    let (mut engine, id) = engine_with(&showing("count(json.marshal(input.review))"), "{}", "{}");
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    engine.set_input(&nested(512), Moment::default()).unwrap();
    assert_eq!(messages(engine.review(id, Vec::new())), ["1024"]);
    for (review, cause) in
        [(nested(513), "limit of 512 levels"), ("[1,]".into(), "byte 3"), ("\"a".into(), "invalid JSON")]
    {
        let error = engine.set_input(&review, Moment::default()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(engine.review(id, Vec::new()).0.unwrap_err().to_string(), "no request is set");
    }
}

#[test]
fn a_grouping_comprehension_searches_only_a_few_times() {
    let rules = r#"violation[{"msg": "twice"}] {
        host := input.review[_]
        count([i | other := input.review[i]; print("."); other == host]) == 2
    }"#;
    let hosts: Vec<_> = (0..200).map(|n| n % 199).collect();
    let (mut engine, id) = engine_with(rules, "{}", &format!("{hosts:?}"));
    let (step, log) = engine.review(id, Vec::new());
    assert!(log.lines().count() <= 10 * hosts.len(), "{} steps", log.lines().count());
    assert_eq!(messages((step, log)), ["twice"]);
}

#[test]
fn a_number_of_any_spelling_is_json_in_the_details() {
    let rule = r#"violation[{"msg": "a", "details": [to_number(t) | t := input.parameters[_]]}] { true }"#;
    let (mut engine, id) = engine_with(rule, r#"["007", "+1", "-.5", "2.", "1.50"]"#, "{}");
    let expected = Violation { message: "a".into(), details: "[7,1,-0.5,2,1.50]".into() };
    assert_eq!(engine.review(id, Vec::new()).0.unwrap(), Step::Done(vec![expected]));
}

#[test]
fn a_line_may_be_as_long_as_the_source() {
    let names = (0..10_000).map(|n| format!("{{\"image-{n}\"}}, ")).collect::<String>();
    let text = "a".repeat(70_000);
    let body = format!(r#"count([{names}1]) == 10001; count(["{text}", {{"{text}": 1}}]) == 2; "{text}" != "b""#);
    let (mut engine, id) = engine_with(&format!(r#"violation[{{"msg": "long"}}] {{ {body} }}"#), "{}", "{}");
    assert_eq!(messages(engine.review(id, Vec::new())), ["long"]);
}
