//! The library with no cluster: its suites, and the commands that name a module.

use std::{fs, path::Path};

use witgate_tests::repository;

use crate::project::{Project, manifest, namespace, pod};

/// Runs a guest's suite as `witgate build` leaves its directory, and checks that the suite covers every example.
fn verify(directory: &Path) {
    let suite = fs::read_to_string(directory.join("suite.yaml")).unwrap();
    let mut project = Project::new().guest(directory.file_name().unwrap().to_str().unwrap());
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if name.ends_with(".yaml") {
            assert!(name == "suite.yaml" || suite.contains(&format!("policy: {name}")), "no test of {name}");
            project = project.file(&name, fs::read(entry.path()).unwrap());
        }
    }
    assert_eq!(project.run("verify .").exits(0).prints("PASS").err, "", "{}", directory.display());
}

#[test]
fn every_ready_made_guest_passes_its_suite_and_is_in_the_manual() {
    let manual = fs::read_to_string(repository().join("docs/authors/library.md")).unwrap();
    for entry in fs::read_dir(repository().join("policies")).unwrap().map(Result::unwrap) {
        verify(&entry.path());
        assert!(manual.contains(&format!("\n## {}\n", entry.file_name().display())), "{entry:?} is not documented");
    }
}

#[test]
fn a_guest_reads_and_edits_through_the_types_of_k8s_openapi() {
    verify(&repository().join("tests/guests/typed"));
}

#[test]
fn inspect_lists_every_directory_of_policies_and_shows_a_modules_parameters() {
    let entries = fs::read_dir(repository().join("policies")).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    let project = Project::new();
    let listed = project.run("inspect -o json").exits(0).json();
    assert_eq!(listed.as_array().unwrap().len(), names.len());
    for (module, name) in listed.as_array().unwrap().iter().zip(names) {
        assert_eq!(module["library"], name);
        assert_eq!(module["digest"], witgate_sandbox::digest(&witgate_test_guests::bytes(&name)));
    }
    project.run("inspect").exits(0).prints("no-exec ").prints("Parameters: allowedGroups, allowedUsers, deny");
    let shown = project.run("inspect library://no-exec").exits(0);
    shown.prints("Operations: CONNECT, UPDATE").prints("The groups whose members may still do it.");
    project.run("inspect library://noexec").refuses(r#"no module "noexec"; did you mean "no-exec"?"#);
}

#[test]
fn commands_on_files_run_a_module_and_name_the_place_of_an_unknown_one() {
    let resource = |kind, module: &str| manifest(kind, "name: it", &format!("  source: {{library: {module}}}"));
    let project = Project::new()
        .file("pod.yaml", pod("name: web"))
        .file("namespace.yaml", namespace("name: team-a"))
        .file("security.yaml", resource("WasmPolicy", "pod-security"))
        .file("requests.yaml", resource("ClusterWasmPolicy", "default-requests"))
        .file("starter.yaml", resource("ClusterWasmTemplate", "namespace-starter"))
        .file("unknown.yaml", resource("WasmPolicy", "../policies"));
    project.run("test -f security.yaml -f pod.yaml").exits(1).prints("runAsNonRoot: ");
    project.run("test -v -f requests.yaml -f pod.yaml").exits(0).warns("128Mi");
    project.run("render -f starter.yaml -f namespace.yaml").exits(0).prints("kind: ResourceQuota");
    let refused = project.run("test -f unknown.yaml -f pod.yaml").warns("unknown.yaml:5:");
    refused.refuses(r#"no module "../policies"; `witgate inspect` lists its modules"#);
}
