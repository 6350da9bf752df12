//! Objects.
//!
//! regorus loses the spelling of the numbers in an object, and merges only 32 levels. Its `object.subset` is false
//! where OPA's is undefined.

use super::{Arguments, Builtin, Context, pure, truth};
use crate::value::{Heap, KeyValue, Value, View};

pub(super) const BUILTINS: &[Builtin] = &[
    pure("object.get", 3, |_, &[object, key, default, ..]| {
        object.as_object()?;
        let found = match key.as_array() {
            Some(path) => path.iter().try_fold(object, |value, &key| value.get(key)),
            None => object.get(key),
        };
        found.or(Some(default))
    }),
    pure("object.keys", 1, |cx, [object, ..]| {
        cx.gathered(object.as_object()?.iter().map(|&[key, _]| key), |heap, keys| heap.sorted_set(keys))
    }),
    pure("object.filter", 2, |cx, arguments| select(cx, arguments, true)),
    pure("object.remove", 2, |cx, arguments| select(cx, arguments, false)),
    pure("object.union", 2, |cx, &[a, b, ..]| a.as_object().and(b.as_object()).map(|_| union(&mut cx.heap, a, b))),
    pure("object.union_n", 1, |cx, [objects, ..]| {
        let objects = objects.as_array()?.iter().map(|object| object.as_object()).collect::<Option<Vec<_>>>()?;
        Some(union_all(&mut cx.heap, &objects))
    }),
    pure("object.subset", 2, |_, &[whole, part, ..]| match (whole.view(), part.view()) {
        // OPA counts the items that are members, repeats included, until the count is the set's size.
        (View::Array(items), View::Set(members)) => {
            let mut count = 0;
            truth(items.iter().any(|&item| {
                count += usize::from(part.get(item).is_some());
                count == members.len()
            }))
        }
        _ => is_subset(whole, part).map(Value::from),
    }),
];

/// The entries whose keys are listed, or those whose keys are not.
fn select(cx: &mut Context, &[object, keys, ..]: &Arguments, listed: bool) -> Option<Value> {
    let entries = object.as_object()?;
    let keys = match keys.as_array() {
        Some(keys) => cx.set(keys.iter().copied())?,
        None => keys.is_collection().then_some(keys)?,
    };
    let kept = entries.iter().filter(|&&[key, _]| keys.get(key).is_some() == listed);
    cx.gathered(kept.flatten().copied(), |heap, parts| heap.sorted_object(parts.as_chunks().0))
}

/// Merges objects deeply. Where they are not both objects, `b` wins.
pub(crate) fn union(heap: &mut Heap, a: Value, b: Value) -> Value {
    a.as_object().zip(b.as_object()).map_or(b, |(a, b)| union_all(heap, &[a, b]))
}

fn union_all(heap: &mut Heap, objects: &[&[KeyValue]]) -> Value {
    let mut entries = objects.concat();
    entries.sort_by_key(|&[key, _]| key);
    let merge = |same: &[KeyValue]| {
        let mut last_objects: Vec<_> = same.iter().rev().map_while(|[_, value]| value.as_object()).collect();
        last_objects.reverse();
        [same[0][0], if last_objects.len() > 1 { union_all(heap, &last_objects) } else { same[same.len() - 1][1] }]
    };
    let merged: Vec<_> = entries.chunk_by(|a, b| a[0] == b[0]).map(merge).collect();
    heap.sorted_object(&merged)
}

/// Undefined unless both are collections of one type.
fn is_subset(whole: Value, part: Value) -> Option<bool> {
    Some(match (whole.view(), part.view()) {
        (View::Object(_), View::Object(entries)) => entries.iter().all(|&[key, value]| {
            whole.get(key).is_some_and(|found| found == value || is_subset(found, value) == Some(true))
        }),
        (View::Set(_), View::Set(members)) => members.iter().all(|&member| whole.get(member).is_some()),
        (View::Array(items), View::Array(run)) => (0..=items.len()).any(|start| items[start..].starts_with(run)),
        _ => return None,
    })
}
