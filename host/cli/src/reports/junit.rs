//! JUnit XML: a suite for each file, and in it a case for each check.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::Duration,
};

use quick_xml::{
    ElementWriter, Writer,
    events::{BytesDecl, BytesText, Event},
};

use super::{Check, Level, Remark};
use crate::terminal::{plain, printable};

pub(super) fn write(out: &mut impl Write, checks: &[Check]) -> io::Result<()> {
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
        legal(plain(&remarks.iter().map(line).collect::<Vec<_>>().join("\n")))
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
    legal(printable(text))
}

/// XML 1.0 has no way to write U+FFFE or U+FFFF, nor most control characters.
fn legal(text: String) -> String {
    text.replace('\u{fffe}', r"\u{fffe}").replace('\u{ffff}', r"\u{ffff}")
}

fn seconds(time: Duration) -> String {
    format!("{:.3}", time.as_secs_f64())
}
