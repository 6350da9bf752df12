//! The syntax of quantities, and the form in which the API server writes them: `0.5` is `500m`, and `1024Mi` is `1Gi`.

use serde_json::Value;

const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// The parts of a quantity's text. Each caller does its own arithmetic and rounding.
#[derive(Clone, Copy)]
pub struct QuantityParts<'a> {
    pub is_negative: bool,
    /// The digits before the point. As in Kubernetes, both these and the `fraction` may be empty.
    pub whole: &'a str,
    /// The digits after the point.
    pub fraction: &'a str,
    pub suffix: QuantitySuffix,
}

/// The factor that follows a quantity's digits.
#[derive(Clone, Copy)]
pub enum QuantitySuffix {
    /// The power of ten of a suffix such as `m` or `G`, or 0 if there is no suffix.
    Decimal(i8),
    /// The power of two of a suffix such as `Gi`.
    Binary(u8),
    /// The power of ten in a suffix such as `e3`.
    Exponent(i64),
}

impl<'a> QuantityParts<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (whole, rest) = split_after_digits(text.strip_prefix(['+', '-']).unwrap_or(text));
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_after_digits);
        let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
        let suffix = if let Some(at) = position(&DECIMAL) {
            QuantitySuffix::Decimal(3 * at as i8 - 9)
        } else if let Some(at) = position(&BINARY) {
            QuantitySuffix::Binary(10 * at as u8)
        } else {
            QuantitySuffix::Exponent(suffix.strip_prefix(['e', 'E'])?.parse().ok()?)
        };
        Some(Self { is_negative: text.starts_with('-'), whole, fraction, suffix })
    }
}

fn split_after_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

#[derive(Clone, Copy)]
pub(super) struct Quantity {
    /// Rounded up.
    pub(super) thousandths: u128,
    notation: Notation,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Notation {
    Decimal,
    Binary,
    Exponent,
}

/// A value that is not a quantity, or is negative or huge, stays as it is.
pub(super) fn normalise(value: &mut Value) {
    if let Some(text) = read(value).and_then(Quantity::canonical) {
        *value = text.into();
    }
}

pub(super) fn read(value: &Value) -> Option<Quantity> {
    match value {
        Value::String(text) => parse(text.trim()),
        Value::Number(number) => parse(&number.to_string()),
        _ => None,
    }
}

fn parse(text: &str) -> Option<Quantity> {
    let QuantityParts { is_negative: false, whole, fraction, suffix } = QuantityParts::parse(text)? else {
        return None;
    };
    let (notation, power_of_ten, power_of_two) = match suffix {
        QuantitySuffix::Decimal(power) => (Notation::Decimal, power, 0),
        QuantitySuffix::Binary(power) => (Notation::Binary, 0, power),
        QuantitySuffix::Exponent(power) => (Notation::Exponent, i8::try_from(power).ok()?, 0),
    };
    let digits = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(1 << power_of_two)?;
    let shift = i32::from(power_of_ten) + 3 - i32::try_from(fraction.len()).ok()?;
    let scale = 10u128.checked_pow(shift.unsigned_abs())?;
    let thousandths = if shift < 0 { digits.div_ceil(scale) } else { digits.checked_mul(scale)? };
    Some(Quantity { thousandths, notation })
}

impl Quantity {
    /// The sum keeps the notation of `self`.
    pub(super) fn plus(self, other: Self) -> Self {
        Self { thousandths: self.thousandths.saturating_add(other.thousandths), ..self }
    }

    pub(super) fn canonical(self) -> Option<String> {
        let Self { thousandths, notation } = self;
        if thousandths == 0 {
            return Some("0".to_owned());
        }
        if notation == Notation::Binary && thousandths >= 1_024_000 && thousandths % 1000 == 0 {
            let (rest, power) = divide_out(thousandths / 1000, 1024);
            return Some(format!("{rest}{}", BINARY.get(power)?));
        }
        Some(match divide_out(thousandths, 1000) {
            (rest, power) if notation != Notation::Exponent || power == 1 => {
                format!("{rest}{}", DECIMAL.get(power + 2)?)
            }
            (rest, power) => format!("{rest}e{}", 3 * i32::try_from(power).ok()? - 3),
        })
    }
}

fn divide_out(mut number: u128, base: u128) -> (u128, usize) {
    let mut power = 0;
    while number.is_multiple_of(base) {
        (number, power) = (number / base, power + 1);
    }
    (number, power)
}
