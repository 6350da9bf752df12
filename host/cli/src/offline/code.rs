//! Finds each policy's and template's code among the files, loads it, and finds its errors in the manifest's YAML.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use itertools::Itertools;
use serde_json::Value;
use tokio::sync::{Mutex, OnceCell};
use witgate_api::{
    GROUP,
    format::UNLOADED,
    model::{Artifact, Id, Policy, Source, Template},
    resources::{ChunkSpec, ModuleReference, ModuleSpec},
    schema::{below, decode},
};
use witgate_evaluate::{Code, Evaluator, LoadError, LoadedPolicy, LoadedTemplate};
use witgate_limits::Limits;
use witgate_manifest::{Error, File, Manifest, Manifests};
use witgate_modules::oci::TrustedRoots;
use witgate_sandbox::{Component, package::without_engine};

use super::{
    declared::{BreaksSchema, Declaration},
    module_directory, warn,
};
use crate::{
    project::{Finder, Runnable, how_to_build, input_for, is_called},
    terminal::Progress,
};

const FILE: &str = "spec.source.file";
const LIBRARY: &str = "spec.source.library";
const MODULE: &str = "spec.source.module";
const OCI: &str = "spec.source.oci";

pub(super) struct Loader<'a> {
    pub(super) evaluator: &'a Evaluator,
    pub(super) files: &'a Manifests,
    pub(super) roots: &'a TrustedRoots,
    /// By digest. The lock is held while one compiles, so that policies that share it do not each compile it.
    pub(super) components: Mutex<HashMap<String, Arc<Component>>>,
    /// The file in which the code is written, for each policy or template whose source is not inline.
    pub(super) main_files: Mutex<HashMap<Id, Arc<File>>>,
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
            Source::Library(name) => {
                let module = self.evaluator.library_module(&id.owner(), name).await;
                return module.map(Code::Component).map_err(|error| manifest.site.error(LIBRARY, error));
            }
            Source::File(path) => (FILE, self.read_relative(id, manifest, FILE, path).await?),
            Source::Module(reference) => (MODULE, self.module(id, ModuleReference::parse(reference), manifest).await?),
            Source::Oci(artifact) => {
                let pulled = pull(artifact, self.roots, self.evaluator.limits()).await;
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

    /// A module of the same owner among the manifests, or else the file or project that `witgate push` would store.
    async fn module(&self, id: &Id, reference: ModuleReference<'_>, manifest: &Manifest) -> Result<Vec<u8>, Error> {
        let mut bytes = match self.find_owned(id, "WasmModule", reference.name) {
            Some(module) => self.unpack(id, module, reference.digest)?,
            None => {
                let bytes = self.module_file(id, reference.name, manifest).await?;
                let is_pinned = reference.digest.is_some_and(|wanted| wanted == witgate_sandbox::digest(&bytes));
                if is_pinned && let Some(stored) = without_engine(&bytes).filter(|stored| *stored != bytes) {
                    let pin = format!("{}@{}", reference.name, witgate_sandbox::digest(&stored));
                    let cause =
                        format!("a cluster has this digest only if witgate 0.1.0 pushed the file; else write {pin}");
                    warn(&manifest.site.error(MODULE, cause));
                }
                bytes
            }
        };
        // A revision that witgate 0.1.0 pushed has the digest of a source's whole package.
        if let Some(wanted) = reference.digest.filter(|wanted| *wanted != witgate_sandbox::digest(&bytes)) {
            bytes = without_engine(&bytes).unwrap_or(bytes);
            let found = witgate_sandbox::digest(&bytes);
            if wanted != found {
                let cause = format!("the module {} among the files is {found}", reference.name);
                return Err(manifest.site.error(MODULE, cause));
            }
        }
        Ok(bytes)
    }

    async fn module_file(&self, id: &Id, name: &str, manifest: &Manifest) -> Result<Vec<u8>, Error> {
        let is_named = |path: &&PathBuf| path.file_stem().is_some_and(|stem| stem == name);
        let mut named: Vec<_> =
            self.files.components.iter().map(|found| &found.path).filter(is_named).cloned().collect();
        // In an export, several owners may have a module of one name.
        let directory: PathBuf = module_directory(&id.owner()).into_iter().collect();
        let is_owned = |path: &PathBuf| path.parent().is_some_and(|parent| parent.ends_with(&directory));
        if named.iter().any(is_owned) {
            named.retain(is_owned);
        }
        let file = format!("{name}.wasm");
        let beside = manifest.site.file().path().with_file_name(&file);
        if named.len() != 1 && (beside.exists() || input_for(&beside).is_some()) {
            return self.read_relative(id, manifest, MODULE, Path::new(&file)).await;
        }
        if named.is_empty() {
            let may_be_it = |directory: &&PathBuf| directory.file_name().is_none_or(|given| is_called(given, name));
            let inputs =
                self.files.directories.iter().filter(may_be_it).filter_map(|found| input_for(&found.join(&file)));
            named.extend(inputs.unique_by(|input| input.canonicalize().ok()));
        }
        let problem = match named.as_slice() {
            [only] => {
                let found =
                    Finder { evaluator: self.evaluator, confined_by: None }.find(only, &manifest.site, MODULE).await?;
                return Ok(self.take(id, manifest, MODULE, found).await);
            }
            [] => format!(
                "the module {name} is not among the files; put {file} beside this file, or name it or a project \
                 called {name} with -f{}",
                how_to_build(&beside).map(|advice| format!("; {advice}")).unwrap_or_default()
            ),
            [one, other, ..] => format!("both {} and {} could be the module", one.display(), other.display()),
        };
        Err(manifest.site.error(MODULE, problem))
    }

    /// The code at a path that `field` of `manifest` gives, relative to its file.
    async fn read_relative(&self, id: &Id, manifest: &Manifest, field: &str, path: &Path) -> Result<Vec<u8>, Error> {
        let site = &manifest.site;
        let finder = Finder { evaluator: self.evaluator, confined_by: Some((site, field)) };
        let found = finder.find(&site.file().directory().join(path), site, field).await?;
        Ok(self.take(id, manifest, field, found).await)
    }

    async fn take(&self, id: &Id, manifest: &Manifest, field: &str, found: Runnable) -> Vec<u8> {
        if let Some(warning) = found.warning {
            warn(&manifest.site.error(field, warning));
        }
        self.main_files.lock().await.extend(found.main.map(|main| (id.clone(), main)));
        found.bytes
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
async fn pull(artifact: &Artifact, roots: &TrustedRoots, limits: &Limits) -> Result<Vec<u8>, String> {
    type Pulls = HashMap<Artifact, Arc<OnceCell<Result<Vec<u8>, String>>>>;
    static PULLS: LazyLock<Mutex<Pulls>> = LazyLock::new(Mutex::default);
    let pull = PULLS.lock().await.entry(artifact.clone()).or_default().clone();
    pull.get_or_init(|| witgate_modules::oci::pull_as_user(artifact, roots, limits)).await.clone()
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
