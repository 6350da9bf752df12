//! Finds each policy's and template's code among the files, loads it, and finds its errors in the manifest's YAML.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::Value;
use tokio::sync::Mutex;
use witgate_api::{
    GROUP,
    format::UNLOADED,
    model::{Id, Policy, Source, Template},
    resources::{ChunkSpec, ModuleReference, ModuleSpec},
    schema::{below, decode},
};
use witgate_evaluate::{Code, Evaluator, LoadError, LoadedPolicy, LoadedTemplate};
use witgate_manifest::{Error, Found, Manifest, Manifests};
use witgate_sandbox::Component;

use super::{
    declared::{BreaksSchema, Declaration},
    module_directory, stale,
};
use crate::terminal::Progress;

const FILE: &str = "spec.source.file";
const MODULE: &str = "spec.source.module";
const OCI: &str = "spec.source.oci";

pub(super) struct Loader<'a> {
    evaluator: &'a Evaluator,
    files: &'a Manifests,
    /// By digest. The lock is held while one compiles, so that policies that share it do not each compile it.
    components: Mutex<HashMap<String, Arc<Component>>>,
}

impl<'a> Loader<'a> {
    pub(super) fn new(evaluator: &'a Evaluator, files: &'a Manifests) -> Self {
        Self { evaluator, files, components: Mutex::default() }
    }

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
                let pulled = crate::registry::component(artifact, self.evaluator.limits()).await;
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
                return Err(manifest
                    .site
                    .error(MODULE, format!("the module {} among the files is {found}", reference.name)));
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
                return stale::check(&only.path, &bytes, &manifest.site, MODULE, limits).map(|()| bytes);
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
        let directory = site.file().path().parent().unwrap_or(Path::new(""));
        stale::check(&directory.join(path), &bytes, site, field, limits).map(|()| bytes)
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
