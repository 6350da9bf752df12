//! The keywords that look at one value alone, and how values are named in messages.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{Timestamp, civil::Date};
use serde_json::Value;

const SHOWN_CHARACTERS: usize = 60;
const SHOWN_CHOICES: usize = 20;

pub(super) fn wrong_type(schema: &Value, value: &Value) -> Option<String> {
    let types: Vec<&str> = match &schema["type"] {
        _ if schema["x-kubernetes-int-or-string"] == true => vec!["integer", "string"],
        Value::String(only) if !only.is_empty() => vec![only],
        Value::Array(several) => several.iter().filter_map(Value::as_str).collect(),
        _ => return None,
    };
    if types.iter().any(|name| has_type(value, name)) {
        return None;
    }
    let wanted: Vec<&str> =
        types.iter().filter(|name| **name != "null" || types.len() == 1).map(|name| noun(name)).collect();
    let hint = match value {
        Value::Bool(_) if types.contains(&"string") => "; quote it, since YAML reads yes, no, on and off as booleans",
        Value::Number(_) if types.contains(&"string") => "; quote it",
        _ => "",
    };
    Some(format!("expected {}, found {}{hint}", wanted.join(" or "), show(value)))
}

fn has_type(value: &Value, name: &str) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) => {
            name == "number" || name == "integer" && number.as_f64().is_some_and(|n| n.fract() == 0.0)
        }
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}

fn noun(name: &str) -> &str {
    match name {
        "boolean" => "true or false",
        "integer" => "an integer",
        "number" => "a number",
        "string" => "a string",
        "array" => "a list",
        "object" => "a map",
        other => other,
    }
}

pub(super) fn quote(text: &str) -> String {
    match text.char_indices().nth(SHOWN_CHARACTERS) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn show(value: &Value) -> String {
    match value {
        Value::String(text) => quote(text),
        Value::Array(_) => noun("array").to_owned(),
        Value::Object(_) => noun("object").to_owned(),
        other => other.to_string(),
    }
}

/// Equality in which `1` is `1.0`.
pub(super) fn same(left: &Value, right: &Value) -> bool {
    left == right || (left.is_f64() != right.is_f64() && left.as_f64().is_some_and(|n| Some(n) == right.as_f64()))
}

pub(super) fn not_among<'a>(choices: impl Iterator<Item = &'a Value>, value: &Value) -> String {
    let mut shown: Vec<String> = choices.filter(|choice| !choice.is_null()).take(SHOWN_CHOICES + 1).map(show).collect();
    if let Some(last) = shown.get_mut(SHOWN_CHOICES) {
        *last = "…".to_owned();
    }
    format!("expected one of {}, found {}", shown.join(", "), show(value))
}

pub(super) fn out_of_bounds(schema: &Value, value: &Value) -> Option<String> {
    match value {
        Value::Number(number) => number_out_of_bounds(schema, number.as_f64()?),
        Value::String(text) => wrong_size(schema, ["minLength", "maxLength"], text.chars().count(), "characters")
            .or_else(|| wrong_format(schema["format"].as_str()?, text)),
        Value::Array(items) => wrong_size(schema, ["minItems", "maxItems"], items.len(), "items"),
        Value::Object(fields) => wrong_size(schema, ["minProperties", "maxProperties"], fields.len(), "fields"),
        _ => None,
    }
}

fn wrong_size(schema: &Value, keywords: [&str; 2], size: usize, unit: &str) -> Option<String> {
    match keywords.map(|keyword| schema[keyword].as_u64()) {
        [Some(least), _] if (size as u64) < least => Some(format!("has {size} {unit}, and needs at least {least}")),
        [_, Some(most)] if size as u64 > most => Some(format!("has {size} {unit}, and may have at most {most}")),
        _ => None,
    }
}

fn number_out_of_bounds(schema: &Value, number: f64) -> Option<String> {
    let bound = |keyword: &str| schema[keyword].as_f64();
    // OpenAPI 3.0 makes a bound exclusive with a flag beside it.
    let strict = |flag: &str, plain| if schema[flag] == true { bound(plain) } else { bound(flag) };
    let (least, most) = match schema["format"].as_str() {
        Some("int32") => (Some(i32::MIN.into()), Some(i32::MAX.into())),
        Some("uint32") => (Some(0.0), Some(u32::MAX.into())),
        _ => (None, None),
    };
    let is_off_step = |step: &f64| *step > 0.0 && (number / step - (number / step).round()).abs() > 1e-9;
    let broken = [
        ("more than", strict("exclusiveMinimum", "minimum").filter(|limit| number <= *limit)),
        ("less than", strict("exclusiveMaximum", "maximum").filter(|limit| number >= *limit)),
        ("at least", bound("minimum").or(least).filter(|limit| number < *limit)),
        ("at most", bound("maximum").or(most).filter(|limit| number > *limit)),
        ("a multiple of", bound("multipleOf").filter(is_off_step)),
    ];
    broken.into_iter().find_map(|(relation, limit)| Some(format!("must be {relation} {}, found {number}", limit?)))
}

/// Other formats are annotations.
fn wrong_format(format: &str, text: &str) -> Option<String> {
    let is_network = |(address, bits): (&str, &str)| match (address.parse::<IpAddr>(), bits.parse::<u8>()) {
        (Ok(address), Ok(bits)) => bits <= if address.is_ipv4() { 32 } else { 128 },
        _ => false,
    };
    let (fits, example) = match format {
        "date-time" => (text.parse::<Timestamp>().is_ok(), "a time such as 2030-01-31T00:00:00Z"),
        "date" => (text.parse::<Date>().is_ok(), "a date such as 2030-01-31"),
        "ipv4" => (text.parse::<Ipv4Addr>().is_ok(), "an IPv4 address"),
        "ipv6" => (text.parse::<Ipv6Addr>().is_ok(), "an IPv6 address"),
        "ip" => (text.parse::<IpAddr>().is_ok(), "an IP address"),
        "cidr" => (text.split_once('/').is_some_and(is_network), "a network such as 10.0.0.0/8"),
        "byte" => (BASE64_STANDARD.decode(text).is_ok(), "base64"),
        _ => return None,
    };
    (!fits).then(|| format!("expected {example}, found {}", quote(text)))
}
