//! Plans statements.

use std::mem;

use super::{
    Effects, Planned, Planner,
    op::{FAILS, HOLDS, Op, REVIEW, Register, Registers},
    tracepoints::Operation,
};
use crate::{
    builtins::{MAX_ARITY, Purity},
    compile::ir::{Callee, Statement, Term, Test, Var},
    value::Value,
};

/// Once a program's constants fill this many bytes, builtins are no longer folded.
const FOLDING_BUDGET: usize = 1 << 20;

impl Planner<'_> {
    pub(super) fn body(&mut self, body: &[Statement]) -> Planned<()> {
        body.iter().try_for_each(|statement| self.statement(statement))
    }

    pub(super) fn statement(&mut self, statement: &Statement) -> Planned<()> {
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
                let value = |this: &mut Self| this.value(&term).inspect(|&value| this.show(Operation::Truth, &[value]));
                self.require(negated, |this| this.truthy(value))
            }
            Test::Unify([a, b]) | Test::Equal([a, b]) => {
                let a = self.lift(a, true)?;
                let b = self.lift(b, true)?;
                // A comprehension may read what the other side binds.
                let (a, b) = if let Term::Comprehension(_) = a { (b, a) } else { (a, b) };
                self.require(negated, |this| {
                    let a = this.lift(&a, false)?;
                    // OPA does not evaluate a comprehension to compare it with another type of value.
                    if let Term::Comprehension(comprehension) = &b
                        && this.is_ground(&a)
                    {
                        let from = this.value(&a)?;
                        this.shape(from, comprehension.collection, None);
                    }
                    let b = this.lift(&b, false)?;
                    this.show_sides(&a, &b);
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
        let (mut block, _) = self.block(|this| plan(this).map(|()| Op::Found));
        if let [only, Op::Found] = &mut block[..]
            && let Some(target @ &mut HOLDS) = only.target()
        {
            *target = FAILS;
            self.draft.ops.extend(block.into_iter().next());
            return Some(());
        }
        match block[..] {
            [] => {}
            [Op::Found] => return None,
            [Op::Equal(a, b), Op::Found] => self.draft.ops.push(Op::Unequal(a, b)),
            _ => self.draft.ops.push(Op::Not(block)),
        }
        Some(())
    }

    /// Requires the value that `plan` computes to be defined and not false.
    fn truthy(&mut self, plan: impl FnOnce(&mut Self) -> Planned<Register>) -> Planned<()> {
        let first_new = self.state.registers.len() as Register;
        let register = plan(self)?;
        if let Some(value) = self.known(register) {
            return (!value.is_false()).then_some(());
        }
        match self.draft.ops.last_mut().and_then(Op::target) {
            Some(target) if *target == register && register >= first_new => {
                *target = HOLDS;
                self.draft.reusable_gets.retain(|&(_, holder)| holder != register);
            }
            _ => self.draft.ops.push(Op::Truthy(register)),
        }
        Some(())
    }

    fn every(&mut self, variables: [Var; 2], domain: &Term, body: &[Statement]) -> Planned<()> {
        let from = self.value(domain)?;
        let [key, value] = [self.register(), self.register()];
        let (body, _) = self.block(|this| {
            this.bindings[variables[0]] = Some(key);
            this.bindings[variables[1]] = Some(value);
            this.every_body(body).map(|()| Op::Found)
        });
        self.draft.ops.push(Op::Every { from, key, value, body });
        Some(())
    }

    fn call_statement(&mut self, callee: Callee, arguments: &[Term], output: Option<&Term>) -> Planned<()> {
        let arguments = self.values(arguments)?;
        self.show(Operation::Call { callee, has_output: output.is_some() }, &arguments);
        let is_replaced = self.compiled.usage.replaced.contains(&callee);
        let name = if let Callee::Builtin(builtin) = callee { builtin.name } else { "" };
        if name == "neq" && output.is_none() && !is_replaced {
            return self.compare(arguments[0], arguments[1], false);
        }
        let result = |this: &mut Self| {
            let result = if is_replaced {
                this.draft.effects.add(Effects { varies: true, noticeable: true });
                this.compute(|to| Op::Replaceable { to, callee, arguments })
            } else {
                this.call(callee, arguments)?
            };
            // `walk` is a relation: the builtin gives all of its results as an array.
            if name == "walk" { this.each(result).map(|(_, value)| value) } else { Some(result) }
        };
        match output {
            Some(output) => result(self).and_then(|result| self.bind(output, result)),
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
        match (builtin.purity, known) {
            (Purity::Pure, Some(mut known)) if self.context.heap.bytes() < FOLDING_BUDGET => {
                let faults = mem::take(&mut self.context.faults);
                known.resize(MAX_ARITY, Value::NULL);
                let result = (builtin.run)(self.context, known.first_chunk()?);
                if mem::replace(&mut self.context.faults, faults).count == 0 {
                    return result.map(|value| self.constant(value));
                }
                self.draft.effects.add(Effects::NOTICEABLE);
            }
            (Purity::Pure | Purity::Expansive, _) => {}
            (Purity::Impure, _) => self.draft.effects.add(Effects { varies: true, noticeable: true }),
        }
        let arguments = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(REVIEW));
        Some(self.compute(|to| Op::Builtin { to, builtin, arguments }))
    }
}
