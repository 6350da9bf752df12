//! Runs a plan.
//!
//! An error or an unanswered lookup does not unwind. It counts as a fault and fails like an undefined value, so other
//! solutions go on and ask for their own lookups. Whatever would turn that failure into a result (`not`, `every`, a
//! collection, `else`, a default) sees the count rise and fails too, so nothing is ever computed from partial data.

mod documents;
mod index;
mod search;
pub(crate) mod trail;
mod with;

use std::mem;

use crate::{
    builtins::Context,
    compile::ir::{Collection, NodeId},
    error::Place,
    plan::{
        Plan, State,
        op::{FAILS, HOLDS, Op, REVIEW, Register, Routine},
    },
    value::{Heap, Value},
};
use index::Index;
use trail::Trail;
use with::Environment;

const CALL_MEMO_SLOTS: usize = 256;
const MEMOISED_ARGUMENTS: usize = 4;

/// The result of a rule or a call.
#[derive(Clone, Copy)]
struct RuleResult {
    value: Option<Value>,
    faulted: bool,
}

/// A call is recognised by the identity of its arguments, which holds since nothing is freed during an evaluation.
#[derive(Clone, Copy)]
struct MemoisedCall {
    stamp: u64,
    node: u32,
    arguments: [u64; MEMOISED_ARGUMENTS],
    result: RuleResult,
}

/// Working space that outlives an evaluation, so that the next one need not allocate.
pub(crate) struct Workspace {
    /// The items of the collections being gathered.
    pub(crate) stack: Vec<Value>,
    calls: Box<[MemoisedCall; CALL_MEMO_SLOTS]>,
    /// Each rule's result, with the stamp of the environment that it holds in.
    nodes: Vec<(u64, RuleResult)>,
    /// The latest stamp given to an environment.
    stamp: u64,
    /// What a unit test's tracepoints have recorded.
    pub(crate) trail: Trail,
}

impl Default for Workspace {
    fn default() -> Self {
        let call =
            MemoisedCall { stamp: 0, node: 0, arguments: [0; _], result: RuleResult { value: None, faulted: false } };
        Self { stack: Vec::new(), calls: Box::new([call; _]), nodes: Vec::new(), stamp: 0, trail: Trail::default() }
    }
}

/// The documents that an evaluation starts from.
pub(crate) struct Documents {
    pub(crate) input: Option<Value>,
    pub(crate) review: Value,
    pub(crate) data: Value,
}

/// The result may point into the heap of the context, the plan, its source, its parameters or the documents.
///
/// # Safety
/// Registers are read without a check of their bounds, so `plan` must come from [`crate::plan::plan`], and only this
/// function may have changed it. Its source and parameters, and the values of `documents`, must still be alive.
pub(crate) unsafe fn evaluate(
    plan: &mut Plan,
    entry: NodeId,
    documents: Documents,
    context: &mut Context,
    space: &mut Workspace,
) -> Option<Value> {
    plan.state.registers[REVIEW as usize] = documents.review;
    if space.nodes.len() < plan.routines.len() {
        space.nodes.resize(plan.routines.len(), (0, RuleResult { value: None, faulted: false }));
    }
    space.stamp += 1;
    let environment = Environment::new(space.stamp, documents.input, documents.data);
    let mut machine = Machine {
        registers: plan.state.registers.as_mut_ptr(),
        routines: &plan.routines,
        state: &mut plan.state,
        context,
        space,
        environment,
        outer_environments: Vec::new(),
        indexes: Vec::new(),
        returned: Returned::default(),
    };
    machine.node(entry as u32)
}

/// What the rules of the complete rule or function at hand have given so far.
#[derive(Clone, Copy, Default)]
struct Returned {
    value: Option<Value>,
    by_this_rule: bool,
    is_function: bool,
}

struct Machine<'a> {
    /// `state.registers`, which is neither moved nor resized during an evaluation.
    registers: *mut Value,
    routines: &'a [Routine],
    state: &'a mut State,
    context: &'a mut Context,
    space: &'a mut Workspace,
    environment: Environment,
    outer_environments: Vec<Environment>,
    indexes: Vec<Index>,
    returned: Returned,
}

/// A literal collection. An object's keys and values alternate.
pub(crate) fn build(heap: &mut Heap, collection: Collection, parts: &mut [Value]) -> Value {
    match collection {
        Collection::Array => heap.array(parts),
        Collection::Set => heap.set(parts),
        Collection::Object => heap.object(parts.as_chunks_mut().0),
    }
}

impl Machine<'_> {
    #[inline(always)]
    fn read(&self, register: Register) -> Value {
        debug_assert!((register as usize) < self.state.registers.len());
        // SAFETY: by the contract of `evaluate` the planner made the plan, so it has each register that it names.
        unsafe { self.registers.add(register as usize).read() }
    }

    #[inline(always)]
    fn write(&mut self, register: Register, value: Value) {
        debug_assert!((register as usize) < self.state.registers.len());
        // SAFETY: by the contract of `evaluate` the planner made the plan, so it has each register that it names.
        unsafe { self.registers.add(register as usize).write(value) }
    }

    #[inline(always)]
    fn faults(&self) -> u32 {
        self.context.faults.count
    }

    /// Tries the block's solutions until one ends the search, and says whether one did.
    fn run(&mut self, block: &[Op]) -> bool {
        let mut ops = block.iter();
        let faults = self.faults();
        while let Some(op) = ops.next() {
            let (to, result) = match *op {
                Op::Get { to, from, key } => (to, self.read(from).get(self.read(key))),
                Op::GetTwice { to, from, keys, via } => {
                    let middle = self.read(from).get(self.read(keys[0]));
                    (
                        to,
                        middle.and_then(|middle| {
                            self.write(via, middle);
                            middle.get(self.read(keys[1]))
                        }),
                    )
                }
                Op::Builtin { to, builtin, arguments: [a, b, c, d] } => {
                    let values = [self.read(a), self.read(b), self.read(c), self.read(d)];
                    (to, (builtin.run)(self.context, &values))
                }
                Op::GetStored { to, from, key } => (to, documents::get_stored(self.read(from), self.read(key))),
                Op::Call { to, node, ref arguments } => (to, self.call(node, arguments)),
                Op::Node { to, node } => (to, self.node(node)),
                Op::Input { to } => (to, self.environment.input),
                Op::Data { to } => (to, Some(self.environment.data)),
                Op::Build { to, collection, ref parts } => (to, Some(self.build(collection, parts))),
                Op::Collect { to, collection, ref body, place } => (to, self.collect(collection, [&**body], place)),
                Op::Once { to, slot, ref body } => {
                    (to, self.state.once[slot as usize].unwrap_or_else(|| self.compute_once(to, slot, body)))
                }
                Op::Replaceable { to, callee, ref arguments } => (to, self.replaceable_call(callee, arguments)),

                Op::Truthy(register) if self.read(register).is_false() => return false,
                Op::Equal(a, b) if self.read(a) != self.read(b) => return false,
                Op::Unequal(a, b) if self.read(a) == self.read(b) => return false,
                Op::Shape { from, collection, length } if !has_shape(self.read(from), collection, length) => {
                    return false;
                }
                Op::Every { from, key, value, ref body } if !self.every(from, key, value, body) => return false,
                Op::Truthy(_) | Op::Equal(..) | Op::Unequal(..) | Op::Shape { .. } | Op::Every { .. } => continue,
                Op::Not(ref body) => {
                    if self.run(body) || self.faults() != faults {
                        return false;
                    }
                    continue;
                }

                Op::Each { from, key, value, ref filters } => {
                    if !filters.is_empty()
                        && let Some(found) = self.run_filtered([from, key, value], filters, ops.as_slice())
                    {
                        return found;
                    }
                    return self.read(from).any_entry(|found_key, found| {
                        self.write(key, found_key);
                        self.write(value, found);
                        self.run(ops.as_slice())
                    });
                }
                Op::Index { slot, probe, ref kept, length } => {
                    let (search, rest) = ops.as_slice().split_at(length as usize);
                    match self.index(slot, search, kept.len() + 1) {
                        Some(table) => return self.run_matches(&table, probe, kept, rest),
                        None => continue,
                    }
                }
                Op::Match { slot, probe, ref row } => {
                    if let Index::Building { limit } = self.indexes[slot as usize] {
                        self.push(row);
                        return self.space.stack.len() > limit;
                    }
                    if self.read(row[0]) != self.read(probe) {
                        return false;
                    }
                    continue;
                }
                Op::EnterWith { outer, ref modifiers } => return self.enter_with(outer, modifiers, ops.as_slice()),
                Op::LeaveWith { outer } => return self.leave_with(outer, ops.as_slice()),
                Op::Yield(ref parts) => {
                    self.push(parts);
                    return false;
                }
                Op::Return { value, last, place } => return self.record_return(self.read(value), place) || last,
                Op::Tracepoint { id, ref values } => {
                    self.tracepoint(id, values.as_deref());
                    continue;
                }
                Op::Found => return true,
            };
            match result {
                Some(value) if to > FAILS => self.write(to, value),
                Some(value) if !value.is_false() => {
                    if to != HOLDS {
                        return false;
                    }
                }
                _ if to == FAILS && self.faults() == faults => {}
                _ => return false,
            }
        }
        false
    }

    #[inline(always)]
    fn push(&mut self, registers: &[Register]) {
        for &register in registers {
            let value = self.read(register);
            self.space.stack.push(value);
        }
    }

    #[inline(never)]
    fn build(&mut self, collection: Collection, parts: &[Register]) -> Value {
        let base = self.space.stack.len();
        self.push(parts);
        let value = build(&mut self.context.heap, collection, &mut self.space.stack[base..]);
        self.space.stack.truncate(base);
        value
    }

    /// Runs each block to its end, and hands what they yielded to `finish`.
    #[inline(always)]
    fn gather<'b>(
        &mut self,
        blocks: impl IntoIterator<Item = &'b [Op]>,
        finish: impl FnOnce(&mut Context, &mut [Value]) -> Option<Value>,
    ) -> Option<Value> {
        let base = self.space.stack.len();
        let faults = self.faults();
        for block in blocks {
            self.run(block);
        }
        let value = if self.faults() == faults { finish(self.context, &mut self.space.stack[base..]) } else { None };
        self.space.stack.truncate(base);
        value
    }

    #[inline(never)]
    fn collect<'b>(
        &mut self,
        collection: Collection,
        blocks: impl IntoIterator<Item = &'b [Op]>,
        place: Place,
    ) -> Option<Value> {
        self.gather(blocks, |context, parts| match collection {
            Collection::Object => {
                context.heap.unambiguous_object(parts.as_chunks_mut().0).or_else(|| key_conflict(context, place))
            }
            _ => Some(build(&mut context.heap, collection, parts)),
        })
    }

    #[inline(never)]
    fn every(&mut self, from: Register, key: Register, value: Register, body: &[Op]) -> bool {
        let domain = self.read(from);
        let faults = self.faults();
        let refuted = domain.any_entry(|found_key, found| {
            self.write(key, found_key);
            self.write(value, found);
            let before = self.faults();
            !self.run(body) && self.faults() == before
        });
        domain.is_collection() && !refuted && self.faults() == faults
    }

    #[cold]
    fn compute_once(&mut self, to: Register, slot: u32, body: &[Op]) -> Option<Value> {
        let faults = self.faults();
        let value = self.run(body).then(|| self.read(to));
        if self.faults() != faults {
            return None;
        }
        let kept = value.map(|value| self.state.heap.adopt(value));
        self.state.once[slot as usize] = Some(kept);
        kept
    }

    /// Records a solution's value, and says whether it conflicts with an earlier one.
    #[inline(always)]
    fn record_return(&mut self, value: Value, place: Place) -> bool {
        self.returned.by_this_rule = true;
        let conflicts = *self.returned.value.get_or_insert(value) != value;
        if conflicts {
            let message = if self.returned.is_function {
                "eval_conflict_error: functions must not produce multiple outputs for same inputs"
            } else {
                "eval_conflict_error: complete rules must not produce multiple outputs"
            };
            self.context.fail(Some(place), message);
        }
        conflicts
    }

    /// The value of a complete rule, or of a function whose parameters are set.
    #[inline(always)]
    fn single(&mut self, routine: &Routine) -> Option<Value> {
        let fresh = Returned { is_function: !routine.parameters.is_empty(), ..Returned::default() };
        let outer = mem::replace(&mut self.returned, fresh);
        let faults = self.faults();
        for clause in &routine.clauses {
            if clause.is_else && (self.returned.by_this_rule || self.faults() != faults) {
                continue;
            }
            self.returned.by_this_rule = false;
            if self.read(clause.guard[0]) == self.read(clause.guard[1]) && self.run(&clause.block) {
                break;
            }
        }
        if let (None, Some(default)) = (self.returned.value, &routine.default) {
            self.run(default);
        }
        mem::replace(&mut self.returned, outer).value.filter(|_| self.faults() == faults)
    }

    #[inline(always)]
    fn reuse(&mut self, result: RuleResult) -> Option<Value> {
        self.context.faults.count += u32::from(result.faulted);
        result.value
    }

    #[inline(never)]
    fn call(&mut self, node: u32, arguments: &[Register]) -> Option<Value> {
        let routine = &self.routines[node as usize];
        let mut identity = [0; MEMOISED_ARGUMENTS];
        let mut hash = u64::from(node);
        for (index, (&parameter, &argument)) in routine.parameters.iter().zip(arguments).enumerate() {
            let value = self.read(argument);
            self.write(parameter, value);
            identity[index % MEMOISED_ARGUMENTS] = value.bits();
            hash = hash.rotate_left(17) ^ value.bits();
        }
        let slot = (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize % CALL_MEMO_SLOTS;
        let known = &self.space.calls[slot];
        if routine.is_memoised
            && known.stamp == self.environment.stamp
            && known.node == node
            && known.arguments.iter().zip(&identity).all(|(a, b)| a == b)
        {
            return self.reuse(known.result);
        }
        let faults = self.faults();
        let value = self.single(routine);
        if routine.is_memoised && arguments.len() <= MEMOISED_ARGUMENTS {
            let result = RuleResult { value, faulted: self.faults() != faults };
            self.space.calls[slot] = MemoisedCall { stamp: self.environment.stamp, node, arguments: identity, result };
        }
        value
    }
}

fn has_shape(value: Value, collection: Collection, length: Option<u32>) -> bool {
    let found = match collection {
        Collection::Array => value.as_array().map(<[_]>::len),
        Collection::Set => value.as_set().map(<[_]>::len),
        Collection::Object => value.as_object().map(<[_]>::len),
    };
    found.is_some_and(|found| length.is_none_or(|length| found == length as usize))
}

fn key_conflict(context: &mut Context, place: Place) -> Option<Value> {
    context.fail(Some(place), "eval_conflict_error: object keys must be unique")
}
