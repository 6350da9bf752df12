//! No built file tells where it, or witgate, was built.

use std::{env, fs, path::Path, process::Command};

use regex::bytes::Regex;
use witgate_limits::Limits;
use witgate_tests::repository;
use witgate_toolchain::script::nested;

use crate::project::Project;

#[track_caller]
fn assert_no_path(name: &str, bytes: &[u8], directories: &[&Path]) {
    let known = directories.iter().map(|directory| regex::escape(directory.to_str().unwrap()) + "|");
    // Only the standard library's sources have absolute names, which are the same everywhere.
    let pattern = format!(r"(?-u)({}registry/src/|\.cargo/|/rustlib/)[ -~]{{0,80}}", known.collect::<String>());
    let found = Regex::new(&pattern).unwrap().find(bytes).map(|found| String::from_utf8_lossy(found.as_bytes()));
    assert_eq!(found, None, "in {name}");
}

#[test]
fn nothing_that_witgate_embeds_or_builds_holds_a_path() {
    let project = Project::new().file("p/policy.rego", "package p\npatch := []").guest("pinned-images");
    let project = project.file("p/lib/a.rego", "package lib.a").file("more/b.rego", "package lib.b");
    let (root, checkout) = (project.path("p"), repository().canonicalize().unwrap());
    let directories = [root.parent().unwrap(), &checkout, witgate_test_guests::target_dir()];

    let (main, more) = (project.path("p/policy.rego"), project.path("more/b.rego"));
    for input in [
        root.display().to_string(),
        format!("{} --lib {}", main.display(), more.display()),
        "pinned-images.wasm".into(),
    ] {
        project.run(&format!("build {input} -o out.wasm")).exits(0);
        assert_no_path(&input, &fs::read(project.path("out.wasm")).unwrap(), &directories);
    }
    for engine in witgate_embedded::ENGINES {
        assert_no_path(engine.name, &[engine.component, engine.precompiled].concat(), &directories);
    }
    for entry in fs::read_dir(checkout.join("policies")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert_no_path(&name, &witgate_test_guests::bytes(&name), &directories);
    }
}

#[test]
fn a_ready_made_guest_has_the_same_bytes_from_another_checkout() {
    // At a fixed place, so that cargo replaces what it built for the last run.
    let copy = Path::new(env!("CARGO_TARGET_TMPDIR")).join("another checkout");
    let _ = fs::remove_dir_all(&copy);
    fs::create_dir_all(&copy).unwrap();
    let parts = ["Cargo.toml", "common", "engines", "guest-sdk", "policies", "tests", "wit"];
    let mut archive = Command::new("sh");
    archive.args(["-c", r#"tar -c --exclude=target "$@" | tar -x -C "$0""#]).arg(&copy).args(parts);
    assert!(archive.current_dir(repository()).status().unwrap().success());

    let mut tool = Command::new(&witgate_test_guests::config(Limits::default()).compiler[0]);
    tool.arg("build").arg(copy.join("built")).arg(env::consts::ARCH).arg(copy.join("policies/pinned-images"));
    let built = nested(&mut tool, witgate_test_guests::target_dir()).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    assert!(fs::read(copy.join("built/pinned-images.wasm")).unwrap() == witgate_test_guests::bytes("pinned-images"));
}
