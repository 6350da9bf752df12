//! Files that are generated from the sources, and committed.

use std::{env, fs};

use crate::repository;

/// Runs the tests with `generated` in their names, and has them rewrite their files.
pub const GENERATE: &str = "make generate";

/// Asserts that the file at this path from the repository's root holds `wanted`.
#[track_caller]
pub fn check_generated(path: &str, wanted: &str) {
    let file = repository().join(path);
    if env::var_os("BLESS").is_some() {
        fs::write(&file, wanted).expect("a writable file");
    }
    assert!(fs::read_to_string(file).is_ok_and(|found| found == wanted), "{path} is stale; run `{GENERATE}`");
}
