//! `witgate new`: starts a project that carries all that it needs, so that it builds anywhere.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use witgate_sandbox::GuestKind;

use crate::{project::object_name, terminal};

/// Pairs each path below the repository's root with its text.
macro_rules! with_texts {
    ($($path:literal,)*) => {
        &[$(($path, include_str!(concat!("../../../../", $path))),)*]
    };
}

/// These files and an SDK's go into `witgate/` with the same layout, since each SDK finds the WIT by a relative path.
const CONTRACT: &[(&str, &str)] = with_texts!["LICENSE", "wit/guest.wit",];

const RUST_SDK: &[(&str, &str)] = with_texts![
    "guest-sdk/Cargo.toml",
    "guest-sdk/src/about.rs",
    "guest-sdk/src/arena.rs",
    "guest-sdk/src/claim.rs",
    "guest-sdk/src/cluster.rs",
    "guest-sdk/src/edit.rs",
    "guest-sdk/src/export.rs",
    "guest-sdk/src/image.rs",
    "guest-sdk/src/json.rs",
    "guest-sdk/src/lib.rs",
    "guest-sdk/src/log.rs",
    "guest-sdk/src/pod.rs",
    "guest-sdk/src/quantity.rs",
    "guest-sdk/src/registry.rs",
    "guest-sdk/src/request.rs",
    "guest-sdk/src/selector.rs",
    "guest-sdk/src/subject.rs",
    "guest-sdk/src/testing.rs",
    "guest-sdk/src/verdict.rs",
];

const TYPESCRIPT_SDK: &[(&str, &str)] = with_texts![
    "typescript-sdk/build.mjs",
    "typescript-sdk/src/about.ts",
    "typescript-sdk/src/cluster.ts",
    "typescript-sdk/src/environment.ts",
    "typescript-sdk/src/failure.ts",
    "typescript-sdk/src/guest.ts",
    "typescript-sdk/src/images.ts",
    "typescript-sdk/src/imports.d.ts",
    "typescript-sdk/src/index.ts",
    "typescript-sdk/src/input.ts",
    "typescript-sdk/src/json.ts",
    "typescript-sdk/src/main.ts",
    "typescript-sdk/src/object.ts",
    "typescript-sdk/src/patch.ts",
    "typescript-sdk/src/pod.ts",
    "typescript-sdk/src/verdict.ts",
    "typescript-sdk/worlds.wit",
];

/// The lines of the SDK's manifest that work only in this repository.
const WORKSPACE_LINES: &[&str] = &["# `witgate new`", "lints.workspace =", "workspace ="];

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate new no-latest                  # a policy in Rust
  witgate new no-latest --rego
  witgate new no-latest --typescript
  witgate new budgets --template         # a template in Rust
  witgate new budgets --jinja")]
pub(crate) struct Args {
    /// The directory to create. The project and its module get the same name
    dir: PathBuf,
    /// Create a template instead of a policy
    #[arg(long, conflicts_with_all = ["rego", "cel"])]
    template: bool,
    /// Write the policy in Rego
    #[arg(long, group = "language")]
    rego: bool,
    /// Write the policy in CEL
    #[arg(long, group = "language")]
    cel: bool,
    /// Write a template in Jinja
    #[arg(long, group = "language")]
    jinja: bool,
    /// Write the policy or template in Python
    #[arg(long, group = "language")]
    python: bool,
    /// Write the policy or template in TypeScript
    #[arg(long, group = "language")]
    typescript: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Language {
    Rust,
    Python,
    TypeScript,
    Rego,
    Cel,
    Jinja,
}

pub(crate) fn run(Args { dir, template, rego, cel, jinja, python, typescript }: Args) -> anyhow::Result<()> {
    let world = if template || jinja { GuestKind::Template } else { GuestKind::Policy };
    let flags = [
        (rego, Language::Rego),
        (cel, Language::Cel),
        (jinja, Language::Jinja),
        (python, Language::Python),
        (typescript, Language::TypeScript),
    ];
    let language = flags.into_iter().find_map(|(given, language)| given.then_some(language)).unwrap_or(Language::Rust);
    let name = project_name(&dir)?;
    let is_empty = match fs::read_dir(&dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => true,
        entries => {
            let mut entries = entries.with_context(|| format!("cannot use {}", dir.display()))?;
            entries.all(|entry| entry.is_ok_and(|entry| entry.file_name() == ".git"))
        }
    };
    ensure!(is_empty, "{} is not empty; nothing was written", dir.display());

    let mut files = scaffold(&name, world, language);
    match language {
        Language::Rust => files.extend(carried(RUST_SDK)),
        Language::TypeScript => files.extend(carried(TYPESCRIPT_SDK)),
        _ => {}
    }
    for (path, text) in files {
        let path = dir.join(path);
        let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, text));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    terminal::note(format_args!("Started the {world} {name} in {}. Its README.md has the next steps.", dir.display()));
    Ok(())
}

fn project_name(dir: &Path) -> anyhow::Result<String> {
    let absolute = std::path::absolute(dir).with_context(|| format!("cannot use {}", dir.display()))?;
    let given = absolute.file_name().unwrap_or_default().to_string_lossy();
    let name = object_name(&given);
    let fits = name.starts_with(|first: char| first.is_ascii_lowercase()) && name.len() <= 63;
    ensure!(
        fits,
        "{given:?} cannot name a project: start with a letter, and use at most 63 letters, digits and dashes"
    );
    ensure!(name != "witgate-sdk", "{given:?} cannot name a project: that is the SDK's name");
    Ok(name)
}

fn carried(sdk: &[(&str, &str)]) -> impl Iterator<Item = (String, String)> {
    CONTRACT.iter().chain(sdk).map(|(path, text)| {
        let is_local = |line: &str| WORKSPACE_LINES.iter().any(|start| line.starts_with(start));
        let lines = text.split_inclusive('\n');
        let text: String = lines.filter(|line| !(path.ends_with("Cargo.toml") && is_local(line))).collect();
        (format!("witgate/{path}"), text.trim_start_matches('\n').to_owned())
    })
}

/// The text of the files at these paths below `scaffold/`, one after another.
macro_rules! text {
    ($($path:literal),+) => {
        concat!($(include_str!(concat!("../../scaffold/", $path))),+)
    };
}

/// The path and text of a project's own files. All languages start from one policy or one template, and so share its
/// samples and suite.
fn scaffold(name: &str, world: GuestKind, language: Language) -> Vec<(String, String)> {
    let code = match (language, world) {
        (Language::Rust, GuestKind::Policy) => ("src/lib.rs", text!("policy/rust/lib.rs")),
        (Language::Rust, GuestKind::Template) => ("src/lib.rs", text!("template/rust/lib.rs")),
        (Language::Python, GuestKind::Policy) => ("app.py", text!("policy/python/app.py")),
        (Language::Python, GuestKind::Template) => ("app.py", text!("template/python/app.py")),
        (Language::TypeScript, GuestKind::Policy) => ("app.ts", text!("policy/typescript/app.ts")),
        (Language::TypeScript, GuestKind::Template) => ("app.ts", text!("template/typescript/app.ts")),
        (Language::Rego, _) => ("policy.rego", text!("policy/rego/policy.rego")),
        (Language::Cel, _) => ("policy.cel.yaml", text!("policy/cel/policy.cel.yaml")),
        (Language::Jinja, _) => ("template.jinja", text!("template/jinja/template.jinja")),
    };
    let (about, mut files) = match language {
        Language::Rust => (
            text!("rust.md"),
            vec![
                ("Cargo.toml", text!("manifest.toml")),
                // The versions that the SDK is tested with. Cargo drops the packages that the project does not use.
                ("Cargo.lock", text!("../../../engines/Cargo.lock")),
                (".gitignore", "/target\n*.wasm\n"),
            ],
        ),
        Language::Python => (
            text!("python.md"),
            vec![("wit/guest.wit", text!("../../../wit/guest.wit")), (".gitignore", "__pycache__\n*.wasm\n")],
        ),
        Language::Rego => (
            text!("source.md", "rego.md"),
            vec![
                ("policy_test.rego", text!("policy/rego/policy_test.rego")),
                ("capabilities.json", text!("policy/rego/capabilities.json")),
                (".gitignore", "*.wasm\n"),
            ],
        ),
        Language::TypeScript => (
            text!("typescript.md"),
            vec![
                ("package.json", text!("typescript/package.json")),
                ("tsconfig.json", text!("typescript/tsconfig.json")),
                (".gitignore", "node_modules\n*.wasm\n"),
            ],
        ),
        _ => (text!("source.md"), vec![(".gitignore", "*.wasm\n")]),
    };
    let readme = match world {
        GuestKind::Policy => {
            // Source text cannot describe its own kinds.
            let resource = match language {
                Language::Rego | Language::Cel => text!("policy/resource.yaml", "policy/match.yaml"),
                _ => text!("policy/resource.yaml"),
            };
            files.extend([
                ("policy.yaml", resource),
                ("example.yaml", text!("policy/example.yaml")),
                ("allowed.yaml", text!("policy/allowed.yaml")),
                ("suite.yaml", text!("policy/suite.yaml")),
            ]);
            text!("policy/README.md")
        }
        GuestKind::Template => {
            files.extend([
                ("template.yaml", text!("template/resource.yaml")),
                ("example.yaml", text!("template/example.yaml")),
                ("suite.yaml", text!("template/suite.yaml")),
            ]);
            text!("template/README.md")
        }
    };
    let readme = match language {
        Language::Rego | Language::Cel | Language::Jinja => readme.replacen("witgate build\n", "", 1).replacen(
            "wasmtime",
            "witgate build # only for wasmtime\nwasmtime",
            1,
        ),
        Language::TypeScript => readme.replacen("witgate build", "npm install --ignore-scripts\nwitgate build", 1),
        _ => readme.to_owned(),
    };
    let readme = readme + &about.replace("SOURCE", code.0).replace("WORLD", &world.to_string());
    let files = files.into_iter().chain([code, ("README.md", &readme)]);
    files.map(|(path, text)| (path.to_owned(), text.replace("PROJECT", name))).collect()
}
