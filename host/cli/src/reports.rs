//! Results in the forms that CI systems read, each with its file and line.

mod place;

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
    path::Path,
    sync::LazyLock,
    time::Duration,
};

use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
pub(crate) use place::{Place, Places};
use quick_xml::{
    ElementWriter, Writer,
    events::{BytesDecl, BytesText, Event},
};
use regex::Regex;
use serde::Serialize;
use serde_json::{Value, json};
use witgate_manifest::Error;

use crate::{
    offline::BreaksSchema,
    output::{Output, Streamed, print, write_json},
    terminal::{plain, printable},
};

const SARIF_SCHEMA: &str = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";
const NOT_IN_A_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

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

/// Writes `checks` in one of the three forms for CI systems.
pub(crate) fn write(out: &mut impl Write, output: Output, checks: &[Check]) -> io::Result<()> {
    match output {
        Output::Sarif => write_sarif(out, checks),
        Output::Junit => write_junit(out, checks),
        _ => remarks(checks).try_for_each(|(check, remark)| {
            annotate(out, remark.level, &check.place, &remark.rule, &format!("{}: {}", check.name, remark.message))
        }),
    }
}

fn remarks(checks: &[Check]) -> impl Iterator<Item = (&Check, &Remark)> {
    checks.iter().flat_map(|check| check.remarks.iter().map(move |remark| (check, remark)))
}

/// With `-o github`, the errors in files that kept a run from starting are annotations too.
pub(crate) fn annotate_error<T>(output: Option<Output>, result: anyhow::Result<T>) -> anyhow::Result<T> {
    if let (Some(Output::Github), Err(error)) = (output, &result)
        && let Some(faults) = error.downcast_ref::<Error>().or(error.downcast_ref().map(|BreaksSchema(faults)| faults))
    {
        for (file, line, cause) in faults.places() {
            print(|out| annotate(out, Level::Error, &Place::new(Path::new(file), line), "witgate", cause))?;
        }
    }
    result
}

/// Writes a workflow command of GitHub Actions.
fn annotate(out: &mut impl Write, level: Level, place: &Place, title: &str, message: &str) -> io::Result<()> {
    let command = match level {
        Level::Error => "error",
        Level::Warning => "warning",
        Level::Note => "notice",
    };
    let data = |text: &str| plain(&text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A"));
    let property = |text: &str| data(text).replace(':', "%3A").replace(',', "%2C");
    let (file, line) = (property(&place.file), place.line);
    writeln!(out, "::{command} file={file},line={line},title={}::{}", property(title), data(message))
}

/// The Static Analysis Results Interchange Format, version 2.1.0.
fn write_sarif(out: &mut impl Write, checks: &[Check]) -> io::Result<()> {
    #[derive(Serialize)]
    struct Log<R> {
        #[serde(rename = "$schema")]
        schema: &'static str,
        runs: [Run<R>; 1],
        version: &'static str,
    }
    #[derive(Serialize)]
    struct Run<R> {
        results: R,
        tool: Value,
    }
    let rules = Vec::from_iter(remarks(checks).map(|(_, remark)| &*remark.rule).collect::<BTreeSet<_>>());
    let result = |(check, remark): (&Check, &Remark)| {
        let level = match remark.level {
            Level::Error => "error",
            Level::Warning => "warning",
            Level::Note => "note",
        };
        let Place { file, line } = &check.place;
        let scheme = if file.starts_with('/') { "file://" } else { "" };
        let uri = format!("{scheme}{}", utf8_percent_encode(file, NOT_IN_A_PATH));
        let physical = json!({"artifactLocation": {"uri": uri}, "region": {"startLine": line}});
        json!({
            "ruleId": remark.rule,
            "ruleIndex": rules.partition_point(|rule| **rule < *remark.rule),
            "level": level,
            "message": sarif_message(&format!("{}: {}", check.name, remark.message)),
            "locations": [{"physicalLocation": physical, "logicalLocations": [{"fullyQualifiedName": check.name}]}],
        })
    };
    let results = Streamed(|| remarks(checks).map(&result));
    let rules: Value = rules.iter().map(|rule| json!({"id": rule, "shortDescription": sarif_message(rule)})).collect();
    let driver = json!({"name": "witgate", "version": env!("CARGO_PKG_VERSION"), "rules": rules});
    let runs = [Run { results, tool: json!({"driver": driver}) }];
    write_json(out, &Log { schema: SARIF_SCHEMA, runs, version: "2.1.0" })
}

/// In a message `{0}` is a placeholder and `[a](b)` a link. Many viewers show escapes as they are, so only a text that
/// would be misread gets them.
fn sarif_message(text: &str) -> Value {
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

/// JUnit XML: a suite for each file, and in it a case for each check.
fn write_junit(out: &mut impl Write, checks: &[Check]) -> io::Result<()> {
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for check in checks {
        files.entry(&check.place.file).or_default().push(check);
    }
    let mut xml = Writer::new_with_indent(&mut *out, b' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    with_totals(xml.create_element("testsuites"), "witgate", &Vec::from_iter(checks)).write_inner_content(|xml| {
        for (file, checks) in &files {
            let suite = with_totals(xml.create_element("testsuite"), file, checks);
            suite.write_inner_content(|xml| checks.iter().try_for_each(|check| write_case(xml, check)))?;
        }
        Ok(())
    })?;
    writeln!(out)
}

fn with_totals<'a, W>(element: ElementWriter<'a, W>, name: &str, checks: &[&Check]) -> ElementWriter<'a, W> {
    let fails = |check: &&&Check| check.remarks.iter().any(|remark| remark.level == Level::Error);
    element.with_attributes([
        ("name", &*attribute(name)),
        ("tests", &*checks.len().to_string()),
        ("failures", &*checks.iter().filter(fails).count().to_string()),
        ("errors", "0"),
        ("skipped", &*checks.iter().filter(|check| check.skipped).count().to_string()),
        ("time", &*seconds(checks.iter().map(|check| check.took).sum())),
    ])
}

fn write_case(xml: &mut Writer<impl Write>, check: &Check) -> io::Result<()> {
    let Check { name, place, took, skipped, remarks } = check;
    let case = xml.create_element("testcase").with_attributes([
        ("name", &*attribute(name)),
        ("classname", &*attribute(&place.file)),
        ("file", &*attribute(&place.file)),
        ("line", &*place.line.to_string()),
        ("time", &*seconds(*took)),
    ]);
    if remarks.is_empty() && !skipped {
        return case.write_empty().map(drop);
    }
    let (errors, others): (Vec<_>, Vec<_>) = remarks.iter().partition(|remark| remark.level == Level::Error);
    let listed = |remarks: &[&Remark]| {
        let line = |remark: &&Remark| format!("{}:{}: [{}] {}", place.file, place.line, remark.rule, remark.message);
        legal_in_xml(plain(&remarks.iter().map(line).join("\n")))
    };
    let contents = |xml: &mut Writer<_>| {
        if *skipped {
            xml.create_element("skipped").write_empty()?;
        }
        // Readers take one failure for a case.
        if let Some(first) = errors.first() {
            let (message, rule) = (attribute(&first.message), attribute(&first.rule));
            let failure = xml.create_element("failure").with_attributes([("message", &*message), ("type", &*rule)]);
            failure.write_text_content(BytesText::new(&listed(&errors)))?;
        }
        if !others.is_empty() {
            xml.create_element("system-out").write_text_content(BytesText::new(&listed(&others)))?;
        }
        Ok(())
    };
    case.write_inner_content(contents).map(drop)
}

fn attribute(text: &str) -> String {
    legal_in_xml(printable(text))
}

/// XML 1.0 has no way to write U+FFFE or U+FFFF, nor most control characters.
fn legal_in_xml(text: String) -> String {
    text.replace('\u{fffe}', r"\u{fffe}").replace('\u{ffff}', r"\u{ffff}")
}

fn seconds(time: Duration) -> String {
    format!("{:.3}", time.as_secs_f64())
}
