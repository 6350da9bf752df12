//! Finds each policy's and template's code among the files, loads it, and finds its errors in the manifest's YAML.

use std::{
    collections::HashMap,
    fs,
    path::{self, Path, PathBuf},
    sync::{Arc, LazyLock},
    time::SystemTime,
};

use serde_json::Value;
use tokio::sync::{Mutex, OnceCell};
use walkdir::WalkDir;
use witgate_api::{
    GROUP,
    format::UNLOADED,
    model::{Artifact, Id, Policy, Source, Template},
    resources::{ChunkSpec, ModuleReference, ModuleSpec},
    schema::{below, decode},
};
use witgate_evaluate::{Code, Evaluator, LoadError, LoadedPolicy, LoadedTemplate};
use witgate_limits::Limits;
use witgate_manifest::{Error, File, Found, Manifest, Manifests, Site};
use witgate_sandbox::{
    Component,
    package::{self, PackagedSource, Unpacked},
};

use super::{
    declared::{BreaksSchema, Declaration},
    module_directory, warn,
};
use crate::{
    terminal::Progress,
    verbs::{default_output, packaged_text},
};

const FILE: &str = "spec.source.file";
const MODULE: &str = "spec.source.module";
const OCI: &str = "spec.source.oci";

pub(super) struct Loader<'a> {
    pub(super) evaluator: &'a Evaluator,
    pub(super) files: &'a Manifests,
    /// By digest. The lock is held while one compiles, so that policies that share it do not each compile it.
    pub(super) components: Mutex<HashMap<String, Arc<Component>>>,
}

impl<'a> Loader<'a> {
    pub(super) async fn policy(&self, declared: &Declaration<'_, Policy>) -> anyhow::Result<Arc<LoadedPolicy>> {
        let Declaration { model, manifest, code } = declared;
        if let Some(cause) = manifest.value["metadata"]["annotations"][UNLOADED].as_str() {
            return Ok(LoadedPolicy::broken(model.clone(), false, cause));
        }
        let found = self.code(&model.id, &model.source, manifest).await?;
        self.evaluator.load_policy(model.clone(), found).await.map_err(|error| locate(error, manifest, code))
    }

    pub(super) async fn template(&self, declared: &Declaration<'_, Template>) -> anyhow::Result<Arc<LoadedTemplate>> {
        let Declaration { model, manifest, code } = declared;
        let found = self.code(&model.id, &model.source, manifest).await?;
        self.evaluator.load_template(model.clone(), found).await.map_err(|error| locate(error, manifest, code))
    }

    async fn code(&self, id: &Id, source: &Source, manifest: &Manifest) -> Result<Code, Error> {
        let (field, bytes) = match source {
            Source::Rule(_) => return Ok(Code::None),
            Source::Inline(program) => return Ok(Code::Inline(program.clone())),
            Source::File(path) => (FILE, self.read_relative(manifest, FILE, path.as_ref())?),
            Source::Module(reference) => (MODULE, self.module(id, ModuleReference::parse(reference), manifest)?),
            Source::Oci(artifact) => {
                let pulled = pull(artifact, self.evaluator.limits()).await;
                (OCI, pulled.map_err(|cause| manifest.site.error(OCI, cause))?)
            }
        };
        let digest = witgate_sandbox::digest(&bytes);
        let mut components = self.components.lock().await;
        if !components.contains_key(&digest) {
            let _progress = Progress::new(&format!("Compiling the module of {id}"), None);
            let compiled = self.evaluator.compile(&id.owner(), bytes).await;
            components.insert(digest.clone(), compiled.map_err(|error| manifest.site.error(field, error))?);
        }
        Ok(Code::Component(components[&digest].clone()))
    }

    /// A module of the same owner among the manifests, or else `NAME.wasm`, which is what `witgate push` would store.
    fn module(&self, id: &Id, reference: ModuleReference, manifest: &Manifest) -> Result<Vec<u8>, Error> {
        let bytes = match self.find_owned(id, "WasmModule", reference.name) {
            Some(module) => self.unpack(id, module, reference.digest)?,
            None => self.module_file(id, reference.name, manifest)?,
        };
        if let Some(wanted) = reference.digest {
            let found = witgate_sandbox::digest(&bytes);
            if wanted != found {
                let cause = format!("the module {} among the files is {found}", reference.name);
                return Err(manifest.site.error(MODULE, cause));
            }
        }
        Ok(bytes)
    }

    fn module_file(&self, id: &Id, name: &str, manifest: &Manifest) -> Result<Vec<u8>, Error> {
        let limits = self.evaluator.limits();
        let is_named = |path: &Path| path.file_stem().is_some_and(|stem| stem == name);
        let mut named: Vec<_> = self.files.components.iter().filter(|found| is_named(&found.path)).collect();
        // In an export, several owners may have a module of one name.
        let directory: PathBuf = module_directory(&id.owner()).into_iter().collect();
        let is_owned = |found: &&Found| found.path.parent().is_some_and(|parent| parent.ends_with(&directory));
        if named.iter().any(is_owned) {
            named.retain(is_owned);
        }
        let file = format!("{name}.wasm");
        let is_beside = manifest.site.file().path().with_file_name(&file).exists();
        let problem = match named.as_slice() {
            [only] => {
                let bytes = only.read_component(limits)?;
                return check_age(&only.path, &bytes, &manifest.site, MODULE, limits).map(|()| bytes);
            }
            _ if is_beside => return self.read_relative(manifest, MODULE, Path::new(&file)),
            [] => format!("the module {name} is not among the files; put {file} beside this file, or name it with -f"),
            [one, other, ..] => format!("both {} and {} could be the module", one.path.display(), other.path.display()),
        };
        Err(manifest.site.error(MODULE, problem))
    }

    /// The component at a path that `field` of `manifest` gives, relative to its file.
    fn read_relative(&self, manifest: &Manifest, field: &str, path: &Path) -> Result<Vec<u8>, Error> {
        let site = &manifest.site;
        let limits = self.evaluator.limits();
        let bytes = site.open_component(field, path, limits)?;
        check_age(&site.file().directory().join(path), &bytes, site, field, limits).map(|()| bytes)
    }

    fn unpack(&self, id: &Id, module: &Manifest, digest: Option<&str>) -> Result<Vec<u8>, Error> {
        let spec: ModuleSpec = spec_of(module)?;
        let wanted = spec.revisions.iter().find(|revision| Some(revision.digest.as_str()) == digest);
        let refuse = |cause: String| module.site.error("spec.revisions", cause);
        let revision = wanted.or(spec.revisions.first()).ok_or_else(|| refuse("it has no revision".to_owned()))?;
        let limits = self.evaluator.limits();
        witgate_modules::checked_size(revision, limits).map_err(|error| refuse(error.to_string()))?;
        let mut joined = Vec::new();
        for name in &revision.chunks {
            let chunk = self.find_owned(id, "WasmModuleChunk", name);
            let chunk = chunk.ok_or_else(|| refuse(format!("its chunk {name} is not among the files")))?;
            joined.extend(spec_of::<ChunkSpec>(chunk)?.data.0);
        }
        witgate_modules::unpack(revision, &joined, limits).map_err(|error| refuse(error.to_string()))
    }

    /// An object of `kind` in the namespace of `owner`, or of that kind's `Cluster…` twin.
    fn find_owned(&self, owner: &Id, kind: &str, name: &str) -> Option<&'a Manifest> {
        let is_owned = |object: &Manifest| match &owner.namespace {
            Some(namespace) => object.kind() == kind && object.namespace().unwrap_or("default") == namespace,
            None => object.kind().strip_prefix("Cluster") == Some(kind),
        };
        self.files.objects.iter().rfind(|object| object.name() == name && object.group() == GROUP && is_owned(object))
    }
}

/// Each artifact is pulled once, however many specs and suites name it.
async fn pull(artifact: &Artifact, limits: &Limits) -> Result<Vec<u8>, String> {
    type Pulls = HashMap<Artifact, Arc<OnceCell<Result<Vec<u8>, String>>>>;
    static PULLS: LazyLock<Mutex<Pulls>> = LazyLock::new(Mutex::default);
    let pull = PULLS.lock().await.entry(artifact.clone()).or_default().clone();
    pull.get_or_init(|| witgate_modules::oci::pull_as_user(artifact, limits)).await.clone()
}

fn spec_of<T: schemars::JsonSchema + serde::de::DeserializeOwned + 'static>(object: &Manifest) -> Result<T, Error> {
    decode(Value::clone(&object.value["spec"])).map_err(|faults| object.site.invalid(below("spec", faults)))
}

/// `code` holds the source, and `manifest` the rest. They differ for a Constraint.
fn locate(error: LoadError, manifest: &Manifest, code: &Manifest) -> anyhow::Error {
    let located = match error {
        LoadError::Source { file, line, column, message, .. } => {
            code.site.error_in_text(&file, (line as usize, column as usize), message)
        }
        LoadError::Spec(fault) if fault.field == "spec.source" => code.site.invalid([fault]),
        LoadError::Spec(fault) => manifest.site.invalid([fault]),
        LoadError::Parameters(faults) => return BreaksSchema(manifest.site.invalid(faults)).into(),
        other => code.site.error("spec.source", other),
    };
    located.into()
}

/// Notices a component whose source has changed since it was built, so that old code is never tested silently.
///
/// `component` is named at `field` of `site`. A package holds its source, so a later change is certain, and an error. For
/// a compiled guest there are only the files' times, which a checkout changes, and so it gets a warning.
fn check_age(component: &Path, bytes: &[u8], site: &Site, field: &str, limits: &Limits) -> Result<(), Error> {
    let Some(built) = modified(component) else { return Ok(()) };
    let packaged = if let Ok(Unpacked::Source(source)) = package::unpack(bytes, limits) { Some(source) } else { None };
    let is_newer = |path: &Path| modified(path).is_some_and(|time| time > built);
    // With `build -o`, a component may be outside its project. The manifest is usually inside.
    for directory in [directory_of(component), directory_of(site.file().path())] {
        let changed = match &packaged {
            Some(source) => changed_text(source, directory, limits),
            None => project_files(directory).find(|path| is_newer(path)),
        };
        let Some(changed) = changed else { continue };
        let is_its_source = packaged.as_ref().is_some_and(|source| is_built_from(component, directory, source));
        let stale = |relation: &str| {
            let (component, changed) = (component.display(), changed.display());
            site.error(field, format!("{component} {relation} its source {changed}; run witgate build"))
        };
        match (is_newer(&changed), is_its_source) {
            (true, true) => return Err(stale("is older than")),
            (true, false) => warn(&stale("is older than")),
            (false, true) => warn(&stale("differs from")),
            (false, false) => continue,
        }
        break;
    }
    Ok(())
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}

fn directory_of(file: &Path) -> &Path {
    file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The first of the package's files that differs in `directory`.
fn changed_text(source: &PackagedSource, directory: &Path, limits: &Limits) -> Option<PathBuf> {
    source.files.iter().enumerate().find_map(|(index, file)| {
        // The names come from the package, and must not lead elsewhere.
        let is_below = Path::new(&file.name).components().all(|part| matches!(part, path::Component::Normal(_)));
        let path = Some(directory.join(&file.name)).filter(|path| is_below && path.is_file())?;
        let text = match index {
            0 => packaged_text(&path, limits),
            _ => File::open(&path, limits).ok().map(|library| library.text().to_owned()),
        };
        (text.as_ref() != Some(&file.text)).then_some(path)
    })
}

/// Many projects have a `policy.rego`. So a component is known to come from one only where `build` would put it.
fn is_built_from(component: &Path, directory: &Path, source: &PackagedSource) -> bool {
    let inputs = [directory.to_owned()].into_iter().chain(source.files.first().map(|file| directory.join(&file.name)));
    let mut outputs = inputs.filter_map(|input| default_output(&input)?.canonicalize().ok());
    component.canonicalize().is_ok_and(|component| outputs.any(|output| output == component))
}

/// The code of the Rust, Python or TypeScript project in `directory`, if there is one.
fn project_files(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let projects = [("Cargo.toml", "src", "rs", usize::MAX), ("app.py", "", "py", 2), ("app.ts", "", "ts", 2)];
    let present = projects.into_iter().filter(|(marker, ..)| directory.join(marker).is_file());
    present.flat_map(|(marker, below, extension, depth)| {
        let walk = WalkDir::new(directory.join(below)).max_depth(depth).sort_by_file_name().into_iter().flatten();
        let code = walk.map(walkdir::DirEntry::into_path);
        code.filter(move |path| path.extension().is_some_and(|found| found == extension))
            .chain([directory.join(marker)])
    })
}
