//! The arena that values live in.
//!
//! `bumpalo` rounds each chunk up to a power of two or to whole pages. The inventory has one heap for each object, so
//! it needs heaps of an exact size.

use std::{hint, mem, ptr};

use super::{ARRAY, DECIMAL, KeyValue, OBJECT, SET, STRING, Value, View};

const FIRST_CHUNK_WORDS: usize = 32;
const LARGEST_CHUNK_WORDS: usize = 1 << 15;
const HASH_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
/// With debug assertions, this byte overwrites freed values. It makes an impossible length, so a stale read fails.
const POISON: u8 = 0xdd;

/// Frees all of its values at once.
pub(crate) struct Heap {
    next: *mut u64,
    room: usize,
    /// Only their spare capacity is used.
    chunks: Vec<Vec<u64>>,
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.poison();
    }
}

impl Heap {
    /// # Safety
    /// After the heap is dropped, nothing may read a value that was made in it, or a reference into such a value. A
    /// stale value may still be copied or overwritten.
    pub(crate) unsafe fn new() -> Self {
        Self { next: ptr::null_mut(), room: 0, chunks: Vec::new() }
    }

    /// A copy of `value` in a heap of exactly its size.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub(crate) unsafe fn holding(value: Value) -> (Self, Value) {
        // SAFETY: the caller makes the same promise.
        let mut heap = unsafe { Self::new() };
        heap.chunks.reserve_exact(1);
        heap.add_chunk(words_of(value));
        let copy = heap.adopt(value);
        (heap, copy)
    }

    /// Frees every value here, and keeps one chunk of ordinary size for the next use.
    ///
    /// # Safety
    /// Afterwards, nothing may read a value that was made before, or a reference into such a value.
    pub(crate) unsafe fn reset(&mut self) {
        self.poison();
        if self.chunks.len() > 1 || self.bytes() > LARGEST_CHUNK_WORDS * 8 {
            let words = (self.bytes() / 8).min(LARGEST_CHUNK_WORDS);
            self.chunks.clear();
            self.add_chunk(words);
        } else if let Some(chunk) = self.chunks.first_mut() {
            self.next = chunk.as_mut_ptr();
            self.room = chunk.capacity();
        }
    }

    #[inline(always)]
    fn poison(&mut self) {
        if cfg!(debug_assertions) {
            for chunk in &mut self.chunks {
                // SAFETY: the chunk owns this many words.
                unsafe { chunk.as_mut_ptr().write_bytes(POISON, chunk.capacity()) };
                // The optimiser would remove a write to memory that is about to be freed.
                hint::black_box(chunk);
            }
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.capacity() * 8).sum()
    }

    fn add_chunk(&mut self, words: usize) {
        let mut chunk = Vec::with_capacity(words);
        self.next = chunk.as_mut_ptr();
        self.room = chunk.capacity();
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

    /// One array of two long runs of items.
    pub(crate) fn joined(&mut self, first: &[Value], second: &[Value]) -> Value {
        let length = first.len() + second.len();
        let (bits, out) = self.allocate(ARRAY, length, length);
        // SAFETY: one new word was allocated for each item, and a value is one word.
        unsafe {
            out.copy_from_nonoverlapping(first.as_ptr().cast(), first.len());
            out.add(first.len()).copy_from_nonoverlapping(second.as_ptr().cast(), second.len());
        }
        Value::from_bits(bits)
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
    pub(crate) fn object(&mut self, entries: &mut [KeyValue]) -> Value {
        let length = sort_unique(entries, |[key, _]| *key, |kept, [_, value]| kept[1] = value);
        self.sorted_object(&entries[..length])
    }

    /// The object, unless one key has two different values.
    pub(crate) fn unambiguous_object(&mut self, entries: &mut [KeyValue]) -> Option<Value> {
        let mut agreed = true;
        let length = sort_unique(entries, |[key, _]| *key, |kept, [_, value]| agreed &= kept[1] == value);
        agreed.then(|| self.sorted_object(&entries[..length]))
    }

    pub(crate) fn sorted_object(&mut self, entries: &[KeyValue]) -> Value {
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

#[cfg(all(test, debug_assertions))]
mod tests {
    use std::{
        alloc::{GlobalAlloc, Layout, System},
        cell::Cell,
    };

    use super::*;

    const POISONED: [u64; 2] = [u64::from_ne_bytes([POISON; 8]); 2];

    thread_local! {
        static WATCHED_BLOCK: Cell<usize> = const { Cell::new(0) };
        /// The first words of the watched block, at the moment when it was freed.
        static FREED_WORDS: Cell<[u64; 2]> = const { Cell::new([0; 2]) };
    }

    struct Watching;

    // SAFETY: it only reads the block that a test has written and named, and leaves the rest to the system's allocator.
    unsafe impl GlobalAlloc for Watching {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            unsafe { System.alloc(layout) }
        }

        unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
            if block.addr() == WATCHED_BLOCK.get() {
                WATCHED_BLOCK.set(0);
                FREED_WORDS.set(unsafe { block.cast::<[u64; 2]>().read() });
            }
            unsafe { System.dealloc(block, layout) }
        }
    }

    #[global_allocator]
    static ALLOCATOR: Watching = Watching;

    /// A heap whose first chunk starts with a string of two words, and is watched.
    fn watched_heap() -> Heap {
        // SAFETY: the tests read no value.
        let mut heap = unsafe { Heap::new() };
        WATCHED_BLOCK.set(heap.string("witgate").header().addr());
        heap
    }

    #[test]
    fn a_reset_poisons_the_chunk_that_it_keeps() {
        let mut heap = watched_heap();
        // SAFETY: the heap keeps its only chunk, and the string has written two words of it.
        let first_words = |heap: &Heap| unsafe { heap.chunks[0].as_ptr().cast::<[u64; 2]>().read() };
        assert_eq!(first_words(&heap), [7, u64::from_le_bytes(*b"witgate\0")]);
        // SAFETY: no value is read.
        unsafe { heap.reset() };
        assert_eq!(first_words(&heap), POISONED);
    }

    #[test]
    fn a_reset_poisons_the_chunks_that_it_frees() {
        let mut heap = watched_heap();
        heap.array(&[Value::NULL; FIRST_CHUNK_WORDS]);
        // SAFETY: no value is read.
        unsafe { heap.reset() };
        assert_eq!(FREED_WORDS.get(), POISONED);
    }

    #[test]
    fn a_dropped_heap_is_poisoned() {
        drop(watched_heap());
        assert_eq!(FREED_WORDS.get(), POISONED);
    }
}
