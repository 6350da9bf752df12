//! Results in the forms that CI systems read, each with its file and line.

mod github;
mod junit;
mod place;
mod sarif;

use std::{
    io::{self, Write},
    time::Duration,
};

pub(crate) use place::{Place, Places};

use crate::output::Output;

/// An object that was checked, or a case that was run.
pub(crate) struct Check {
    pub(crate) name: String,
    pub(crate) place: Place,
    pub(crate) took: Duration,
    pub(crate) skipped: bool,
    pub(crate) remarks: Vec<Remark>,
}

pub(crate) struct Remark {
    /// The policy or the test that made the remark.
    pub(crate) rule: String,
    pub(crate) level: Level,
    pub(crate) message: String,
}

/// Only an error fails a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Error,
    Warning,
    Note,
}

type Writer<W> = fn(&mut W, &[Check]) -> io::Result<()>;

/// `None` if `output` is not for a CI system.
pub(crate) fn writer<W: Write>(output: Output) -> Option<Writer<W>> {
    match output {
        Output::Github => Some(github::write),
        Output::Sarif => Some(sarif::write),
        Output::Junit => Some(junit::write),
        Output::Text | Output::Json | Output::Yaml => None,
    }
}

/// With `-o github`, the errors in files that kept a run from starting are annotations too.
pub(crate) fn annotate_error<T>(output: Option<Output>, result: anyhow::Result<T>) -> anyhow::Result<T> {
    if let (Some(Output::Github), Err(error)) = (output, &result) {
        github::annotate_faults(error)?;
    }
    result
}

fn remarks(checks: &[Check]) -> impl Iterator<Item = (&Check, &Remark)> {
    checks.iter().flat_map(|check| check.remarks.iter().map(move |remark| (check, remark)))
}
