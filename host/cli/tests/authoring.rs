//! `witgate new` and `witgate build`, with the real cargo, in directories outside this repository.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::{fs, path::Path, process::Command};

use witgate_toolchain::script::nested;

/// Runs a command line, and gives its exit code and all that it printed. Dependencies are built where the guests' are.
fn run(dir: &Path, line: &str) -> (i32, String) {
    let mut words = line.split(" #").next().unwrap().split_whitespace();
    let program = match words.next().unwrap() {
        "witgate" => env!("CARGO_BIN_EXE_witgate"),
        other => other,
    };
    let shared = witgate_test_guests::target_dir();
    let mut command = Command::new(program);
    command.args(words).current_dir(dir).env("WITGATE_CACHE_DIR", shared.join("cache"));
    let output = nested(&mut command, shared).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn expect(dir: &Path, line: &str, code: i32, text: &str) {
    let (actual, output) = run(dir, line);
    assert!(actual == code && output.contains(text), "`{line}` ended with {actual}:\n{output}");
    assert!(!output.contains("warning: unused"), "{output}");
}

/// Runs the first commands of a new project's README, with the exit code and text expected of each.
fn follow_readme(project: &Path, expected: [(i32, &str); 3]) {
    let readme = fs::read_to_string(project.join("README.md")).unwrap();
    let commands: Vec<_> = readme.lines().skip_while(|line| *line != "```sh").skip(1).collect();
    for (index, (code, text)) in expected.into_iter().enumerate() {
        expect(project, commands[index], code, text);
    }
}

/// One test, since the projects would only wait for each other's lock on the target directory.
#[test]
fn new_projects_pass_their_tests_build_and_run_and_a_broken_edit_spoils_nothing() {
    let home = tempfile::tempdir().unwrap();
    expect(home.path(), "witgate new No_Latest", 0, "Started the policy no-latest");
    let policy = home.path().join("No_Latest");
    follow_readme(&policy, [(0, "2 passed"), (0, "Built the policy"), (1, "container web may not use the tag latest")]);

    let built = fs::read(policy.join("no-latest.wasm")).unwrap();
    for (source, cause) in [("fn broken(", "src/lib.rs:1"), ("", "exports neither `review` nor `render`")] {
        fs::write(policy.join("src/lib.rs"), source).unwrap();
        expect(&policy, "witgate build Cargo.toml -o no-latest.wasm", 1, cause);
    }
    assert_eq!(fs::read(policy.join("no-latest.wasm")).unwrap(), built);

    expect(home.path(), "witgate new --template budget", 0, "Started the template budget");
    let template = home.path().join("budget");
    follow_readme(&template, [(0, "1 passed"), (0, "Built the template"), (0, "kind: PodDisruptionBudget")]);
}

#[test]
fn new_overwrites_nothing_and_needs_a_usable_name() {
    let home = tempfile::TempDir::with_prefix("project").unwrap();
    fs::write(home.path().join("notes"), "mine").unwrap();
    expect(home.path(), "witgate new .", 1, "is not empty");
    expect(home.path(), "witgate new notes", 1, "cannot use notes");
    expect(home.path(), "witgate new 2fast", 1, "start with a letter");
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
}

#[test]
fn build_says_what_a_project_lacks() {
    let home = tempfile::tempdir().unwrap();
    expect(home.path(), "witgate build nowhere", 1, "cannot read nowhere");
    expect(home.path(), "witgate build", 1, "it has no Cargo.toml");
    let manifest = "package = { name = 'plain', edition = '2024' }\nlib.path = 'lib.rs'\n[workspace]";
    fs::write(home.path().join("Cargo.toml"), manifest).unwrap();
    fs::write(home.path().join("lib.rs"), "").unwrap();
    expect(home.path(), "witgate build", 1, r#"set `crate-type = ["cdylib"]`"#);

    // `echo` names no directory of libraries, as a Rust without the target would not.
    let output =
        Command::new(env!("CARGO_BIN_EXE_witgate")).arg("build").arg(home.path()).env("RUSTC", "echo").output();
    let error = String::from_utf8(output.unwrap().stderr).unwrap();
    assert_eq!(error, "error: this Rust lacks the Wasm target; run `rustup target add wasm32-unknown-unknown`\n");
}
