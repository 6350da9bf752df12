//! The lists that files have answered, so that the same lookup gets the same [`Found`] again.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use crate::{Found, Lookup};

/// Past this many bytes, all lists are dropped. The objects' texts are shared, and do not count.
const MOST_BYTES: usize = 32 << 20;
const LIST_OVERHEAD: usize = 512;
const OBJECT_OVERHEAD: usize = 48;

#[derive(Debug)]
pub(super) struct List {
    pub(super) found: Found,
    /// The path of each object, in order.
    pub(super) paths: Vec<Box<str>>,
}

#[derive(Debug, Default)]
pub(super) struct Lists(Mutex<Remembered>);

#[derive(Debug, Default)]
struct Remembered {
    lists: HashMap<Lookup, Arc<List>>,
    bytes: usize,
}

impl Lists {
    pub(super) fn get_or_select(&self, lookup: &Lookup, select: impl FnOnce() -> List) -> Arc<List> {
        let mut remembered = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(list) = remembered.lists.get(lookup) {
            return list.clone();
        }
        let list = Arc::new(select());
        let of_objects: usize = list.paths.iter().map(|path| OBJECT_OVERHEAD + path.len()).sum();
        let bytes = LIST_OVERHEAD + lookup.label_selector.as_ref().map_or(0, String::len) + of_objects;
        if remembered.bytes + bytes > MOST_BYTES {
            *remembered = Remembered::default();
        }
        remembered.bytes += bytes;
        remembered.lists.insert(lookup.clone(), list.clone());
        list
    }
}
