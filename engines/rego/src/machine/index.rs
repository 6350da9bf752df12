//! The indexes of grouping comprehensions, which last for one evaluation.

use std::rc::Rc;

use super::Machine;
use crate::{
    plan::op::{Op, Register},
    value::Value,
};

/// Building an index costs about as much as this many searches.
const SEARCHES_BEFORE_INDEX: u32 = 8;
/// A search with more to remember than this many values goes without an index.
const MAX_VALUES: usize = 1 << 19;

#[derive(Clone)]
pub(super) enum Index {
    Searched(u32),
    /// Gives up once the stack is longer than `limit`.
    Building {
        limit: usize,
    },
    Built(Rc<Table>),
    Abandoned,
}

pub(super) struct Table {
    /// For each solution its key, then the values to restore.
    rows: Vec<Value>,
    /// Where each row starts: by key, and then in the order of the search.
    starts: Vec<usize>,
}

impl Machine<'_> {
    /// The solutions of `search`, if it has run often enough to be worth remembering.
    #[inline(never)]
    pub(super) fn index(&mut self, slot: u32, search: &[Op], width: usize) -> Option<Rc<Table>> {
        let slot = slot as usize;
        if self.indexes.len() <= slot {
            self.indexes.resize(slot + 1, Index::Searched(0));
        }
        match &mut self.indexes[slot] {
            Index::Searched(times) if *times < SEARCHES_BEFORE_INDEX => {
                *times += 1;
                None
            }
            Index::Searched(_) => {
                let table = self.tabulate(slot, search, width).map(Rc::new);
                self.indexes[slot] = table.clone().map_or(Index::Abandoned, Index::Built);
                table
            }
            Index::Built(table) => Some(Rc::clone(table)),
            Index::Building { .. } | Index::Abandoned => None,
        }
    }

    #[cold]
    fn tabulate(&mut self, slot: usize, search: &[Op], width: usize) -> Option<Table> {
        let base = self.space.stack.len();
        let faults = self.faults();
        self.indexes[slot] = Index::Building { limit: base + MAX_VALUES };
        let is_complete = !self.run(search) && self.faults() == faults;
        let rows: Vec<_> = self.space.stack.drain(base..).collect();
        is_complete.then(|| {
            let mut starts: Vec<_> = (0..rows.len()).step_by(width).collect();
            starts.sort_by_key(|&start| rows[start]);
            Table { rows, starts }
        })
    }

    /// Runs `rest` for each solution whose key is the value of `probe`.
    #[inline(never)]
    pub(super) fn run_matches(&mut self, table: &Table, probe: Register, kept: &[Register], rest: &[Op]) -> bool {
        let Table { rows, starts } = table;
        let key = self.read(probe);
        let first = starts.partition_point(|&start| rows[start] < key);
        starts[first..].iter().take_while(|&&start| rows[start] == key).any(|&start| {
            kept.iter().zip(&rows[start + 1..]).for_each(|(&register, &value)| self.write(register, value));
            self.run(rest)
        })
    }
}
