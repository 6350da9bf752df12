//! `witgate verify`: runs suites of test cases, and Rego's unit tests.

mod assertion;
mod json;
mod rego;
mod runner;
mod suite;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anyhow::{bail, ensure};
use regex::Regex;
use runner::Runner;
use tokio::sync::Mutex;
use witgate_manifest::Site;

use crate::{
    offline,
    options::{EngineFlags, SandboxOptions},
    output::{Output, print},
    reports::{self, Check, Level, Place, Remark},
    terminal::{self, Progress, Tone, paint, plain, printable},
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  witgate verify suite.yaml
  witgate verify policies/... --run 'images//latest' -v
  witgate verify policy/ --threshold 90
  witgate verify ./... -o junit > report.xml")]
pub(crate) struct Args {
    /// A suite or Rego file, a directory, or DIRECTORY/... to test each directory below it
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Run only the tests or cases whose names match. With TEST//CASE, both names must match
    #[arg(short, long, value_name = "REGEX", default_value = "", hide_default_value = true, value_parser = Filter::parse)]
    run: Filter,
    /// Print the results as JSON, or for a CI system: GitHub Actions annotations, SARIF 2.1.0 or JUnit XML
    #[arg(short, long, ignore_case = true, value_parser = Output::among(["json", "github", "sarif", "junit"]))]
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
    rego: rego::Flags,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

#[derive(Clone)]
struct Filter {
    pattern: Regex,
    /// Without it, `pattern` may match a case's name as well as a test's.
    for_cases: Option<Regex>,
}

impl Filter {
    fn parse(text: &str) -> Result<Self, String> {
        let regex = |pattern| suite::regex(pattern).map_err(|error| format!("{error:#}"));
        match text.split_once("//") {
            Some((_, case)) if case.contains("//") => Err("a filter has at most one //".to_owned()),
            Some((test, case)) => Ok(Self { pattern: regex(test)?, for_cases: Some(regex(case)?) }),
            None => Ok(Self { pattern: regex(text)?, for_cases: None }),
        }
    }

    fn selects_test(&self, test: &suite::Test) -> bool {
        self.pattern.is_match(&test.name)
            || self.for_cases.is_none() && test.cases.iter().any(|case| self.pattern.is_match(&case.name))
    }

    fn selects_case(&self, test: &str, case: &str) -> bool {
        match &self.for_cases {
            Some(pattern) => pattern.is_match(case),
            None => self.pattern.is_match(test) || self.pattern.is_match(case),
        }
    }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let evaluator = args.sandbox.evaluator()?;
    let (mut suites, mut without_suite) = (Vec::new(), Vec::new());
    for path in &args.paths {
        let found = suite::find(path.clone(), evaluator.limits())?;
        without_suite.extend(found.is_empty().then_some(path));
        suites.extend(found);
    }
    let rego_files = args.rego.find(&args.paths, !suites.is_empty())?;
    let unused = without_suite.iter().find(|path| !rego_files.used.contains(path));
    let rego = args.rego.run(rego_files, &args.run, &args.sandbox)?;
    if let Some(path) = if rego.is_some() { unused } else { without_suite.first() } {
        let hint =
            if path.is_dir() { format!("; {} looks below it too", path.join("...").display()) } else { String::new() };
        bail!("found no Rego test or Suite in {}{hint}", path.display());
    }
    let is_selected = |test: &suite::Test| {
        args.run.selects_test(test)
            && (test.cases.is_empty() || test.cases.iter().any(|case| args.run.selects_case(&test.name, &case.name)))
    };
    let has_rego_tests = rego.iter().any(|rego| !rego.is_empty());
    ensure!(
        has_rego_tests || suites.iter().flat_map(|(suite, _)| &suite.tests).any(is_selected),
        "found no test to run"
    );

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
    let failed = results.iter().any(TestResult::failed) || rego.iter().any(rego::Results::failed);
    let checks = || -> Vec<_> {
        results
            .iter()
            .flat_map(TestResult::checks)
            .chain(rego.iter().flat_map(|rego| rego.checks(args.verbose)))
            .collect()
    };
    print(|out| match args.output {
        Some(Output::Json) => json::write(out, &checks(), rego.as_ref().and_then(rego::Results::coverage_as_json)),
        Some(output) => reports::write(out, output, &checks()),
        None => {
            results.iter().try_for_each(|suite| suite.write_suite(out, args.verbose))?;
            rego.iter().try_for_each(|rego| rego.write(out, args.verbose))?;
            writeln!(out, "{}", verdict(failed, "PASS"))
        }
    })?;
    Ok(ExitCode::from(u8::from(failed)))
}

/// The result of a suite, a test or a case. It is printed as `gator verify` and `go test` print theirs.
struct TestResult {
    name: String,
    site: Site,
    skipped: bool,
    took: Duration,
    error: Option<anyhow::Error>,
    /// What the policies printed.
    log: String,
    trace: Option<String>,
    parts: Vec<TestResult>,
}

impl TestResult {
    fn new(name: &str, site: Site, skipped: bool) -> Self {
        let name = printable(name);
        Self { name, site, skipped, took: Duration::ZERO, error: None, log: String::new(), trace: None, parts: vec![] }
    }

    fn failed(&self) -> bool {
        self.error.is_some() || self.parts.iter().any(Self::failed)
    }

    /// A suite's cases. A suite or a test that ran none stands for itself.
    fn checks(&self) -> Vec<Check> {
        let of_test = |test: &Self| match test.parts.as_slice() {
            [] => vec![test.check(&test.name, test.name.clone())],
            cases => cases.iter().map(|case| case.check(&test.name, format!("{}/{}", test.name, case.name))).collect(),
        };
        if self.skipped { of_test(self) } else { self.parts.iter().flat_map(of_test).collect() }
    }

    fn check(&self, test: &str, name: String) -> Check {
        let rule = if test.is_empty() { "Suite".to_owned() } else { format!("Suite/{test}") };
        let remark =
            self.error.as_ref().map(|error| Remark { rule, level: Level::Error, message: format!("{error:#}") });
        let Self { took, skipped, .. } = *self;
        Check { name, place: Place::of(&self.site, ""), took, skipped, remarks: Vec::from_iter(remark) }
    }

    fn write_suite(&self, out: &mut impl Write, verbose: bool) -> io::Result<()> {
        self.parts.iter().try_for_each(|test| test.write(out, "", verbose))?;
        writeln!(out, "{}\t{}\t{:.3}s", verdict(self.failed(), "ok"), self.name, self.took.as_secs_f64())
    }

    fn write(&self, out: &mut impl Write, indent: &str, verbose: bool) -> io::Result<()> {
        let Self { name, took, .. } = self;
        let details = if indent.is_empty() { "  " } else { "        " };
        if verbose {
            writeln!(out, "{indent}=== {} {name}", if self.skipped { "SKIP " } else { "RUN  " })?;
        }
        if verbose && !self.log.is_empty() {
            write_indented(out, details, &format!("=== PRINT ===\n{}", self.log))?;
        }
        self.parts.iter().try_for_each(|case| case.write(out, "    ", verbose))?;
        if self.failed() || verbose && !self.skipped {
            writeln!(out, "{indent}--- {}: {name}\t({:.3}s)", verdict(self.failed(), "PASS"), took.as_secs_f64())?;
        }
        if let Some(error) = &self.error {
            write_indented(out, details, &format!("{error:#}"))?;
            if terminal::has_colour() && !error.is::<witgate_manifest::Error>() {
                writeln!(out, "{}", terminal::point_at(Tone::ERROR, &self.site.error("", "")))?;
            }
        }
        if let Some(trace) = &self.trace {
            write_indented(out, if verbose { "    --- " } else { "" }, &format!("TRACE: {name}\t{trace}"))?;
        }
        Ok(())
    }
}

fn verdict(failed: bool, otherwise: &str) -> String {
    if failed { paint(Tone::ERROR, "FAIL") } else { paint(Tone::SUCCESS, otherwise) }
}

fn write_indented(out: &mut impl Write, indent: &str, text: &str) -> io::Result<()> {
    plain(text).lines().try_for_each(|line| writeln!(out, "{indent}{line}"))
}
