//! Corners of the language. Each expected value is OPA's, which the test confirms by asking it.

use std::{io::Write, process::Command};

use witgate_rego::Dialect;

use crate::files;

const INPUT: &str = r#"{"xs": [1, 2, 3], "o": {"a": 1, "b": false}, "s": "abc"}"#;

/// Rules, and the JSON of `r`: empty if it is undefined.
fn check(dialect: Dialect, cases: &[(&str, &str)]) {
    let modules: Vec<_> = cases.iter().enumerate().map(|(n, (rules, _))| format!("package p{n}\n{rules}\n")).collect();
    let folder = tempfile::tempdir().expect("a folder");
    for (n, module) in modules.iter().enumerate() {
        std::fs::write(folder.path().join(format!("{n}.rego")), module).expect("a file");
    }
    let mut input = tempfile::NamedTempFile::new().expect("a file");
    input.write_all(INPUT.as_bytes()).expect("a file");
    let mut opa = Command::new("opa");
    opa.args(["eval", "--format=raw", "{name: r | r := data[name].r}"])
        .args((dialect == Dialect::V0).then_some("--v0-compatible"));
    let output =
        opa.arg("--data").arg(folder.path()).arg("--input").arg(input.path()).output().expect("opa is on PATH");
    let theirs: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));

    for (n, (rules, want)) in cases.iter().enumerate() {
        let package = format!("p{n}");
        assert_eq!(theirs.get(&package).map(ToString::to_string).unwrap_or_default(), *want, "OPA on {rules}");
        let ours = witgate_rego::evaluate(&files([&modules[n]]), dialect, &[&package, "r"], Some(INPUT), "{}");
        assert_eq!(ours.unwrap_or_else(|error| panic!("{rules}: {error}")).unwrap_or_default(), *want, "{rules}");
    }
}

#[test]
fn negation_does_not_cover_an_undefined_operand() {
    check(
        Dialect::V0,
        &[
            ("f(x) { x }\nr { not f(input.none) }", ""),
            ("f(x) { x }\nr { not f(input.o.b) }", "true"),
            ("r { not input.none == 1 }", "true"),
            ("r { not input.none != 1 }", ""),
            ("r { not count(input.none) == 1 }", ""),
            ("r { not input.o[input.none] }", ""),
            ("r { not [input.none] == [1] }", ""),
            ("q { false }\nf(x) { x }\nr { not f(q) }", ""),
        ],
    );
}

#[test]
fn v0_syntax_that_regorus_lacks_is_read_as_opa_reads_it() {
    check(
        Dialect::V0,
        &[
            ("r[x] { x := 1 } { x := 2 }\n{ x := 3 }", "[1,2,3]"),
            ("f(x) = y { x == 1; y := 5 } { x == 2; y := 6 }\nr = [f(1), f(2)]", "[5,6]"),
            ("r = a { v := input.xs\n[a, _, _] := v\n(a + 1) == 2 }", "1"),
            ("r = [y | v := input.xs\n[y, _, _] = v]", "[1]"),
            ("r = x { 1 + 2 = x }", "3"),
            ("r = [x | count(input.xs) * 2 = x]", "[6]"),
            ("r = input.xs[2] -1 * 2", "1"),
            ("r = if { in := 1; every := 2; contains := 3; if := in + every + contains }", "6"),
            ("r[\"a\"]\ndefault q = 1", r#"["a"]"#),
            ("r.a { true }", r#"["a"]"#),
            ("r = `a\n\"b\\`", r#""a\n\"b\\""#),
            ("r = x { x := set()\nx == set() }", "[]"),
            ("r = 1 { false } else { true }", "true"),
            ("r = .5 + 1", "1.5"),
            ("r = y { x = input.o; y := [x | x := x.a] }", "[1]"),
            ("r = [-input.xs[0] + 3, 6 / -count(input.xs) * 2, - 1]", "[2,-4,-1]"),
            ("xs = input.xs\no = input.o\nr = [(xs)[0], (o).a, ({1} | {2})[2]]", "[1,1,2]"),
            ("r { input.s != 1\n{1: x | x := 2} = {1: 2} }", "true"),
            ("s = {1}\nr = [[7 | s | s], [0, s | s | s], {0: 7 | s | s}]", r#"[[7],[0,[1]],{"0":7}]"#),
            ("r { {1} | {2} = {1, 2} }", "true"),
            ("r = \"a\tb\"", r#""a\tb""#),
        ],
    );
}

#[test]
fn v1_syntax_is_read_as_opa_reads_it() {
    check(
        Dialect::V1,
        &[
            (r#"r := $"{input.s}-{count($"{input.none}")}-{input.xs}\{}""#, r#""abc-11-[1, 2, 3]{}""#),
            ("r if {1, 2}[1]", "true"),
            ("r := [x | x := [input.xs[i], [y | y := input.xs[i]]]]", "[[1,[1]],[2,[2]],[3,[3]]]"),
            ("r := [i | v := [[[1], [3]]]; [y | y := input.xs[i]] == v[_][i]]", "[0]"),
            ("r if { contains(input.s, \"b\") }", "true"),
            ("r := {\"if\": {\"not\": 1}}.if.not", "1"),
            ("r[x].y contains 1 if some x in [\"a\"]", r#"{"a":{"y":[1]}}"#),
            ("r := [x | some x, x in [0, 5, 2]]", "[0,2]"),
            ("r if every x in input.s { x }", ""),
            ("r if every x in [] { count(1) == x }", "true"),
            ("r := count(v) if { v := 1; 1 < [v] }", ""),
            ("r := count(v) if { v = count(w.b); input.xs = [w] }", ""),
            ("r := [object | some object in object.get(input, \"xs\", [])]", "[1,2,3]"),
        ],
    );
}

#[test]
fn with_changes_one_statement_and_memoised_results_do_not_leak() {
    check(
        Dialect::V1,
        &[
            ("q := input.s\nr := [a, b, c] if { a := q; b := q with input.s as 1; c := q }", r#"["abc",1,"abc"]"#),
            ("f(_) := input.s\nr := [a, b] if { a := f(1); b := f(1) with input as {\"s\": 2} }", r#"["abc",2]"#),
            ("q := 1\nr := [a, q] if a := q with q as 2", "[2,1]"),
            ("g(x) := count(x) + 10\nr := n if n := count(input.xs) with count as g", "13"),
            ("r := [[x, input.s] | x := input.xs[_] with input as {\"xs\": [7, 8]}]", r#"[[7,"abc"],[8,"abc"]]"#),
        ],
    );
}

#[test]
fn numbers_print_and_round_as_in_opa() {
    check(
        Dialect::V1,
        &[
            (
                r#"r := sprintf("%v", [[1 / 3, 0.1 + 0.2, 1.50, 1234567.5 * 3]])"#,
                r#""[0.33333333333333333334, 0.3, 1.50, 3.7037025e+06]""#,
            ),
            (r#"r := sprintf("%d %s %v", [1.5, 1])"#, r#""%!d(float64=1.5) %!s(int=1) %!v(MISSING)""#),
            ("r := count({1, 1.0, 1e0})", "1"),
            ("r := 9007199254740993 > 9007199254740992.5", "true"),
            ("r := 1 / 0", ""),
        ],
    );
}

#[test]
fn a_body_that_the_index_rules_out_raises_no_error() {
    let rules = ["input.s == \"x\"", "count(input.none)", "input.none", "x := input.none"]
        .map(|test| format!("f(_) := input.xs[_]\nr if {{ f(1); {test} }}"));
    check(Dialect::V1, &rules.each_ref().map(|rules| (rules.as_str(), "")));
}

#[test]
fn calls_that_branch_at_every_level_are_memoised() {
    let levels = (1..=60).map(|n| format!("f{n}(x) := f{m}(x) + f{m}(x)\n", m = n - 1)).collect::<String>();
    check(Dialect::V1, &[(&format!("f0(x) := x\n{levels}r := f60(input.xs[0])"), "1152921504606846976")]);
}

#[test]
fn a_function_named_like_an_operator_takes_its_place() {
    check(
        Dialect::V0,
        &[
            ("plus(a, b) = 5\nr = 1 + 1", "5"),
            ("and(a, b) = 5\nr = {1} & {1}", "5"),
            ("neq(a, b) = false\nr { 1 != 2 }", ""),
            ("equal(a, b) = false\nr { 1 == 1 }", ""),
            ("eq(a, b) = true\nr { 1 = 2 }", "true"),
            ("r = x { x := [y | y := count(input.xs)]; count := 1 }", "[3]"),
        ],
    );
}

#[test]
fn a_number_read_from_text_counts_and_indexes_as_in_opa() {
    check(
        Dialect::V1,
        &[
            (r#"r := [n | some s in ["1_000", "1_0.5", "1__0", "_1", "1_"]; n := to_number(s) + 1]"#, "[1001,11.5]"),
            (r#"r := [input.xs[to_number(s)] | some s in ["01", "+2", "-0", "1.0"]]"#, "[2,3,1]"),
        ],
    );
}

#[test]
fn a_tuple_that_holds_no_range_fails_only_when_it_is_compared() {
    check(
        Dialect::V1,
        &[
            ("r := count(net.cidr_contains_matches([input.xs], []))", "0"),
            (r#"r := count(net.cidr_contains_matches([input.xs], ["10.0.0.1"]))"#, ""),
            ("r := count(net.cidr_contains_matches(input.xs, []))", ""),
        ],
    );
}

#[test]
fn a_grouping_comprehension_gives_the_same_groups_once_it_is_indexed() {
    let items = r#"items := [{"k": n % 3, "n": n, "l": [n, 9]} | some n in numbers.range(0, 5)]"#;
    let groups = [
        ("[o.n | some o in items; o.k == k]", "[[0,3],[1,4],[2,5],[]]"),
        ("[[i, items[i].n] | k = items[i].k; i != k]", "[[[3,3]],[[4,4]],[[5,5]],[]]"),
        ("[o.l[0] | some o in items; o.l[_] == k]", "[[0],[1],[2],[3]]"),
        ("[n | some o in items; n := o.n; n - 1 == k]", "[[1],[2],[3],[4]]"),
        ("[o.n | some o in items; o.n > k; o.k == k]", "[[3],[4],[5],[]]"),
        ("[o.n | some o in items; o.k == k; o.n == k]", "[[0],[1],[2],[]]"),
        ("[o.n | some o in items; not o.k == k; o.n < 2]", "[[1],[0],[0,1],[0,1]]"),
    ];
    let rules = groups.map(|(group, _)| {
        format!("{items}\nr := array.slice([g | some m in numbers.range(0, 19); k := m % 4; g := {group}], 16, 20)")
    });
    check(Dialect::V1, &rules.iter().zip(groups).map(|(rules, (_, want))| (rules.as_str(), want)).collect::<Vec<_>>());
}
