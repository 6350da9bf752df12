//! `witgate test`: judges the objects in files by the policies in them.

mod coverage;
mod near_misses;
mod output;
mod trial;

use std::{path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::ensure;
use output::{Output, Violation};
use trial::{Report, Trial};
use witgate_api::GROUP;
use witgate_manifest::{Manifest, Manifests};

use crate::{
    offline::{self, ApiServer, EngineFlags, Export, Installed, Offline, Simulation},
    options::SandboxOptions,
    reports,
    terminal::{self, Progress},
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate test -f policies/ -f pod.yaml
  helm template web charts/web -n team-a | witgate test -f exported/ -n team-a
  witgate test -f exported/ -f manifests/ -o sarif > witgate.sarif")]
pub(crate) struct Args {
    /// A file or directory of policies and objects. Repeat it for more. Piped input is read too
    #[arg(short, long = "filename", value_name = "PATH")]
    filenames: Vec<PathBuf>,
    /// Print the results as data, and not as a line each
    #[arg(short, long, ignore_case = true)]
    output: Option<Output>,
    /// The namespace of the objects that name none [default: that of an export of one namespace, or default]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Judge each object as a cluster would on its creation. An export among the files implies this
    #[arg(long)]
    as_cluster: bool,
    /// Who creates the objects; implies --as-cluster [default: witgate:test]
    #[arg(long = "as", value_name = "USER")]
    user: Option<String>,
    /// A group of that user; implies --as-cluster. Repeat it for more
    #[arg(long = "as-group", value_name = "GROUP")]
    groups: Vec<String>,
    /// Do not judge the Pods and other objects that workloads lead to, but for those of ExpansionTemplates
    #[arg(long)]
    no_expand: bool,
    /// The directory of the chart that Helm has piped in, for the paths in results
    #[arg(long, value_name = "DIR")]
    chart: Option<PathBuf>,
    /// Leave out the results that only warn or record
    #[arg(long)]
    deny_only: bool,
    /// Add to each result what the policies were given, looked up and printed
    #[arg(short, long)]
    trace: bool,
    /// With JSON or YAML, add how long each object took
    #[arg(long)]
    stats: bool,
    /// Show on standard error what the policies print and patch
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    engines: EngineFlags,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let form = args.output.and_then(Output::form);
    reports::annotating(form, test(args).await)
}

async fn test(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(chart) = &args.chart {
        ensure!(chart.is_dir(), "--chart {}: there is no such directory", chart.display());
    }
    let limits = args.sandbox.limits()?;
    let trial = Arc::new(prepare(offline::read(args.filenames.clone(), &limits)?, args).await?);
    let reports = judge(&trial).await?;
    reports.iter().flat_map(|report| &report.notes).for_each(terminal::note);
    offline::print(|out| output::write(out, &trial.args, &reports, &limits))?;
    let denies = reports.iter().flat_map(|report| &report.violations).any(Violation::denies);
    // Freeing every object one by one takes time, and the process is about to end.
    std::mem::forget((trial, reports));
    Ok(ExitCode::from(u8::from(denies)))
}

async fn prepare(mut files: Manifests, args: Args) -> anyhow::Result<Trial> {
    let mut export = Export::take(&mut files)?;
    let home = args.namespace.as_deref().or(export.as_ref().and_then(Export::home)).unwrap_or("default").to_owned();
    ensure!(witgate_semantics::names::is_label(&home), "{home:?} cannot name a namespace");
    let as_cluster = args.as_cluster || export.is_some() || args.user.is_some() || !args.groups.is_empty();
    if as_cluster || home != "default" {
        offline::place(&mut files, &home);
    }
    let idle = export.as_mut().map_or(0, |export| coverage::focus(export, &mut files));
    let evaluator = args.sandbox.clone().with_defaults(export.iter().flat_map(Export::limits)).evaluator()?;
    let installed = as_cluster.then(|| Installed::new(&files.objects, export)).transpose()?;
    let offline = match &installed {
        Some(installed) => {
            offline::check_as_applied(&files.objects, installed.exported(), evaluator.limits())?;
            Offline::load_installed(&evaluator, files, args.engines.into(), installed).await?
        }
        None => Offline::load(&evaluator, files, args.engines.into()).await?,
    };
    ensure!(
        idle > 0 || offline.policies.policies().next().is_some(),
        "found no policy; give -f a WasmPolicy, a ClusterWasmPolicy, or a ConstraintTemplate with its Constraint"
    );
    coverage::check(&offline, installed.as_ref())?;
    near_misses::warn_of_idle_tenants(&offline, &home);
    near_misses::warn_of_misspelt_kinds(&offline);
    let conventions = match as_cluster {
        true => Simulation::of_cluster(&home, args.user.as_deref().unwrap_or("witgate:test"), &args.groups),
        false => Simulation::of_gator(Some(&home)),
    };
    let conventions = if args.no_expand { conventions.without_workloads() } else { conventions };
    let server = ApiServer::new(&evaluator, offline.policies.clone(), offline.store.clone(), conventions);
    Ok(Trial { args, offline, installed, evaluator, server })
}

/// The reports, in the order of the objects.
async fn judge(trial: &Arc<Trial>) -> anyhow::Result<Vec<Report>> {
    let subjects = subjects(trial);
    let progress = Progress::new("Judging", Some(subjects.len()));
    let job = |object: &Manifest| progress.clone().step(trial.clone().report(object.clone()));
    if trial.offline.reads_inventory() && subjects.iter().any(|object| trial.joins_inventory(object)) {
        // Each object sees those that were installed before it.
        let mut reports = Vec::new();
        for object in subjects {
            reports.push(job(object).await?);
        }
        return Ok(reports);
    }
    Ok(offline::in_parallel(subjects.into_iter().map(job)).await?.into_iter().collect::<Result<_, _>>()?)
}

/// As in a cluster, witgate's own kinds are judged only where a policy names their group.
fn subjects(Trial { offline, installed, .. }: &Trial) -> Vec<&Manifest> {
    let mut selectors = offline.policies.policies().flat_map(|policy| &policy.policy().matches.kinds);
    let own_too = selectors.any(|selector| selector.api_groups.iter().any(|group| group == GROUP));
    let given = &offline.objects[installed.as_ref().map_or(0, Installed::exported)..];
    given.iter().filter(|object| own_too || object.group() != GROUP).collect()
}
