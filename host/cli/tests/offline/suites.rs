//! What suites add to gator's: modules, inline objects, and assertions on patches and rendered objects.

use crate::project::{Project, Ran, manifest};

const POD: &str = "{apiVersion: v1, kind: Pod, metadata: {name: web}, spec: {containers: [{name: app, image: nginx}]}}";
const NAMESPACE: &str = "{apiVersion: v1, kind: Namespace, metadata: {name: a}}";

fn verify(project: Project, test: &str, object: &str, assertion: &str) -> Ran {
    let head = "apiVersion: test.gatekeeper.sh/v1alpha1\nkind: Suite\ntests:";
    let case = format!("  cases:\n  - object: {object}\n    assertions: [{{{assertion}}}]\n");
    project.file("suite.yaml", format!("{head}\n- {test}\n{case}")).run("verify .")
}

#[test]
fn a_module_is_tested_with_its_parameters() {
    let run = |test: &str, assertion| verify(Project::new().guest("pinned-images"), test, POD, assertion);
    run("module: pinned-images.wasm", "violations: 1, message: not pinned").exits(0);
    run("module: pinned-images.wasm", "violations: no").exits(1).prints("is not pinned");
    let misfit = "module: pinned-images.wasm\n  parameters: {registries: 1}";
    run(misfit, "violations: yes").exits(1).prints("suite.yaml:4:3: spec.parameters.registries");
    run(&format!("{misfit}\n  invalid: true"), "").exits(0);
    run("module: absent.wasm", "").exits(1).prints("suite.yaml:4:3: cannot read \"absent.wasm\"");
    run("module: suite.yaml", "").exits(1).prints("suite.yaml:4:3: ");
    run("parameters: {}", "").exits(1).prints("parameters go with a module");
    run("module: pinned-images.wasm", "rendered: no").exits(1).prints("no template to render");
}

#[test]
fn a_fault_in_an_inline_object_is_placed_in_the_suite() {
    let project = Project::new().guest("pinned-images");
    verify(project, "module: pinned-images.wasm", "{kind: Pod}", "").exits(1).prints("suite.yaml:6:5: apiVersion");
}

#[test]
fn a_patch_is_judged_by_what_it_makes_of_the_object() {
    let test = "module: default-labels.wasm\n  parameters: {labels: {owner: a}}";
    let run = |object: &str, assertion: &str| verify(Project::new().guest("default-labels"), test, object, assertion);
    let steps = "{op: add, path: /metadata/labels, value: {}}, {op: add, path: /metadata/labels/owner, value: a}";
    let holding = format!(
        "patch: yes}}, {{patch: [{steps}]}}, {{mutated: {{metadata: {{labels: {{owner: a, team: null}}}}}}}}, \
         {{mutated: {{spec: {{containers: [{{image: nginx}}]}}}}"
    );
    run(POD, &holding).exits(0);
    for (assertion, reason) in [
        ("patch: no", r#"got the patch [{"op":"add","path":"/metadata/labels""#),
        ("patch: []", r#"/metadata/labels is {"owner":"a"}, and should be nothing"#),
        ("patch: [{op: remove, path: /absent}]", "does not apply"),
        ("patch: sometimes", "patch must be yes, no or a JSON Patch"),
        ("mutated: {metadata: {labels: {owner: b}}}", r#"/metadata/labels/owner is "a", and should be "b""#),
        ("mutated: {metadata: {labels: null}}", "and should be nothing"),
        ("mutated: {spec: {containers: [{image: redis}]}}", r#"should hold {"image":"redis"}"#),
        ("mutated: {spec: {containers: []}}", "and should be []"),
        ("mutated: {}", "mutated must be a map"),
        ("patch: yes, violations: yes", "got 0 violations"),
    ] {
        run(POD, assertion).exits(1).prints(reason);
    }
    run(POD, "patch: yes, mutated: ").refuses("suite.yaml:8:31: tests[0].cases[0].assertions[0].mutated: has no value");
    let labelled = POD.replace("name: web", "name: web, labels: {owner: b}");
    run(&labelled, "patch: no").exits(0);
    run(&labelled, "patch: yes").exits(1).prints("got no patch");
}

#[test]
fn rendered_objects_are_counted_and_searched() {
    let jinja = "{% for name in ['x', 'y'] %}\n      ---\n      \
        {apiVersion: v1, kind: ServiceAccount, metadata: {name: {{ name }} }}\n      {% endfor %}";
    let run = |jinja: &str, assertion| {
        let template = manifest("ClusterWasmTemplate", "name: t", &format!("  source:\n    jinja: |\n      {jinja}"));
        verify(Project::new().file("t.yaml", template), "template: t.yaml", NAMESPACE, assertion)
    };
    run(jinja, "rendered: 2}, {rendered: 1, containing: {metadata: {name: x, namespace: a}}").exits(0);
    run(jinja, "rendered: no, containing: {kind: Secret}").exits(0);
    run(jinja, "rendered: 3").exits(1).prints("got 2 rendered objects but want exactly 3");
    let ran = run(jinja, "containing: {kind: Secret}").exits(1);
    ran.prints(r#"v1/ServiceAccount a/x: /kind is "ServiceAccount", and should be "Secret""#);

    run("{{ subject.absent.name }}", "rendered: no").exits(1).prints("t.yaml:7:");
    run("{{ subject.absent.name }}", "violations: no").exits(1).prints("t.yaml:7:");
    run("{{ subject.absent.name }}", "message: absent").exits(0);
}

#[test]
fn a_module_may_be_a_template() {
    let run = |assertion| {
        verify(Project::new().guest("namespace-starter"), "module: namespace-starter.wasm", NAMESPACE, assertion)
    };
    run("containing: {kind: ResourceQuota, metadata: {namespace: a}}").exits(0);
    run("rendered: no").exits(1).prints("v1/ResourceQuota a/");
}
