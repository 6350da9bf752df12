//! `string.format` in the version that Kubernetes has, which quotes strings inside lists and groups digits.

use cel::{
    Env,
    common::{
        types::{CelBool, CelBytes, CelDouble, CelDuration, CelInt, CelList, CelMap, CelString, CelTimestamp},
        types::{CelType, CelUInt, Kind},
        value::Val,
    },
};
use witgate_engine_kit::{go, go_float};

use super::{Declared, time};

const DEFAULT_PRECISION: usize = 6;

pub(super) fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        method "@format" => |template: CelString, arguments: CelList| format(template, arguments)?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Clause {
    verb: char,
    precision: usize,
}

/// Text to copy, and the clause that follows it.
fn clauses(mut template: &str) -> Result<Vec<(&str, Option<Clause>)>, String> {
    let mut parts = Vec::new();
    while let Some((text, mut rest)) = template.split_once('%') {
        if let Some(rest) = rest.strip_prefix('%') {
            parts.push((&template[..=text.len()], None));
            template = rest;
            continue;
        }
        let mut precision = DEFAULT_PRECISION;
        if let Some(after) = rest.strip_prefix('.') {
            let digits;
            (digits, rest) = after.split_at(after.bytes().take_while(u8::is_ascii_digit).count());
            precision = digits.parse::<u8>().map_err(|_| "a clause's precision must be from 0 to 255")?.into();
        }
        let verb = rest.chars().next().ok_or("the format ends within a clause")?;
        if !"sdfebxXo".contains(verb) {
            return Err(format!("there is no formatting clause %{verb}"));
        }
        parts.push((text, Some(Clause { verb, precision })));
        template = &rest[1..];
    }
    parts.push((template, None));
    Ok(parts)
}

pub(super) fn check(template: &str) -> Result<(), String> {
    clauses(template).map(drop)
}

fn format(template: &str, arguments: &CelList<'_>) -> Result<String, String> {
    let mut out = String::new();
    let mut arguments = arguments.inner().iter();
    for (text, clause) in clauses(template)? {
        out.push_str(text);
        let Some(clause) = clause else { continue };
        let value = &**arguments.next().ok_or("the format has more clauses than arguments")?;
        let unfit = || format!("the clause %{} cannot format this {}", clause.verb, value.get_type().name());
        out.push_str(&formatted(clause, value).ok_or_else(unfit)?);
    }
    Ok(out)
}

fn formatted(Clause { verb, precision }: Clause, value: &dyn Val) -> Option<String> {
    match (verb, value.get_type().kind()) {
        ('s', _) => plain(value),
        ('f' | 'e', _) => localized(double(value)?, verb, precision),
        ('b', Kind::Boolean) => Some(u8::from(*value.downcast_ref::<CelBool>()?.inner()).to_string()),
        ('x' | 'X', Kind::String | Kind::Bytes) => {
            let digits: String = bytes(value)?.iter().map(|byte| format!("{byte:02x}")).collect();
            Some(if verb == 'X' { digits.to_uppercase() } else { digits })
        }
        _ => {
            let signed = value.downcast_ref::<CelInt>().map(|int| i128::from(*int.inner()));
            let integer = signed.or_else(|| Some((*value.downcast_ref::<CelUInt>()?.inner()).into()))?;
            let sign = if integer < 0 { "-" } else { "" };
            let size = integer.unsigned_abs();
            Some(match verb {
                'b' => format!("{sign}{size:b}"),
                'o' => format!("{sign}{size:o}"),
                'x' => format!("{sign}{size:x}"),
                'X' => format!("{sign}{size:X}"),
                _ => integer.to_string(),
            })
        }
    }
}

fn bytes(value: &dyn Val) -> Option<&[u8]> {
    let of_string = value.downcast_ref::<CelString>().map(|text| text.inner().as_bytes());
    of_string.or_else(|| Some(value.downcast_ref::<CelBytes>()?.inner()))
}

fn double(value: &dyn Val) -> Option<f64> {
    match value.downcast_ref::<CelString>().map(CelString::inner) {
        Some(name @ ("NaN" | "Infinity" | "-Infinity")) => name.parse().ok(),
        _ => Some(*value.downcast_ref::<CelDouble>()?.inner()),
    }
}

/// As `%s` writes it.
fn plain(value: &dyn Val) -> Option<String> {
    Some(match value.get_type().kind() {
        Kind::String | Kind::Bytes => str::from_utf8(bytes(value)?).ok()?.to_owned(),
        Kind::Int | Kind::UInt => formatted(Clause { verb: 'd', precision: 0 }, value)?,
        Kind::Double => go_float(double(value)?),
        Kind::Boolean => value.downcast_ref::<CelBool>()?.inner().to_string(),
        Kind::NullType => "null".to_owned(),
        Kind::Duration => time::duration_text(value.downcast_ref::<CelDuration>()?),
        Kind::Timestamp => time::timestamp_text(value.downcast_ref::<CelTimestamp>()?),
        Kind::Type => value.downcast_ref::<CelType>()?.name().to_owned(),
        Kind::List => {
            let items = value.downcast_ref::<CelList>()?.inner().iter().map(|item| member(&**item));
            format!("[{}]", items.collect::<Option<Vec<_>>>()?.join(", "))
        }
        _ => {
            let entries = value.downcast_ref::<CelMap>()?.inner().iter();
            let entries = entries.map(|(key, value)| member(key.inner()).zip(member(&**value)));
            let mut entries = entries.collect::<Option<Vec<_>>>()?;
            entries.sort();
            let entries: Vec<_> = entries.iter().map(|(key, value)| format!("{key}:{value}")).collect();
            format!("{{{}}}", entries.join(", "))
        }
    })
}

/// A value inside a list or a map.
fn member(value: &dyn Val) -> Option<String> {
    let text = plain(value)?;
    let quoted = |before: &str, after: &str| {
        let mut out = before.to_owned();
        go::write_quoted(&mut out, &text, false);
        out + after
    };
    Some(match value.get_type().kind() {
        Kind::Double if double(value)?.is_finite() => format!("{:.DEFAULT_PRECISION$}", double(value)?),
        Kind::Double | Kind::String => quoted("", ""),
        Kind::Bytes => quoted("b", ""),
        Kind::Duration => quoted("duration(", ")"),
        Kind::Timestamp => quoted("timestamp(", ")"),
        _ => text,
    })
}

/// As Go's `x/text` writes a number in English. Kubernetes hands it the precision of `%e` as a width.
fn localized(number: f64, verb: char, precision: usize) -> Option<String> {
    let sign = if number < 0.0 { "-" } else { "" };
    let size = number.abs();
    let text = if number.is_nan() {
        "NaN".to_owned()
    } else if number.is_infinite() {
        format!("{sign}∞")
    } else if verb == 'f' {
        format!("{sign}{}", grouped(&format!("{size:.precision$}")))
    } else {
        let scientific = format!("{size:.DEFAULT_PRECISION$e}");
        let (digits, power) = scientific.split_once('e')?;
        let (minus, power) = power.strip_prefix('-').map_or(("", power), |power| ("⁻", power));
        let raised = format!("{power:0>2}")
            .bytes()
            .map(|digit| "⁰¹²³⁴⁵⁶⁷⁸⁹".chars().nth((digit - b'0').into()))
            .collect::<Option<String>>()?;
        format!("{sign}{digits}×10{minus}{raised}")
    };
    Some(if verb == 'e' { format!("{text:>precision$}") } else { text })
}

/// Puts commas between the thousands.
fn grouped(number: &str) -> String {
    let (whole, fraction) = number.split_at(number.find('.').unwrap_or(number.len()));
    let mut out = String::new();
    for (at, c) in whole.char_indices() {
        if at > 0 && (whole.len() - at) % 3 == 0 {
            out.push(',');
        }
        out.push(c);
    }
    out + fraction
}
