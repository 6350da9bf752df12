//! Reads the files of a source language, and places an engine's refusal in them.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use serde_json::json;
use witgate_api::{model::Language, resources::CelSource, schema};
use witgate_evaluate::LoadError;
use witgate_limits::Limits;
use witgate_manifest::{File, Site};
use witgate_sandbox::{Description, GroupKind, GuestKind, package::PackagedSource};
use witgate_semantics::names;

use super::input::{Entry, Notation, has_extension};

/// What a compiled guest says in its code.
#[derive(Default, clap::Args)]
#[command(next_help_heading = "Source languages")]
pub(super) struct SourceFlags {
    /// A Rego library, or a directory of them. Repeat it for more. A project's lib directory is always read
    #[arg(long = "lib", value_name = "PATH")]
    libraries: Vec<PathBuf>,
    /// A kind that it is for, as Pod or apps/Deployment. Repeat it for more [default: any]
    #[arg(long = "kind", value_name = "KIND", value_parser = group_kind, value_delimiter = ',')]
    kinds: Vec<GroupKind>,
    /// A JSON Schema, in YAML or JSON, that the parameters must satisfy
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// One line for people
    #[arg(long, value_name = "TEXT")]
    summary: Option<String>,
}

impl SourceFlags {
    pub(super) fn is_empty(&self) -> bool {
        self.libraries.is_empty() && self.kinds.is_empty() && self.schema.is_none() && self.summary.is_none()
    }
}

/// A kind that nothing has would pass for one that is always allowed, so a kind on its own is in any group.
fn group_kind(text: &str) -> Result<GroupKind, &'static str> {
    let (group, kind) = text.split_once('/').unwrap_or(("*", text));
    // Only Kubernetes' own groups lack a dot.
    let is_group = matches!(group, "" | "*" | "apps" | "autoscaling" | "batch" | "extensions" | "policy")
        || group.contains('.') && names::is_api_version(&format!("{group}/v1"));
    let is_kind = kind == "*" || names::is_kind(kind) && kind.starts_with(|c: char| c.is_ascii_uppercase());
    let own = GroupKind { group: group.to_owned(), kind: kind.to_owned() };
    (is_group && is_kind)
        .then_some(own)
        .ok_or("write a kind as objects do, with a group or none and no version: apps/Deployment, Pod")
}

/// A source, and where it was written.
pub(super) struct Written {
    pub(super) packaged: PackagedSource,
    notation: Notation,
    /// One for each of the packaged files.
    files: Vec<Arc<File>>,
    /// For [`Notation::CelSpec`].
    site: Option<Site>,
}

impl Written {
    pub(super) fn read(notation: Notation, entry: &Entry, flags: SourceFlags, limits: &Limits) -> anyhow::Result<Self> {
        ensure!(notation == Notation::Rego || flags.libraries.is_empty(), "--lib is only for Rego");
        let (main, name) = (File::open(&entry.path, limits)?, name_below(&entry.path, &entry.path));
        let (language, world, text, site) = match notation {
            Notation::Rego => (Language::Rego, GuestKind::Policy, main.text().to_owned(), None),
            Notation::Jinja => (Language::Jinja, GuestKind::Template, main.text().to_owned(), None),
            Notation::GoTemplate => (Language::GoTemplate, GuestKind::Template, main.text().to_owned(), None),
            Notation::Cel => (
                Language::Cel,
                GuestKind::Policy,
                json!({"validations": [{"expression": main.text()}]}).to_string(),
                None,
            ),
            Notation::CelSpec => {
                let (value, site) = main.only_document()?;
                if value.get("apiVersion").is_some() {
                    let cause = "this is a resource; build takes only what would be below its spec.source.cel";
                    return Err(site.error("apiVersion", cause).into());
                }
                let spec: CelSource = schema::decode(value).map_err(|faults| site.invalid(faults))?;
                (Language::Cel, GuestKind::Policy, json!(spec).to_string(), Some(site))
            }
        };
        let any = GroupKind { group: "*".to_owned(), kind: "*".to_owned() };
        let description = Description {
            summary: flags.summary.unwrap_or_else(|| format!("Built from {name}")),
            kinds: flags.kinds,
            parameters_schema: flags.schema.map(|path| read_schema(&path, limits)).transpose()?,
            mutates: false,
            // As inline source, it looks up whatever its owner may.
            reads: Vec::from_iter((language != Language::Cel).then_some(any)),
        };
        let (language, files) = (language.engine().to_owned(), vec![witgate_sandbox::File { name, text }]);
        let packaged = PackagedSource { world, language, files, description };
        let mut written = Self { packaged, notation, files: vec![main], site };
        entry.libraries.iter().chain(&flags.libraries).try_for_each(|root| written.add_libraries(root, limits))?;
        Ok(written)
    }

    /// OPA's tests often lie beside what they test.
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
            let (file, mut name) = (File::open(path, limits)?, name_below(root, path));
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
        let named = self.packaged.files.iter().position(|own| own.name == file && self.notation == Notation::Rego);
        self.files[named.unwrap_or(0)].error_in_text(within, message).into()
    }
}

/// A name that is the same wherever the project lies, so that its digest is too.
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
