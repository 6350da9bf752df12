//! `witgate verify`: runs suites of test cases.

mod assertion;
mod report;
mod runner;
mod suite;

use std::{io::Write, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::ensure;
use regex::Regex;
use report::TestResult;
use runner::Runner;
use tokio::sync::Mutex;

use crate::{
    offline,
    options::{EngineFlags, SandboxOptions},
    output::{Output, print},
    reports,
    terminal::Progress,
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate verify suite.yaml
  witgate verify policies/... --run 'images//latest' -v
  witgate verify ./... -o junit > report.xml")]
pub(crate) struct Args {
    /// A suite file, a directory with suites, or DIRECTORY/... to include its subdirectories
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Run only the tests or cases whose names match. With TEST//CASE, both names must match
    #[arg(short, long, value_name = "REGEX", default_value = "", hide_default_value = true, value_parser = Filter::parse)]
    run: Filter,
    /// Print the results for a CI system: GitHub Actions annotations, SARIF 2.1.0 or JUnit XML
    #[arg(short, long, ignore_case = true, value_parser = Output::among(["github", "sarif", "junit"]))]
    pub(super) output: Option<Output>,
    /// List every case, and show what the policies print
    #[arg(short, long)]
    verbose: bool,
    /// Show the policies' input, lookups and printed lines for each case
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

    fn selects_test(&self, test: &suite::Test) -> bool {
        match self {
            Self::Either(regex) => {
                regex.is_match(&test.name) || test.cases.iter().any(|case| regex.is_match(&case.name))
            }
            Self::Both { test: regex, .. } => regex.is_match(&test.name),
        }
    }

    fn selects_case(&self, test: &str, case: &str) -> bool {
        match self {
            Self::Either(regex) => regex.is_match(test) || regex.is_match(case),
            Self::Both { case: regex, .. } => regex.is_match(case),
        }
    }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let evaluator = args.sandbox.evaluator()?;
    let mut suites = Vec::new();
    for path in args.paths {
        let found = suite::find(path.clone(), evaluator.limits())?;
        let hint =
            if path.is_dir() { format!("; {} looks below it too", path.join("...").display()) } else { String::new() };
        ensure!(!found.is_empty(), "found no Suite in {}{hint}", path.display());
        suites.extend(found);
    }
    let is_selected = |test: &suite::Test| {
        args.run.selects_test(test)
            && (test.cases.is_empty() || test.cases.iter().any(|case| args.run.selects_case(&test.name, &case.name)))
    };
    ensure!(suites.iter().flat_map(|(suite, _)| &suite.tests).any(is_selected), "found no test to run in the suites");

    let tests = suites.iter().filter(|(suite, _)| !suite.skip).flat_map(|(suite, _)| &suite.tests);
    let progress = Progress::new("Verifying", Some(tests.map(|test| test.cases.len()).sum()));
    let runner = Arc::new(Runner {
        evaluator,
        options: args.engines.into(),
        filter: args.run,
        trace: args.trace,
        progress,
        inventory: Mutex::default(),
        components: Mutex::default(),
    });
    let jobs = suites.into_iter().map(move |(suite, site)| runner.clone().suite(suite, site));
    let results = offline::in_parallel(jobs).await?;
    let failed = results.iter().any(TestResult::failed);
    print(|out| match args.output.and_then(reports::writer) {
        Some(write_report) => write_report(out, &results.iter().flat_map(TestResult::checks).collect::<Vec<_>>()),
        None => {
            results.iter().try_for_each(|suite| suite.write_suite(out, args.verbose))?;
            writeln!(out, "{}", report::verdict(failed, "PASS"))
        }
    })?;
    Ok(ExitCode::from(u8::from(failed)))
}
