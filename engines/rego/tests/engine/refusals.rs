//! What is refused at load, and where the error points.

use std::process::Command;

use witgate_rego::{Diagnostic, Dialect, Engine};

use crate::files;

fn load(dialect: Dialect, texts: &[&str]) -> Result<(), Diagnostic> {
    Engine::default().load(files(texts), dialect, "{}").map(drop)
}

/// `§` marks where the error must point.
fn assert_refused(dialect: Dialect, rules: &str, cause: &str) {
    let entry = if dialect == Dialect::V1 { "violation contains input.r" } else { "violation[input.r] { true }" };
    let marked = format!("package p\n{rules}\n{entry}");
    let before = marked.split('§').next().unwrap_or_default();
    let place = (before.split('\n').count(), before.rsplit('\n').next().unwrap_or_default().chars().count() + 1);
    let error = load(dialect, &[&marked.replace('§', "")]).expect_err(rules);
    assert!(error.message.contains(cause), "{rules}: {error}");
    assert_eq!((error.line as usize, error.column as usize), place, "{rules}: {error}");
}

#[test]
fn what_opa_cannot_compile_is_refused_at_its_place() {
    for (rules, cause) in [
        ("r { y := \"é\"; z := §x + 1 }", "var x is unsafe"),
        ("r { not input.a[§_] }", "var _ is unsafe"),
        ("r[§x] { true }", "var x is unsafe"),
        ("r {\n\t§nope(1)\n}", "undefined function nope"),
        ("r { x := §count(1, 2) }", "function count takes 1 argument, got 2"),
        ("f(x) { x }\nr { §f(1, 2, 3) }", "function f takes 1 argument, got 3"),
        ("f(x) { x }\nr { §f }", "must be called"),
        ("§a { b }\nb { a }", "is recursive: data.template.a -> data.template.b -> data.template.a"),
        ("r { x := 1; §x := 2 }", "var x assigned above"),
        ("r { count := 1; x := §count([]) }", "called function count shadowed"),
        ("f(regex) { §regex.match(regex, \"a\") }", "called function regex.match shadowed"),
        ("r { §sum := sum([1]) }", "var sum referenced above"),
        ("f(§input) = 1", "must not shadow input"),
        ("r { §count(1) }", "argument 1 of count must be string or array or object or set, got number"),
        ("r { x := 1; y := [z | z := §lower(x)] }", "argument 1 of lower must be string, got number"),
        ("r { x := §sprintf(\"%v\", \"a\") }", "argument 2 of sprintf must be array, got string"),
        ("s[1]\nr { §lower(s) }", "must be string, got set"),
        ("f(x) = 1\nr { §f(1) == \"a\" }", "number can never equal string"),
        ("r { x := {y | y := input[_]}; §x == {} }", "set can never equal object"),
        ("r { x := 1; §x.a }", "a number has no members"),
        ("r { some §x }", "declared var x unused"),
        ("r = 1\n§r[1]", "conflicting rules"),
        ("default r = 1\ndefault §r = 2", "multiple default rules"),
        ("r { x := [1, §) }", "syntax error"),
        ("r { `a\nb` == §\"c }", "no closing quote"),
        ("r { 1 §in [1] }", "`in` needs Rego v1, or `import future.keywords.in`"),
        ("r = 1 §if { false }", "needs Rego v1"),
        ("r { §http.send({}) }", "http.send is not supported"),
    ] {
        assert_refused(Dialect::V0, rules, cause);
    }
}

#[test]
fn v1_refuses_what_only_v0_has() {
    for (rules, cause) in [
        ("r §{ true }", "needs `if`"),
        ("§r[1] { true }", "needs `contains`"),
        ("r if §re_match(\"a\", \"a\")", "re_match is deprecated"),
        ("r if { §input := 1 }", "must not shadow input"),
        ("r := $\"a{1}b{§nope(1)}\"", "undefined function nope"),
    ] {
        assert_refused(Dialect::V1, rules, cause);
    }
}

#[test]
fn a_template_may_import_and_read_only_what_gatekeeper_allows() {
    for import in ["input.review", "data.inventory", "rego.v1"] {
        assert_refused(Dialect::V1, &format!("import §{import}"), "bad import");
        load(Dialect::Inline, &[&format!("package p\nimport {import}\nviolation contains input.r")]).unwrap();
    }
    for reference in ["data", "data.other", "data[_]"] {
        assert_refused(Dialect::V0, &format!("r {{ §{reference} }}"), "disallowed ref");
        assert_refused(Dialect::Inline, &format!("r {{ §{reference} }}"), "disallowed ref");
    }
    let entry = "package p\nimport data.lib.a\nviolation[input.r] { a.f(data.inventory) }";
    load(Dialect::V0, &[entry, "package lib.a\nf(x) { x }"]).unwrap();
    let error = load(Dialect::V0, &[entry, "\npackage a\nf(x) { x }"]).unwrap_err();
    assert_eq!((&*error.file, error.line, error.column), ("m1", 2, 9));
    assert!(error.message.starts_with("a library's package must be below `lib`"), "{error}");
    assert!(load(Dialect::V0, &["package p\ndeny[1]"]).unwrap_err().message.contains("must define `violation`"));
}

#[test]
fn nesting_and_chains_of_rules_are_limited() {
    let policy = |value: String| load(Dialect::V0, &[&format!("package p\nviolation[input.r]\nr = {value}")]);
    policy("[".repeat(25) + &"]".repeat(25)).unwrap();
    for deep in [
        "[".repeat(100_000),
        "$\"{".repeat(50_000),
        "1+".repeat(50_000) + "1",
        "input".to_owned() + &".a".repeat(50_000),
    ] {
        let error = policy(deep).unwrap_err();
        assert!(error.message.contains("limit of 32 levels") && error.line == 3, "{error}");
    }
    let chain = |length| policy((0..length).map(|n| format!("r{n}\nr{n} = ")).collect::<String>() + "1");
    chain(190).unwrap();
    assert!(chain(5000).unwrap_err().message.contains("limit of 200 levels"));
}

#[test]
fn every_builtin_of_opa_loads_with_its_arity_or_is_refused_and_listed_in_the_manual() {
    let output = Command::new("opa").args(["capabilities", "--current"]).output().expect("opa is on PATH");
    let capabilities: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let manual = include_str!("../../../../docs/reference/rego.md");
    for builtin in capabilities["builtins"].as_array().unwrap() {
        let name = builtin["name"].as_str().unwrap();
        if name.starts_with("internal.") {
            continue;
        }
        let arguments = vec!["input.a"; builtin["decl"]["args"].as_array().map_or(0, Vec::len)].join(", ");
        if let Err(error) = load(Dialect::V0, &[&format!("package p\nviolation[input.r] {{ {name}({arguments}) }}")]) {
            assert_eq!(error.message, format!("the builtin {name} is not supported"));
            let mut families = name.match_indices('.').map(|(at, _)| format!("`{}.*`", &name[..at]));
            assert!(manual.contains(&format!("`{name}`")) || families.any(|family| manual.contains(&family)), "{name}");
        }
    }
}
