//! Plans the tracepoints by which a unit test's cases, covered lines and values become known. A policy's plan has none.

use std::collections::BTreeSet;

use super::{
    Effects, Plan, Planned, Planner,
    op::{Op, Register},
};
use crate::{
    builtins::Context,
    compile::{
        Compiled,
        ir::{Branch, Callee, NodeId, Statement, Term, Test, Var},
        tree::Kind,
    },
    error::Place,
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Watch {
    /// Only the cases of parameterised tests, which the others watch too.
    Cases,
    Lines,
    Values,
}

pub(crate) enum Tracepoint {
    /// A statement starts, or a rule has a value.
    Line(Place),
    /// A case of the test at this place starts. The values are its keys.
    Case(Place),
    Step(Step, Detail),
}

/// A statement of the IR, or the end of a body.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub(crate) body: Body,
    pub(crate) index: usize,
    pub(crate) origin: Place,
    pub(crate) negated: bool,
    pub(crate) is_every: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Body {
    pub(crate) id: usize,
    /// The name of its rule. None for the body of an `every`.
    pub(crate) rule: Option<Place>,
}

pub(crate) enum Detail {
    /// The values are those of these variables.
    Start(Vec<String>),
    /// The statement has read this rule.
    Rule(NodeId),
    /// The statement is about to test the values.
    Operands(Operation),
    /// The body holds.
    End,
}

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Truth,
    Equation,
    Call { callee: Callee, has_output: bool },
}

pub(super) struct Tracing<'a> {
    watch: Watch,
    /// The places of the parameterised tests.
    parameterised: &'a BTreeSet<Place>,
    tracepoints: Vec<Tracepoint>,
    bodies: usize,
    /// The names of the variables of the branch at hand.
    names: &'a [String],
    /// The statement at hand, if its values are watched.
    step: Option<Step>,
}

/// A plan, and what each of its tracepoints stands for.
pub(crate) fn plan(
    compiled: &Compiled,
    watch: Watch,
    parameterised: &BTreeSet<Place>,
    context: &mut Context,
) -> (Plan, Vec<Tracepoint>) {
    let tracing = Tracing { watch, parameterised, tracepoints: Vec::new(), bodies: 0, names: &[], step: None };
    let (plan, tracing) = super::plan_with(compiled, None, context, Some(tracing));
    (plan, tracing.map(|tracing| tracing.tracepoints).unwrap_or_default())
}

impl Planner<'_> {
    pub(super) fn watches(&self, watch: Watch) -> bool {
        self.tracing.as_ref().is_some_and(|tracing| tracing.watch == watch)
    }

    fn tracepoint(&mut self, tracepoint: Tracepoint, values: Option<&[Register]>) {
        let Some(Tracing { tracepoints, .. }) = &mut self.tracing else { return };
        self.draft.ops.push(Op::Tracepoint { id: tracepoints.len() as u32, values: values.map(Box::from) });
        self.draft.effects.add(Effects { varies: true, noticeable: true });
        tracepoints.push(tracepoint);
    }

    fn cover(&mut self, place: Place) {
        if self.watches(Watch::Lines) {
            self.tracepoint(Tracepoint::Line(place), None);
        }
    }

    fn step(&self) -> Option<Step> {
        self.tracing.as_ref()?.step
    }

    /// Runs `plan` as a part of `step`.
    fn within<T>(&mut self, step: Option<Step>, plan: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.tracing.as_mut().and_then(|tracing| std::mem::replace(&mut tracing.step, step));
        let result = plan(self);
        self.tracing.iter_mut().for_each(|tracing| tracing.step = outer);
        result
    }

    /// None unless values are watched.
    fn new_body(&mut self, rule: Option<Place>) -> Option<Body> {
        let tracing = self.tracing.as_mut().filter(|tracing| tracing.watch == Watch::Values)?;
        tracing.bodies += 1;
        Some(Body { id: tracing.bodies, rule })
    }

    pub(super) fn rule_body(&mut self, branch: &Branch) -> Planned<()> {
        let names = self.compiled.usage.marks.as_ref().and_then(|marks| marks.names(branch));
        let (Some(tracing), Some(names)) = (&mut self.tracing, names) else { return self.body(&branch.body) };
        tracing.names = names;
        let mut case = tracing.parameterised.contains(&branch.place).then(|| CaseKeys::of(branch));
        let body = self.new_body(Some(branch.place));
        // OPA gives a rule without a body the body `true`, at its head.
        let is_bare = branch.body.iter().all(|statement| statement.origin == branch.opening);
        for (index, statement) in branch.body.iter().enumerate() {
            self.start_case(&mut case);
            // Only a statement that matches a parameter has the place of the rule's name.
            if statement.place == branch.place {
                self.statement(statement)?;
                continue;
            }
            if is_bare {
                self.cover(branch.opening);
            }
            self.watched_statement(body, index, statement)?;
        }
        self.start_case(&mut case);
        self.cover(branch.opening);
        self.end(body, branch.body.len(), branch.opening);
        Some(())
    }

    pub(super) fn every_body(&mut self, statements: &[Statement]) -> Planned<()> {
        let body = self.new_body(None);
        statements.iter().enumerate().try_for_each(|(at, statement)| self.watched_statement(body, at, statement))?;
        self.end(body, statements.len(), Place::default());
        Some(())
    }

    /// A statement that fails in a comprehension only filters, and so explains nothing.
    pub(super) fn comprehension_body(&mut self, statements: &[Statement], first_local: Register) -> Planned<()> {
        if self.watches(Watch::Lines) {
            return statements.iter().try_for_each(|statement| self.watched_statement(None, 0, statement));
        }
        self.within(None, |this| this.grouping_body(statements, first_local))
    }

    fn watched_statement(&mut self, body: Option<Body>, index: usize, statement: &Statement) -> Planned<()> {
        self.cover(statement.place);
        let is_every = matches!(statement.test, Test::Every { .. });
        let step =
            body.map(|body| Step { body, index, origin: statement.origin, negated: statement.negated, is_every });
        if let (Some(step), Some(tracing)) = (step, &self.tracing) {
            let named = |var: Var| {
                let name = tracing.names.get(var).filter(|name| !matches!(name.as_str(), "" | "_"))?;
                // A statement's own operands matter more than what it gives `with`.
                let is_given = statement.with.iter().any(|with| with.value().and_then(Term::variable) == Some(var));
                self.bindings[var].filter(|_| !is_given).map(|register| (name.clone(), register))
            };
            let (names, registers): (_, Vec<_>) = variables([statement]).into_iter().filter_map(named).unzip();
            self.tracepoint(Tracepoint::Step(step, Detail::Start(names)), Some(&registers));
        }
        self.within(step, |this| this.statement(statement))
    }

    fn end(&mut self, body: Option<Body>, index: usize, origin: Place) {
        if let Some(body) = body {
            self.tracepoint(
                Tracepoint::Step(Step { body, index, origin, negated: false, is_every: false }, Detail::End),
                Some(&[]),
            );
        }
    }

    pub(super) fn show(&mut self, operation: Operation, operands: &[Register]) {
        if let Some(step) = self.step() {
            self.tracepoint(Tracepoint::Step(step, Detail::Operands(operation)), Some(operands));
        }
    }

    pub(super) fn show_sides(&mut self, a: &Term, b: &Term) {
        if self.step().is_some()
            && self.is_ground(a)
            && self.is_ground(b)
            && let (Some(a), Some(b)) = (self.value(a), self.value(b))
        {
            self.show(Operation::Equation, &[a, b]);
        }
    }

    pub(super) fn show_rule(&mut self, id: NodeId, value: Register) {
        if let Some(step) = self.step().filter(|_| self.compiled.tree.nodes[id].kind != Kind::Package) {
            self.tracepoint(Tracepoint::Step(step, Detail::Rule(id)), Some(&[value]));
        }
    }

    /// Records a case as soon as its keys can be computed, so that it is known even if the rest of the body fails.
    fn start_case(&mut self, waiting: &mut Option<CaseKeys>) {
        let is_ready = |case: &mut CaseKeys| case.inputs.iter().all(|&var| self.bindings[var].is_some());
        let Some(case) = waiting.take_if(is_ready) else { return };
        let (block, _) = self.block(|this| {
            case.statements.iter().try_for_each(|statement| this.statement(statement))?;
            let keys = this.values(case.keys)?;
            this.tracepoint(Tracepoint::Case(case.place), Some(&keys));
            None
        });
        // The block has no solution, so the body goes on.
        self.draft.ops.push(Op::Not(block));
    }
}

/// How a parameterised test's head computes its keys.
struct CaseKeys<'a> {
    place: Place,
    keys: &'a [Term],
    statements: Vec<&'a Statement>,
    /// The variables that they take from the body.
    inputs: Vec<Var>,
}

impl<'a> CaseKeys<'a> {
    fn of(branch: &'a Branch) -> Self {
        let keys = branch.head.split_last().map_or(&[][..], |(_, keys)| keys);
        let (head, body): (Vec<_>, Vec<_>) = branch.body.iter().partition(|line| line.origin == branch.opening);
        let of_body = variables(body);
        let mut needed: BTreeSet<_> = keys.iter().filter_map(Term::variable).collect();
        let mut statements = Vec::new();
        for statement in head.into_iter().rev() {
            let mut mentioned = variables([statement]);
            if mentioned.iter().any(|var| needed.contains(var) && !of_body.contains(var)) {
                statement.walk_closed_over(&mut |var| _ = mentioned.insert(var));
                needed.append(&mut mentioned);
                statements.insert(0, statement);
            }
        }
        Self { place: branch.place, keys, statements, inputs: needed.intersection(&of_body).copied().collect() }
    }
}

/// Those outside closures.
fn variables<'a>(statements: impl IntoIterator<Item = &'a Statement>) -> BTreeSet<Var> {
    let mut found = BTreeSet::new();
    statements.into_iter().for_each(|statement| statement.walk(&mut |term| found.extend(term.variable())));
    found
}
