//! Plans statements.

use std::mem;

use super::{
    Effects, Planned, Planner,
    op::{Op, Register, Registers},
};
use crate::{
    builtins::{MAX_ARITY, Nature},
    compile::ir::{Callee, Statement, Term, Test, Var},
    value::Value,
};

/// Once a program's constants fill this many bytes, builtins are no longer folded.
const FOLDING_BUDGET: usize = 1 << 20;

impl Planner<'_> {
    pub(super) fn body(&mut self, body: &[Statement]) -> Planned<()> {
        body.iter().try_for_each(|statement| self.statement(statement))
    }

    fn statement(&mut self, statement: &Statement) -> Planned<()> {
        if statement.with.is_empty() {
            return self.test(&statement.test, statement.negated);
        }
        // The values are constants and bound variables, so none of them fails.
        let modifiers =
            statement.with.iter().map(|with| with.map(|value| self.value(value).unwrap_or_default())).collect();
        let outer = self.compute(|outer| Op::EnterWith { outer, modifiers });
        self.draft.effects.add(Effects { varies: true, noticeable: true });
        self.test(&statement.test, statement.negated)?;
        self.draft.ops.push(Op::LeaveWith { outer });
        Some(())
    }

    fn test(&mut self, test: &Test, negated: bool) -> Planned<()> {
        match test {
            Test::Term(term) => {
                let term = self.lift(term, true)?;
                self.require(negated, |this| this.value(&term).and_then(|value| this.truthy(value)))
            }
            Test::Unify([a, b]) | Test::Equal([a, b]) => {
                let (a, b) = (self.lift(a, true)?, self.lift(b, true)?);
                // A comprehension may read what the other side binds.
                let (a, b) = if matches!((&a, &b), (Term::Comprehension(_), Term::Ref(..))) { (b, a) } else { (a, b) };
                self.require(negated, |this| {
                    let (a, b) = (this.lift(&a, false)?, this.lift(&b, false)?);
                    this.unify(&a, &b)
                })
            }
            Test::Call { callee, arguments, output } => {
                let arguments =
                    arguments.iter().map(|argument| self.lift(argument, false)).collect::<Planned<Vec<_>>>()?;
                let output = if let Some(output) = output { Some(self.lift(output, false)?) } else { None };
                self.require(negated, |this| this.call_statement(*callee, &arguments, output.as_ref()))
            }
            Test::Every { key, value, domain, body } => self.every([*key, *value], domain, body),
        }
    }

    /// Requires what `plan` emits to succeed or, if negated, to have no solution.
    fn require(&mut self, negated: bool, plan: impl FnOnce(&mut Self) -> Planned<()>) -> Planned<()> {
        if !negated {
            return plan(self);
        }
        let (block, _) = self.block(|this| plan(this).map(|()| Op::Found));
        match block[..] {
            [] => {}
            [Op::Found] => return None,
            [Op::Equal(a, b), Op::Found] => self.draft.ops.push(Op::Unequal(a, b)),
            _ => self.draft.ops.push(Op::Not(block)),
        }
        Some(())
    }

    fn truthy(&mut self, register: Register) -> Planned<()> {
        match self.known(register) {
            Some(value) if value.is_false() => return None,
            Some(_) => {}
            None => self.draft.ops.push(Op::Truthy(register)),
        }
        Some(())
    }

    fn every(&mut self, variables: [Var; 2], domain: &Term, body: &[Statement]) -> Planned<()> {
        let from = self.value(domain)?;
        let [key, value] = [self.register(), self.register()];
        let (body, _) = self.block(|this| {
            (this.bindings[variables[0]], this.bindings[variables[1]]) = (Some(key), Some(value));
            this.body(body).map(|()| Op::Found)
        });
        self.draft.ops.push(Op::Every { from, key, value, body });
        Some(())
    }

    fn call_statement(&mut self, callee: Callee, arguments: &[Term], output: Option<&Term>) -> Planned<()> {
        let arguments = self.values(arguments)?;
        let is_replaced = self.compiled.traits.replaced.contains(&callee);
        let name = if let Callee::Builtin(builtin) = callee { builtin.name } else { "" };
        if name == "neq" && output.is_none() && !is_replaced {
            return self.compare(arguments[0], arguments[1], false);
        }
        let mut result = if is_replaced {
            self.draft.effects.add(Effects { varies: true, noticeable: true });
            self.compute(|to| Op::Replaceable { to, callee, arguments })
        } else {
            self.call(callee, arguments)?
        };
        // `walk` is a relation: the builtin gives all of its results as an array.
        if name == "walk" {
            result = self.each(result)?.1;
        }
        match output {
            Some(output) => self.bind(output, result),
            None => self.truthy(result),
        }
    }

    fn call(&mut self, callee: Callee, arguments: Registers) -> Planned<Register> {
        let known = self.all_known(&arguments);
        let builtin = match callee {
            Callee::Builtin(builtin) => builtin,
            Callee::Function(id) => {
                return self.node(id, |to| Op::Call { to, node: id as u32, arguments }, known.is_some());
            }
        };
        match (builtin.nature, known) {
            (Nature::Pure, Some(mut known)) if self.context.heap.bytes() < FOLDING_BUDGET => {
                let faults = mem::take(&mut self.context.faults);
                known.resize(MAX_ARITY, Value::NULL);
                let result = (builtin.run)(self.context, known.first_chunk()?);
                if mem::replace(&mut self.context.faults, faults).count == 0 {
                    return result.map(|value| self.constant(value));
                }
                self.draft.effects.add(Effects::NOTICEABLE);
            }
            (Nature::Pure | Nature::Expansive, _) => {}
            (Nature::Impure, _) => self.draft.effects.add(Effects { varies: true, noticeable: true }),
        }
        Some(self.compute(|to| Op::Builtin { to, run: builtin.run, arguments }))
    }
}
