//! `witgate expand`: prints the objects that ExpansionTemplates make of workloads, as the mutators leave them.

use std::{
    cmp::Reverse,
    fs::File,
    io::{BufWriter, Write},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, ensure};
use witgate_evaluate::Finding;
use witgate_manifest::{Error, Manifest};
use witgate_semantics::Packed;

use crate::{
    formats::FormatOptions,
    offline::{self, ApiServer, ClusterSettings, Offline, Purpose, Simulation},
    options::SandboxOptions,
    output::{Output, print, write_json, write_yaml_stream},
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate expand -n deployment.yaml -n expansion.yaml
  witgate expand -n manifests/ -f json -o pods.json")]
pub(crate) struct Args {
    /// A file or directory with ExpansionTemplates, mutators and objects. May be repeated. Piped input is also read
    #[arg(short = 'n', long = "filename", value_name = "PATH")]
    filenames: Vec<PathBuf>,
    /// The output format. As in gator, this command uses -f for the format and -n for files
    #[arg(short, long, ignore_case = true, default_value = "yaml", value_parser = Output::among(["json", "yaml"]))]
    format: Output,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    outputfile: Option<PathBuf>,
    /// The namespace for objects that have none
    #[arg(long, default_value = "default")]
    namespace: String,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let evaluator = args.sandbox.evaluator()?;
    let files = offline::read_into(&args.namespace, args.filenames, evaluator.limits())?;
    let offline =
        Offline::load(&evaluator, files, FormatOptions::default(), Purpose::Check, ClusterSettings::default()).await?;
    let expands = offline.policies.policies().any(|policy| policy.policy().expansion().is_some());
    ensure!(expands, "found no ExpansionTemplate among the files");

    let changing = offline.policies.policies().filter(|policy| policy.mutates() || policy.policy().rule().is_some());
    let policies = Arc::new(offline.policies.with_only(changing.cloned()));
    let simulation = Simulation::of_gator(Some(&args.namespace)).without_workloads();
    let server = Arc::new(ApiServer::new(&evaluator, policies, offline.store.clone(), simulation));
    let jobs = offline.objects.iter().map(|parent| children(server.clone(), parent.clone()));
    let mut children = offline::in_parallel(jobs).await?.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
    children.sort_by_cached_key(|child| Reverse([child.name(), child.api_version(), child.kind()].concat()));

    let write = |mut out: &mut dyn Write| match args.format {
        Output::Json => children.iter().try_for_each(|child| write_json(&mut out, child)),
        _ => write_yaml_stream(&mut out, &children),
    };
    let Some(path) = &args.outputfile else { return print(|out| write(out)) };
    let to_file = File::create(path).map(BufWriter::new).and_then(|mut out| write(&mut out).and_then(|()| out.flush()));
    to_file.with_context(|| format!("cannot write {}", path.display()))
}

async fn children(server: Arc<ApiServer>, parent: Manifest) -> Result<Vec<Packed>, Error> {
    let expanded = server.expand(&parent).await?;
    let describe = |finding: &Finding| format!("{}: {}", finding.policy.id(), finding.messages().collect::<String>());
    match expanded.findings.iter().find(|finding| finding.error.is_some()) {
        Some(failed) => Err(parent.site.error("", describe(failed))),
        None => Ok(expanded.children.into_iter().map(|child| child.object.into()).collect()),
    }
}
