//! Runs a template past its unanswered lookups, to find the others that can be fetched in the same round.
//!
//! The interpreter cannot go on after an error. So each instruction that could fail on [`PENDING`] is skipped when an
//! operand is pending, and its result is pending too.

use minijinja::{
    Environment, Error, Value,
    machinery::{Instruction, Instructions},
};
use witgate_engine_kit::PENDING;

use crate::compile::{UNCACHED, replace};

// Filters whose names no template can spell.
const IS_KNOWN: &str = "$is_known";
const OPERANDS: &str = "$operands";
const OR_EMPTY: &str = "$or_empty";

pub(crate) fn register(environment: &mut Environment<'_>) {
    environment.add_filter(IS_KNOWN, |value: Value| !is_pending(&value));
    environment.add_filter(OPERANDS, operands);
    environment
        .add_filter(OR_EMPTY, |value: Value| if is_pending(&value) { Vec::<Value>::new().into() } else { value });
}

fn is_pending(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.contains(PENDING))
}

/// The operands, in the order that unpacks them onto the stack as they were.
fn operands(list: &Value) -> Result<Value, Error> {
    let mut values: Vec<_> = list.try_iter()?.collect();
    values.reverse();
    Ok(if values.iter().any(is_pending) { PENDING.into() } else { values.into() })
}

pub(crate) fn tolerate_pending(instructions: &mut Instructions<'_>) {
    use Instruction::{BuildList, DupTop, JumpIfFalse, JumpIfFalseOrPop, PushLoop, UnpackList};
    let filter = |name| Instruction::ApplyFilter(name, Some(1), UNCACHED);
    let end = instructions.add(Instruction::Jump(u32::MAX));
    for at in 0..end {
        let Some(original) = instructions.get(at).cloned() else { continue };
        let detour = match (operand_count(&original), &original) {
            (Some(count @ 1..), _) => vec![
                BuildList(Some(count)),
                filter(OPERANDS),
                DupTop,
                filter(IS_KNOWN),
                JumpIfFalse(at + 1),
                UnpackList(count),
                original,
            ],
            (_, JumpIfFalse(_) | PushLoop(_)) => vec![filter(OR_EMPTY), original],
            // The left side of an `and`. The left side of an `or` is passed on as it is, since it is not empty.
            (_, JumpIfFalseOrPop(after)) => vec![DupTop, filter(IS_KNOWN), JumpIfFalse(*after), original],
            _ => continue,
        };
        replace(instructions, at, detour);
    }
}

/// The number of operands, if the instruction takes a fixed number of values and gives one.
fn operand_count(instruction: &Instruction<'_>) -> Option<usize> {
    use Instruction as I;
    match instruction {
        I::GetAttr(_) | I::Neg | I::Not => Some(1),
        I::Add | I::Sub | I::Mul | I::Div | I::IntDiv | I::Rem | I::Pow | I::StringConcat => Some(2),
        I::Eq | I::Ne | I::Gt | I::Gte | I::Lt | I::Lte | I::In | I::GetItem => Some(2),
        I::Slice => Some(4),
        I::BuildList(count) | I::BuildTuple(count) => *count,
        I::BuildMap(pairs) | I::BuildKwargs(pairs) => Some(2 * pairs),
        I::ApplyFilter(_, count, _) | I::PerformTest(_, count, _) => count.map(usize::from),
        I::CallFunction(_, count) | I::CallMethod(_, count) | I::CallObject(count) => count.map(usize::from),
        _ => None,
    }
}
