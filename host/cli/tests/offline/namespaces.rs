//! The Namespace that policies are shown, and the error where a verdict depends on one that the files do not hold.

use crate::{
    as_cluster::{DEPLOYMENT, export, telling},
    project::{Project, TEMPLATE, constraint, manifest, namespace, pod},
};

const PROD: &str = "namespaceSelector: {matchLabels: {tier: prod}}";
const NEEDED: &str = "depends on the Namespace new, which is not among the files";

/// One of witgate's policies on Pods, whose CEL must hold.
fn cel(matches: &str, expression: &str) -> String {
    let source = format!("{{cel: {{validations: [{{expression: \"{expression}\", message: refused}}]}}}}");
    manifest(
        "ClusterWasmPolicy",
        "name: p",
        &format!("  match: {{kinds: [{{kinds: [Pod]}}], {matches}}}\n  source: {source}"),
    )
}

fn suite(test: &str, case: &str) -> String {
    format!("apiVersion: test.gatekeeper.sh/v1alpha1\nkind: Suite\ntests: [{{{test}, cases: [{{{case}}}]}}]\n")
}

#[test]
fn a_constraint_reads_the_namespace_in_test_and_verify() {
    let validation = "{expression: \"namespaceObject.metadata.labels.tier == 'test'\", message: closed}";
    let template =
        format!("{TEMPLATE}    code: [{{engine: K8sNativeValidation, source: {{validations: [{validation}]}}}}]\n");
    for (tier, messages) in [("test", vec![]), ("prod", vec!["closed"])] {
        let case = format!("object: pod.yaml, inventory: [a.yaml], assertions: [{{violations: {}}}]", messages.len());
        let project = Project::of(&[&template, &constraint("c", "", "")])
            .file("pod.yaml", pod("name: web, namespace: a"))
            .file("a.yaml", namespace(&format!("name: a, labels: {{tier: {tier}}}")))
            .file("suite.yaml", suite("policy: all.yaml", &case));
        assert_eq!(project.run("test -f . -o json").messages(), messages);
        project.run("verify .").exits(0);
    }
}

#[test]
fn a_selector_on_a_namespace_that_the_export_lacks_asks_for_it() {
    let project = export(&[TEMPLATE, &constraint("c", "", PROD), &namespace("name: old")], &["Namespace"]);
    for object in [&*pod("name: web"), DEPLOYMENT] {
        project.pipe(object, "test -f . -n new").refuses(&format!("NeedsLabel c {NEEDED}"));
        project.pipe(object, "test -f . -n old").exits(0);
        let with = |labels| format!("{object}---\n{}", namespace(&format!("name: new, labels: {{{labels}}}")));
        project.pipe(&with("tier: prod"), "test -f . -n new").exits(1).prints("needs the label");
        project.pipe(&with(""), "test -f . -n new").exits(0);
    }
    project.pipe(&pod("name: web, namespace: new"), "test -f . -n old").refuses(NEEDED);
}

#[test]
fn the_namespace_is_asked_for_only_where_a_verdict_depends_on_it() {
    let named = |name| format!("namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {name}}}}}");
    let absent = "namespaceSelector: {matchExpressions: [{key: exempt, operator: DoesNotExist}]}";
    let lookup = r#"witgate.get({"apiVersion": "v1", "kind": "Namespace", "name": input.review.namespace})"#;
    for flags in ["", " --as-cluster"] {
        let run = |policy: &str| Project::of(&[policy, &pod("name: web")]).run(&format!("test -f . -n new{flags}"));
        for policy in [cel(PROD, "false"), cel(absent, "true"), cel("", "has(namespaceObject.metadata.labels.a)")] {
            run(&policy).refuses(&format!("ClusterWasmPolicy p {NEEDED}"));
        }
        run(&telling("Pod", lookup)).exits(1).prints("Namespace is not among the files");
        run(&cel(&named("new"), "false")).exits(1).prints("refused");
        run(&cel("", "namespaceObject.metadata.name == 'new'")).exits(0);
        for unreached in ["name: other", "excludedNamespaces: [new]", "labelSelector: {matchLabels: {a: b}}"] {
            run(&cel(&format!("{PROD}, {unreached}"), "false")).exits(0);
        }
        run(&cel(&named("old, tier: prod"), "false")).exits(0);
        run(&cel(PROD, "false").replace("[Pod]", "[Service]")).exits(0);
    }
}

#[test]
fn only_gatekeepers_kinds_take_default_for_empty_and_only_as_gator_runs_them() {
    let project = Project::of(&[TEMPLATE, &constraint("c", "", PROD), &pod("name: web")]);
    project.run("test -f .").exits(0).warns("the Namespace default is not among the files");
    project.run("test -f . -n new").refuses(NEEDED);
    project.run("test -f . --as-cluster").refuses("depends on the Namespace default");
    Project::of(&[&cel(PROD, "false"), &pod("name: web")]).run("test -f .").refuses("depends on the Namespace default");
}

#[test]
fn verify_expand_and_render_ask_for_it_too() {
    let tenants = cel(PROD, "false").replace("ClusterWasm", "Wasm").replace("name: p", "name: p, namespace: new");
    let case = "object: pod.yaml, assertions: [{violations: no}]";
    let project = Project::of(&[&tenants]).file("pod.yaml", pod("name: web"));
    project.file("suite.yaml", suite("policy: all.yaml", case)).run("verify .").exits(1).prints(NEEDED);

    let expansion = "{apiVersion: expansion.gatekeeper.sh/v1beta1, kind: ExpansionTemplate, metadata: {name: pods}, spec: \
        {applyTo: [{groups: [apps], versions: [v1], kinds: [Deployment]}], templateSource: spec.template, \
        generatedGVK: {version: v1, kind: Pod}}}\n";
    let mutator = format!(
        "{{apiVersion: mutations.gatekeeper.sh/v1, kind: AssignMetadata, metadata: {{name: m}}, spec: {{match: \
        {{source: Generated, {PROD}}}, location: metadata.labels.a, parameters: {{assign: {{value: b}}}}}}}}\n"
    );
    let project = Project::of(&[DEPLOYMENT, expansion, &mutator]);
    project.run("expand -n . --namespace new").refuses(&format!("AssignMetadata m {NEEDED}"));
    project.pipe(&namespace("name: new, labels: {tier: prod}"), "expand -n . --namespace new").exits(0).prints("a: b");

    let spec =
        "  forEach: {labelSelector: {matchLabels: {tier: prod}}}\n  serviceAccountName: a\n  source: {jinja: ''}";
    let project = Project::of(&[&manifest("WasmTemplate", "name: t, namespace: new", spec)]);
    project.run("render -f .").refuses(NEEDED);
    project.pipe(&namespace("name: new"), "render -f .").exits(0);
}

#[test]
fn overrides_need_the_namespace_and_a_date_to_come_only_warns() {
    let overrides = "actionOverrides: [{namespaceSelector: {matchLabels: {tier: prod}}, action: deny}]";
    let project = |date: &str| {
        let policy = format!("{}\n  action: dryrun\n  {overrides}\n  denyFrom: {date}\n", cel("", "false").trim_end());
        Project::of(&[&policy, &pod("name: web, namespace: new")])
    };
    let (past, future) = (project("2000-01-01T00:00:00Z"), project("2999-01-01T00:00:00Z"));
    past.run("test -f .").refuses(NEEDED);
    past.pipe(&namespace("name: new"), "test -f .").exits(0);
    let prod = namespace("name: new, labels: {tier: prod}");
    past.pipe(&prod, "test -f .").exits(1).prints("refused");
    future.pipe(&prod, "test -f .").exits(0).prints("refused (denied from 2999-01-01T00:00:00Z)");
}
