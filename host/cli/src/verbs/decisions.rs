//! `witgate decisions`: what a namespace's policies recently denied, warned of and logged.

use std::io::{self, Write};

use anyhow::Context;
use witgate_cluster::{Cluster, ConnectOptions};
use witgate_controller::admission::decisions::{self, Answer, Decision};

use crate::{
    output::{Output, Stdout},
    terminal::{self, printable},
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate decisions -n team-a
  witgate decisions -n team-a --policy pinned-images -o json
  witgate decisions -n witgate-system      # decisions of cluster policies")]
pub(crate) struct Args {
    /// Show only the decisions of this policy
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    /// The output format
    #[arg(short, long, default_value = "text", value_parser = Output::among(["text", "json"]))]
    output: Output,
    #[command(flatten)]
    source: DecisionSource,
}

/// Which cluster and namespace to read the decisions of.
#[derive(clap::Args)]
pub(super) struct DecisionSource {
    /// The namespace. For cluster policies, use witgate's namespace [default: the kubeconfig context's]
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    connect: ConnectOptions,
}

impl DecisionSource {
    /// Gets the namespace's decisions, or only the decision `id`.
    pub(super) async fn fetch(&self, id: Option<&str>) -> anyhow::Result<(Cluster, Answer)> {
        let cluster = Cluster::connect(&self.connect).await?;
        let namespace = self.namespace.as_deref().unwrap_or(cluster.default_namespace());
        let answer = decisions::ask(cluster.client(), namespace, id).await;
        let answer = answer.with_context(|| format!("cannot read the decisions of the namespace {namespace}"))?;
        for replica in &answer.unreachable {
            terminal::warn(format_args!("the replica {replica} did not answer, so its decisions are missing"));
        }
        Ok((cluster, answer))
    }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let (_cluster, Answer { mut decisions, .. }) = args.source.fetch(None).await?;
    decisions.retain(|decision| args.policy.as_ref().is_none_or(|name| decision.policy.name == *name));
    let mut out = Stdout::lock();
    match args.output {
        Output::Json => writeln!(out, "{}", serde_json::to_string_pretty(&decisions)?)?,
        _ if decisions.is_empty() => terminal::note("No recent denials, warnings or log lines."),
        _ => {
            for decision in &decisions {
                let Decision { id, time, outcome, policy, user, .. } = decision;
                let request = printable(&format!("{} by {user}", decision.request()));
                writeln!(out, "{id}  {time:.0}  {:7}  {policy}  {request}", outcome.name())?;
                write_details(&mut out, decision)?;
            }
        }
    }
    Ok(())
}

pub(super) fn write_details(out: &mut impl Write, decision: &Decision) -> io::Result<()> {
    let log = decision.log.lines().map(|line| format!("log: {line}"));
    decision.lines().chain(log).try_for_each(|line| writeln!(out, "    {}", printable(&line)))
}
