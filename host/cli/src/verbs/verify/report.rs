//! The results of suites, printed as `gator verify` and `go test` print theirs.

use std::{
    io::{self, Write},
    time::Duration,
};

use witgate_manifest::Site;

use crate::{
    reports::{Check, Level, Place, Remark},
    terminal::{self, Tone, paint, plain, printable},
};

/// The result of a suite, a test or a case.
pub(super) struct TestResult {
    pub(super) name: String,
    pub(super) site: Site,
    pub(super) skipped: bool,
    pub(super) took: Duration,
    pub(super) error: Option<anyhow::Error>,
    /// What the policies printed.
    pub(super) log: String,
    pub(super) trace: Option<String>,
    pub(super) parts: Vec<TestResult>,
}

impl TestResult {
    pub(super) fn new(name: &str, site: Site, skipped: bool) -> Self {
        let name = printable(name);
        Self { name, site, skipped, took: Duration::ZERO, error: None, log: String::new(), trace: None, parts: vec![] }
    }

    pub(super) fn failed(&self) -> bool {
        self.error.is_some() || self.parts.iter().any(Self::failed)
    }

    /// A suite's cases. A suite or a test that ran none stands for itself.
    pub(super) fn checks(&self) -> Vec<Check> {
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

    pub(super) fn write_suite(&self, out: &mut impl Write, verbose: bool) -> io::Result<()> {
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
                writeln!(out, "{}", terminal::point_at(Tone::Error, &self.site.error("", "")))?;
            }
        }
        if let Some(trace) = &self.trace {
            write_indented(out, if verbose { "    --- " } else { "" }, &format!("TRACE: {name}\t{trace}"))?;
        }
        Ok(())
    }
}

pub(super) fn verdict(failed: bool, otherwise: &str) -> String {
    if failed { paint(Tone::Error, "FAIL") } else { paint(Tone::Success, otherwise) }
}

fn write_indented(out: &mut impl Write, indent: &str, text: &str) -> io::Result<()> {
    plain(text).lines().try_for_each(|line| writeln!(out, "{indent}{line}"))
}
