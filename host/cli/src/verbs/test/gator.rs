//! The JSON and the YAML of `gator test`, written one result at a time.
//!
//! Every result repeats its whole object. So an object is formatted once, and its text is copied.

use std::{
    cell::RefCell,
    collections::HashMap,
    io::{self, Write},
    rc::Rc,
};

use serde::{Serialize, Serializer, ser::Error as _};
use serde_json::{Value, json, value::RawValue};
use witgate_api::resources::Action;
use witgate_gatekeeper::translate::TARGET;
use witgate_manifest::to_yaml;
use witgate_semantics::Packed;

use super::{Report, results::Violation};
use crate::output::{self, Streamed};

/// Bytes of formatted objects that are kept. Further objects are formatted for each of their results.
const KEPT_BYTES: usize = 64 << 20;

/// The formatted objects that results still to be written need.
struct Texts<T: ?Sized> {
    /// By the object's address: the results that are left, and the text.
    objects: HashMap<usize, (usize, Option<Rc<T>>)>,
    bytes: usize,
}

impl<T: ?Sized> Texts<T> {
    fn new<'a>(uses: impl Iterator<Item = &'a Packed>) -> Self {
        let mut objects = HashMap::<_, (usize, _)>::new();
        uses.for_each(|object| objects.entry(object.address()).or_default().0 += 1);
        Self { objects, bytes: 0 }
    }

    fn take(&mut self, object: &Packed, format: impl FnOnce(&Value) -> io::Result<Rc<T>>) -> io::Result<Rc<T>> {
        let (left, kept) = self.objects.entry(object.address()).or_default();
        *left = left.saturating_sub(1);
        let text = kept.as_ref().map_or_else(|| format(&object.unpacked()), |text| Ok(text.clone()))?;
        if *left == 0 {
            self.bytes -= kept.take().map_or(0, |text| size_of_val(&*text));
        } else if kept.is_none() && self.bytes < KEPT_BYTES {
            self.bytes += size_of_val(&*text);
            *kept = Some(text.clone());
        }
        Ok(text)
    }
}

/// An object as indented JSON, at the depth of a result's field.
struct Formatted<'a> {
    object: &'a Packed,
    line_start: &'a str,
    texts: &'a RefCell<Texts<RawValue>>,
}

impl Serialize for Formatted<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        if self.object.is_large() {
            return serde_json::from_str::<&RawValue>(self.object.json()).map_err(S::Error::custom)?.serialize(to);
        }
        let format = |object: &Value| {
            let mut text = Vec::new();
            output::write_json(&mut text, object)?;
            let text = String::from_utf8_lossy(text.trim_ascii_end()).replace('\n', self.line_start);
            Ok(RawValue::from_string(text)?.into())
        };
        self.texts.borrow_mut().take(self.object, format).map_err(S::Error::custom)?.serialize(to)
    }
}

/// `stats` are the reports whose times are wanted.
pub(super) fn write_json(out: &mut impl Write, violations: &[&Violation], stats: Option<&[Report]>) -> io::Result<()> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Entry<'a> {
        target: &'static str,
        msg: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        metadata: Option<Value>,
        constraint: Formatted<'a>,
        enforcement_action: &'static str,
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        scoped_actions: &'a [Action],
        violating_object: Formatted<'a>,
        trace: Option<&'a str>,
    }
    #[derive(Serialize)]
    struct WithStats<R, S> {
        results: R,
        stats: S,
    }
    let uses = violations.iter().flat_map(|violation| [&violation.constraint, &violation.violating_object]);
    let texts = &RefCell::new(Texts::new(uses));
    let line_start = &format!("\n{}", "    ".repeat(2 + usize::from(stats.is_some())));
    let entries = || {
        violations.iter().map(|violation| Entry {
            target: TARGET,
            msg: &violation.msg,
            metadata: metadata(violation),
            constraint: Formatted { object: &violation.constraint, line_start, texts },
            enforcement_action: violation.enforcement_action,
            scoped_actions: &violation.scoped_actions,
            violating_object: Formatted { object: &violation.violating_object, line_start, texts },
            trace: violation.trace.as_deref(),
        })
    };
    // gator prints null where there are none.
    let results = (!violations.is_empty()).then_some(Streamed(entries));
    match stats {
        None => output::write_json(out, &results),
        Some(reports) => {
            output::write_json(out, &WithStats { results, stats: Streamed(|| reports.iter().map(stats_entry)) })
        }
    }
}

/// gator's YAML has other names and nesting than its JSON. A list under a key is not indented, so each item can be
/// written as a list of its own.
pub(super) fn write_yaml(out: &mut impl Write, violations: &[&Violation], stats: Option<&[Report]>) -> io::Result<()> {
    let heading = |key: &str, is_empty: bool| format!("{key}:{}\n", if is_empty { " []" } else { "" });
    if stats.is_some() {
        out.write_all(heading("results", violations.is_empty()).as_bytes())?;
    } else if violations.is_empty() {
        writeln!(out, "[]")?;
    }
    let mut texts = Texts::<str>::new(violations.iter().map(|violation| &violation.violating_object));
    let last_field = |object: &Value| Ok(to_yaml(&json!([{"violatingObject": object}])).replacen('-', " ", 1).into());
    for violation in violations {
        let result = json!({
            "target": TARGET,
            "msg": violation.msg,
            "metadata": metadata(violation).unwrap_or_else(|| json!({})),
            "constraint": {"object": violation.constraint},
            "enforcementaction": violation.enforcement_action,
            "scopedenforcementactions": violation.scoped_actions,
        });
        out.write_all(to_yaml(&json!([{"result": result, "trace": violation.trace.as_deref()}])).as_bytes())?;
        out.write_all(texts.take(&violation.violating_object, last_field)?.as_bytes())?;
    }
    let Some(reports) = stats else { return Ok(()) };
    out.write_all(heading("stats", reports.is_empty()).as_bytes())?;
    reports.iter().try_for_each(|report| out.write_all(to_yaml(&json!([stats_entry(report)])).as_bytes()))
}

fn metadata(violation: &Violation) -> Option<Value> {
    let details = serde_json::from_str(violation.details.as_ref()?).unwrap_or_else(|_| json!({}));
    Some(json!({"details": details}))
}

/// How long one object took, for `--stats`.
fn stats_entry(Report { name, took, .. }: &Report) -> Value {
    let source = json!({"type": "engine", "value": "witgate"});
    let stats = [json!({"name": "runTimeNS", "value": u64::try_from(took.as_nanos()).ok(), "source": source})];
    json!({"scope": "object", "statsFor": name, "stats": stats})
}
