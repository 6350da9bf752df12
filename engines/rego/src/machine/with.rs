//! `with`: evaluating in an environment whose input, data or functions are replaced.

use std::{mem, rc::Rc};

use super::Machine;
use crate::{
    builtins::MAX_ARITY,
    compile::ir::{Callee, With},
    plan::op::{Op, Register},
    value::{Heap, Value},
};

#[derive(Clone)]
pub(super) struct Environment {
    /// Memoised results hold only in the environment with their stamp.
    pub(super) stamp: u64,
    pub(super) input: Option<Value>,
    pub(super) data: Value,
    /// The modifiers in force, the innermost last.
    modifiers: Option<Rc<[With<Value>]>>,
    /// Set inside a replacement function, which calls the originals.
    suspended: bool,
}

impl Environment {
    pub(super) fn new(stamp: u64, input: Option<Value>, data: Value) -> Self {
        Self { stamp, input, data, modifiers: None, suspended: false }
    }

    fn modifiers(&self) -> &[With<Value>] {
        self.modifiers.as_deref().unwrap_or_default()
    }

    /// Whether a modifier stands in for the rule or package at `path`.
    #[inline(always)]
    pub(super) fn replaces(&self, path: &[Value]) -> bool {
        self.modifiers().iter().any(|with| matches!(with, With::Data(replaced, _) if path.starts_with(replaced)))
    }
}

impl Machine<'_> {
    fn run_in<T>(&mut self, environment: Environment, run: impl FnOnce(&mut Self) -> T) -> T {
        let outer = mem::replace(&mut self.environment, environment);
        let result = run(self);
        self.environment = outer;
        result
    }

    fn derived_environment(&mut self) -> Environment {
        self.space.stamp += 1;
        Environment { stamp: self.space.stamp, ..self.environment.clone() }
    }

    #[cold]
    pub(super) fn enter_with(&mut self, outer: Register, modifiers: &[With<Register>], rest: &[Op]) -> bool {
        let mut environment = self.derived_environment();
        let inherited =
            environment.modifiers().iter().filter(|with| !environment.suspended || matches!(with, With::Data(..)));
        let mut all: Vec<_> = inherited.cloned().collect();
        for modifier in modifiers {
            let modifier = modifier.map(|&register| self.read(register));
            let heap = &mut self.context.heap;
            match &modifier {
                With::Input(path, value) => environment.input = Some(put(heap, environment.input, path, *value)),
                With::Data(path, value) => environment.data = put(heap, Some(environment.data), path, *value),
                With::Result(..) | With::Redirect(..) => {}
            }
            all.push(modifier);
        }
        environment.modifiers = Some(all.into());
        environment.suspended = false;
        self.write(outer, Value::index(self.outer_environments.len()));
        self.outer_environments.push(self.environment.clone());
        let found = self.run_in(environment, |machine| machine.run(rest));
        self.outer_environments.pop();
        found
    }

    #[cold]
    pub(super) fn leave_with(&mut self, outer: Register, rest: &[Op]) -> bool {
        let environment = self.outer_environments[self.read(outer).as_small().unwrap_or_default() as usize].clone();
        self.run_in(environment, |machine| machine.run(rest))
    }

    #[cold]
    pub(super) fn replaceable_call(&mut self, callee: Callee, arguments: &[Register]) -> Option<Value> {
        let replacement = self.environment.modifiers().iter().rev().find(|with| {
            !self.environment.suspended
                && matches!(with, With::Result(target, _) | With::Redirect(target, _) if *target == callee)
        });
        match replacement {
            Some(&With::Result(_, value)) => Some(value),
            Some(&With::Redirect(_, other)) => {
                // The replacement may call a function that is already running, and reuse its registers.
                let ranges = if let Callee::Function(id) = other { &*self.routines[id].overwrites } else { &[] };
                let saved: Vec<_> = ranges.iter().cloned().flatten().map(|at| self.read(at)).collect();
                let environment = Environment { suspended: true, ..self.derived_environment() };
                let result = self.run_in(environment, |machine| machine.plain_call(other, arguments));
                saved.into_iter().zip(ranges.iter().cloned().flatten()).for_each(|(value, at)| self.write(at, value));
                result
            }
            _ => self.plain_call(callee, arguments),
        }
    }

    fn plain_call(&mut self, callee: Callee, arguments: &[Register]) -> Option<Value> {
        let mut values: Vec<_> = arguments.iter().map(|&argument| self.read(argument)).collect();
        match callee {
            Callee::Builtin(builtin) => {
                values.resize(MAX_ARITY, Value::NULL);
                (builtin.run)(self.context, values.first_chunk()?)
            }
            Callee::Function(node) => {
                let routine = &self.routines[node];
                routine.parameters.iter().zip(values).for_each(|(&parameter, value)| self.write(parameter, value));
                self.single(routine)
            }
        }
    }
}

/// `document` with `value` at `path`. Whatever is in the way and not an object gives way to one.
fn put(heap: &mut Heap, document: Option<Value>, path: &[Value], value: Value) -> Value {
    let Some((&key, rest)) = path.split_first() else { return value };
    let object = document.filter(|document| document.as_object().is_some());
    let mut entries = object.as_ref().and_then(Value::as_object).unwrap_or_default().to_vec();
    entries.push([key, put(heap, object.and_then(|object| object.get(key)), rest, value)]);
    heap.object(&mut entries)
}
