//! Editing JSON through a type that knows only part of it.
//!
//! The type's view is taken before and after the edit, and only the difference is carried over to the original. So
//! what the type drops, fills in or spells differently stays as it was.

use std::collections::{BTreeMap, VecDeque};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{
    Result,
    json::{parse, print},
};

/// `original`, with what `edit` changes in it as a `T`. `what` names it in an error.
pub(crate) fn through<T: Serialize + DeserializeOwned>(
    what: &str,
    original: &Value,
    edit: impl FnOnce(&mut T),
) -> Result<Value> {
    let mut typed: T = parse(what, &print(original))?;
    let before = serde_json::to_value(&typed)?;
    edit(&mut typed);
    merge(original, &before, serde_json::to_value(&typed)?).map_err(|Ambiguous(mut path)| {
        path.reverse();
        format!(
            "cannot edit {what}: the items of `{}` have fields that the type lacks, and it is unclear which item is \
             which after the edit; keep each item's `name` in the type and unchanged, or use `Request::edit`",
            path.join(".")
        )
        .into()
    })
}

/// The keys that lead to a list whose items cannot be told apart, innermost first.
struct Ambiguous(Vec<String>);

fn merge(original: &Value, before: &Value, after: Value) -> Result<Value, Ambiguous> {
    match (before, after) {
        (_, after) if *before == after => Ok(original.clone()),
        (Value::Object(_) | Value::Null, Value::Object(after)) => merge_fields(original, before, after),
        (_, Value::Array(after)) if after.iter().any(Value::is_object) => merge_items(original, before, after),
        (_, after) => Ok(after),
    }
}

fn merge_fields(original: &Value, before: &Value, after: Map<String, Value>) -> Result<Value, Ambiguous> {
    let mut fields = original.as_object().cloned().unwrap_or_default();
    for (key, known) in before.as_object().into_iter().flatten() {
        // To Kubernetes, a null field is an absent one.
        if !known.is_null() && after.get(key).is_none_or(Value::is_null) {
            fields.remove(key);
        }
    }
    for (key, value) in after {
        if !value.is_null() && before[&key] != value {
            let merged = merge(&original[&key], &before[&key], value);
            let merged = merged.map_err(|Ambiguous(path)| Ambiguous([path, vec![key.clone()]].concat()))?;
            fields.insert(key, merged);
        }
    }
    Ok(Value::Object(fields))
}

fn merge_items(original: &Value, before: &Value, after: Vec<Value>) -> Result<Value, Ambiguous> {
    let [original, before] = [original, before].map(|list| list.as_array().map_or(&[][..], Vec::as_slice));
    // A type that sorts, drops or supplies items, such as a set, owns the whole list.
    let is_same_item = |(one, seen): (&Value, &Value)| name(one).zip(name(seen)).is_none_or(|(one, seen)| one == seen);
    let is_parallel = original.len() == before.len() && original.iter().zip(before).all(is_same_item);
    let stored: Vec<&Value> = if is_parallel {
        original.iter().collect()
    } else {
        let named: BTreeMap<_, _> = original.iter().filter_map(|item| Some((name(item)?, item))).collect();
        before.iter().map(|seen| name(seen).and_then(|name| named.get(name).copied()).unwrap_or(seen)).collect()
    };
    let is_lossless = stored.iter().copied().eq(before);
    let origins = match origins(before, &after) {
        Ok(origins) => origins,
        Err(guess) if is_lossless => guess,
        Err(_) => return Err(Ambiguous(Vec::new())),
    };
    let merged = after.into_iter().zip(origins).map(|(item, origin)| match origin {
        Some(index) => merge(stored[index], &before[index], item),
        None => merge(&Value::Null, &Value::Null, item),
    });
    merged.collect()
}

/// For each item of `after`, the index in `before` that it came from, if any.
type Origins = Vec<Option<usize>>;

/// `Err` holds what is certain, when an item may be either an edited one or a new one.
fn origins(before: &[Value], after: &[Value]) -> Result<Origins, Origins> {
    let mut pairs = Pairs { before, after, origins: vec![None; after.len()], is_taken: vec![false; before.len()] };
    let is_same_length = before.len() == after.len();
    if is_same_length {
        pairs.pair_in_place(|old, new| old == new);
    }
    pairs.pair_by(|item| Some(print(item)));
    let is_named = before.iter().all(|item| name(item).is_some());
    if is_named {
        if pairs.has_uneven_namesakes() {
            return Err(pairs.origins);
        }
        pairs.pair_by(|item| name(item).map(String::from));
        pairs.pair_in_place(is_renamed);
    } else if is_same_length
        && pairs.origins.iter().enumerate().all(|(at, origin)| origin.is_none_or(|index| index == at))
    {
        pairs.pair_in_place(|_, _| true);
    }
    let Pairs { origins, is_taken, .. } = pairs;
    let is_any_gone = is_taken.contains(&false);
    // Under a new name, only an item in the place of one that is gone may still be that one.
    let may_be_edited = |at: usize| if is_named { is_taken.get(at) == Some(&false) } else { is_any_gone };
    let is_unclear = origins.iter().enumerate().any(|(at, origin)| origin.is_none() && may_be_edited(at));
    if is_unclear { Err(origins) } else { Ok(origins) }
}

struct Pairs<'a> {
    before: &'a [Value],
    after: &'a [Value],
    origins: Origins,
    is_taken: Vec<bool>,
}

impl Pairs<'_> {
    /// Items may share a name, as the mounts of one volume do. If one of them comes or goes while another is edited,
    /// their order does not tell which.
    fn has_uneven_namesakes(&self) -> bool {
        let mut counts: BTreeMap<Option<&str>, (usize, usize)> = BTreeMap::new();
        for (item, _) in self.before.iter().zip(&self.is_taken).filter(|(_, is_taken)| !**is_taken) {
            counts.entry(name(item)).or_default().0 += 1;
        }
        for (item, _) in self.after.iter().zip(&self.origins).filter(|(_, origin)| origin.is_none()) {
            counts.entry(name(item)).or_default().1 += 1;
        }
        counts.values().any(|&(old, new)| old > 0 && new > 0 && old != new)
    }

    fn pair_in_place(&mut self, fits: fn(&Value, &Value) -> bool) {
        for (at, (old, new)) in self.before.iter().zip(self.after).enumerate() {
            if self.origins[at].is_none() && !self.is_taken[at] && fits(old, new) {
                self.origins[at] = Some(at);
                self.is_taken[at] = true;
            }
        }
    }

    /// Items with equal keys are paired in order.
    fn pair_by(&mut self, key: fn(&Value) -> Option<String>) {
        let mut free: BTreeMap<Option<String>, VecDeque<usize>> = BTreeMap::new();
        for (index, item) in self.before.iter().enumerate().filter(|(index, _)| !self.is_taken[*index]) {
            free.entry(key(item)).or_default().push_back(index);
        }
        for (origin, item) in self.origins.iter_mut().zip(self.after).filter(|(origin, _)| origin.is_none()) {
            *origin = free.get_mut(&key(item)).and_then(VecDeque::pop_front);
            if let Some(index) = *origin {
                self.is_taken[index] = true;
            }
        }
    }
}

/// What identifies an item in most of Kubernetes' lists.
fn name(item: &Value) -> Option<&str> {
    item["name"].as_str()
}

fn is_renamed(old: &Value, new: &Value) -> bool {
    let keys = [old, new].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
    keys.filter(|key| *key != "name").all(|key| old[key] == new[key])
}
