//! The results of `witgate test`, in the three forms that `gator test` prints.

use std::{
    fmt::Write as _,
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use serde::Serialize;
use serde_json::{Value, json};
use witgate_api::resources::Action;
use witgate_compat::TARGET;

use crate::offline::{Format, describe, write_json};

/// One message of one policy about one object.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Violation {
    pub(super) target: &'static str,
    pub(super) msg: String,
    /// None for a policy's failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) metadata: Option<Value>,
    pub(super) constraint: Arc<Value>,
    pub(super) enforcement_action: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) scoped_actions: Vec<Action>,
    pub(super) violating_object: Arc<Value>,
    pub(super) trace: Option<String>,
}

impl Violation {
    pub(super) fn denies(&self) -> bool {
        self.enforcement_action == Action::Deny.name() || self.scoped_actions.contains(&Action::Deny)
    }

    fn line(&self) -> String {
        let policy = self.constraint["metadata"]["name"].as_str().unwrap_or_default();
        format!("{}: [{}] Message: {}", describe(&self.violating_object), quote(policy), quote(&self.msg))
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
pub(super) fn stats_entry(object: &Value, took: Duration) -> Value {
    let source = json!({"type": "engine", "value": "witgate"});
    let stats = [json!({"name": "runTimeNS", "value": u64::try_from(took.as_nanos()).ok(), "source": source})];
    json!({"scope": "object", "statsFor": describe(object), "stats": stats})
}

pub(super) fn write(
    out: &mut impl Write,
    format: Option<Format>,
    violations: &[Violation],
    stats: Option<Vec<Value>>,
) -> io::Result<()> {
    #[derive(Serialize)]
    struct WithStats<'a> {
        results: Option<&'a [Violation]>,
        stats: Vec<Value>,
    }
    // gator prints null where there are none.
    let results = Some(violations).filter(|violations| !violations.is_empty());
    match (format, stats) {
        (Some(Format::Json), None) => write_json(out, &results),
        (Some(Format::Json), Some(stats)) => write_json(out, &WithStats { results, stats }),
        (Some(Format::Yaml), stats) => {
            let results: Value = violations.iter().map(Violation::for_yaml).collect();
            let all = if stats.is_some() { json!({"results": results, "stats": stats}) } else { results };
            out.write_all(witgate_manifest::to_yaml(&all).as_bytes())
        }
        (None, _) => violations.iter().try_for_each(|violation| {
            writeln!(out, "{}", violation.line())?;
            violation.trace.iter().try_for_each(|trace| writeln!(out, "Trace: {trace}"))
        }),
    }
}

/// As Go's `%q`.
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
