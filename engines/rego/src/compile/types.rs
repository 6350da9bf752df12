//! Refuses a value whose type cannot be the one that its use needs.
//!
//! It knows only a value's outermost type, and nothing of a function's parameters or of what a reference leads to.
//! It must never know more than OPA's type checker, or it would refuse what OPA compiles.

use std::fmt;

use super::{
    ir::{Branch, Callee, Collection, NodeId, Root, Statement, Term, Test},
    signatures,
    tree::{Kind, Tree},
};
use crate::error::{Place, Refusal};

pub(crate) const LETTERS: [(char, &str); 7] =
    [('z', "null"), ('b', "boolean"), ('n', "number"), ('s', "string"), ('a', "array"), ('o', "object"), ('S', "set")];

/// The types that a value may have: a bit for each of `LETTERS`.
#[derive(Clone, Copy)]
pub(super) struct Types(u8);

impl Types {
    const ANY: Self = Self(0x7f);

    fn those(is_wanted: impl Fn(char, &str) -> bool) -> Self {
        Self(LETTERS.iter().rev().fold(0, |bits, &(letter, name)| (bits << 1) | u8::from(is_wanted(letter, name))))
    }

    /// `*` stands for all.
    fn lettered(letters: &str) -> Self {
        Self::those(|letter, _| letters.contains([letter, '*']))
    }

    fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl fmt::Display for Types {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let names = LETTERS.iter().enumerate().filter(|&(at, _)| self.meets(Self(1 << at)));
        out.write_str(&names.map(|(_, &(_, name))| name).collect::<Vec<_>>().join(" or "))
    }
}

/// `order` has each node after those that it uses.
pub(super) fn check(tree: &Tree, order: &[NodeId]) -> Result<(), Refusal> {
    let mut checker = Checker { nodes: vec![Types::ANY; tree.nodes.len()], variables: Vec::new() };
    for &id in order {
        let node = &tree.nodes[id];
        let mut values = 0;
        for branch in node.rules.iter().flat_map(|rule| &rule.branches).chain(&node.default) {
            values |= checker.branch(branch)?.0;
        }
        checker.nodes[id] = match node.kind {
            Kind::Complete | Kind::Function(_) if values != 0 => Types(values),
            Kind::Set => Types::lettered("S"),
            _ => Types::ANY,
        };
    }
    Ok(())
}

struct Checker {
    /// The types of each rule's value, and of each function's result.
    nodes: Vec<Types>,
    /// The types of the variables that are bound so far.
    variables: Vec<Option<Types>>,
}

impl Checker {
    fn branch(&mut self, branch: &Branch) -> Result<Types, Refusal> {
        self.variables = vec![(!branch.is_in_order).then_some(Types::ANY); branch.variables];
        branch.parameters.iter().for_each(|&var| self.variables[var] = Some(Types::ANY));
        branch.body.iter().try_for_each(|statement| self.statement(statement))?;
        Ok(branch.head.last().map_or(Types::ANY, |value| self.of(value)))
    }

    fn of(&self, term: &Term) -> Types {
        match term {
            Term::Const(value) => Types::those(|_, name| name == value.type_name()),
            Term::Var(var) => self.variables[*var].unwrap_or(Types::ANY),
            Term::Ref(root, keys) if keys.is_empty() => self.of_root(*root),
            Term::Ref(..) => Types::ANY,
            Term::Array(_) => Types::lettered("a"),
            Term::Set(_) => Types::lettered("S"),
            Term::Object(_) => Types::lettered("o"),
            Term::Comprehension(inner) => Types::lettered(match inner.collection {
                Collection::Array => "a",
                Collection::Set => "S",
                Collection::Object => "o",
            }),
        }
    }

    fn of_root(&self, root: Root) -> Types {
        match root {
            Root::Var(var) => self.of(&Term::Var(var)),
            Root::Node(id) => self.nodes[id],
            Root::Input | Root::Data => Types::ANY,
        }
    }

    fn closure(&mut self, body: &[Statement]) -> Result<(), Refusal> {
        let outer = self.variables.clone();
        body.iter().try_for_each(|statement| self.statement(statement))?;
        self.variables.iter_mut().zip(outer).for_each(|(types, outer)| *types = outer.and(*types));
        Ok(())
    }

    fn statement(&mut self, statement: &Statement) -> Result<(), Refusal> {
        // Gatekeeper erases `print` before it checks types.
        if matches!(statement.test, Test::Call { callee: Callee::Builtin(builtin), .. } if builtin.name == "internal.print")
        {
            return Ok(());
        }
        let place = statement.place;
        let mut terms = Vec::new();
        statement.walk(&mut |term| terms.push(term));
        for term in &terms {
            match term {
                Term::Comprehension(inner) => self.closure(&inner.body)?,
                // OPA forgets the type of a variable that is passed inside a literal.
                Term::Array(parts) | Term::Set(parts) | Term::Object(parts) => {
                    parts.iter().filter_map(Term::variable).for_each(|var| self.variables[var] = Some(Types::ANY));
                }
                Term::Ref(root, keys) if !keys.is_empty() && !self.of_root(*root).meets(Types::lettered("aoS")) => {
                    return place.refuse(format!("type error: a {} has no members", self.of_root(*root)));
                }
                _ => {}
            }
        }
        match &statement.test {
            // OPA does not check the body of an `every`.
            Test::Term(_) | Test::Every { .. } => {}
            Test::Unify([a, b]) | Test::Equal([a, b]) => {
                self.matches(a, self.of(b), place)?;
                self.matches(b, self.of(a), place)?;
            }
            Test::Call { callee, arguments, output } => {
                let result = self.call(*callee, arguments, place)?;
                if let Some(output) = output {
                    self.matches(output, result, place)?;
                }
            }
        }
        for var in terms.into_iter().filter_map(Term::variable) {
            self.variables[var].get_or_insert(Types::ANY);
        }
        Ok(())
    }

    /// Returns the types of the result.
    fn call(&self, callee: Callee, arguments: &[Term], place: Place) -> Result<Types, Refusal> {
        let name = match callee {
            Callee::Function(id) => return Ok(self.nodes[id]),
            Callee::Builtin(builtin) => builtin.name,
        };
        let mut signature = signatures::of(name).map(Types::lettered);
        for (number, (argument, wanted)) in (1..).zip(arguments.iter().zip(&mut signature)) {
            let given = self.of(argument);
            if !given.meets(wanted) {
                return place.refuse(format!("type error: argument {number} of {name} must be {wanted}, got {given}"));
            }
        }
        Ok(signature.next().unwrap_or(Types::ANY))
    }

    fn matches(&mut self, term: &Term, other: Types, place: Place) -> Result<(), Refusal> {
        if let Term::Var(var) = term {
            self.variables[*var].get_or_insert(other);
        }
        let found = self.of(term);
        if found.meets(other) { Ok(()) } else { place.refuse(format!("type error: {found} can never equal {other}")) }
    }
}
