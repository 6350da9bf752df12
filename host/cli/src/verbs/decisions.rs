//! `witgate decisions`: what a namespace's policies recently denied, warned of and logged.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Context;
use witgate_cluster::{Cluster, ConnectOptions};
use witgate_controller::admission::decisions::{self, Answer, Decision};

use crate::terminal::{self, printable};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate decisions -n team-a
  witgate decisions -n team-a --policy pinned-images -o json
  witgate decisions -n witgate-system      # those of cluster policies")]
pub(crate) struct Args {
    /// Only those of the policy with this name
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    #[command(flatten)]
    origin: Origin,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
}

/// Whose record to read.
#[derive(clap::Args)]
pub(super) struct Origin {
    /// The namespace, or for cluster policies witgate's own [default: the context's]
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    connect: ConnectOptions,
}

impl Origin {
    pub(super) async fn connect(&self) -> anyhow::Result<Cluster> {
        Ok(Cluster::connect(&self.connect).await?)
    }

    pub(super) async fn ask(&self, cluster: &Cluster, id: Option<&str>) -> anyhow::Result<Answer> {
        let namespace = self.namespace.as_deref().unwrap_or(cluster.default_namespace());
        let answer = decisions::ask(cluster.client(), namespace, id).await;
        let answer = answer.with_context(|| format!("cannot read the decisions of the namespace {namespace}"))?;
        for replica in &answer.unreachable {
            terminal::warn(format_args!("the replica {replica} did not answer, so its decisions are missing"));
        }
        Ok(answer)
    }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut decisions = args.origin.ask(&args.origin.connect().await?, None).await?.decisions;
    decisions.retain(|decision| args.policy.as_ref().is_none_or(|name| decision.policy.name == *name));
    let mut out = terminal::Stdout::lock();
    match args.output {
        Format::Json => writeln!(out, "{}", serde_json::to_string_pretty(&decisions)?)?,
        Format::Text if decisions.is_empty() => crate::terminal::note("No recent denials, warnings or log lines."),
        Format::Text => {
            for decision in &decisions {
                let Decision { id, time, outcome, policy, user, .. } = decision;
                let request = printable(&format!("{} by {user}", decision.request()));
                writeln!(out, "{id}  {time:.0}  {:7}  {policy}  {request}", outcome.name())?;
                write_details(&mut out, decision)?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub(super) fn write_details(out: &mut impl Write, decision: &Decision) -> io::Result<()> {
    let log = decision.log.lines().map(|line| format!("log: {line}"));
    decision.lines().chain(log).try_for_each(|line| writeln!(out, "    {}", printable(&line)))
}
