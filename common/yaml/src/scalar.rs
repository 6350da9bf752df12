//! What a scalar's text means to kubectl.

use std::{
    fmt::{Display, LowerExp},
    str::FromStr,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Number, Value};

use crate::Cause;

/// What a bare scalar is, before JSON narrows it.
enum Plain {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text,
}

fn classify(text: &str) -> Plain {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Plain::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => Plain::Bool(true),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => Plain::Bool(false),
        ".nan" | ".NaN" | ".NAN" => Plain::Float(f64::NAN),
        ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => Plain::Float(f64::INFINITY),
        "-.inf" | "-.Inf" | "-.INF" => Plain::Float(f64::NEG_INFINITY),
        _ => number(text).unwrap_or(Plain::Text),
    }
}

fn number(text: &str) -> Option<Plain> {
    let between_digits = |(at, _)| {
        let digit = |at: usize| text.as_bytes().get(at).is_some_and(u8::is_ascii_digit);
        digit(at - 1) && digit(at + 1)
    };
    match text.as_bytes().first()? {
        b'0'..=b'9' | b'+' | b'-' => {}
        b'.' if text.match_indices('_').all(between_digits) => {}
        _ => return None,
    }
    let text = text.replace('_', "");
    // Rust would also read `inf` and `nan`, and Go refuses what overflows.
    integer(&text).or_else(|| text.parse().ok().filter(|float: &f64| float.is_finite()).map(Plain::Float))
}

fn integer(text: &str) -> Option<Plain> {
    if let Some(Ok(signed)) = text.strip_prefix("0b").map(|digits| i64::from_str_radix(digits, 2)) {
        return Some(Plain::Integer(signed));
    }
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    let size = u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    match i64::try_from(if text.starts_with('-') { -i128::from(size) } else { i128::from(size) }) {
        Ok(integer) => Some(Plain::Integer(integer)),
        Err(_) => (unsigned == text).then_some(Plain::Float(size as f64)),
    }
}

/// The value of a bare scalar, such as `no`, `010` or `1e3`.
pub fn resolve_plain(text: &str) -> Result<Value, Cause> {
    Ok(match classify(text) {
        Plain::Null => Value::Null,
        Plain::Bool(value) => value.into(),
        Plain::Integer(value) => value.into(),
        // kubectl passes a number through JSON text, where a whole float comes back as an integer.
        Plain::Float(value) => match (value.fract() == 0.0).then(|| value.to_string().parse::<i64>()) {
            Some(Ok(whole)) => whole.into(),
            _ => Number::from_f64(value).ok_or(Cause::NotFinite)?.into(),
        },
        Plain::Text => text.into(),
    })
}

/// The value of a bare key, where a float is spelt as Go prints a 32-bit one.
pub(crate) fn resolve_key(text: &str) -> Result<Value, Cause> {
    let Plain::Float(value) = classify(text) else { return resolve_plain(text) };
    Ok(match &*go_float(value as f32) {
        "NaN" => ".nan",
        "+Inf" => ".inf",
        "-Inf" => "-.inf",
        finite => finite,
    }
    .into())
}

/// A float as Go prints it by default, such as `1.5` or `1e+06`.
pub fn go_float<F: Display + LowerExp + FromStr + PartialEq>(value: F) -> String {
    let shortest = format!("{value:e}");
    // Of two spellings that are as short and as near, Go takes the even one and Rust the larger.
    let places = shortest.split_once('.').and_then(|(_, rest)| rest.find('e')).unwrap_or(0);
    let even = Some(format!("{value:.places$e}")).filter(|even| even.parse().is_ok_and(|read: F| read == value));
    let scientific = even.as_deref().unwrap_or(&shortest);
    match scientific.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((_, power @ -4..6)) if scientific != shortest => format!("{value:.*}", (places as i32 - power) as usize),
        Some((_, -4..6)) => value.to_string(),
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => format!("{value:+}").replace("inf", "Inf"),
    }
}

pub(crate) fn resolve_tagged(text: &str, tag: &str) -> Result<Value, Cause> {
    let invalid = || Cause::Tag(tag.to_owned());
    match (tag, classify(text)) {
        ("float", Plain::Integer(whole)) => resolve_plain(&format!("{:e}", whole as f64)),
        ("null", Plain::Null) | ("bool", Plain::Bool(_)) | ("int", Plain::Integer(_)) | ("float", Plain::Float(_)) => {
            resolve_plain(text)
        }
        ("null" | "bool" | "int" | "float", _) => Err(invalid()),
        ("binary", _) => {
            let bytes = STANDARD.decode(text.replace(['\r', '\n'], "")).map_err(|_| invalid())?;
            Ok(String::from_utf8_lossy(&bytes).into())
        }
        _ => Ok(text.into()),
    }
}

pub(crate) fn key_text(key: Value) -> Result<String, Cause> {
    match key {
        Value::String(text) => Ok(text),
        Value::Bool(_) | Value::Number(_) => Ok(key.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => Err(Cause::Key),
    }
}

/// Whether a bare scalar with this text is a string.
pub(crate) fn is_text(text: &str) -> bool {
    matches!(classify(text), Plain::Text)
}
