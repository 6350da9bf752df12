//! Orders each body so that variables are bound before they are read, as OPA does, or names the one that cannot be.

use std::{collections::BTreeSet, mem};

use super::ir::{Branch, Collection, Statement, Term, Test, Var, With};
use crate::error::{Place, Refusal};

/// Each variable's name, empty if the compiler made it up, and where it first appears.
pub(super) type Names = [(String, Place)];

pub(super) fn order(branch: &mut Branch, names: &Names) -> Result<(), Refusal> {
    let mut safety = Safety { bound: vec![false; names.len()], trail: Vec::new(), names, has_moved: false };
    safety.closure(&branch.parameters, &branch.head, &mut branch.body)?;
    branch.is_in_order &= !safety.has_moved;
    Ok(())
}

struct Safety<'a> {
    bound: Vec<bool>,
    /// The bound variables, in the order of their binding.
    trail: Vec<Var>,
    names: &'a Names,
    has_moved: bool,
}

impl Safety<'_> {
    fn bind(&mut self, var: Var) {
        if !mem::replace(&mut self.bound[var], true) {
            self.trail.push(var);
        }
    }

    fn undo(&mut self, mark: usize) {
        self.trail.drain(mark..).for_each(|var| self.bound[var] = false);
    }

    fn is_ground(&self, term: &Term) -> bool {
        term.is_ground(|var| self.bound[var])
    }

    /// Orders a body whose bindings end with it.
    fn closure(&mut self, given: &[Var], head: &[Term], body: &mut Vec<Statement>) -> Result<(), Refusal> {
        let mark = self.trail.len();
        given.iter().for_each(|&var| self.bind(var));
        let mut body_variables = BTreeSet::new();
        body.iter().for_each(|statement| statement.walk(&mut |term| body_variables.extend(term.variable())));

        let mut waiting = mem::take(body);
        while !waiting.is_empty() {
            let before = waiting.len();
            let mut still_waiting = Vec::new();
            for mut statement in waiting {
                let start = self.trail.len();
                let ready = self.run(&statement, &body_variables);
                if ready {
                    self.order_closures(&mut statement)?;
                    body.push(statement);
                } else {
                    self.undo(start);
                    self.has_moved = true;
                    still_waiting.push(statement);
                }
            }
            if still_waiting.len() == before {
                return self.refuse_unbound(&still_waiting, &body_variables);
            }
            waiting = still_waiting;
        }
        if let Some(var) = head.iter().filter_map(Term::variable).find(|&var| !self.bound[var]) {
            return self.unsafe_variable(var);
        }
        self.undo(mark);
        Ok(())
    }

    fn unsafe_variable(&self, var: Var) -> Result<(), Refusal> {
        let (name, place) = &self.names[var];
        place.refuse(format!("var {name} is unsafe: nothing gives it a value"))
    }

    /// Prefers a variable that no waiting statement could assign, since the others only wait for that one.
    fn refuse_unbound(&self, waiting: &[Statement], body_variables: &BTreeSet<Var>) -> Result<(), Refusal> {
        let mut unbound = Vec::new();
        let mut assigned = BTreeSet::new();
        for statement in waiting {
            statement.walk(&mut |term| {
                unbound.extend(term.variable());
                if let Term::Ref(_, keys) = term
                    && !statement.negated
                {
                    assigned.extend(keys.iter().filter(|key| matches!(key, Term::Var(_))).filter_map(Term::variable));
                }
            });
            statement.walk_closed_over(&mut |var| unbound.extend(body_variables.get(&var)));
            if let Test::Unify([target, _]) | Test::Call { output: Some(target), .. } = &statement.test {
                target.walk(&mut |term| assigned.extend(term.variable()));
            }
        }
        unbound.retain(|&var| !self.bound[var] && !self.names[var].0.is_empty());
        match unbound.iter().find(|var| !assigned.contains(var)).or(unbound.first()) {
            Some(&var) => self.unsafe_variable(var),
            None => waiting[0].place.refuse("this expression is unsafe: nothing gives its variables a value"),
        }
    }

    /// Binds what the statement would, and says whether it can run now.
    fn run(&mut self, statement: &Statement, body_variables: &BTreeSet<Var>) -> bool {
        if !statement.with.iter().filter_map(With::value).all(|value| self.is_ground(value)) {
            return false;
        }
        let mut ready = true;
        let start = self.trail.len();
        if !statement.negated {
            statement.walk(&mut |term| {
                if let Term::Ref(_, keys) = term {
                    // A reference binds its keys only if an earlier statement bound its root.
                    let is_rooted =
                        term.variable().is_none_or(|var| self.bound[var] && !self.trail[start..].contains(&var));
                    ready =
                        ready && (self.is_ground(term) || is_rooted && keys.iter().all(|key| self.bind_pattern(key)));
                }
            });
        }
        // A closure may read what the statement's references bind, but not what the statement itself assigns.
        statement.walk_closed_over(&mut |var| ready &= self.bound[var] || !body_variables.contains(&var));
        if !statement.negated {
            ready = ready
                && match &statement.test {
                    Test::Unify([a, b]) => self.unify(a, b),
                    Test::Call { arguments, output: Some(output), .. } => {
                        arguments.iter().all(|argument| self.is_ground(argument)) && self.bind_pattern(output)
                    }
                    _ => true,
                };
        }
        statement.walk(&mut |term| ready &= term.variable().is_none_or(|var| self.bound[var]));
        ready
    }

    fn unify(&mut self, a: &Term, b: &Term) -> bool {
        let mut equations = Vec::new();
        a.equations(b, &mut equations);
        while let Some(next) = equations.iter().position(|sides| sides.iter().any(|side| self.is_ground(side))) {
            let [a, b] = equations.remove(next);
            let may_bind = may_match(a, b) || (self.is_ground(a) && self.is_ground(b));
            if !(may_bind && self.bind_pattern(a) && self.bind_pattern(b)) {
                return false;
            }
        }
        equations.is_empty()
    }

    /// Whether a value can be matched against the term. Only array items and object values take bindings.
    fn bind_pattern(&mut self, term: &Term) -> bool {
        match term {
            Term::Var(var) => {
                self.bind(*var);
                true
            }
            Term::Array(items) => items.iter().all(|item| self.bind_pattern(item)),
            Term::Object(parts) => {
                parts.as_chunks().0.iter().all(|[key, value]| self.is_ground(key) && self.bind_pattern(value))
            }
            _ => self.is_ground(term),
        }
    }

    fn order_closures(&mut self, statement: &mut Statement) -> Result<(), Refusal> {
        match &mut statement.test {
            Test::Term(term) => self.order_within(std::slice::from_mut(term)),
            Test::Unify(sides) | Test::Equal(sides) => self.order_within(sides),
            Test::Call { arguments, output, .. } => {
                self.order_within(arguments)?;
                self.order_within(output.as_mut_slice())
            }
            Test::Every { key, value, body, .. } => self.closure(&[*key, *value], &[], body),
        }
    }

    fn order_within(&mut self, terms: &mut [Term]) -> Result<(), Refusal> {
        terms.iter_mut().try_for_each(|term| match term {
            Term::Const(_) | Term::Var(_) => Ok(()),
            Term::Ref(_, parts) | Term::Array(parts) | Term::Set(parts) | Term::Object(parts) => {
                self.order_within(parts)
            }
            Term::Comprehension(inner) => self.closure(&[], &inner.head, &mut inner.body),
        })
    }
}

/// Whether the two, which are not literals of one shape, are written so that they could be equal.
fn may_match(a: &Term, b: &Term) -> bool {
    match (a, b) {
        (Term::Var(_) | Term::Ref(..), _) | (_, Term::Var(_) | Term::Ref(..)) => true,
        (Term::Object(a), Term::Object(b)) => a.len() == b.len(),
        (Term::Comprehension(inner), other) | (other, Term::Comprehension(inner)) => {
            matches!(
                (inner.collection, other),
                (Collection::Array, Term::Array(_)) | (Collection::Object, Term::Object(_))
            )
        }
        _ => false,
    }
}
