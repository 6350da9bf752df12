//! Conversions from and to text, and searches in it, where the `cel` crate differs from Kubernetes.

use cel::{
    Env,
    common::types::{CelDouble, CelInt, CelString, CelUInt},
};
use witgate_engine_kit::{go, go_float};

use super::Declared;
use crate::value::Value;

pub(super) fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        function "@string" => |double: CelDouble| go_float(*double.inner());
        function "@int" => |text: CelString| text.parse::<i64>().map_err(|_| not_convertible("int"))?;
        function "@uint" => |text: CelString| unsigned(text).ok_or_else(|| not_convertible("uint"))?;
        function "@double" => |text: CelString| go::parse_float(text).ok_or_else(|| not_convertible("double"))?;
        function "@bool" => |text: CelString| truth(text).ok_or_else(|| not_convertible("bool"))?;
        function "jsonpatch.escapeKey" => |key: CelString| key.replace('~', "~0").replace('/', "~1");
        method "@indexOf" => |text: CelString, part: CelString, start: CelInt| search(text, part, *start.inner(), first)?;
        method "@lastIndexOf" => |text: CelString, part: CelString, end: CelInt| search(text, part, *end.inner(), last)?;
    }
    Ok(())
}

fn not_convertible(wanted: &str) -> String {
    format!("type conversion error from 'string' to '{wanted}'")
}

fn truth(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

fn unsigned(text: &str) -> Option<Value> {
    Some(Box::new(CelUInt::from(text.parse::<u64>().ok().filter(|_| !text.starts_with('+'))?)))
}

/// The byte at which a part starts, searching from a byte on.
type Search = fn(&str, &str, usize) -> Option<usize>;

fn first(text: &str, part: &str, start: usize) -> Option<usize> {
    Some(start + text[start..].find(part)?)
}

fn last(text: &str, part: &str, start: usize) -> Option<usize> {
    text[..text.floor_char_boundary(start + part.len())].rfind(part)
}

/// Positions count characters. An empty part is found at any position, even one outside the text.
fn search(text: &str, part: &str, position: i64, search: Search) -> Result<i64, String> {
    if part.is_empty() {
        return Ok(position);
    } else if position < 0 {
        return Err(format!("index out of range: {position}"));
    }
    let start = usize::try_from(position).ok().and_then(|position| text.char_indices().nth(position));
    let found = start.and_then(|(start, _)| search(text, part, start));
    Ok(found.map_or(-1, |at| text[..at].chars().count() as i64))
}
