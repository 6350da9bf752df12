//! Text as Go's standard library reads and writes it, since every engine answers as a program in Go does.

pub mod template;
pub mod url;

use std::fmt::Write;

use num_bigint::BigUint;

pub const SECOND: i128 = 1_000_000_000;
/// Keeps the arithmetic on a hexadecimal float small.
const MAX_DIGITS: usize = 10_000;

/// `time.ParseDuration`, in nanoseconds. `more_units` are taken besides Go's own.
pub fn parse_duration(text: &str, more_units: &[(&str, i128)]) -> Option<i64> {
    let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = 0i128;
    loop {
        let (amount, after) = rest.split_at(rest.find(|c| !is_numeric(c))?);
        let (unit, after) = after.split_at(after.find(is_numeric).unwrap_or(after.len()));
        let unit = match unit {
            "ns" => 1,
            "us" | "µs" | "μs" => 1_000,
            "ms" => 1_000_000,
            "s" => SECOND,
            "m" => 60 * SECOND,
            "h" => 3_600 * SECOND,
            _ => more_units.iter().find(|(name, _)| *name == unit)?.1,
        };
        amount.parse::<f64>().ok()?;
        let (whole, fraction) = amount.split_once('.').unwrap_or((amount, ""));
        let whole: i128 = ["0", whole].concat().parse().ok()?;
        // Go keeps the digits that fit 63 bits, and scales them as a float.
        let mut digits = 0i64;
        let mut scale = 1.0;
        for digit in fraction.bytes() {
            let Some(more) = digits.checked_mul(10).and_then(|more| more.checked_add(i64::from(digit - b'0'))) else {
                break;
            };
            digits = more;
            scale *= 10.0;
        }
        let fraction = (digits as f64 * (unit as f64 / scale)) as i128;
        total = total.checked_add(whole.checked_mul(unit)?)?.checked_add(fraction)?;
        rest = after;
        if rest.is_empty() {
            return i64::try_from(if text.starts_with('-') { -total } else { total }).ok();
        }
    }
}

/// `strconv.ParseFloat`.
pub fn parse_float(text: &str) -> Option<f64> {
    if text.contains(['x', 'X']) {
        return parse_hexadecimal_float(text);
    }
    let float: f64 = without_underscores(text, |c| c.is_ascii_digit())?.parse().ok()?;
    let is_overflow = float.is_infinite() && text.ends_with(|c: char| c.is_ascii_digit() || c == '.');
    let is_signed_nan = float.is_nan() && text.starts_with(['+', '-']);
    (!is_overflow && !is_signed_nan).then_some(float)
}

/// An underscore may stand between two digits, or after `0x`.
fn without_underscores(text: &str, is_digit: fn(char) -> bool) -> Option<String> {
    let follows_digit = |at: usize| text[..at].ends_with(|c| c == 'x' || is_digit(c));
    let mut gaps = text.match_indices('_');
    gaps.all(|(at, _)| follows_digit(at) && text[at + 1..].starts_with(is_digit)).then(|| text.replace('_', ""))
}

/// A finite float such as `0x1.8p-1`.
fn parse_hexadecimal_float(text: &str) -> Option<f64> {
    let text = without_underscores(&text.to_ascii_lowercase(), |c| c.is_ascii_hexdigit())?;
    let (mantissa, exponent) = text.strip_prefix(['+', '-']).unwrap_or(&text).strip_prefix("0x")?.split_once('p')?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    if digits.len() > MAX_DIGITS || !digits.chars().all(|c| c.is_ascii_hexdigit()) {
        return None;
    }
    // Past this power, the result is zero or too large whatever the digits are.
    let largest = 5 * MAX_DIGITS as i128;
    let exponent = exponent.parse::<i128>().ok()?.clamp(-largest, largest) - 4 * fraction.len() as i128;
    // 2^-n is 5^n / 10^n, so this is exact, and the parser rounds it once.
    let scale = BigUint::from(if exponent < 0 { 5u8 } else { 2 }).pow(exponent.unsigned_abs() as u32);
    let decimal = format!("{}e{}", BigUint::parse_bytes(digits.as_bytes(), 16)? * scale, exponent.min(0));
    let magnitude = decimal.parse::<f64>().ok().filter(|float| float.is_finite())?;
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

/// `strconv.Quote`, or with `ascii` `QuoteToASCII`.
pub fn write_quoted(out: &mut String, text: &str, ascii: bool) {
    out.push('"');
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\') {
        out.push_str(text);
    } else {
        for c in text.chars() {
            match (c, u32::from(c)) {
                ('"' | '\\', _) => out.extend(['\\', c]),
                (_, code @ 7..=13) => out.extend(['\\', char::from(b"abtnvfr"[code as usize - 7])]),
                (_, code @ (..0x20 | 0x7f)) => _ = write!(out, "\\x{code:02x}"),
                _ if c.is_ascii() || (!ascii && is_printable(c)) => out.push(c),
                (_, code @ ..0x10000) => _ = write!(out, "\\u{code:04x}"),
                (_, code) => _ = write!(out, "\\U{code:08x}"),
            }
        }
    }
    out.push('"');
}

/// Rust and Go agree on what is printable, but Rust says so only by what it escapes after a string's first character.
fn is_printable(c: char) -> bool {
    String::from_iter([' ', c]).escape_debug().count() == 2
}
