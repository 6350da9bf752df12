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

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Form {
    /// Annotations for GitHub Actions
    Github,
    /// SARIF 2.1.0
    Sarif,
    /// JUnit XML
    Junit,
}

/// An object that was judged, or a case that was run.
pub(crate) struct Check {
    pub(crate) name: String,
    pub(crate) place: Place,
    pub(crate) took: Duration,
    pub(crate) skipped: bool,
    pub(crate) remarks: Vec<Remark>,
}

pub(crate) struct Remark {
    /// The policy or the test that it comes from.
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

impl Form {
    pub(crate) fn write(self, out: &mut impl Write, checks: &[Check]) -> io::Result<()> {
        match self {
            Self::Github => github::write(out, checks),
            Self::Sarif => sarif::write(out, checks),
            Self::Junit => junit::write(out, checks),
        }
    }
}

/// In GitHub's form, the faults in files that kept a run from starting are annotations too.
pub(crate) fn annotating<T>(form: Option<Form>, result: anyhow::Result<T>) -> anyhow::Result<T> {
    if let (Some(Form::Github), Err(error)) = (form, &result) {
        github::annotate_faults(error)?;
    }
    result
}

fn remarks(checks: &[Check]) -> impl Iterator<Item = (&Check, &Remark)> {
    checks.iter().flat_map(|check| check.remarks.iter().map(move |remark| (check, remark)))
}
