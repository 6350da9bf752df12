//! The instructions that the machine runs.
//!
//! Rego has no recursion, so every variable, parameter and constant of a program has a register of its own.
//! A block runs until an instruction fails; it then resumes in the innermost loop before that instruction.

use std::ops::Range;

use crate::{
    builtins::{Builtin, MAX_ARITY},
    compile::ir::{Callee, Collection, With},
    error::Place,
    value::Value,
};

pub(crate) type Register = u32;
pub(crate) type Registers = Box<[Register]>;
pub(crate) type Block = Box<[Op]>;

/// Holds `input.review` throughout.
pub(crate) const REVIEW: Register = 0;

/// As an instruction's target: its result must be defined and not false.
pub(crate) const HOLDS: Register = 1;
/// As an instruction's target: its result must be undefined or false.
pub(crate) const FAILS: Register = 2;
pub(crate) const RESERVED_REGISTERS: usize = 3;

#[derive(Clone)]
pub(crate) enum Op {
    Input {
        to: Register,
    },
    Data {
        to: Register,
    },
    /// The value of a rule or a package.
    Node {
        to: Register,
        node: u32,
    },
    Get {
        to: Register,
        from: Register,
        key: Register,
    },
    /// `Get` within stored data, where OPA reads a number as the key with that text.
    GetStored {
        to: Register,
        from: Register,
        key: Register,
    },
    /// Two `Get`s in a row.
    GetTwice {
        to: Register,
        from: Register,
        keys: [Register; 2],
        via: Register,
    },
    /// Runs the rest of the block for each entry.
    Each {
        from: Register,
        key: Register,
        value: Register,
        /// For a loop over a kept answer: equations that the rest of the block requires of each entry.
        filters: Box<[Filter]>,
    },
    Build {
        to: Register,
        collection: Collection,
        parts: Registers,
    },
    /// Requires a collection of this type, and perhaps of this length.
    Shape {
        from: Register,
        collection: Collection,
        length: Option<u32>,
    },
    Truthy(Register),
    Equal(Register, Register),
    Unequal(Register, Register),
    Builtin {
        to: Register,
        builtin: &'static Builtin,
        arguments: [Register; MAX_ARITY],
    },
    Call {
        to: Register,
        node: u32,
        arguments: Registers,
    },
    /// A call of something that `with` may have replaced.
    Replaceable {
        to: Register,
        callee: Callee,
        arguments: Registers,
    },
    Not(Block),
    Every {
        from: Register,
        key: Register,
        value: Register,
        body: Block,
    },
    /// Gathers what `body` yields.
    Collect {
        to: Register,
        collection: Collection,
        body: Block,
        place: Place,
    },
    /// Starts a comprehension whose next `length` instructions, up to its `Match`, have the same solutions each time.
    /// Once it has run often, it looks up those that match `probe` instead of searching for them.
    Index {
        slot: u32,
        probe: Register,
        /// What the instructions after the `Match` may read of a solution.
        kept: Registers,
        length: u32,
    },
    /// Like `Equal`. While its index is being built, records the solution instead.
    Match {
        slot: u32,
        probe: Register,
        /// The key, then the registers to keep.
        row: Registers,
    },
    /// Like `body`, which sets `to` from constants alone, but runs it only once in the program's life.
    Once {
        to: Register,
        slot: u32,
        body: Block,
    },
    /// Applies modifiers, and remembers in `outer` what was in force before.
    EnterWith {
        outer: Register,
        modifiers: Box<[With<Register>]>,
    },
    LeaveWith {
        outer: Register,
    },
    /// Adds these values to the collection being gathered, and goes on to the next solution.
    Yield(Registers),
    /// Gives a complete rule or a function its value. With `last`, no other solution could give a different one.
    Return {
        value: Register,
        last: bool,
        place: Place,
    },
    /// Notes that a unit test has come this far. With `values`, each passage is recorded with them.
    Tracepoint {
        id: u32,
        values: Option<Registers>,
    },
    /// Ends the search: the block has a solution.
    Found,
}

impl Op {
    /// Where the result goes, for the instructions whose result may be tested in place.
    pub(super) fn target(&mut self) -> Option<&mut Register> {
        match self {
            Self::Get { to, .. }
            | Self::GetTwice { to, .. }
            | Self::Builtin { to, .. }
            | Self::Call { to, .. }
            | Self::Node { to, .. } => Some(to),
            _ => None,
        }
    }
}

/// An equation between something of a loop's entry and something that does not depend on the entry.
#[derive(Clone)]
pub(crate) struct Filter {
    pub(crate) slot: u32,
    /// Yields the values of the first side, from the entry and constants alone.
    pub(crate) keys: Block,
    /// Yields the values of the second side.
    pub(crate) probes: Block,
    /// The slot of its [`Op::Index`], if the equation is an [`Op::Match`].
    pub(crate) grouping: Option<u32>,
}

/// One body of a rule.
pub(crate) struct Clause {
    pub(crate) block: Block,
    /// Runs only if no earlier body of its rule had a solution.
    pub(crate) is_else: bool,
    /// Registers that must be equal. Checking them first skips most definitions of a function that is a table.
    pub(crate) guard: [Register; 2],
}

/// How to compute a node of the rule tree.
#[derive(Default)]
pub(crate) struct Routine {
    pub(crate) form: Form,
    pub(crate) parameters: Registers,
    pub(crate) clauses: Box<[Clause]>,
    /// Whether running it costs more than remembering its results.
    pub(crate) is_memoised: bool,
    pub(crate) default: Option<Block>,
    pub(crate) children: Vec<(Value, u32)>,
    /// For a function that `with` puts in place of another: the registers that a call of it may write.
    pub(crate) overwrites: Box<[Range<Register>]>,
    pub(crate) path: Vec<Value>,
    pub(crate) place: Place,
}

impl Routine {
    pub(crate) fn blocks(&self) -> impl Iterator<Item = &[Op]> {
        self.clauses.iter().map(|clause| &*clause.block)
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Form {
    /// A complete rule or a function.
    #[default]
    Single,
    Set,
    /// Rules yield a key and a value.
    Object,
    /// Rules yield an array of keys, a value, and whether that value is a member of a set.
    Nested,
    /// Its children, laid under the same path of `data`.
    Package,
}
