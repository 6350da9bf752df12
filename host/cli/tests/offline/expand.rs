use serde_json::json;

use crate::project::{Project, TEMPLATE, constraint};

const EXPANSION: &str = "\
apiVersion: expansion.gatekeeper.sh/v1beta1
kind: ExpansionTemplate
metadata: {name: pods}
spec:
  applyTo: [{groups: [apps], versions: [v1], kinds: [Deployment]}]
  templateSource: spec.template
  generatedGVK: {version: v1, kind: Pod}
";

const DEPLOYMENT: &str = "\
apiVersion: apps/v1
kind: Deployment
metadata: {name: Web, namespace: a}
spec: {template: {spec: {containers: [{name: app, image: nginx}]}}}
";

const OWNER: &str = "\
apiVersion: mutations.gatekeeper.sh/v1
kind: AssignMetadata
metadata: {name: owner}
spec:
  match: {source: Generated}
  location: metadata.labels.owner
  parameters: {assign: {fromMetadata: {field: namespace}}}
";

#[test]
fn a_child_is_printed_as_the_mutators_leave_it() {
    let project = Project::of(&[EXPANSION, DEPLOYMENT, OWNER]);
    let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "Web", "uid": ""});
    let metadata = json!({"name": "web-pod", "namespace": "a", "labels": {"owner": "a"}, "ownerReferences": [owner]});
    let spec = json!({"containers": [{"name": "app", "image": "nginx"}]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    assert_eq!(project.run("expand -n all.yaml -f json").exits(0).json(), pod);
    assert_eq!(project.run("expand -n all.yaml -o out.txt").exits(0).out, "");
    assert_eq!(std::fs::read_to_string(project.path("out.txt")).unwrap(), witgate_manifest::to_yaml(&pod));
}

#[test]
fn a_childs_violation_is_its_parents() {
    let run = |documents: &[&str]| {
        Project::of(documents).pipe(&format!("{TEMPLATE}---\n{}", constraint("c", "", "")), "test -f .")
    };
    let line = "apps/v1/Deployment a/Web: [\"c\"] Message: \"[Implied by pods] web-pod needs the label";
    run(&[EXPANSION, DEPLOYMENT]).exits(1).prints(line);
    run(&[&format!("{EXPANSION}  enforcementAction: warn\n"), DEPLOYMENT]).exits(0).prints(line);
    assert_eq!(run(&[EXPANSION, DEPLOYMENT, OWNER]).exits(0).out, "");
}

#[test]
fn a_suite_may_name_expansions() {
    let suite = "{apiVersion: test.gatekeeper.sh/v1alpha1, kind: Suite, tests: [{template: t.yaml, constraint: c.yaml, \
        expansion: e.yaml, cases: [{object: d.yaml, assertions: [{violations: 1, message: Implied by pods}]}]}]}";
    let project =
        Project::of(&[suite]).file("t.yaml", TEMPLATE).file("c.yaml", constraint("c", "", "source: Generated"));
    project.file("e.yaml", EXPANSION).file("d.yaml", DEPLOYMENT).run("verify .").exits(0);
}

#[test]
fn an_expansion_that_cannot_work_is_an_error() {
    let hollow = Project::of(&[EXPANSION, &DEPLOYMENT.replace("template", "pattern")]);
    hollow
        .run("expand -n .")
        .refuses("all.yaml:9:1: ExpansionTemplate pods: the policy finds no object to expand at spec.template");
    hollow.run("test -f .").exits(1).prints("finds no object to expand");

    let back = "{apiVersion: expansion.gatekeeper.sh/v1alpha1, kind: ExpansionTemplate, metadata: {name: back}, spec: \
        {applyTo: [{groups: [''], versions: [v1], kinds: [Pod]}], templateSource: spec, \
        generatedGVK: {group: apps, version: v1, kind: Deployment}}}";
    Project::of(&[EXPANSION, back]).run("expand -n .").refuses("ExpansionTemplate back is in conflict");
}

#[test]
fn a_policy_sees_that_a_child_is_owned_by_its_workload() {
    let template = TEMPLATE.replace("input.review.name", "input.review.object.metadata.ownerReferences[0].kind");
    let project = Project::of(&[&template, &constraint("c", "", ""), EXPANSION, DEPLOYMENT]);
    assert_eq!(project.run("test -f . -o json").messages(), ["[Implied by pods] Deployment needs the label \"owner\""]);
}
