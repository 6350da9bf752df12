//! Arithmetic. As in sprig, what cannot be read as a number counts as 0.

use super::count;
use crate::value::Value;

functions! {
    "int" "int64" => |value: &Value| to_int(value);
    "float64" => |value: &Value| to_float(value);
    "atoi" => |text: &str| text.parse().unwrap_or(0_i64);
    "toDecimal" => |value: &Value| i64::from_str_radix(&value.to_string(), 8).unwrap_or(0);
    "add1" => |value: &Value| to_int(value).wrapping_add(1);
    "add" => |values: Vec<&Value>| values.into_iter().map(to_int).fold(0, i64::wrapping_add);
    "sub" => |left: &Value, right: &Value| to_int(left).wrapping_sub(to_int(right));
    "mul" => |first: &Value, rest: Vec<&Value>| ints(first, rest, i64::wrapping_mul);
    "div" => |left: &Value, right: &Value| to_int(left).checked_div(to_int(right)).ok_or(BY_ZERO)?;
    "mod" => |left: &Value, right: &Value| to_int(left).checked_rem(to_int(right)).ok_or(BY_ZERO)?;
    "max" "biggest" => |first: &Value, rest: Vec<&Value>| ints(first, rest, i64::max);
    "min" => |first: &Value, rest: Vec<&Value>| ints(first, rest, i64::min);

    "add1f" => |value: &Value| decimal(to_float(value), 1.0, to_float(value) + 1.0);
    "addf" => |values: Vec<&Value>| floats(&Value::Nil, values, |left, right| decimal(left, right, left + right));
    "subf" => |first: &Value, rest: Vec<&Value>| floats(first, rest, |left, right| decimal(left, right, left - right));
    "mulf" => |first: &Value, rest: Vec<&Value>| floats(first, rest, |left, right| rounded(left * right, places(left) + places(right)));
    "divf" => |first: &Value, rest: Vec<&Value>| Some(floats(first, rest, divide)).filter(|result| result.is_finite()).ok_or(BY_ZERO)?;
    "maxf" => |first: &Value, rest: Vec<&Value>| floats(first, rest, f64::max);
    "minf" => |first: &Value, rest: Vec<&Value>| floats(first, rest, f64::min);
    "ceil" => |value: &Value| to_float(value).ceil();
    "floor" => |value: &Value| to_float(value).floor();
    "round" => |value: &Value, places: i64, from: Vec<&Value>| round(to_float(value), places, from.first().copied().map_or(0.5, to_float));

    "until" => |stop: i64| Value::from_iter(steps(0, stop, if stop < 0 { -1 } else { 1 })?);
    "untilStep" => |start: i64, stop: i64, step: i64| Value::from_iter(steps(start, stop, step)?);
    "seq" => |bounds: Vec<i64>| sequence(&bounds)?;
}

const BY_ZERO: &str = "division by zero";

pub(super) fn to_int(value: &Value) -> i64 {
    match value {
        Value::Int(value) => *value,
        Value::String(text) => parse_int(text).unwrap_or(0),
        other => to_float(other) as i64,
    }
}

/// A Go integer literal, where `010` is 8, perhaps with a fraction of zeros.
fn parse_int(text: &str) -> Option<i64> {
    let whole = text.split_once('.').filter(|(_, zeros)| !zeros.is_empty() && zeros.bytes().all(|c| c == b'0'));
    let whole = whole.map_or(text, |(whole, _)| whole).replace('_', "").to_ascii_lowercase();
    let (sign, unsigned) = whole.split_at(usize::from(whole.starts_with(['+', '-'])));
    let prefixes = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8), ("", 10)];
    let (digits, radix) =
        prefixes.into_iter().find_map(|(prefix, radix)| Some((unsigned.strip_prefix(prefix)?, radix)))?;
    i64::from_str_radix(&format!("{sign}0{digits}"), radix).ok()
}

fn to_float(value: &Value) -> f64 {
    match value {
        Value::Bool(value) => f64::from(*value),
        Value::Int(value) => *value as f64,
        Value::Float(value) => *value,
        Value::String(text) => text.parse().unwrap_or(0.0),
        _ => 0.0,
    }
}

fn ints(first: &Value, rest: Vec<&Value>, operation: fn(i64, i64) -> i64) -> i64 {
    rest.into_iter().map(to_int).fold(to_int(first), operation)
}

fn floats(first: &Value, rest: Vec<&Value>, operation: fn(f64, f64) -> f64) -> f64 {
    rest.into_iter().map(to_float).fold(to_float(first), operation)
}

fn places(value: f64) -> usize {
    value.to_string().split_once('.').map_or(0, |(_, fraction)| fraction.len())
}

fn rounded(value: f64, places: usize) -> f64 {
    format!("{value:.places$}").parse().unwrap_or(value)
}

/// sprig computes in decimal, so 0.1 + 0.2 is 0.3.
fn decimal(left: f64, right: f64, sum: f64) -> f64 {
    rounded(sum, places(left).max(places(right)))
}

/// sprig keeps 16 decimal places. Dividing whole numbers first keeps 0.3 / 0.1 at 3.
fn divide(left: f64, right: f64) -> f64 {
    let scale = 10_f64.powi(places(left).max(places(right)) as i32);
    rounded((left * scale).round() / (right * scale).round(), 16)
}

fn round(value: f64, places: i64, from: f64) -> f64 {
    let scale = 10_f64.powf(places as f64);
    let scaled = value * scale;
    (if scaled.fract() >= from { scaled.ceil() } else { scaled.floor() }) / scale
}

fn steps(start: i64, stop: i64, step: i64) -> Result<impl Iterator<Item = i64>, String> {
    let leads_there = step != 0 && (stop > start) == (step > 0);
    let length = if leads_there { count(start.abs_diff(stop).div_ceil(step.unsigned_abs()))? } else { 0 };
    Ok((0..length as i64).map(move |at| start.wrapping_add(at.wrapping_mul(step))))
}

fn sequence(bounds: &[i64]) -> Result<String, String> {
    let (start, step, last) = match *bounds {
        [last] => (1, None, last),
        [start, last] => (start, None, last),
        [start, step, last] => (start, Some(step), last),
        _ => return Ok(String::new()),
    };
    let direction = if last < start { -1 } else { 1 };
    let numbers = steps(start, last.saturating_add(direction), step.unwrap_or(direction))?;
    Ok(numbers.map(|number| number.to_string()).collect::<Vec<_>>().join(" "))
}
