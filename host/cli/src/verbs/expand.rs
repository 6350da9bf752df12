//! `witgate expand`: prints the objects that ExpansionTemplates make of workloads, as the mutators leave them.

use std::{cmp::Reverse, fs, io::Write, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, ensure};
use serde_json::Value;
use witgate_api::model::Rule;
use witgate_evaluate::Finding;
use witgate_manifest::{Error, Manifest};

use crate::{
    formats::FormatOptions,
    offline::{self, ApiServer, Format, Offline, Simulation},
    options::SandboxOptions,
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate expand -n deployment.yaml -n expansion.yaml
  witgate expand -n manifests/ -f json -o pods.json")]
pub(crate) struct Args {
    /// A file or directory of ExpansionTemplates, mutators and objects. Repeat it for more. Piped input is read too
    #[arg(short = 'n', long = "filename", value_name = "PATH")]
    filenames: Vec<PathBuf>,
    /// The form of the output. As in gator, -f is not the file here
    #[arg(short, long, ignore_case = true, default_value = "yaml")]
    format: Format,
    /// Write to this file, and not to standard output
    #[arg(short, long, value_name = "FILE")]
    outputfile: Option<PathBuf>,
    /// The namespace of the objects that name none
    #[arg(long, default_value = "default")]
    namespace: String,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let evaluator = args.sandbox.evaluator()?;
    let files = offline::read_into(&args.namespace, args.filenames, evaluator.limits())?;
    let offline = Offline::load(&evaluator, files, FormatOptions::default()).await?;
    let expands = offline.policies.policies().any(|policy| matches!(policy.policy().rule(), Some(Rule::Expansion(_))));
    ensure!(expands, "found no ExpansionTemplate among the files");

    let changing = offline.policies.policies().filter(|policy| policy.mutates() || policy.policy().rule().is_some());
    let policies = Arc::new(offline.policies.with_only(changing.cloned()));
    let conventions = Simulation::of_gator(Some(&args.namespace)).without_workloads();
    let server = Arc::new(ApiServer::new(&evaluator, policies, offline.store.clone(), conventions));
    let jobs = offline.objects.iter().map(|parent| children(server.clone(), parent.clone()));
    let mut children = offline::in_parallel(jobs).await?.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
    let key = |child: &Value| {
        [&child["metadata"]["name"], &child["apiVersion"], &child["kind"]]
            .map(|part| part.as_str().unwrap_or_default())
            .concat()
    };
    children.sort_by_cached_key(|child| Reverse(key(child)));

    let mut text = Vec::new();
    match args.format {
        Format::Yaml => text.extend(witgate_manifest::to_yaml_stream(&children).bytes()),
        Format::Json => children.iter().try_for_each(|child| offline::write_json(&mut text, child))?,
    }
    match args.outputfile {
        Some(path) => fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?,
        None => offline::print(|out| out.write_all(&text))?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn children(server: Arc<ApiServer>, parent: Manifest) -> Result<Vec<Value>, Error> {
    let expanded = server.expand(&parent).await?;
    let describe = |finding: &Finding| format!("{}: {}", finding.policy.id(), finding.messages().collect::<String>());
    match expanded.findings.iter().find(|finding| finding.error.is_some()) {
        Some(failed) => Err(parent.site.error("", describe(failed))),
        None => Ok(expanded.children.into_iter().map(|child| child.object).collect()),
    }
}
