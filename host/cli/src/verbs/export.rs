//! `witgate export`: writes what a cluster's verdicts follow from as files, for `test` and `serve`.

mod data;
mod directory;
mod formats;
mod installation;
mod policies;
mod reader;
mod unloaded;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, ensure};
use data::Needs;
use directory::Directory;
use reader::Reader;
use witgate_cluster::{Cluster, ConnectOptions, names};
use witgate_evaluate::Evaluator;

use crate::{
    offline::Index,
    options::SandboxOptions,
    terminal::{self, Progress},
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate export exported/                  # all that you may read
  witgate export exported/ -n team-a        # what judges one namespace
  helm template web charts/web -n team-a | witgate test -f exported/ -n team-a")]
pub(crate) struct Args {
    /// Where to write. An earlier export there is replaced, and every other file is kept
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Of tenants' policies and objects, only this namespace's; may be repeated [default: all, or failing the right the context's]
    #[arg(short, long = "namespace", value_name = "NAME")]
    namespaces: Vec<String>,
    /// Also the objects of this kind, as Kind or Kind.group, for lookups that work out their kind; may be repeated
    #[arg(long, value_name = "KIND")]
    include: Vec<String>,
    /// As --include, and in spite of -n those of every namespace, for policies that compare them; may be repeated
    #[arg(long, value_name = "KIND")]
    everywhere: Vec<String>,
    /// Write the values of the Secrets that policies read, which are otherwise left empty
    #[arg(long)]
    secret_values: bool,
    #[command(flatten)]
    connect: ConnectOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

/// One export under way.
struct Exporter {
    reader: Reader,
    evaluator: Evaluator,
    directory: Directory,
    index: Index,
    needs: Needs,
    /// What the caller may not read, each as it is named in a sentence.
    forbidden: Vec<String>,
    policies: usize,
    objects: usize,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.namespaces.iter().try_for_each(|name| {
        ensure!(names::is_label(name), "{name:?} cannot name a namespace");
        Ok(())
    })?;
    let (evaluator, cluster) = (args.sandbox.evaluator()?, Cluster::connect(&args.connect).await?);
    let connecting = Progress::new("Discovering the cluster's kinds", None);
    let reader = Reader::new(cluster).await?;
    drop(connecting);
    let mut needs = Needs::default();
    for (flag, kinds, everywhere) in [("include", &args.include, false), ("everywhere", &args.everywhere, true)] {
        for kind in kinds {
            needs.ask(reader.named(kind).with_context(|| format!("--{flag} {kind}"))?, everywhere);
        }
    }
    let place = args.directory.display();
    let directory =
        Directory::open(&args.directory, evaluator.limits()).with_context(|| format!("cannot export to {place}"))?;
    let mut index = Index { namespaces: args.namespaces, ..Index::default() };
    index.namespaces.sort();
    index.namespaces.dedup();
    index.left_out.extend(reader.unavailable.iter().map(|(group, cause)| format!("the kinds of {group}: {cause}")));

    let mut exporter =
        Exporter { reader, evaluator, directory, index, needs, forbidden: Vec::new(), policies: 0, objects: 0 };
    let options = exporter.installation().await?;
    exporter.own_kinds().await?;
    for format in options.all() {
        exporter.kinds_of(&*format).await?;
    }
    exporter.data(args.secret_values).await?;

    let Exporter { directory, mut index, forbidden, policies, objects, .. } = exporter;
    if !forbidden.is_empty() {
        index.left_out.insert(0, format!("what the exporting user may not read: {}", forbidden.join(", ")));
    }
    index.left_out.iter().for_each(|gap| terminal::warn(format_args!("left out: {gap}")));
    let modules = directory.modules();
    directory.commit(index).with_context(|| format!("cannot export to {place}"))?;
    if policies == 0 {
        terminal::warn("found no policy to export");
    }
    terminal::note(format_args!(
        "Exported to {place}: policies {policies}, modules {modules}, other objects {objects}."
    ));
    Ok(ExitCode::SUCCESS)
}
