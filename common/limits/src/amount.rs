//! The units of limits, to and from text.

use std::time::Duration;

/// A size in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub usize);

pub(crate) trait Amount: Sized {
    const EXAMPLE: &'static str;
    fn parse(text: &str) -> Option<Self>;
    fn show(&self) -> String;
}

/// Suffixes with their factors, largest first.
type Units = [(&'static str, u64)];

const SIZES: &Units = &[("Gi", 1 << 30), ("Mi", 1 << 20), ("Ki", 1 << 10), ("", 1)];
const MILLISECONDS: &Units = &[("m", 60_000), ("s", 1000), ("ms", 1)];

/// Keeps sums and small multiples of limits far from overflow.
const LARGEST: u64 = 1 << 40;

fn parse(text: &str, units: &Units) -> Option<u64> {
    let (digits, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let (_, factor) = units.iter().find(|(unit, _)| *unit == suffix)?;
    digits.parse::<u64>().ok()?.checked_mul(*factor).filter(|amount| (1..=LARGEST).contains(amount))
}

fn show(amount: u64, units: &Units) -> String {
    let (unit, factor) = units.iter().find(|(_, factor)| amount.is_multiple_of(*factor)).unwrap_or(&("", 1));
    format!("{}{unit}", amount / factor)
}

impl Amount for Bytes {
    const EXAMPLE: &'static str = "512Ki or 64Mi";

    fn parse(text: &str) -> Option<Self> {
        parse(text, SIZES)?.try_into().ok().map(Self)
    }

    fn show(&self) -> String {
        show(self.0 as u64, SIZES)
    }
}

impl Amount for Duration {
    const EXAMPLE: &'static str = "500ms or 2s";

    fn parse(text: &str) -> Option<Self> {
        parse(text, MILLISECONDS).map(Self::from_millis)
    }

    fn show(&self) -> String {
        show(self.as_millis() as u64, MILLISECONDS)
    }
}

impl Amount for usize {
    const EXAMPLE: &'static str = "100";

    fn parse(text: &str) -> Option<Self> {
        parse(text, &[("", 1)])?.try_into().ok()
    }

    fn show(&self) -> String {
        self.to_string()
    }
}
