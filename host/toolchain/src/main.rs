//! `witgate-guests`: builds this repository's guests for its build scripts, and compiles components for its tests.
//!
//! `build OUT TRIPLE DIR...` writes `OUT/NAME.wasm` for each package directory. An engine goes to `OUT/engines/`, with
//! its machine code for TRIPLE in `NAME.cwasm`. A module of the library also gets `NAME.cwasm`, `NAME.deflate` and
//! `NAME.digest` in `OUT/policies/`. Files that would not change are left alone.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{self, ExitCode},
};

use anyhow::{Context, Result, bail};
use witgate_sandbox::{LibraryImage, LoadError, compile_child, precompile};
use witgate_toolchain::{
    build_component,
    rustc::{self, Symbols},
};

fn main() -> Result<ExitCode> {
    // Most guests' packages lie outside their workspace's folder, and their digests must not depend on the checkout's.
    if let Some(code) = rustc::run_as_wrapper(Symbols::PackageName) {
        return Ok(code);
    }
    let arguments: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    match &arguments[..] {
        [verb] if verb == "compile" => Ok(compile_child()),
        [verb, out, triple, dirs @ ..] if verb == "build" => {
            for dir in dirs {
                build(dir, out, &triple.to_string_lossy())?;
            }
            Ok(ExitCode::SUCCESS)
        }
        _ => bail!("usage: witgate-guests build OUT TRIPLE DIR... | witgate-guests compile"),
    }
}

/// Each package is built by itself, so that it gets only the features that it asks for.
fn build(dir: &Path, out: &Path, triple: &str) -> Result<()> {
    let component = build_component(dir)?;
    let name = dir.file_name().context("a guest's directory needs a name")?;
    let is_in = |parent: &&str| dir.parent().is_some_and(|found| found.ends_with(parent));
    let embedded = ["engines", "policies"].into_iter().find(is_in);
    if embedded != Some("engines") {
        replace(&out.join(name).with_added_extension("wasm"), &component)?;
    }
    let Some(parent) = embedded else { return Ok(()) };

    let file = |extension| out.join(parent).join(name).with_added_extension(extension);
    let stamp = out.join(name).with_added_extension("compiled");
    let digest = witgate_sandbox::digest(&component);
    let build_time_of_tool = env::current_exe()?.metadata()?.modified()?;
    let inputs = format!("{digest} {triple} {build_time_of_tool:?}");
    if file("cwasm").exists() && fs::read_to_string(&stamp).is_ok_and(|recorded| recorded == inputs) {
        return Ok(());
    }
    let code = match precompile(&component, triple) {
        Err(LoadError::Host(cause)) => {
            println!("cargo::warning={parent}/{} will be compiled when it is first used: {cause}", name.display());
            Vec::new()
        }
        code => code.with_context(|| format!("compiling {}", dir.display()))?,
    };
    replace(&file("cwasm"), &code)?;
    if parent == "engines" {
        replace(&file("wasm"), &component)?;
    } else {
        replace(&file("deflate"), &LibraryImage::compress(&component))?;
        replace(&file("digest"), digest.as_bytes())?;
    }
    replace(&stamp, inputs.as_bytes())
}

/// Builds in other profiles may be reading the file.
fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|present| present == contents) {
        return Ok(());
    }
    let partial = path.with_added_extension(process::id().to_string());
    (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::write(&partial, contents))
        .and_then(|()| fs::rename(&partial, path))
        .with_context(|| format!("writing {}", path.display()))
}
