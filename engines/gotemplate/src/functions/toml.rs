//! TOML, laid out as Helm lays it out.

use serde_json::Value as Json;

use crate::value::{Entries, MapKind, Value};

functions! {
    "toToml" => |value: &Value| match value {
        Value::Nil => Err("the value is missing")?,
        // As in Helm, the text of a failure is the result.
        _ => document(&plain(value)).unwrap_or_else(str::to_owned),
    };
}

type Written<T> = Result<T, &'static str>;

/// A struct has its JSON names, as in `toJson`.
fn plain(value: &Value) -> Value {
    match value {
        Value::Struct(value) => value.json.clone(),
        _ => value.clone(),
    }
}

/// An empty map of strings stands for Go's nil map.
fn is_nil(value: &Value) -> bool {
    matches!(value, Value::Nil)
        || (matches!(value, Value::Map(map) if map.kind == MapKind::Strings) && !value.is_true())
}

fn is_map(value: &Value) -> bool {
    matches!(value, Value::Map(_) | Value::Struct(_))
}

/// Whether it is written under headers of its own.
fn is_table(value: &Value) -> bool {
    match value {
        Value::List(items) => !items.is_empty() && items.iter().all(is_map),
        _ => is_map(value) && !is_nil(value),
    }
}

/// A map's tables, and its other entries.
fn partition(map: &Value) -> (Entries, Entries) {
    match plain(map) {
        Value::Map(map) => map.entries.borrow().clone().into_iter().partition(|(_, value)| is_table(value)),
        _ => Default::default(),
    }
}

fn document(value: &Value) -> Written<String> {
    let mut out = String::new();
    match value {
        Value::Map(_) => write_table(&mut out, &[], value)?,
        _ if is_table(value) => return Err("toml: top-level values must be Go maps or structs"),
        _ => out = inline(value)?,
    }
    Ok(out)
}

fn write_table(out: &mut String, path: &[String], table: &Value) -> Written<()> {
    let indent = "  ".repeat(path.len());
    let (tables, others) = partition(table);
    for (name, value) in others.iter().filter(|(_, value)| !is_nil(value)) {
        out.push_str(&format!("{indent}{} = {}\n", key(name), inline(value)?));
    }
    for (name, value) in &tables {
        let inner = [path, &[key(name)]].concat();
        let (header, items, is_set_apart) = match value {
            Value::List(items) => (format!("[[{}]]", inner.join(".")), &**items, true),
            _ => (format!("[{}]", inner.join(".")), std::slice::from_ref(value), path.is_empty()),
        };
        for item in items {
            let gap = if is_set_apart && !out.is_empty() { "\n" } else { "" };
            out.push_str(&format!("{gap}{indent}{header}\n"));
            write_table(out, &inner, item)?;
        }
    }
    Ok(())
}

fn inline(value: &Value) -> Written<String> {
    Ok(match value {
        _ if is_nil(value) => return Err("toml: cannot encode array with nil element"),
        Value::String(text) => string(text),
        Value::Float(number) if !number.is_finite() => number.to_string().to_lowercase(),
        Value::Float(_) if !value.to_string().contains(['.', 'e']) => format!("{value}.0"),
        Value::List(items) => format!("[{}]", items.iter().map(inline).collect::<Written<Vec<_>>>()?.join(", ")),
        Value::Map(_) | Value::Struct(_) => {
            let (tables, others) = partition(value);
            let last = tables.len() + others.len();
            let mut out = String::from('{');
            // As in Helm, a comma follows an entry even if all later entries are left out.
            for (number, (name, value)) in (1..).zip(others.iter().chain(&tables)) {
                if !is_nil(value) {
                    out.push_str(&format!(
                        "{} = {}{}",
                        key(name),
                        inline(value)?,
                        if number < last { ", " } else { "" }
                    ));
                }
            }
            out + "}"
        }
        _ => value.to_string(),
    })
}

fn key(name: &str) -> String {
    let is_bare = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_bare { name.to_owned() } else { string(name) }
}

fn string(text: &str) -> String {
    Json::from(text).to_string().replace('\x7f', "\\u007f")
}
