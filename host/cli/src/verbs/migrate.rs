//! `witgate migrate`: checks for leaving another product.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use witgate_cluster::{Cluster, ConnectOptions};
use witgate_controller::{
    installation::Installation,
    migration::{Concern, Level, Report},
};

use super::decisions::Format;
use crate::{
    formats::FormatOptions,
    options::SandboxOptions,
    terminal::{self, printable},
};

#[derive(clap::Subcommand)]
pub(crate) enum Verb {
    /// Lists what is unsupported or at risk in a cluster, and the next step
    ///
    /// It only reads. Exits with 1 if anything is unsupported.
    Check(Args),
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate migrate check
  witgate migrate check --context production -o json")]
pub(crate) struct Args {
    /// Where witgate is or will be installed
    #[arg(short, long, value_name = "NAME", default_value = "witgate-system")]
    namespace: String,
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    #[command(flatten)]
    connect: ConnectOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub(crate) async fn run(Verb::Check(args): Verb) -> anyhow::Result<ExitCode> {
    let (cluster, evaluator) = (Cluster::connect(&args.connect).await?, args.sandbox.evaluator()?);
    let installation = Installation::read(cluster, evaluator, &args.namespace).await?;
    let mut reports = Vec::new();
    for format in FormatOptions::installed(installation.deployment.as_ref())?.all() {
        reports.push(format.check_migration(&installation).await?);
    }
    let mut out = terminal::Stdout::lock();
    match args.output {
        Format::Json => writeln!(out, "{}", serde_json::to_string_pretty(&reports)?)?,
        Format::Text => {
            for (position, report) in reports.iter().enumerate() {
                write!(out, "{}", if position > 0 { "\n" } else { "" })?;
                write(&mut out, report)?;
            }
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
