//! The instructions that the machine runs.
//!
//! Rego has no recursion, so every variable, parameter and constant of a program has a register of its own.
//! A block runs until an instruction fails; it then resumes in the innermost loop before that instruction.

use crate::{
    builtins::Run,
    compile::ir::{Callee, Collection, With},
    error::Place,
    value::Value,
};

pub(crate) type Register = u32;
pub(crate) type Registers = Box<[Register]>;
pub(crate) type Block = Box<[Op]>;

/// Holds `input.review` throughout.
pub(crate) const REVIEW: Register = 0;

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
    /// Runs the rest of the block for each entry.
    Each {
        from: Register,
        key: Register,
        value: Register,
    },
    Build {
        to: Register,
        collection: Collection,
        parts: Registers,
    },
    /// Requires an array or an object of this length.
    Shape {
        from: Register,
        collection: Collection,
        length: u32,
    },
    Truthy(Register),
    Equal(Register, Register),
    Unequal(Register, Register),
    Builtin {
        to: Register,
        run: Run,
        arguments: Registers,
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
    /// Ends the search: the block has a solution.
    Found,
}

/// How to compute a node of the rule tree.
#[derive(Default)]
pub(crate) struct Routine {
    pub(crate) form: Form,
    pub(crate) parameters: Registers,
    /// Each rule's branches. A rule ends with its first branch that has a solution.
    pub(crate) rules: Vec<Vec<Block>>,
    pub(crate) default: Option<Block>,
    pub(crate) children: Vec<(Value, u32)>,
    pub(crate) path: Vec<Value>,
    pub(crate) place: Place,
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
