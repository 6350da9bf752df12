//! Checks against other projects' cases, in the directory that `WITGATE_CASES` names.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

use crate::project::{Ran, run_in};

fn cases() -> PathBuf {
    std::env::var_os("WITGATE_CASES").expect("WITGATE_CASES names the directory of cases").into()
}

fn witgate(directory: &Path, arguments: &[&str]) -> Ran {
    run_in(directory, Command::new(env!("CARGO_BIN_EXE_witgate")).args(arguments), "")
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// What the policies said in each case of `verify --verbose --trace`, by `suite/test/case`. Names can repeat.
fn said(output: &str) -> HashMap<String, Vec<Vec<String>>> {
    let (mut all, mut of_suite, mut test) = (HashMap::<_, Vec<_>>::new(), Vec::<(String, Vec<String>)>::new(), "");
    for line in output.lines() {
        if let Some(name) = line.strip_prefix("=== RUN   ") {
            test = name;
        } else if let Some(case) = line.strip_prefix("    === RUN   ") {
            of_suite.push((format!("{test}/{case}"), Vec::new()));
        } else if let Some(quoted) = line.strip_prefix("    ---   said: ") {
            of_suite.last_mut().unwrap().1.push(serde_json::from_str(quoted).unwrap());
        } else if let Some((suite, _)) = line.strip_prefix("ok\t./").and_then(|rest| rest.split_once("/suite.yaml")) {
            for (case, mut messages) in of_suite.drain(..) {
                messages.sort();
                all.entry(format!("{suite}/{case}")).or_default().push(messages);
            }
        }
    }
    all
}

fn check_library(cel: bool) {
    let flag = format!("--enable-k8s-native-validation={cel}");
    let library = cases().join("gatekeeper-library");
    witgate(&library, &["verify", "./...", &flag]).exits(0);
    let mut said = said(&witgate(&library, &["verify", "./...", "--verbose", "--trace", &flag]).out);
    let (mut count, mut wrong) = (0, Vec::new());
    for line in fs::read_to_string(cases().join("library-messages.jsonl")).unwrap().lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let name = ["suite", "test", "case"].map(|field| case[field].as_str().unwrap()).join("/");
        let expected = case.get("cel").filter(|_| cel).unwrap_or(&case["rego"]);
        let mut expected: Vec<String> = serde_json::from_value(expected.clone()).unwrap();
        expected.sort();
        let actual = said.get_mut(&name).unwrap_or_else(|| panic!("{name} did not run")).remove(0);
        if actual != expected {
            wrong.push(format!("{name}: {actual:?} is not {expected:?}"));
        }
        count += 1;
    }
    assert_eq!(count, 270);
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
#[ignore = "needs WITGATE_CASES"]
fn gatekeeper_library_passes_with_the_messages_of_opa() {
    check_library(false);
}

#[test]
#[ignore = "needs WITGATE_CASES"]
fn gatekeeper_library_passes_with_the_messages_of_gators_cel() {
    check_library(true);
}

#[test]
#[ignore = "needs WITGATE_CASES"]
fn rego_idioms_give_the_messages_of_gator() {
    let mut files = entries(&cases().join("rego-idioms"));
    files.retain(|path| path.extension().is_some_and(|extension| extension == "yaml"));
    assert_eq!(files.len(), 43);
    let difference = |path: &PathBuf| {
        let expected: Vec<String> =
            serde_json::from_slice(&fs::read(path.with_extension("expected.json")).unwrap()).unwrap();
        let ran = witgate(&cases(), &["test", "-o", "json", "-f", path.to_str().unwrap()]);
        let mut actual = if ran.out.is_empty() { vec![ran.err] } else { ran.messages() };
        actual.sort();
        (actual != expected).then(|| format!("{}: {actual:?} is not {expected:?}", path.display()))
    };
    let wrong: Vec<_> = files.iter().filter_map(difference).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
#[ignore = "needs WITGATE_CASES"]
fn expand_prints_what_gator_prints() {
    let mut directories = entries(&cases().join("gator-expand"));
    directories.retain(|path| path.is_dir());
    assert_eq!(directories.len(), 5);
    for directory in directories {
        let ran = witgate(&directory, &["expand", "--filename=input", "--format=yaml"]).exits(0);
        match fs::read_to_string(directory.join("output/output.yaml")).unwrap().as_str() {
            // Upstream looks for the file within the output, and so has left this one empty.
            "" => drop(ran.prints("  name: nginx-deployment-pod\n  namespace: my-ns\n")),
            expected => assert_eq!(ran.out, expected, "{}", directory.display()),
        }
    }
}
