//! GitHub Actions' workflow commands.

use std::{
    io::{self, Write},
    path::Path,
};

use super::{Check, Level, Place, remarks};
use crate::{offline, output::print, terminal::plain};

pub(super) fn write(out: &mut impl Write, checks: &[Check]) -> io::Result<()> {
    remarks(checks).try_for_each(|(check, remark)| {
        annotate(out, remark.level, &check.place, &remark.rule, &format!("{}: {}", check.name, remark.message))
    })
}

pub(super) fn annotate_faults(error: &anyhow::Error) -> io::Result<()> {
    let breaks_schema = || error.downcast_ref().map(|offline::BreaksSchema(faults)| faults);
    let Some(faults) = error.downcast_ref::<witgate_manifest::Error>().or_else(breaks_schema) else { return Ok(()) };
    print(|out| {
        faults.places().try_for_each(|(file, line, cause)| {
            annotate(out, Level::Error, &Place::new(Path::new(file), line), "witgate", cause)
        })
    })
}

fn annotate(out: &mut impl Write, level: Level, place: &Place, title: &str, message: &str) -> io::Result<()> {
    let command = match level {
        Level::Error => "error",
        Level::Warning => "warning",
        Level::Note => "notice",
    };
    let (file, line) = (property(&place.file), place.line);
    writeln!(out, "::{command} file={file},line={line},title={}::{}", property(title), data(message))
}

fn data(text: &str) -> String {
    plain(&text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A"))
}

fn property(text: &str) -> String {
    data(text).replace(':', "%3A").replace(',', "%2C")
}
