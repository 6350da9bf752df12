//! `data.inventory`: objects that come and go one at a time, each in memory of exactly its size.

use std::collections::BTreeMap;

use crate::value::{Heap, Value};

/// A value with the heap that it needs.
type Held = (Heap, Value);

#[derive(Default)]
pub(crate) struct Inventory {
    /// The object stored here, or the children gathered into one. That is dropped whenever any of them changes.
    held: Option<Held>,
    children: BTreeMap<Box<str>, Inventory>,
}

impl Inventory {
    /// Replaces or removes whatever is at `path`. A level goes with its last object.
    pub(crate) fn update(&mut self, path: &[impl AsRef<str>], object: Option<Value>) {
        let Some((key, rest)) = path.split_first() else {
            *self = Self { held: object.map(Heap::holding), children: BTreeMap::new() };
            return;
        };
        let key = key.as_ref();
        if object.is_none() && !self.children.contains_key(key) {
            return;
        }
        self.held = None;
        let child = self.children.entry(key.into()).or_default();
        child.update(rest, object);
        if child.held.is_none() && child.children.is_empty() {
            self.children.remove(key);
        }
    }

    /// Valid until the next update.
    pub(crate) fn value(&mut self) -> Value {
        let gather = || {
            let mut heap = Heap::default();
            let entries: Vec<_> =
                self.children.iter_mut().map(|(key, child)| [heap.string(key), child.value()]).collect();
            let value = heap.sorted_object(&entries);
            (heap, value)
        };
        self.held.get_or_insert_with(gather).1
    }
}
