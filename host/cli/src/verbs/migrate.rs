//! `witgate migrate`: checks for leaving another product.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::anyhow;
use witgate_api::format::Role;
use witgate_cluster::{Cluster, ConnectOptions};
use witgate_controller::{
    installation::Installation,
    migration::{Concern, Level, Report},
};

use crate::{
    formats::FormatOptions,
    options::SandboxOptions,
    output::{Output, Stdout},
    terminal::printable,
};

#[derive(clap::Subcommand)]
pub(crate) enum Verb {
    /// Lists what in a cluster is unsupported or at risk when you move to witgate, and your next step
    ///
    /// It changes nothing. Exits with 1 if anything is unsupported.
    Check(Args),
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate migrate check
  witgate migrate check --context production -o json")]
pub(crate) struct Args {
    /// The namespace in which witgate is or will be installed
    #[arg(short, long, value_name = "NAME", default_value = "witgate-system")]
    namespace: String,
    /// The output format
    #[arg(short, long, default_value = "text", value_parser = Output::among(["text", "json"]))]
    output: Output,
    #[command(flatten)]
    connect: ConnectOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(Verb::Check(args): Verb) -> anyhow::Result<ExitCode> {
    let cluster = Cluster::connect(&args.connect).await?;
    let installation = Installation::read(cluster, args.sandbox.evaluator()?, &args.namespace).await?;
    let options = FormatOptions::installed(installation.deployment.as_ref(), &[Role::Policy, Role::Template]);
    let options = options.map_err(|error| anyhow!("cannot read witgate's flags: {}", error.kind()))?;
    let mut reports = Vec::new();
    for format in options.all() {
        reports.push(format.check_migration(&installation).await?);
    }
    let mut out = Stdout::lock();
    if args.output == Output::Json {
        writeln!(out, "{}", serde_json::to_string_pretty(&reports)?)?;
    } else {
        for (position, report) in reports.iter().enumerate() {
            if position > 0 {
                writeln!(out)?;
            }
            write(&mut out, report)?;
        }
    }
    Ok(if reports.iter().any(Report::is_blocked) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    writeln!(out, "{}", report.product)?;
    report.state.iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    for Concern { level, about, message } in &report.concerns {
        let level = if *level == Level::Unsupported { "Unsupported" } else { "At risk" };
        writeln!(out, "\n  {level}: {}", printable(about))?;
        message.lines().try_for_each(|line| writeln!(out, "    {}", printable(line)))?;
    }
    writeln!(out, "\n  Next step: {}", report.next_step)
}
