//! An expression with all its names resolved.

use std::{cmp::Ordering, collections::HashMap, sync::Arc};

use cel::common::types::{CelMap, CelMapKey};

use crate::{
    library::{Overloads, Shortcut},
    value::{self, Operand, Value},
};

pub(crate) enum Node {
    Constant(Value),
    Root(Root),
    /// One of the policy's own variables, by number.
    Variable(usize),
    /// A macro's variable, counted from the innermost.
    Local(usize),
    /// Only until types are inferred.
    Dyn(Box<Node>),
    Select(Box<Path>),
    /// Whether the last step leads anywhere.
    Has(Box<Path>),
    /// `has(variables.a)`, which is true unless the variable fails.
    Evaluates(Box<Node>),
    Not(Box<Node>),
    Negate(Box<Node>),
    /// `||` if the result that decides is true, otherwise `&&`.
    Logical {
        decisive: bool,
        operands: Box<[Node; 2]>,
    },
    /// `==`, or `!=` if it is negated.
    Equals {
        is_negated: bool,
        operands: Box<[Node; 2]>,
    },
    Compare(fn(Ordering) -> bool, Box<[Node; 2]>),
    In(Box<[Node; 2]>),
    Arithmetic(Arithmetic, Box<[Node; 2]>),
    Conditional(Box<[Node; 3]>),
    /// Each item, and whether it is an optional one.
    List(Vec<(Node, bool)>),
    Map(Vec<([Node; 2], bool)>),
    /// Such as `Object.spec{a: 1}`, with the entries of a map.
    Literal(Arc<str>, Vec<([Node; 2], bool)>),
    Call {
        function: Overloads,
        is_method: bool,
        shortcut: Option<Shortcut>,
        arguments: Vec<Node>,
    },
    Macro(Box<Macro>),
}

impl Node {
    /// The value of a list, a map or a typed literal whose parts are all constants.
    pub(crate) fn constant_collection(&self) -> Option<Value> {
        let constant = |node: &Self, is_optional: bool| match node {
            Self::Constant(value) if !is_optional => Some(value.clone()),
            _ => None,
        };
        let map = |entries: &[([Self; 2], bool)]| {
            let entries = entries.iter().map(|([key, value], is_optional)| {
                let key = CelMapKey::try_from(Operand::Owned(constant(key, false)?)).ok()?;
                Some((key, constant(value, *is_optional)?))
            });
            entries.collect::<Option<HashMap<_, _>>>().map(CelMap::from)
        };
        match self {
            Self::List(items) => {
                let items = items.iter().map(|(item, is_optional)| constant(item, *is_optional));
                items.collect::<Option<Vec<_>>>().map(value::list)
            }
            Self::Map(entries) => map(entries).map(value::share),
            Self::Literal(name, fields) => Some(value::literal(name.clone(), map(fields)?)),
            _ => None,
        }
    }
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

/// Such as `a.b[c].?d`.
pub(crate) struct Path {
    pub(crate) root: Node,
    /// Whether Kubernetes sees the root as a field of `variables`. It looks inside an optional value only at the start.
    pub(crate) starts_at_field: bool,
    pub(crate) steps: Vec<Step>,
}

pub(crate) struct Step {
    pub(crate) key: Key,
    pub(crate) is_optional: bool,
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
