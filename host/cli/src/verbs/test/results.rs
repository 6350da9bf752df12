//! The results of `witgate test`, in the three forms that `gator test` prints and in those for CI systems.

use std::{
    fmt::Write as _,
    io::{self, Write},
};

use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value, json};
use witgate_api::resources::Action;
use witgate_gatekeeper::translate::TARGET;
use witgate_limits::Limits;
use witgate_semantics::{Packed, kubernetes::text};

use super::{Args, Report};
use crate::{
    offline::describe,
    output::{Output, write_json},
    reports::{self, Check, Level, Places, Remark},
    terminal::{self, Tone, paint, plain},
};

/// On a terminal, this many results get the line of their object.
const EXCERPTS: usize = 50;

/// One message of one policy about one object.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Violation {
    pub(super) target: &'static str,
    pub(super) msg: String,
    /// None for a policy's failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) metadata: Option<Value>,
    pub(super) constraint: Packed,
    pub(super) enforcement_action: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) scoped_actions: Vec<Action>,
    pub(super) violating_object: Packed,
    pub(super) trace: Option<String>,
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

    fn remark(&self) -> Remark {
        let metadata = &self.constraint["metadata"];
        let parts = [&self.constraint["kind"], &metadata["namespace"], &metadata["name"]];
        let rule = parts.into_iter().filter_map(Value::as_str).join("/");
        Remark { rule, level: self.level(), message: self.msg.clone() }
    }

    /// gator's YAML has other names and nesting than its JSON.
    fn for_yaml(&self) -> Value {
        let result = json!({
            "target": TARGET,
            "msg": self.msg,
            "metadata": self.metadata.clone().unwrap_or_else(|| json!({})),
            "constraint": {"object": self.constraint},
            "enforcementaction": self.enforcement_action,
            "scopedenforcementactions": self.scoped_actions,
        });
        json!({"result": result, "violatingObject": self.violating_object, "trace": self.trace})
    }
}

/// How long one object took, for `--stats`.
fn stats_entry(Report { object, took, .. }: &Report) -> Value {
    let source = json!({"type": "engine", "value": "witgate"});
    let stats = [json!({"name": "runTimeNS", "value": u64::try_from(took.as_nanos()).ok(), "source": source})];
    json!({"scope": "object", "statsFor": describe(object.head()), "stats": stats})
}

pub(super) fn write(out: &mut impl Write, args: &Args, reports: &[Report], limits: &Limits) -> io::Result<()> {
    #[derive(Serialize)]
    struct WithStats<'a> {
        results: Option<&'a [&'a Violation]>,
        stats: Vec<Value>,
    }
    if let Some(output @ (Output::Github | Output::Sarif | Output::Junit)) = args.output {
        let mut places = Places::new(args.chart.as_deref(), limits);
        let check = |Report { manifest, violations, object, took, .. }: &Report| {
            let remarks = violations.iter().map(Violation::remark).collect();
            Check { name: describe(object.head()), place: places.of(manifest), took: *took, skipped: false, remarks }
        };
        return reports::write(out, output, &reports.iter().map(check).collect_vec());
    }
    let mut found: Vec<_> =
        reports.iter().flat_map(|report| report.violations.iter().map(move |violation| (violation, report))).collect();
    found.sort_by_key(|(violation, _)| (violation.enforcement_action, &violation.msg));
    let violations: Vec<_> = found.iter().map(|(violation, _)| *violation).collect();
    // gator prints null where there are none.
    let results = Some(&violations[..]).filter(|violations| !violations.is_empty());
    let stats = args.stats.then(|| reports.iter().map(stats_entry).collect::<Vec<_>>());
    match (args.output, stats) {
        (Some(Output::Json), None) => write_json(out, &results),
        (Some(Output::Json), Some(stats)) => write_json(out, &WithStats { results, stats }),
        (Some(_), stats) => {
            let results: Value = violations.iter().map(|violation| violation.for_yaml()).collect();
            let all = if stats.is_some() { json!({"results": results, "stats": stats}) } else { results };
            out.write_all(witgate_manifest::to_yaml(&all).as_bytes())
        }
        (None, _) => found.iter().enumerate().try_for_each(|(index, (violation, report))| {
            let tone = if violation.denies() { Tone::ERROR } else { Tone::WARNING };
            let object = paint(tone, plain(&describe(report.object.head())));
            let policy = text(&violation.constraint["metadata"]["name"]);
            writeln!(out, "{object}: [{}] Message: {}", quote(policy), quote(&violation.msg))?;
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
