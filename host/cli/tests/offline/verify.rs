use crate::project::{Project, TEMPLATE, constraint, manifest, namespace, pod};

const HEAD: &str = "apiVersion: test.gatekeeper.sh/v1alpha1\nkind: Suite\ntests:\n";

fn suite(tests: &str) -> Project {
    Project::new()
        .file("policy/template.yaml", TEMPLATE)
        .file("policy/constraint.yaml", constraint("c", "", ""))
        .file("good.yaml", pod("name: good, labels: {owner: a}"))
        .file("bad.yaml", pod("name: bad"))
        .file("chart.yaml", "{{ if .Values.on }}: [")
        .file("suite.yaml", format!("{HEAD}{tests}"))
}

fn cases(cases: &[&str]) -> Project {
    let files = "template: policy/template.yaml, constraint: policy/constraint.yaml";
    suite(&format!("- {{name: labels, {files}, cases: [{{{}}}]}}", cases.join("}, {")))
}

fn without_times(output: &str) -> String {
    regex::Regex::new(r"\d+\.\d{3}s").unwrap().replace_all(output, "T").into_owned()
}

#[test]
fn a_suite_is_reported_as_gator_reports_it() {
    let project = cases(&[
        "name: good, object: good.yaml, assertions: [{violations: no}, {violations: 'no'}, {violations: 0}]",
        "name: bad, object: bad.yaml, assertions: [{}, {violations: yes}, {violations: 1, message: ^bad}]",
        "name: later, skip: true",
    ]);
    assert_eq!(without_times(&project.run("verify suite.yaml").exits(0).out), "ok\tsuite.yaml\tT\nPASS\n");
    let listed = "=== RUN   labels\n    === RUN   good\n    --- PASS: good\t(T)\n    === SKIP  bad\n    === SKIP  later\n\
        --- PASS: labels\t(T)\nok\t./suite.yaml\tT\nPASS\n";
    assert_eq!(without_times(&project.run("verify ./... -v --run lab//^good$").exits(0).out), listed);
    project.run("verify . --run absent").refuses("found no test to run");
}

#[test]
fn a_broken_assertion_fails_with_the_messages() {
    let project = cases(&["name: bad, object: bad.yaml, assertions: [{violations: no}]"]);
    let expected = "    --- FAIL: bad\t(T)\n        unexpected number of violations: got 1 violations but want none: \
        got messages [bad needs the label \"owner\"]\n--- FAIL: labels\t(T)\nFAIL\tsuite.yaml\tT\nFAIL\n";
    assert_eq!(without_times(&project.run("verify suite.yaml").exits(1).out), expected);
}

#[test]
fn a_case_that_checks_nothing_or_cannot_run_fails() {
    let faults = [
        (
            "object: bad.yaml, assertions: [{message: other}]",
            "got 0 violations containing \"other\" but want at least 1",
        ),
        ("object: bad.yaml, assertions: [{violations: 2}]", "but want exactly 2"),
        ("object: bad.yaml, assertions: [{violations: maybe}]", "must be yes, no or a count"),
        ("object: bad.yaml, assertions: [{message: '('}]", "not a regular expression"),
        ("object: bad.yaml", "a case needs an object, and assertions"),
        ("object: absent.yaml, assertions: [{}]", "suite.yaml:4:95: cannot read \"absent.yaml\""),
        ("object: ../outside.yaml, assertions: [{}]", "it leads outside"),
        ("object: two.yaml, assertions: [{}]", "holds 2 objects"),
    ];
    for (case, reason) in faults {
        let project = cases(&[case]).file("two.yaml", [pod("name: a"), pod("name: b")].join("---\n"));
        project.run("verify suite.yaml").exits(1).prints(reason);
    }
    cases(&["object: bad.yaml, assertions: [{violation: no}]"]).run("verify .").refuses("did you mean \"violations\"?");
    suite("- template: policy/template.yaml").run("verify .").exits(1).prints("found nothing to test");
}

#[test]
fn invalid_expects_the_schema_to_refuse_the_parameters() {
    let verify = |parameters: &str| {
        let project = suite("- {template: policy/template.yaml, constraint: c.yaml, invalid: true}");
        project.file("c.yaml", constraint("c", "", "").replace("parameters: {}", parameters)).run("verify .")
    };
    verify("parameters: {label: 1}").exits(0);
    verify("parameters: {}").exits(1).prints("expects the schema to refuse");
    verify("parameter: {}").exits(1).prints("unknown field");
    let bound = manifest("WasmPolicy", "name: p", "  source: {module: default-labels}\n  parameters: {labels: []}");
    suite("- {policy: p.yaml, invalid: true}").guest("default-labels").file("p.yaml", bound).run("verify .").exits(0);
}

#[test]
fn each_case_has_its_own_inventory() {
    let source = "package p\n      violation[{\"msg\": name}] { data.inventory.cluster.v1.Namespace[name] }";
    let cases = "[{object: bad.yaml, inventory: [a.yaml], assertions: [{violations: 1}, {message: ^a$}]}, \
        {object: bad.yaml, assertions: [{violations: no}]}]";
    let tests = format!("- {{policy: p.yaml, cases: {cases}}}\n").repeat(5);
    let project = suite(&tests)
        .file("twin.yaml", format!("{HEAD}{tests}"))
        .file("a.yaml", namespace("name: a"))
        .file("p.yaml", manifest("ClusterWasmPolicy", "name: p", &format!("  source:\n    rego: |\n      {source}")));
    project.run("verify .").exits(0).prints("ok\t./twin.yaml");
}

#[test]
fn a_failure_counts_as_a_violation_only_where_it_is_asked_for() {
    let source = "package p\n      f := 1\n      f := 2 { input.review.name }\n      violation[{\"msg\": \"a\"}] { f }";
    let policy = manifest("WasmPolicy", "name: p, namespace: a", &format!("  source:\n    rego: |\n      {source}"));
    let verify = |assertion: &str| {
        let tests = format!("- {{policy: p.yaml, cases: [{{object: bad.yaml, assertions: [{{{assertion}}}]}}]}}");
        suite(&tests).file("p.yaml", &policy).run("verify .")
    };
    verify("violations: yes").exits(1).prints("WasmPolicy a/p: the policy failed");
    verify("message: the policy failed").exits(0);
}

#[test]
fn a_result_is_compared_with_what_is_mutated_or_rendered() {
    let mutator =
        manifest("WasmPolicy", "name: m", "  source: {module: default-labels}\n  parameters: {labels: {owner: a}}");
    let jinja = "{apiVersion: v1, kind: ServiceAccount, metadata: {name: {{ subject.metadata.name }} }}";
    let template = manifest("ClusterWasmTemplate", "name: t", &format!("  source:\n    jinja: |\n      {jinja}"));
    let tests = "- {policy: m.yaml, cases: [{object: bad.yaml, result: mutated.yaml}]}\n\
        - {policy: t.yaml, cases: [{object: a.yaml, result: rendered.yaml}]}";
    let project = suite(tests).guest("default-labels").file("m.yaml", mutator).file("t.yaml", template);
    let project = project
        .file("a.yaml", namespace("name: a"))
        .file("mutated.yaml", pod("name: bad, labels: {owner: a}"))
        .file("rendered.yaml", "{apiVersion: v1, kind: ServiceAccount, metadata: {name: a, namespace: a}}");
    project.run("verify .").exits(0);
    let project = project.file("mutated.yaml", pod("name: bad, labels: {owner: b}")).file("rendered.yaml", "");
    let ran = project.run("verify .").exits(1).prints("v1/ServiceAccount a/a is not expected");
    ran.prints("v1/Pod bad: /metadata/labels/owner is \"a\", and should be \"b\"");
}
