//! A report as rows: aligned for a terminal, or as CSV.

use std::{
    io::{self, Write},
    sync::LazyLock,
};

use clap::ValueEnum;
use itertools::Itertools;
use regex::Regex;
use witgate_api::{model::Id, resources::AuditCounts};
use witgate_controller::audit::{ObjectName, ReportedResult};

use super::{
    Level,
    summary::{Entry, Row, Scope, Summary, Totals, place},
};
use crate::terminal::{Tone, paint, printable};

/// The rows of each level in the overview.
const FIRST_ROWS: usize = 15;

enum Cell {
    Text(String),
    Count(usize),
}

fn policy_name(Id { kind, namespace, name }: &Id) -> String {
    [Some(kind), namespace.as_ref(), Some(name)].into_iter().flatten().join("/")
}

fn object_name(ObjectName { kind, name, .. }: &ObjectName) -> String {
    if name.is_empty() { format!("(every {kind})") } else { format!("{kind}/{name}") }
}

fn headings(level: Level) -> &'static [&'static str] {
    match level {
        Level::Policy => &["policy", "action", "namespaces", "workloads", "objects", "violations", "errors", "waived"],
        Level::Namespace => &["namespace", "workloads", "objects", "violations", "errors", "waived"],
        Level::Workload => &["namespace", "workload", "objects", "violations", "errors", "waived", "policies"],
        Level::Object => &["namespace", "workload", "object", "policy", "action", "result", "waiver", "message"],
    }
}

fn rows<'a>(summary: &'a Summary, level: Level) -> Box<dyn ExactSizeIterator<Item = Vec<Cell>> + 'a> {
    let summed = match level {
        Level::Policy => &summary.policies,
        Level::Namespace => &summary.namespaces,
        Level::Workload => &summary.workloads,
        Level::Object => {
            return Box::new(summary.results.iter().map(|entry| texts_of(entry).map(Cell::Text).collect()));
        }
    };
    Box::new(summed.iter().map(move |row| headings(level).iter().map(|heading| cell_of_row(row, heading)).collect()))
}

/// In the order of the headings of [`Level::Object`].
pub(super) fn texts_of(Entry { result, workload }: &Entry) -> impl Iterator<Item = String> {
    let ReportedResult { namespace, object, policy, result, action, message, waiver, .. } = result;
    let names = [place(namespace).to_owned(), object_name(workload), object_name(object), policy_name(policy)];
    names.into_iter().chain([action, result.name(), waiver.as_deref().unwrap_or_default(), message].map(str::to_owned))
}

fn cell_of_row(Row { policy, namespace, workload, totals, entries }: &Row, heading: &str) -> Cell {
    let listed = |part: fn(&ReportedResult) -> &String| {
        Cell::Text(entries.iter().map(|entry| part(&entry.result)).sorted().dedup().join(", "))
    };
    match heading {
        "policy" => Cell::Text(policy.map(policy_name).unwrap_or_default()),
        "namespace" => Cell::Text(namespace.map(place).unwrap_or_default().to_owned()),
        "workload" => Cell::Text(workload.map(object_name).unwrap_or_default()),
        "action" => listed(|result| &result.action),
        "policies" => listed(|result| &result.policy.name),
        "namespaces" => Cell::Count(totals.namespaces),
        "workloads" => Cell::Count(totals.workloads),
        "objects" => Cell::Count(totals.objects),
        "violations" => Cell::Count(totals.counts.violations as usize),
        "errors" => Cell::Count(totals.counts.errors as usize),
        _ => Cell::Count(totals.counts.waived as usize),
    }
}

pub(super) fn write_text(out: &mut impl Write, summary: &Summary, by: Option<Level>) -> io::Result<()> {
    let levels = match (by, summary.scope.namespace) {
        (Some(level), _) => vec![level],
        (None, Some(_)) => vec![Level::Policy, Level::Workload],
        (None, None) => vec![Level::Policy, Level::Namespace, Level::Workload],
    };
    for level in levels {
        let (rows, most) = (rows(summary, level), if by.is_some() { usize::MAX } else { FIRST_ROWS });
        let more = rows.len().saturating_sub(most);
        if rows.len() > 0 {
            write_aligned(out, headings(level), rows.take(most))?;
            if let (1.., Some(flag)) = (more, level.to_possible_value()) {
                writeln!(out, "... and {more} more; --by {} lists them all", flag.get_name())?;
            }
            writeln!(out)?;
        }
    }
    writeln!(out, "{}", conclusion(summary))?;
    summary.note.iter().try_for_each(|note| writeln!(out, "{note}"))?;
    if by.is_none() && !summary.results.is_empty() {
        writeln!(out, "--by object lists the objects with their messages.")?;
    }
    if !summary.complete {
        writeln!(out, "\n{}", paint(Tone::WARNING, "This report is incomplete:"))?;
    }
    summary.gaps.iter().try_for_each(|gap| writeln!(out, "  - {}", printable(&gap.message)))
}

fn conclusion(summary: &Summary) -> String {
    let Totals { namespaces, workloads, objects, counts: AuditCounts { violations, errors, waived } } = summary.total;
    let count = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let Scope { namespace, policy, workload, .. } = &summary.scope;
    let mut scope = policy.iter().map(|name| format!("of the policy {name} ")).collect::<String>();
    scope.extend(workload.iter().map(|name| format!("by a workload named {name} ")));
    scope += &namespace.map_or("in the cluster".to_owned(), |name| format!("in the namespace {name}"));
    let mut text = match (violations, summary.complete) {
        (0, true) if summary.note.is_some() => format!("No violations {scope}, among the objects that exist."),
        (0, true) => format!("No violations {scope}."),
        (0, false) => format!("It is not known whether there are violations {scope}."),
        (_, is_complete) => format!(
            "{}{} by {} of {}, in {}.",
            if is_complete { "" } else { "At least " },
            count(violations as usize, "violation"),
            count(objects, "object"),
            count(workloads, "workload"),
            count(namespaces, "namespace"),
        ),
    };
    for (number, noun) in [(errors, "error"), (waived, "waived result")].into_iter().filter(|(number, _)| *number > 0) {
        text += &format!(" {}.", count(number as usize, noun));
    }
    text
}

fn write_aligned(out: &mut impl Write, headings: &[&str], rows: impl Iterator<Item = Vec<Cell>>) -> io::Result<()> {
    let shown = |cell| match cell {
        Cell::Text(text) if text.is_empty() => "-".to_owned(),
        Cell::Text(text) => printable(&text),
        Cell::Count(count) => count.to_string(),
    };
    let mut lines = vec![headings.iter().map(|heading| heading.to_uppercase()).collect_vec()];
    lines.extend(rows.map(|row| row.into_iter().map(shown).collect()));
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or_default();
    let widths: Vec<_> = (0..headings.len() - 1).map(|column| width(column).min(u16::MAX.into())).chain([0]).collect();
    lines.iter().try_for_each(|line| {
        writeln!(out, "{}", line.iter().zip(&widths).map(|(text, width)| format!("{text:width$}")).join("   "))
    })
}

/// A gap is a row too, since a spreadsheet never shows standard error.
pub(super) fn write_csv(out: &mut impl Write, summary: &Summary, level: Level) -> io::Result<()> {
    let field = |cell: Cell| match cell {
        Cell::Text(text) => csv_text(&text),
        Cell::Count(count) => count.to_string(),
    };
    let headings = headings(level);
    write!(out, "{}\r\n", headings.join(","))?;
    let gaps = summary.gaps.iter().map(|gap| format!("Incomplete: {}", gap.message));
    for remark in gaps.chain(summary.note.map(|note| format!("Note: {note}"))) {
        write!(out, "{}{}\r\n", csv_text(&remark), ",".repeat(headings.len() - 1))?;
    }
    rows(summary, level).try_for_each(|row| write!(out, "{}\r\n", row.into_iter().map(field).join(",")))
}

/// An apostrophe keeps a spreadsheet from reading the text as a formula, a number, a date or a truth value.
fn csv_text(text: &str) -> String {
    const MONTH: &str =
        "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|(sept?|nov|dec)(ember)?|oct(ober)?";
    static CONVERTED: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(&format!(r"(?i-u)^(true|false|({MONTH})[-./ ]?\d[-./ ,\d]*)$")).expect("a fixed pattern")
    });
    // Where the list separator is a semicolon, a cell may start in the middle of a quoted field.
    static INNER_FORMULA: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#";([\s"]*[-=+@＝＋－＠])"#).expect("a fixed pattern"));
    let text = printable(text);
    let is_plain = text.is_empty() || text.starts_with(char::is_alphabetic) && !CONVERTED.is_match(&text);
    let text = INNER_FORMULA.replace_all(&text, ";'$1").replace('"', r#""""#);
    format!(r#""{}{text}""#, if is_plain { "" } else { "'" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_stays_text_and_stays_one_cell() {
        for text in ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "＝1", "0123", "1e5", "mar-1", "TRUE"] {
            assert_eq!(csv_text(text), format!(r#""'{text}""#));
        }
        assert_eq!(csv_text("\t=1"), r#""'\t=1""#);
        assert_eq!(csv_text("a\",\r\n=1; =2; b"), r#""a"",\r\n=1;' =2; b""#);
        assert_eq!(csv_text("a\u{2028}b\u{2029}"), r#""a\u{2028}b\u{2029}""#);
        assert_eq!([csv_text(""), csv_text("market-1")], [r#""""#, r#""market-1""#]);
    }
}
