//! Values as text: Rego's own notation, and JSON as Go writes it.

use std::{
    borrow::Cow,
    fmt::{self, Write},
};

use witgate_engine_kit::go::write_quoted;

use super::{KeyValue, Value, View, number::Digits};

/// Rego's notation, as `sprintf("%v")` shows a collection.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        write_rego(&mut text, *self);
        f.write_str(&text)
    }
}

pub(crate) fn write_rego(out: &mut String, value: Value) {
    match value.view() {
        View::Null => out.push_str("null"),
        View::Bool(truth) => out.push_str(if truth { "true" } else { "false" }),
        View::Integer(integer) => _ = write!(out, "{integer}"),
        View::Decimal(text) => out.push_str(text),
        View::String(text) => write_quoted(out, text, false),
        View::Array(items) => write_list(out, ['[', ']'], ", ", items, |out, &item| write_rego(out, item)),
        View::Set([]) => out.push_str("set()"),
        View::Set(items) => write_list(out, ['{', '}'], ", ", items, |out, &item| write_rego(out, item)),
        View::Object(entries) => write_list(out, ['{', '}'], ", ", entries, |out, &[key, value]| {
            write_rego(out, key);
            out.push_str(": ");
            write_rego(out, value);
        }),
    }
}

/// A string as it is, and anything else in Rego's notation.
pub(crate) fn write_bare(out: &mut String, value: Value) {
    match value.as_str() {
        Some(text) => out.push_str(text),
        None => write_rego(out, value),
    }
}

fn write_list<T>(out: &mut String, ends: [char; 2], gap: &str, items: &[T], mut write: impl FnMut(&mut String, &T)) {
    out.push(ends[0]);
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            out.push_str(gap);
        }
        write(out, item);
    }
    out.push(ends[1]);
}

/// Sets become arrays, and a key that is not a string becomes its JSON text.
pub(crate) fn to_json(value: Value) -> String {
    let mut out = String::new();
    write_json(&mut out, value, None);
    out
}

/// With `indent`, each item goes on a new line: the first text is this level's margin, the second is one step.
pub(crate) fn write_json(out: &mut String, value: Value, indent: Option<(&str, &str)>) {
    let deeper = indent.map(|(margin, step)| ([margin, step].concat(), step));
    let inner = deeper.as_ref().map(|(margin, step)| (margin.as_str(), *step));
    let new_line = |out: &mut String, indent: Option<(&str, &str)>| {
        if let Some((margin, _)) = indent {
            out.extend(["\n", margin]);
        }
    };
    let length = match value.view() {
        View::String(text) => return write_json_string(out, text),
        View::Decimal(text) if !is_json_number(text) => return out.push_str(&Digits::parse(text).general(21)),
        View::Array(items) | View::Set(items) => {
            write_list(out, ['[', ']'], ",", items, |out, &item| {
                new_line(out, inner);
                write_json(out, item, inner);
            });
            items.len()
        }
        View::Object(entries) => {
            write_list(out, ['{', '}'], ",", &named_entries(entries), |out, (name, value)| {
                new_line(out, inner);
                write_json_string(out, name);
                out.push_str(if inner.is_some() { ": " } else { ":" });
                write_json(out, *value, inner);
            });
            entries.len()
        }
        _ => return write_rego(out, value),
    };
    if length > 0 && indent.is_some() {
        let close = out.pop();
        new_line(out, indent);
        out.extend(close);
    }
}

/// `to_number` keeps a spelling such as `007`, `+1` or `.5`, as in OPA.
fn is_json_number(text: &str) -> bool {
    let mantissa = text.strip_prefix('-').unwrap_or(text).split(['e', 'E']).next().unwrap_or(text);
    let whole = mantissa.split('.').next().unwrap_or(mantissa);
    (whole == "0" || whole.starts_with(|first| matches!(first, '1'..='9'))) && !mantissa.ends_with('.')
}

/// An object's entries under their JSON names, in order.
fn named_entries(entries: &[KeyValue]) -> Vec<(Cow<'_, str>, Value)> {
    let mut named = Vec::with_capacity(entries.len());
    for [key, value] in entries.iter().rev() {
        let name = key.as_str().map_or_else(|| Cow::Owned(to_json(*key)), Cow::Borrowed);
        named.push((name, *value));
    }
    named.sort_by(|a, b| a.0.cmp(&b.0));
    named.dedup_by(|a, b| a.0 == b.0);
    named
}

pub(crate) fn write_json_string(out: &mut String, text: &str) {
    out.push('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => out.extend(['\\', c]),
            '\u{8}' => out.push_str("\\b"),
            '\u{c}' => out.push_str("\\f"),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            ..' ' | '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => _ = write!(out, "\\u{:04x}", u32::from(c)),
            _ => out.push(c),
        }
    }
    out.push('"');
}
