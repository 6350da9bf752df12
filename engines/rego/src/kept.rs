//! Answers that are parsed once for many evaluations, with the indexes that programs have built over them.

use std::collections::BTreeMap;

use crate::value::{Heap, Value};

pub(crate) struct KeptObjects {
    /// An array.
    pub(crate) objects: Value,
    /// By the program, and by the slot of the filter in its plan.
    pub(crate) indexes: BTreeMap<(u32, u32), KeyIndex>,
    pub(crate) _heap: Heap,
}

pub(crate) enum KeyIndex {
    Searched(u32),
    Built {
        /// Each key, with the position of an object that has it, in order.
        rows: Vec<(Value, u32)>,
        /// Holds the keys.
        _heap: Heap,
    },
    Abandoned,
}

/// A kept answer as one evaluation sees it.
#[derive(Clone, Copy)]
pub(crate) struct KeptView {
    pub(crate) id: u32,
    /// The array that the lookup gives.
    pub(crate) objects: Value,
    /// The position of the kept object that the array leaves out.
    pub(crate) hidden: Option<u32>,
}

#[derive(Default)]
pub(crate) struct Kept {
    pub(crate) answers: BTreeMap<u32, KeptObjects>,
    /// Those that the evaluation at hand was given.
    pub(crate) views: Vec<KeptView>,
    /// The program that is being evaluated.
    pub(crate) program: u32,
}
