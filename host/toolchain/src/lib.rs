//! Builds guests from Rust, Python or TypeScript sources, for `witgate build` and for witgate's own build.
//!
//! A Rust guest is compiled for `wasm32-unknown-unknown` and wrapped as a component. witgate's build scripts call [`script`], which
//! leaves that work to this package's `witgate-guests` program.

#[cfg(feature = "components")]
mod project;
#[cfg(feature = "components")]
pub mod rustc;
pub mod script;

use std::{
    env,
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

#[cfg(feature = "components")]
pub use project::build_component;

/// The one Wasm target that every distribution of Rust offers.
const WASM_TARGET: &str = "wasm32-unknown-unknown";

/// Python runs this as it starts. Bytecode that the user's own Python has cached holds the absolute path of its source,
/// which would stay in the snapshot.
const IGNORE_BYTECODE: &str = "import sys\nsys.pycache_prefix = '/none'\nsys.dont_write_bytecode = True\n";

/// A project carries its own build, which belongs with its copy of the SDK and the packages that it pins.
const TYPESCRIPT_BUILD: &str = "witgate/typescript-sdk/build.mjs";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this Rust lacks the Wasm target; run `rustup target add {WASM_TARGET}`")]
    MissingTarget,
    #[error("cannot run {}: {cause}; building a guest needs Rust", .program.display())]
    Spawn { program: OsString, cause: io::Error },
    #[error("building a Python guest needs componentize-py; run `pip install componentize-py`")]
    MissingPython,
    #[error("building a TypeScript guest needs Node.js 20 or later, and `node` is not on PATH")]
    MissingNode,
    #[error("{} lacks {TYPESCRIPT_BUILD}; copy `witgate/` from a project of `witgate new --typescript`", .0.display())]
    MissingSdk(PathBuf),
    /// The compiler has already said why, on standard error.
    #[error("{} did not build", .0.display())]
    Build(PathBuf),
    #[error("{} makes no Wasm library; set `crate-type = [\"cdylib\"]` under `[lib]`", .0.display())]
    NoLibrary(PathBuf),
    #[error("{} cannot become a component: {cause}", .path.display())]
    Wrap { path: PathBuf, cause: String },
    #[error("{}: {cause}", .path.display())]
    File { path: PathBuf, cause: io::Error },
}

impl Error {
    pub fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::File { path: path.to_owned(), cause }
    }
}

/// Runs `componentize-py` on the `app.py` and `wit/` in `dir`. It is a template if `app.py` defines `render` and no
/// `review`, and a policy claims keys if it defines `claims`. `scratch` is an absolute path in an empty directory.
pub fn build_python(dir: &Path, scratch: &Path) -> Result<Vec<u8>, Error> {
    let app = dir.join("app.py");
    let source = fs::read(&app).map_err(Error::file(&app))?;
    let source = String::from_utf8_lossy(&source);
    let defines = |function: &str| source.lines().any(|line| line.trim_start().starts_with(function));
    // A helper outside the class may have the same name.
    let mut after_claims = source.split("def claims(").skip(1);
    let world = if defines("def render(") && !defines("def review(") {
        "template"
    } else if after_claims.any(|parameters| parameters.trim_start().starts_with("self")) {
        "claiming-policy"
    } else {
        "policy"
    };

    let site = scratch.with_extension("site");
    let written = fs::create_dir(&site).and_then(|()| fs::write(site.join("sitecustomize.py"), IGNORE_BYTECODE));
    written.map_err(Error::file(&site))?;
    let mut command = Command::new("componentize-py");
    command.args(["--wit-path", "wit", "--world", world, "componentize", "app"]);
    command.args(["--python-path", ".", "--python-path"]).arg(site).arg("--output");
    componentize(command, dir, scratch, Error::MissingPython)
}

/// Checks the types of the `app.ts` in `dir`, and compiles it with QuickJS. `scratch` is an absolute path in a directory
/// that may be written.
pub fn build_typescript(dir: &Path, scratch: &Path) -> Result<Vec<u8>, Error> {
    if !dir.join(TYPESCRIPT_BUILD).is_file() {
        return Err(Error::MissingSdk(dir.to_owned()));
    }
    let mut command = Command::new("node");
    command.arg(TYPESCRIPT_BUILD);
    componentize(command, dir, scratch, Error::MissingNode)
}

/// Runs `command` in `dir`, with the file to write as its last argument.
fn componentize(mut command: Command, dir: &Path, scratch: &Path, missing: Error) -> Result<Vec<u8>, Error> {
    match output(command.current_dir(dir).arg(scratch)) {
        Err(Error::Spawn { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => Err(missing),
        ran => ran?.ok_or_else(|| Error::Build(dir.to_owned())),
    }?;
    fs::read(scratch).map_err(Error::file(scratch))
}

/// `cargo` or `rustc`, honouring the variable that cargo sets to name it.
fn tool(name: &str) -> Command {
    Command::new(env::var_os(name.to_uppercase()).unwrap_or_else(|| name.into()))
}

/// The command's standard output, if it succeeds. Its standard error is ours.
fn output(command: &mut Command) -> Result<Option<String>, Error> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.map_err(|cause| Error::Spawn { program: command.get_program().to_owned(), cause })?;
    Ok(output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned()))
}

/// Asks from `dir`, since rustup picks a toolchain by directory.
fn require_wasm_target(dir: &Path) -> Result<(), Error> {
    let libraries = output(tool("rustc").current_dir(dir).args(["--print", "target-libdir", "--target", WASM_TARGET]))?;
    if libraries.is_some_and(|path| Path::new(path.trim_end()).is_dir()) { Ok(()) } else { Err(Error::MissingTarget) }
}
