//! The lines that the tests ran, counted and written as `opa test --coverage` does.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    path::PathBuf,
};

use itertools::Itertools;
use serde_json::{Map, Value, json};

use super::programs::Modules;
use crate::terminal::printable;

/// By module and line, whether a test ran it.
#[derive(Default)]
pub(super) struct Lines(BTreeMap<usize, BTreeMap<u32, bool>>);

impl Lines {
    pub(super) fn add(&mut self, module: usize, line: u32, is_covered: bool) {
        *self.0.entry(module).or_default().entry(line).or_default() |= is_covered;
    }
}

pub(super) struct Coverage {
    pub(super) files: Vec<FileCoverage>,
}

pub(super) struct FileCoverage {
    pub(super) path: PathBuf,
    covered: Vec<u32>,
    pub(super) missed: Vec<u32>,
}

impl Coverage {
    /// A line that any program ran is covered.
    pub(super) fn of(programs: Vec<Lines>, modules: &Modules) -> Self {
        let mut all = Lines::default();
        for (module, lines) in programs.into_iter().flat_map(|program| program.0) {
            lines.into_iter().for_each(|(line, is_covered)| all.add(module, line, is_covered));
        }
        let file = |(module, lines): (usize, BTreeMap<u32, bool>)| {
            let (covered, missed) = lines.keys().partition(|line| lines[line]);
            FileCoverage { path: modules.all[module].source.found.path.clone(), covered, missed }
        };
        Self { files: all.0.into_iter().map(file).sorted_by(|a, b| a.path.cmp(&b.path)).collect() }
    }

    pub(super) fn percent(&self) -> f64 {
        Count::of(&self.files).percent()
    }

    pub(super) fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let range = |[first, last]: [u32; 2]| if first == last { first.to_string() } else { format!("{first}-{last}") };
        for file in &self.files {
            let missed = ranges(&file.missed).map(range).join(", ");
            let missed = if missed.is_empty() { missed } else { format!("\tnot covered: {missed}") };
            let name = printable(&file.path.to_string_lossy());
            writeln!(out, "{:.1}%\t{name}{missed}", Count::of([file]).percent())?;
        }
        let count @ Count { covered, missed } = Count::of(&self.files);
        writeln!(out, "Coverage: {:.1}%, {covered} of {} lines", count.percent(), covered + missed)
    }

    pub(super) fn to_json(&self) -> Value {
        let listed =
            |lines| ranges(lines).map(|[first, last]| json!({"start": {"row": first}, "end": {"row": last}})).collect();
        let mut files = Map::new();
        for file in &self.files {
            let mut entry = Count::of([file]).to_json();
            (entry["covered"], entry["not_covered"]) = (listed(&file.covered), listed(&file.missed));
            files.insert(file.path.to_string_lossy().into_owned(), entry);
        }
        let mut whole = Count::of(&self.files).to_json();
        whole["files"] = files.into();
        whole
    }
}

#[derive(Clone, Copy)]
struct Count {
    covered: usize,
    missed: usize,
}

impl Count {
    fn of<'a>(files: impl IntoIterator<Item = &'a FileCoverage>) -> Self {
        files.into_iter().fold(Self { covered: 0, missed: 0 }, |sum, file| Self {
            covered: sum.covered + file.covered.len(),
            missed: sum.missed + file.missed.len(),
        })
    }

    fn percent(self) -> f64 {
        100.0 * self.covered as f64 / (self.covered + self.missed).max(1) as f64
    }

    fn to_json(self) -> Value {
        json!({"covered_lines": self.covered, "not_covered_lines": self.missed, "coverage": self.percent()})
    }
}

/// The first and the last line of each unbroken run.
fn ranges(lines: &[u32]) -> impl Iterator<Item = [u32; 2]> {
    lines.chunk_by(|line, next| line + 1 == *next).map(|run| [run[0], run[run.len() - 1]])
}
