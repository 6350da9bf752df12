//! Bad and unusual input.

use std::process::Command;

use crate::project::{Project, Ran, TEMPLATE, constraint, manifest, pod, run_in};

#[test]
fn finding_nothing_to_do_is_an_error() {
    Project::new().run("test").refuses("found no objects");
    Project::new().run("test -f absent.yaml").refuses("absent.yaml: No such file");
    let project = Project::of(&[TEMPLATE, &pod("name: web")]);
    project.run("test -f .").refuses("found no policy");
    project.run("render -f .").refuses("found no template");
    project.run("expand -n .").refuses("found no ExpansionTemplate");
    project.run("verify .").refuses("found no Rego test or Suite in .; ./... looks below it too");
}

#[test]
fn a_kind_that_nearly_matches_is_pointed_out() {
    for (of_policy, of_object, warning) in [
        ("pods", "Pod", "did you mean Pod?"),
        ("Pod", "POD", "NeedsLabel c is for the kind Pod, and so passes over the POD"),
    ] {
        let (policy, object) =
            (constraint("c", "", "").replace("Pod", of_policy), pod("name: a").replace("Pod", of_object));
        let ran = Project::of(&[TEMPLATE, &policy, &object]).run("test -f .").exits(0);
        ran.warns(warning);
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
    let policy = |spec| manifest("ClusterWasmPolicy", "name: p", spec);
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
            "2:1: kind: no ConstraintTemplate among the files defines NeedLabel; did you",
        ),
        (sound.replace("constraints.gatekeeper", "constraint.gatekeper"), "expected constraints.gatekeeper.sh/v1beta1"),
        (policy("  source: {}"), "5:3: spec.source: set exactly one of"),
        (policy("  source: {file: template.yaml}"), "5:12: "),
        (policy("  source: {file: ../elsewhere.wasm}"), "5:12: cannot read \"../elsewhere.wasm\": it leads outside"),
        (policy("  source: {module: m}").replace("Policy", "Polcy"), "did you mean \"ClusterWasmPolicy\"?"),
        (policy("  source: {module: m}").replace(".dev", ".io"), "1:1: apiVersion: expected witgate.dev/v1alpha1"),
        (constraint("c", "", "scope: namespaced"), "4:57: spec.match.scope: \"namespaced\" is not known; did you mean"),
        (constraint("c", "", "labelSelector: {matchLabels: {app: }}"), "matchLabels.app: has no value"),
        (sound.replace("constraints.gatekeeper.sh", "example.com"), "expected constraints.gatekeeper.sh/v1beta1"),
        (sound.clone() + &pod("name: web"), "5:1: duplicate key \"apiVersion\": a second object starts here"),
        (
            policy("  source: {module: m}\n  parameters:\n    a: 1\n    match: {name: a}"),
            "8:5: spec.parameters.match: ",
        ),
        (policy("  source: {module: m}\nmatch: {name: a}"), "6:1: match: unknown field"),
        (
            policy("  source: {module: m}\n  Match: {name: a}"),
            "6:3: spec.Match: unknown field; did you mean \"match\"?",
        ),
        (TEMPLATE.replace("properties", "propertes"), "11:11: spec.crd.spec.validation.openAPIV3Schema.propertes: "),
        (
            manifest("NamespaceConfg", "name: a", "").replace("witgate.dev", "redhatcop.redhat.io"),
            "2:1: kind: unknown kind",
        ),
        ("kind: [".to_owned(), "1:"),
    ];
    for (text, reason) in cases {
        let ran = Project::new().file("template.yaml", TEMPLATE).file("slip.yaml", text).run("test -f .");
        ran.warns("error: ./slip.yaml:").refuses(reason);
    }
}

/// Reads `path` with 20 s of CPU time and 512 MiB of memory.
fn read_capped(project: &Project, path: &str) -> Ran {
    let mut capped = Command::new("sh");
    capped.args(["-c", r#"ulimit -t 20 && ulimit -d 524288 && exec "$@""#, "sh", env!("CARGO_BIN_EXE_witgate")]);
    capped.args(["render", "-f", path]).env("TOKIO_WORKER_THREADS", "2").env("RAYON_NUM_THREADS", "2");
    run_in(&project.path("."), &mut capped, "")
}

#[test]
fn input_past_a_limit_is_refused_under_a_cap_on_time_and_memory() {
    let aliases = |levels| {
        let levels = (1..levels).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1));
        levels.fold(pod("name: a") + "a0: &a0 text\n", |text, level| text + &level)
    };
    let project =
        (0..500).fold(Project::new(), |project, index| project.file(&format!("many/{index}.yaml"), aliases(11)));
    let project = project
        .file("aliases.yaml", aliases(40))
        .file("nested.yaml", "- ".repeat(1 << 20))
        .file("nested.json", "{\"a\":".repeat(1 << 20));
    std::fs::File::create(project.path("huge.yaml")).unwrap().set_len(8 << 30).unwrap();
    let cases = [
        ("aliases.yaml", "aliases expand past the limit"),
        ("many", "aliases expand past the limit of 128 MiB for all files together"),
        ("nested.yaml", "nested deeper than the limit"),
        ("nested.json", "nested deeper than the limit"),
        ("huge.yaml", "exceeded the file-size limit of 128Mi"),
        ("/dev/zero", "exceeded the file-size limit of 128Mi"),
    ];
    for (path, reason) in cases {
        read_capped(&project, path).refuses(reason);
    }
}

/// Each is so long that work which grows with the square of its length would pass the cap.
#[test]
fn long_input_of_any_shape_is_read_under_the_same_cap() {
    let many = |part: fn(usize) -> String| (0..100_000).map(part).collect::<String>();
    let fields = [
        many(|n| format!("k{n}: 1\n")),
        many(|_| "k: 1\n".into()),
        many(|n| format!("k{n}: &a{n} 1\nl{n}: *a{n}\n")),
        many(|n| format!("<<: {{k{n}: 1}}\n")),
        format!("k: [{}]", many(|_| "é:, -, \"\\'\u{2028}\", ".into())),
        format!("k: |\n{}", many(|_| "  text\n\n".into())),
        many(|_| "# note\n---\n".into()),
    ];
    let waiver = |n| {
        manifest(
            "PolicyWaiver",
            "name: w",
            &format!("  {{policies: [{{name: p}}], users: [u{n}], expires: '2099-01-01T00:00:00Z'}}\n---"),
        )
    };
    let texts = fields.map(|fields| pod("name: a") + &fields).into_iter().chain([(0..10_000).map(waiver).collect()]);
    for text in texts {
        read_capped(&Project::new().file("long.yaml", text), "long.yaml").refuses("found no template");
    }
}
