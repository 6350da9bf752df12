//! The one reader of users' projects. It tells from a path what the project is, reads the files of a source language,
//! and finds the place of an engine's error in them.

mod code;

use std::{
    collections::HashSet,
    ffi::OsStr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
pub(crate) use code::{Finder, Runnable, how_to_build, input_for, read, read_component};
use itertools::Itertools;
use serde_json::json;
use witgate_api::{
    model::{Language, Owner, Program, SourceFile},
    resources::CelSource,
    schema,
};
use witgate_evaluate::{Code, Evaluator, LoadError};
use witgate_limits::{Limit, Limits};
use witgate_manifest::{Error, File, Site, has_extension};
use witgate_sandbox::{Description, GroupKind, GuestKind, package::PackagedSource};
use witgate_semantics::{access, image, names};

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

pub(crate) enum Input {
    Rust(PathBuf),
    Python(PathBuf),
    TypeScript(PathBuf),
    Source(MainFile),
    Component(PathBuf),
}

/// A source's main file.
pub(crate) struct MainFile {
    language: Language,
    path: PathBuf,
    /// The `lib` directory of its project.
    libraries: Option<PathBuf>,
}

impl Input {
    /// Also returns the default path of the component.
    pub(crate) fn at(path: &Path) -> anyhow::Result<(Self, PathBuf)> {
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

/// The name of the module that a project, a source file or a component becomes.
pub(crate) fn module_name(path: &Path) -> String {
    let built = Input::at(path).map_or_else(|_| path.to_owned(), |(_, output)| output);
    let stem = built.file_stem().unwrap_or_default().to_string_lossy();
    // Cargo writes `_` for `-`, which no object's name may hold.
    if path.is_dir() { object_name(&stem) } else { stem.replace('_', "-") }
}

/// A directory's name, made fit for both a Cargo package and a Kubernetes object.
pub(crate) fn object_name(given: &str) -> String {
    let mut words = given.split(|character: char| !character.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.join("-").to_ascii_lowercase()
}

/// Whether a project in a directory with the `given` name would be the module, or the built file, called `name`.
pub(crate) fn is_called(given: &OsStr, name: &str) -> bool {
    given == name || object_name(&given.to_string_lossy()) == name
}

/// What a compiled guest declares in its code, and a source file cannot.
#[derive(Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Source languages")]
pub(crate) struct SourceFlags {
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

impl SourceFlags {
    /// Fails if any is given, for code that is not a source.
    pub(crate) fn refuse(&self) -> anyhow::Result<()> {
        ensure!(*self == Self::default(), "--lib, --kind, --schema and --summary are only for a source language");
        Ok(())
    }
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
pub(crate) struct SourceFiles {
    pub(crate) packaged: PackagedSource,
    language: Language,
    /// One for each of the packaged files.
    files: Vec<Arc<File>>,
    /// For CEL that is written as YAML.
    site: Option<Site>,
    /// A warning about a file that looks like a part of the source, and is not.
    pub(crate) left_out: Option<String>,
}

type Open<'a> = &'a dyn Fn(&Path) -> Result<Arc<File>, Error>;

impl SourceFiles {
    pub(crate) fn read(entry: &MainFile, flags: SourceFlags, limits: &Limits) -> anyhow::Result<Self> {
        Self::read_with(entry, flags, limits, &|path| File::open(path, limits))
    }

    fn read_with(entry: &MainFile, flags: SourceFlags, limits: &Limits, open: Open) -> anyhow::Result<Self> {
        let language = entry.language;
        ensure!(language == Language::Rego || flags.libraries.is_empty(), "--lib is only for Rego");
        let main = open(&entry.path)?;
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
                    let cause = "this is a resource; a source file has only what would be below its spec.source.cel";
                    return Err(site.error("apiVersion", cause).into());
                }
                let spec: CelSource = schema::decode(value).map_err(|faults| site.invalid(faults))?;
                (json!(spec).to_string(), Some(site))
            }
            _ => (main.text().to_owned(), None),
        };
        // As inline source, it looks up whatever its owner may. CEL can only check access and look up images.
        let mentions = |words: &[&str]| words.iter().any(|word| text.contains(word));
        let reads = match language {
            Language::Cel => [
                mentions(&["authorizer"]).then_some((names::group_of(access::API_VERSION), access::KIND)),
                mentions(&["witgate.image", "witgate.signatures"]).then_some((image::GROUP, "*")),
            ],
            _ => [Some(("*", "*")), None],
        };
        let read = |(group, kind): (&str, &str)| GroupKind { group: group.into(), kind: kind.into() };
        let description = Description {
            summary: flags.summary.unwrap_or_else(|| format!("Built from {name}")),
            kinds: flags.kinds,
            parameters_schema: flags.schema.map(|path| read_schema(&path, limits)).transpose()?,
            mutates: false,
            reads: reads.into_iter().flatten().map(read).collect(),
        };
        let files = vec![witgate_sandbox::File { name, text }];
        let packaged = PackagedSource { world, language: language.engine().to_owned(), files, description };
        let left_out = left_out(&entry.path, &main, open);
        let mut written = Self { packaged, language, files: vec![main], site, left_out };
        written.add_libraries(entry.libraries.iter().chain(&flags.libraries), limits, open)?;
        Ok(written)
    }

    /// Skips OPA's tests, which are often in the same directory as the libraries.
    fn add_libraries<'a>(
        &mut self,
        roots: impl Iterator<Item = &'a PathBuf>,
        limits: &Limits,
        open: Open,
    ) -> anyhow::Result<()> {
        let mut paths = HashSet::from([self.files[0].path().canonicalize().ok()]);
        let mut names = HashSet::from([self.packaged.files[0].name.clone()]);
        let mut size = self.packaged.size();
        for root in roots {
            for found in walkdir::WalkDir::new(root).follow_links(true).sort_by_file_name() {
                let found = found.with_context(|| format!("cannot read {}", root.display()))?;
                let (path, file_name) = (found.path(), found.file_name().to_string_lossy());
                let is_library = has_extension(path, &["rego"]) && !file_name.ends_with("_test.rego");
                let is_wanted = found.depth() == 0 || is_library && !file_name.starts_with('.');
                if found.file_type().is_dir() || !is_wanted || !paths.insert(path.canonicalize().ok()) {
                    continue;
                }
                let file = open(path)?;
                size += file.text().len();
                let breach = || format!("with this library, the source {}", limits.breach(Limit::SourceSize));
                ensure!(size <= limits.source_size.0, file.error_in_text((0, 0), breach()));
                let mut name = name_below(root, path);
                if !names.insert(name.clone()) {
                    name = format!("{}/{name}", self.files.len());
                }
                self.packaged.files.push(witgate_sandbox::File { name, text: file.text().to_owned() });
                self.files.push(file);
            }
        }
        Ok(())
    }

    /// Loads it on its engine, which alone can tell whether it mutates.
    pub(crate) async fn check(&mut self, evaluator: &Evaluator) -> anyhow::Result<()> {
        let files = self.packaged.files.iter().cloned().map(|file| SourceFile { name: file.name, text: file.text });
        let program = Program { language: self.language, dialect: String::new(), files: files.collect() };
        let mutates = evaluator.source_mutates(&Owner::Cluster, &Code::Inline(Arc::new(program))).await;
        self.packaged.description.mutates = mutates.map_err(|error| self.locate(error))?;
        Ok(())
    }

    fn into_main_text(mut self) -> String {
        self.packaged.files.swap_remove(0).text
    }

    pub(crate) fn locate(&self, error: LoadError) -> anyhow::Error {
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

/// Unit tests and OPA load every file of a package, so they would pass with rules that the policy lacks.
fn left_out(path: &Path, main: &File, open: Open) -> Option<String> {
    if !path.ends_with("policy.rego") {
        return None;
    }
    let package = package_of(main.text())?;
    let names = std::fs::read_dir(code::directory_of(path)).ok()?.flatten().map(|entry| entry.file_name()).sorted();
    let is_code = |name: &str| name.ends_with(".rego") && !name.ends_with("_test.rego") && !name.starts_with('.');
    let others = names.filter(|name| name != "policy.rego" && name.to_str().is_some_and(is_code));
    let other = others
        .map(|name| path.with_file_name(name))
        .find(|other| other.is_file() && open(other).is_ok_and(|file| package_of(file.text()) == Some(package)))?;
    Some(format!(
        "{} has the policy's package, but is not part of the policy; move its rules to {main} or to a library",
        other.display()
    ))
}

/// Only comments come before a module's package.
fn package_of(rego: &str) -> Option<&str> {
    let mut words = rego.lines().flat_map(|line| line.split('#').next().unwrap_or_default().split_whitespace());
    words.next().filter(|word| *word == "package").and_then(|_| words.next())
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
