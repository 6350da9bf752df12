//! Arithmetic, rounding, ranges and bits.
//!
//! regorus computes with 53 significant bits or with exact integers, and OPA with 64 bits. So its `bits.and(1e21, 1)`
//! is undefined. It also differs in `floor(-0.5)`, `format_int(-0.5, 10)` and `to_number("007")`.

use num_bigint::{BigInt, Sign};

use super::{Arguments, Builtin, Context, collections, expansive, pure};
use crate::value::{
    Value, View,
    number::{self, Float, written_integer},
};

pub(super) const BUILTINS: &[Builtin] = &[
    pure("plus", 2, |cx, &[a, b, ..]| arithmetic(cx, a, b, i64::checked_add, |a, b| Some(a.add(b)))),
    pure("minus", 2, |cx, &[a, b, ..]| match a.as_set() {
        Some(_) => collections::select(cx, a, b, false),
        None => arithmetic(cx, a, b, i64::checked_sub, |a, b| Some(a.add(b.negated()))),
    }),
    pure("mul", 2, |cx, &[a, b, ..]| {
        // Beyond three digits OPA multiplies floats, which can give -0.
        let exact = |a: i64, b: i64| a.checked_mul(b).filter(|&product| product != 0 || a.min(b) > -1000);
        arithmetic(cx, a, b, exact, |a, b| Some(a.multiply(b)))
    }),
    pure("div", 2, |cx, &[a, b, ..]| {
        arithmetic(cx, a, b, |a, b| (a != 0 && a.checked_rem(b)? == 0).then(|| a / b), Float::divide)
    }),
    pure("rem", 2, |cx, &[a, b, ..]| match (a.as_small(), b.as_small()) {
        (Some(a), Some(b)) => Value::small(a.checked_rem(b)?),
        _ => big(cx, whole(a)? % whole(b).filter(|b| b.sign() != Sign::NoSign)?),
    }),
    pure("sum", 1, sum),
    pure("product", 1, |cx, &[items, ..]| fold(cx, items, 1, Float::multiply)),
    pure("abs", 1, |cx, &[a, ..]| {
        if let Some(integer) = a.as_small() {
            return Some(cx.heap.integer(integer.abs()));
        }
        let float = Float::of(a)?;
        if float.is_negative() { float.negated() } else { float }.into_value(&mut cx.heap)
    }),
    // OPA takes the sign after truncating, so its floor of -0.5 is 0, and its ceiling 1.
    pure("floor", 1, |cx, &[a, ..]| {
        round(cx, a, |float| Some(float.truncated() - u8::from(float.truncated() < BigInt::ZERO)))
    }),
    pure("ceil", 1, |cx, &[a, ..]| {
        round(cx, a, |float| Some(float.truncated() + u8::from(float.truncated() >= BigInt::ZERO)))
    }),
    pure("round", 1, |cx, &[a, ..]| {
        let half = cx.heap.number(if a < Value::index(0) { "-0.5" } else { "0.5" });
        round(cx, a, |float| Some(float.add(Float::of(half)?).truncated()))
    }),
    pure("to_number", 1, to_number),
    pure("format_int", 2, |cx, &[a, radix, ..]| {
        let radix = radix.as_small().filter(|radix| matches!(radix, 2 | 8 | 10 | 16))?;
        cx.string(Float::of(a)?.truncated().to_str_radix(radix as u32))
    }),
    expansive("numbers.range", 2, |cx, &[from, to, ..]| range(cx, from, to, Value::index(1))),
    expansive("numbers.range_step", 3, |cx, &[from, to, step, ..]| range(cx, from, to, step)),
    pure("bits.and", 2, |cx, &[a, b, ..]| big(cx, whole(a)? & whole(b)?)),
    pure("bits.or", 2, |cx, &[a, b, ..]| big(cx, whole(a)? | whole(b)?)),
    pure("bits.xor", 2, |cx, &[a, b, ..]| big(cx, whole(a)? ^ whole(b)?)),
    pure("bits.negate", 1, |cx, &[a, ..]| big(cx, !whole(a)?)),
    expansive("bits.lsh", 2, |cx, &[a, b, ..]| big(cx, whole(a)? << u32::try_from(whole(b)?).ok()?)),
    pure("bits.rsh", 2, |cx, &[a, b, ..]| big(cx, whole(a)? >> u32::try_from(whole(b)?).ok()?)),
];

#[inline(always)]
fn arithmetic(
    cx: &mut Context,
    a: Value,
    b: Value,
    exact: impl Fn(i64, i64) -> Option<i64>,
    rounded: fn(Float, Float) -> Option<Float>,
) -> Option<Value> {
    match a.as_small().zip(b.as_small()).and_then(|(a, b)| exact(a, b)) {
        Some(result) => Some(cx.heap.integer(result)),
        None => rounded(Float::of(a)?, Float::of(b)?)?.into_value(&mut cx.heap),
    }
}

/// OPA adds integers that fit 64 bits in 64 bits, overflow and all.
fn sum(cx: &mut Context, &[items, ..]: &Arguments) -> Option<Value> {
    match items.as_items()?.iter().try_fold(0i64, |total, item| Some(total.wrapping_add(item.as_i64()?))) {
        Some(total) => Some(cx.heap.integer(total)),
        None => fold(cx, items, 0, Float::add),
    }
}

fn fold(cx: &mut Context, items: Value, unit: usize, combine: fn(Float, Float) -> Float) -> Option<Value> {
    let mut items = items.as_items()?.iter();
    let unit = Float::of(Value::index(unit))?;
    items.try_fold(unit, |total, &item| Some(combine(total, Float::of(item)?)))?.into_value(&mut cx.heap)
}

/// The number, if it is whole, however it is written.
fn whole(value: Value) -> Option<BigInt> {
    Float::of(value).filter(Float::is_integer).map(|float| float.truncated())
}

fn big(cx: &mut Context, integer: BigInt) -> Option<Value> {
    Some(cx.heap.number(&integer.to_string()))
}

/// `to_whole` sees only numbers that have a fraction.
fn round(cx: &mut Context, value: Value, to_whole: impl Fn(Float) -> Option<BigInt>) -> Option<Value> {
    if value.as_small().is_some() {
        return Some(value);
    }
    let float = Float::of(value)?;
    big(cx, if float.is_integer() { float.truncated() } else { to_whole(float)? })
}

fn to_number(cx: &mut Context, &[value, ..]: &Arguments) -> Option<Value> {
    match value.view() {
        View::Null => Some(Value::index(0)),
        View::Bool(truth) => Some(Value::index(truth.into())),
        View::String(text) if text.contains(['x', 'X']) => {
            Some(cx.heap.number(&number::format_shortest(witgate_engine_kit::go::parse_float(text)?, 21)))
        }
        // Go lets an underscore stand between two digits.
        View::String(text) if text.contains('_') => {
            let is_digit = |c: char| c.is_ascii_digit();
            let mut gaps = text.match_indices('_');
            if !gaps.all(|(at, _)| text[..at].ends_with(is_digit) && text[at + 1..].starts_with(is_digit)) {
                return None;
            }
            let plain = cx.heap.string(&text.replace('_', ""));
            to_number(cx, &[plain; _])
        }
        View::String(text) => {
            match text.parse().ok().filter(|_| !text.starts_with(['0', '+', '-'])).and_then(Value::small) {
                Some(integer) => Some(integer),
                None => text.parse::<f64>().ok().filter(|float| float.is_finite()).map(|_| cx.heap.number(text)),
            }
        }
        _ => value.is_number().then_some(value),
    }
}

fn range(cx: &mut Context, from: Value, to: Value, step: Value) -> Option<Value> {
    if let (Some(from), Some(to), Some(step @ 1..)) = (from.as_small(), to.as_small(), step.as_small()) {
        let step = if to < from { -step } else { step };
        return cx.array((0..=(to - from) / step).filter_map(|index| Value::small(from + index * step)));
    }
    let exact = |value| written_integer(value).or_else(|| number::text(&value).and_then(|_| whole(value)));
    let from = exact(from)?;
    let to = exact(to)?;
    let step = exact(step).filter(|step| step.sign() == Sign::Plus)?;
    let step = if to < from { -step } else { step };
    let last = u64::try_from((to - &from) / &step).unwrap_or(u64::MAX);
    let items = (0..=last).map(|index| big(cx, &from + &step * index)).collect::<Option<Vec<_>>>()?;
    cx.array(items)
}
