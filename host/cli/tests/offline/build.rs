//! `witgate build` of sources and components, `witgate inspect`, and what witgate makes of the built file.

use std::fs;

use serde_json::{Value, json};
use witgate_sandbox::{digest, package::stored_digest};

use crate::project::{Project, manifest, namespace, pod};

const REGO: &str = "package owners\n\nviolation contains {\"msg\": concat(\" \", [\"needs\", input.parameters.label])} if {\n  \
    not input.review.object.metadata.labels[input.parameters.label]\n}\n";
const SCHEMA: &str = "type: object\nrequired: [label]\nproperties:\n  label: {type: string}\n";

fn bytes(project: &Project, name: &str) -> Vec<u8> {
    fs::read(project.path(name)).unwrap()
}

fn inspect(project: &Project, name: &str) -> Value {
    project.run(&format!("inspect {name} -o json")).exits(0).json()
}

#[test]
fn building_a_built_file_changes_nothing() {
    let project = Project::new().guest("pinned-images").file("owners.rego", REGO);
    for (input, built) in [("pinned-images.wasm", "pinned-images.wasm"), ("owners.rego", "owners.wasm")] {
        project.run(&format!("build {input}")).exits(0).warns(&stored_digest(&bytes(&project, built)));
        project.run(&format!("build {built} -o again/built.wasm")).exits(0);
        assert!(bytes(&project, built) == bytes(&project, "again/built.wasm"), "{input}");
    }
}

#[test]
fn a_source_builds_to_the_same_file_however_it_is_saved_and_wherever_it_lies() {
    let windows = format!("\u{feff}{}", REGO.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let library = "package lib.x\ny := 1";
    let project = Project::new().file("a/policy.rego", REGO).file("a/lib/x.rego", library);
    let project = project.file("b/c/policy.rego", utf16).file("b/lib/x.rego", library).file("b/lib/x_test.rego", "?");
    project.run("build a").exits(0);
    project.run("build b/c/policy.rego --lib b/lib/").exits(0);
    assert!(bytes(&project, "a/a.wasm") == bytes(&project, "b/c/policy.wasm"));
}

#[test]
fn witgate_compiles_only_the_guest_and_knows_the_file_by_its_own_digest() {
    let project = Project::new().guest("pinned-images");
    project.run("build pinned-images.wasm -o built.wasm").exits(0);
    let (bare, built) = (inspect(&project, "pinned-images.wasm"), inspect(&project, "built.wasm"));
    let whole = digest(&bytes(&project, "built.wasm"));
    let mut expected = bare.clone();
    (expected["digest"], expected["size"]) = (json!(whole), json!(bytes(&project, "built.wasm").len()));
    expected["runsUnderWasmtime"] = json!(true);
    assert_eq!(built, expected);
    assert_eq!((&bare["runsUnderWasmtime"], &bare["guestSize"]), (&json!(false), &bare["size"]));

    let pinned = |digest: &str| manifest("WasmPolicy", "name: p", &format!("  source: {{module: 'built@{digest}'}}"));
    let project =
        project.file("whole.yaml", pinned(&whole)).file("bare.yaml", pinned(bare["digest"].as_str().unwrap()));
    project.pipe(&pod("name: a"), "test -f whole.yaml").exits(1).prints("is not pinned");
    project.pipe(&pod("name: a"), "test -f bare.yaml").refuses(&whole);
}

#[test]
fn a_file_that_has_lost_its_section_runs_whole() {
    let project = Project::new().guest("pinned-images");
    project.run("build pinned-images.wasm").exits(0);
    let mut stripped = bytes(&project, "pinned-images.wasm");
    let name = witgate_sandbox::package::SECTION.as_bytes();
    let position = stripped.windows(name.len()).rposition(|window| window == name).unwrap();
    stripped[position] = b'_';
    let project =
        project.file("s.wasm", &stripped).file("p.yaml", manifest("WasmPolicy", "name: p", "  source: {file: s.wasm}"));
    let inspected = inspect(&project, "s.wasm");
    assert_eq!((&inspected["guestSize"], &inspected["runsUnderWasmtime"]), (&json!(stripped.len()), &json!(true)));
    project.pipe(&pod("name: a"), "test -f p.yaml").exits(1).prints("is not pinned");
}

#[test]
fn a_built_source_has_its_description_and_compiles_nothing() {
    let policy = |parameters| {
        manifest("ClusterWasmPolicy", "name: p", &format!("  source: {{module: owners}}\n  parameters: {parameters}"))
    };
    let project = Project::new().file("owners.rego", REGO).file("schema.yaml", SCHEMA);
    let project = project.file("good.yaml", policy("{label: team}")).file("bad.yaml", policy("{label: 1}"));
    project.run("build owners.rego --kind Pod,apps/Deployment --schema schema.yaml --summary Owners").exits(0);

    let objects = [pod("name: a"), namespace("name: b")].join("---\n");
    let ran = project.pipe(&objects, "test -f good.yaml -o json --cache-dir cache --limit compile-time=1ms").exits(1);
    assert_eq!(ran.messages(), ["needs team"]);
    assert!(!project.path("cache").exists());
    project.pipe(&objects, "test -f bad.yaml").refuses("spec.parameters.label: expected a string");

    let inspected = inspect(&project, "owners.wasm");
    assert_eq!(inspected["source"], json!({"language": "rego", "files": [{"name": "owners.rego", "text": REGO}]}));
    assert_eq!(inspected["kinds"], json!([{"group": "*", "kind": "Pod"}, {"group": "apps", "kind": "Deployment"}]));
    assert_eq!(inspected["parametersSchema"]["required"], json!(["label"]));
    let text = project.run("inspect owners.wasm").exits(0).prints("World:      policy\nSummary:    Owners\n");
    text.prints("Language:   rego\n")
        .prints("  required:\n  - label\n")
        .prints("Source owners.rego:\n  package owners\n");
}

#[test]
fn a_tenant_cannot_read_the_inventory_through_a_module() {
    let rego = "package p\nviolation contains {\"msg\": name} if data.inventory.cluster.v1.Namespace[name]";
    let policy = |kind| manifest(kind, "name: p", "  source: {module: p}\n  match: {kinds: [{kinds: [Pod]}]}");
    let project =
        Project::new().file("p.rego", rego).file("objects.yaml", [pod("name: a"), namespace("name: b")].join("---\n"));
    project.run("build p.rego").exits(0);
    let project = project.file("cluster.yaml", policy("ClusterWasmPolicy")).file("tenant.yaml", policy("WasmPolicy"));
    assert_eq!(project.run("test -f objects.yaml -f cluster.yaml -o json").exits(1).messages(), ["b"]);
    let both = project.run("test -f objects.yaml -f cluster.yaml -f tenant.yaml");
    both.refuses("only a cluster policy may read data.inventory");
}

#[test]
fn a_fault_in_a_source_is_shown_in_its_file() {
    let block = "validations:\n- expression: |\n    true &&\n    nothing(1)\n";
    for (file, text, place) in [
        ("p.rego", "package p\nviolation contains 1 if nothing(1)", "p.rego:2:25: "),
        ("p.cel", "true &&\n  nothing(1)", "p.cel:2:"),
        ("p.yaml", block, "p.yaml:4:"),
        ("p.yaml", "validations:\n- expresion: 'true'", "p.yaml:2:3: validations[0].expresion: unknown field"),
        ("p.yaml", "validations: []\nvalidations: []", "p.yaml:2:1: duplicate key"),
        ("p.yaml", &pod("name: a"), "p.yaml:1:1: this is a resource"),
        ("t.jinja", "a: 1\nb: {{ 1 + }}", "t.jinja:2:"),
        ("t.gotmpl", "a: 1\nb: {{ nothing }}", "t.gotmpl:2:"),
    ] {
        let project = Project::new().file(&format!("src/{file}"), text);
        project.run(&format!("build src/{file} -o out.wasm")).warns(&format!("src/{place}")).refuses("^");
        assert!(!project.path("out.wasm").exists());
    }
    let project = Project::new().file("p/policy.rego", REGO).file("p/lib/a.rego", "package lib.a\nb := nothing(1)");
    project.run("build p").refuses("p/lib/a.rego:2:6: ");
}

#[test]
fn build_refuses_what_witgate_would_and_loses_nothing() {
    let project =
        Project::new().file("p.rego", REGO).file("p.cel", "true").file("notes.txt", "").guest("pinned-images");
    let project = project.file("core.wasm", b"\0asm\x01\0\0\0").file("values.yaml", "label: team");
    let project = project.file("README.md", "Mine").file("reserved", "");
    std::os::unix::fs::symlink("p.rego", project.path("link.wasm")).unwrap();
    for (arguments, cause) in [
        ("notes.txt", "cannot tell what notes.txt is"),
        ("core.wasm", "a core WebAssembly module"),
        ("p.rego --limit source-size=10", "exceeded the source-size limit"),
        ("p.rego --limit module-size=1Mi", "exceeded the module-size limit"),
        ("p.rego --kind pod", "write a kind as objects do"),
        ("p.rego --kind v1/Pod", "no version"),
        ("p.rego --kind core/Pod", "write a kind as objects do"),
        ("p.rego --kind app/Deployment", "write a kind as objects do"),
        ("p.rego --schema values.yaml", "expected a JSON Schema"),
        ("p.rego --lib nowhere", "cannot read nowhere"),
        ("p.rego -o p.rego", "would be overwritten"),
        ("p.rego -o README.md", "would be overwritten"),
        ("p.rego -o link.wasm", "would be overwritten"),
        ("p.cel --lib p.rego", "--lib is only for Rego"),
        ("pinned-images.wasm --kind Pod", "only for a source language"),
    ] {
        project.run(&format!("build {arguments}")).refuses(cause);
    }
    assert!(bytes(&project, "p.rego") == REGO.as_bytes() && !project.path("p.wasm").exists());
    // First over an empty file, as `mktemp` leaves, then over a component.
    for source in ["p.cel", "p.rego"] {
        project
            .run(&format!("build {source} -o reserved"))
            .exits(0)
            .warns(&stored_digest(&bytes(&project, "reserved")));
    }
    project.run("inspect README.md").refuses("README.md: not WebAssembly");
}
