//! Kubernetes' resource quantities, with exact arithmetic.

use std::{borrow::Cow, cmp::Ordering, fmt, iter::Sum, ops::Add, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use serde_json::Value;

use crate::{Error, Result, json::print};

/// Each is a thousand times the one before it.
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
/// Each is 1,024 times the one before it.
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const NANOS: i128 = 1_000_000_000;

/// An amount such as `500m`, `1Gi`, `1e3` or `0.5`, from a string or a number.
///
/// As in Kubernetes, it is rounded away from zero to a billionth, and one with a binary suffix stops at 2⁶³ − 1. Any
/// other, and a sum, stops near 10²⁹.
///
/// ```
/// use witgate_sdk::Quantity;
///
/// let total = "1Gi".parse::<Quantity>()? + "512Mi".parse()?;
/// assert!(total > "1.5G".parse()?);
/// assert_eq!(total.to_string(), "1536Mi");
/// # Ok::<(), witgate_sdk::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, Eq)]
pub struct Quantity {
    nanos: i128,
    /// Only decides how it is printed.
    is_binary: bool,
}

impl Quantity {
    pub const ZERO: Self = Self { nanos: 0, is_binary: false };

    /// In billionths of a core, a byte, or whatever it counts.
    pub fn nanos(self) -> i128 {
        self.nanos
    }

    fn parse(text: &str) -> Option<Self> {
        fn digits(text: &str) -> (&str, &str) {
            text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
        }
        let (whole, rest) = digits(text.strip_prefix(['+', '-']).unwrap_or(text));
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), digits);
        let rank = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
        let (power_of_ten, power_of_two) = match (rank(&DECIMAL), rank(&BINARY)) {
            _ if whole.is_empty() && fraction.is_empty() => return None,
            (Some(rank), _) => (3 * rank as i64, 0),
            (_, Some(rank)) => (9, 10 * rank as u32),
            _ => (i64::from(suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?) + 9, 0),
        };
        let size = scaled([whole, fraction].concat().as_bytes(), power_of_ten - fraction.len() as i64, power_of_two);
        let is_binary = power_of_two > 0;
        let size = if is_binary { size.min(i128::from(i64::MAX) * NANOS) } else { size };
        Some(Self { nanos: if text.starts_with('-') { -size } else { size }, is_binary })
    }
}

/// Any number of decimal digits times both powers, rounded up, by long multiplication from the last digit.
fn scaled(digits: &[u8], power_of_ten: i64, power_of_two: u32) -> i128 {
    let mut digits = digits.iter().rev().map(|digit| u64::from(digit - b'0'));
    let mut total = 0_i128;
    let mut carry = 0;
    let mut has_remainder = false;
    for place in power_of_ten.. {
        let Some(digit) = digits.next().or((carry > 0).then_some(0)) else { break };
        let product = (digit << power_of_two) + carry;
        carry = product / 10;
        if place < 0 {
            has_remainder |= !product.is_multiple_of(10);
        } else {
            let worth = 10_i128.saturating_pow(place.min(64) as u32);
            total = total.saturating_add(worth.saturating_mul((product % 10).into()));
        }
    }
    total.saturating_add(has_remainder.into())
}

impl FromStr for Quantity {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).ok_or_else(|| format!("\"{text}\" is not a quantity such as 500m, 2 or 1Gi").into())
    }
}

/// With the largest suffix that leaves a whole number.
impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (mut number, step, mut suffixes) = match self.nanos {
            0 => (0, 1, &[""][..]),
            nanos if self.is_binary && nanos % NANOS == 0 => (nanos / NANOS, 1024, &BINARY[..]),
            nanos => (nanos, 1000, &DECIMAL[..]),
        };
        while suffixes.len() > 1 && number % step == 0 {
            number /= step;
            suffixes = &suffixes[1..];
        }
        write!(f, "{number}{}", suffixes[0])
    }
}

impl Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { nanos: self.nanos.saturating_add(other.nanos), is_binary: self.is_binary || other.is_binary }
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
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

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match Value::deserialize(from)? {
            // The API server reads it so too.
            Value::Null => Ok(Self::ZERO),
            Value::String(text) => text.trim().parse(),
            other => print(&other).parse(),
        }
        .map_err(D::Error::custom)
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let pattern = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][+-]?[0-9]{1,9})?$";
        json_schema!({"type": ["string", "number"], "pattern": pattern})
    }
}
