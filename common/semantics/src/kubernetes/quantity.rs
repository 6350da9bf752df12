//! Quantities as the API server writes them: `0.5` is `500m`, and `1024Mi` is `1Gi`.

use serde_json::Value;

const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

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

/// What is no quantity, or is negative or huge, stays.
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

fn parse(written: &str) -> Option<Quantity> {
    let written = written.strip_prefix('+').unwrap_or(written);
    let (number, suffix) =
        written.split_at(written.find(|letter| !matches!(letter, '0'..='9' | '.')).unwrap_or(written.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let position = |names: &[&str]| names.iter().zip(0..).find_map(|(name, at)| (*name == suffix).then_some(at));
    let (decimal, binary): (Option<i32>, _) = (position(&DECIMAL), position(&BINARY).filter(|power| *power > 0));
    let (notation, exponent) = match (decimal, binary) {
        (Some(at), _) => (Notation::Decimal, 3 * at - 9),
        (_, Some(_)) => (Notation::Binary, 0),
        _ => (Notation::Exponent, suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into()),
    };
    let digits = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(1 << (10 * binary.unwrap_or(0)))?;
    let shift = exponent + 3 - i32::try_from(fraction.len()).ok()?;
    let scale = 10u128.checked_pow(shift.unsigned_abs())?;
    let thousandths = if shift < 0 { digits.div_ceil(scale) } else { digits.checked_mul(scale)? };
    Some(Quantity { thousandths, notation })
}

impl Quantity {
    /// The sum keeps the notation of the first.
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
