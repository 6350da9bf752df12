//! Loops over a kept answer, which visit only the objects that an index has under a wanted key.

use super::{Machine, index::Index};
use crate::{
    kept::{KeptView, KeyIndex},
    plan::op::{Filter, Op, Register},
    value::{Heap, Value},
};

/// An answer that is searched only this often is not worth an index.
const SEARCHES_BEFORE_INDEX: u32 = 2;
/// The most that one index may take.
const MAX_INDEX_BYTES: usize = 16 << 20;

impl Machine<'_> {
    /// As [`Op::Each`]. None if no index serves this loop.
    #[inline(never)]
    pub(super) fn run_filtered(
        &mut self,
        [from, key, value]: [Register; 3],
        filters: &[Filter],
        rest: &[Op],
    ) -> Option<bool> {
        let from = self.read(from);
        let view = *self.context.kept.views.iter().find(|view| view.objects.bits() == from.bits())?;
        // A comprehension's index needs the solutions for every probe.
        if self.indexes.iter().any(|index| matches!(index, Index::Building { .. })) {
            return None;
        }
        let objects = from.as_array()?;
        let probed: Vec<_> = filters.iter().filter_map(|filter| self.probe(view, value, filter)).collect();
        let (filter, probes, _) =
            probed.iter().min_by_key(|(.., count)| *count).filter(|(.., count)| *count < objects.len())?;
        let rows = self.rows(view, filter)?;
        let mut positions: Vec<_> = probes.iter().flat_map(|probe| with_key(rows, *probe)).map(|(_, at)| *at).collect();
        positions.sort_unstable();
        positions.dedup();
        // That index would have to be built again in each evaluation.
        for slot in probed.iter().filter_map(|(filter, ..)| filter.grouping) {
            self.indexes[slot as usize] = Index::Abandoned;
        }
        Some(positions.into_iter().filter(|at| Some(*at) != view.hidden).any(|at| {
            let at = at as usize - usize::from(view.hidden.is_some_and(|hidden| hidden < at));
            self.write(key, Value::index(at));
            self.write(value, objects[at]);
            self.run(rest)
        }))
    }

    /// The keys that a filter wants, and how many rows of its index have them.
    fn probe<'f>(
        &mut self,
        view: KeptView,
        object: Register,
        filter: &'f Filter,
    ) -> Option<(&'f Filter, Vec<Value>, usize)> {
        let kept = &mut self.context.kept;
        let (answer, name) = (kept.answers.get_mut(&view.id)?, (kept.program, filter.slot));
        match answer.indexes.entry(name).or_insert(KeyIndex::Searched(0)) {
            KeyIndex::Searched(times) if *times < SEARCHES_BEFORE_INDEX => {
                *times += 1;
                return None;
            }
            KeyIndex::Searched(_) => {
                let objects = answer.objects;
                let index = self.index_by(filter, object, objects).unwrap_or(KeyIndex::Abandoned);
                self.context.kept.answers.get_mut(&view.id)?.indexes.insert(name, index);
            }
            KeyIndex::Built { .. } => {}
            KeyIndex::Abandoned => return None,
        }
        let base = self.space.stack.len();
        self.run(&filter.probes);
        let probes: Vec<_> = self.space.stack.drain(base..).collect();
        let rows = self.rows(view, filter)?;
        let count = probes.iter().fold(0, |count: usize, probe| count.saturating_add(with_key(rows, *probe).len()));
        Some((filter, probes, count))
    }

    fn rows(&self, view: KeptView, filter: &Filter) -> Option<&[(Value, u32)]> {
        let kept = &self.context.kept;
        match kept.answers.get(&view.id)?.indexes.get(&(kept.program, filter.slot))? {
            KeyIndex::Built { rows, .. } => Some(rows),
            KeyIndex::Searched(_) | KeyIndex::Abandoned => None,
        }
    }

    #[cold]
    fn index_by(&mut self, filter: &Filter, object: Register, objects: Value) -> Option<KeyIndex> {
        // SAFETY: the index owns the heap, and its keys are only compared.
        let mut heap = unsafe { Heap::new() };
        let (mut rows, base) = (Vec::new(), self.space.stack.len());
        for (&one, position) in objects.as_array()?.iter().zip(0..) {
            self.write(object, one);
            self.run(&filter.keys);
            for key in self.space.stack.drain(base..) {
                rows.push((heap.adopt(key), position));
                if heap.bytes() + size_of_val(rows.as_slice()) > MAX_INDEX_BYTES {
                    return None;
                }
            }
        }
        rows.sort_by_key(|(key, _)| *key);
        Some(KeyIndex::Built { rows, _heap: heap })
    }
}

fn with_key(rows: &[(Value, u32)], wanted: Value) -> &[(Value, u32)] {
    let rest = &rows[rows.partition_point(|(key, _)| *key < wanted)..];
    &rest[..rest.partition_point(|(key, _)| *key == wanted)]
}
