//! Comparisons, types, aggregates, arrays and sets.
//!
//! regorus sorts sets before objects, counts a string in UTF-16 units, and loses a number's spelling, such as `1.0` or
//! `1e+06`, in any collection that passes through it. To test a type, it would need a copy of the whole value.

use super::{Arguments, Builtin, Context, pure, truth};
use crate::value::{Heap, Value, View};

pub(super) const BUILTINS: &[Builtin] =
    &[
        pure("equal", 2, |_, [a, b, ..]| truth(a == b)),
        pure("neq", 2, |_, [a, b, ..]| truth(a != b)),
        pure("lt", 2, |_, [a, b, ..]| truth(a < b)),
        pure("lte", 2, |_, [a, b, ..]| truth(a <= b)),
        pure("gt", 2, |_, [a, b, ..]| truth(a > b)),
        pure("gte", 2, |_, [a, b, ..]| truth(a >= b)),
        pure("internal.member_2", 2, |_, &[item, within, ..]| match within.as_set() {
            Some(_) => truth(within.get(item).is_some()),
            None => truth(within.any_entry(|_, value| value == item)),
        }),
        pure("internal.member_3", 3, |_, &[key, value, within, ..]| {
            truth(within.as_set().is_none() && within.get(key) == Some(value))
        }),
        pure("is_array", 1, |_, [a, ..]| truth(a.as_array().is_some())),
        pure("is_boolean", 1, |_, [a, ..]| truth(a.as_bool().is_some())),
        pure("is_null", 1, |_, &[a, ..]| truth(a == Value::NULL)),
        pure("is_number", 1, |_, [a, ..]| truth(a.is_number())),
        pure("is_object", 1, |_, [a, ..]| truth(a.as_object().is_some())),
        pure("is_set", 1, |_, [a, ..]| truth(a.as_set().is_some())),
        pure("is_string", 1, |_, [a, ..]| truth(a.as_str().is_some())),
        pure("type_name", 1, |cx, [a, ..]| cx.string(a.type_name())),
        pure("cast_array", 1, |cx, [a, ..]| Some(cx.heap.array(a.as_items()?))),
        pure("cast_set", 1, |cx, [a, ..]| cx.set(a.as_items()?.iter().copied())),
        pure("cast_boolean", 1, |_, &[a, ..]| a.as_bool().map(|_| a)),
        pure("cast_null", 1, |_, &[a, ..]| (a == Value::NULL).then_some(a)),
        pure("cast_object", 1, |_, &[a, ..]| a.as_object().map(|_| a)),
        pure("cast_string", 1, |_, &[a, ..]| a.as_str().map(|_| a)),
        pure("count", 1, count),
        pure("max", 1, |_, [a, ..]| a.as_items()?.iter().copied().max()),
        pure("min", 1, |_, [a, ..]| a.as_items()?.iter().rev().copied().min()),
        pure("all", 1, |_, [a, ..]| truth(a.as_items()?.iter().all(|&item| item == Value::TRUE))),
        pure("any", 1, |_, [a, ..]| truth(a.as_items()?.contains(&Value::TRUE))),
        pure("sort", 1, |cx, [a, ..]| {
            cx.gathered(a.as_items()?.iter().copied(), |heap, items| {
                items.sort();
                heap.array(items)
            })
        }),
        pure("array.concat", 2, |cx, [a, b, ..]| cx.array(a.as_array()?.iter().chain(b.as_array()?).copied())),
        pure("array.reverse", 1, |cx, [a, ..]| cx.array(a.as_array()?.iter().rev().copied())),
        pure("array.flatten", 1, |cx, [a, ..]| {
            cx.array(
                a.as_array()?.iter().flat_map(|item| item.as_array().unwrap_or(std::slice::from_ref(item))).copied(),
            )
        }),
        pure("array.slice", 3, |cx, [array, start, stop, ..]| {
            let items = array.as_array()?;
            let stop = stop.as_i64()?.clamp(0, items.len() as i64);
            Some(cx.heap.array(&items[start.as_i64()?.clamp(0, stop) as usize..stop as usize]))
        }),
        pure("or", 2, |cx, [a, b, ..]| cx.set(a.as_set()?.iter().chain(b.as_set()?).copied())),
        pure("and", 2, |cx, &[a, b, ..]| {
            if a.as_set()?.len() > b.as_set()?.len() { select(cx, b, a, true) } else { select(cx, a, b, true) }
        }),
        pure("set_diff", 2, |cx, &[a, b, ..]| select(cx, a, b, false)),
        pure("union", 1, |cx, [sets, ..]| cx.set(sets_of(sets)?.into_iter().flatten().copied())),
        pure("intersection", 1, |cx, [sets, ..]| {
            let sets = sets_of(sets)?;
            let first = sets.first().copied().unwrap_or_default();
            cx.set(first.iter().copied().filter(|item| sets.iter().all(|set| set.binary_search(item).is_ok())))
        }),
        pure("walk", 1, |cx, &[root, ..]| {
            let mut pairs = Vec::new();
            walk(&mut cx.heap, root, &mut Vec::new(), &mut pairs);
            cx.array(pairs)
        }),
    ];

fn count(_: &mut Context, [collection, ..]: &Arguments) -> Option<Value> {
    Some(Value::index(match collection.view() {
        View::Array(items) | View::Set(items) => items.len(),
        View::Object(entries) => entries.len(),
        View::String(text) => text.chars().count(),
        _ => return None,
    }))
}

/// The members of one set that are in another, or that are not.
pub(super) fn select(cx: &mut Context, from: Value, other: Value, inside: bool) -> Option<Value> {
    let other = other.as_set()?;
    let kept = from.as_set()?.iter().copied().filter(|item| other.binary_search(item).is_ok() == inside);
    cx.gathered(kept, |heap, items| heap.sorted_set(items))
}

fn sets_of(sets: &Value) -> Option<Vec<&[Value]>> {
    sets.as_set()?.iter().map(|set| set.as_set()).collect()
}

fn walk(heap: &mut Heap, value: Value, path: &mut Vec<Value>, pairs: &mut Vec<Value>) {
    let here = heap.array(path);
    pairs.push(heap.array(&[here, value]));
    value.any_entry(|key, child| {
        path.push(key);
        walk(heap, child, path, pairs);
        path.pop();
        false
    });
}
