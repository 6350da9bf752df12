//! One object that is too large for a tree.

use crate::project::{Project, TEMPLATE, constraint, manifest, pod};

fn large() -> String {
    let maps = r#"{"a":1},"#.repeat(320_000);
    format!(r#"{{"apiVersion":"v1","kind":"ConfigMap","metadata":{{"name":"large"}},"spec":[{maps}1]}}"#)
}

fn project() -> Project {
    Project::of(&[TEMPLATE, &constraint("all", "", ""), &pod("name: web")]).file("large.json", large())
}

#[test]
fn a_large_object_is_passed_on() {
    let project = project();
    project.run("test -f all.yaml -f large.json -o junit").exits(1).prints("v1/ConfigMap large");
    project.pipe(&large(), "test -f all.yaml -n team").exits(1).prints("web needs the label");
    let suite = "apiVersion: test.gatekeeper.sh/v1alpha1\nkind: Suite\ntests:\n\
        - {name: t, template: template.yaml, constraint: constraint.yaml, cases: [\
        {name: c, object: large.json, inventory: [large.json], assertions: [{violations: no}]}]}";
    let project = project.file("template.yaml", TEMPLATE).file("constraint.yaml", constraint("all", "", ""));
    project.file("suite.yaml", suite).run("verify suite.yaml").exits(0);
}

#[test]
fn a_policy_that_matches_a_large_object_gets_it_as_text() {
    // It denies the object, or else fails on it.
    let spec = r#"  source: {rego: 'package p violation[{"msg": "no"}] { true }'}"#;
    let project = Project::of(&[&manifest("ClusterWasmPolicy", "name: p", spec)]).file("large.json", large());
    let ran = project.run("test -f all.yaml -f large.json -o json").exits(1);
    assert!(ran.out.contains(&format!("\"violatingObject\": {}", large())));
    project.run("test -f all.yaml -f large.json -o yaml").refuses("large.json:1:1: too large to print as YAML");
}

#[test]
fn a_step_that_would_parse_a_large_object_refuses_it() {
    let mutator = "apiVersion: mutations.gatekeeper.sh/v1\nkind: AssignMetadata\nmetadata: {name: owner}\n\
        spec: {location: metadata.labels.owner, parameters: {assign: {value: a}}}\n";
    let project = project().file("mutator.yaml", mutator);
    project.run("test -f all.yaml -f large.json --as-cluster").refuses(
        "large.json:1:1: too large to check as a cluster would: this object takes more memory than the limit of 256 MiB",
    );
    project.run("test -f all.yaml -f large.json -f mutator.yaml").refuses("large.json:1:1: too large to apply");
}
