//! Rego's own unit tests, as `opa test` runs them.
//!
//! The modules are compiled once, like a policy but without Gatekeeper's convention. One plan runs every test. A second
//! plan, which records values, is made only when a failure is to be explained.

mod cases;
mod explain;

use std::{collections::BTreeSet, mem};

pub use bindings::exports::witgate::engine::rego_tests::{Clue, Line, LoadedTests, Outcome, Outline, Test, TestCase};

pub use crate::syntax::outline::outline_of;
use crate::{
    Diagnostic, File, Moment,
    builtins::Context,
    compile::{
        self, Compiled,
        discovery::{self, Form},
    },
    engine::{check_faults, parse},
    error::Place,
    machine::{self, Documents, Workspace},
    plan::{
        Plan,
        tracepoints::{self, Tracepoint, Watch},
    },
    value::{Heap, Value, json::Numbers},
};

pub mod bindings {
    wit_bindgen::generate!({
        path: ["../../wit", "../../wit/engine"],
        world: "witgate:engine/rego-tester",
        with: {
            "witgate:guest/types@0.1.0": witgate_engine_kit::bindings::witgate::guest::types,
            "witgate:engine/types": witgate_engine_kit::bindings::witgate::engine::types,
        },
        pub_export_macro: true,
    });
}

/// A test that takes more steps is not explained.
const MAX_STEPS: usize = 1 << 21;

/// One set of modules with their data.
pub struct Tester {
    files: Vec<File>,
    lines: Lines,
    tests: Vec<discovery::Test>,
    /// The places of those that have cases.
    parameterised: BTreeSet<Place>,
    plan: (Plan, Vec<Tracepoint>),
    explaining_plan: Option<(Plan, Vec<Tracepoint>)>,
    compiled: Compiled,
    data: Value,
    _data_heap: Heap,
    context: Context,
    space: Workspace,
}

impl Tester {
    /// `data` is a JSON object.
    pub fn load(mut files: Vec<File>, data: &str, coverage: bool) -> Result<(Self, LoadedTests), Diagnostic> {
        files.iter_mut().for_each(|file| witgate_engine_kit::normalize_source(&mut file.text));
        let (compiled, tests) = compile::tests(&files).map_err(|why| why.place.diagnose(&files, why.message))?;
        // SAFETY: the tester owns both heaps, and no public method returns a value.
        let (mut context, mut heap) = unsafe { (Context::new(), Heap::new()) };
        let mut space = Workspace::default();
        let data = parse("data", data, Numbers::AsWritten, &mut heap, &mut space);
        let data = data.map_err(|error| Diagnostic::new("", error))?;
        if let Some(node) = compiled.tree.rule_within(data) {
            return Err(node.place.diagnose(&files, format!("a data file also gives {} a value", node.name())));
        }
        let has_cases = |test: &&discovery::Test| matches!(test.form, Form::Rule { cases: Some(_), .. });
        let parameterised = tests.iter().filter(has_cases).map(|test| test.place).collect();
        let plan = tracepoints::plan(
            &compiled,
            if coverage { Watch::Lines } else { Watch::Cases },
            &parameterised,
            &mut context,
        );

        let lines = Lines::of(&files);
        let listed = |test: &discovery::Test| Test {
            name: test.name.clone(),
            line: lines.at(test.place),
            is_skipped: matches!(test.form, Form::Skipped),
        };
        let counted = compiled.usage.marks.iter().filter(|_| coverage).flat_map(|marks| &marks.counted);
        let loaded = LoadedTests {
            tests: tests.iter().map(listed).collect(),
            lines: counted.map(|&place| lines.at(place)).collect(),
        };
        let (explaining_plan, _data_heap) = (None, heap);
        let tester = Self {
            files,
            lines,
            tests,
            parameterised,
            plan,
            explaining_plan,
            compiled,
            data,
            _data_heap,
            context,
            space,
        };
        Ok((tester, loaded))
    }

    pub fn run(&mut self, test: u32, moment: Moment) -> Outcome {
        let result = match self.tests.get(test as usize).map(|test| &test.form) {
            Some(&Form::Rule { result, .. }) => result,
            Some(Form::Function) => return Outcome::of_error("a function cannot be a test; give it another name"),
            Some(Form::Skipped) | None => return Outcome::of_error("there is no such test to run"),
        };
        let value = self.evaluate(result, moment, false);
        let (test, tracepoints, trail) = (&self.tests[test as usize], &self.plan.1, &self.space.trail);
        let mut covered = Vec::new();
        for &id in &trail.first_passed {
            if let (Tracepoint::Line(place), Some(marks)) = (&tracepoints[id as usize], &self.compiled.usage.marks) {
                let operands = marks.operands.get(place).into_iter().flatten();
                covered.extend(operands.chain([place]).map(|&place| self.lines.at(place)));
            }
        }
        let cases = value.as_ref().map_or(Vec::new(), |&value| cases::of(test, value, tracepoints, trail));
        let passed = value.map(|value| match value {
            Some(value) if self.parameterised.contains(&test.place) && value.as_object().is_some() => {
                cases.iter().all(|case| case.passed)
            }
            _ => value == Some(Value::TRUE),
        });
        let printed = mem::take(&mut self.context.log);
        Outcome { passed, cases, printed, covered }
    }

    /// Says where a test that did not pass came to a stop, and with which values.
    pub fn explain(&mut self, test: u32, moment: Moment) -> Vec<Clue> {
        let Some(&Form::Rule { result, .. }) = self.tests.get(test as usize).map(|test| &test.form) else {
            return Vec::new();
        };
        let value = self.evaluate(result, moment, true);
        let (Some((_, tracepoints)), trail) = (&self.explaining_plan, &self.space.trail) else { return Vec::new() };
        if trail.is_full() {
            return Vec::new();
        }
        let test = &self.tests[test as usize];
        let explainer = explain::Explainer { tree: &self.compiled.tree, lines: &self.lines, tracepoints, trail, test };
        value.map_or_else(|_| explainer.error(), |value| explainer.failure(value))
    }

    /// The value, and those of the trail, last until the next evaluation.
    fn evaluate(&mut self, result: usize, moment: Moment, explaining: bool) -> Result<Option<Value>, String> {
        let Self { compiled, context, space, parameterised, .. } = self;
        space.trail.clear();
        space.trail.limit = explaining.then_some(MAX_STEPS);
        // SAFETY: the trail was the last way to the values of the evaluation before.
        unsafe { context.reset() };
        context.log.clear();
        (context.now, context.seed) = (moment.now, moment.seed);
        let plan_values = || tracepoints::plan(compiled, Watch::Values, parameterised, context);
        let (plan, _) = if explaining { self.explaining_plan.get_or_insert_with(plan_values) } else { &mut self.plan };
        let documents = Documents { input: None, review: Value::NULL, data: self.data };
        // SAFETY: the tester owns the plan, its source and the heap of the data.
        let value = unsafe { machine::evaluate(plan, compiled.results[result], documents, context, space) };
        check_faults(context, &self.files).map_err(|error| error.to_string())?;
        if !context.lookups.needed.is_empty() {
            return Err("nothing answers a lookup in a unit test; replace the builtin with `with`".to_owned());
        }
        Ok(value)
    }
}

impl Outcome {
    pub(crate) fn of_error(message: &str) -> Self {
        Self { passed: Err(message.to_owned()), cases: Vec::new(), printed: String::new(), covered: Vec::new() }
    }
}

/// For each file, the offsets of its line feeds.
struct Lines(Vec<Vec<u32>>);

impl Lines {
    fn of(files: &[File]) -> Self {
        Self(files.iter().map(|file| file.text.match_indices('\n').map(|(at, _)| at as u32).collect()).collect())
    }

    fn at(&self, Place { file, offset }: Place) -> Line {
        Line { file, number: self.0[file as usize].partition_point(|&end| end < offset) as u32 + 1 }
    }
}
