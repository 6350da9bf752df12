//! A `violation` of the wrong shape never reads as no violation.

use witgate_rego::{Analysis, Dialect, Engine, Moment};

use crate::{differential::opa::Opa, engine_with, files, messages};

/// OPA finds that they cannot give Gatekeeper a message.
const ALWAYS_WRONG: &str = r#"violation["a"]
    violation[text] { text := sprintf("%v", [input.review]) }
    violation[["a"]]
    violation { true }
    default violation = false
    default violation = []
    violation = null
    violation = {"msg": "a"}
    violation = [{"msg": "a"}]
    violation = [v | v := {"msg": "a"}]
    violation = {v | v := "a"}
    violation[{"message": "a"}]
    violation[{"message": m}] { m := input.review.text }
    violation[v] { v := {"message": input.review.text} }
    violation["a"] = {"msg": "a"}
    violation[k] = {"msg": "a"} { k := lower(input.review.text) }
    violation.msg = "a"
    violation(x) { x }
    violation[f(1)] ¶ f(x) = {"message": x}
    violation[v] { deny[v] } ¶ deny["a"]
    violation[v] { v := deny[_] } ¶ deny[{"message": "a"}]
    violation = deny ¶ deny[{"message": "a"}]
    violation[v] { v := ["a", "b"][_] }"#;

/// OPA compiles them, and one of their rules can only be wrong.
const PARTLY_WRONG: &str = r#"violation[{"msg": 1}]
    violation[{"msg": [input.review.text]}]
    violation[{}]
    violation[{"msg": "a"}] ¶ violation["b"]
    violation[{"msg": "a"}] { false } ¶ violation[{"message": "b"}]"#;

/// Only the request shows that they are wrong.
const WRONG_ON_REQUEST: &str = r#"violation[input.review.text]
    violation[input.review.no]
    violation[input.review.other]
    violation[{"msg": input.review.yes}]
    violation[{input.review.text: "a"}]
    violation[v] { v := [{"msg": "a"}, 7][_] }
    violation = input.review.yes
    violation = input.review.text
    violation = input.review.result
    violation = input.review.results"#;

/// Each gives the message `a`.
const RIGHT: &str = r#"violation[{"msg": "a", "details": 1}]
    violation[input.review.result]
    violation[{k: "a"}] { k := "msg" }
    violation[{"msg": "a"}] = true
    violation = {{"msg": "a"}}
    violation = {v | v := {"msg": "a"}}
    default violation = [] ¶ violation = {input.review.result}
    violation = {input.review.result} { true } else = false
    violation[v] { deny[m]; v := {"msg": m} } ¶ deny["a"]
    violation[v] { v := input.review.result; count([1 | v = "b"]) == 0 }
    violation[v] { v := r with r as input.review.result } ¶ r = input.review.text"#;

const REVIEW: &str = r#"{"text": "a", "yes": true, "no": false, "other": {"message": "a"}, "result": {"msg": "a"}, "results": [{"msg": "a"}]}"#;

fn modules(table: &str) -> impl Iterator<Item = String> {
    table.lines().map(|rules| format!("package p\n{}", rules.trim().replace(" ¶ ", "\n")))
}

fn loaded(module: &str, dialect: Dialect) -> (Engine, u32) {
    let mut engine = Engine::default();
    let id = engine.load(files([module]), dialect, "{}").expect(module).id;
    engine.set_input(REVIEW, Moment::default()).expect("a valid review");
    (engine, id)
}

fn analysis(texts: &[&str]) -> Analysis {
    let mut engine = Engine::default();
    let id = engine.load(files(texts), Dialect::Inline, "{}").expect("a valid policy").id;
    engine.analyze(id)
}

#[test]
fn a_template_is_refused_where_opa_finds_that_gatekeeper_cannot_read_its_results() {
    let opa = Opa::start(Dialect::V0);
    let reader = "package reader\nout[[r.msg, object.get(r, \"details\", 0)]] { data.p.violation[r] }";
    assert_eq!(opa.load_as("reader", reader), None);
    for module in [ALWAYS_WRONG, PARTLY_WRONG, WRONG_ON_REQUEST, RIGHT].into_iter().flat_map(modules) {
        let ours = Engine::default().load(files([&module]), Dialect::V0, "{}").err();
        let theirs = opa.load(&module);
        assert_eq!(ours.is_some(), theirs.is_some(), "{module}\n{ours:?}\n{theirs:?}");
    }
}

#[test]
fn inline_rego_is_refused_if_any_rule_can_only_be_wrong() {
    for module in [ALWAYS_WRONG, PARTLY_WRONG].into_iter().flat_map(modules) {
        let refusal = Engine::default().load(files([&module]), Dialect::Inline, "{}").expect_err(&module);
        assert!(refusal.message.contains("violation") && refusal.line > 1, "{module}\n{refusal}");
    }
    let module = "package p\nviolation contains {\"msg\": \"a\"}\nviolation contains $\"no {input.review.name}\"";
    let refusal = Engine::default().load(files([module]), Dialect::Inline, "{}").unwrap_err();
    let expected = r#"`violation` must be a set of objects such as {"msg": "text"}, but it holds a string"#;
    assert_eq!((refusal.line, &*refusal.message), (3, expected));
}

#[test]
fn a_template_with_a_wrong_rule_gets_a_warning_and_fails_where_that_rule_holds() {
    for module in modules(PARTLY_WRONG) {
        let (mut engine, id) = loaded(&module, Dialect::V0);
        assert_eq!(engine.analyze(id).warnings.len(), 1, "{module}");
        assert!(engine.review(id, Vec::new()).0.expect_err(&module).to_string().contains("msg"), "{module}");
    }
}

#[test]
fn a_wrong_shape_that_only_the_request_shows_is_an_error() {
    for module in modules(WRONG_ON_REQUEST) {
        for dialect in [Dialect::V0, Dialect::Inline] {
            let (mut engine, id) = loaded(&module, dialect);
            assert!(engine.review(id, Vec::new()).0.expect_err(&module).to_string().contains("msg"), "{module}");
        }
    }
}

#[test]
fn every_right_shape_loads_without_a_warning_and_gives_its_message() {
    for module in modules(RIGHT) {
        let (mut engine, id) = loaded(&module, Dialect::Inline);
        assert_eq!(engine.analyze(id).warnings, [], "{module}");
        assert_eq!(messages(engine.review(id, Vec::new())), ["a"], "{module}");
    }
    for rules in ["default violation = []\nviolation = {input.absent}", "violation[{\"msg\": \"a\"}] = false"] {
        let (mut engine, id) = engine_with(rules, "{}", "{}");
        assert_eq!(messages(engine.review(id, Vec::new())), [""; 0]);
    }
}

#[test]
fn a_rule_that_other_tools_act_on_gets_a_warning_unless_violation_uses_it() {
    let entry = "package p\nviolation contains {\"msg\": m} if some m in deny\ndeny contains \"a\"\nhelper := 1\n\
        patch := 1\ndeny_root contains \"b\"\nviolations contains 1\nallow := true\nwarn contains \"c\"";
    let warnings = analysis(&[entry, "package lib.a\nviolation contains {\"msg\": \"d\"}"]).warnings;
    let found: Vec<_> =
        warnings.iter().map(|warning| (warning.message.split('`').nth(1).unwrap(), warning.line)).collect();
    assert_eq!(found, [("patch", 5), ("deny_root", 6), ("violations", 7), ("allow", 8), ("warn", 9), ("violation", 2)]);
}

#[test]
fn a_program_looks_up_only_if_violation_depends_on_a_lookup() {
    let library = "package lib.a\nall(kind) := witgate.list({\"apiVersion\": \"v1\", \"kind\": kind})\none := 1";
    for (body, expected) in
        [("data.lib.a.all(\"Pod\")", true), ("[1 | witgate.get(input)]", true), ("data.lib.a.one", false)]
    {
        let entry = format!("package p\nviolation contains {{\"msg\": \"a\"}} if {body}");
        assert_eq!(analysis(&[&entry, library]).looks_up, expected, "{body}");
    }
}

#[test]
fn a_reference_that_no_library_defines_gets_a_warning() {
    let library = "package lib.a\none := {\"x\": 1}";
    for (body, missing) in [
        ("a.one.y", None),
        ("data.lib[input.name].one", None),
        ("data.inventory.cluster", None),
        ("a.two", Some("data.lib.a.two")),
        ("data.lib.b.one[_]", Some("data.lib.b.one")),
    ] {
        let entry = format!("package p\nimport data.lib.a\nviolation contains {{\"msg\": \"a\"}} if {body}");
        let warnings = analysis(&[&entry, library]).warnings;
        let found: Vec<_> = warnings.iter().map(|warning| warning.message.split(';').next().unwrap()).collect();
        assert_eq!(found, Vec::from_iter(missing.map(|path| format!("no library defines {path}"))), "{body}");
    }
}
