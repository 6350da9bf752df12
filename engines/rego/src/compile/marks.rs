//! What coverage and explanations need to know of the written source, and the IR leaves out.

use std::collections::BTreeMap;

use regorus::unstable::Literal;

use super::{ir::Branch, safety::Names};
use crate::error::Place;

#[derive(Default)]
pub(crate) struct Marks {
    /// The heads of rules and the statements. One on a line that never runs makes that line uncovered.
    pub(crate) counted: Vec<Place>,
    /// By the place of a statement: the references and comprehensions in it. To OPA each is a statement of its own, so
    /// their lines are covered with it.
    pub(crate) operands: BTreeMap<Place, Vec<Place>>,
    /// Those of the statement to come.
    pending: Vec<Place>,
    /// The names of a branch's variables, by its opening.
    names: BTreeMap<Place, Vec<String>>,
}

impl Marks {
    pub(super) fn statement(&mut self, literal: &Literal, place: Place) {
        if !matches!(literal, Literal::SomeVars { .. } | Literal::SomeIn { .. }) {
            self.counted.push(place);
        }
    }

    pub(super) fn operand(&mut self, place: Place) {
        self.pending.push(place);
    }

    pub(super) fn emit(&mut self, place: Place) {
        if !self.pending.is_empty() {
            self.operands.entry(place).or_default().append(&mut self.pending);
        }
    }

    pub(super) fn branch(&mut self, branch: &Branch, names: &Names) {
        self.counted.push(branch.opening);
        self.names.insert(branch.opening, names.iter().map(|(name, _)| name.clone()).collect());
    }

    /// Empty for a variable that the compiler made up. None if nobody wrote the branch.
    pub(crate) fn names(&self, branch: &Branch) -> Option<&[String]> {
        self.names.get(&branch.opening).map(Vec::as_slice)
    }
}
