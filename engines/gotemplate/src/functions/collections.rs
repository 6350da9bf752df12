//! Lists and dictionaries.

use std::rc::Rc;

use super::{numbers::to_int, strings::to_strings};
use crate::value::{Entries, Map, Value};

functions! {
    "list" "tuple" => |items: Vec<&Value>| Value::from_iter(items);
    "first" "mustFirst" => |list: &[Value]| list.first().unwrap_or(&Value::Nil);
    "last" "mustLast" => |list: &[Value]| list.last().unwrap_or(&Value::Nil);
    "rest" "mustRest" => |list: &[Value]| Value::from_iter(list.iter().skip(1));
    "initial" "mustInitial" => |list: &[Value]| Value::from_iter(&list[..list.len().saturating_sub(1)]);
    "append" "push" "mustAppend" "mustPush" => |list: &[Value], item: &Value| Value::from_iter(list.iter().chain([item]));
    "prepend" "mustPrepend" => |list: &[Value], item: &Value| Value::from_iter([item].into_iter().chain(list));
    "concat" => |lists: Vec<&[Value]>| Value::from_iter(lists.into_iter().flatten());
    "reverse" "mustReverse" => |list: &[Value]| Value::from_iter(list.iter().rev());
    "uniq" "mustUniq" => |list: &[Value]| unique(list);
    "without" "mustWithout" => |list: &[Value], unwanted: Vec<&Value>| Value::from_iter(list.iter().filter(|item| !unwanted.contains(item)));
    "compact" "mustCompact" => |list: &[Value]| Value::from_iter(list.iter().filter(|item| item.is_true()));
    "has" "mustHas" => |item: &Value, list: &Value| has(item, list)?;
    "slice" "mustSlice" => |list: &[Value], bounds: Vec<&Value>| slice(list, &bounds)?;
    "chunk" "mustChunk" => |size: i64, list: &[Value]| chunk(size, list)?;
    "sortAlpha" => |list: &Value| sorted(list);

    "dict" => |pairs: Vec<&Value>| dict(&pairs);
    "get" => |map: &Map, key: &str| map.entries.borrow().get(key).cloned().unwrap_or_else(|| "".into());
    "hasKey" => |map: &Map, key: &str| map.entries.borrow().contains_key(key);
    "set" => |map: &Map, key: &str, value: &Value| set(map, key, value)?;
    "unset" => |map: &Map, key: &str| unset(map, key)?;
    "keys" => |maps: Vec<&Map>| Value::from_iter(maps.into_iter().flat_map(|map| entries(map).into_keys()));
    "values" => |map: &Map| Value::from_iter(map.entries.borrow().values());
    "pluck" => |key: &str, maps: Vec<&Map>| Value::from_iter(maps.iter().filter_map(|map| map.entries.borrow().get(key).cloned()));
    "pick" => |map: &Map, keys: Vec<&str>| Entries::from_iter(entries(map).into_iter().filter(|(key, _)| keys.contains(&&**key)));
    "omit" => |map: &Map, keys: Vec<&str>| Entries::from_iter(entries(map).into_iter().filter(|(key, _)| !keys.contains(&&**key)));
    "dig" => |values: Vec<&Value>| dig(&values)?;
    "merge" "mustMerge" => |target: &Map, sources: Vec<&Map>| merge_all(target, &sources, false)?;
    "mergeOverwrite" "mustMergeOverwrite" => |target: &Map, sources: Vec<&Map>| merge_all(target, &sources, true)?;
    "deepCopy" "mustDeepCopy" => |value: &Value| value.deep_copy();
}

fn entries(map: &Map) -> Entries {
    map.entries.borrow().clone()
}

fn unique(list: &[Value]) -> Value {
    // Equal values print alike, which keeps this from comparing every pair.
    let mut seen = std::collections::BTreeMap::<String, Vec<&Value>>::new();
    let mut kept = Vec::new();
    for item in list {
        let alike = seen.entry(item.to_string()).or_default();
        if !alike.contains(&item) {
            alike.push(item);
            kept.push(item);
        }
    }
    Value::from_iter(kept)
}

fn has(item: &Value, list: &Value) -> Result<bool, String> {
    match list {
        Value::Nil => Ok(false),
        Value::List(items) => Ok(items.contains(item)),
        other => Err(format!("expected list, got {}", other.kind())),
    }
}

fn slice(list: &[Value], bounds: &[&Value]) -> Result<Value, &'static str> {
    if list.is_empty() {
        return Ok(Value::Nil);
    }
    let bound = |at: usize| bounds.get(at).map(|bound| usize::try_from(to_int(bound)).unwrap_or(usize::MAX));
    list.get(bound(0).unwrap_or(0)..bound(1).unwrap_or(list.len())).map(Value::from_iter).ok_or("index out of range")
}

fn chunk(size: i64, list: &[Value]) -> Result<Value, &'static str> {
    let size = usize::try_from(size).ok().filter(|size| *size > 0).ok_or("the size must be positive")?;
    Ok(list.chunks(size).map(Value::from_iter).collect())
}

fn sorted(list: &Value) -> Value {
    let mut strings = to_strings(list);
    strings.sort();
    Value::from_iter(strings)
}

fn dict(pairs: &[&Value]) -> Entries {
    pairs
        .chunks(2)
        .map(|pair| (pair[0].to_string(), pair.get(1).map_or_else(|| "".into(), |value| (*value).clone())))
        .collect()
}

fn set(map: &Map, key: &str, value: &Value) -> Result<Value, &'static str> {
    if holds(value, map) {
        return Err("a dictionary cannot hold itself");
    }
    map.entries_mut()?.insert(key.to_owned(), value.clone());
    Ok(Value::Map(map.clone()))
}

fn unset(map: &Map, key: &str) -> Result<Value, &'static str> {
    map.entries_mut()?.remove(key);
    Ok(Value::Map(map.clone()))
}

/// A cycle could be neither printed nor freed.
fn holds(value: &Value, map: &Map) -> bool {
    match value {
        Value::List(items) => items.iter().any(|item| holds(item, map)),
        Value::Map(inner) if !inner.is_kept => {
            Rc::ptr_eq(&inner.entries, &map.entries) || inner.entries.borrow().values().any(|value| holds(value, map))
        }
        Value::Struct(inner) => inner.fields.values().any(|value| holds(value, map)),
        _ => false,
    }
}

fn dig(values: &[&Value]) -> Result<Value, &'static str> {
    let [keys @ .., default, start] = values else { return Err("too few arguments") };
    let mut found = Value::clone(start);
    for key in Some(keys).filter(|keys| !keys.is_empty()).ok_or("too few arguments")? {
        let (Value::Map(map), Value::String(key)) = (&found, key) else { return Err("expected maps and string keys") };
        let Some(next) = map.entries.borrow().get(&**key).cloned() else { return Ok(Value::clone(default)) };
        found = next;
    }
    Ok(found)
}

fn merge_all(target: &Map, sources: &[&Map], overwrites: bool) -> Result<Value, &'static str> {
    sources.iter().try_for_each(|source| merge(target, source, overwrites))?;
    Ok(Value::Map(target.clone()))
}

/// Without `overwrites`, an empty value such as `false` still counts as absent.
fn merge(target: &Map, source: &Map, overwrites: bool) -> Result<(), &'static str> {
    for (key, value) in entries(source) {
        let present = target.entries.borrow().get(&key).cloned();
        match (present, &value) {
            (Some(Value::Map(inner)), Value::Map(source)) => merge(&inner, source, overwrites)?,
            (_, Value::Nil) if !overwrites => {}
            (Some(present), _) if present.is_true() && !overwrites => {}
            _ => _ = set(target, &key, &value)?,
        }
    }
    Ok(())
}
