//! `witgate build`: compiles a Rust project to a component, and checks that witgate can run it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, ensure};

use crate::options::SandboxOptions;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The project's directory, or its Cargo.toml
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Where to write the component [default: in the project's directory, and named after it]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) fn run(Args { path, output, sandbox }: Args) -> anyhow::Result<ExitCode> {
    let sandbox = sandbox.sandbox()?;
    let dir = project_dir(&path)?;
    let bytes = witgate_toolchain::build_component(&dir)?;
    let component = sandbox.load(&bytes).with_context(|| format!("{} built, but is refused", path.display()))?;

    let output = output.unwrap_or_else(|| dir.join(dir.file_name().unwrap_or_default()).with_added_extension("wasm"));
    (output.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::write(&output, &bytes))
        .with_context(|| format!("cannot write {}", output.display()))?;
    let (world, kibibytes) = (component.world(), bytes.len().div_ceil(1024));
    eprintln!("Built the {world} {} ({kibibytes} KiB, {})", output.display(), component.digest());
    Ok(ExitCode::SUCCESS)
}

fn project_dir(path: &Path) -> anyhow::Result<PathBuf> {
    let mut dir = path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?;
    if dir.ends_with("Cargo.toml") {
        dir.pop();
    }
    let is_project = dir.join("Cargo.toml").is_file();
    ensure!(is_project, "{} is not a Rust project: it has no Cargo.toml; `witgate new` starts one", path.display());
    Ok(dir)
}
