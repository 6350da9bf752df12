//! Numbers as OPA treats them: compared exactly, and computed in binary floating point with 64 significant bits.

use std::{borrow::Cow, cmp::Ordering};

use num_bigint::{BigInt, BigUint, Sign};

use super::{Heap, Value, View};

/// Arithmetic on a number with more digits or a larger power of ten than this is undefined.
const MAX_MAGNITUDE: i64 = 10_000;
const PRECISION: u64 = 64;

/// A number's text.
pub(crate) fn text(value: &Value) -> Option<Cow<'_, str>> {
    match value.view() {
        View::Integer(integer) => Some(integer.to_string().into()),
        View::Decimal(text) => Some(text.into()),
        _ => None,
    }
}

pub(crate) fn to_f64(value: Value) -> Option<f64> {
    match value.view() {
        View::Integer(integer) => Some(integer as f64),
        View::Decimal(text) => text.parse().ok(),
        _ => None,
    }
}

/// ±0.`digits` × 10^`point`, without leading or trailing zeros. Zero has no digits.
pub(crate) struct Digits {
    pub(crate) negative: bool,
    pub(crate) digits: String,
    pub(crate) point: i64,
}

impl Digits {
    pub(crate) fn parse(text: &str) -> Self {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let huge = if exponent.starts_with('-') { i32::MIN } else { i32::MAX };
        let unsigned = mantissa.trim_start_matches(['-', '+']);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let all = [whole, fraction].concat();
        let significant = all.trim_start_matches('0');
        let point = significant.len() as i64 - fraction.len() as i64 + i64::from(exponent.parse().unwrap_or(huge));
        let digits = significant.trim_end_matches('0').to_owned();
        Self { negative: text.starts_with('-'), point: if digits.is_empty() { 1 } else { point }, digits }
    }

    fn sign(&self) -> i8 {
        i8::from(!self.digits.is_empty()) * if self.negative { -1 } else { 1 }
    }

    pub(crate) fn positional(&self) -> String {
        let sign = if self.negative { "-" } else { "" };
        let digits = &self.digits;
        match usize::try_from(self.point) {
            Ok(point) if point >= digits.len() => format!("{sign}{digits}{}", "0".repeat(point - digits.len())),
            Ok(point) if point > 0 => format!("{sign}{}.{}", &digits[..point], &digits[point..]),
            _ => format!("{sign}0.{}{digits}", "0".repeat(self.point.unsigned_abs() as usize)),
        }
    }

    /// Go's `%g`, which turns to an exponent from 10^`threshold` on.
    pub(crate) fn general(&self, threshold: i64) -> String {
        let exponent = self.point - 1;
        if (-4..threshold).contains(&exponent) || self.digits.is_empty() {
            return self.positional();
        }
        let (first, rest) = self.digits.split_at(1);
        let sign = if self.negative { "-" } else { "" };
        let dot = if rest.is_empty() { "" } else { "." };
        format!("{sign}{first}{dot}{rest}e{exponent:+03}")
    }
}

/// The shortest text that reads back as `float`, in Go's `%g` form.
pub(crate) fn format_shortest(float: f64, threshold: i64) -> String {
    Digits::parse(&format!("{float:e}")).general(threshold)
}

pub(super) fn compare(a: Value, b: Value) -> Ordering {
    // Rounding keeps order, so only numbers that round alike need their digits compared.
    to_f64(a).partial_cmp(&to_f64(b)).filter(|order| order.is_ne()).unwrap_or_else(|| {
        let [a, b] = [a, b].map(|value| Digits::parse(&text(&value).unwrap_or_default()));
        let magnitude = (a.point, &a.digits).cmp(&(b.point, &b.digits));
        a.sign().cmp(&b.sign()).then(if a.sign() < 0 { magnitude.reverse() } else { magnitude })
    })
}

fn power_of_ten(exponent: i64) -> BigUint {
    BigUint::from(10u8).pow(exponent.max(0) as u32)
}

/// `mantissa` × 2^`exponent`, where the mantissa is zero or has exactly 64 bits.
#[derive(Clone)]
pub(crate) struct Float {
    mantissa: BigInt,
    exponent: i64,
    /// Tells -0 from 0.
    negative: bool,
}

impl Float {
    pub(crate) fn of(value: Value) -> Option<Self> {
        let text = match value.view() {
            View::Integer(integer) => return Some(Self::rounded(integer.into(), &1u8.into(), 0)),
            View::Decimal(text) => text,
            _ => return None,
        };
        let (numerator, denominator) = fraction(text)?;
        Some(Self { negative: text.starts_with('-'), ..Self::rounded(numerator, &denominator, 0) })
    }

    /// The nearest to `numerator` / `denominator` × 2^`exponent`, ties to even.
    fn rounded(numerator: BigInt, denominator: &BigUint, exponent: i64) -> Self {
        let (sign, numerator) = numerator.into_parts();
        if sign == Sign::NoSign {
            return Self { mantissa: BigInt::ZERO, exponent: 0, negative: false };
        }
        let shift = (PRECISION + 2 + denominator.bits()).saturating_sub(numerator.bits());
        let scaled = numerator << shift;
        let quotient = &scaled / denominator;
        let mut excess = quotient.bits() - PRECISION;
        let mut mantissa = &quotient >> excess;
        let tie = quotient.trailing_zeros() == Some(excess - 1) && &quotient * denominator == scaled;
        if quotient.bit(excess - 1) && (!tie || mantissa.bit(0)) {
            mantissa += 1u8;
        }
        if mantissa.bits() > PRECISION {
            mantissa >>= 1;
            excess += 1;
        }
        let exponent = exponent + excess as i64 - shift as i64;
        Self { mantissa: BigInt::from_biguint(sign, mantissa), exponent, negative: sign == Sign::Minus }
    }

    pub(crate) fn add(self, other: Self) -> Self {
        let exponent = self.exponent.min(other.exponent);
        let both_negative = self.negative && other.negative;
        let [a, b] = [self, other].map(|float| float.mantissa << (float.exponent - exponent));
        let sum = Self::rounded(a + b, &1u8.into(), exponent);
        Self { negative: sum.negative || both_negative, ..sum }
    }

    pub(crate) fn negated(self) -> Self {
        Self { mantissa: -self.mantissa, negative: !self.negative, ..self }
    }

    pub(crate) fn is_negative(&self) -> bool {
        self.negative
    }

    pub(crate) fn multiply(self, other: Self) -> Self {
        let negative = self.negative != other.negative;
        Self { negative, ..Self::rounded(self.mantissa * other.mantissa, &1u8.into(), self.exponent + other.exponent) }
    }

    pub(crate) fn divide(self, other: Self) -> Option<Self> {
        let numerator = if other.is_negative() { -self.mantissa } else { self.mantissa };
        let divisor = other.mantissa.magnitude();
        let negative = self.negative != other.negative;
        (divisor.bits() > 0)
            .then(|| Self { negative, ..Self::rounded(numerator, divisor, self.exponent - other.exponent) })
    }

    pub(crate) fn is_integer(&self) -> bool {
        self.mantissa.trailing_zeros().is_none_or(|zeros| zeros as i64 + self.exponent >= 0)
    }

    /// Rounds toward zero.
    pub(crate) fn truncated(&self) -> BigInt {
        let magnitude = (self.mantissa.magnitude() << self.exponent.max(0)) >> (-self.exponent).max(0);
        BigInt::from_biguint(self.mantissa.sign(), magnitude)
    }

    pub(crate) fn into_value(self, heap: &mut Heap) -> Option<Value> {
        if self.negative && self.mantissa.bits() == 0 {
            return Some(heap.number("-0"));
        }
        if self.is_integer() && self.exponent <= 0 {
            return Some(heap.integer(i128::try_from(self.truncated()).ok()?));
        }
        let digits = self.shortest()?;
        Some(heap.number(&if self.is_integer() { digits.positional() } else { digits.general(6) }))
    }

    /// The fewest digits that lie within half a unit of the last place.
    fn shortest(&self) -> Option<Digits> {
        // Scales to about 30 digits, which tell any two mantissas apart.
        let scale = 30 - (self.exponent + PRECISION as i64) * 30_103 / 100_000;
        if scale.abs() > MAX_MAGNITUDE {
            return None;
        }
        let numerator = power_of_ten(scale) << (self.exponent - 1).max(0);
        let denominator = power_of_ten(-scale) << (1 - self.exponent).max(0);
        let doubled = self.mantissa.magnitude() << 1u8;
        // Each ends at its last digit that is not 0, and a final 1 stands for whatever was cut off.
        let [lower, exact, upper] = [&doubled - 1u8, doubled.clone(), &doubled + 1u8].map(|halves| {
            let product = halves * &numerator;
            let cut = u8::from((&product % &denominator).bits() > 0);
            Digits::parse(&format!("{}{cut}e{}", product / &denominator, -scale - 1))
        });
        let inclusive = !self.mantissa.magnitude().bit(0);
        let digit = |number: &Digits, at: usize| number.digits.as_bytes().get(at).copied().unwrap_or(b'0');
        // Go's walk, which now and then cuts where rounding up would be nearer.
        let (length, up) = (0..exact.digits.len())
            .find_map(|at| {
                let [low, current, high] = [&lower, &exact, &upper].map(|number| digit(number, at));
                let may_cut = low != current || (inclusive && at + 1 == lower.digits.len());
                let may_raise = current != high && (inclusive || current + 1 < high || at + 1 < upper.digits.len());
                let rest = &exact.digits[at + 1..];
                let is_nearer_up = rest > "5" || (rest == "5" && current % 2 == 1);
                (may_cut || may_raise).then_some((at + 1, may_raise && !rest.is_empty() && (!may_cut || is_nearer_up)))
            })
            .unwrap_or((exact.digits.len(), false));
        let chosen = exact.digits[..length].parse::<u128>().ok()? + u128::from(up);
        Some(Digits {
            negative: self.is_negative(),
            ..Digits::parse(&format!("{chosen}e{}", exact.point - length as i64))
        })
    }
}

/// A number's text as an exact numerator and denominator.
pub(crate) fn fraction(text: &str) -> Option<(BigInt, BigUint)> {
    let Digits { negative, digits, point } = Digits::parse(text);
    if point.abs().max(digits.len() as i64) > MAX_MAGNITUDE {
        return None;
    }
    let exponent = point - digits.len() as i64;
    let magnitude = digits.parse::<BigUint>().unwrap_or_default() * power_of_ten(exponent);
    Some((BigInt::from_biguint(if negative { Sign::Minus } else { Sign::Plus }, magnitude), power_of_ten(-exponent)))
}

/// The number, if it is written as an integer of any size.
pub(crate) fn written_integer(value: Value) -> Option<BigInt> {
    text(&value).filter(|text| text.len() as i64 <= MAX_MAGNITUDE)?.parse().ok()
}
