//! From a Rust project to a component.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;
use wit_component::ComponentEncoder;

use crate::{Error, WASM_TARGET, output, require_wasm_target, tool};

/// Builds the package in `dir` with its `guest` profile, which is `release` unless the project says more.
pub fn build_component(dir: &Path) -> Result<Vec<u8>, Error> {
    let manifest = dir.join("Cargo.toml");
    let absolute = manifest.canonicalize().map_err(Error::file(&manifest))?;
    require_wasm_target(dir)?;
    let mut cargo = tool("cargo");
    cargo
        .current_dir(dir)
        .args(["build", "--lib", "--target", WASM_TARGET, "--message-format=json-render-diagnostics"])
        .args(["--profile=guest", "--config=profile.guest.inherits='release'"]);
    hide_home(&mut cargo);
    let messages = output(&mut cargo)?.ok_or_else(|| Error::Build(dir.to_owned()))?;
    let module = messages.lines().find_map(|line| wasm_of(&absolute, line)).ok_or(Error::NoLibrary(manifest))?;
    let module = fs::read(&module).map_err(Error::file(&module))?;
    wrap(&module).map_err(|error| Error::Wrap { path: dir.to_owned(), cause: format!("{error:#}") })
}

/// A panic's message names its file, so a guest would tell where its builder keeps the crates that it uses.
fn hide_home(cargo: &mut Command) {
    // Cargo reads the first of these that is set. It adds the last to `build.rustflags`, so no flag of the user's is lost.
    let overriding = [("CARGO_ENCODED_RUSTFLAGS", '\x1f'), ("RUSTFLAGS", ' ')];
    let (variable, separator) =
        overriding.into_iter().find(|(name, _)| env::var_os(name).is_some()).unwrap_or(("CARGO_BUILD_RUSTFLAGS", ' '));
    let mut flags = env::var_os(variable).unwrap_or_default();
    for (name, shown) in [("HOME", "~"), ("CARGO_HOME", "~/.cargo")] {
        if let Some(dir) = env::var(name).ok().filter(|dir| !dir.is_empty() && !dir.contains(separator)) {
            let gap = if flags.is_empty() { String::new() } else { separator.to_string() };
            flags.push(format!("{gap}--remap-path-prefix={dir}={shown}"));
        }
    }
    cargo.env(variable, flags);
}

/// The Wasm file that one of cargo's messages announces for this package.
fn wasm_of(manifest: &Path, message: &str) -> Option<PathBuf> {
    let message: Value = serde_json::from_str(message).ok()?;
    if Path::new(message["manifest_path"].as_str()?).canonicalize().ok()? != manifest {
        return None;
    }
    let mut files = message["filenames"].as_array()?.iter().filter_map(Value::as_str);
    files.find(|file| file.ends_with(".wasm")).map(PathBuf::from)
}

fn wrap(module: &[u8]) -> anyhow::Result<Vec<u8>> {
    ComponentEncoder::default().validate(true).module(module)?.encode()
}
