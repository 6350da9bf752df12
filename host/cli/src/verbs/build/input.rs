//! Tells from a path what `build` is to build.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

/// How a source is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Notation {
    Rego,
    /// One expression.
    Cel,
    /// The same YAML as in `spec.source.cel`.
    CelSpec,
    Jinja,
    GoTemplate,
}

const EXTENSIONS: [(Notation, &[&str]); 5] = [
    (Notation::Rego, &["rego"]),
    (Notation::Cel, &["cel"]),
    (Notation::CelSpec, &["yaml", "yml", "json"]),
    (Notation::Jinja, &["jinja", "jinja2", "j2"]),
    (Notation::GoTemplate, &["gotmpl", "tmpl", "tpl"]),
];

/// A directory is a project if it holds one of these.
const PROJECT_FILES: [&str; 7] =
    ["Cargo.toml", "app.py", "policy.rego", "policy.cel.yaml", "policy.cel", "template.jinja", "template.gotmpl"];

pub(super) enum Input {
    Rust(PathBuf),
    Python(PathBuf),
    Source(Notation, MainFile),
    Component(PathBuf),
}

/// A source's main file.
pub(super) struct MainFile {
    pub(super) path: PathBuf,
    /// The `lib` directory of its project.
    pub(super) libraries: Option<PathBuf>,
}

impl Input {
    /// Also returns the default path of the component.
    pub(super) fn at(path: &Path) -> anyhow::Result<(Self, PathBuf)> {
        let absolute = path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?;
        let in_project = |dir: &Path| dir.join(dir.file_name().unwrap_or_default()).with_added_extension("wasm");
        if absolute.is_dir() {
            let file = project_file(path)?;
            let libraries = Some(path.join("lib")).filter(|dir| dir.is_dir() && file == "policy.rego");
            return Ok((Self::of_file(&path.join(file), &absolute, libraries)?, in_project(&absolute)));
        }
        let dir = absolute.parent().unwrap_or(&absolute);
        let input = Self::of_file(path, dir, None)?;
        let output = match (&input, path.with_extension("")) {
            (Self::Rust(_) | Self::Python(_), _) => in_project(dir),
            (Self::Component(_), _) => path.to_owned(),
            (_, stem) if has_extension(&stem, &["cel", "yaml", "yml"]) => stem.with_extension("wasm"),
            (_, stem) => stem.with_added_extension("wasm"),
        };
        Ok((input, output))
    }

    fn of_file(path: &Path, dir: &Path, libraries: Option<PathBuf>) -> anyhow::Result<Self> {
        Ok(match notation_of(path) {
            Some(notation) => Self::Source(notation, MainFile { path: path.to_owned(), libraries }),
            None if path.ends_with("Cargo.toml") => Self::Rust(dir.to_owned()),
            None if path.ends_with("app.py") => Self::Python(dir.to_owned()),
            None if has_extension(path, &["wasm"]) => Self::Component(path.to_owned()),
            None => {
                let known: Vec<_> = EXTENSIONS.iter().flat_map(|(_, extensions)| *extensions).copied().collect();
                let known = known.join(", .");
                bail!("cannot tell what {} is; name a project's directory, or a .{known} or .wasm file", path.display())
            }
        })
    }
}

fn project_file(dir: &Path) -> anyhow::Result<&'static str> {
    let present: Vec<_> = PROJECT_FILES.into_iter().filter(|file| dir.join(file).is_file()).collect();
    match present[..] {
        [only] => Ok(only),
        ["Cargo.toml", ..] => Ok("Cargo.toml"),
        [] => {
            let files = PROJECT_FILES.join(", ");
            bail!("{} is not a project: it has no {files}; `witgate new` starts one", dir.display())
        }
        [one, other, ..] => bail!("{} holds both {one} and {other}; name the one to build", dir.display()),
    }
}

fn notation_of(path: &Path) -> Option<Notation> {
    EXTENSIONS.iter().find(|(_, extensions)| has_extension(path, extensions)).map(|(notation, _)| *notation)
}

pub(super) fn has_extension(path: &Path, known: &[&str]) -> bool {
    path.extension().is_some_and(|extension| known.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}
