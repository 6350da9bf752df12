//! Rego after name resolution: every call is a statement of its own, and each body is in an order that can run.

use crate::{builtins::Builtin, error::Place, value::Value};

/// Numbered within one [`Branch`].
pub(crate) type Var = usize;
pub(crate) type NodeId = usize;

#[derive(Clone)]
pub(crate) enum Term {
    Const(Value),
    Var(Var),
    Ref(Root, Vec<Term>),
    Array(Vec<Term>),
    Set(Vec<Term>),
    /// Keys and values alternate.
    Object(Vec<Term>),
    Comprehension(Box<Comprehension>),
}

#[derive(Clone, Copy)]
pub(crate) enum Root {
    Var(Var),
    Input,
    /// The part of `data` that no rule defines.
    Data,
    Node(NodeId),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Collection {
    Array,
    Set,
    Object,
}

#[derive(Clone)]
pub(crate) struct Comprehension {
    pub(crate) collection: Collection,
    /// An item, or a key and a value.
    pub(crate) head: Vec<Term>,
    pub(crate) body: Vec<Statement>,
    pub(crate) place: Place,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Callee {
    Builtin(&'static Builtin),
    Function(NodeId),
}

#[derive(Clone)]
pub(crate) struct Statement {
    pub(crate) test: Test,
    pub(crate) negated: bool,
    pub(crate) with: Vec<With>,
    pub(crate) place: Place,
    /// The start of the written statement that it was lifted out of, or the branch's [opening](Branch::opening).
    pub(crate) origin: Place,
}

#[derive(Clone)]
pub(crate) enum Test {
    /// Is defined and not false.
    Term(Term),
    Unify([Term; 2]),
    /// Like `Unify`, but binds neither side.
    Equal([Term; 2]),
    Call {
        callee: Callee,
        arguments: Vec<Term>,
        output: Option<Term>,
    },
    Every {
        key: Var,
        value: Var,
        domain: Term,
        body: Vec<Statement>,
    },
}

#[derive(Clone)]
pub(crate) enum With<T = Term> {
    Input(Vec<Value>, T),
    Data(Vec<Value>, T),
    /// Calls return a value.
    Result(Callee, T),
    /// Calls go to the second function.
    Redirect(Callee, Callee),
}

impl<T> With<T> {
    pub(crate) fn value(&self) -> Option<&T> {
        match self {
            Self::Input(_, value) | Self::Data(_, value) | Self::Result(_, value) => Some(value),
            Self::Redirect(..) => None,
        }
    }

    pub(crate) fn map<U>(&self, change: impl FnOnce(&T) -> U) -> With<U> {
        match self {
            Self::Input(path, value) => With::Input(path.clone(), change(value)),
            Self::Data(path, value) => With::Data(path.clone(), change(value)),
            Self::Result(callee, value) => With::Result(*callee, change(value)),
            Self::Redirect(from, to) => With::Redirect(*from, *to),
        }
    }
}

/// A rule's body, or one of its `else` bodies, with what it yields.
pub(crate) struct Branch {
    pub(crate) variables: usize,
    pub(crate) parameters: Vec<Var>,
    pub(crate) body: Vec<Statement>,
    /// The keys of the rule's name from the first that is not constant, then its value.
    pub(crate) head: Vec<Term>,
    /// Whether OPA takes its statements in the order written. If not, it may lose track of the variables' types.
    pub(crate) is_in_order: bool,
    /// The rule's name.
    pub(crate) place: Place,
    /// The rule's name, or the `else` or the brace with which this branch follows another.
    pub(crate) opening: Place,
}

pub(crate) struct Rule {
    pub(crate) branches: Vec<Branch>,
    pub(crate) contains: bool,
}

impl Term {
    /// Visits this term and the terms inside it, innermost first, but not those inside comprehensions.
    pub(crate) fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Term)) {
        if let Self::Ref(_, parts) | Self::Array(parts) | Self::Set(parts) | Self::Object(parts) = self {
            parts.iter().for_each(|part| part.walk(visit));
        }
        visit(self);
    }

    /// The variable that this term is, or starts from.
    pub(crate) fn variable(&self) -> Option<Var> {
        match self {
            Self::Var(var) | Self::Ref(Root::Var(var), _) => Some(*var),
            _ => None,
        }
    }

    /// Whether `is_bound` holds for every variable outside comprehensions.
    pub(crate) fn is_ground(&self, is_bound: impl Fn(Var) -> bool) -> bool {
        let mut ground = true;
        self.walk(&mut |term| ground &= term.variable().is_none_or(&is_bound));
        ground
    }

    /// Breaks `self = other` into equations between parts, where both are literals of the same shape.
    pub(crate) fn equations<'a>(&'a self, other: &'a Term, out: &mut Vec<[&'a Term; 2]>) {
        let constant = |term: &Term| if let Self::Const(value) = term { Some(*value) } else { None };
        match (self, other) {
            (Self::Array(a), Self::Array(b)) if a.len() == b.len() => {
                a.iter().zip(b).for_each(|(a, b)| a.equations(b, out));
            }
            (Self::Object(a), Self::Object(b)) if a.len() == b.len() => {
                let partner = |[key, value]: &'a [Term; 2]| {
                    let key = constant(key)?;
                    b.as_chunks()
                        .0
                        .iter()
                        .find(|[other, _]| constant(other) == Some(key))
                        .map(|[_, other]| [value, other])
                };
                match a.as_chunks().0.iter().map(partner).collect::<Option<Vec<_>>>() {
                    Some(pairs) => pairs.iter().for_each(|[a, b]| a.equations(b, out)),
                    None => out.push([self, other]),
                }
            }
            _ => out.push([self, other]),
        }
    }
}

impl Statement {
    /// Visits every term outside closures.
    pub(crate) fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Term)) {
        let (terms, last) = match &self.test {
            Test::Term(term) | Test::Every { domain: term, .. } => (&[][..], Some(term)),
            Test::Unify(sides) | Test::Equal(sides) => (&sides[..], None),
            Test::Call { arguments, output, .. } => (&arguments[..], output.as_ref()),
        };
        self.with.iter().filter_map(With::value).chain(terms).chain(last).for_each(|term| term.walk(visit));
    }

    /// Visits every variable that this statement's comprehensions and `every` body mention, at any depth.
    pub(crate) fn walk_closed_over(&self, visit: &mut dyn FnMut(Var)) {
        let mut closure = |head: &[Term], body: &[Statement]| {
            head.iter().filter_map(Term::variable).for_each(&mut *visit);
            for statement in body {
                statement.walk(&mut |term| {
                    if let Some(var) = term.variable() {
                        visit(var);
                    }
                });
                statement.walk_closed_over(visit);
            }
        };
        if let Test::Every { body, .. } = &self.test {
            closure(&[], body);
        }
        self.walk(&mut |term| {
            if let Term::Comprehension(inner) = term {
                closure(&inner.head, &inner.body);
            }
        });
    }
}
