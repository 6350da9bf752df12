//! Turns the IR and one set of parameters into instructions.
//!
//! Planning cannot fail. It folds what is constant, and drops what can never succeed unless running it could be
//! noticed through an error, a lookup or the log.

mod grouping;
pub(crate) mod op;
mod precheck;
mod search;
mod statements;
mod terms;
pub(crate) mod tracepoints;

use std::mem;

use op::{Block, Clause, Form, Op, RESERVED_REGISTERS, REVIEW, Register, Routine};
use tracepoints::{Tracing, Watch};

use crate::{
    builtins::Context,
    compile::{
        Compiled,
        ir::{Branch, NodeId, Term},
        tree::{Kind, Node},
    },
    value::{Heap, Value},
};

pub(crate) struct Plan {
    pub(crate) routines: Vec<Routine>,
    pub(crate) state: State,
}

/// What running a plan changes.
pub(crate) struct State {
    /// Constants are filled in. The others are written before they are read.
    pub(crate) registers: Vec<Value>,
    /// The outcome of each [`Op::Once`] that has run.
    pub(crate) once: Vec<Option<Option<Value>>>,
    /// Holds those outcomes and the folded constants.
    pub(crate) heap: Heap,
}

/// What is known of a node once it is planned.
#[derive(Clone, Copy, Default)]
struct Facts {
    /// Its value does not depend on its arguments and is known: perhaps to be undefined.
    value: Option<Option<Value>>,
    effects: Effects,
    /// Whether it can neither be noticed nor call a builtin that may fail.
    is_quiet: bool,
}

#[derive(Clone, Copy, Default)]
struct Effects {
    /// Depends on the request, the inventory, the cluster or the moment.
    varies: bool,
    /// May raise an error, look something up or print.
    noticeable: bool,
}

impl Effects {
    const VARIES: Self = Self { varies: true, noticeable: false };
    const NOTICEABLE: Self = Self { varies: false, noticeable: true };

    fn add(&mut self, other: Self) {
        self.varies |= other.varies;
        self.noticeable |= other.noticeable;
    }
}

/// The block under construction.
#[derive(Default)]
struct Draft {
    ops: Vec<Op>,
    effects: Effects,
    /// Lookups already made: the register that holds `from[key]`.
    reusable_gets: Vec<([Register; 2], Register)>,
}

/// Planning stops at an instruction that always fails.
type Planned<T> = Option<T>;

struct Planner<'a> {
    compiled: &'a Compiled,
    /// `input.parameters`, if `input` is always a review and these parameters.
    parameters: Option<Value>,
    /// Its heap takes the folded constants.
    context: &'a mut Context,
    state: State,
    is_constant: Vec<bool>,
    strings: std::collections::BTreeMap<Value, Register>,
    facts: Vec<Facts>,
    /// The register of each bound variable of the branch at hand.
    bindings: Vec<Option<Register>>,
    /// The lowest register that a variable or earlier lookup has been read from, constants aside.
    lowest_read: Register,
    /// How many comprehensions have an index.
    indexes: u32,
    /// How many filters the loops have.
    filters: u32,
    /// Whether a loop may be over a kept answer, with nothing replaced by `with`.
    has_filters: bool,
    draft: Draft,
    /// Only for unit tests.
    tracing: Option<Tracing<'a>>,
}

pub(crate) fn plan(compiled: &Compiled, parameters: Option<Value>, context: &mut Context) -> Plan {
    plan_with(compiled, parameters, context, None).0
}

fn plan_with<'a>(
    compiled: &'a Compiled,
    parameters: Option<Value>,
    context: &'a mut Context,
    tracing: Option<Tracing<'a>>,
) -> (Plan, Option<Tracing<'a>>) {
    // SAFETY: the plan owns this heap. Its values reach only the plan itself and the evaluations of the plan.
    let heap = unsafe { Heap::new() };
    // Builtins allocate in the context's heap, so the two heaps change places while constants are folded.
    let scratch = mem::replace(&mut context.heap, heap);
    let nodes = &compiled.tree.nodes;
    let mut planner = Planner {
        compiled,
        parameters: parameters.filter(|_| !compiled.usage.uses_with),
        context,
        state: State { registers: vec![Value::NULL; RESERVED_REGISTERS], once: Vec::new(), heap: scratch },
        is_constant: vec![false; RESERVED_REGISTERS],
        strings: Default::default(),
        facts: vec![Facts::default(); nodes.len()],
        bindings: Vec::new(),
        lowest_read: Register::MAX,
        indexes: 0,
        filters: 0,
        has_filters: compiled.looks_up() && !compiled.usage.uses_with,
        draft: Draft::default(),
        tracing,
    };
    let mut routines: Vec<_> = nodes.iter().map(|_| Routine::default()).collect();
    let mut registers = vec![0..0; nodes.len()];
    for &id in &compiled.schedule {
        let first = planner.state.registers.len() as Register;
        routines[id] = planner.routine(id, &nodes[id]);
        registers[id] = first..planner.state.registers.len() as Register;
    }
    for &id in &compiled.usage.replacements {
        // Compiling has refused whatever could make this fail.
        let needed = compiled.tree.needed_by(&[id]).unwrap_or_else(|_| compiled.schedule.clone());
        routines[id].overwrites = needed.into_iter().map(|used| registers[used].clone()).collect();
    }
    let Planner { mut state, context, tracing, .. } = planner;
    mem::swap(&mut state.heap, &mut context.heap);
    state.registers.shrink_to_fit();
    (Plan { routines, state }, tracing)
}

const UNGUARDED: [Register; 2] = [REVIEW; 2];

fn clause(block: Block, is_else: bool, form: Form) -> Clause {
    match block[..] {
        [Op::Equal(a, b), ..] if form == Form::Single => {
            Clause { block: block.into_iter().skip(1).collect(), is_else, guard: [a, b] }
        }
        _ => Clause { block, is_else, guard: UNGUARDED },
    }
}

impl Planner<'_> {
    fn register(&mut self) -> Register {
        self.state.registers.push(Value::NULL);
        self.is_constant.push(false);
        self.state.registers.len() as Register - 1
    }

    fn constant(&mut self, value: Value) -> Register {
        if let Some(&register) = value.as_str().and_then(|_| self.strings.get(&value)) {
            return register;
        }
        let register = self.register();
        self.state.registers[register as usize] = value;
        self.is_constant[register as usize] = true;
        if value.as_str().is_some() {
            self.strings.insert(value, register);
        }
        register
    }

    fn known(&self, register: Register) -> Option<Value> {
        self.is_constant[register as usize].then(|| self.state.registers[register as usize])
    }

    fn all_known(&self, registers: &[Register]) -> Option<Vec<Value>> {
        registers.iter().map(|&register| self.known(register)).collect()
    }

    /// Emits an instruction that writes a new register.
    fn compute(&mut self, op: impl FnOnce(Register) -> Op) -> Register {
        let to = self.register();
        self.draft.ops.push(op(to));
        to
    }

    /// Plans a block whose bindings end with it. It is empty if it neither yields anything nor can be noticed.
    fn block(&mut self, plan: impl FnOnce(&mut Self) -> Planned<Op>) -> (Block, Effects) {
        let inner = Draft { reusable_gets: self.draft.reusable_gets.clone(), ..Draft::default() };
        let outer = mem::replace(&mut self.draft, inner);
        let bindings = self.bindings.clone();
        let last = plan(self);
        let Draft { mut ops, effects, .. } = mem::replace(&mut self.draft, outer);
        self.bindings = bindings;
        if last.is_none() && !effects.noticeable {
            return Default::default();
        }
        ops.extend(last);
        if self.has_filters {
            self.add_filters(&mut ops);
        }
        self.draft.effects.add(effects);
        (ops.into(), effects)
    }

    fn routine(&mut self, id: NodeId, node: &Node) -> Routine {
        let nodes = &self.compiled.tree.nodes;
        let documents = node.children.iter().filter(|&(_, &child)| !matches!(nodes[child].kind, Kind::Function(_)));
        let children: Vec<_> = documents.map(|(&key, &child)| (key, child as u32)).collect();
        let branches = || node.rules.iter().flat_map(|rule| &rule.branches);
        let is_flat = node.rules.iter().all(|rule| !rule.contains) && branches().all(|branch| branch.head.len() == 2);
        let form = match node.kind {
            Kind::Complete | Kind::Function(_) => Form::Single,
            Kind::Set => Form::Set,
            Kind::Partial if is_flat && children.is_empty() => Form::Object,
            Kind::Partial => Form::Nested,
            Kind::Package => Form::Package,
        };
        let arity = if let Kind::Function(arity) = node.kind { arity } else { 0 };
        let parameters: Box<[_]> = (0..arity).map(|_| self.register()).collect();
        let literal = |branch: &Branch| if let [Term::Const(value)] = branch.head[..] { Some(value) } else { None };
        let first = branches().next().and_then(literal);
        let is_unanimous = first.is_some() && branches().all(|branch| literal(branch) == first);

        self.draft = Draft::default();
        let mut clauses = Vec::new();
        for rule in &node.rules {
            let blocks =
                rule.branches.iter().map(|branch| self.branch(branch, &parameters, form, rule.contains, is_unanimous));
            let live = blocks.filter(|block| !block.is_empty());
            clauses.extend(live.enumerate().map(|(index, block)| clause(block, index > 0, form)));
        }
        let is_cheap = |op: &Op| {
            matches!(op, Op::Get { .. } | Op::GetTwice { .. } | Op::Equal(..) | Op::Unequal(..) | Op::Return { .. })
        };
        let is_memoised = !clauses.iter().flat_map(|clause| &clause.block).all(is_cheap);
        let default = node.default.as_ref().map(|branch| self.branch(branch, &parameters, form, false, true));
        let clauses = clauses.into();
        let path = node.path.clone();
        let (overwrites, place) = (Box::default(), node.place);
        let routine = Routine { form, parameters, clauses, is_memoised, default, children, overwrites, path, place };
        self.facts[id] = self.facts_of(&routine, is_unanimous);
        routine
    }

    fn branch(&mut self, branch: &Branch, parameters: &[Register], form: Form, contains: bool, last: bool) -> Block {
        self.bindings = vec![None; branch.variables];
        for (&var, &register) in branch.parameters.iter().zip(parameters) {
            self.bindings[var] = Some(register);
        }
        let plan = |this: &mut Self| {
            // An explanation shows the statement that fails, which a precheck would hide.
            if !this.watches(Watch::Values) {
                this.precheck(branch)?;
            }
            this.rule_body(branch)?;
            let (value, keys) = branch.head.split_last()?;
            Some(match form {
                Form::Single => Op::Return { value: this.value(value)?, last, place: branch.place },
                Form::Nested => Op::Yield(this.values(&[
                    Term::Array(keys.to_vec()),
                    value.clone(),
                    Term::Const(contains.into()),
                ])?),
                _ => Op::Yield(this.values(&branch.head)?),
            })
        };
        self.block(plan).0
    }

    fn facts_of(&mut self, routine: &Routine, is_unanimous: bool) -> Facts {
        let mut effects = self.draft.effects;
        if self.compiled.usage.uses_with || routine.form == Form::Package || routine.form == Form::Nested {
            return Facts { value: None, effects: Effects { varies: true, noticeable: true }, is_quiet: false };
        }
        let rules = routine.clauses.iter().filter(|clause| !clause.is_else).count();
        let loops = |block: &[Op]| block.iter().any(|op| matches!(op, Op::Each { .. }));
        let may_conflict = match routine.form {
            Form::Single => !is_unanimous && (rules > 1 || routine.blocks().any(loops)),
            form => form == Form::Object,
        };
        effects.noticeable |= may_conflict;
        let returned =
            |block: &Block| if let [Op::Return { value, .. }] = block[..] { self.known(value) } else { None };
        let value = match (routine.form, &routine.clauses[..], &routine.default) {
            (Form::Single, [], None) => Some(None),
            (Form::Single, [], Some(default)) => returned(default).map(Some),
            (Form::Single, [first, ..], _) if (rules == 1 || is_unanimous) && first.guard == UNGUARDED => {
                returned(&first.block).map(Some)
            }
            (Form::Set, [], _) => Some(Some(self.context.heap.sorted_set(&[]))),
            _ => None,
        };
        let mut ops = routine.blocks().chain(routine.default.as_deref()).flatten();
        let is_quiet = self.has_filters
            && !effects.noticeable
            && ops.all(|op| self.is_quiet(op) || matches!(op, Op::Return { .. } | Op::Yield(_)));
        Facts { value, effects, is_quiet }
    }
}
