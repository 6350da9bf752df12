//! The `witgate` command: a file per verb, over the libraries that do the work.
//!
//! Results go to standard output and everything else to standard error. A failure exits with 1.

mod formats;
mod logging;
#[cfg(test)]
mod manual;
mod offline;
mod options;
mod output;
mod project;
mod reports;
mod spans;
mod terminal;
mod verbs;

use std::process::ExitCode;

use clap::Parser;
use witgate_toolchain::rustc::{self, Symbols};

/// Admission policies and object templates for Kubernetes, run as sandboxed WebAssembly.
#[derive(Parser)]
#[command(name = "witgate", version, max_term_width = 120)]
#[command(after_help = "\
Examples:
  witgate new no-latest && cd no-latest && witgate build     # write a policy
  witgate test -f policy.yaml -f example.yaml                # test it with files
  witgate push no-latest.wasm -n team-a                      # upload it to the cluster")]
struct Cli {
    #[command(subcommand)]
    verb: verbs::Verb,
}

fn main() -> ExitCode {
    if let Some(code) = rustc::run_as_wrapper(Symbols::CargoHash) {
        return code;
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            // Scripts written for gator expect 1, not clap's 2.
            let _ = error.print();
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    cli.verb.run().unwrap_or_else(|error| {
        terminal::error(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}
