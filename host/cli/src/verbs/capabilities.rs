//! `witgate capabilities`: the builtins of witgate's Rego, for OPA's tools.

use std::io::Write;

use crate::output::print;

/// The Rego engine's tests generate it from the engine's table of builtins.
const CAPABILITIES: &str = include_str!("../../scaffold/policy/rego/capabilities.json");

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate capabilities > capabilities.json
  opa check --capabilities capabilities.json policy.rego")]
pub(crate) struct Args {}

pub(crate) fn run(Args {}: Args) -> anyhow::Result<()> {
    print(|out| out.write_all(CAPABILITIES.as_bytes()))
}
