//! Tells from a path what `build` is to build, reads the files of a source language, and finds the place of an engine's
//! error in them.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use serde_json::json;
use witgate_api::{model::Language, resources::CelSource, schema};
use witgate_evaluate::LoadError;
use witgate_limits::Limits;
use witgate_manifest::{File, Site, has_extension};
use witgate_sandbox::{Description, GroupKind, GuestKind, package::PackagedSource};
use witgate_semantics::{access, names};

const EXTENSIONS: [(Language, &[&str]); 4] = [
    (Language::Rego, &["rego"]),
    // A `.cel` file holds one expression, and the others the same YAML as in `spec.source.cel`.
    (Language::Cel, &["cel", "yaml", "yml", "json"]),
    (Language::Jinja, &["jinja", "jinja2", "j2"]),
    (Language::GoTemplate, &["gotmpl", "tmpl", "tpl"]),
];

/// A directory is a project if it holds one of these.
const PROJECT_FILES: [&str; 8] = [
    "Cargo.toml",
    "app.py",
    "app.ts",
    "policy.rego",
    "policy.cel.yaml",
    "policy.cel",
    "template.jinja",
    "template.gotmpl",
];

pub(super) enum Input {
    Rust(PathBuf),
    Python(PathBuf),
    TypeScript(PathBuf),
    Source(MainFile),
    Component(PathBuf),
}

/// A source's main file.
pub(super) struct MainFile {
    language: Language,
    path: PathBuf,
    /// The `lib` directory of its project.
    libraries: Option<PathBuf>,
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
            (Self::Rust(_) | Self::Python(_) | Self::TypeScript(_), _) => in_project(dir),
            (Self::Component(_), _) => path.to_owned(),
            (_, stem) if has_extension(&stem, &["cel", "yaml", "yml"]) => stem.with_extension("wasm"),
            (_, stem) => stem.with_added_extension("wasm"),
        };
        Ok((input, output))
    }

    fn of_file(path: &Path, dir: &Path, libraries: Option<PathBuf>) -> anyhow::Result<Self> {
        Ok(match EXTENSIONS.into_iter().find(|(_, extensions)| has_extension(path, extensions)) {
            Some((language, _)) => Self::Source(MainFile { language, path: path.to_owned(), libraries }),
            None if path.ends_with("Cargo.toml") => Self::Rust(dir.to_owned()),
            None if path.ends_with("app.py") => Self::Python(dir.to_owned()),
            None if path.ends_with("app.ts") => Self::TypeScript(dir.to_owned()),
            None if has_extension(path, &["wasm"]) => Self::Component(path.to_owned()),
            None => {
                let known = EXTENSIONS.iter().flat_map(|(_, extensions)| *extensions).join(", .");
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

/// What a compiled guest declares in its code, and a source file cannot.
#[derive(Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Source languages")]
pub(super) struct SourceFlags {
    /// A Rego library, or a directory of libraries. May be repeated. A project's lib directory is always read
    #[arg(long = "lib", value_name = "PATH")]
    libraries: Vec<PathBuf>,
    /// A kind that the component is for, such as Pod or apps/Deployment. May be repeated [default: any]
    #[arg(long = "kind", value_name = "KIND", value_parser = group_kind, value_delimiter = ',')]
    kinds: Vec<GroupKind>,
    /// A JSON Schema, in YAML or JSON, that the parameters must match
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// A one-line description of the component
    #[arg(long, value_name = "TEXT")]
    summary: Option<String>,
}

/// A kind without a group is in any group. With a wrong group the policy would match nothing, and allow everything.
fn group_kind(text: &str) -> Result<GroupKind, &'static str> {
    let (group, kind) = text.split_once('/').unwrap_or(("*", text));
    // Only Kubernetes' own groups lack a dot.
    let is_group = matches!(group, "" | "*" | "apps" | "autoscaling" | "batch" | "extensions" | "policy")
        || group.contains('.') && names::is_api_version(&format!("{group}/v1"));
    let is_kind = kind == "*" || names::is_kind(kind) && kind.starts_with(|c: char| c.is_ascii_uppercase());
    if !is_group || !is_kind {
        return Err("write a kind as objects do, with a group or none and no version: apps/Deployment, Pod");
    }
    Ok(GroupKind { group: group.to_owned(), kind: kind.to_owned() })
}

/// A source, and where it was written.
pub(super) struct SourceFiles {
    pub(super) packaged: PackagedSource,
    language: Language,
    /// One for each of the packaged files.
    files: Vec<Arc<File>>,
    /// For CEL that is written as YAML.
    site: Option<Site>,
}

impl SourceFiles {
    pub(super) fn read(entry: &MainFile, flags: SourceFlags, limits: &Limits) -> anyhow::Result<Self> {
        let language = entry.language;
        ensure!(language == Language::Rego || flags.libraries.is_empty(), "--lib is only for Rego");
        let main = File::open(&entry.path, limits)?;
        let name = name_below(&entry.path, &entry.path);
        let is_policy = matches!(language, Language::Rego | Language::Cel);
        let world = if is_policy { GuestKind::Policy } else { GuestKind::Template };
        let (text, site) = match language {
            Language::Cel if has_extension(&entry.path, &["cel"]) => {
                (json!({"validations": [{"expression": main.text()}]}).to_string(), None)
            }
            Language::Cel => {
                let (value, site) = main.only_document()?;
                if value.get("apiVersion").is_some() {
                    let cause = "this is a resource; build takes only what would be below its spec.source.cel";
                    return Err(site.error("apiVersion", cause).into());
                }
                let spec: CelSource = schema::decode(value).map_err(|faults| site.invalid(faults))?;
                (json!(spec).to_string(), Some(site))
            }
            _ => (main.text().to_owned(), None),
        };
        // As inline source, it looks up whatever its owner may. CEL can only check access.
        let reads = match language {
            Language::Cel => {
                text.contains("authorizer").then_some((names::group_of(access::API_VERSION), access::KIND))
            }
            _ => Some(("*", "*")),
        };
        let description = Description {
            summary: flags.summary.unwrap_or_else(|| format!("Built from {name}")),
            kinds: flags.kinds,
            parameters_schema: flags.schema.map(|path| read_schema(&path, limits)).transpose()?,
            mutates: false,
            reads: Vec::from_iter(reads.map(|(group, kind)| GroupKind { group: group.into(), kind: kind.into() })),
        };
        let files = vec![witgate_sandbox::File { name, text }];
        let packaged = PackagedSource { world, language: language.engine().to_owned(), files, description };
        let mut written = Self { packaged, language, files: vec![main], site };
        entry.libraries.iter().chain(&flags.libraries).try_for_each(|root| written.add_libraries(root, limits))?;
        Ok(written)
    }

    /// Skips OPA's tests, which are often in the same directory as the libraries.
    fn add_libraries(&mut self, root: &Path, limits: &Limits) -> anyhow::Result<()> {
        for found in walkdir::WalkDir::new(root).follow_links(true).sort_by_file_name() {
            let found = found.with_context(|| format!("cannot read {}", root.display()))?;
            let (path, file_name) = (found.path(), found.file_name().to_string_lossy());
            let is_library = has_extension(path, &["rego"]) && !file_name.ends_with("_test.rego");
            let is_wanted = found.depth() == 0 || is_library && !file_name.starts_with('.');
            let is_known = |known: &Arc<File>| known.path().canonicalize().ok() == path.canonicalize().ok();
            if found.file_type().is_dir() || !is_wanted || self.files.iter().any(is_known) {
                continue;
            }
            let file = File::open(path, limits)?;
            let mut name = name_below(root, path);
            if self.packaged.files.iter().any(|other| other.name == name) {
                name = format!("{}/{name}", self.files.len());
            }
            self.packaged.files.push(witgate_sandbox::File { name, text: file.text().to_owned() });
            self.files.push(file);
        }
        Ok(())
    }

    pub(super) fn locate(&self, error: LoadError) -> anyhow::Error {
        let LoadError::Source { file, line, column, message, .. } = error else {
            return anyhow::Error::new(error).context(format!("{} is refused", self.files[0]));
        };
        let within = (line as usize, column as usize);
        if let Some(site) = &self.site {
            let field = file.strip_prefix(&self.packaged.files[0].name).unwrap_or(&file);
            return site.error_in_text(field, within, message).into();
        }
        let named =
            self.packaged.files.iter().position(|packaged| packaged.name == file && self.language == Language::Rego);
        self.files[named.unwrap_or(0)].error_in_text(within, message).into()
    }
}

/// A name that is the same wherever the project is, so that the digest is the same too.
fn name_below(root: &Path, path: &Path) -> String {
    let below = root.parent().and_then(|parent| path.strip_prefix(parent).ok());
    below.unwrap_or(path).to_string_lossy().into_owned()
}

fn read_schema(path: &Path, limits: &Limits) -> anyhow::Result<String> {
    let (value, site) = File::open(path, limits)?.only_document()?;
    let is_schema =
        ["type", "properties", "$ref", "allOf", "anyOf", "oneOf"].iter().any(|key| value.get(key).is_some());
    ensure!(is_schema, site.error("", "expected a JSON Schema, such as `type: object` with its `properties`"));
    Ok(value.to_string())
}
