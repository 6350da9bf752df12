//! Bad and unusual input.

use std::process::Command;

use crate::project::{Project, TEMPLATE, constraint, own, pod, run_in};

#[test]
fn files_saved_on_windows_give_the_same_result() {
    let text = [TEMPLATE, &constraint("c", "", ""), &pod("name: web")].join("---\n");
    let clean = Project::of(&[&text]).run("test -f . -o json").exits(1).prints("needs the label").out;
    let utf16: Vec<u8> =
        format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(Project::new().file("My Policies/ALL.YML", utf16).run("test -f . -o json").out, clean);
    assert_eq!(Project::new().pipe(&text, "test -o json").out, clean);
    assert_eq!(Project::new().pipe(&text, "test -f - -o JSON").out, clean);
}

#[test]
fn finding_nothing_to_do_is_an_error() {
    Project::new().run("test").refuses("found no objects");
    Project::new().run("test -f absent.yaml").refuses("absent.yaml: No such file");
    let project = Project::of(&[TEMPLATE, &pod("name: web")]);
    project.run("test -f .").refuses("found no policy");
    project.run("render -f .").refuses("found no template");
    project.run("expand -n .").refuses("found no ExpansionTemplate");
    project.run("verify .").refuses("found no Suite in .; ./... looks below it too");
}

#[test]
fn a_kind_that_nearly_matches_is_pointed_out() {
    for (of_policy, of_object) in [("pods", "Pod"), ("Pod", "POD")] {
        let (policy, object) =
            (constraint("c", "", "").replace("Pod", of_policy), pod("name: a").replace("Pod", of_object));
        let ran = Project::of(&[TEMPLATE, &policy, &object]).run("test -f .").exits(0);
        ran.warns(&format!("NeedsLabel c is for the kind {of_policy}, and so passes over the {of_object}"));
    }
}

#[test]
fn a_fault_in_source_is_shown_at_its_line_of_the_yaml() {
    let broken = TEMPLATE.replace("sprintf(", "sprint(");
    let ran = Project::of(&[&pod("name: web"), &broken]).run("test -f all.yaml").exits(1);
    let excerpt =
        "25 |         msg := sprint(\"%v needs the label %q\", [input.review.name, label])\n   |                ^\n";
    assert!(ran.err.starts_with("error: all.yaml:25:16: ") && ran.err.ends_with(excerpt), "{}", ran.err);
}

#[test]
fn a_slip_in_a_policy_is_refused_with_its_place() {
    let policy = |spec| own("ClusterWasmPolicy", "name: p", spec);
    let sound = constraint("c", "", "");
    let cases = [
        (
            constraint("c", "", "namespace: [a]"),
            "4:57: spec.match.namespace: unknown field; did you mean \"namespaces\"?",
        ),
        (constraint("c", "match: {}", ""), "4:60: duplicate key \"match\""),
        (constraint("c", "enforcementAction: Deny", ""), "did you mean \"deny\"?"),
        (
            constraint("c", "", "labelSelector: {matchExpressions: [{key: a, operator: in}]}"),
            "the operator \"in\" is not",
        ),
        (sound.replace("parameters: {}", "parameters: {label: no}"), "4:21: spec.parameters.label: expected a string"),
        (
            sound.replace("NeedsLabel", "NeedLabel"),
            "2:1: no ConstraintTemplate among the files defines NeedLabel; did you",
        ),
        (sound.replace("constraints.gatekeeper", "constraint.gatekeper"), "expected constraints.gatekeeper.sh/v1beta1"),
        (policy("  source: {}"), "5:3: spec.source: set exactly one of"),
        (policy("  source: {file: template.yaml}"), "5:12: "),
        (policy("  source: {file: ../elsewhere.wasm}"), "5:12: cannot read \"../elsewhere.wasm\": it leads outside"),
        (policy("  source: {module: m}").replace("Policy", "Polcy"), "did you mean \"ClusterWasmPolicy\"?"),
        (policy("  source: {module: m}").replace(".dev", ".io"), "1:1: apiVersion: expected witgate.dev/v1alpha1"),
        ("kind: [".to_owned(), "1:"),
    ];
    for (text, reason) in cases {
        let ran = Project::new().file("template.yaml", TEMPLATE).file("slip.yaml", text).run("test -f .");
        ran.warns("error: ./slip.yaml:").refuses(reason);
    }
}

#[test]
fn input_past_a_limit_is_refused_under_a_cap_on_time_and_memory() {
    let levels = (1..40).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1));
    let project = Project::new()
        .file("aliases.yaml", levels.fold("a0: &a0 text\n".to_owned(), |text, level| text + &level))
        .file("nested.yaml", "- ".repeat(1 << 20))
        .file("nested.json", "{\"a\":".repeat(1 << 20));
    std::fs::File::create(project.path("huge.yaml")).unwrap().set_len(8 << 30).unwrap();
    let cases = [
        ("aliases.yaml", "aliases expand past the limit"),
        ("nested.yaml", "nested deeper than the limit"),
        ("nested.json", "nested deeper than the limit"),
        ("huge.yaml", "exceeded the file-size limit of 128Mi"),
    ];
    for (file, reason) in cases {
        let mut capped = Command::new("sh");
        capped.args(["-c", r#"ulimit -t 20 && ulimit -d 524288 && exec "$@""#, "sh", env!("CARGO_BIN_EXE_witgate")]);
        run_in(&project.path("."), capped.args(["test", "-f", file]).env("TOKIO_WORKER_THREADS", "2"), "")
            .refuses(reason);
    }
}
