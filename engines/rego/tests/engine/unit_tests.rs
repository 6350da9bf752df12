//! Rego's own unit tests, beside the real `opa test`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    process::Command,
};

use serde_json::Value;
use witgate_fuzz::Random;
use witgate_rego::{
    File, Moment, capabilities,
    testing::{Outcome, Tester, outline_of},
};

use crate::{differential::programs, files};

const POLICY: &str = r#"package a

default allow := false

allow if {
	input.x == 1
	input.y
}

allow if {
	z := input.z
	count(z) > 1
	input.w == "q"
}

size(x) := "one" if {
	x == 1
} else := "two" if {
	x == 2
} else := "many"

code("a") := 1
code("b") := 2

deny contains message if {
	some c in input.containers
	some i
	c.ports[i] == 22
	message := sprintf("%v",
		[c.name])
}

table := {
	"a": count([1]),
	"b": [x |
		some x in [1, 2]
		x > 1
	],
}

unused := 4

named if {
	every c in input.containers {
		c.name
		c.image
	}
}

owner := witgate.get({"apiVersion": "v1", "kind": "ConfigMap", "name": input.name}).data.owner

status := http.send({"method": "get", "url": input.url}).status_code

twice(x) := double(x) + x
double(x) := y if y := x * 2

chained if {
	input.a
} {
	input.b
}
"#;

const TESTS: &str = r#"package a

test_allowed if {
	allow with input as {"x": 1, "y": true}
}
test_allowed if not allow with input as {"z": [1, 2], "w": "r"}
test_allowed if allow with input.x as 1
todo_test_later if false
todo_test_later if false
test_functions if { size(2) == "two"; code("b") == 2; table.a == 1; not named with input.containers as [{}] }
test_chained if chained with input.b as 1
test_denied if {
	print("checking", input.absent, {1})
	deny == {"web"} with input as {
		"containers": [{"name": "web", "ports": [22]}],
		"limit": data.limits.cpu,
	}
}
test_data if { data.limits.cpu == 2; data.limits.cpu == 3 with data.limits as {"cpu": 3} }
test_rule_is_replaced if allow with allow as true
test_function_is_replaced if twice(1) == 8 with double as 7
test_builtin_is_replaced if time.now_ns() == 5 with time.now_ns as 5
again(x) := twice(x + 10)
test_replacement_calls_its_caller if twice(1) == 34 with double as again
config_map(query) := {"data": {"owner": query.name}}
test_lookup if owner == "web" with input.name as "web" with witgate.get as config_map
test_absent_builtin if status == 200 with input.url as "u" with http.send as {"status_code": 200}
test_not_boolean := 3
test_object := {"a": true}
test_set contains 1
test_function(_) := true
default test_default := true
test_default := false if false
test_else if false
else := true
group.test_inside if true
group["a b"].test_inside if false
test_deep.a.b if true
test_entry["k"] := false
test_true_entry.k := true
test_cases[name] if { some name in ["a", "b"]; name == "a" }
test_cases[name] if some name in ["c"]
test_nested[case.name][n] if { some case in [{"name": "a"}, {"name": "b"}]; some n in [1, 2]; n == 1 }
test_computed[sprintf("n%d", [n])] if { some n in [1, 2]; n < 2 }
test_tail[name].z if { some name in ["q", "r"]; name == "q" }
test_prefix.a[name] if { some name in ["q", "r"]; name == "r" }
test_values[n] := {"u": true, "v": n == 1} if some n in [1, [2]]
test_no_cases[name] if some name in []
test_sets[x] contains 1 if some x in ["a"]
both := x if some x in [1, 2]
test_conflict if both
test_builtin_error if 1 / 0
"#;

const DATA: &str = r#"{"limits": {"cpu": 2}}"#;

fn named(texts: &[&str]) -> Vec<File> {
    files(texts).into_iter().map(|file| File { name: file.name + ".rego", ..file }).collect()
}

/// What `opa` prints and whether it succeeds, with the files and the engine's capabilities in its directory.
fn opa(arguments: &str, texts: &[&str]) -> (String, bool) {
    let directory = tempfile::tempdir().expect("a directory");
    let write = |name: &str, text: &str| fs::write(directory.path().join(name), text).expect("a file");
    named(texts).iter().for_each(|file| write(&file.name, &file.text));
    write("data.json", DATA);
    write("witgate.capabilities", &capabilities());
    let mut wider: Value = capabilities().parse().expect("JSON");
    let send =
        r#"{"name": "http.send", "decl": {"type": "function", "args": [{"type": "any"}], "result": {"type": "any"}}}"#;
    wider["builtins"].as_array_mut().expect("builtins").push(send.parse().expect("JSON"));
    write("wider.capabilities", &wider.to_string());
    let output =
        Command::new("opa").args(arguments.split(' ')).current_dir(&directory).output().expect("opa is on PATH");
    (String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(), output.status.success())
}

fn opa_json(arguments: &str, texts: &[&str]) -> Value {
    let (printed, _) = opa(&format!("test . --capabilities wider.capabilities {arguments}"), texts);
    printed.parse().unwrap_or_else(|_| panic!("{printed}"))
}

fn verdicts(texts: &[&str], coverage: bool) -> BTreeMap<String, &'static str> {
    let (mut tester, loaded) = Tester::load(named(texts), DATA, coverage).expect("sound modules");
    let word = |passed| if passed { "pass" } else { "fail" };
    let mut found = BTreeMap::new();
    for (test, index) in loaded.tests.iter().zip(0..) {
        let name = format!("{}:{}", test.name, test.line.number);
        if test.is_skipped {
            found.insert(name, "skip");
            continue;
        }
        let Outcome { passed, cases, .. } = tester.run(index, Moment::default());
        found.extend(cases.iter().map(|case| (format!("{name}/{}", case.name), word(case.passed))));
        found.insert(name, passed.map_or("error", word));
    }
    found
}

fn verdicts_of_opa(texts: &[&str], flags: &str) -> BTreeMap<String, &'static str> {
    fn add(name: String, result: &Value, is_test: bool, found: &mut BTreeMap<String, &'static str>) {
        let cases = result["sub_results"].as_object().into_iter().flatten();
        cases.for_each(|(case, result)| add(format!("{name}/{case}"), result, false, found));
        if is_test || result.get("sub_results").is_none() {
            found.insert(
                name,
                ["error", "fail", "skip"].into_iter().find(|word| result.get(word).is_some()).unwrap_or("pass"),
            );
        }
    }
    let mut found = BTreeMap::new();
    for result in opa_json(&format!("--format=json{flags}"), texts).as_array().expect("results") {
        let [package, name] = ["package", "name"].map(|key| result[key].as_str().expect("a name"));
        add(format!("{package}.{name}:{}", result["location"]["row"]), result, true, &mut found);
    }
    found
}

#[test]
fn tests_are_found_named_and_judged_as_by_opa() {
    let expected = verdicts_of_opa(&[POLICY, TESTS], "");
    assert_eq!(BTreeSet::from_iter(expected.values()).len(), 4, "{expected:?}");
    assert_eq!(verdicts(&[POLICY, TESTS], false), expected);
    assert_eq!(verdicts(&[POLICY, TESTS], true), expected);
}

#[test]
fn tests_in_v0_are_judged_as_by_opa_beside_modules_in_v1() {
    let old = r#"package old["a-b"]
import data.a
test_a { a.allow with input as {"x": 1, "y": 1} } { a.allow }
test_if { if := 1; any([if == 1]) }
test_set[x] { x := "a" }
test_keys[x] = true { x := ["a", "b"][_]; x != "b" }
"#;
    let new = "package a\nimport rego.v1\nallow if input.x == 1\ntest_new if not allow";
    assert_eq!(verdicts(&[old, new], false), verdicts_of_opa(&[old, new], " --v0-compatible"));
}

#[test]
fn the_same_lines_are_covered_as_for_opa() {
    let tests = TESTS.split("test_not_boolean").next().unwrap().replace("test_allowed if allow with input.x as 1", "");
    let texts = [POLICY, &tests.replace("todo_test_", "not_a_test_")];
    let (mut tester, loaded) = Tester::load(named(&texts), DATA, true).unwrap();
    let ran = (0..loaded.tests.len() as u32).flat_map(|index| tester.run(index, Moment::default()).covered);
    let covered: BTreeSet<_> = ran.map(|line| (line.file, line.number)).collect();
    let counted: BTreeSet<_> = loaded.lines.iter().map(|line| (line.file, line.number)).collect();
    let report = opa_json("--coverage", &texts);
    let of_opa = |key: &str| {
        let rows = |range: &Value| range["start"]["row"].as_u64().unwrap()..=range["end"]["row"].as_u64().unwrap();
        let ranges = |file| report["files"][format!("m{file}.rego")][key].as_array().into_iter().flatten();
        (0..2).flat_map(|file| ranges(file).flat_map(rows).map(move |row| (file, row as u32))).collect::<BTreeSet<_>>()
    };
    assert_eq!(covered, of_opa("covered"));
    assert_eq!(&counted - &covered, of_opa("not_covered"));
}

/// The result of the one test in `rules`, with what it printed and the clues.
fn story(rules: &str) -> String {
    let (mut tester, _) =
        Tester::load(named(&[POLICY, &format!("package a\n{rules}")]), DATA, false).expect("sound modules");
    let Outcome { passed, printed, .. } = tester.run(0, Moment::default());
    let mut lines = vec![format!("{passed:?}{printed}")];
    for clue in tester.explain(0, Moment::default()) {
        let start = clue.case_name.unwrap_or_default() + if clue.is_nested { "> " } else { "" };
        lines.push(format!("{start}m{}:{} {}", clue.line.file, clue.line.number, clue.remarks.join("; ")));
    }
    lines.join("\n")
}

#[test]
fn a_failure_is_explained_with_its_line_and_values() {
    for (rules, expected) in [
        (
            "test_a if {\nn := 1\ntrace(\"here\")\ncount(deny) == n with input.containers as [{\"ports\": [80]}]\nfalse }",
            "m1:4 note: \"here\"\nm1:5 data.a.deny is set(); n is 1; 0 does not equal 1\n\
             > m0:28 c is {\"ports\": [80]}; 80 does not equal 22",
        ),
        (
            r#"test_a if not allow with input as {"x": 1, "y": 1}"#,
            "m1:2 data.a.allow is true; the value is true\n> m0:5 this rule holds",
        ),
        (
            r#"test_a if named with input.containers as [{"name": 1, "image": 1}, {"name": 2}]"#,
            "m1:2 a value is undefined, or nothing matches\n> m0:44 it does not hold for every item\n> m0:46 c is {\"name\": 2}; a value is undefined, or nothing matches",
        ),
        (
            r#"test_a if table == {"a": 1, "b": [3]}"#,
            "m1:2 data.a.table is {\"a\": 1, \"b\": [2]}; {\"a\": 1, \"b\": [2]} does not equal {\"a\": 1, \"b\": [3]}\n\
             at [\"b\"][0], the left has 2 and the right has 3",
        ),
        (
            "test_a[n] if {\nsome n in [1, 2, 3]\nn in {2} }",
            "1m1:4 n is 1; 1 in {2} is false\n3m1:4 n is 3; 3 in {2} is false",
        ),
        (
            "test_a if {\nfound := deny with input.containers as [{\"ports\": [80]}]\nn := 1\ncount(found) == n }",
            "m1:3 \n> m0:28 c is {\"ports\": [80]}; 80 does not equal 22\nm1:5 found is set(); n is 1; 0 does not equal 1",
        ),
        ("test_a := 3", "m1:2 its value is 3, and not true"),
    ] {
        assert_eq!(story(rules), format!("Ok(false)\n{expected}"));
    }
}

#[test]
fn a_lookup_or_an_absent_builtin_that_is_not_replaced_is_an_error_and_never_undefined() {
    let lookup = story("test_a if not owner with input.name as \"web\"");
    assert!(
        lookup.starts_with("Err(\"nothing answers a lookup") && lookup.contains("> m0:50 it calls witgate.get({"),
        "{lookup}"
    );
    let absent = story("test_a if not status with input.url as \"u\"");
    assert!(absent.starts_with("Err(\"the builtin http.send is not supported") && absent.contains("m0:52"), "{absent}");
}

#[test]
fn every_builtin_that_the_host_answers_can_be_replaced_by_a_value_or_a_function() {
    let (ours, theirs) = (builtins_in(&capabilities()), builtins_in(&opa("capabilities --current", &[]).0));
    let own: Vec<_> = ours.iter().filter(|(name, _)| !theirs.contains_key(*name)).collect();
    assert!(own.len() >= 3, "{own:?}");
    for (name, &arity) in own {
        let (call, blanks) = (format!("{name}({})", vec!["{}"; arity].join(", ")), vec!["_"; arity].join(", "));
        let module = format!(
            "package p\nf({blanks}) := 2\ntest_a if {{ {call} == 1 with {name} as 1; {call} == 2 with {name} as f }}"
        );
        assert_eq!(Vec::from_iter(verdicts(&[&module], false).into_values()), ["pass"], "{name}");
    }
}

/// With their arities.
fn builtins_in(capabilities: &str) -> BTreeMap<String, usize> {
    let parsed: Value = capabilities.parse().expect("JSON");
    let entry = |builtin: &Value| {
        (builtin["name"].as_str().expect("a name").to_owned(), builtin["decl"]["args"].as_array().map_or(0, Vec::len))
    };
    parsed["builtins"].as_array().expect("builtins").iter().map(entry).collect()
}

#[test]
fn opa_check_accepts_by_the_capabilities_what_the_engine_has_and_nothing_else() {
    const CHECK: &str = "check . --capabilities witgate.capabilities --max-errors=-1";
    let ours = builtins_in(&capabilities());
    let mut all = builtins_in(&opa("capabilities --current", &[]).0);
    all.extend(ours.clone());
    all.retain(|name, _| !name.starts_with("internal.") && !["assign", "eq"].contains(&&**name));
    let rule = |(name, &arity): (&String, &usize)| {
        format!("violation[input.r] {{ {name}({}) }}\n", vec!["input.a"; arity].join(", "))
    };
    let (printed, _) = opa(
        &format!("{CHECK} --v0-compatible"),
        &[&format!("package p\n{}", all.iter().map(rule).collect::<String>())],
    );
    for builtin in &all {
        let source = files([format!("package p\n{}", rule(builtin))]);
        let loads = witgate_rego::Engine::default().load(source, witgate_rego::Dialect::V0, "{}").is_ok();
        assert_eq!(loads, !printed.contains(&format!("undefined function {}\n", builtin.0)), "{builtin:?}: {printed}");
    }
    assert!(printed.lines().skip(1).all(|line| line.contains("undefined function")), "{printed}");

    let syntax = "package q\nr contains $\"{p}\" if { walk(input, [p, _]); print(p); input.if }";
    let (printed, accepts) = opa(CHECK, &[&POLICY.replace("http.send", "external_data"), syntax]);
    assert!(accepts, "{printed}");
    for (wrong, cause) in [
        ("r := lower(1)", "invalid argument"),
        ("r := any([])", "deprecated"),
        ("import future.keywords.not", "future"),
    ] {
        let (printed, accepts) = opa(CHECK, &[&format!("package p\n{wrong}")]);
        assert!(!accepts && printed.contains(cause), "{wrong}: {printed}");
    }
}

#[test]
fn the_generated_capabilities_file_is_current() {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../host/cli/scaffold/policy/rego/capabilities.json");
    if std::env::var_os("BLESS").is_some() {
        fs::write(&file, capabilities()).unwrap();
    }
    assert!(fs::read_to_string(file).unwrap() == capabilities(), "capabilities.json is stale; run `make generate`");
}

#[test]
fn an_outline_has_the_package_and_what_is_mentioned_through_imports() {
    let outline = outline_of(
        r#"package a["b-c"] # data.comment
import data.lib
import data.limits.cpu as most
import input.data as given
r := [lib.pods.all[x].name, most, given.y, input.data.z, f(1).data.w, data["x y"][0], "data.text", $"{data.shown}"]
s { data := 1; test_inner := data }"#,
    );
    let mentions: Vec<_> = outline.mentions.iter().map(|path| path.join("/")).collect();
    assert_eq!(mentions, ["lib/pods/all", "limits/cpu", "shown", "x y"]);
    assert_eq!((outline.package_path.join("/"), outline.has_tests), ("a/b-c".to_owned(), false));
    assert!(outline_of("package p\ngroup.todo_test_a if walk(data)").has_tests);
    assert_eq!(outline_of("package p\nr if walk(data)").mentions, [[""; 0]]);
}

mod fuzz {
    use super::*;

    const PIECES: &str = r#"·if· ·in· ·not· ·some· ·every· ·with· ·as· ·else· ·contains· default· import· package· input data test_a todo_test_a _ n { } [ ] ( ) , ; := == | . " 0 true [n] .k"#;

    #[test]
    fn tracepoints_never_change_a_result() {
        let generate = |random: &mut Random| match random.below(2) {
            0 => {
                programs::module(random, witgate_rego::Dialect::V1)
                    + "test_a if out\ntest_b[k] if { some k, v in out; v }\n"
            }
            _ => random.edited(&[TESTS], PIECES),
        };
        witgate_fuzz::run("Rego's unit tests", 200, generate, |text: &String| {
            let outline = outline_of(text);
            let load = |coverage| Tester::load(named(&[POLICY, text]), DATA, coverage);
            let (Ok((mut plain, loaded)), Ok((mut covering, _))) = (load(false), load(true)) else { return false };
            assert!(outline.has_tests || loaded.tests.is_empty());
            for index in 0..loaded.tests.len() as u32 {
                let [a, b] = [&mut plain, &mut covering].map(|tester| tester.run(index, Moment::default()));
                assert_eq!(
                    format!("{:?}", (a.passed, a.cases, a.printed)),
                    format!("{:?}", (b.passed, b.cases, b.printed))
                );
                assert!(plain.explain(index, Moment::default()).iter().all(|clue| clue.line.file < 2));
            }
            true
        });
    }
}
