//! What a cluster would refuse is refused in files, and old code is not tested in silence.

use std::{
    fs::{self, File},
    time::{Duration, SystemTime},
};

use crate::{
    as_cluster::{export, telling},
    project::{Project, manifest, pod},
};

fn policy(kind: &str, metadata: &str, parameters: &str) -> String {
    let source = "{cel: {validations: [{expression: 'true'}]}}";
    manifest(kind, metadata, &format!("  source: {source}\n  parameters: {{{parameters}}}"))
}

/// Makes `name` newer than all that was built.
fn edit(project: &Project, name: &str, text: &str) {
    fs::create_dir_all(project.path(name).parent().unwrap()).unwrap();
    fs::write(project.path(name), text).unwrap();
    let later = SystemTime::now() + Duration::from_secs(60);
    File::options().write(true).open(project.path(name)).unwrap().set_modified(later).unwrap();
}

#[test]
fn a_resource_that_a_cluster_would_not_store_is_refused_in_every_mode() {
    let image = "apiVersion: mutations.gatekeeper.sh/v1\nkind: AssignImage\nmetadata: {name: a}\nspec: {location: spec.image, \
        applyTo: [{groups: [''], versions: [v1], kinds: [Pod]}], parameters: {assignTag: ':1'}}\n";
    let large = format!("a: {}", "x".repeat(300_000));
    let chunk = manifest("WasmModuleChunk", "name: wrong", "  data: YQ==");
    for (resource, reason) in [
        (image.to_owned(), "expected mutations.gatekeeper.sh/v1alpha1; no cluster serves AssignImage in v1"),
        (policy("ClusterWasmPolicy", "name: a", &large), "spec.parameters: exceeded the source-size limit of 256Ki"),
        (
            manifest("ClusterWasmTemplate", "name: a", &format!("  source: {{jinja: ''}}\n  parameters: {{{large}}}")),
            "source-size",
        ),
        (policy("ClusterWasmPolicy", "name: No_Latest", ""), "metadata.name: expected up to 253 lower-case"),
        (policy("WasmPolicy", "name: a, namespace: a.b", ""), "metadata.namespace: expected up to 63 lower-case"),
        (policy("WasmPolicy", "name: a, labels: {a: b c}", ""), "metadata.labels.a: a label's value is"),
        (chunk, "a chunk with this data must be named sha256-"),
    ] {
        let project = Project::of(&[&resource, &telling("Secret", "1"), &pod("name: web")]);
        project.run("test -f .").refuses(reason);
        project.run("test -f . --as-cluster").refuses(reason);
    }
    Project::of(&[&image.replace("sh/v1", "sh/v1alpha1"), &pod("name: web")]).run("test -f .").exits(0);
}

#[test]
fn a_namespaces_limits_count_what_the_export_holds() {
    let of_team = |name: &str| policy("WasmPolicy", &format!("name: {name}, namespace: team"), "");
    let project = export(&[&of_team("a"), &of_team("b")], &[]);
    let run = |name: &str| {
        let piped = format!("{}---\n{}", of_team(name), pod("name: web"));
        project.pipe(&piped, "test -f . -n team --limit namespace-policies=2")
    };
    run("b").exits(0);
    run("c").refuses("with this WasmPolicy, the namespace team exceeded the namespace-policies limit of 2");
}

#[test]
fn as_a_cluster_an_object_that_cannot_be_stored_is_refused() {
    let object = |head: &str, rest: &str| format!("---\n{{apiVersion: {head}, {rest}}}");
    let project = Project::of(&[&telling("Node", "1")]);
    let long = |length| "a".repeat(length);
    for (written, reason) in [
        (object("extensions/v1beta1, kind: Deployment", "metadata: {name: a}"), "use apps/v1"),
        (object("batch/v1beta1, kind: CronJob", "metadata: {name: a}"), "use batch/v1"),
        (object("batch/v1, kind: CronJob", &format!("metadata: {{name: {}}}", long(53))), "up to 52"),
        (object("v1, kind: Service", "metadata: {name: a.b}"), "metadata.name: expected up to 63"),
        (pod("name: a, labels: {version: 1}"), "metadata.labels.version: expected a string"),
        (pod(&format!("name: a, annotations: {{a: {}}}", long(300_000))), "stores at most 262144"),
        (object("v1, kind: ConfigMap", &format!("data: {{a: {}}}", long(1_100_000))), "stores at most 1048576"),
    ] {
        let project = Project::of(&[&telling("Node", "1")]).file("object.yaml", &written);
        project.run("test -f .").exits(0);
        project.run("test -f . --as-cluster").refuses(reason);
    }
    let role = object("rbac.authorization.k8s.io/v1, kind: Role", "metadata: {name: 'Team:Reader'}");
    project.pipe(&role, "test -f . --as-cluster").exits(0);
}

#[test]
fn a_package_whose_source_has_changed_never_runs_in_silence() {
    let source = |message: &str| format!("package p\nviolation contains {{\"msg\": \"{message}\"}} if true\n");
    let policy = |module| manifest("WasmPolicy", "name: p", &format!("  source: {{module: {module}}}"));
    let project = Project::of(&[&policy("strict"), &pod("name: web"), "{apiVersion: v1, kind: ConfigMap}"]);
    let project = project.file("strict.rego", source("old")).file("other.txt", policy("other") + "---\n" + &pod(""));
    project.run("build strict.rego --kind Pod").exits(0);
    project.run("build strict.rego -o other.wasm").exits(0);
    edit(&project, "strict.rego", &source("old"));
    assert_eq!(project.run("test -f all.yaml").exits(1).prints("old").err, "");

    // A checkout gives files any times. The build's `--kind` still leaves the ConfigMap out.
    let project = project.file("strict.rego", source("new"));
    File::options()
        .write(true)
        .open(project.path("strict.rego"))
        .unwrap()
        .set_modified(SystemTime::UNIX_EPOCH)
        .unwrap();
    for path in ["all.yaml", "."] {
        let ran = project.run(&format!("test -f {path} -o json")).exits(1);
        assert_eq!(ran.warns("strict.wasm is out of date, so ./strict.rego runs in its place").messages(), ["new"]);
    }
    edit(&project, "strict.rego", &source("new"));
    project.run("test -f other.txt").exits(1).prints("old").warns("other.wasm is older than its source ./strict.rego");

    let project = project.file("shared/a.rego", "package lib.a\nb := 1");
    project.run("build strict.rego --lib shared").exits(0);
    assert_eq!(project.run("test -f all.yaml").exits(1).prints("new").err, "");
    let project = project.file("shared/a.rego", "package lib.a\nb := 2");
    project.run("test -f all.yaml").refuses("strict.wasm differs from its source, and was built with other libraries");
    fs::remove_file(project.path("shared/a.rego")).unwrap();
    project.run("test -f all.yaml").exits(1).warns("strict.wasm holds \"shared/a.rego\", which is not beside it");
}

#[test]
fn a_compiled_guest_that_is_older_than_its_project_gets_a_warning() {
    let policy = manifest("WasmPolicy", "name: p", "  source: {file: pinned-images.wasm}");
    let project = Project::of(&[&policy, &pod("name: web")]).file("Cargo.toml", "").guest("pinned-images");
    assert_eq!(project.run("test -f all.yaml").exits(1).err, "");
    project.run("test -f all.yaml --as-cluster").warns("all.yaml:5:12: a cluster refuses this source");
    edit(&project, "src/rules/images.rs", "");
    let ran = project.run("test -f all.yaml").exits(1).prints("is not pinned");
    ran.warns("warning: all.yaml:5:12: pinned-images.wasm is older than its source ./src/rules/images.rs");
}
