//! An expression with all its names resolved.

use std::cmp::Ordering;

use cel::common::{decls::FunctionDecl, types::CelMapKey};

use crate::{library::Shortcut, value::Value};

pub(crate) enum Node {
    Constant(Value),
    Root(Root),
    /// One of the policy's own variables, by number.
    Variable(usize),
    /// A macro's variable, counted from the innermost.
    Local(usize),
    /// `a.b`, `a[b]`, `a.?b` or `a[?b]`.
    Select {
        operand: Box<Node>,
        key: Key,
        is_optional: bool,
    },
    Has(Box<Node>, Key),
    /// `has(variables.a)`, which is true unless the variable fails.
    Evaluates(Box<Node>),
    Not(Box<Node>),
    Negate(Box<Node>),
    /// `||` if the result that decides is true, otherwise `&&`.
    Logical {
        decisive: bool,
        operands: Box<[Node; 2]>,
    },
    Equals(Box<[Node; 2]>),
    Compare(fn(Ordering) -> bool, Box<[Node; 2]>),
    In(Box<[Node; 2]>),
    Arithmetic(Arithmetic, Box<[Node; 2]>),
    Conditional(Box<[Node; 3]>),
    /// Each item, and whether it is an optional one.
    List(Vec<(Node, bool)>),
    Map(Vec<([Node; 2], bool)>),
    Call {
        function: &'static FunctionDecl,
        is_method: bool,
        shortcut: Option<Shortcut>,
        arguments: Vec<Node>,
    },
    Macro(Box<Macro>),
}

#[derive(Clone, Copy)]
pub(crate) enum Root {
    Object,
    OldObject,
    AnyObject,
    NamespaceObject,
    Request,
    Params,
    /// `variables.params`.
    Parameters,
}

pub(crate) enum Key {
    Field(CelMapKey<'static>),
    Computed(Box<Node>),
}

#[derive(Clone, Copy)]
pub(crate) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

/// A method that decides whether and how often its arguments are evaluated.
pub(crate) struct Macro<Part = Node> {
    pub(crate) kind: MacroKind,
    pub(crate) target: Part,
    pub(crate) variables: Vec<String>,
    pub(crate) filter: Option<Part>,
    pub(crate) body: Part,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MacroKind {
    All,
    Exists,
    ExistsOne,
    /// `map`, `filter` and `transformList`.
    ToList,
    TransformMap,
    TransformMapEntry,
    SortBy,
    OptMap,
    OptFlatMap,
    Or,
    OrValue,
}
