//! Writes values in the layout of `kubectl -o yaml`, but never folds a long line.

use serde_json::Value;

use crate::scalar;

/// The parser looks this far for the colon of a key without a `?`.
const LONGEST_SIMPLE_KEY: usize = 128;

/// One document that reads back as `value`, ending in a line break.
pub fn to_string(value: &Value) -> String {
    let mut out = String::new();
    write_value(&mut out, value, 0);
    out
}

/// Continues the current line. Any further lines of a map or list start at `indent`.
fn write_value(out: &mut String, value: &Value, indent: usize) {
    match value {
        Value::Array(items) if !items.is_empty() => {
            for item in items {
                pad(out, indent);
                out.push_str("- ");
                write_value(out, item, indent + 2);
            }
        }
        Value::Object(map) if !map.is_empty() => {
            for (key, value) in map {
                pad(out, indent);
                write_entry(out, key, value, indent);
            }
        }
        Value::String(text) if suits_a_block(text) => write_block(out, text, indent.max(2)),
        Value::String(text) => out.extend([&one_line(text), "\n"]),
        _ => out.extend([&value.to_string(), "\n"]),
    }
}

fn write_entry(out: &mut String, key: &str, value: &Value, indent: usize) {
    let key = one_line(key);
    if key.len() > LONGEST_SIMPLE_KEY {
        out.extend(["? ", &key, "\n"]);
        pad(out, indent);
    } else {
        out.push_str(&key);
    }
    let (separator, indent) = match value {
        Value::Array(items) if !items.is_empty() => (":\n", indent),
        Value::Object(map) if !map.is_empty() => (":\n", indent + 2),
        _ => (": ", indent + 2),
    };
    out.push_str(separator);
    write_value(out, value, indent);
}

fn pad(out: &mut String, indent: usize) {
    if out.ends_with('\n') {
        out.extend(std::iter::repeat_n(' ', indent));
    }
}

fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn suits_a_block(text: &str) -> bool {
    text.contains('\n')
        && !text.starts_with([' ', '\n'])
        && !text.ends_with("\n\n")
        && text.split('\n').all(|line| !line.ends_with(' ') && !line.contains(needs_escape))
}

fn write_block(out: &mut String, text: &str, indent: usize) {
    out.push_str(if text.ends_with('\n') { "|\n" } else { "|-\n" });
    for line in text.lines() {
        pad(out, if line.is_empty() { 0 } else { indent });
        out.extend([line, "\n"]);
    }
}

fn one_line(text: &str) -> String {
    if text.contains(needs_escape) || !scalar::is_text(text) || text == "<<" || is_date_or_time(text) {
        double_quoted(text)
    } else if is_syntax(text) {
        format!("'{}'", text.replace('\'', "''"))
    } else {
        text.to_owned()
    }
}

/// Other YAML 1.1 readers give these a type of their own.
fn is_date_or_time(text: &str) -> bool {
    let shape: String = text.chars().take(11).map(|c| if c.is_ascii_digit() { '0' } else { c }).collect();
    let sexagesimal = |part: &str| (1..=2).contains(&part.len()) && part.parse().is_ok_and(|part: u8| part < 60);
    matches!(&*shape, "0000-00-00" | "0000-00-00T" | "0000-00-00 ")
        || text
            .split_once(':')
            .is_some_and(|(first, rest)| first.parse::<i64>().is_ok() && rest.split(':').all(sexagesimal))
}

fn is_syntax(text: &str) -> bool {
    text.starts_with(|c| " #,[]{}&*!|>'\"%@`".contains(c))
        || text.ends_with([' ', ':'])
        || ["- ", "? ", "---", "..."].iter().any(|start| text.starts_with(start))
        || matches!(text, "-" | "?")
        || text.contains(": ")
        || text.contains(" #")
}

fn double_quoted(text: &str) -> String {
    let mut out = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' | '\n' | '\r' | '\t' => out.extend(c.escape_default()),
            _ if needs_escape(c) => out.push_str(&format!("\\u{:04X}", u32::from(c))),
            _ => out.push(c),
        }
    }
    out + "\""
}
