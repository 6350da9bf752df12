//! Mutators in Rego and CEL, on files and as built components.

use serde_json::json;

use crate::{
    project::{Project, manifest, pod},
    wasmtime::wasmtime,
};

/// Both fail if they are asked for a patch a second time, or for violations too early.
const REGO: &str = r#"package p
patch contains {"op": "add", "path": "/metadata/labels/owner", "value": "a"}
patch contains {"op": "remove", "path": "/spec/containers/0/image"}
violation contains {"msg": "no owner"} if not input.review.object.metadata.labels.owner
"#;
const CEL: &str = "
mutations:
- {patchType: ApplyConfiguration, applyConfiguration: {expression: \"Object{metadata: {'labels': {'owner': 'a'}}}\"}}
- {patchType: JSONPatch, jsonPatch: {expression: \"[JSONPatch{op: 'remove', path: '/spec/containers/0/image'}]\"}}
validations: [{expression: \"object.metadata.labels.owner == 'a'\"}]
";
const WIDGET: &str = "{apiVersion: example.com/v1, kind: Widget, metadata: {name: w}, spec: {parts: [{id: a}]}}\n";
const WIDGETS: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
  - name: v1
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            properties:
              parts:
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [id]
                items: {type: object, properties: {id: {type: string}, size: {type: integer}}}
";
const SIZING: &str = "{mutations: [{patchType: ApplyConfiguration, applyConfiguration: {expression: \
    \"Object{spec: Object.spec{parts: [Object.spec.parts{id: 'a', size: 2}]}}\"}}]}";

#[test]
fn a_built_source_patches_alike_in_witgate_and_under_wasmtime() {
    for (file, source) in [("policy.rego", REGO), ("policy.cel.yaml", CEL)] {
        let policy = manifest("ClusterWasmPolicy", "name: p", "  source: {file: built.wasm}");
        let project = Project::of(&[&policy, &pod("name: web")]).file(file, source);
        project.run(&format!("build {file} -o built.wasm")).exits(0);
        assert_eq!(project.run("inspect built.wasm -o json").json()["mutates"], true);
        let ran = project.run("test -v -f all.yaml").exits(0).warns("v1/Pod web: ClusterWasmPolicy p patches it\n");
        ran.warns("\n    + /metadata/labels: {\"owner\":\"a\"}\n    - /spec/containers/0/image: \"nginx\"\n");
        let patched = &wasmtime(&project, pod("name: web"), &["-o", "json"]).exits(0).json()[0]["patched"];
        assert_eq!(
            [&patched["metadata"]["labels"], &patched["spec"]["containers"]],
            [&json!({"owner": "a"}), &json!([{"name": "app"}])]
        );
    }
}

#[test]
fn a_custom_kind_is_merged_by_its_crd_and_never_without() {
    let spec = format!("  match: {{kinds: [{{kinds: [Widget]}}]}}\n  source: {{cel: {SIZING}}}");
    let policy = manifest("ClusterWasmPolicy", "name: p", &spec);
    let project = Project::of(&[&policy, WIDGET]).file("crd.yaml", WIDGETS).file("policy.cel.yaml", SIZING);
    project.run("test -v -f all.yaml -f crd.yaml").exits(0).warns("patched:\n    + /spec/parts/0/size: 2\n");
    project.run("test -f all.yaml").exits(1).prints("needs the schema of Widget in example.com/v1");

    project.run("build policy.cel.yaml --kind Widget -o built.wasm").exits(0);
    let judged = wasmtime(&project, format!("{WIDGET}---{WIDGETS}"), &["-o", "json"]).exits(0).json();
    assert_eq!(judged[0]["patched"]["spec"]["parts"], json!([{"id": "a", "size": 2}]));
}

#[test]
fn the_diff_shows_what_a_dryrun_would_do_and_no_value_of_a_secret() {
    let rego = r#"package p
        patch contains {"op": "add", "path": "/data/key", "value": "bmV3"} if print("seen")"#;
    let policy = |action| {
        manifest("ClusterWasmPolicy", "name: p", &format!("  action: {action}\n  source: {}", json!({"rego": rego})))
    };
    let project = Project::of(&["{apiVersion: v1, kind: Secret, metadata: {name: s}, data: {key: b2xk}}\n"]);
    for (action, heading) in [("deny", "patched:"), ("dryrun", "p would patch it:")] {
        let ran = project.pipe(&policy(action), "test -v -f all.yaml").exits(0).warns("p printed: seen");
        let ran = ran.warns(&format!("{heading}\n    - /data/key: (hidden)\n    + /data/key: (hidden)\n"));
        assert!(!ran.err.contains("bmV3") && !ran.err.contains("b2xk"), "{}", ran.err);
    }
}
