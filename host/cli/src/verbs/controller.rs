//! `witgate controller`

use witgate_cluster::{Cluster, ConnectOptions};

use crate::{
    formats::FormatOptions,
    logging::LogOptions,
    options::{SandboxOptions, shutdown_signal},
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate controller --namespace witgate-system --pod-name witgate-0 --address 127.0.0.1")]
pub(crate) struct Args {
    #[command(flatten)]
    controller: witgate_controller::Options,
    #[command(flatten)]
    formats: FormatOptions,
    #[command(flatten)]
    connect: ConnectOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    log: LogOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let log = args.log.start()?;
    let shutdown = shutdown_signal()?;
    let cluster = Cluster::connect(&args.connect).await?;
    let (formats, evaluator) = (args.formats.all(), args.sandbox.evaluator()?);
    witgate_controller::run(args.controller, &formats, cluster, evaluator, log.for_decisions(), shutdown).await?;
    Ok(())
}
