//! What the build scripts of `witgate-embedded` and `witgate-test-guests` share.
//!
//! Each runs a second cargo in `guests/` under the target directory. Every profile and clippy use that one directory, so
//! the guests and the program that builds them are compiled once.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Error, output, require_wasm_target, tool};

/// Names a directory of ready-built guests, laid out as `witgate-guests` writes them, with that program beside them.
const READY_BUILT: &str = "WITGATE_GUESTS_DIR";

/// What guests are made from, besides their own directories and the contents of `engines/`.
const COMMON_SOURCES: &[&str] = &[
    "Cargo.lock",
    "Cargo.toml",
    "common",
    "guest-sdk",
    "host/sandbox/Cargo.toml",
    "host/sandbox/src",
    "host/toolchain",
    "wit",
];

/// Settings meant for the outer build, which would rebuild the guests for each profile or break them.
const OUTER_SETTINGS: &[&str] = &[
    "CARGO_BUILD_RUSTC_",
    "CARGO_BUILD_RUSTFLAGS",
    "CARGO_BUILD_TARGET",
    "CARGO_CFG_",
    "CARGO_ENCODED_RUSTFLAGS",
    "CARGO_FEATURE_",
    "CARGO_INCREMENTAL",
    "CARGO_PROFILE_",
    "CLIPPY_",
    "RUSTC_BOOTSTRAP",
    "RUSTC_WORKSPACE_WRAPPER",
    "RUSTC_WRAPPER",
    "RUSTFLAGS",
];

/// Where the guests are.
pub struct Built {
    /// Laid out as `witgate-guests` writes it.
    pub dir: PathBuf,
    /// The `witgate-guests` program.
    pub tool: PathBuf,
    /// The target directory of the second cargo.
    pub target_dir: PathBuf,
    /// The guests that were asked for, in order. Of ready-built ones, those that are precompiled.
    pub names: Vec<String>,
}

/// Builds every guest directly under `parent` and hands the result to `finish`, or fails the build with one line.
/// The path starts at the repository's root.
pub fn run(parent: &str, finish: impl FnOnce(Built) -> Result<(), Error>) {
    if let Err(error) = build(parent).and_then(finish) {
        println!("cargo::error={error}");
    }
}

/// The build script's own directory for what it generates.
pub fn out_dir() -> PathBuf {
    variable("OUT_DIR").into()
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

fn build(parent: &str) -> Result<Built, Error> {
    let package = PathBuf::from(variable("CARGO_MANIFEST_DIR"));
    let root = package.ancestors().nth(2).unwrap_or(&package);
    let triple = variable("TARGET");
    let target_dir = outer_target_dir(&triple).join("guests");
    println!("cargo::rerun-if-env-changed={READY_BUILT}");
    if let Some(dir) = env::var_os(READY_BUILT).map(PathBuf::from) {
        let listed = dir.join(parent);
        let is_precompiled = |path: &Path| path.extension().is_some_and(|extension| extension == "cwasm");
        let precompiled = if listed.is_dir() { children(&listed, is_precompiled)? } else { Vec::new() };
        let names = names(&precompiled, Path::file_stem);
        println!("cargo::rerun-if-changed={}", dir.display());
        return Ok(Built { tool: dir.join("witgate-guests"), dir, target_dir, names });
    }

    let mut sources: Vec<_> = COMMON_SOURCES.iter().map(|path| root.join(path)).collect();
    for parent in [parent, "engines"] {
        sources.extend(children(&root.join(parent), |path| !path.ends_with("target"))?);
    }
    for source in sources {
        println!("cargo::rerun-if-changed={}", source.display());
    }
    require_wasm_target(root)?;
    let packages = children(&root.join(parent), is_guest)?;
    let names = names(&packages, Path::file_name);
    let dir = target_dir.join("built").join(&triple);
    let program = target_dir.join("tool/witgate-guests");

    let mut cargo = tool("cargo");
    cargo.current_dir(root).args(["build", "--profile=tool", "--package=witgate-toolchain", "--features=components"]);
    if triple != variable("HOST") {
        cargo.arg("--features=all-arch");
    }
    output(nested(&mut cargo, &target_dir))?.ok_or_else(|| Error::Build(program.clone()))?;
    let mut builder = Command::new(&program);
    builder.arg("build").arg(&dir).arg(&triple).args(&packages);
    let warnings = output(nested(&mut builder, &target_dir))?.ok_or_else(|| Error::Build(parent.into()))?;
    print!("{warnings}");
    Ok(Built { dir, tool: program, target_dir, names })
}

/// Sets up a command that runs cargo from within another cargo, which holds the lock on its own directories.
pub fn nested<'a>(command: &'a mut Command, target_dir: &Path) -> &'a mut Command {
    for (name, _) in env::vars_os() {
        if OUTER_SETTINGS.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.env("CARGO_TARGET_DIR", target_dir).env("CARGO_BUILD_BUILD_DIR", target_dir)
}

/// Cargo does not tell a build script, but `OUT_DIR` lies below `TARGET-DIR/[TRIPLE/]PROFILE/build`.
fn outer_target_dir(triple: &str) -> PathBuf {
    let out = out_dir();
    let mut above_profile = out.ancestors().skip_while(|dir| !dir.ends_with("build")).skip(2);
    above_profile.find(|dir| !dir.ends_with(triple)).unwrap_or(&out).to_owned()
}

/// The other packages are libraries that guests share.
fn is_guest(dir: &Path) -> bool {
    fs::read_to_string(dir.join("Cargo.toml")).is_ok_and(|manifest| manifest.contains("cdylib"))
}

fn children(dir: &Path, wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>, Error> {
    let entries = fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.map_err(Error::file(dir))?;
    paths.retain(|path| wanted(path));
    paths.sort();
    Ok(paths)
}

fn names(paths: &[PathBuf], name: fn(&Path) -> Option<&std::ffi::OsStr>) -> Vec<String> {
    paths.iter().filter_map(|path| name(path)).map(|name| name.to_string_lossy().into_owned()).collect()
}
