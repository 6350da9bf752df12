//! `witgate new`: starts a Rust project that carries the SDK and the WIT, so that it builds anywhere.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, ensure};
use witgate_sandbox::World;

/// Pairs each path below the repository's root with its text.
macro_rules! carried {
    ($($path:literal,)*) => {
        &[$(($path, include_str!(concat!("../../../../", $path))),)*]
    };
}

/// Goes into `witgate/` with the same layout, since the SDK finds the WIT by a relative path.
const CARRIED: &[(&str, &str)] = carried![
    "LICENSE",
    "guest-sdk/Cargo.toml",
    "guest-sdk/src/about.rs",
    "guest-sdk/src/arena.rs",
    "guest-sdk/src/cluster.rs",
    "guest-sdk/src/export.rs",
    "guest-sdk/src/json.rs",
    "guest-sdk/src/lib.rs",
    "guest-sdk/src/log.rs",
    "guest-sdk/src/pod.rs",
    "guest-sdk/src/request.rs",
    "guest-sdk/src/selector.rs",
    "guest-sdk/src/subject.rs",
    "guest-sdk/src/testing.rs",
    "guest-sdk/src/verdict.rs",
    "wit/guest.wit",
];

/// What ties the SDK's manifest to this repository.
const WORKSPACE_LINES: &[&str] = &["# `witgate new`", "lints.workspace =", "workspace ="];

/// Stands for the project's name in the files under `scaffold/`.
const PLACEHOLDER: &str = "PROJECT";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The directory to create. Its name is the name of the project and of its module
    dir: PathBuf,
    /// Start a template instead of a policy
    #[arg(long)]
    template: bool,
}

pub(crate) fn run(Args { dir, template }: Args) -> anyhow::Result<ExitCode> {
    let world = if template { World::Template } else { World::Policy };
    let name = project_name(&dir)?;
    let is_empty = match fs::read_dir(&dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => true,
        entries => {
            let mut entries = entries.with_context(|| format!("cannot use {}", dir.display()))?;
            entries.all(|entry| entry.is_ok_and(|entry| entry.file_name() == ".git"))
        }
    };
    ensure!(is_empty, "{} is not empty; nothing was written", dir.display());

    for (path, text) in files(&name, world) {
        let path = dir.join(path);
        (path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&path, text))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    eprintln!("Started the {world} {name} in {}. Its README.md has the next steps.", dir.display());
    Ok(ExitCode::SUCCESS)
}

/// The directory's name, made fit for both a Cargo package and a Kubernetes object.
fn project_name(dir: &Path) -> anyhow::Result<String> {
    let absolute = std::path::absolute(dir).with_context(|| format!("cannot use {}", dir.display()))?;
    let given = absolute.file_name().unwrap_or_default().to_string_lossy();
    let words = given.split(|character: char| !character.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let name = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
    let fits = name.starts_with(|first: char| first.is_ascii_lowercase()) && name.len() <= 63;
    ensure!(
        fits,
        "{given:?} cannot name a project: start with a letter, and use at most 63 letters, digits and dashes"
    );
    Ok(name)
}

fn files(name: &str, world: World) -> Vec<(String, String)> {
    macro_rules! scaffold {
        ($world:literal) => {
            [
                ("src/lib.rs", include_str!(concat!("../../scaffold/", $world, "/lib.rs"))),
                ("README.md", include_str!(concat!("../../scaffold/", $world, "/README.md"))),
                ("example.yaml", include_str!(concat!("../../scaffold/", $world, "/example.yaml"))),
                (concat!($world, ".yaml"), include_str!(concat!("../../scaffold/", $world, "/resource.yaml"))),
                ("Cargo.toml", include_str!("../../scaffold/manifest.toml")),
                (".gitignore", "/target\n*.wasm\n"),
            ]
        };
    }
    let own = match world {
        World::Policy => scaffold!("policy"),
        World::Template => scaffold!("template"),
    };
    let mut files: Vec<_> =
        own.iter().map(|(path, text)| (path.to_string(), text.replace(PLACEHOLDER, name))).collect();
    // The versions that the SDK is tested with. Cargo drops the packages that the project does not use.
    files.push(("Cargo.lock".into(), include_str!("../../../../guests/Cargo.lock").into()));
    for (path, text) in CARRIED {
        let ties = |line: &str| path.ends_with("Cargo.toml") && WORKSPACE_LINES.iter().any(|tie| line.starts_with(tie));
        let text: String = text.split_inclusive('\n').filter(|line| !ties(line)).collect();
        files.push((format!("witgate/{path}"), text.trim_start_matches('\n').to_owned()));
    }
    files
}
