//! Quantities with units. regorus's builtins lose digits, and accept some texts that OPA refuses.
//!
//! This is not the syntax of Kubernetes' quantities: OPA also reads `1kb`, `1gi` and `1e3Ki`.

use num_bigint::{BigInt, BigUint};

use super::{Builtin, pure};
use crate::value::number;

/// OPA shows a fractional quantity with this many decimal places.
const PLACES: u32 = 10;

pub(super) const BUILTINS: &[Builtin] = &[
    pure("units.parse", 1, |cx, [text, ..]| {
        let text = text.as_str()?.replace('"', "");
        let (numerator, mut denominator, unit) = amount(&text)?;
        let numerator = if unit == "m" {
            // OPA's thousandth is the nearest float, so `1000m` is not whole, and shows as 1.0000000000.
            denominator <<= 60;
            numerator * 1_152_921_504_606_847u64
        } else {
            numerator * factor(&unit.to_lowercase())?
        };
        let sign = if text.starts_with('-') { "-" } else { "" };
        let magnitude = numerator.magnitude();
        if (magnitude % &denominator).bits() == 0 {
            return Some(cx.heap.number(&(&numerator / BigInt::from(denominator)).to_string()));
        }
        let scale = BigUint::from(10u8).pow(PLACES);
        let rounded = (magnitude * &scale * 2u8 + &denominator) / (denominator * 2u8);
        let whole = &rounded / &scale;
        let fraction = (&rounded % &scale).to_string();
        Some(cx.heap.number(&format!("{sign}{whole}.{fraction:0>width$}", width = PLACES as usize)))
    }),
    pure("units.parse_bytes", 1, |cx, [text, ..]| {
        let text = text.as_str()?.replace('"', "").to_lowercase();
        let (digits, unit) = split(&text)?;
        let unit = factor(unit.strip_suffix('b').filter(|unit| !unit.is_empty()).unwrap_or(unit))?;
        let [amount, unit] = [cx.heap.number(digits), cx.heap.integer(unit)].map(number::Float::of);
        Some(cx.heap.number(&amount?.multiply(unit?).truncated().to_string()))
    }),
];

/// Splits off the unit, where an `e` that digits follow is an exponent and not exa.
fn split(text: &str) -> Option<(&str, &str)> {
    let bytes = text.as_bytes();
    let belongs = |at: usize| match bytes[at] {
        b'e' | b'E' => bytes.get(at + 1).is_some_and(|next| next.is_ascii_digit() || b"+-".contains(next)),
        byte => byte.is_ascii_digit() || b".+-".contains(&byte),
    };
    let (digits, unit) = text.split_at((0..bytes.len()).find(|&at| !belongs(at)).unwrap_or(bytes.len()));
    digits.parse::<f64>().ok().map(|_| (digits, unit))
}

fn amount(text: &str) -> Option<(BigInt, BigUint, &str)> {
    let (digits, unit) = split(text)?;
    number::fraction(digits).map(|(numerator, denominator)| (numerator, denominator, unit))
}

fn factor(unit: &str) -> Option<u64> {
    match unit.as_bytes() {
        [] => Some(1),
        [letter] | [letter, b'i'] => {
            let power = b"kmgtpe".iter().position(|known| known == letter)? as u32 + 1;
            Some(if unit.len() == 2 { 1024u64 } else { 1000 }.pow(power))
        }
        _ => None,
    }
}
