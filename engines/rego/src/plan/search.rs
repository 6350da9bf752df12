//! Finds the equations by which a loop picks objects, so that a loop over a kept answer can use an index.
//!
//! In `other := witgate.list(…)[_]; other.spec.host == input.review.object.spec.host`, one side depends on the object
//! alone, and the other not at all. An object whose side never has the other's value fails at the equation or before
//! it. If nothing up to there can raise an error, print or look up, skipping that object changes nothing.

use super::{
    Planner,
    op::{Block, FAILS, Filter, Op, Register},
};
use crate::builtins::cannot_fail;

/// How many instructions after a loop are searched, and how many of its equations are used.
const REACH: usize = 64;
const MOST_FILTERS: usize = 4;

/// What a value depends on, besides constants.
#[derive(Clone, Copy, Default)]
struct Sources {
    object: bool,
    /// Anything else, such as the request.
    other: bool,
}

/// An instruction that computes registers from others.
struct Step<'a> {
    op: &'a Op,
    reads: Vec<Register>,
    writes: Vec<Register>,
    sources: Sources,
}

impl Planner<'_> {
    /// Gives each loop of a block its filters.
    pub(super) fn add_filters(&mut self, ops: &mut [Op]) {
        for at in 0..ops.len() {
            let Op::Each { key, value, .. } = ops[at] else { continue };
            let found = self.filters_of(key, value, &ops[at + 1..]);
            if let Op::Each { filters, .. } = &mut ops[at] {
                *filters = found.into();
            }
        }
    }

    fn filters_of(&mut self, position: Register, object: Register, rest: &[Op]) -> Vec<Filter> {
        let mut steps = Vec::<Step>::new();
        let mut filters = Vec::new();
        for op in rest.iter().take(REACH) {
            if !self.is_quiet(op) || filters.len() == MOST_FILTERS {
                break;
            }
            let sources_of = |register: Register| match steps.iter().find(|step| step.writes.contains(&register)) {
                Some(step) => step.sources,
                // A hidden object moves the positions, so they are neither a key nor a probe.
                None if register == position => Sources { object: true, other: true },
                None if register == object => Sources { object: true, other: false },
                None => Sources { object: false, other: self.known(register).is_none() },
            };
            let (a, b, grouping) = match *op {
                Op::Equal(a, b) => (a, b, None),
                Op::Match { slot, probe, ref row } => (row[0], probe, Some(slot)),
                _ => {
                    let (reads, mut writes, start) = self.registers_of(op);
                    writes.retain(|register| *register > FAILS);
                    let add = |all: Sources, one: Sources| Sources {
                        object: all.object || one.object,
                        other: all.other || one.other,
                    };
                    let sources = reads.iter().map(|register| sources_of(*register)).fold(start, add);
                    steps.push(Step { op, reads, writes, sources });
                    continue;
                }
            };
            let is_filter = |&(key, probe): &(Register, Register)| {
                matches!(sources_of(key), Sources { object: true, other: false }) && !sources_of(probe).object
            };
            if let Some((key, probe)) = [(a, b), (b, a)].into_iter().find(is_filter) {
                let (keys, probes) = (values_of(key, &steps), values_of(probe, &steps));
                filters.push(Filter { slot: self.filters, keys, probes, grouping });
                self.filters += 1;
            }
        }
        filters
    }

    /// What a quiet instruction reads and writes, and what else its result depends on.
    fn registers_of(&self, op: &Op) -> (Vec<Register>, Vec<Register>, Sources) {
        let of_node = |node: u32| Sources { object: false, other: self.facts[node as usize].effects.varies };
        let only = Sources::default();
        match *op {
            Op::Get { to, from, key } | Op::GetStored { to, from, key } => (vec![from, key], vec![to], only),
            Op::GetTwice { to, from, keys: [first, second], via } => (vec![from, first, second], vec![to, via], only),
            Op::Each { from, key, value, .. } => (vec![from], vec![key, value], only),
            Op::Build { to, ref parts, .. } => (parts.to_vec(), vec![to], only),
            Op::Builtin { to, builtin, ref arguments } => (arguments[..builtin.arity].to_vec(), vec![to], only),
            Op::Call { to, node, ref arguments } => (arguments.to_vec(), vec![to], of_node(node)),
            Op::Node { to, node } => (Vec::new(), vec![to], of_node(node)),
            Op::Once { to, .. } => (Vec::new(), vec![to], only),
            Op::Input { to } | Op::Data { to } => (Vec::new(), vec![to], Sources { object: false, other: true }),
            // Its body may read anything.
            Op::Collect { to, .. } => (Vec::new(), vec![to], Sources { object: true, other: true }),
            _ => (Vec::new(), Vec::new(), only),
        }
    }

    /// Whether running it can be noticed only through its result.
    pub(super) fn is_quiet(&self, op: &Op) -> bool {
        let all = |body: &Block| body.iter().all(|op| self.is_quiet(op) || matches!(op, Op::Found | Op::Yield(_)));
        match op {
            Op::Builtin { builtin, .. } => cannot_fail(builtin.name),
            Op::Call { node, .. } | Op::Node { node, .. } => self.facts[*node as usize].is_quiet,
            Op::Collect { collection, body, .. } => *collection != crate::compile::ir::Collection::Object && all(body),
            Op::Not(body) | Op::Every { body, .. } | Op::Once { body, .. } => all(body),
            Op::Input { .. }
            | Op::Data { .. }
            | Op::Get { .. }
            | Op::GetStored { .. }
            | Op::GetTwice { .. }
            | Op::Each { .. }
            | Op::Build { .. }
            | Op::Shape { .. }
            | Op::Truthy(_)
            | Op::Equal(..)
            | Op::Unequal(..)
            | Op::Index { .. }
            | Op::Match { .. } => true,
            Op::Replaceable { .. }
            | Op::EnterWith { .. }
            | Op::LeaveWith { .. }
            | Op::Tracepoint { .. }
            | Op::Yield(_)
            | Op::Return { .. }
            | Op::Found => false,
        }
    }
}

/// A block that yields each value that `steps` can give `register`.
fn values_of(register: Register, steps: &[Step]) -> Block {
    let mut needed = vec![register];
    let mut ops = vec![Op::Yield([register].into())];
    for step in steps.iter().rev() {
        if step.writes.iter().any(|written| needed.contains(written)) {
            needed.extend(&step.reads);
            ops.push(step.op.clone());
        }
    }
    ops.into_iter().rev().collect()
}
