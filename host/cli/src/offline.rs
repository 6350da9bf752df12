//! Files in place of a cluster: what `test`, `verify`, `render`, `expand`, `serve` and `diff -f` evaluate.

mod api_server;
mod code;
mod declared;
mod defects;
mod export;
mod flags;
mod guard;
mod installed;
mod namespaces;
mod requests;
mod simulation;
mod stale;
mod subjects;
mod view;
mod warnings;

use std::{
    collections::HashMap,
    io::{self, IsTerminal, Write},
    path::PathBuf,
    sync::Arc,
};

use anyhow::ensure;
pub(crate) use api_server::{ApiServer, Implied, Judged};
use code::Loader;
pub(crate) use declared::BreaksSchema;
use declared::Declared;
pub(crate) use export::{Export, Held, Index, Installation, module_directory};
pub(crate) use flags::{EngineFlags, Format};
use futures::{StreamExt, TryStreamExt, stream};
pub(crate) use guard::check_as_applied;
pub(crate) use installed::Installed;
pub(crate) use requests::namespace_of;
use serde::Serialize;
use serde_json::ser::PrettyFormatter;
pub(crate) use simulation::Simulation;
pub(crate) use view::Store;
pub(crate) use warnings::warn;
use witgate_api::model::Id;
use witgate_evaluate::{Evaluator, Files, LoadedTemplate, PolicySet};
use witgate_limits::Limits;
use witgate_manifest::{Error, Manifest, Manifests};
pub(crate) use witgate_semantics::objects::describe;

use crate::{
    formats::{FORMATS, FormatOptions},
    terminal,
};

/// A set of files, with their policies and templates loaded.
pub(crate) struct Offline {
    pub(crate) policies: Arc<PolicySet>,
    pub(crate) templates: Vec<Arc<LoadedTemplate>>,
    /// Everything in the files, the policies and templates included.
    pub(crate) objects: Vec<Manifest>,
    pub(crate) store: Store,
    /// Where each policy and template was written.
    pub(crate) manifests: HashMap<Id, Manifest>,
}

/// Reads `paths` and piped input.
pub(crate) fn read(mut paths: Vec<PathBuf>, limits: &Limits) -> anyhow::Result<Manifests> {
    paths.extend((!io::stdin().is_terminal()).then(|| witgate_manifest::STDIN.into()));
    let files = witgate_manifest::read(&paths, &FORMATS, limits)?;
    ensure!(!files.objects.is_empty(), "found no objects; name files with -f, or pipe them in");
    Ok(files)
}

/// As [`read`], and unless `namespace` is `default`, then [`place`].
pub(crate) fn read_into(namespace: &str, paths: Vec<PathBuf>, limits: &Limits) -> anyhow::Result<Manifests> {
    let mut files = read(paths, limits)?;
    if namespace != "default" {
        place(&mut files, namespace);
    }
    Ok(files)
}

/// Writes `namespace` into the namespaced objects that name none, as `kubectl --namespace` would.
pub(crate) fn place(files: &mut Manifests, namespace: &str) {
    let definitions = files.objects.iter().filter(|object| object.kind() == "CustomResourceDefinition");
    let scopes = Files::new(definitions.map(|definition| definition.value.clone()));
    for object in
        files.objects.iter_mut().filter(|object| object.namespace().is_none() && !requests::is_request(object))
    {
        object.value.edit(|object| scopes.place(object, namespace));
    }
}

impl Offline {
    /// Loads all that `files` declare, and makes their objects the evaluator's inventory.
    pub(crate) async fn load(evaluator: &Evaluator, files: Manifests, options: FormatOptions) -> anyhow::Result<Self> {
        let offline = Self::load_without_inventory(evaluator, files, options).await?;
        if offline.reads_inventory() {
            offline.objects.iter().for_each(|object| evaluator.synced_data().put(&object.value.unpacked()));
        }
        Ok(offline)
    }

    /// As [`Self::load`], narrowed as a cluster narrows it.
    pub(crate) async fn load_installed(
        evaluator: &Evaluator,
        files: Manifests,
        options: FormatOptions,
        installed: &Installed,
    ) -> anyhow::Result<Self> {
        let offline =
            Self::load_with(evaluator, files, installed.narrow_options(options), false, Some(installed)).await?;
        if offline.reads_inventory() {
            let existing = installed.export.as_ref().map_or(offline.objects.len(), |export| export.size);
            installed.fill(evaluator.synced_data(), &offline.objects[..existing]);
        }
        Ok(offline)
    }

    pub(crate) async fn load_without_inventory(
        evaluator: &Evaluator,
        files: Manifests,
        options: FormatOptions,
    ) -> anyhow::Result<Self> {
        Self::load_with(evaluator, files, options, false, None).await
    }

    /// For rendering. Only here are the formats' template kinds templates, and not objects to judge.
    pub(crate) async fn load_templates(
        evaluator: &Evaluator,
        files: Manifests,
        options: FormatOptions,
    ) -> anyhow::Result<Self> {
        Self::load_with(evaluator, files, options, true, None).await
    }

    /// Every verb loads here, and so gives the same [`warnings`].
    async fn load_with(
        evaluator: &Evaluator,
        files: Manifests,
        options: FormatOptions,
        renders: bool,
        installed: Option<&Installed>,
    ) -> anyhow::Result<Self> {
        files.warnings.iter().for_each(warn);
        let (exported, given) = files.objects.split_at(installed.map_or(0, Installed::exported));
        for manifest in given.iter().filter(|manifest| FORMATS.is_configuration(manifest.group())) {
            for warning in FORMATS.mistakes(&manifest.value.unpacked()).warnings {
                warn(&manifest.site.invalid([warning]));
            }
        }
        guard::check_resources(given, evaluator.limits())?;
        let mut declared = Declared::sort(&files.objects, &options.formats(), renders)?;
        declared.warnings.iter().for_each(warn);
        if let Some(installed) = installed {
            declared.policies.iter_mut().for_each(|one| installed.narrow(&mut one.model));
        }
        let loader = Loader::new(evaluator, &files);
        let policies = declared.policies.iter().map(|one| loader.policy(one)).collect::<Vec<_>>();
        let policies: Vec<_> = stream::iter(policies).buffered(width()).try_collect().await?;
        let templates = declared.templates.iter().map(|one| loader.template(one)).collect::<Vec<_>>();
        let templates = stream::iter(templates).buffered(width()).try_collect().await?;
        for code in &declared.code {
            loader.policy(code).await?;
        }

        let of_policies = declared.policies.iter().map(|one| (one.model.id.clone(), one.manifest.clone()));
        let of_templates = declared.templates.iter().map(|one| (one.model.id.clone(), one.manifest.clone()));
        let manifests: HashMap<_, _> = of_policies.chain(of_templates).collect();
        let rules = Arc::new(installed.map(Installed::tenant_rules).unwrap_or_default());
        let exclusions = installed.map(|installed| installed.settings.exclusions.clone()).unwrap_or_default();
        let policies = PolicySet::new(policies, declared.waivers, rules).with_exclusions(exclusions);
        policies.confirm_rules();
        // A cluster goes on without the rules that are in conflict there.
        let is_exported =
            |id| exported.iter().any(|object| std::ptr::eq(object.value.head(), manifests[id].value.head()));
        if !policies.conflicts().keys().all(is_exported) {
            let locate =
                |(id, cause): (&Id, _)| manifests[id].site.error("spec", format!("{id} is in conflict: {cause}"));
            return Err(policies.conflicts().iter().map(locate).collect::<Error>().into());
        }
        let export = installed.and_then(|installed| installed.export.as_ref()).map(|export| export.index.clone());
        let store = Store::new(files.objects.iter().map(|object| object.value.clone()), export);
        let offline = Self { policies: Arc::new(policies), templates, objects: files.objects, store, manifests };
        offline.warn_of_defects(installed);
        Ok(offline)
    }

    pub(crate) fn reads_inventory(&self) -> bool {
        self.policies.policies().any(|policy| policy.reads_inventory())
    }
}

pub(crate) const NO_TEMPLATE: &str =
    "found no template; give -f a WasmTemplate, ClusterWasmTemplate, NamespaceConfig, GroupConfig or UserConfig";

/// How many jobs it takes to keep every core busy, with none waiting long.
fn width() -> usize {
    2 * std::thread::available_parallelism().map_or(1, usize::from)
}

/// Runs `jobs` on all cores, and gives their results in order.
pub(crate) async fn in_parallel<T: Send + 'static>(
    jobs: impl IntoIterator<Item = impl Future<Output = T> + Send + 'static>,
) -> anyhow::Result<Vec<T>> {
    Ok(stream::iter(jobs).map(tokio::spawn).buffered(width()).try_collect().await?)
}

/// Indented as gator indents it.
pub(crate) fn write_json(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, PrettyFormatter::with_indent(b"    ")))?;
    writeln!(out)
}

/// Writes to standard output. A reader that leaves early, such as `head`, is no failure.
pub(crate) fn print(write: impl FnOnce(&mut io::BufWriter<terminal::Stdout>) -> io::Result<()>) -> io::Result<()> {
    let mut out = io::BufWriter::with_capacity(64 << 10, terminal::Stdout::lock());
    write(&mut out).and_then(|()| out.flush()).or_else(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Ok(()),
        _ => Err(error),
    })
}
