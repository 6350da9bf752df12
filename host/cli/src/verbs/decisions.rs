//! `witgate decisions`: what policies recently denied, warned of, patched and logged.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::Context;
use witgate_cluster::{Cluster, ConnectOptions};
use witgate_controller::admission::decisions::{Answer, AskError, Decision, Outcome, PolicyName, Query, Selection};

use super::status::installed_in;
use crate::{
    options::shutdown_signal,
    output::{Output, Stdout, print},
    terminal::{self, printable},
};

const FOLLOW_PERIOD: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate decisions -n team-a
  witgate decisions -n team-a --policy pinned-images -o json
  witgate decisions -n witgate-system      # decisions of cluster policies
  witgate decisions -A --outcome denied --follow")]
pub(crate) struct Args {
    /// Show the decisions of all policies in all namespaces. This needs the right to ask in witgate's namespace
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Show only the decisions of this policy
    #[arg(long, value_name = "[KIND/]NAME")]
    policy: Option<PolicyName>,
    /// Show only the decisions with this outcome. May be repeated, or be a list such as denied,warned
    #[arg(long = "outcome", value_name = "OUTCOME", value_delimiter = ',')]
    outcomes: Vec<Outcome>,
    /// Go on to print new decisions until interrupted. With -o json, each decision is one line
    #[arg(short, long)]
    follow: bool,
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
    /// Gets the decision `id`, with what replays it.
    pub(super) async fn fetch(&self, id: &str) -> anyhow::Result<(Cluster, Answer)> {
        let cluster = Cluster::connect(&self.connect).await?;
        let namespace = self.namespace_in(&cluster);
        let answer = ask(&cluster, namespace, async |query| query.get(id).await).await;
        let answer = answer.with_context(|| format!("cannot read the decisions of the namespace {namespace}"))?;
        answer.unreachable.iter().for_each(warn_of_silence);
        Ok((cluster, answer))
    }

    fn namespace_in<'a>(&'a self, cluster: &'a Cluster) -> &'a str {
        self.namespace.as_deref().unwrap_or(cluster.default_namespace())
    }
}

/// Asks `questions` in `namespace`, and leaves nothing behind there.
pub(super) async fn ask<T, E: From<AskError>>(
    cluster: &Cluster,
    namespace: &str,
    questions: impl AsyncFnOnce(&mut Query) -> Result<T, E>,
) -> Result<T, E> {
    let mut query = Query::new(cluster.client(), namespace)?;
    let result = questions(&mut query).await;
    query.close().await;
    result
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let Args { all_namespaces, policy, outcomes, follow, output, source } = args;
    let cluster = Cluster::connect(&source.connect).await?;
    let (namespace, scope) = match source.namespace_in(&cluster) {
        _ if all_namespaces => (installed_in(&cluster.client()).await, "all namespaces".to_owned()),
        namespace => (namespace.to_owned(), format!("the namespace {namespace}")),
    };
    let unreadable = || format!("cannot read the decisions of {scope}");
    let of_policy = policy.as_ref().map(|name| format!(" of a policy named {name}")).unwrap_or_default();
    let selection = Selection { all_namespaces, policy, outcomes, follow, ..Selection::default() };
    if follow {
        let interrupted = shutdown_signal()?;
        let until_interrupted = async |query: &mut Query| {
            tokio::select! {
                result = keep_printing(query, selection, output) => result,
                () = interrupted => Ok(()),
            }
        };
        return ask(&cluster, &namespace, until_interrupted).await.with_context(unreadable);
    }
    let answer = ask(&cluster, &namespace, async |query| query.list(selection).await).await;
    let Answer { decisions, unreachable, .. } = answer.with_context(unreadable)?;
    unreachable.iter().for_each(warn_of_silence);
    if decisions.is_empty() && output == Output::Text {
        terminal::note(format_args!("No recent denials, warnings, patches or log lines{of_policy}."));
    }
    print(|out| match output {
        Output::Json => writeln!(out, "{}", serde_json::to_string_pretty(&decisions)?),
        _ => decisions.iter().try_for_each(|decision| write_text(out, decision)),
    })
}

/// Ends when the output is closed, or on a failure that will not pass.
async fn keep_printing(query: &mut Query, mut selection: Selection, output: Output) -> anyhow::Result<()> {
    let (mut silent, mut is_cut_off) = (Vec::new(), false);
    loop {
        let answer = match query.next(&mut selection).await {
            Ok(answer) => answer,
            Err(error) if error.is_transient() && !selection.after.is_empty() => {
                if !std::mem::replace(&mut is_cut_off, true) {
                    terminal::warn(format_args!("{error}; trying again"));
                }
                tokio::time::sleep(FOLLOW_PERIOD).await;
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        answer.unreachable.iter().filter(|replica| !silent.contains(*replica)).for_each(warn_of_silence);
        for (replica, time) in &answer.restarted {
            terminal::warn(format_args!(
                "the replica {replica} has restarted; if it decided anything between {time:.0} and its end, that is \
                 only in its log"
            ));
        }
        if answer.has_gap {
            terminal::warn("decisions came faster than they were read, so some may be missing");
        }
        let written = answer.decisions.iter().try_for_each(|decision| match output {
            Output::Json => writeln!(Stdout::lock(), "{}", serde_json::to_string(decision)?),
            _ => write_text(&mut Stdout::lock(), decision),
        });
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            written => written?,
        }
        (silent, is_cut_off) = (answer.unreachable, false);
        if !answer.has_more {
            tokio::time::sleep(FOLLOW_PERIOD).await;
        }
    }
}

fn warn_of_silence(replica: impl std::fmt::Display) {
    terminal::warn(format_args!("the replica {replica} did not answer, so its decisions are missing"));
}

fn write_text(out: &mut impl Write, decision: &Decision) -> io::Result<()> {
    let Decision { id, time, outcome, policy, user, .. } = decision;
    let request = printable(&format!("{} by {user}", decision.request()));
    writeln!(out, "{id}  {time:.0}  {:7}  {policy}  {request}", outcome.name())?;
    write_details(out, decision)
}

pub(super) fn write_details(out: &mut impl Write, decision: &Decision) -> io::Result<()> {
    let log = decision.log.lines().map(|line| format!("log: {line}"));
    decision.lines().chain(log).try_for_each(|line| writeln!(out, "    {}", printable(&line)))
}
