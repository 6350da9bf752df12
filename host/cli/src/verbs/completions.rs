//! `witgate completions`: a shell's script for completing the command line.

use std::io::Write;

use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::output::print;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  source <(witgate completions bash)
  witgate completions zsh > ~/.zfunc/_witgate
  witgate completions fish > ~/.config/fish/completions/witgate.fish")]
pub(crate) struct Args {
    /// The shell that will run the script
    shell: Shell,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    // The generator would offer hidden verbs too, and panics if it cannot write.
    let whole = crate::Cli::command();
    let verbs = whole.get_subcommands().filter(|verb| !verb.is_hide_set());
    let mut offered = Command::new("witgate").version(env!("CARGO_PKG_VERSION")).subcommands(verbs);
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut offered, "witgate", &mut script);
    print(|out| out.write_all(&script))
}
