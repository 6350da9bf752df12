//! The outcome of suites, printed as `gator verify` and `go test` print theirs.

use std::{
    io::{self, Write},
    time::Duration,
};

/// Of a suite, a test or a case.
#[derive(Default)]
pub(super) struct Outcome {
    pub(super) name: String,
    pub(super) skipped: bool,
    pub(super) took: Duration,
    pub(super) error: Option<anyhow::Error>,
    /// What the policies printed.
    pub(super) log: String,
    pub(super) trace: Option<String>,
    pub(super) parts: Vec<Outcome>,
}

impl Outcome {
    pub(super) fn skipped(name: &str) -> Self {
        Self { name: name.to_owned(), skipped: true, ..Self::default() }
    }

    pub(super) fn failed(&self) -> bool {
        self.error.is_some() || self.parts.iter().any(Self::failed)
    }

    pub(super) fn write_suite(&self, out: &mut impl Write, verbose: bool) -> io::Result<()> {
        self.parts.iter().try_for_each(|test| test.write(out, "", verbose))?;
        writeln!(out, "{}\t{}\t{:.3}s", if self.failed() { "FAIL" } else { "ok" }, self.name, self.took.as_secs_f64())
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
            let verdict = if self.failed() { "FAIL" } else { "PASS" };
            writeln!(out, "{indent}--- {verdict}: {name}\t({:.3}s)", took.as_secs_f64())?;
        }
        if let Some(error) = &self.error {
            write_indented(out, details, &format!("{error:#}"))?;
        }
        match &self.trace {
            Some(trace) => {
                write_indented(out, if verbose { "    --- " } else { "" }, &format!("TRACE: {name}\t{trace}"))
            }
            None => Ok(()),
        }
    }
}

fn write_indented(out: &mut impl Write, indent: &str, text: &str) -> io::Result<()> {
    text.lines().try_for_each(|line| writeln!(out, "{indent}{line}"))
}
