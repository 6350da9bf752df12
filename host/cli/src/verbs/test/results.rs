//! The results of `witgate test`, in the three forms that `gator test` prints and in those for CI systems.

use std::{
    fmt::Write as _,
    io::{self, Write},
    sync::Arc,
};

use itertools::Itertools;
use serde_json::Value;
use witgate_api::{GROUP, resources::Action};
use witgate_limits::Limits;
use witgate_semantics::{Packed, kubernetes::text};

use super::{Args, Report, gator};
use crate::{
    output::Output,
    reports::{self, Check, Level, Places, Remark},
    terminal::{self, Tone, paint, plain},
};

/// On a terminal, this many results get the line of their object.
const EXCERPTS: usize = 50;

/// One message of one policy about one object.
pub(super) struct Violation {
    pub(super) msg: String,
    /// JSON, or empty if the policy gave none. None for a policy's failure.
    pub(super) details: Option<String>,
    pub(super) constraint: Packed,
    pub(super) enforcement_action: &'static str,
    pub(super) scoped_actions: Vec<Action>,
    pub(super) violating_object: Packed,
    pub(super) trace: Option<Arc<str>>,
}

impl Violation {
    pub(super) fn denies(&self) -> bool {
        self.level() == Level::Error
    }

    fn level(&self) -> Level {
        let has = |action: Action| self.enforcement_action == action.name() || self.scoped_actions.contains(&action);
        match (has(Action::Deny), has(Action::Warn)) {
            (true, _) => Level::Error,
            (_, true) => Level::Warning,
            _ => Level::Note,
        }
    }

    /// Ends its line. Other projects' policies keep the lines of their own tools.
    fn suffix(&self) -> &'static str {
        match self.level() {
            _ if text(&self.constraint["apiVersion"]).split('/').next() != Some(GROUP) => "",
            Level::Error => " (deny)",
            Level::Warning => " (warn)",
            Level::Note => " (dryrun)",
        }
    }

    fn remark(&self) -> Remark {
        let metadata = &self.constraint["metadata"];
        let parts = [&self.constraint["kind"], &metadata["namespace"], &metadata["name"]];
        let rule = parts.into_iter().filter_map(Value::as_str).join("/");
        Remark { rule, level: self.level(), message: self.msg.clone() }
    }
}

pub(super) fn write(out: &mut impl Write, args: &Args, reports: &[Report], limits: &Limits) -> io::Result<()> {
    if let Some(output @ (Output::Github | Output::Sarif | Output::Junit)) = args.output {
        let mut places = Places::new(args.chart.as_deref(), limits);
        let check = |Report { manifest, violations, name, took, .. }: &Report| {
            let remarks = violations.iter().map(Violation::remark).collect();
            Check { name: name.clone(), place: places.of(manifest), took: *took, skipped: false, remarks }
        };
        return reports::write(out, output, &reports.iter().map(check).collect_vec());
    }
    let mut found: Vec<_> =
        reports.iter().flat_map(|report| report.violations.iter().map(move |violation| (violation, report))).collect();
    found.sort_by_key(|(violation, _)| (violation.enforcement_action, &violation.msg));
    let violations: Vec<_> = found.iter().map(|(violation, _)| *violation).collect();
    let stats = args.stats.then_some(reports);
    match args.output {
        Some(Output::Json) => gator::write_json(out, &violations, stats),
        Some(_) => gator::write_yaml(out, &violations, stats),
        None => found.iter().enumerate().try_for_each(|(index, (violation, report))| {
            let tone = if violation.denies() { Tone::ERROR } else { Tone::WARNING };
            let object = paint(tone, plain(&report.name));
            let policy = text(&violation.constraint["metadata"]["name"]);
            writeln!(out, "{object}: [{}] Message: {}{}", quote(policy), quote(&violation.msg), violation.suffix())?;
            let is_last_of_object = found.get(index + 1).is_none_or(|(_, next)| !std::ptr::eq(*next, *report));
            if terminal::has_colour() && is_last_of_object && index < EXCERPTS {
                let excerpt = report.manifest.site.error("metadata.name", "");
                writeln!(out, "{}", terminal::point_at(tone, &excerpt))?;
            }
            if let Some(trace) = &violation.trace {
                writeln!(out, "Trace: {}", plain(trace))?;
            }
            Ok(())
        }),
    }
}

/// Quotes `text` as Go's `%q` does.
fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        let code = u32::from(character);
        // Within a string, Rust's debug form escapes just what cannot be printed.
        let is_printable = || format!("a{character}").escape_debug().count() == 2;
        let _ = match character {
            '"' | '\\' => write!(quoted, "\\{character}"),
            '\x07'..='\r' => write!(quoted, "\\{}", char::from(b"abtnvfr"[code as usize - 7])),
            ' '..='~' => write!(quoted, "{character}"),
            ..='\x7f' => write!(quoted, "\\x{code:02x}"),
            _ if is_printable() => write!(quoted, "{character}"),
            ..='\u{ffff}' => write!(quoted, "\\u{code:04x}"),
            _ => write!(quoted, "\\U{code:08x}"),
        };
    }
    quoted + "\""
}

#[cfg(test)]
mod tests {
    #[test]
    fn messages_are_quoted_as_go_quotes_them() {
        let quoted = super::quote("a \"b\" 'c' \\ \n\t\x07\x1b\x7f é e\u{301} \u{a0}\u{200b} 😀\u{e0001}");
        assert_eq!(quoted, "\"a \\\"b\\\" 'c' \\\\ \\n\\t\\a\\x1b\\x7f é e\u{301} \\u00a0\\u200b 😀\\U000e0001\"");
    }
}
