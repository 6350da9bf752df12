//! Rego, CEL and templates run and are pushed from their source, and inline Rego has libraries.

use std::fs;

use serde_json::json;
use witgate_sandbox::digest;

use crate::project::{Project, manifest, pod};

const POLICY: &str = "package p\n\nimport data.lib.words\n\nviolation contains {\"msg\": words.message} if true\n";

fn library(message: &str) -> String {
    format!("package lib.words\n\nmessage := \"{message}\"\n")
}

fn policy(source: &str) -> String {
    manifest("WasmPolicy", "name: p", &format!("  source: {source}")) + "---\n" + &pod("name: web")
}

fn with_library() -> Project {
    Project::new().file("a_b/policy.rego", POLICY).file("a_b/lib/words.rego", library("first"))
}

fn replace(project: &Project, name: &str, old: &str, new: &str) {
    let text = fs::read_to_string(project.path(name)).unwrap();
    assert!(text.contains(old), "{text}");
    fs::write(project.path(name), text.replace(old, new)).unwrap();
}

#[test]
fn a_new_project_passes_with_no_build_and_an_edit_shows_in_the_next_run() {
    for (flag, file, old, new) in [
        ("rego", "policy.rego", "may not use", "uses"),
        ("cel", "policy.cel.yaml", "may not use", "uses"),
        ("jinja", "template.jinja", "maxUnavailable:", "minAvailable:"),
    ] {
        let project = Project::new();
        project.run(&format!("new x --{flag}")).exits(0);
        assert_eq!(project.run("verify x").exits(0).prints("PASS").err, "");
        // As witgate 0.1.0 wrote it.
        replace(&project, "x/suite.yaml", "module: .", "module: x.wasm");
        assert_eq!(project.run("verify x").exits(0).prints("PASS").err, "");
        let run = if flag == "jinja" { "render -f x" } else { "test -f x" };
        project.run(run).prints(old);

        replace(&project, &format!("x/{file}"), old, new);
        project.run("verify x").exits(1).prints("FAIL");
        assert!(!project.run(run).prints(new).out.contains(old) && !project.path("x/x.wasm").exists());
    }
}

#[test]
fn a_manifest_finds_a_source_by_its_modules_name_or_by_its_path() {
    let project = with_library().file("one.rego", "package p\nviolation contains {\"msg\": \"first\"} if true");
    for (source, paths) in
        [("{module: a-b}", " -f a_b"), ("{file: a_b}", ""), ("{module: one}", ""), ("{file: one.rego}", "")]
    {
        let ran = project.pipe(&policy(source), &format!("test -o json -f -{paths}")).exits(1);
        assert_eq!((ran.messages(), &*ran.err), (vec!["first".to_owned()], ""), "{source}");
    }
    // A project does not stand in for a module of another name.
    let project = project.file("a_b/other.yaml", policy("{module: other}"));
    project.run("test -f a_b").refuses("if it is this project's, run `witgate build a_b -o a_b/other.wasm`");
}

#[test]
fn a_fault_names_the_line_of_the_source_file() {
    let project = with_library().file("a_b/p.yaml", policy("{module: a-b}"));
    replace(&project, "a_b/lib/words.rego", "\"first\"", "nothing(1)");
    for command in ["test -f a_b", "inspect a_b", "push a_b -o yaml"] {
        project.run(command).refuses("a_b/lib/words.rego:3:12: ");
    }
    project.run("inspect a_b --limit source-size=100").refuses("words.rego: with this library, the source exceeded");

    for (file, text) in [("template.jinja", "a: 1\nb: {{ nothing }}"), ("template.gotmpl", "a: 1\nb: {{ fail \"x\" }}")]
    {
        let template = manifest("ClusterWasmTemplate", "name: t", "  forEach: {}\n  source: {module: t}");
        let project = Project::new().file(&format!("t/{file}"), text).file("t/t.yaml", template);
        let namespace = "{apiVersion: v1, kind: Namespace, metadata: {name: a}}";
        project.pipe(namespace, "render -f t").refuses(&format!("t/{file}:2:1: rendering for "));
    }
}

#[test]
fn a_source_that_a_manifest_names_stays_inside_the_project() {
    let outside = Project::new().file("secret.rego", "hidden text");
    let project = with_library().file("a_b/p.yaml", policy("{module: a-b}"));
    std::os::unix::fs::symlink(outside.path("secret.rego"), project.path("a_b/lib/link.rego")).unwrap();
    let by_path = policy(&json!({"file": outside.path("secret.rego")}).to_string());
    for ran in [project.run("test -f a_b/p.yaml"), project.pipe(&by_path, "test")] {
        assert!(!ran.exits(1).warns("it leads outside").err.contains("hidden text"));
    }
}

#[test]
fn a_compiled_project_that_is_not_built_names_the_command() {
    let project = Project::new();
    project.run("new x").exits(0);
    let advice = "x.wasm is not built yet; run `witgate build x";
    project.run("verify x").exits(1).prints(advice);
    for command in ["test -f x/policy.yaml", "push x -o yaml", "inspect x"] {
        project.run(command).refuses(advice);
    }
}

#[test]
fn push_stores_only_the_source_under_one_digest_whether_or_not_it_is_built() {
    let project = with_library();
    let pushed = project.run("push a_b -o yaml --kind Pod").exits(0).prints("name: a-b\n").out;
    assert!(pushed.len() < 1500, "{pushed}");
    let built = project.run("build a_b --kind Pod").exits(0);
    assert_eq!(project.run("push a_b/a_b.wasm -o yaml").exits(0).out, pushed);
    let inspected = project.run("inspect a_b/a_b.wasm -o json").exits(0).json();
    let stored = inspected["digest"].as_str().unwrap();
    assert!(pushed.contains(stored) && built.err.contains(stored));
    assert_eq!(project.run("inspect a_b -o json").exits(0).json()["runsUnderWasmtime"], false);

    let pinned = |digest: &str| policy(&format!("{{module: 'a-b@{digest}'}}"));
    project.pipe(&format!("{pushed}---\n{}", pinned(stored)), "test").exits(1).prints("first");
    let whole = fs::read(project.path("a_b/a_b.wasm")).unwrap();
    let project = project.file("dist/a-b.wasm", &whole);
    for digest in [stored, &digest(&whole)] {
        project.pipe(&pinned(digest), "test -f dist").exits(1).prints("first");
    }
    project.pipe(&pinned(&digest(&whole)), "test -f dist").warns(&format!("else write a-b@{stored}"));
    project.pipe(&pinned(&digest(b"other")), "test -f dist").refuses(stored);
}

#[test]
fn inline_rego_has_libraries_under_the_rules_of_built_rego() {
    let inline = |libraries: &[&str]| {
        let block = |text: &str| text.lines().map(|line| format!("      {line}\n")).collect::<String>();
        let items: String = libraries.iter().map(|text| format!("    - |\n{}", block(text))).collect();
        Project::of(&[&policy(&format!("\n    libs:\n{items}    rego: |\n{}", block(POLICY)))])
    };
    let words = library("first");
    assert_eq!(inline(&["package lib.unused", &words]).run("test -f . -o json").exits(1).messages(), ["first"]);
    inline(&[&words, "package lib.b\nc := nothing(1)"]).run("test -f .").refuses("all.yaml:13:12: ");
    inline(&[&words, "package b"]).run("test -f .").refuses("a library's package must be below `lib`");
    inline(&[&words]).run("test -f . --limit source-size=100").refuses("exceeded the source-size limit");
    Project::of(&[&policy("{module: m, libs: [a]}")]).run("test -f .").refuses("spec.source.libs: it has no effect");
}

#[test]
fn rego_that_unit_tests_load_and_the_policy_lacks_gets_a_warning() {
    let beside = Project::new().file("a_b/policy.rego", POLICY).file("a_b/words.rego", library("first"));
    let split = with_library().file("a_b/more.rego", "# More rules.\npackage p\nviolation contains {\"msg\": \"b\"}\n");
    for (project, warning) in [
        (beside, "no library defines data.lib.words.message"),
        (split, "more.rego has the policy's package, but is not part of the policy"),
    ] {
        let project = project.file("a_b/p.yaml", policy("{module: a-b}"));
        for command in ["test -f a_b", "push a_b -o yaml", "build a_b", "test -f a_b"] {
            project.run(command).warns(warning);
        }
    }
    let project = with_library().file("a_b/policy_test.rego", "package p\n").file("a_b/other.rego", "package q\n");
    assert_eq!(project.run("push a_b -o yaml").exits(0).err, "");
    project.run("push a_b/policy.rego -o yaml").warns("no library defines data.lib.words.message");
}

#[test]
fn push_takes_a_built_file_that_is_out_of_date_with_a_warning() {
    let project = with_library();
    project.run("build a_b").exits(0);
    let fresh = project.run("push a_b/a_b.wasm -o yaml").exits(0);
    assert_eq!(fresh.err, "");
    replace(&project, "a_b/lib/words.rego", "first", "second");
    assert_eq!(project.run("push a_b/a_b.wasm -o yaml").exits(0).warns("a_b.wasm is out of date").out, fresh.out);
}
