//! Keeps track of which pieces a string is made of.
//!
//! The interpreter's output holds only the numbers of what was printed. The result of a macro or block is at once
//! turned into its real text, so that filters, tests and operators see what the author expects, and its pieces are
//! remembered under that very string's address. Any string derived from it is plain data, unless a filter here says
//! otherwise. Equal text is never enough, so data cannot pass for the template's text.

use std::{collections::BTreeMap, sync::Arc};

use minijinja::{
    Environment, Error, Output, State, Value,
    value::{Kwargs, Object, Rest, ValueOrKwargs, from_args},
};

use crate::{
    data, invalid,
    text::{self, Piece, Printed},
};

/// The filter that follows each instruction that may capture output. No template can spell its name.
pub(crate) const END_CAPTURE: &str = "$end_capture";

#[derive(Default)]
struct Captured {
    printed: Vec<Arc<[Piece]>>,
    /// The pieces of each remembered string, by its address. Holding the string keeps the address from being reused.
    strings: BTreeMap<usize, (Arc<str>, Arc<[Piece]>)>,
}

impl Object for Piece {}

pub(crate) fn register(environment: &mut Environment<'_>) {
    environment.set_formatter(print);
    environment.add_filter(END_CAPTURE, end_capture);
    environment.add_filter("safe", |value: Value| value);
    environment.remove_filter("escape");
    environment.remove_filter("e");
    environment.add_filter("indent", indent);
    environment.add_filter("nindent", nindent);
    environment.add_filter("trim", trim);
    environment.add_filter("replace", replace);
    environment.add_filter("upper", |state: &mut State, value: &Value| recase(state, value, str::to_uppercase));
    environment.add_filter("lower", |state: &mut State, value: &Value| recase(state, value, str::to_lowercase));
}

fn captured<'a>(state: &'a mut State) -> &'a mut Captured {
    state.get_or_insert_extension_with(Captured::default)
}

/// A string that prints as `pieces`.
pub(crate) fn remember(state: &mut State, pieces: Vec<Piece>) -> Value {
    let string: Arc<str> = text::join(&pieces).into();
    captured(state).strings.insert(string.as_ptr().addr(), (string.clone(), pieces.into()));
    Value::from(string)
}

fn remembered(state: &mut State, value: &Value) -> Option<Arc<[Piece]>> {
    captured(state).strings.get(&value.as_str()?.as_ptr().addr()).map(|(_, pieces)| pieces.clone())
}

fn pieces(state: &mut State, value: &Value) -> Result<Arc<[Piece]>, Error> {
    Ok(match (remembered(state, value), value.downcast_object_ref::<Piece>()) {
        (Some(pieces), _) => pieces,
        (_, Some(piece)) => [piece.clone()].into(),
        _ => [Piece::Printed(Printed::new(data::to_json(value)?))].into(),
    })
}

fn print(output: &mut Output, state: &mut State, value: &Value) -> Result<(), Error> {
    // The only undefined value that gets here is that of an `if` without an `else`.
    if value.is_undefined() {
        return Ok(());
    }
    let pieces = pieces(state, value)?;
    let printed = &mut captured(state).printed;
    printed.push(pieces);
    Ok(write!(output, "{},", printed.len() - 1)?)
}

/// The pieces that the interpreter's output stands for.
pub(crate) fn decode(state: &mut State, output: &str) -> Result<Vec<Piece>, Error> {
    let printed = &captured(state).printed;
    let mut pieces = Vec::new();
    for number in output.split_terminator(',') {
        let found = number.parse().ok().and_then(|number: usize| printed.get(number));
        pieces.extend_from_slice(found.ok_or_else(|| invalid("output did not pass through the formatter"))?);
    }
    Ok(pieces)
}

fn end_capture(state: &mut State, value: &Value) -> Result<Value, Error> {
    let Some(output) = value.as_str().filter(|_| value.is_safe()) else { return Ok(value.clone()) };
    let pieces = decode(state, output)?;
    Ok(remember(state, pieces))
}

fn indent(
    state: &mut State,
    value: &Value,
    width: Option<usize>,
    first: Option<bool>,
    named: Kwargs,
) -> Result<Value, Error> {
    let width = width.or(named.get("width")?).unwrap_or(4);
    let first = first.or(named.get("first")?).unwrap_or(false);
    named.assert_all_used()?;
    let pieces = text::indent(&pieces(state, value)?, checked_width(width)?, first);
    Ok(remember(state, pieces))
}

fn nindent(state: &mut State, value: &Value, width: usize) -> Result<Value, Error> {
    let mut pieces = text::indent(&pieces(state, value)?, checked_width(width)?, true);
    pieces.insert(0, Piece::layout("\n"));
    Ok(remember(state, pieces))
}

fn checked_width(width: usize) -> Result<usize, Error> {
    const WIDEST: usize = 1000;
    if width > WIDEST { Err(invalid(format!("cannot indent by more than {WIDEST}"))) } else { Ok(width) }
}

/// Applies a string function, and keeps a remembered string's pieces where editing them gives the same text.
fn edit(
    state: &mut State,
    value: &Value,
    whole: impl Fn(&str) -> String,
    piecewise: impl FnOnce(&[Piece]) -> Vec<Piece>,
) -> Result<Value, Error> {
    let edited = whole(&data::to_text(value)?);
    Ok(match remembered(state, value).map(|pieces| piecewise(&pieces)) {
        Some(pieces) if text::join(&pieces) == edited => remember(state, pieces),
        _ => edited.into(),
    })
}

fn recase(state: &mut State, value: &Value, case: fn(&str) -> String) -> Result<Value, Error> {
    edit(state, value, case, |pieces| pieces.iter().map(|piece| piece.edit(case)).collect())
}

fn trim(state: &mut State, value: &Value, chars: Option<&str>) -> Result<Value, Error> {
    let unwanted = |c: char| chars.map_or(c.is_whitespace(), |chars| chars.contains(c));
    match chars {
        None => edit(state, value, |text| text.trim().to_owned(), text::trim),
        Some(_) => Ok(data::to_text(value)?.trim_matches(unwanted).into()),
    }
}

fn replace(state: &mut State, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let (value, old, new, count, named): (&Value, &Value, &Value, Option<usize>, Kwargs) = from_args(&arguments)?;
    let count = count.or(named.get("count")?).unwrap_or(usize::MAX);
    named.assert_all_used()?;
    let old = data::to_text(old)?;
    let new_text = data::to_text(new)?;
    let new = pieces(state, new)?;
    edit(state, value, |text| text.replacen(&old, &new_text, count), |pieces| text::replace(pieces, &old, &new))
}
