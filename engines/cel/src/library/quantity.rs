//! Resource quantities, such as `500m` and `1Gi`.

use std::cmp::Ordering;

use cel::{
    Env,
    common::types::{CelInt, CelString},
};

use super::Declared;

const NANOS: i128 = 1_000_000_000;
const MALFORMED: &str = "quantities must match the regular expression '^([+-]?[0-9.]+)([eEinumkKMGTP]*[-+]?[0-9]*)$'";
const TOO_LARGE: &str = "the quantity is past the limit of 1e29";

#[derive(Clone, Copy, Debug, Eq)]
struct Quantity {
    nanos: i128,
    /// Kubernetes converts to an integer by the way a quantity is written: `1k` is one, and `1000m` is not.
    written_whole: bool,
}

opaque!(Quantity, "kubernetes.Quantity");

pub(super) fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        function "quantity" => |text: CelString| Written::parse(text).ok_or(MALFORMED)?.value().ok_or(TOO_LARGE)?;
        function "isQuantity" => |text: CelString| Written::parse(text).is_some();
        function "sign" => |quantity: Quantity| quantity.nanos.signum() as i64;
        method "sign" => |quantity: Quantity| quantity.nanos.signum() as i64;
        method "isInteger" => |quantity: Quantity| quantity.integer().is_some();
        method "asInteger" => |quantity: Quantity| quantity.integer().ok_or("cannot convert value to integer")?;
        method "asApproximateFloat" => |quantity: Quantity| quantity.nanos as f64 / NANOS as f64;
        method "add" => |left: Quantity, right: Quantity| left.combine(*right, i128::checked_add)?;
        method "sub" => |left: Quantity, right: Quantity| left.combine(*right, i128::checked_sub)?;
        method "add" => |left: Quantity, right: CelInt| left.combine(right.into(), i128::checked_add)?;
        method "sub" => |left: Quantity, right: CelInt| left.combine(right.into(), i128::checked_sub)?;
    }
    comparisons!(environment, Quantity);
    Ok(())
}

impl Quantity {
    fn integer(self) -> Option<i64> {
        (self.nanos / NANOS).try_into().ok().filter(|_| self.written_whole)
    }

    fn combine(self, other: Self, operation: fn(i128, i128) -> Option<i128>) -> Result<Self, &'static str> {
        let nanos = operation(self.nanos, other.nanos).ok_or(TOO_LARGE)?;
        Ok(Self { nanos, written_whole: self.written_whole && other.written_whole })
    }
}

impl From<&CelInt> for Quantity {
    fn from(value: &CelInt) -> Self {
        Self { nanos: i128::from(*value.inner()) * NANOS, written_whole: true }
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        self.nanos.cmp(&other.nanos)
    }
}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

/// A quantity's text, taken apart.
struct Written<'a> {
    is_negative: bool,
    whole: &'a str,
    fraction: &'a str,
    power_of_ten: i64,
    power_of_two: u32,
}

impl<'a> Written<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let digits = |text: &'a str| text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let (whole, rest) = digits(text.strip_prefix(['+', '-']).unwrap_or(text));
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), digits);
        let rank = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
        let decimal = rank(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]);
        let (power_of_ten, power_of_two) = match (decimal, rank(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"])) {
            (Some(rank), _) => (3 * rank as i64 - 9, 0),
            (_, Some(rank)) => (0, 10 * rank as u32 + 10),
            _ => (suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into(), 0),
        };
        let whole = whole.trim_start_matches('0');
        (!text.is_empty()).then_some(Self {
            is_negative: text.starts_with('-'),
            whole,
            fraction,
            power_of_ten,
            power_of_two,
        })
    }

    /// Rounds away from zero to a billionth. A binary quantity stops at the largest 64-bit integer.
    fn value(&self) -> Option<Quantity> {
        let fraction = self.fraction.trim_end_matches('0');
        let digits: u128 = format!("0{}{fraction}", self.whole).parse().ok()?;
        let scaled = digits.checked_mul(1 << self.power_of_two)?;
        let shift = self.power_of_ten + 9 - fraction.len() as i64;
        let factor = u32::try_from(shift.abs()).ok().and_then(|power| 10_u128.checked_pow(power));
        let size = if shift < 0 || scaled == 0 {
            scaled.div_ceil(factor.unwrap_or(u128::MAX))
        } else {
            scaled.checked_mul(factor?)?
        };
        let size = i128::try_from(size).ok()?;

        let places = self.whole.len().max(1) + self.fraction.len();
        let (size, written_whole) = match self.power_of_two as usize {
            0 => (size, places <= 18 && self.power_of_ten >= self.fraction.len() as i64),
            bits => (size.min(i128::from(i64::MAX) * NANOS), self.fraction.is_empty() && places + bits * 3 / 10 <= 14),
        };
        Some(Quantity { nanos: if self.is_negative { -size } else { size }, written_whole })
    }
}
