//! The suites of the ready-made policies and templates, on components built from source.

use std::{fs, path::Path};

use witgate_tests::repository;

use crate::project::Project;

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
