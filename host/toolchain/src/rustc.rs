//! Stands between cargo and rustc, so that a guest holds no path of the machine that builds it.
//!
//! A panic's message names its file. The flags that rename files cannot go through cargo, which takes flags from one
//! place only, so that ours would displace the user's or be displaced by them.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use crate::{Error, output, tool};

/// Set only while this program is cargo's wrapper. It holds the renaming of the standard library's sources.
const STANDARD_LIBRARY: &str = "WITGATE_RUSTC_STANDARD_LIBRARY";
/// The wrapper that the user has set, which runs after this one.
const NEXT_WRAPPER: &str = "WITGATE_RUSTC_NEXT_WRAPPER";

/// What the names of a crate's symbols follow from. They decide the order of the code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Symbols {
    /// Cargo's hash, which includes the path of any package outside the workspace's own folder.
    CargoHash,
    /// The package's name, and its version if it is from a registry. No two packages may share both.
    PackageName,
}

/// Makes `cargo` start this program in place of rustc. Its `main` must call [`run_as_wrapper`] first.
pub(crate) fn wrap(cargo: &mut Command, dir: &Path) -> Result<(), Error> {
    let ask = |question: &str| output(tool("rustc").current_dir(dir).arg(question)).map(Option::unwrap_or_default);
    let (sysroot, version) = (ask("--print=sysroot")?, ask("-vV")?);
    let commit = version.lines().find_map(|line| line.strip_prefix("commit-hash: ")).unwrap_or_default();
    // Where these sources are not installed, rustc itself gives them that name.
    cargo.env(STANDARD_LIBRARY, format!("{}/lib/rustlib/src/rust=/rustc/{commit}", sysroot.trim_end()));
    let next = ["RUSTC_WRAPPER", "CARGO_BUILD_RUSTC_WRAPPER"].into_iter().find_map(env::var_os);
    cargo.env(NEXT_WRAPPER, next.unwrap_or_default());
    cargo.env("RUSTC_WRAPPER", env::current_exe().map_err(Error::file(Path::new("this program")))?);
    Ok(())
}

/// If cargo has started this program in place of rustc, runs rustc and gives its result.
pub fn run_as_wrapper(symbols: Symbols) -> Option<ExitCode> {
    let standard_library = env::var(STANDARD_LIBRARY).ok()?;
    let next = env::var_os(NEXT_WRAPPER).filter(|next| !next.is_empty());
    let mut arguments = next.into_iter().chain(env::args_os().skip(1)).peekable();
    let mut command = Command::new(arguments.next()?);
    // Any other wrappers, and then rustc.
    while let Some(program) = arguments.next_if(|next| !matches!(next.as_encoded_bytes(), [b'-' | b'@', ..])) {
        command.arg(program);
    }

    // The last renaming that fits a file wins, so the user's own come after these.
    let package = package_name();
    let directories = [
        (env::current_dir().ok(), String::new()),
        (env::var_os("CARGO_MANIFEST_DIR").map(PathBuf::from), package.clone()),
        (env::var_os("OUT_DIR").map(PathBuf::from), format!("{package}/out")),
    ];
    for (directory, name) in directories {
        command.args(directory.map(|directory| format!("--remap-path-prefix={}={name}", directory.display())));
    }
    command.arg(format!("--remap-path-prefix={standard_library}"));
    for argument in arguments {
        let is_replaced = symbols == Symbols::PackageName && argument.as_encoded_bytes().starts_with(b"metadata=");
        command.arg(if is_replaced { format!("metadata={package}").into() } else { argument });
    }

    let status =
        command.status().inspect_err(|cause| eprintln!("cannot run {}: {cause}", command.get_program().display()));
    let code = status.ok().and_then(|status| u8::try_from(status.code()?).ok());
    Some(code.map_or(ExitCode::FAILURE, ExitCode::from))
}

/// Only a package from a registry has its version in its name, so that a release by itself changes no guest.
fn package_name() -> String {
    let variable = |name| env::var(name).unwrap_or_default();
    let name = variable("CARGO_PKG_NAME");
    let versioned = format!("{name}-{}", variable("CARGO_PKG_VERSION"));
    if Path::new(&variable("CARGO_MANIFEST_DIR")).ends_with(&versioned) { versioned } else { name }
}
