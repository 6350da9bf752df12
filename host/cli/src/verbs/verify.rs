//! `witgate verify`: runs suites of test cases.

mod assertion;
mod compare;
mod module;
mod report;
mod runner;
mod suite;

use std::{io::Write, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::ensure;
use regex::Regex;
use report::Outcome;
use runner::Runner;

use crate::{
    offline::{self, EngineFlags},
    options::SandboxOptions,
    reports::{self, Form},
    terminal::Progress,
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate verify suite.yaml
  witgate verify policies/... --run 'images//latest' -v
  witgate verify ./... -o junit > report.xml")]
pub(crate) struct Args {
    /// A suite, a directory of suites, or DIRECTORY/... for all below it
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Run only the tests or cases whose names match. TEST//CASE must match both
    #[arg(short, long, value_name = "REGEX", default_value = "", hide_default_value = true, value_parser = Filter::parse)]
    run: Filter,
    /// Print the results for a CI system
    #[arg(short, long, ignore_case = true)]
    output: Option<Form>,
    /// List every case, with what the policies print
    #[arg(short, long)]
    verbose: bool,
    /// Show for each case what the policies were given, looked up and printed
    #[arg(short, long)]
    trace: bool,
    #[command(flatten)]
    engines: EngineFlags,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

#[derive(Clone)]
enum Filter {
    Either(Regex),
    Both { test: Regex, case: Regex },
}

impl Filter {
    fn parse(text: &str) -> Result<Self, String> {
        let regex = |pattern| suite::regex(pattern).map_err(|error| format!("{error:#}"));
        match text.split_once("//") {
            Some((_, case)) if case.contains("//") => Err("a filter has at most one //".to_owned()),
            Some((test, case)) => Ok(Self::Both { test: regex(test)?, case: regex(case)? }),
            None => Ok(Self::Either(regex(text)?)),
        }
    }

    fn takes_test(&self, test: &suite::Test) -> bool {
        match self {
            Self::Either(own) => own.is_match(&test.name) || test.cases.iter().any(|case| own.is_match(&case.name)),
            Self::Both { test: own, .. } => own.is_match(&test.name),
        }
    }

    fn takes_case(&self, test: &str, case: &str) -> bool {
        match self {
            Self::Either(own) => own.is_match(test) || own.is_match(case),
            Self::Both { case: own, .. } => own.is_match(case),
        }
    }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let form = args.output;
    reports::annotating(form, verify(args).await)
}

async fn verify(args: Args) -> anyhow::Result<ExitCode> {
    let evaluator = args.sandbox.evaluator()?;
    let mut suites = Vec::new();
    for path in args.paths {
        let found = suite::find(path.clone(), evaluator.limits())?;
        let hint =
            if path.is_dir() { format!("; {} looks below it too", path.join("...").display()) } else { String::new() };
        ensure!(!found.is_empty(), "found no Suite in {}{hint}", path.display());
        suites.extend(found);
    }
    let is_taken = |test: &suite::Test| {
        args.run.takes_test(test)
            && (test.cases.is_empty() || test.cases.iter().any(|case| args.run.takes_case(&test.name, &case.name)))
    };
    ensure!(suites.iter().flat_map(|(suite, _)| &suite.tests).any(is_taken), "found no test to run in the suites");

    let tests = suites.iter().filter(|(suite, _)| !suite.skip).flat_map(|(suite, _)| &suite.tests);
    let progress = Progress::new("Verifying", Some(tests.map(|test| test.cases.len()).sum()));
    let runner = Arc::new(Runner::new(evaluator, args.engines.into(), args.run, args.trace, progress));
    let jobs = suites.into_iter().map(move |(suite, site)| runner.clone().suite(suite, site));
    let outcomes = offline::in_parallel(jobs).await?;
    let failed = outcomes.iter().any(Outcome::failed);
    offline::print(|out| match args.output {
        Some(form) => form.write(out, &outcomes.iter().flat_map(Outcome::checks).collect::<Vec<_>>()),
        None => {
            outcomes.iter().try_for_each(|suite| suite.write_suite(out, args.verbose))?;
            writeln!(out, "{}", report::verdict(failed, "PASS"))
        }
    })?;
    Ok(ExitCode::from(u8::from(failed)))
}
