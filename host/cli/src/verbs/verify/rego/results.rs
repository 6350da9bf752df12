//! The results of Rego's unit tests, as text in the style of a suite's, and as checks for the reports.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use itertools::Itertools;
use serde_json::Value;

use super::{
    super::{verdict, write_indented},
    coverage::{Coverage, Lines},
    programs::Modules,
};
use crate::{
    reports::{Check, Level, Place, Remark},
    terminal::{self, Tone, paint, printable},
};

/// The rule of a check whose test gave an error, and not a value.
pub(in crate::verbs::verify) const ERROR_RULE: &str = "Rego/Error";
const FAILURE_RULE: &str = "Rego/Failure";

pub(in crate::verbs::verify) struct Results {
    /// Those of one file are together.
    pub(super) tests: Vec<TestResult>,
    pub(super) coverage: Option<Coverage>,
    pub(super) threshold: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Verdict {
    Pass,
    Fail,
    Error,
    Skip,
}

pub(super) struct TestResult {
    pub(super) name: String,
    pub(super) path: PathBuf,
    pub(super) line: usize,
    pub(super) took: Duration,
    pub(super) verdict: Verdict,
    /// Where and why it did not pass.
    pub(super) reason: String,
    pub(super) printed: String,
    pub(super) cases: Vec<CaseResult>,
}

pub(super) struct CaseResult {
    pub(super) name: String,
    pub(super) verdict: Verdict,
    pub(super) reason: String,
}

impl Verdict {
    pub(super) fn of(passed: bool) -> Self {
        if passed { Self::Pass } else { Self::Fail }
    }

    fn is_bad(self) -> bool {
        matches!(self, Self::Fail | Self::Error)
    }

    fn painted(self) -> String {
        match self {
            Self::Pass | Self::Fail => verdict(self == Self::Fail, "PASS"),
            Self::Error => paint(Tone::ERROR, "ERROR"),
            Self::Skip => paint(Tone::WARNING, "SKIP"),
        }
    }
}

impl Results {
    pub(super) fn of(ran: Vec<(Vec<TestResult>, Lines)>, modules: &Modules, is_by_folder: bool, covers: bool) -> Self {
        let (tests, lines): (Vec<_>, Vec<_>) = ran.into_iter().unzip();
        let coverage = covers.then(|| Coverage::of(lines, modules));
        let results = Self { tests: tests.into_iter().flatten().collect(), coverage, threshold: None };
        if let Some(package) = (results.failed() && !is_by_folder).then(|| modules.reused_package()).flatten() {
            terminal::warn(format_args!(
                "several folders have tests in the package {package}, and were loaded as one program, as by `opa test`; \
                 DIRECTORY/... tests each folder on its own"
            ));
        }
        results
    }

    pub(in crate::verbs::verify) fn is_empty(&self) -> bool {
        self.tests.is_empty()
    }

    pub(in crate::verbs::verify) fn failed(&self) -> bool {
        self.tests.iter().any(|test| test.verdict.is_bad()) || self.shortfall().is_some()
    }

    fn shortfall(&self) -> Option<String> {
        let (percent, threshold) = (self.coverage.as_ref()?.percent(), self.threshold?);
        // Rounded down, so that it never reads as the threshold itself.
        let shown = (percent * 100.0).floor() / 100.0;
        (percent < threshold).then(|| format!("the coverage of {shown:.2}% is below the threshold of {threshold}%"))
    }

    pub(in crate::verbs::verify) fn coverage_as_json(&self) -> Option<Value> {
        self.coverage.as_ref().map(Coverage::to_json)
    }

    pub(in crate::verbs::verify) fn write(&self, out: &mut impl Write, verbose: bool) -> io::Result<()> {
        for tests in self.tests.chunk_by(|a, b| a.path == b.path) {
            tests.iter().try_for_each(|test| test.write(out, verbose))?;
            let failed = tests.iter().any(|test| test.verdict.is_bad());
            let took: Duration = tests.iter().map(|test| test.took).sum();
            let name = printable(&tests[0].path.to_string_lossy());
            writeln!(out, "{}\t{name}\t{:.3}s", verdict(failed, "ok"), took.as_secs_f64())?;
        }
        let counts = self.tests.iter().flat_map(TestResult::parts).counts_by(|(_, verdict, _)| verdict);
        let words = [
            (Verdict::Pass, "passed"),
            (Verdict::Fail, "failed"),
            (Verdict::Error, "in error"),
            (Verdict::Skip, "skipped"),
        ];
        let summary =
            words.iter().filter_map(|(verdict, word)| Some(format!("{} {word}", counts.get(verdict)?))).join(", ");
        if !summary.is_empty() {
            writeln!(out, "Rego tests: {summary}")?;
        }
        self.coverage.iter().try_for_each(|coverage| coverage.write(out))?;
        self.shortfall().iter().try_for_each(|cause| writeln!(out, "--- {}: {cause}", Verdict::Fail.painted()))
    }

    /// A check for each test or case, and one for the threshold.
    pub(in crate::verbs::verify) fn checks(&self, verbose: bool) -> Vec<Check> {
        let mut checks = Vec::new();
        for tests in self.tests.chunk_by(|a, b| a.path == b.path) {
            let file = Place::new(&tests[0].path, 1);
            checks.extend(tests.iter().flat_map(|test| test.checks(&file, verbose)));
        }
        let files = self.coverage.iter().filter(|_| self.threshold.is_some()).flat_map(|coverage| &coverage.files);
        if let Some(worst) = files.max_by_key(|file| file.missed.len()) {
            let remark = |message| Remark { rule: "Rego/Coverage".to_owned(), level: Level::Error, message };
            checks.push(Check {
                name: "coverage".to_owned(),
                place: Place::new(&worst.path, worst.missed.first().map_or(1, |&line| line as usize)),
                took: Duration::ZERO,
                skipped: false,
                remarks: Vec::from_iter(self.shortfall().map(remark)),
            });
        }
        checks
    }
}

impl TestResult {
    /// A test that has not run.
    pub(super) fn new(name: &str, path: &Path, line: u32) -> Self {
        Self {
            name: name.to_owned(),
            path: path.to_owned(),
            line: line as usize,
            took: Duration::ZERO,
            verdict: Verdict::Skip,
            reason: String::new(),
            printed: String::new(),
            cases: Vec::new(),
        }
    }

    /// Stands for the tests of a program that does not load. `first` is its first file.
    pub(super) fn of_refusal(directory: Option<&Path>, first: &Path, error: &anyhow::Error) -> Self {
        let name =
            directory.map_or("loading the Rego".to_owned(), |path| format!("loading the Rego of {}", path.display()));
        let fault = error.downcast_ref::<witgate_manifest::Error>().and_then(|error| error.places().next());
        let (path, line) = fault.map_or((first, 1), |(file, line, _)| (Path::new(file), line));
        Self { line, verdict: Verdict::Error, reason: format!("{error:#}"), ..Self::new(&name, path, 0) }
    }

    /// The name, verdict and reason of each case. A test without cases stands for itself.
    fn parts(&self) -> Vec<(String, Verdict, &str)> {
        if self.cases.is_empty() {
            return vec![(self.name.clone(), self.verdict, &self.reason)];
        }
        self.cases.iter().map(|case| (format!("{}/{}", self.name, case.name), case.verdict, &*case.reason)).collect()
    }

    fn checks(&self, file: &Place, verbose: bool) -> Vec<Check> {
        let parts = self.parts();
        let took = self.took.div_f64(parts.len() as f64);
        // The cases share one log, so only one of them carries it.
        let mut printed = Some(&self.printed).filter(|text| !text.is_empty() && (verbose || self.verdict.is_bad()));
        let check = |(name, verdict, reason): (String, Verdict, &str)| {
            let remark = |rule: &str, level, text: &str| Remark {
                rule: rule.to_owned(),
                level,
                message: text.trim_end().to_owned(),
            };
            let rule = if verdict == Verdict::Error { ERROR_RULE } else { FAILURE_RULE };
            let reason = if reason.is_empty() { "the test is not true" } else { reason };
            let failure = verdict.is_bad().then(|| remark(rule, Level::Error, reason));
            let log = printed.take_if(|_| verdict == self.verdict).map(|text| remark("Rego/Print", Level::Note, text));
            let place = Place { line: self.line, ..file.clone() };
            Check {
                name,
                place,
                took,
                skipped: verdict == Verdict::Skip,
                remarks: failure.into_iter().chain(log).collect(),
            }
        };
        parts.into_iter().map(check).collect()
    }

    fn write(&self, out: &mut impl Write, verbose: bool) -> io::Result<()> {
        if self.verdict == Verdict::Pass && !verbose {
            return Ok(());
        }
        writeln!(out, "--- {}: {}\t({:.3}s)", self.verdict.painted(), printable(&self.name), self.took.as_secs_f64())?;
        write_indented(out, "  ", &self.reason)?;
        for case in self.cases.iter().filter(|case| verbose || case.verdict.is_bad()) {
            writeln!(out, "    --- {}: {}", case.verdict.painted(), printable(&case.name))?;
            write_indented(out, "        ", &case.reason)?;
        }
        if !self.printed.is_empty() {
            write_indented(out, "  ", &format!("=== PRINT ===\n{}", self.printed))?;
        }
        Ok(())
    }
}
