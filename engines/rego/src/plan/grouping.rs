//! Plans a comprehension that picks, from a search that never changes, the solutions that match an outer variable.
//!
//! Run once for each object, `[o | o := data.inventory.cluster[_][_][_]; o.spec.host == host]` would take quadratic time.

use super::{
    Planned, Planner,
    op::{Op, Register},
};
use crate::compile::ir::{Statement, Term, Test};

impl Planner<'_> {
    /// Plans the body of a comprehension whose registers start at `first_local`.
    pub(super) fn grouping_body(&mut self, body: &[Statement], first_local: Register) -> Planned<()> {
        for statement in body {
            let Some((outer, inner)) = self.filter(statement, first_local) else {
                self.statement(statement)?;
                continue;
            };
            let key = self.value(inner)?;
            let is_invariant = self.lowest_read >= first_local && !self.compiled.usage.uses_with;
            let probe = self.value(outer)?;
            if is_invariant && self.draft.ops.iter().any(|op| matches!(op, Op::Each { .. })) {
                self.index(key, probe, first_local);
            } else {
                self.compare(key, probe, true)?;
            }
        }
        Some(())
    }

    /// The sides of an equation between an outer variable and something that has a value without it.
    fn filter<'s>(&self, statement: &'s Statement, first_local: Register) -> Option<(&'s Term, &'s Term)> {
        let (Test::Unify([a, b]) | Test::Equal([a, b])) = &statement.test else { return None };
        let varies_outside = |register| register < first_local && self.known(register).is_none();
        [(a, b), (b, a)].into_iter().find(|&(outer, inner)| {
            let has_value = matches!(inner, Term::Ref(..)) || (matches!(inner, Term::Var(_)) && self.is_ground(inner));
            let is_outer = matches!(outer, Term::Var(var) if self.bindings[*var].is_some_and(varies_outside));
            is_outer && has_value && !statement.negated && statement.with.is_empty()
        })
    }

    fn index(&mut self, key: Register, probe: Register, first_local: Register) {
        let slot = self.indexes;
        self.indexes += 1;
        // An index restores variables, but not the lookups that led to them.
        self.draft.reusable_gets.retain(|&(_, holder)| holder < first_local);
        let bound = self.bindings.iter().flatten().copied();
        let mut kept: Vec<_> =
            bound.filter(|&register| register >= first_local && self.known(register).is_none()).collect();
        kept.sort_unstable();
        kept.dedup();
        self.draft.ops.push(Op::Match { slot, probe, row: [key].into_iter().chain(kept.iter().copied()).collect() });
        let length = self.draft.ops.len() as u32;
        self.draft.ops.insert(0, Op::Index { slot, probe, kept: kept.into(), length });
    }
}
