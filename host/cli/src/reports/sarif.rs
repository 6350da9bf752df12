//! The Static Analysis Results Interchange Format, version 2.1.0.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    sync::LazyLock,
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use regex::Regex;
use serde_json::{Value, json};

use super::{Check, Level, Place, Remark, remarks};
use crate::output::write_json;

const SCHEMA: &str = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";
const NOT_IN_A_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) fn write(out: &mut impl Write, checks: &[Check]) -> io::Result<()> {
    let rules = Vec::from_iter(remarks(checks).map(|(_, remark)| &*remark.rule).collect::<BTreeSet<_>>());
    let result = |(check, remark): (&Check, &Remark)| {
        let level = match remark.level {
            Level::Error => "error",
            Level::Warning => "warning",
            Level::Note => "note",
        };
        let physical =
            json!({"artifactLocation": {"uri": uri(&check.place)}, "region": {"startLine": check.place.line}});
        json!({
            "ruleId": remark.rule,
            "ruleIndex": rules.partition_point(|rule| **rule < *remark.rule),
            "level": level,
            "message": message(&format!("{}: {}", check.name, remark.message)),
            "locations": [{"physicalLocation": physical, "logicalLocations": [{"fullyQualifiedName": check.name}]}],
        })
    };
    let results: Value = remarks(checks).map(result).collect();
    let rules: Value = rules.iter().map(|rule| json!({"id": rule, "shortDescription": message(rule)})).collect();
    let driver = json!({"name": "witgate", "version": env!("CARGO_PKG_VERSION"), "rules": rules});
    let run = json!({"tool": {"driver": driver}, "results": results});
    write_json(out, &json!({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}))
}

fn uri(place: &Place) -> String {
    let scheme = if place.file.starts_with('/') { "file://" } else { "" };
    format!("{scheme}{}", utf8_percent_encode(&place.file, NOT_IN_A_PATH))
}

/// In a message `{0}` is a placeholder and `[a](b)` a link. Many viewers show escapes as they are, so only a text that
/// would be misread gets them.
fn message(text: &str) -> Value {
    static BRACES: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{[0-9]+\}|\{\{|\}\}").expect("a fixed pattern"));
    let mut text = text.to_owned();
    if BRACES.is_match(&text) {
        text = text.replace('{', "{{").replace('}', "}}");
    }
    if text.contains("](") {
        text = text.replace('\\', r"\\").replace('[', r"\[").replace(']', r"\]");
    }
    json!({"text": text})
}
