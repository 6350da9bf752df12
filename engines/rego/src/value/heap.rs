//! The arena that values live in.

use std::{mem, ptr};

use super::{ARRAY, DECIMAL, Entry, OBJECT, SET, STRING, Value, View};

const FIRST_CHUNK_WORDS: usize = 32;
const LARGEST_CHUNK_WORDS: usize = 1 << 15;
const HASH_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;

/// Frees all of its values at once.
pub(crate) struct Heap {
    next: *mut u64,
    room: usize,
    /// Only their spare capacity is used.
    chunks: Vec<Vec<u64>>,
}

impl Default for Heap {
    fn default() -> Self {
        Self { next: ptr::null_mut(), room: 0, chunks: Vec::new() }
    }
}

impl Heap {
    /// A copy of `value` in a heap of exactly its size.
    pub(crate) fn holding(value: Value) -> (Self, Value) {
        let mut heap = Self { chunks: Vec::with_capacity(1), ..Self::default() };
        heap.add_chunk(words_of(value));
        let copy = heap.adopt(value);
        (heap, copy)
    }

    /// Ends the life of every value here, and keeps one chunk of ordinary size for the next use.
    pub(crate) fn reset(&mut self) {
        if self.chunks.len() > 1 || self.bytes() > LARGEST_CHUNK_WORDS * 8 {
            let words = (self.bytes() / 8).min(LARGEST_CHUNK_WORDS);
            self.chunks.clear();
            self.add_chunk(words);
        } else if let Some(chunk) = self.chunks.first_mut() {
            (self.next, self.room) = (chunk.as_mut_ptr(), chunk.capacity());
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.capacity() * 8).sum()
    }

    fn add_chunk(&mut self, words: usize) {
        let mut chunk = Vec::with_capacity(words);
        (self.next, self.room) = (chunk.as_mut_ptr(), chunk.capacity());
        self.chunks.push(chunk);
    }

    #[cold]
    fn grow(&mut self, words: usize) {
        let usual = self.chunks.last().map_or(FIRST_CHUNK_WORDS, |last| last.capacity() * 2);
        self.add_chunk(usual.min(LARGEST_CHUNK_WORDS).max(words));
    }

    /// Writes a length word, and returns the value's bits and room for `words` more.
    #[inline(always)]
    fn allocate(&mut self, tag: u64, length: usize, words: usize) -> (u64, *mut u64) {
        if self.room <= words {
            self.grow(words + 1);
        }
        let header = self.next;
        self.room -= words + 1;
        // SAFETY: the chunk has room for the header and `words`.
        unsafe {
            self.next = header.add(words + 1);
            header.write(length as u64);
            (header.expose_provenance() as u64 | tag, header.add(1))
        }
    }

    #[inline(always)]
    fn text(&mut self, tag: u64, text: &str) -> Value {
        let bytes = text.as_bytes();
        let (bits, mut out) = self.allocate(tag, bytes.len(), bytes.len().div_ceil(8));
        let mut hash = 0u64;
        let mut put = |word: u64| {
            hash = (hash.rotate_left(23) ^ word).wrapping_mul(HASH_FACTOR);
            // SAFETY: called once for each of the words just allocated.
            unsafe {
                out.write(word);
                out = out.add(1);
            }
        };
        let (whole, rest) = bytes.as_chunks();
        whole.iter().for_each(|word| put(u64::from_le_bytes(*word)));
        if !rest.is_empty() {
            put(match (bytes.last_chunk::<8>(), rest.first_chunk::<4>(), rest.last_chunk::<4>()) {
                (Some(last), ..) => u64::from_le_bytes(*last) >> (64 - 8 * rest.len()),
                (_, Some(low), Some(high)) => {
                    u64::from(u32::from_le_bytes(*low)) | u64::from(u32::from_le_bytes(*high)) << (8 * (rest.len() - 4))
                }
                _ => rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
            });
        }
        Value::from_bits(bits | hash >> 48 << 48)
    }

    #[inline]
    pub(crate) fn string(&mut self, text: &str) -> Value {
        self.text(STRING, text)
    }

    /// A number from valid number syntax.
    pub(crate) fn number(&mut self, text: &str) -> Value {
        let canonical = text == "0" || !text.trim_start_matches('-').starts_with(['0', '+']);
        let small = text.parse().ok().filter(|_| canonical).and_then(Value::small);
        small.unwrap_or_else(|| self.text(DECIMAL, text))
    }

    #[inline]
    pub(crate) fn integer(&mut self, integer: impl Into<i128>) -> Value {
        let integer = integer.into();
        i64::try_from(integer).ok().and_then(Value::small).unwrap_or_else(|| self.number(&integer.to_string()))
    }

    #[inline(always)]
    fn collection(&mut self, tag: u64, length: usize, values: &[Value]) -> Value {
        let (bits, out) = self.allocate(tag, length, values.len());
        for (index, value) in values.iter().enumerate() {
            // SAFETY: one word was allocated for each. Volatile, because in Wasm `memcpy` is a slow call to the host.
            unsafe { out.add(index).write_volatile(value.bits()) };
        }
        Value::from_bits(bits)
    }

    pub(crate) fn array(&mut self, items: &[Value]) -> Value {
        self.collection(ARRAY, items.len(), items)
    }

    pub(crate) fn strings<S: AsRef<str>>(&mut self, texts: impl IntoIterator<Item = S>) -> Value {
        let items: Vec<_> = texts.into_iter().map(|text| self.string(text.as_ref())).collect();
        self.array(&items)
    }

    /// Of equal items, such as `1` and `1.0`, the first stays.
    pub(crate) fn set(&mut self, items: &mut [Value]) -> Value {
        let length = sort_unique(items, |item| *item, |_, _| ());
        self.sorted_set(&items[..length])
    }

    pub(crate) fn sorted_set(&mut self, items: &[Value]) -> Value {
        self.collection(SET, items.len(), items)
    }

    /// Of entries with equal keys, the last value stays.
    pub(crate) fn object(&mut self, entries: &mut [Entry]) -> Value {
        let length = sort_unique(entries, |[key, _]| *key, |kept, [_, value]| kept[1] = value);
        self.sorted_object(&entries[..length])
    }

    /// The object, unless one key has two different values.
    pub(crate) fn unambiguous_object(&mut self, entries: &mut [Entry]) -> Option<Value> {
        let mut agreed = true;
        let length = sort_unique(entries, |[key, _]| *key, |kept, [_, value]| agreed &= kept[1] == value);
        agreed.then(|| self.sorted_object(&entries[..length]))
    }

    pub(crate) fn sorted_object(&mut self, entries: &[Entry]) -> Value {
        self.collection(OBJECT, entries.len(), entries.as_flattened())
    }

    /// A copy of `value` that depends on no other heap.
    pub(crate) fn adopt(&mut self, value: Value) -> Value {
        let (length, parts) = match value.view() {
            View::Null | View::Bool(_) | View::Integer(_) => return value,
            View::Decimal(text) | View::String(text) => return self.text(value.tag(), text),
            View::Array(items) | View::Set(items) => (items.len(), items),
            View::Object(entries) => (entries.len(), entries.as_flattened()),
        };
        let (bits, out) = self.allocate(value.tag(), length, parts.len());
        for (index, &part) in parts.iter().enumerate() {
            let copy = self.adopt(part);
            // SAFETY: one word was allocated for each part, and chunks never move.
            unsafe { out.add(index).write(copy.bits()) };
        }
        Value::from_bits(bits)
    }
}

fn words_of(value: Value) -> usize {
    let parts = match value.view() {
        View::Null | View::Bool(_) | View::Integer(_) => return 0,
        View::Decimal(text) | View::String(text) => return 1 + text.len().div_ceil(8),
        View::Array(items) | View::Set(items) => items,
        View::Object(entries) => entries.as_flattened(),
    };
    1 + parts.len() + parts.iter().map(|&part| words_of(part)).sum::<usize>()
}

/// Sorts stably, folds each repeat into its first, and returns how many distinct items now lead the slice.
#[inline(always)]
fn sort_unique<T: Copy>(items: &mut [T], key: impl Fn(&T) -> Value, mut repeat: impl FnMut(&mut T, T)) -> usize {
    if items.len() < 2 {
        return items.len();
    }
    items.sort_by_key(&key);
    let mut last = 0;
    for index in 1..items.len() {
        let item = items[index];
        if key(&items[last]) == key(&item) {
            repeat(&mut items[last], item);
        } else {
            last += 1;
            items[last] = item;
        }
    }
    last + 1
}

const _: () = assert!(mem::size_of::<Option<Value>>() == 8);
