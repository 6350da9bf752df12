//! Fixtures in place of registries and Providers. No test here may leave a Pod's image without one, which would be
//! looked up at its registry.

use std::fs;

use serde_json::{Value, json};
use witgate_tests::repository;

use crate::{
    project::{Project, manifest, namespace},
    wasmtime::wasmtime,
};

const APP: &str = "registry.example.com/app:1";
const PODS: &str = "  match: {kinds: [{apiGroups: [''], kinds: [Pod]}]}\n";

/// The manifest on a page of the manual that holds `part`.
fn documented(page: &str, part: &str) -> String {
    let text = fs::read_to_string(repository().join(format!("docs/authors/{page}.md"))).unwrap();
    let mut blocks = text.split("```").filter_map(|block| block.strip_prefix("yaml\n"));
    blocks.find(|block| block.contains(part)).unwrap().to_owned()
}

fn app_fixture() -> String {
    documented("images", "kind: Image")
}

fn fixture(name: &str, fields: &str) -> String {
    format!(
        "apiVersion: fixtures.witgate.dev/v1\nkind: Image\nmetadata: {{name: '{name}@sha256:{:064}'}}\n{fields}\n",
        1
    )
}

fn pod_with(image: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: web}}\nspec: {{containers: [{{name: app, image: '{image}'}}]}}\n"
    )
}

#[test]
fn the_manuals_policies_are_answered_by_its_fixture_and_by_nothing_else() {
    let policies = ["name: signed-images", "name: image-user", "name: scanned"].map(|name| documented("images", name));
    let others = [
        fixture("registry.example.com/app:bare", "config: {config: {}}"),
        fixture("registry.example.com/down:1", "error: the registry does not answer"),
    ];
    let project = Project::of(&[&policies.join("---\n"), &app_fixture(), &others.join("---\n")]);
    let test = |image: &str| project.pipe(&pod_with(image), "test -f all.yaml -v -o json");
    let admitted = test(APP).exits(0).warns(&format!("+ /spec/containers/0/image: \"{APP}@sha256:aaaa"));
    assert!(!admitted.err.contains("warning"), "{}", admitted.err);
    let mut messages = test("registry.example.com/app:bare").exits(1).messages();
    messages.sort();
    let expected = [
        "an image has no clean scan",
        "container app: image registry.example.com/app:bare is not signed by an accepted key or identity",
        "registry.example.com/app:bare names no user",
    ];
    assert_eq!(messages, expected);
    for (image, cause) in [("down:1", "does not answer"), ("app:2", "no Image among the files stands in for it")] {
        let messages = test(&format!("registry.example.com/{image}")).exits(1).messages();
        let is_failure = |message: &String| message.contains("could not look up") && message.contains(cause);
        assert!(messages.len() == 3 && messages.iter().all(is_failure), "{messages:?}");
    }
}

#[test]
fn a_faulty_fixture_is_refused_at_its_field_and_no_fixture_is_checked_by_a_policy() {
    let denies_all =
        manifest("ClusterWasmPolicy", "name: all", r#"  source: {rego: 'package a violation contains {"msg": "no"}'}"#);
    let test = |fixture: &str| Project::of(&[&denies_all, fixture]).run("test -f all.yaml");
    test(&app_fixture()).exits(0).warns("found nothing to judge");
    test(&fixture("app:1", "signature: []")).refuses(r#"signature: unknown field; did you mean "signatures"?"#);
    test(&fixture("app:1", "signatures: [{issuer: a}]"))
        .refuses("signatures[0]: set either publicKey, or issuer and subject");
    test(&fixture("app:1", "").replace('@', "-")).refuses("metadata.name: ");
    test(&fixture("app:1", "").replace("Image", "Images")).refuses("kind: ");
}

#[test]
fn templates_in_both_languages_look_up_an_image_and_get_a_predicate_only_by_asking() {
    let head = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: NAME}\ndata:\n";
    let jinja = r#"  user: "{{ lookup_image(parameters.image).config.config.User }}"
  asked: "{{ lookup_signatures(dict(parameters, predicates=true)).attestations[0].predicate.critical }}"
  unasked: "{{ lookup_signatures(parameters).attestations[0] | length }}"
  unlisted: "{{ lookup_signatures(parameters.image).attestations | length }}""#;
    let go = r#"  user: {{ (lookupImage .Parameters.image).config.config.User | quote }}
  asked: {{ (index (lookupSignatures (merge (dict "predicates" true) .Parameters)).attestations 0).predicate.critical | quote }}
  unasked: {{ len (index (lookupSignatures .Parameters).attestations 0) | quote }}
  unlisted: {{ len (lookupSignatures .Parameters.image).attestations | quote }}"#;
    let templates = [("jinja", jinja), ("goTemplate", go)].map(|(language, data)| {
        let name = language.to_lowercase();
        let source = json!({language: head.replace("NAME", &name) + data});
        let parameters = json!({"image": APP, "attestations": ["https://example.com/scan"]});
        manifest(
            "ClusterWasmTemplate",
            &format!("name: {name}"),
            &format!("  source: {source}\n  parameters: {parameters}"),
        )
    });
    let project = Project::of(&[&templates.join("---\n"), &namespace("name: a")]);
    let rendered = project.pipe(&app_fixture(), "render -f all.yaml -o json").exits(0).json();
    let expected = json!({"user": "1000", "asked": "0", "unasked": "3", "unlisted": "0"});
    assert_eq!([&rendered[0]["data"], &rendered[1]["data"]], [&expected; 2]);
    project.run("render -f all.yaml").refuses("allow its registry with --registry registry.example.com");
}

#[test]
fn a_built_cel_policy_and_the_librarys_module_take_fixtures_under_wasmtime() {
    let rule = r#"validations: [{expression: "witgate.image(object.spec.containers[0].image).config.config.User == '0'", message: not root}]"#;
    let project = Project::new().guest("signed-images").file("user.cel.yaml", rule);
    project.run("build user.cel.yaml --kind Pod -o built.wasm").exits(0);
    wasmtime(&project, pod_with(APP), &["--fixture", &app_fixture()]).exits(1).prints("not root");
    wasmtime(&project, pod_with(APP), &[]).exits(1).prints("no Image among the files stands in for it");

    project.run("build signed-images.wasm -o built.wasm").exits(0);
    let policy: Value = witgate_tests::documents(&documented("images", "name: signed-images")).remove(0);
    let input = format!("{}---\n{}", app_fixture(), pod_with(APP));
    let pinned = wasmtime(&project, input, &["--parameters", &policy["spec"]["parameters"].to_string()]).exits(0);
    assert!(pinned.out.contains(&format!("{APP}@sha256:aaaa")) && !pinned.out.contains("fixtures"), "{}", pinned.out);
}

#[test]
fn a_fixture_answers_for_a_provider_in_rego_and_in_a_mutator() {
    let rego = r#"package p violation contains {"msg": json.marshal(external_data({"provider": "scanner", "keys": input.parameters.keys}))}"#;
    let asking = |keys: &str| {
        let spec = format!("{PODS}  source: {}\n  parameters: {{keys: {keys}}}", json!({"rego": rego}));
        manifest("ClusterWasmPolicy", "name: asks", &spec)
    };
    let fixture = documented("testing", "kind: ProviderResponse");
    let test = |keys| {
        Project::of(&[&asking(keys), &fixture, &pod_with("nginx:1")])
            .run("test -f all.yaml -o json")
            .exits(1)
            .messages()
    };
    let answer: Value = test("['nginx:0', 'nginx:1', 'nginx:1']")[0].parse().unwrap();
    let expected = json!({
        "responses": [["nginx:1", "nginx:1.27"]], "errors": [["nginx:0", "it has known faults"]],
        "status_code": 200, "system_error": "",
    });
    assert_eq!(answer, expected);
    assert!(test("[other]")[0].contains(r#"no ProviderResponse among the files has the key "other""#));

    let assign = "apiVersion: mutations.gatekeeper.sh/v1\nkind: Assign\nmetadata: {name: a}\nspec:
  applyTo: [{groups: [''], versions: [v1], kinds: [Pod]}]
  location: 'spec.containers[name: *].image'
  parameters: {assign: {externalData: {provider: scanner}}}\n";
    Project::of(&[assign, &fixture, &pod_with("nginx:1")]).run("test -f all.yaml -v").exits(0).warns("\"nginx:1.27\"");
}
