//! The record of the tracepoints that a unit test passes.

use std::ops::Range;

use super::Machine;
use crate::{plan::op::Register, value::Value};

#[derive(Default)]
pub(crate) struct Trail {
    /// For each tracepoint without values, whether any evaluation has passed it.
    is_passed: Vec<bool>,
    /// Those of them that were passed for the first time.
    pub(crate) first_passed: Vec<u32>,
    /// Each passage of a tracepoint with values.
    pub(crate) events: Vec<Event>,
    /// They last only as long as the evaluation.
    values: Vec<Value>,
    /// The most events to record, if there is a limit.
    pub(crate) limit: Option<usize>,
}

pub(crate) struct Event {
    pub(crate) tracepoint: u32,
    values: Range<usize>,
}

impl Trail {
    pub(crate) fn values(&self, event: &Event) -> &[Value] {
        &self.values[event.values.clone()]
    }

    pub(crate) fn is_full(&self) -> bool {
        self.limit == Some(self.events.len())
    }

    pub(crate) fn clear(&mut self) {
        self.first_passed.clear();
        self.events.clear();
        self.values.clear();
    }
}

impl Machine<'_> {
    /// Records nothing after a fault, where OPA would have stopped.
    #[cold]
    #[inline(never)]
    pub(super) fn tracepoint(&mut self, id: u32, registers: Option<&[Register]>) {
        if self.faults() > 0 || self.space.trail.is_full() {
            return;
        }
        let Some(registers) = registers else {
            let Trail { is_passed, first_passed, .. } = &mut self.space.trail;
            is_passed.resize(is_passed.len().max(id as usize + 1), false);
            if !std::mem::replace(&mut is_passed[id as usize], true) {
                first_passed.push(id);
            }
            return;
        };
        let start = self.space.trail.values.len();
        for &register in registers {
            let value = self.read(register);
            self.space.trail.values.push(value);
        }
        self.space.trail.events.push(Event { tracepoint: id, values: start..start + registers.len() });
    }
}
