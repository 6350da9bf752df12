//! Checks JSON against a JSON Schema. Tenants supply schemas, so the work and the depth of a check are bounded.

mod check;
mod pattern;
mod scalar;

use std::fmt;

pub use check::check;
use serde_json::Value;

use crate::InvalidSpec;

/// Where a value is inside the one being checked. It costs nothing until a fault is reported.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    Root,
    Field(&'a Place<'a>, &'a str),
    Item(&'a Place<'a>, usize),
}

impl Place<'_> {
    fn fault(&self, problem: impl Into<String>) -> InvalidSpec {
        InvalidSpec::new(self.to_string(), problem)
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root => Ok(()),
            Self::Field(Self::Root, name) => f.write_str(name),
            Self::Field(parent, name) => write!(f, "{parent}.{name}"),
            Self::Item(parent, index) => write!(f, "{parent}[{index}]"),
        }
    }
}

/// Puts faults that are relative to the value at `field` below it.
pub fn below(field: &str, faults: Vec<InvalidSpec>) -> Vec<InvalidSpec> {
    let nest = |fault: InvalidSpec| {
        let dot = if fault.field.is_empty() || fault.field.starts_with('[') { "" } else { "." };
        InvalidSpec { field: format!("{field}{dot}{}", fault.field), ..fault }
    };
    faults.into_iter().map(nest).collect()
}

/// Ends a sentence about an unknown `name`: with the one that was probably meant, or else with the choices.
pub fn suggest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const CONSIDERED: usize = 128;
    const LISTED: usize = 12;
    let short = |text: &str| text.len() <= 64;
    let known: Vec<&str> = known.into_iter().take(CONSIDERED).filter(|choice| short(choice)).collect();
    let lower = name.to_lowercase();
    let distances = known
        .iter()
        .filter(|_| short(name))
        .map(|choice| (strsim::osa_distance(&lower, &choice.to_lowercase()), choice));
    match distances.min() {
        Some((distance, choice)) if distance <= name.len().div_ceil(3) => format!("; did you mean {choice:?}?"),
        _ if known.is_empty() || known.len() > LISTED => String::new(),
        _ => format!("; expected one of {}", known.join(", ")),
    }
}

/// The fault of a field that the schema of the map at `place` does not name.
pub fn unknown_field(place: &Place, name: &str, schema: &Value) -> InvalidSpec {
    let known = schema["properties"].as_object().into_iter().flat_map(|known| known.keys().map(String::as_str));
    InvalidSpec::unknown_field(Place::Field(place, name).to_string(), &suggest(name, known))
}

pub fn verdict(faults: Vec<InvalidSpec>) -> Result<(), Vec<InvalidSpec>> {
    if faults.is_empty() { Ok(()) } else { Err(faults) }
}
