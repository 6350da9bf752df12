//! From the value of the rule `patch` to a JSON Patch, and changes to a request's object.

use std::{borrow::Cow, cmp::Reverse};

use witgate_engine_kit::tokens_of;

use crate::{
    Error,
    value::{Heap, Value, View, text::to_json},
};

/// The JSON of the operations in `result`, in the order in which they apply to `object`. None if there are none.
pub(crate) fn json_patch(result: Value, object: Option<Value>, heap: &mut Heap) -> Result<Option<String>, Error> {
    if result.is_false() || result == Value::NULL {
        return Ok(None);
    }
    let items = result.as_items().ok_or(Error::NotAPatch(result.type_name()))?;
    let mut operations = items.iter().map(Operation::read).collect::<Result<Vec<_>, _>>()?;
    if result.as_set().is_some() {
        operations.sort_by_cached_key(Operation::place_in_set);
    }
    // Once an operation does not fit, this is None. The host then says why.
    let mut object = object;
    let mut written = Vec::with_capacity(operations.len());
    for (at, operation) in operations.iter().enumerate() {
        let mut fields = as_json(heap, *operation.fields);
        if let Some(with_parents) = object.and_then(|object| operation.with_parents(fields, object, heap)) {
            fields = with_parents;
        }
        written.push(fields);
        if at + 1 < operations.len() {
            object = object.and_then(|object| Operation::read(&fields).ok()?.apply(object, heap));
        }
    }
    Ok((!written.is_empty()).then(|| to_json(heap.array(&written))))
}

struct Operation<'a> {
    fields: &'a Value,
    op: &'a str,
    pointer: &'a str,
    path: Vec<Cow<'a, str>>,
}

/// One step of a path, or its end. Sorting by these makes each index mean the item that the policy saw there.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Order<'a> {
    Test,
    /// The end of an operation that sets a place, which comes before those that write into that place.
    Set(u8),
    Index(Reverse<usize>),
    Key(Cow<'a, str>),
    /// The end of an operation that shifts items, which comes after those that write into the item at its index.
    Shift(u8),
}

impl<'a> Operation<'a> {
    fn read(fields: &'a Value) -> Result<Self, Error> {
        fields.as_object().ok_or(Error::NotAnOperation(fields.type_name()))?;
        let text = |name| fields.field(name).and_then(Value::as_str).ok_or(Error::Operation(name));
        let (op, pointer) = (text("op")?, text("path")?);
        Ok(Self { fields, op, pointer, path: tokens_of(pointer) })
    }

    /// The last part puts insertions at one index in reverse, so that they end up in the order of the set.
    fn place_in_set(&self) -> (Vec<Order<'a>>, Option<Reverse<Value>>) {
        if self.op == "test" {
            return (vec![Order::Test], None);
        }
        let step = |token: &Cow<'a, str>| match index_of(token, usize::MAX) {
            Some(index) => Order::Index(Reverse(index)),
            None => Order::Key(token.clone()),
        };
        let mut steps: Vec<_> = self.path.iter().map(step).collect();
        let rank =
            ["remove", "add", "copy", "move"].iter().position(|op| *op == self.op).map_or(u8::MAX, |at| at as u8);
        let shifts = self.op != "replace" && matches!(steps.last(), Some(Order::Index(_)));
        steps.push(if shifts { Order::Shift(rank) } else { Order::Set(rank) });
        (steps, (shifts && !self.pointer.ends_with("/-")).then_some(Reverse(*self.fields)))
    }

    /// If it adds below a map's missing key: the operation that adds that key, with all that leads to the value.
    fn with_parents(&self, fields: Value, object: Value, heap: &mut Heap) -> Option<Value> {
        let (last, parents) = self.path.split_last().filter(|_| self.op == "add")?;
        let (mut parent, mut found) = (object, 0);
        while let Some(next) = child(parent, parents.get(found)?).filter(|next| *next != Value::NULL) {
            (parent, found) = (next, found + 1);
        }
        parent.as_object()?;
        let in_map = |heap: &mut Heap, name: &str, value| {
            let key = heap.string(name);
            heap.sorted_object(&[[key, value]])
        };
        let value = *fields.field("value")?;
        let mut value = if last == "-" || last == "0" { heap.array(&[value]) } else { in_map(heap, last, value) };
        for name in parents[found + 1..].iter().rev() {
            // An item of a list that does not exist is a mistake.
            value = index_of(name, 0).is_none().then(|| in_map(heap, name, value))?;
        }
        let (end, _) = self.pointer.match_indices('/').nth(found + 1)?;
        let path = heap.string(&self.pointer[..end]);
        let fields = put(heap, fields, &["path".into()], false, Some(path))?;
        put(heap, fields, &["value".into()], false, Some(value))
    }

    fn apply(&self, object: Value, heap: &mut Heap) -> Option<Value> {
        let value = || self.fields.field("value").copied();
        match self.op {
            "test" => Some(object),
            "remove" => put(heap, object, &self.path, false, None),
            "add" | "replace" => put(heap, object, &self.path, self.op == "add", Some(value()?)),
            _ => {
                let from = tokens_of(self.fields.field("from")?.as_str()?);
                let value = from.iter().try_fold(object, |parent, token| child(parent, token))?;
                let rest = if self.op == "move" { put(heap, object, &from, false, None)? } else { object };
                put(heap, rest, &self.path, true, Some(value))
            }
        }
    }
}

/// `-` stands for `end`.
fn index_of(token: &str, end: usize) -> Option<usize> {
    if token == "-" { Some(end) } else { token.parse().ok() }
}

fn child(parent: Value, token: &str) -> Option<Value> {
    match parent.as_array() {
        Some(items) => items.get(token.parse::<usize>().ok()?).copied(),
        None => parent.field(token).copied(),
    }
}

/// A copy of `parent` with the place at `path` set, or without a value removed. It shares all that is beside the path.
pub(crate) fn put(
    heap: &mut Heap,
    parent: Value,
    path: &[Cow<'_, str>],
    is_insertion: bool,
    value: Option<Value>,
) -> Option<Value> {
    let Some((token, rest)) = path.split_first() else { return value };
    match parent.view() {
        View::Object(entries) => {
            let (key, mut entries) = (heap.string(token), entries.to_vec());
            match (entries.binary_search_by(|[known, _]| known.cmp(&key)), rest, value) {
                (Ok(at), [], None) => _ = entries.remove(at),
                (Ok(at), ..) => entries[at][1] = put(heap, entries[at][1], rest, is_insertion, value)?,
                (Err(at), [], Some(value)) => entries.insert(at, [key, value]),
                (Err(_), ..) => return None,
            }
            Some(heap.sorted_object(&entries))
        }
        View::Array(items) => {
            let (at, mut items) = (index_of(token, items.len())?, items.to_vec());
            match (items.get(at).copied(), rest, value) {
                (_, [], Some(value)) if is_insertion && at <= items.len() => items.insert(at, value),
                (Some(_), [], None) => _ = items.remove(at),
                (item, ..) => items[at] = put(heap, item?, rest, is_insertion, value)?,
            }
            Some(heap.array(&items))
        }
        _ => None,
    }
}

/// With arrays for sets, and integers for whole numbers. A request's 1000000 reads as `1e+06`, which the API server
/// would not take for an integer.
fn as_json(heap: &mut Heap, value: Value) -> Value {
    match value.view() {
        View::Decimal(text) if text.contains(['.', 'e', 'E']) => {
            let whole =
                text.parse().ok().filter(|number: &f64| number.fract() == 0.0 && number.abs() < i64::MAX as f64);
            whole.map_or(value, |number| heap.integer(number as i64))
        }
        View::Array(items) | View::Set(items) => {
            let items: Vec<_> = items.iter().map(|&item| as_json(heap, item)).collect();
            heap.array(&items)
        }
        View::Object(entries) => {
            let entries: Vec<_> = entries.iter().map(|&[key, value]| [key, as_json(heap, value)]).collect();
            heap.sorted_object(&entries)
        }
        _ => value,
    }
}
