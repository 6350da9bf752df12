//! `verify` on Rego's unit tests. The engine's own tests compare the language with `opa test`.

use std::process::Command;

use serde_json::Value;

use crate::project::{Project, Ran, TEMPLATE, constraint, pod, run_in};

const LIMIT: &str = "package main\n\nallow if input.cpu <= data.limits.cpu\n\nunused if {\n\tinput.a\n\tinput.b\n}\n";
const LIMIT_TEST: &str = "package main\n\ntest_small if allow with input.cpu as 2\n";

/// `NAME: RESULT` for each test of `-o json`.
fn results(ran: &Ran) -> Vec<String> {
    let result = |test: &Value| format!("{}: {}", test["name"].as_str().unwrap(), test["result"].as_str().unwrap());
    ran.json()["tests"].as_array().unwrap().iter().map(result).collect()
}

fn opa(project: &Project, arguments: &str) -> Ran {
    run_in(&project.path(""), Command::new("opa").args(arguments.split(' ')), "")
}

#[test]
fn the_manuals_example_prints_what_the_manual_shows() {
    let manual = include_str!("../../../../docs/authors/testing.md");
    let block = |start: &str| start.to_owned() + manual.split_once(start).unwrap().1.split_once("```").unwrap().0;
    let files = ["policy/owners.rego", "policy/owners_test.rego"];
    let project =
        files.into_iter().fold(Project::new(), |project, name| project.file(name, block(&format!("# {name}"))));
    let shown = block("--- FAIL: data.owners");
    shown.split('…').fold(project.run("verify policy").exits(1), Ran::prints);
    project.run("verify policy --run pass//web -v").exits(0).prints("    --- PASS: web\nok\t");

    let project = project.file("capabilities.json", Project::new().run("capabilities").exits(0).out);
    opa(&project, "check --capabilities capabilities.json policy").exits(0);
    opa(&project, "check policy").exits(1).warns("rego_type_error");
}

#[test]
fn an_error_an_endless_test_or_a_lack_of_memory_leaves_the_other_tests_alone() {
    let tests = r#"package p
test_first if print("from \u001b[31m the first")
test_endless if { all := numbers.range(1, 9000); some a in all; some b in all; some c in all; a + b < -c }
test_between if true
test_greedy if count(numbers.range(1, 1000000000)) > 0
test_lookup if not witgate.get({"apiVersion": "v1", "kind": "Pod", "name": "a"})
test_false if { print("<why>"); 1 == 2 }
todo_test_later if false
test_last if true
"#;
    let project = Project::new().file("p_test.rego", tests);
    let run = |flags| project.run(&format!("verify . --limit call-time=1s --limit cluster-engine-memory=32Mi {flags}"));
    let ran = run("-o json").exits(1).prints("exceeded the cluster-engine-memory limit of 32Mi");
    let expected = "first: pass,endless: error,between: pass,greedy: error,lookup: error,false: fail";
    let expected = expected.split(',').map(|result| format!("data.p.test_{result}"));
    let expected = expected.chain(["data.p.todo_test_later: skip", "data.p.test_last: pass"].map(String::from));
    assert_eq!(results(&ran), Vec::from_iter(expected));
    assert_eq!(ran.json()["tests"][1]["message"], "exceeded the call-time limit of 1s");

    run("--run first|later -v")
        .exits(0)
        .prints(r"from \u{1b}[31m the first")
        .prints("Rego tests: 1 passed, 1 skipped\nPASS");
    let junit = run("--run false|later -o junit").exits(1).prints(r#"tests="2" failures="1" errors="0" skipped="1""#);
    junit.prints("1 does not equal 2").prints("&lt;why&gt;");
    run("--run false -o github")
        .exits(1)
        .prints("::error file=p_test.rego,line=7,title=Rego/Failure::data.p.test_false");
    run("--run absent").refuses("found no test to run");
}

#[test]
fn a_directory_is_one_program_with_its_data_and_coverage_as_for_opa() {
    let project = Project::new()
        .file("policy/limit.rego", LIMIT)
        .file("policy/never.rego", "package never\n\nallow := true\n")
        .file("policy/tests/limit_test.rego", LIMIT_TEST)
        .file(
            "policy/tests/test_zones.rego",
            "package places\n\ntest_all if data.zones == {\"eu\": [1], \"us\": {\"a\": false}}\n",
        )
        .file("policy/limits/any.yaml", "cpu: 2\n---\ncpu: 0\n")
        .file("policy/zones/eu/data.json", "[1]")
        .file("policy/top.yml", "zones: {us: {a: no}}");
    let ran = project.run("verify policy --coverage -o json").exits(0);
    assert_eq!(results(&ran), ["data.main.test_small: pass", "data.places.test_all: pass"]);
    let (ours, theirs) = (&ran.json()["coverage"], opa(&project, "test policy --coverage").exits(0).json());
    for pointer in ["/coverage", "/covered_lines", "/not_covered_lines", "/files/policy~1limit.rego"] {
        assert_eq!(
            ours.pointer(pointer).unwrap().to_string().replace(".0", ""),
            theirs.pointer(pointer).unwrap().to_string()
        );
    }
    let short =
        project.run("verify policy --threshold 43").exits(1).prints("25.0%\tpolicy/limit.rego\tnot covered: 5-7\n");
    short.prints(
        "Coverage: 42.9%, 3 of 7 lines\n--- FAIL: the coverage of 42.85% is below the threshold of 43%\nFAIL\n",
    );
    project.run("verify policy/... --threshold 42").exits(0).prints("3 of 7 lines");
    project.run("verify policy --threshold 43 -o github").exits(1).prints("::error file=policy/limit.rego,line=5,");

    let project = project.file("policy/limits/other.json", r#"{"cpu": 3}"#);
    let clash = "policy/limits/any.yaml and policy/limits/other.json give data.limits.cpu different values";
    project.run("verify policy").exits(1).prints(clash);
    project.run("verify policy --ignore o*.js?n").exits(0);
    let project = project.file("policy/limits/data.json", "{");
    project.run("verify policy --ignore other.json").exits(1).prints("policy/limits/data.json:");
}

#[test]
fn folders_may_reuse_a_package_and_share_a_library() {
    let policy = |verdict| format!("package main\nimport data.lib\nverdict = lib.words.{verdict} {{ data.on }}\n");
    let test = |expected| format!("package main\ntest_verdict {{ verdict == \"{expected}\" }}\n");
    let project = Project::new()
        .file("lib/words.rego", "package lib.words\nyes = \"yes\"\nno = \"no\"\n")
        .file("lib/unrelated/broken.rego", "package lib.other\n{{")
        .file("on.yaml", "\"on\": true")
        .file("a/src.rego", policy("yes"))
        .file("a/src_test.rego", test("yes"))
        .file("b/src.rego", policy("no"))
        .file("b/tests/src_test.rego", test("no"))
        .file("c/src.rego", policy("yes"))
        .file("c/own_words.rego", "package lib.words\nyes = \"aye\"\n")
        .file("c/src_test.rego", test("aye"))
        .file("d/one/src.rego", "package spread\nmine = theirs\n")
        .file("d/one/src_test.rego", "package spread\ntest_both { mine }\n")
        .file("d/two/src.rego", "package spread\ntheirs = true\n")
        .file("e/src.rego", policy("yes"))
        .file("e/data.json", r#"{"on": false}"#)
        .file("e/src_test.rego", "package main\ntest_off { not verdict }\n");
    project.run("verify ./...").exits(0).prints("Rego tests: 5 passed\n");
    project.run("verify a lib/words.rego on.yaml").exits(0).prints("Rego tests: 1 passed\n");
    project.run("verify c/src_test.rego on.yaml").exits(0).prints("Rego tests: 1 passed\n");
    project
        .run("verify . --ignore unrelated")
        .exits(1)
        .prints("eval_conflict_error")
        .warns("DIRECTORY/... tests each folder");

    let project = project.file("a/src_test.rego", "package main\ntest_typo { nope(1) }\n");
    let ran = project.run("verify ./...").exits(1).prints("./a/src_test.rego:2:13: undefined function nope");
    ran.prints("Rego tests: 4 passed, 1 in error\n");
}

#[test]
fn a_folder_with_a_suite_runs_both_whatever_else_lies_there() {
    let suite = "apiVersion: test.gatekeeper.sh/v1alpha1\nkind: Suite\ntests:\n\
        - {name: t, template: t.yaml, constraint: c.yaml, cases: [{name: c, object: pod.yaml, assertions: [{}]}]}";
    let project = Project::new()
        .file("suite.yaml", suite)
        .file("t.yaml", TEMPLATE)
        .file("c.yaml", constraint("c", "", ""))
        .file("pod.yaml", pod("name: web"))
        .file("chart.yaml", "{{ if .Values.on }}: [")
        .file("snippets/unfinished.rego", b"package \xff");
    assert_eq!(results(&project.run("verify . -o json").exits(0)), ["t/c: pass"]);
    project.run("verify . --coverage").refuses("there are none");

    let project = project
        .file("limit.rego", format!("\u{feff}{}# A Suite", LIMIT.replace('\n', "\r\n")))
        .file("limit_test.rego", LIMIT_TEST)
        .file("limits.json", r#"{"limits": {"cpu": 2}}"#);
    let ran = project.run("verify . -o json").exits(0).warns("the Rego tests get no data from this file");
    assert_eq!(results(&ran), ["t/c: pass", "data.main.test_small: pass"]);
    assert_eq!(results(&project.run("verify suite.yaml -o json")), ["t/c: pass"]);
    assert_eq!(results(&project.run("verify . --ignore *.rego -o json")), ["t/c: pass"]);
    project.run("verify limit.rego limit_test.rego limits.json").exits(0);
}

#[test]
fn a_new_rego_project_passes_its_unit_tests_under_both_tools() {
    let home = Project::new();
    home.run("new p --rego").exits(0);
    home.run("verify p --threshold 100").exits(0).prints("ok\tp/suite.yaml").prints("Rego tests: 5 passed\n");
    opa(&home, "test p/policy.rego p/policy_test.rego").exits(0).prints("PASS: 5/5");
    home.run("test -f p").exits(1).prints("container web may not use the tag latest");
}
