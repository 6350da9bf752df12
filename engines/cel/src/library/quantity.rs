//! Resource quantities, such as `500m` and `1Gi`.
//!
//! Kubernetes keeps the digits and the power of ten that a quantity was written with. Its conversions show that: `1k`
//! is an integer and `1000m` is not, and a float is the product of the two, rounded twice.

use std::cmp::Ordering;

use cel::{
    Env,
    common::{
        types::{CelInt, CelString},
        value::Val,
    },
};
use num_bigint::{BigInt, Sign};
use witgate_semantics::kubernetes::{QuantityParts, QuantitySuffix};

use super::Declared;

const MALFORMED: &str = "quantities must match the regular expression '^([+-]?[0-9.]+)([eEinumkKMGTP]*[-+]?[0-9]*)$'";
/// Comparing and adding take as many digits as the powers of ten differ by.
const MAX_POWER: i64 = 100_000;
const TOO_LARGE: &str = "the quantity's power of ten is past the limit of 100000";
const NANO: i64 = -9;

#[derive(Clone, Debug, Eq)]
struct Quantity {
    digits: BigInt,
    power: i64,
    /// Whether Kubernetes holds the digits in 64 bits. No other quantity converts to an integer.
    is_small: bool,
    is_sum: bool,
}

opaque!(Quantity, "kubernetes.Quantity");

pub(super) fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        function "quantity" => |text: CelString| Parsed::parse(text).ok_or(MALFORMED)?.value().ok_or(TOO_LARGE)?;
        function "isQuantity" => |text: CelString| Parsed::parse(text).is_some();
        function "sign" => |quantity: Quantity| quantity.digits.cmp(&BigInt::ZERO) as i64;
        method "sign" => |quantity: Quantity| quantity.digits.cmp(&BigInt::ZERO) as i64;
        method "isInteger" => |quantity: Quantity| quantity.integer().is_some();
        method "asInteger" => |quantity: Quantity| quantity.integer().ok_or("cannot convert value to integer")?;
        method "asApproximateFloat" => |quantity: Quantity| quantity.float();
        method "add" => |left: Quantity, right: Quantity| left.plus(right);
        method "sub" => |left: Quantity, right: Quantity| left.minus(right);
        method "add" => |left: Quantity, right: CelInt| left.plus(&right.into());
        method "sub" => |left: Quantity, right: CelInt| left.minus(&right.into());
    }
    comparisons!(environment, Quantity);
    Ok(())
}

/// Whether a value came from `add` or `sub`. On the right of `==`, Kubernetes does not take that for a quantity.
pub(crate) fn is_sum(value: &dyn Val) -> bool {
    value.downcast_ref::<Quantity>().is_some_and(|quantity| quantity.is_sum)
}

fn ten_to(power: i64) -> BigInt {
    BigInt::from(10).pow(power as u32)
}

fn fits(digits: &BigInt) -> bool {
    i64::try_from(digits).is_ok()
}

impl Quantity {
    fn integer(&self) -> Option<i64> {
        (self.is_small && self.power >= 0).then(|| i64::try_from(self.digits_at(0)).ok())?
    }

    /// Go's `math.Pow10` multiplies or divides two entries of its tables.
    fn float(&self) -> f64 {
        let exact = |text: String| text.parse().unwrap_or(f64::NAN);
        let coarse = self.power / 32 * 32;
        let fine = self.power.abs() % 32;
        let [coarse, fine] = [coarse, fine].map(|power| exact(format!("1e{power}")));
        exact(self.digits.to_string()) * if self.power < 0 { coarse / fine } else { coarse * fine }
    }

    /// `power` must be at most `self.power`.
    fn digits_at(&self, power: i64) -> BigInt {
        if power == self.power { self.digits.clone() } else { &self.digits * ten_to(self.power - power) }
    }

    fn minus(&self, other: &Self) -> Self {
        // Kubernetes negates in 64 bits first, where the least integer stays as it is.
        let wrapped = (other.digits == i64::MIN.into()).then(|| self.plus(other)).filter(|sum| sum.is_small);
        wrapped.unwrap_or_else(|| self.plus(&Self { digits: -&other.digits, ..*other }))
    }

    fn plus(&self, other: &Self) -> Self {
        let are_small = self.is_small && other.is_small;
        if are_small && other.digits.sign() == Sign::NoSign {
            return Self { is_sum: true, ..self.clone() };
        } else if are_small && self.digits.sign() == Sign::NoSign {
            return Self { is_sum: true, ..other.clone() };
        }
        let power = self.power.min(other.power);
        let [left, right] = [self, other].map(|quantity| quantity.digits_at(power));
        let digits = &left + &right;
        Self { is_small: are_small && [&left, &right, &digits].into_iter().all(fits), digits, power, is_sum: true }
    }
}

impl From<&CelInt> for Quantity {
    fn from(value: &CelInt) -> Self {
        Self { digits: (*value.inner()).into(), power: 0, is_small: true, is_sum: false }
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        let power = self.power.min(other.power);
        self.digits_at(power).cmp(&other.digits_at(power))
    }
}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

/// A quantity that is valid, though perhaps too large to compute.
struct Parsed<'a> {
    is_negative: bool,
    whole: &'a str,
    fraction: &'a str,
    power_of_ten: i64,
    power_of_two: usize,
}

impl<'a> Parsed<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let QuantityParts { is_negative, whole, fraction, suffix } = QuantityParts::parse(text)?;
        let (power_of_ten, power_of_two) = match suffix {
            QuantitySuffix::Decimal(power) => (power.into(), 0),
            QuantitySuffix::Binary(power) => (0, power.into()),
            // Kubernetes keeps the exponent's low 32 bits.
            QuantitySuffix::Exponent(power) => ((power as i32).into(), 0),
        };
        let parsed = Self { is_negative, whole: whole.trim_start_matches('0'), fraction, power_of_ten, power_of_two };
        let has_digits = !whole.is_empty() || !fraction.is_empty();
        (has_digits || !text.is_empty() && parsed.is_small()).then_some(parsed)
    }

    fn power(&self) -> i64 {
        self.power_of_ten - self.fraction.len() as i64
    }

    fn is_small(&self) -> bool {
        let places = self.whole.len().max(1) + self.fraction.len();
        match self.power_of_two {
            0 => places <= 18 && self.power() >= NANO,
            bits => self.fraction.is_empty() && places + bits * 3 / 10 <= 14,
        }
    }

    /// A quantity that is not small is rounded away from zero to billionths. With a binary suffix, it also stops at the
    /// largest 64-bit integer.
    fn value(&self) -> Option<Quantity> {
        let is_small = self.is_small();
        let mut power = self.power();
        if power.abs() > MAX_POWER {
            return None;
        }
        let mut digits = ["0", self.whole, self.fraction].concat().parse::<BigInt>().ok()? << self.power_of_two;
        if !is_small && digits.sign() != Sign::NoSign {
            let factor = ten_to((power - NANO).abs());
            digits = if power < NANO { (digits + &factor - 1) / factor } else { digits * factor };
            power = NANO;
            if self.power_of_two > 0 && digits > ten_to(-NANO) * i64::MAX {
                digits = i64::MAX.into();
                power = 0;
            }
        }
        Some(Quantity { digits: if self.is_negative { -digits } else { digits }, power, is_small, is_sum: false })
    }
}
