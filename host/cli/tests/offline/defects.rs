//! A policy that can never fire, or can only fail, runs with a warning that names the likely fix.

use crate::project::{Project, TEMPLATE, constraint, manifest, pod};

const NEVER: &str = r#"{rego: "package p\nviolation contains {\"msg\": \"no\"} if false"}"#;
const LOOKING: &str = r#"{rego: "package p\nviolation contains {\"msg\": \"many\"} if count(witgate.list({\"apiVersion\": \"v1\", \"kind\": \"Pod\"})) > 9"}"#;
const PATCHING: &str = r#"{rego: "package p\nviolation contains {\"msg\": \"no\"} if false\npatch := 3"}"#;
const EXTERNAL: &str = r#"{rego: "package p\nviolation contains {\"msg\": \"no\"} if {\ninput.review.name == \"other\"\nexternal_data({\"provider\": \"p\", \"keys\": []})\n}"}"#;
const READING_OBJECT: &str = "{cel: {validations: [{expression: 'has(object.metadata.labels)'}]}}";
const WIDGETS: &str = "apiVersion: apiextensions.k8s.io/v1\nkind: CustomResourceDefinition\n\
    metadata: {name: widgets.example.com}\n\
    spec: {group: example.com, scope: Namespaced, names: {kind: Widget, plural: widgets}, versions: [{name: v1}]}\n";

fn of_cluster(source: &str, matches: &str) -> String {
    manifest("ClusterWasmPolicy", "name: p", &format!("  source: {source}\n  match: {{{matches}}}"))
}

fn of_tenant(source: &str, matches: &str) -> String {
    manifest("WasmPolicy", "name: p, namespace: default", &format!("  source: {source}\n  match: {{{matches}}}"))
}

#[test]
fn test_warns_at_the_line_with_the_likely_fix() {
    let waiver = "  policies: [{name: p}]\n  expires: '2100-01-01T00:00:00Z'\n  \
        workloads: [{kind: Daemonset, namespace: ops, name: agent}]";
    let template = "  source: {jinja: ''}\n  forEach: {kind: Deployment}";
    let beside = |more: String| format!("{}---\n{more}", of_cluster(NEVER, ""));
    for (policies, warning) in [
        (
            of_cluster(NEVER, "kinds: [{apiGroups: [''], kinds: [Deployment]}]"),
            "all.yaml:6:19: spec.match.kinds[0]: nothing can match: Deployment in the core group is not served; \
             Deployment is in the group apps",
        ),
        (of_cluster(NEVER, "kinds: [{kinds: [Services]}]"), "did you mean Service?"),
        (of_cluster(NEVER, "kinds: [{kinds: [PodExecOptions]}]"), "comes only with CONNECT"),
        (format!("{}---\n{WIDGETS}", of_cluster(NEVER, "kinds: [{kinds: [widgets]}]")), "did you mean Widget?"),
        (of_cluster(PATCHING, ""), "patch"),
        (of_tenant(LOOKING, "kinds: [{kinds: [ConfigMap]}]"), "without a ServiceAccount each lookup fails"),
        (of_tenant(EXTERNAL, "kinds: [{kinds: [ConfigMap]}]"), "external_data fails in a WasmPolicy"),
        (of_cluster(READING_OBJECT, "operations: [DELETE]"), "read `oldObject`"),
        (of_tenant(NEVER, "namespaces: [other]"), "sees only its own namespace, default"),
        (format!("{TEMPLATE}---\n{}", constraint("c", "", "scope: Cluster")), "Pod is namespaced"),
        (beside(manifest("PolicyWaiver", "name: w", waiver)), "did you mean DaemonSet?"),
        (beside(manifest("ClusterWasmTemplate", "name: t", template)), "Deployment is in the group apps"),
    ] {
        Project::of(&[&policies, &pod("name: web")]).run("test -f all.yaml").exits(0).warns(warning);
    }
}

#[test]
fn what_may_match_in_some_cluster_gets_no_warning() {
    for matches in [
        "kinds: [{apiGroups: [cert-manager.io], kinds: [Certificate]}]",
        "kinds: [{apiGroups: [example.com], kinds: [Sprocket]}]",
        "kinds: [{kinds: [Route]}]",
        "kinds: [{apiGroups: [extensions, networking.k8s.io], kinds: [Ingress]}]",
        "kinds: [{apiGroups: [''], kinds: [Pod]}], operations: [CONNECT]",
    ] {
        let project = Project::of(&[&of_cluster(NEVER, matches), WIDGETS, &pod("name: web")]);
        let ran = project.run("test -f all.yaml").exits(0);
        assert!(!ran.err.contains("warning"), "{matches}: {}", ran.err);
    }
}

#[test]
fn verify_warns_too() {
    let test = "{template: t.yaml, constraint: c.yaml, cases: [{object: o.yaml, assertions: [{violations: no}]}]}";
    let suite = format!("apiVersion: test.gatekeeper.sh/v1alpha1\nkind: Suite\ntests: [{test}]\n");
    let project = Project::of(&[&suite]).file("t.yaml", TEMPLATE).file("o.yaml", pod("name: web"));
    let project = project.file("c.yaml", constraint("c", "", "").replace("[Pod]", "[Pods]"));
    project.run("verify .").exits(0).warns("c.yaml:4:").warns("did you mean Pod?");
}
