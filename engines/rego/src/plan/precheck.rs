//! Checks first what OPA's rule index would.
//!
//! OPA does not start a body whose constant references are undefined or differ from the constants that it compares
//! them with. Such a body has no solution either way, but starting it could raise an error that OPA never meets.

use super::{Planned, Planner};
use crate::compile::ir::{Branch, Root, Statement, Term, Test};

fn is_indexed(term: &Term) -> bool {
    matches!(term, Term::Ref(Root::Input | Root::Data, keys) if keys.iter().all(|key| matches!(key, Term::Const(_))))
}

impl Planner<'_> {
    pub(super) fn precheck(&mut self, branch: &Branch) -> Planned<()> {
        let mut plain = branch.body.iter().filter(|statement| statement.with.is_empty());
        plain.try_for_each(|statement| self.precheck_statement(statement, branch))
    }

    fn precheck_statement(&mut self, statement: &Statement, branch: &Branch) -> Planned<()> {
        let sides = match &statement.test {
            Test::Unify(sides) | Test::Equal(sides) => &sides[..],
            Test::Term(term) => std::slice::from_ref(term),
            Test::Call { .. } | Test::Every { .. } => &[],
        };
        // A reference inside a side or a call is evaluated ahead of the statement, negated or not.
        let mut required = Vec::new();
        statement.walk(&mut |term| {
            if is_indexed(term) && !sides.iter().any(|side| std::ptr::eq(side, term)) {
                required.push(term);
            }
        });
        let is_parameter = |term: &Term| matches!(term, Term::Var(var) if branch.parameters.contains(var));
        match sides {
            _ if statement.negated => {}
            [known @ Term::Const(_), other] | [other, known @ Term::Const(_)]
                if is_indexed(other) || is_parameter(other) =>
            {
                let value = self.value(other)?;
                self.bind(known, value)?;
            }
            [Term::Var(_) | Term::Array(_), other] | [other, Term::Var(_) | Term::Array(_)] | [other]
                if is_indexed(other) =>
            {
                required.push(other);
            }
            _ => {}
        }
        required.into_iter().try_for_each(|term| self.value(term).map(drop))
    }
}
