//! What a target can be given, and how to make it simpler.

use serde_json::Value;

pub trait Case: Clone + Send {
    /// As it would be written in a test.
    fn show(&self) -> String;

    /// Itself with a part left out, the largest parts first.
    fn simpler(&self) -> impl Iterator<Item = Self>;
}

impl Case for String {
    fn show(&self) -> String {
        format!("{self:?}")
    }

    fn simpler(&self) -> impl Iterator<Item = Self> {
        let lengths = std::iter::successors(Some(self.len().div_ceil(2)), |length| (*length > 1).then_some(length / 2));
        lengths.flat_map(move |length| {
            let starts = (0..self.len()).step_by(length.max(1)).map(|start| self.floor_char_boundary(start));
            starts.map(move |start| [&self[..start], &self[self.ceil_char_boundary(start + length)..]].concat())
        })
    }
}

impl Case for Value {
    fn show(&self) -> String {
        self.to_string()
    }

    fn simpler(&self) -> impl Iterator<Item = Self> {
        pointers(self).into_iter().filter_map(|pointer| {
            let mut simpler = self.clone();
            remove(&mut simpler, &pointer).map(|_| simpler)
        })
    }
}

/// The JSON Pointer of every part, outer ones first.
pub(crate) fn pointers(value: &Value) -> Vec<String> {
    let (mut found, mut next) = (vec![(String::new(), value)], 0);
    while let Some((pointer, value)) = found.get(next).cloned() {
        let items = value.as_array().into_iter().flatten().enumerate().map(|(index, item)| (index.to_string(), item));
        let fields = value.as_object().into_iter().flatten();
        let fields = fields.map(|(key, field)| (key.replace('~', "~0").replace('/', "~1"), field));
        found.extend(items.chain(fields).map(|(step, part)| (format!("{pointer}/{step}"), part)));
        next += 1;
    }
    found.into_iter().map(|(pointer, _)| pointer).collect()
}

pub(crate) fn remove(value: &mut Value, pointer: &str) -> Option<Value> {
    let (parent, step) = pointer.rsplit_once('/')?;
    match value.pointer_mut(parent)? {
        Value::Array(items) => Some(items.remove(step.parse().ok()?)),
        parent => parent.as_object_mut()?.remove(&step.replace("~1", "/").replace("~0", "~")),
    }
}
