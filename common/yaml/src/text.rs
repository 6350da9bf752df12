//! The maps and lists of an object that is too large for a tree, as the JSON that the tree would give.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::OUTLINE;

/// The fields of a map, each as JSON.
pub(crate) struct Fields {
    /// Whether the map is the object itself, whose [`OUTLINE`] stays a tree.
    is_object: bool,
    texts: BTreeMap<Box<str>, Box<str>>,
}

impl Fields {
    pub(crate) fn new(is_object: bool) -> Self {
        Self { is_object, texts: BTreeMap::new() }
    }

    pub(crate) fn takes(&self, name: &str) -> bool {
        !self.is_object || !OUTLINE.contains(&name)
    }

    /// Whether the key was set before.
    pub(crate) fn insert(&mut self, name: String, json: String) -> bool {
        // The copy has no spare room, which an allocator need not give back when asked to shrink.
        self.texts.insert(name.into(), json.as_str().into()).is_some()
    }

    pub(crate) fn into_json(self) -> String {
        let mut json = "{".to_owned();
        for (name, text) in self.texts {
            push_item(&mut json, &of(&String::from(name).into()));
            json.extend([":", &text]);
        }
        json + "}"
    }
}

/// `open` starts with its bracket.
pub(crate) fn push_item(open: &mut String, item: &str) {
    if open.len() > 1 {
        open.push(',');
    }
    open.push_str(item);
}

pub(crate) fn of(value: &Value) -> String {
    serde_json::to_string(value).unwrap_or_default()
}
