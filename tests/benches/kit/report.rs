//! Prints Markdown tables, and keeps the list of what was missed.

use std::{fmt::Display, time::Duration};

use super::Cost;

/// How much dearer each part of a job may get at ten times the size. It covers noise and the processor's caches.
const SLACK: f64 = 1.5;

#[derive(Default)]
pub(crate) struct Report {
    section: &'static str,
    has_table: bool,
    notes: Vec<String>,
    misses: Vec<String>,
}

impl Report {
    pub(crate) fn begin(&mut self, section: &'static str) {
        (self.section, self.has_table) = (section, false);
        println!("\n## {section}\n");
    }

    pub(crate) fn end(&mut self, took: Duration) {
        println!();
        self.notes.drain(..).for_each(|note| println!("- {note}"));
        println!("- The section took {took:.0?}.");
    }

    /// Adds a row, and gives how many times as much the other side takes: in CPU where both have it, or else in time.
    pub(crate) fn row(&mut self, job: impl Display, cost: Cost, other: impl Display, other_cost: Cost) -> f64 {
        if !std::mem::replace(&mut self.has_table, true) {
            println!("| Job | CPU | Time | Peak | Beside | CPU | Time | Peak | Ratio |\n|{}", "---|".repeat(9));
        }
        let ratio = ratio(other_cost, cost);
        println!("| {job} | {} | {other} | {} | {} |", cells(cost), cells(other_cost), two_digits(ratio));
        ratio
    }

    /// A figure that fits no row.
    pub(crate) fn note(&mut self, note: impl Display) {
        self.notes.push(note.to_string());
    }

    pub(crate) fn require(&mut self, is_met: bool, target: impl Display) {
        if !is_met {
            self.miss(target);
        }
    }

    /// Requires that a job ten times as large takes about ten times the CPU and memory at most.
    pub(crate) fn tenfold(&mut self, job: impl Display, small: Cost, large: Cost) {
        let (slower, larger) = (ratio(large, small), large.peak as f64 / small.peak.max(1) as f64);
        self.require(slower <= 10.0 * SLACK, format_args!("{job}: ten times the size takes {slower:.1} times as long"));
        self.require(larger <= 10.0, format_args!("{job}: ten times the size takes {larger:.1} times the memory"));
    }

    /// Requires that what should not depend on a size takes about as long at ten times that size.
    pub(crate) fn flat(&mut self, job: impl Display, small: Cost, large: Cost) {
        let slower = ratio(large, small);
        self.require(slower <= SLACK, format_args!("{job} should cost the same, and takes {slower:.1} times as long"));
    }

    pub(crate) fn miss(&mut self, target: impl Display) {
        self.note(format_args!("MISSED: {target}"));
        self.misses.push(format!("{}: {target}", self.section));
    }

    pub(crate) fn misses(&self) -> &[String] {
        &self.misses
    }
}

fn ratio(above: Cost, below: Cost) -> f64 {
    match above.cpu.is_zero() || below.cpu.is_zero() {
        true => above.time.div_duration_f64(below.time),
        false => above.cpu.div_duration_f64(below.cpu),
    }
}

fn cells(Cost { cpu, time, tail, peak }: Cost) -> String {
    let tail = if tail.is_zero() { String::new() } else { format!(" ({})", duration(tail)) };
    let peak = if peak == 0 { String::new() } else { format!("{} MiB", peak >> 20) };
    format!("{} | {}{tail} | {peak}", duration(cpu), duration(time))
}

fn duration(time: Duration) -> String {
    match time.as_secs_f64() {
        0.0 => String::new(),
        seconds @ ..1e-3 => format!("{} µs", two_digits(seconds * 1e6)),
        seconds @ ..1.0 => format!("{} ms", two_digits(seconds * 1e3)),
        seconds => format!("{} s", two_digits(seconds)),
    }
}

/// At least two.
fn two_digits(number: f64) -> String {
    format!("{number:.*}", usize::from(number < 9.95) + usize::from(number < 0.995))
}
