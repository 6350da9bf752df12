//! `witgate report`: who breaks which policy.
//!
//! Results come from the `stored` Reports, or from a `preview` on this machine. Whatever may be missing from them
//! becomes one of the `gaps`, which every output shows. So an incomplete answer never reads as a clean one.

mod gaps;
mod list;
mod page;
mod policies;
mod preview;
mod stored;
mod summary;
mod table;
mod workloads;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{bail, ensure};
use gaps::Gaps;
use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use summary::{Scope, Summary};
use witgate_api::model::Id;
use witgate_cluster::{Cluster, ConnectOptions, explain};
use witgate_controller::admission::decisions::PolicyName;

use crate::{
    options::{ImageOptions, SandboxOptions, check_namespace_name},
    output::{Output, print, write_json},
    terminal::{self, Progress, printable},
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate report -A                                 # by policy, namespace and workload
  witgate report -A --policy pinned-images          # who would this policy break?
  witgate report -A --policy pinned-images --local  # the same, with workloads that have no Pods now
  witgate report -A -f new-policy.yaml              # the same, before you apply it
  witgate report -n team-a --workload web --by object
  witgate report -A -o html > report.html")]
pub(crate) struct Args {
    /// The namespace to show [default: the kubeconfig context's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Show all namespaces, and cluster-scoped objects
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Show only this policy's results
    #[arg(long, value_name = "[KIND/]NAME")]
    policy: Option<PolicyName>,
    /// Show only the results of this top-level workload and its objects
    #[arg(long, value_name = "[KIND/]NAME")]
    workload: Option<String>,
    /// Check the cluster's objects against the policies in this file or directory. Use - for standard input
    #[arg(short, long = "filename", value_name = "PATH")]
    filenames: Vec<PathBuf>,
    /// Check the cluster's objects against its applied policies on this machine, as -f does. Unlike audit, that also
    /// checks workloads that have no Pods now
    #[arg(long, conflicts_with = "filenames")]
    local: bool,
    /// In a table or CSV, list every row of one level [default: the first rows of three levels; in CSV, object]
    #[arg(long, value_name = "LEVEL")]
    by: Option<Level>,
    /// The output format. html is one page that needs no other file
    #[arg(short, long, default_value = "table", value_parser = Output::among(["table", "json", "csv", "html"]))]
    output: Output,
    /// Exit with 1 if there is a violation, or if the report is incomplete
    #[arg(long)]
    exit_code: bool,
    #[command(flatten)]
    images: ImageOptions,
    #[command(flatten)]
    connect: ConnectOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Level {
    Policy,
    Namespace,
    Workload,
    Object,
}

/// What is asked, and of whom.
struct Query<'a> {
    cluster: &'a Cluster,
    /// None stands for the whole cluster.
    namespace: Option<&'a str>,
    policy: Option<&'a PolicyName>,
}

impl Query<'_> {
    fn includes(&self, policy: &Id) -> bool {
        self.policy.is_none_or(|named| named.is(policy))
    }

    /// The namespace in which the caller is most likely to have rights.
    fn home(&self) -> &str {
        self.namespace.unwrap_or(self.cluster.default_namespace())
    }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let has_levels = matches!(args.output, Output::Table | Output::Csv);
    ensure!(has_levels || args.by.is_none(), "--by is for tables and CSV; this format holds every level");
    let cluster = Cluster::connect(&args.connect).await?;
    let chosen = args.namespace.as_deref().unwrap_or(cluster.default_namespace());
    check_namespace_name(chosen)?;
    let namespace = (!args.all_namespaces).then_some(chosen);
    if let Some(name) = namespace {
        check_exists(&cluster, name).await?;
    }
    let (query, mut gaps) = (Query { cluster: &cluster, namespace, policy: args.policy.as_ref() }, Gaps::default());
    let from_files = !args.filenames.is_empty();
    let local = args.local || from_files;
    let results = if local {
        preview::check(&query, &args.filenames, &args.images, &args.sandbox, &mut gaps).await?
    } else {
        let _progress = Progress::new("Reading the Reports", None);
        stored::read(&query, &mut gaps).await?
    };
    let mut entries = workloads::assign(&query, results, &mut gaps).await;
    if local {
        workloads::drop_needless_implied(&mut entries);
    }
    if let Some(named) = &args.workload {
        workloads::keep_only(&query, named, &mut entries, &mut gaps).await?;
    }
    gaps.add_from(&entries);
    let (policy, workload) =
        (args.policy.as_ref().map(|named| printable(&named.to_string())), args.workload.as_deref().map(printable));
    let scope = Scope { namespace, policy, workload, from_files, local };
    let summary = Summary::new(scope, gaps, &entries);
    print(|out| match args.output {
        Output::Json => write_json(out, &summary),
        Output::Csv => table::write_csv(out, &summary, args.by.unwrap_or(Level::Object)),
        Output::Html => page::write(out, &summary),
        _ => table::write_text(out, &summary, args.by),
    })?;
    if args.output != Output::Table {
        summary.gaps.iter().for_each(|gap| terminal::warn(format_args!("incomplete: {}", printable(&gap.message))));
    }
    Ok(ExitCode::from(u8::from(args.exit_code && (!summary.complete || summary.total.counts.violations > 0))))
}

/// A misspelt namespace has no Reports, and would look clean.
async fn check_exists(cluster: &Cluster, name: &str) -> anyhow::Result<()> {
    match Api::<Namespace>::all(cluster.client()).get_metadata_opt(name).await {
        Ok(None) => bail!("the cluster has no namespace {name}"),
        Err(error) if !list::is_forbidden(&error) => bail!("cannot read the namespace {name}: {}", explain(&error)),
        _ => Ok(()),
    }
}
