//! Files in place of a cluster: what `test`, `verify`, `render`, `expand`, `serve` and `diff -f` evaluate.

mod api_server;
mod checks;
mod code;
mod declared;
mod export;
mod store;

use std::{
    collections::HashMap,
    io::{self, IsTerminal},
    path::PathBuf,
    sync::Arc,
};

use anyhow::ensure;
pub(crate) use api_server::{ApiServer, NamespaceNeeded, Simulation, Submitted};
pub(crate) use checks::{check_as_applied, warn};
use code::Loader;
use declared::Declared;
pub(crate) use declared::{BreaksSchema, read_template};
pub(crate) use export::{ClusterSettings, Export, ExportedKind, Index, module_directory};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
pub(crate) use store::FileStore;
use witgate_api::{
    format::Role,
    model::{Id, Source},
};
use witgate_evaluate::{Evaluator, Failure, Files, LoadedTemplate, PolicySet, RenderError, SyncedData};
use witgate_limits::Limits;
use witgate_manifest::{Error, File, Manifest, Manifests};
use witgate_semantics::Packed;
pub(crate) use witgate_semantics::objects::describe;

use crate::{
    formats::{FORMATS, FormatOptions},
    options::ImageOptions,
};

/// A set of files, with their policies and templates loaded.
pub(crate) struct Offline {
    pub(crate) policies: Arc<PolicySet>,
    pub(crate) templates: Vec<Arc<LoadedTemplate>>,
    /// Everything in the files, the policies and templates included.
    pub(crate) objects: Vec<Manifest>,
    pub(crate) store: FileStore<'static>,
    /// Where each policy and template was written.
    pub(crate) manifests: HashMap<Id, Manifest>,
    /// Where each policy's code was written. For a Constraint, that is its template.
    pub(crate) code: HashMap<Id, Manifest>,
    /// The file with the code of each policy or template that runs from a source file.
    main_files: HashMap<Id, Arc<File>>,
    /// The defaults, unless the files stand for a cluster.
    pub(crate) settings: ClusterSettings,
}

/// Why files are loaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To check objects. The objects in the files are also `data.inventory`.
    Check,
    /// To run a suite, in which each case has its own `data.inventory`.
    Suite,
    /// To audit a cluster's own objects, those in exempt namespaces too. `data.inventory` is left empty.
    Audit,
    /// To render. Only then are the formats' template kinds loaded as templates.
    Render,
}

/// Reads `paths` and piped input.
pub(crate) fn read(mut paths: Vec<PathBuf>, limits: &Limits) -> anyhow::Result<Manifests> {
    if !io::stdin().is_terminal() {
        paths.push(witgate_manifest::STDIN.into());
    }
    let files = witgate_manifest::read(&paths, &FORMATS, limits)?;
    ensure!(!files.objects.is_empty(), "found no objects; name files with -f, or pipe them in");
    Ok(files)
}

/// Calls [`read`], and then [`set_namespace`] unless `namespace` is `default`.
pub(crate) fn read_into(namespace: &str, paths: Vec<PathBuf>, limits: &Limits) -> anyhow::Result<Manifests> {
    let mut files = read(paths, limits)?;
    if namespace != "default" {
        set_namespace(&mut files, namespace);
    }
    Ok(files)
}

/// Writes `namespace` into the namespaced objects that name none, as `kubectl --namespace` would.
pub(crate) fn set_namespace(files: &mut Manifests, namespace: &str) {
    let definitions = files.objects.iter().filter(|object| object.kind() == "CustomResourceDefinition");
    let scopes = Files::new(definitions.map(|definition| definition.value.clone()));
    for object in &mut files.objects {
        if object.namespace().is_none() && !is_request(object) {
            object.value.edit(|object| scopes.place(object, namespace));
        }
    }
}

impl Offline {
    /// Loads all that `files` declare, and applies a cluster's `settings` to the policies and to `data.inventory`.
    pub(crate) async fn load(
        evaluator: &Evaluator,
        files: Manifests,
        mut options: FormatOptions,
        purpose: Purpose,
        settings: ClusterSettings,
    ) -> anyhow::Result<Self> {
        files.warnings.iter().for_each(warn);
        let (exported, given) = files.objects.split_at(settings.exported());
        checks::check_resources(given, evaluator.limits())?;
        options.gatekeeper.no_cel |= settings.flags().is_some_and(|flags| !flags.gatekeeper_cel);
        let mut declared = Declared::new(&files.objects, &options.formats(), purpose)?;
        declared.warnings.iter().for_each(warn);
        for policy in declared.policies.iter_mut().filter(|_| purpose != Purpose::Audit) {
            settings.narrow_policy(&mut policy.model);
        }

        let roots = settings.trusted_roots()?;
        let loader = Loader {
            evaluator,
            files: &files,
            roots: &roots,
            components: Default::default(),
            main_files: Default::default(),
        };
        let policies: Vec<_> = declared.policies.iter().map(|policy| loader.policy(policy)).collect();
        let policies: Vec<_> = stream::iter(policies).buffered(concurrency()).try_collect().await?;
        let templates: Vec<_> = declared.templates.iter().map(|template| loader.template(template)).collect();
        let templates = stream::iter(templates).buffered(concurrency()).try_collect().await?;
        for code in &declared.code {
            loader.policy(code).await?;
        }

        let main_files = loader.main_files.into_inner();
        let manifests = declared.manifests();
        let code = declared.policies.iter().map(|policy| (policy.model.id.clone(), policy.code.clone())).collect();
        let policies = PolicySet::new(policies, declared.waivers, Arc::new(settings.tenant_rules()));
        let policies = Arc::new(policies.with_exclusions(settings.of_formats.exclusions.clone()));
        policies.confirm_rules();
        // A cluster goes on without the rules that are in conflict there.
        let is_exported = |id| exported.iter().any(|object| object.value.address() == manifests[id].value.address());
        if !policies.conflicts().keys().all(is_exported) {
            let locate =
                |(id, cause): (&Id, _)| manifests[id].site.error("spec", format!("{id} is in conflict: {cause}"));
            return Err(policies.conflicts().iter().map(locate).collect::<Error>().into());
        }
        let index = settings.export.as_ref().map(|export| export.index.clone());
        let store = FileStore::new(files.objects.iter().map(|object| object.value.clone()), index);
        let offline =
            Self { policies, templates, objects: files.objects, store, manifests, code, main_files, settings };
        offline.warn_of_defects();
        if purpose == Purpose::Check && offline.reads_inventory() {
            offline.settings.sync(evaluator.synced_data(), &offline.objects);
        }
        Ok(offline)
    }

    /// Has the registries answer lookups of images, unless fixtures among the files stand in for them.
    pub(crate) fn with_registries(mut self, options: &ImageOptions, limits: &Limits) -> anyhow::Result<Self> {
        if !self.store.files.has_images() {
            self.store.images = Some(options.images(&self.objects, &self.settings, limits)?);
        }
        Ok(self)
    }

    /// The objects that are not from an export.
    pub(crate) fn given(&self) -> &[Manifest] {
        &self.objects[self.settings.exported()..]
    }

    pub(crate) fn reads_inventory(&self) -> bool {
        self.policies.policies().any(|policy| policy.reads_inventory())
    }

    /// Places a failed render at a line of the source, if the engine names one.
    pub(crate) fn locate_failure(&self, template: &LoadedTemplate, subject: &Value, error: &RenderError) -> Error {
        let site = &self.manifests[template.id()].site;
        let cause = |message: &dyn std::fmt::Display| format!("rendering for {}: {message}", describe(subject));
        let in_source = || {
            let RenderError::Guest(Failure::Reported(message)) = error else { return None };
            // Where each file is a template of its own, the message starts with its name. Then comes `line 3: cause`.
            let without_name = |name: &str| message.strip_prefix(name)?.strip_prefix(": ");
            let at_line = |message: &str| {
                let (line, rest) = message.strip_prefix("line ")?.split_once(": ")?;
                Some(((line.parse().ok()?, 0), cause(&rest)))
            };
            let Source::Inline(program) = &template.template().source else {
                let main = self.main_files.get(template.id())?;
                let (position, cause) = at_line(without_name(main.path().file_name()?.to_str()?).unwrap_or(message))?;
                return Some(main.error_in_text(position, cause));
            };
            let named = program.files.iter().find_map(|file| Some((file, without_name(&file.name)?)));
            let (file, message) = named.unwrap_or((program.files.first()?, message));
            let (position, cause) = at_line(message)?;
            Some(site.error_in_text(&file.name, position, cause))
        };
        in_source().unwrap_or_else(|| site.error("spec.source", cause(error)))
    }
}

/// The error of a verb that needs a template and has none.
pub(crate) fn no_template() -> String {
    let mut kinds: Vec<_> = FORMATS.kinds().filter(|kind| kind.role == Role::Template).map(|kind| kind.name).collect();
    let last = kinds.pop().unwrap_or_default();
    format!("found no template; give -f a {} or {last}", kinds.join(", "))
}

pub(crate) fn add_to_inventory(data: &SyncedData, object: &Packed) {
    data.set(object.api_version(), object.kind(), Some(object.namespace()), object.name(), Some(object.json().into()));
}

pub(crate) fn is_namespace(object: &Manifest) -> bool {
    object.api_version() == "v1" && object.kind() == "Namespace"
}

/// How many jobs it takes to keep every core busy, with none waiting long.
fn concurrency() -> usize {
    2 * std::thread::available_parallelism().map_or(1, usize::from)
}

/// Runs `jobs` on all cores, and gives their results in order.
pub(crate) async fn in_parallel<T: Send + 'static>(
    jobs: impl IntoIterator<Item = impl Future<Output = T> + Send + 'static>,
) -> anyhow::Result<Vec<T>> {
    Ok(stream::iter(jobs).map(tokio::spawn).buffered(concurrency()).try_collect().await?)
}

/// The namespace that an object states, or that of the request in an AdmissionReview.
pub(crate) fn namespace_of(manifest: &Manifest) -> Option<String> {
    if manifest.namespace().is_some() || !is_request(manifest) {
        return manifest.namespace().map(str::to_owned);
    }
    let request = &manifest.value.unpacked()["request"];
    request["namespace"].as_str().or(request["object"]["metadata"]["namespace"].as_str()).map(str::to_owned)
}

fn is_request(manifest: &Manifest) -> bool {
    manifest.kind().ends_with("Review") && witgate_semantics::request::is_review(&manifest.value.unpacked_head())
}
