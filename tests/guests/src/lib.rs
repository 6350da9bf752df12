//! Guests built from source, for tests: everything under `policies/` and `tests/guests/`, by directory name.
//!
//! `tests/guests/mischief` lists the ways in which the test guests misbehave. These functions panic, as tests should.

use std::{
    fs,
    path::{Path, PathBuf},
};

use witgate_limits::Limits;
use witgate_sandbox::{Config, Sandbox};

/// The file of a built component.
pub fn path(name: &str) -> PathBuf {
    let path = Path::new(env!("BUILT_GUESTS")).join(name).with_added_extension("wasm");
    assert!(path.is_file(), "there is no guest {}", path.display());
    path
}

/// The contents of [`path`].
pub fn bytes(name: &str) -> Vec<u8> {
    fs::read(path(name)).expect("a built guest is readable")
}

/// Where cargo has already built the SDK's dependencies.
pub fn target_dir() -> &'static Path {
    Path::new(env!("GUESTS_TARGET_DIR"))
}

/// Compiles in a child process as witgate does. All tests share one cache, so each guest is compiled once.
pub fn config(limits: Limits) -> Config {
    Config {
        limits,
        cache_dir: Some(target_dir().join("cache")),
        compiler: vec![env!("GUESTS_TOOL").into(), "compile".into()],
    }
}

/// A sandbox with [`config`].
pub fn sandbox(limits: Limits) -> Sandbox {
    Sandbox::new(config(limits)).expect("the sandbox starts")
}
