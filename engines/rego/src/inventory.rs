//! `data.inventory`: objects that come and go one at a time, each in memory of exactly its size.

use std::collections::BTreeMap;

use crate::value::{Heap, Value};

#[derive(Default)]
pub(crate) struct Inventory {
    /// The object stored here, or one object made of all the children. A change in any child drops it.
    document: Option<(Heap, Value)>,
    children: BTreeMap<Box<str>, Inventory>,
}

impl Inventory {
    /// Replaces or removes whatever is at `path`. A level is removed with its last object.
    pub(crate) fn update(&mut self, path: &[impl AsRef<str>], object: Option<Value>) {
        let Some((key, rest)) = path.split_first() else {
            // SAFETY: only the levels above point at the copy, and they drop their values before this level changes.
            // `value` passes the contract on to its caller.
            let document = object.map(|object| unsafe { Heap::holding(object) });
            *self = Self { document, children: BTreeMap::new() };
            return;
        };
        let key = key.as_ref();
        if object.is_none() && !self.children.contains_key(key) {
            return;
        }
        self.document = None;
        let child = self.children.entry(key.into()).or_default();
        child.update(rest, object);
        if child.document.is_none() && child.children.is_empty() {
            self.children.remove(key);
        }
    }

    /// # Safety
    /// The result must not be read after the inventory is updated or dropped.
    pub(crate) unsafe fn value(&mut self) -> Value {
        let gather = || {
            // SAFETY: only an update drops this heap, and the caller reads nothing from it after that.
            let mut heap = unsafe { Heap::new() };
            let mut entries = Vec::with_capacity(self.children.len());
            for (key, child) in &mut self.children {
                // SAFETY: an update of a child drops this level's value first.
                entries.push([heap.string(key), unsafe { child.value() }]);
            }
            let value = heap.sorted_object(&entries);
            (heap, value)
        };
        self.document.get_or_insert_with(gather).1
    }
}
