//! Equality and OPA's total order: null, booleans, numbers, strings, arrays, objects, sets.

use std::{cmp::Ordering, slice};

use super::{ADDRESS, DECIMAL, STRING, Value, View, number};

impl Value {
    /// A string's bytes as zero-padded words.
    ///
    /// # Safety
    /// The value must be a string.
    #[inline(always)]
    unsafe fn words(&self) -> &[u64] {
        // SAFETY: the heap pads strings to whole words.
        unsafe { slice::from_raw_parts(self.header().add(1), (*self.header() as usize).div_ceil(8)) }
    }

    /// Whether `self` equals `string`.
    ///
    /// # Safety
    /// `string` must be a string.
    #[inline(always)]
    pub(super) unsafe fn is_same_string(self, string: Value) -> bool {
        debug_assert_eq!(string.tag(), STRING);
        // SAFETY: once the tags agree, both are strings.
        (self.bits() ^ string.bits()) & !ADDRESS == 0
            && unsafe {
                *self.header() == *string.header() && self.words().iter().zip(string.words()).all(|(a, b)| a == b)
            }
    }

    fn cmp_unlike_strings(self, other: Self) -> Ordering {
        match (self.view(), other.view()) {
            _ if self.bits() == other.bits() => Ordering::Equal,
            (View::Integer(a), View::Integer(b)) => a.cmp(&b),
            (View::Array(a), View::Array(b)) | (View::Set(a), View::Set(b)) => a.cmp(b),
            (View::Object(a), View::Object(b)) => a.as_flattened().cmp(b.as_flattened()),
            _ if self.is_number() && other.is_number() => number::compare(self, other),
            _ if self.tag() == 0 && other.tag() == 0 => self.bits().cmp(&other.bits()),
            _ => self.tag().cmp(&other.tag()),
        }
    }

    #[inline(never)]
    fn eq_deeply(self, other: Self) -> bool {
        match (self.view(), other.view()) {
            (View::Array(a), View::Array(b)) | (View::Set(a), View::Set(b)) => a == b,
            (View::Object(a), View::Object(b)) => a.as_flattened() == b.as_flattened(),
            _ => self.is_number() && other.is_number() && number::compare(self, other).is_eq(),
        }
    }
}

impl PartialEq for Value {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        if self.bits() == other.bits() {
            true
        } else if other.tag() == STRING {
            // SAFETY: `other` is a string.
            unsafe { self.is_same_string(*other) }
        } else {
            (self.tag() >= DECIMAL || other.tag() >= DECIMAL) && self.eq_deeply(*other)
        }
    }
}

impl Eq for Value {}

impl Ord for Value {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        if self.tag() != STRING || other.tag() != STRING {
            return self.cmp_unlike_strings(*other);
        }
        // SAFETY: both are strings.
        unsafe {
            for (a, b) in self.words().iter().zip(other.words()) {
                if a != b {
                    let shift = (a ^ b).trailing_zeros() & !7;
                    return ((a >> shift) as u8).cmp(&((b >> shift) as u8));
                }
            }
            (*self.header()).cmp(&*other.header())
        }
    }
}

impl PartialOrd for Value {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

const _: () = assert!(cfg!(target_endian = "little"), "strings are compared a word at a time");
