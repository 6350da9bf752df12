//! What audit would report for the policies in files, or without files for the cluster's own.
//!
//! The files are loaded beside a temporary export of the cluster's configuration. So the cluster's waivers, modules,
//! ConstraintTemplates, expansions and limits apply, and a policy in the files replaces the one of its name.

use std::{collections::HashSet, path::PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use itertools::Itertools;
use witgate_api::{GROUP, model::Id};
use witgate_cluster::explain;
use witgate_controller::audit::{Preview, ReportedResult};
use witgate_evaluate::{Evaluator, Glob};
use witgate_manifest::{Manifest, Manifests};

use super::{
    Query,
    gaps::{Gaps, Reason},
    policies::SKIPPED,
};
use crate::{
    formats::{FORMATS, FormatOptions},
    offline::{self, ClusterSettings, Export, Offline, Purpose},
    options::{ImageOptions, SandboxOptions},
    terminal::Progress,
    verbs::export::export_configuration,
};

pub(super) async fn check(
    query: &Query<'_>,
    paths: &[PathBuf],
    images: &ImageOptions,
    sandbox: &SandboxOptions,
    gaps: &mut Gaps,
) -> anyhow::Result<Vec<ReportedResult>> {
    let (evaluator, offline) = load(query, paths, sandbox, gaps).await?;
    let flags = offline.settings.flags().context("the export of the cluster's configuration has no index")?;
    let mut chosen = given_policies(&offline);
    ensure!(paths.is_empty() || !chosen.is_empty(), "found no policy in the files");
    chosen.retain(|id| query.includes(id));
    if let Some(name) = query.policy.filter(|_| chosen.is_empty()) {
        ensure!(paths.is_empty(), "the files have no policy of the name that --policy gives");
        bail!("there is no policy named {name} that you may read");
    }
    // As in audit's report, a policy that nobody asked about may well check nothing.
    let is_asked_about = !paths.is_empty() || query.policy.is_some();

    let is_elsewhere = |id: &Id| id.namespace.as_deref().zip(query.namespace).is_some_and(|(its, shown)| its != shown);
    let elsewhere = chosen.extract_if(is_elsewhere);
    gaps.add_all(Reason::NotAudited, "these policies are for another namespace, which -n or -A shows", elsewhere);
    let is_exempt = |name: &String| *name == flags.namespace || Glob::any_matches(&flags.exempt_namespaces, name);
    let exempt = chosen.extract_if(|id| id.namespace.as_ref().is_some_and(is_exempt));
    gaps.add_all(Reason::NotAudited, "these policies are in an exempt namespace", exempt);

    let catalog = query.cluster.discover().await;
    let catalog = catalog.map_err(|error| anyhow!("cannot discover the cluster's kinds: {}", explain(&error)))?;
    let (mut skipped, mut unserved, mut unavailable) = (Vec::new(), Vec::new(), Vec::new());
    for loaded in offline.policies.policies().filter(|loaded| chosen.contains(loaded.id())) {
        let selectors = offline.policies.audited_kinds(loaded);
        let covers = |group: &str, kind: &str| selectors.iter().any(|selector| selector.covers(group, kind));
        let mut served = catalog.kinds().iter().map(|kind| &kind.resource.api);
        if selectors.is_empty() {
            skipped.extend((query.policy.is_some() || is_asked_about && loaded.validates()).then(|| loaded.id()));
        } else if is_asked_about && !served.any(|api| covers(&api.group, &api.kind)) {
            unserved.push(loaded.id());
        }
        let kinds = selectors.iter().flat_map(|selector| &selector.kinds).map(String::as_str).chain(["*"]);
        unavailable.extend(catalog.unavailable().keys().filter(|group| kinds.clone().any(|kind| covers(group, kind))));
    }
    gaps.add_all(Reason::NotAudited, SKIPPED, skipped);
    gaps.add_all(Reason::NotAudited, "the cluster serves no kind that these policies match", unserved);
    gaps.add_all(Reason::UnreadKind, "the kinds of these API groups cannot be discovered", unavailable);

    let _progress = Progress::new("Checking the cluster's objects", None);
    let preview = Preview {
        cluster: query.cluster,
        catalog: &catalog,
        evaluator: &evaluator,
        set: &offline.policies,
        chosen: &chosen,
        settings: &offline.settings.of_formats,
        images: &images.images(&[], &offline.settings, evaluator.limits())?,
        witgate_namespace: &flags.namespace,
        namespace: query.namespace,
    };
    Ok(preview.run().await.into_results())
}

async fn load(
    query: &Query<'_>,
    paths: &[PathBuf],
    sandbox: &SandboxOptions,
    gaps: &mut Gaps,
) -> anyhow::Result<(Evaluator, Offline)> {
    let evaluator = sandbox.evaluator()?;
    let mut given = witgate_manifest::read(paths, &FORMATS, evaluator.limits())?;
    given.objects.retain(|object| FORMATS.is_configuration(object.group(), object.kind()));
    ensure!(paths.is_empty() || !given.objects.is_empty(), "found no policy in the files");
    offline::set_namespace(&mut given, query.home());
    let tenants = given.objects.iter().filter(|object| object.group() == GROUP).filter_map(Manifest::namespace);
    // No namespace stands for all.
    let home = if paths.is_empty() { query.namespace } else { Some(query.home()) };
    let namespaces = tenants.chain(home).unique().map(str::to_owned).collect();

    let directory = tempfile::tempdir().context("cannot make a temporary directory")?;
    let forbidden = export_configuration(query.cluster.clone(), evaluator, directory.path(), namespaces).await?;
    let message = "the results may differ from audit's, which applies what you may not read";
    gaps.add_all(Reason::Forbidden, message, forbidden);
    let exported = witgate_manifest::read(&[directory.path()], &FORMATS, &sandbox.limits()?)?;
    let mut files: Manifests = [exported, given].into_iter().collect();
    let export = Export::take(&mut files)?;
    let evaluator = sandbox.evaluator_with(export.as_ref().map_or(&[], Export::limits))?;
    let settings = ClusterSettings::new(&files.objects, export)?;
    let offline = Offline::load(&evaluator, files, FormatOptions::default(), Purpose::Audit, settings).await?;
    Ok((evaluator, offline))
}

/// The policies that the files hold, or whose code they hold. Without files, all.
fn given_policies(offline: &Offline) -> HashSet<Id> {
    let given: HashSet<_> = offline.given().iter().map(|object| object.value.address()).collect();
    let policies =
        offline.policies.policies().filter(|loaded| loaded.policy().rule().is_none()).map(|loaded| loaded.id());
    let is_given =
        |id: &&Id| [&offline.manifests, &offline.code].iter().any(|all| given.contains(&all[*id].value.address()));
    policies.filter(|id| given.is_empty() || is_given(id)).cloned().collect()
}
