//! Equality and arithmetic, where Kubernetes adds to what the `cel` crate's values do.

use cel::common::{
    types::{CelBool, CelDuration, CelList, CelOptional, CelTimestamp, Kind},
    value::Val,
};

use crate::{
    fault::{Fault, NO_OVERLOAD, OVERFLOW},
    library::{quantity, time},
    tree::Arithmetic,
    value::Value,
};

/// The values of Kubernetes's own types, such as quantities, cannot be compared with those of another type but null.
pub(crate) fn equal(left: &dyn Val, right: &dyn Val) -> Result<bool, Fault> {
    if left.get_type().kind() != Kind::Opaque || right.get_type().kind() == Kind::NullType {
        return Ok(left.equals(right));
    }
    match (left.downcast_ref::<CelOptional>(), right.downcast_ref::<CelOptional>()) {
        (Some(left), Some(right)) if let Some((left, right)) = left.inner().zip(right.inner()) => equal(left, right),
        (None, _) if left.get_type().name() != right.get_type().name() || quantity::is_sum(right) => Err(NO_OVERLOAD),
        _ => Ok(left.equals(right)),
    }
}

pub(crate) fn contains(collection: &dyn Val, item: &dyn Val) -> Result<bool, Fault> {
    match collection.downcast_ref::<CelList>() {
        Some(list) if item.get_type().kind() == Kind::Opaque => {
            Ok(list.iter().any(|other| equal(item, &**other).unwrap_or(false)))
        }
        _ => Ok(collection.as_container().ok_or(NO_OVERLOAD)?.contains(item)?),
    }
}

pub(crate) fn negate(operand: &(dyn Val + 'static)) -> Result<Value, Fault> {
    if let Some(span) = operand.downcast_ref::<CelDuration>() {
        return Ok(time::duration(time::nanoseconds(span).checked_neg().ok_or(OVERFLOW)?));
    }
    let negator = operand.as_negator().filter(|_| operand.downcast_ref::<CelBool>().is_none());
    Ok(negator.ok_or(NO_OVERLOAD)?.negate()?)
}

pub(crate) fn compute<'v>(
    operator: Arithmetic,
    left: &(dyn Val + 'v),
    right: &(dyn Val + 'v),
) -> Result<Box<dyn Val + 'v>, Fault> {
    let result = match operator {
        Arithmetic::Add => left.as_adder().map(|left| left.add(right)),
        Arithmetic::Subtract => left.as_subtractor().map(|left| left.sub(right)),
        Arithmetic::Multiply => left.as_multiplier().map(|left| left.mul(right)),
        Arithmetic::Divide => left.as_divider().map(|left| left.div(right)),
        Arithmetic::Remainder => left.as_modder().map(|left| left.modulo(right)),
    };
    let result = result.ok_or(NO_OVERLOAD)??;
    // Go's durations are 64 bits of nanoseconds, and it subtracts one from a timestamp by adding its negative.
    let nanoseconds = |value: &dyn Val| value.downcast_ref::<CelDuration>()?.num_nanoseconds();
    // Between two timestamps, Go turns the whole seconds into nanoseconds before it adds the fractions.
    let seconds = |value: &dyn Val| Some(value.downcast_ref::<CelTimestamp>()?.inner().timestamp());
    let seconds_overflow = || {
        seconds(left)
            .zip(seconds(right))
            .is_some_and(|(left, right)| (left - right).checked_mul(1_000_000_000).is_none())
    };
    match (result.get_type().kind(), operator) {
        (Kind::Duration, _) if nanoseconds(&*result).is_none() || seconds_overflow() => Err(OVERFLOW),
        (Kind::Timestamp, Arithmetic::Subtract) if nanoseconds(right) == Some(i64::MIN) => Err(OVERFLOW),
        _ => Ok(result.into_owned()),
    }
}
