//! `witgate replay`: runs a recorded decision again on this machine.

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::{Context, bail};
use serde_json::json;
use witgate_api::model::Source;
use witgate_cluster::Cluster;
use witgate_controller::admission::decisions::{Decision, Outcome, Replay};
use witgate_evaluate::{Code, Evaluator};
use witgate_modules::Store;

use super::{
    decisions::{DecisionSource, write_details},
    inspect::warn_of_other_library,
};
use crate::{
    options::SandboxOptions,
    output::{Output, Stdout},
    project::{self, SourceFlags},
    terminal::printable,
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate replay 3f9c2a7d41e0 -n team-a
  witgate replay 3f9c2a7d41e0 -n team-a --module fixed.wasm")]
pub(crate) struct Args {
    /// The ID of a decision, as `witgate decisions` shows it
    id: String,
    /// Run this component, project or source file instead of the code that made the decision
    #[arg(long, value_name = "PATH")]
    module: Option<PathBuf>,
    /// The output format. JSON also includes the request and the lookups
    #[arg(short, long, default_value = "text", value_parser = Output::among(["text", "json"]))]
    output: Output,
    #[command(flatten)]
    source: DecisionSource,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (cluster, answer) = args.source.fetch(&args.id).await?;
    let Some(recorded) = answer.decisions.first() else {
        bail!("there is no decision {:?}; `witgate decisions` lists those that are still kept", args.id);
    };
    let Some(replay) = &recorded.replay else {
        bail!("the decision {} cannot be replayed: {}", recorded.id, why_not_replayable(recorded));
    };
    let evaluator = args.sandbox.evaluator_with(&answer.limits)?;
    let code = code(&args, &cluster, &evaluator, replay).await?;
    if let Some(name) = replay.policy().source.library().filter(|_| args.module.is_none()) {
        warn_of_other_library(name, &recorded.digest);
    }
    let replayed = replay.run(&recorded.id, &evaluator, code).await?;

    let is_same = verdict(replayed.as_ref()) == verdict(Some(recorded));
    let mut out = Stdout::lock();
    if args.output == Output::Json {
        writeln!(out, "{:#}", json!({"same": is_same, "recorded": recorded, "replayed": replayed}))?;
    } else {
        writeln!(out, "{}  {} on {}", recorded.id, recorded.policy, printable(&recorded.request()))?;
        for (when, decision) in [("recorded", Some(recorded)), ("replayed", replayed.as_ref())] {
            writeln!(out, "{when}: {}", decision.map_or(Outcome::Allowed, |decision| decision.outcome).name())?;
            if let Some(decision) = decision {
                write_details(&mut out, decision)?;
            }
        }
        writeln!(out, "{}", if is_same { "The verdict is the same." } else { "The verdict differs." })?;
    }
    Ok(ExitCode::from(u8::from(!is_same)))
}

async fn code(args: &Args, cluster: &Cluster, evaluator: &Evaluator, replay: &Replay) -> anyhow::Result<Code> {
    let owner = replay.policy().id.owner();
    let bytes = match (&args.module, replay.module(), &replay.policy().source) {
        (Some(path), ..) => project::read(path, SourceFlags::default(), evaluator).await?,
        (None, Some(revision), _) => {
            let fetched = Store::new(cluster.client(), owner.clone()).fetch(revision, evaluator.limits()).await;
            fetched.with_context(|| format!("cannot fetch {}; pass that build with --module", revision.digest))?
        }
        (None, None, Source::Inline(program)) => return Ok(Code::Inline(program.clone())),
        (None, None, Source::Library(name)) => {
            return Ok(Code::Component(evaluator.library_module(&owner, name).await?));
        }
        (None, None, _) => bail!("the record does not hold the policy's code; pass it with --module"),
    };
    Ok(Code::Component(evaluator.compile(&owner, bytes).await?))
}

/// What the guest said, whatever a waiver made of it.
fn verdict(decision: Option<&Decision>) -> (&[String], Option<&str>, &[String]) {
    decision.map_or((&[], None, &[]), |decision| (&decision.messages, decision.failure.as_deref(), &decision.patch))
}

fn why_not_replayable(decision: &Decision) -> &str {
    match &decision.withheld {
        Some(why) => why,
        None if decision.digest.is_empty() => "no code ran, since the policy was not loaded or no policy was asked",
        None if decision.policy.namespace.is_none() => {
            "a cluster policy's input is kept only in witgate's namespace, only while there is room, and not if it is \
             large or uses data.inventory"
        }
        None => "its input was too large to keep, or has made room for newer ones",
    }
}
