//! From a Rust project to a component.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;
use wit_component::ComponentEncoder;

use crate::{Error, WASM_TARGET, output, require_wasm_target, rustc, tool};

/// Builds the package in `dir` with its `guest` profile, which is `release` unless the project says more.
/// The program that calls this must start with [`rustc::run_as_wrapper`].
pub fn build_component(dir: &Path) -> Result<Vec<u8>, Error> {
    let manifest = dir.join("Cargo.toml");
    let absolute = manifest.canonicalize().map_err(Error::file(&manifest))?;
    require_wasm_target(dir)?;
    let mut cargo = tool("cargo");
    cargo
        .current_dir(dir)
        .args(["build", "--lib", "--target", WASM_TARGET, "--message-format=json-render-diagnostics"])
        .arg("--config=profile.guest.inherits='release'")
        // A directory of its own, since cargo would reuse what it has built without the wrapper.
        .args(["--profile=witgate", "--config=profile.witgate.inherits='guest'"]);
    rustc::wrap(&mut cargo, dir)?;
    let messages = output(&mut cargo)?.ok_or_else(|| Error::Build(dir.to_owned()))?;
    let module = messages.lines().find_map(|line| wasm_of(&absolute, line)).ok_or(Error::NoLibrary(manifest))?;
    let module = fs::read(&module).map_err(Error::file(&module))?;
    wrap(&module).map_err(|error| Error::Wrap { path: dir.to_owned(), cause: format!("{error:#}") })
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
