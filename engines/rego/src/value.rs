//! Rego's values, each one machine word.
//!
//! A [`Value`] is either immediate or points into a [`Heap`]. It has no lifetime, because a plan keeps values beside
//! their heap and one register holds values of several heaps. So the compiler does not check that the heap is alive.
//! Instead, making or resetting a heap is `unsafe`, and the caller promises that no value is read after its heap ends.
//! The safe methods here rely on that promise, and return references that end with the `Value` that they came from.
//!
//! A value points only into heaps that live at least as long as its own heap. From the longest-lived, the heaps hold:
//! a source's constants, a program's parameters and constants, the inventory, kept answers and the request, and one
//! evaluation's scratch values. [`Heap::adopt`] copies a value into a heap that lives longer.

mod heap;
pub(crate) mod json;
pub(crate) mod number;
mod order;
pub(crate) mod text;

use std::{num::NonZeroU64, ptr, slice};

pub(crate) use heap::Heap;

/// The low three bits hold a tag. A pointer leads to a length word and then the contents, padded with zeros to whole
/// words. A string also carries 16 bits of its hash on top, so that unequal keys are told apart without being read.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Value(NonZeroU64);

/// An object's key and value.
pub(crate) type KeyValue = [Value; 2];

const TAG: u64 = 0b111;
const ADDRESS: u64 = 0x0000_ffff_ffff_fff8;
const INTEGER: u64 = 1;
const DECIMAL: u64 = 2;
const STRING: u64 = 3;
const ARRAY: u64 = 4;
const OBJECT: u64 = 5;
const SET: u64 = 6;

/// Up to this many keys, a scan of their hashes beats a binary search.
const SCANNED_KEYS: usize = 24;

/// A value's type and contents, for matching. Objects and sets are sorted.
#[derive(Clone, Copy)]
pub(crate) enum View<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    /// Any other number, as it was written. OPA prints a number's own text.
    Decimal(&'a str),
    String(&'a str),
    Array(&'a [Value]),
    Object(&'a [KeyValue]),
    Set(&'a [Value]),
}

impl Value {
    pub(crate) const NULL: Self = Self::from_bits(8);
    pub(crate) const FALSE: Self = Self::from_bits(16);
    pub(crate) const TRUE: Self = Self::from_bits(24);

    const fn from_bits(bits: u64) -> Self {
        match NonZeroU64::new(bits) {
            Some(bits) => Self(bits),
            None => Self(NonZeroU64::MIN),
        }
    }

    /// Equal bits mean the same value; unequal bits mean nothing.
    #[inline(always)]
    pub(crate) fn bits(self) -> u64 {
        self.0.get()
    }

    /// The integer as an immediate, if it fits in 61 bits.
    #[inline(always)]
    pub(crate) fn small(integer: i64) -> Option<Self> {
        ((integer << 3) >> 3 == integer).then(|| Self::from_bits((integer << 3) as u64 | INTEGER))
    }

    #[inline(always)]
    pub(crate) fn index(index: usize) -> Self {
        Self::from_bits((index as u64) << 3 | INTEGER)
    }

    #[inline(always)]
    fn tag(self) -> u64 {
        self.bits() & TAG
    }

    #[inline(always)]
    fn header(self) -> *const u64 {
        ptr::with_exposed_provenance((self.bits() & ADDRESS) as usize)
    }

    /// # Safety
    /// The value's tag must be one whose contents are `T`s.
    #[inline(always)]
    unsafe fn contents<T>(&self) -> &[T] {
        // SAFETY: the heap wrote a length and that many items here, and is alive by the contract of `Heap::new`.
        unsafe { slice::from_raw_parts(self.header().add(1).cast(), *self.header() as usize) }
    }

    /// # Safety
    /// The value must be a string or a decimal.
    #[inline(always)]
    unsafe fn text(&self) -> &str {
        // SAFETY: both are copied from a `str`.
        unsafe { str::from_utf8_unchecked(self.contents()) }
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> View<'_> {
        // SAFETY: each arm reads what its tag says.
        unsafe {
            match self.tag() {
                INTEGER => View::Integer(self.bits() as i64 >> 3),
                DECIMAL => View::Decimal(self.text()),
                STRING => View::String(self.text()),
                ARRAY => View::Array(self.contents()),
                OBJECT => View::Object(self.contents()),
                SET => View::Set(self.contents()),
                _ if self.bits() == Self::NULL.bits() => View::Null,
                _ => View::Bool(!self.is_false()),
            }
        }
    }

    #[inline(always)]
    pub(crate) fn is_false(self) -> bool {
        self.bits() == Self::FALSE.bits()
    }

    #[inline(always)]
    pub(crate) fn is_number(self) -> bool {
        matches!(self.tag(), INTEGER | DECIMAL)
    }

    #[inline(always)]
    pub(crate) fn is_collection(self) -> bool {
        self.tag() >= ARRAY
    }

    #[inline(always)]
    pub(crate) fn as_small(self) -> Option<i64> {
        (self.tag() == INTEGER).then(|| self.bits() as i64 >> 3)
    }

    /// The number, if it is written as an integer of 64 bits.
    pub(crate) fn as_i64(self) -> Option<i64> {
        match self.view() {
            View::Integer(integer) => Some(integer),
            View::Decimal(text) => text.parse().ok(),
            _ => None,
        }
    }

    pub(crate) fn as_bool(self) -> Option<bool> {
        if let View::Bool(truth) = self.view() { Some(truth) } else { None }
    }

    #[inline(always)]
    pub(crate) fn as_str(&self) -> Option<&str> {
        // SAFETY: the tag is checked.
        (self.tag() == STRING).then(|| unsafe { self.text() })
    }

    #[inline(always)]
    pub(crate) fn as_array(&self) -> Option<&[Value]> {
        // SAFETY: the tag is checked.
        (self.tag() == ARRAY).then(|| unsafe { self.contents() })
    }

    #[inline(always)]
    pub(crate) fn as_set(&self) -> Option<&[Value]> {
        // SAFETY: the tag is checked.
        (self.tag() == SET).then(|| unsafe { self.contents() })
    }

    #[inline(always)]
    pub(crate) fn as_object(&self) -> Option<&[KeyValue]> {
        // SAFETY: the tag is checked.
        (self.tag() == OBJECT).then(|| unsafe { self.contents() })
    }

    /// The members of an array or a set.
    #[inline(always)]
    pub(crate) fn as_items(&self) -> Option<&[Value]> {
        self.as_array().or_else(|| self.as_set())
    }

    /// Rego's `self[key]`.
    #[inline(always)]
    pub(crate) fn get(self, key: Value) -> Option<Value> {
        match self.as_object() {
            Some(entries) if key.tag() == STRING && entries.len() <= SCANNED_KEYS => {
                // SAFETY: the guard checks that `key` is a string.
                entries.iter().find(|[known, _]| unsafe { known.is_same_string(key) }).map(|&[_, value]| value)
            }
            _ => self.search(key),
        }
    }

    #[inline(never)]
    fn search(self, key: Value) -> Option<Value> {
        match self.view() {
            View::Array(items) => items.get(usize::try_from(key.as_i64()?).ok()?).copied(),
            View::Object(entries) => {
                entries.binary_search_by(|[known, _]| known.cmp(&key)).ok().map(|at| entries[at][1])
            }
            View::Set(items) => items.binary_search(&key).ok().map(|at| items[at]),
            _ => None,
        }
    }

    /// An object's value under a string key.
    pub(crate) fn field(&self, name: &str) -> Option<&Value> {
        self.as_object()?.iter().find(|[key, _]| key.as_str() == Some(name)).map(|[_, value]| value)
    }

    /// Calls `visit` with each key and value of a collection until it returns true, and says whether it did.
    #[inline(always)]
    pub(crate) fn any_entry(self, mut visit: impl FnMut(Value, Value) -> bool) -> bool {
        match self.view() {
            View::Array(items) => items.iter().enumerate().any(|(index, &item)| visit(Self::index(index), item)),
            View::Object(entries) => entries.iter().any(|&[key, value]| visit(key, value)),
            View::Set(items) => items.iter().any(|&item| visit(item, item)),
            _ => false,
        }
    }

    pub(crate) fn type_name(self) -> &'static str {
        match self.view() {
            View::Null => "null",
            View::Bool(_) => "boolean",
            View::Integer(_) | View::Decimal(_) => "number",
            View::String(_) => "string",
            View::Array(_) => "array",
            View::Object(_) => "object",
            View::Set(_) => "set",
        }
    }
}

impl From<bool> for Value {
    #[inline(always)]
    fn from(truth: bool) -> Self {
        if truth { Self::TRUE } else { Self::FALSE }
    }
}
