//! Reads from a test's trail where it stopped, and why.
//!
//! A body fails at the furthest statement that it reached, and the last attempt at that statement gives the values.
//! The bodies that ran for that statement follow, each with its own stop or the news that it held.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::{Clue, Lines, cases};
use crate::{
    builtins,
    compile::{discovery::Test, ir::Callee, tree::Tree},
    machine::trail::{Event, Trail},
    plan::tracepoints::{Body, Detail, Operation, Step, Tracepoint},
    value::Value,
};

const MOST_CASES: usize = 20;
const MOST_NESTED: usize = 12;
const MOST_NOTES: usize = 20;
/// Characters of one value.
const SHOWN_LENGTH: usize = 400;

pub(super) struct Explainer<'a> {
    pub(super) tree: &'a Tree,
    pub(super) lines: &'a Lines,
    pub(super) tracepoints: &'a [Tracepoint],
    pub(super) trail: &'a Trail,
    pub(super) test: &'a Test,
}

/// An event within a body.
#[derive(Clone, Copy)]
struct Seen<'a> {
    step: &'a Step,
    detail: &'a Detail,
    values: &'a [Value],
}

impl<'a> Explainer<'a> {
    pub(super) fn failure(&self, value: Option<Value>) -> Vec<Clue> {
        let cases = cases::of(self.test, value, self.tracepoints, self.trail);
        if cases.is_empty() {
            return self.stop_of_test(&self.trail.events, value);
        }
        let mut failed: BTreeSet<_> = cases.iter().filter(|case| !case.passed).map(|case| &*case.name).collect();
        let started = |event| cases::started(self.test, event, self.tracepoints, self.trail);
        let runs = self
            .trail
            .events
            .chunk_by(|_, next| !matches!(self.tracepoints[next.tracepoint as usize], Tracepoint::Case(_)));
        let runs = runs.filter_map(|events| Some((started(events.first()?)?, events)));
        let mut clues = Vec::new();
        for (keys, events) in runs.filter(|(keys, _)| failed.remove(&*cases::name(keys))).take(MOST_CASES) {
            let value = value.and_then(|value| keys.iter().try_fold(value, |value, &key| value.get(key)));
            let of_case = |clue| Clue { case_name: Some(cases::name(&keys)), ..clue };
            clues.extend(self.stop_of_test(events, value).into_iter().map(of_case));
        }
        clues
    }

    /// The trail ends at the error.
    pub(super) fn error(&self) -> Vec<Clue> {
        let seen = self.seen(&self.trail.events);
        let own = seen.iter().rfind(|seen| self.is_test(seen.step.body));
        let last = seen.last().filter(|last| !self.is_test(last.step.body));
        let clue = |seen: &Seen, is_nested| {
            let call = match *seen.detail {
                Detail::Operands(Operation::Call { callee, .. }) => Some(self.call(callee, seen.values)),
                _ => None,
            };
            self.clue(seen.step, is_nested, Vec::from_iter(call.map(|call| format!("it calls {call}"))))
        };
        own.map(|own| clue(own, false)).into_iter().chain(last.map(|last| clue(last, true))).collect()
    }

    fn is_test(&self, body: Body) -> bool {
        body.rule == Some(self.test.place)
    }

    fn seen(&self, events: &'a [Event]) -> Vec<Seen<'a>> {
        let seen = |event: &'a Event| match &self.tracepoints[event.tracepoint as usize] {
            Tracepoint::Step(step, detail) => Some(Seen { step, detail, values: self.trail.values(event) }),
            _ => None,
        };
        events.iter().filter_map(seen).collect()
    }

    fn clue(&self, step: &Step, is_nested: bool, remarks: Vec<String>) -> Clue {
        Clue { case_name: None, line: self.lines.at(step.origin), is_nested, remarks }
    }

    fn stop_of_test(&self, events: &'a [Event], value: Option<Value>) -> Vec<Clue> {
        let seen = self.seen(events);
        let mut clues: Vec<_> = seen.iter().filter_map(|seen| self.note(seen)).take(MOST_NOTES).collect();
        let body = seen.iter().map(|seen| seen.step.body).find(|&body| self.is_test(body));
        match body.filter(|&body| !holds(&seen, body)).and_then(|body| last_attempt(&seen, body)) {
            Some((step, attempt)) => {
                let (before, attempt) = (&seen[..attempt.start], &seen[attempt]);
                let reads_variable = |seen: &Seen| {
                    seen.step.body == step.body && matches!(seen.detail, Detail::Start(names) if !names.is_empty())
                };
                if attempt.iter().any(reads_variable) {
                    clues.extend(self.lead_up(step.body, before));
                }
                clues.push(self.clue(step, false, self.remarks(step, attempt)));
                clues.extend(self.nested(step.body, attempt));
            }
            None => {
                let found = value.map_or("undefined".to_owned(), shown);
                let remarks = vec![format!("its value is {found}, and not true")];
                clues.push(Clue { case_name: None, line: self.lines.at(self.test.place), is_nested: false, remarks });
            }
        }
        clues
    }

    fn note(&self, seen: &Seen) -> Option<Clue> {
        let Detail::Operands(Operation::Call { callee: Callee::Builtin(builtin), .. }) = seen.detail else {
            return None;
        };
        let text = seen.values.first().filter(|_| builtin.name == "trace")?;
        Some(self.clue(seen.step, false, vec![format!("note: {}", shown(*text))]))
    }

    /// The last statement of `body` that ran other bodies, such as `results := violation with input as pod`.
    fn lead_up(&self, body: Body, before: &[Seen<'a>]) -> Vec<Clue> {
        let before = &before[..before.iter().rposition(|seen| seen.step.body != body).map_or(0, |last| last + 1)];
        let own = || before.iter().enumerate().rev().filter(|(_, seen)| seen.step.body == body);
        let Some((_, &Seen { step, .. })) = own().next() else { return Vec::new() };
        let first = own().take_while(|(_, seen)| seen.step.origin == step.origin).last().map_or(0, |(at, _)| at);
        let mut clues = self.nested(body, &before[first..]);
        if !clues.is_empty() {
            clues.insert(0, self.clue(step, false, Vec::new()));
        }
        clues
    }

    /// The first bodies that ran during an attempt of `outer`.
    fn nested(&self, outer: Body, attempt: &[Seen<'a>]) -> Vec<Clue> {
        let mut met = BTreeSet::from([outer.id]);
        let bodies =
            attempt.iter().filter(|seen| matches!(seen.detail, Detail::Start(_)) && met.insert(seen.step.body.id));
        let explain = |first: &Seen| {
            let body = first.step.body;
            let end = attempt.iter().rposition(|seen| is_end(seen, body));
            match (end, body.rule) {
                // That a rule without a body holds is no news.
                (Some(end), Some(_)) if attempt[end].step.origin == first.step.origin => None,
                (Some(end), Some(_)) => Some(self.clue(attempt[end].step, true, vec!["this rule holds".to_owned()])),
                // An `every` stops at the first item that fails.
                _ => {
                    let rest = &attempt[end.map_or(0, |end| end + 1)..];
                    last_attempt(rest, body).map(|(step, last)| self.clue(step, true, self.remarks(step, &rest[last])))
                }
            }
        };
        bodies.filter_map(explain).take(MOST_NESTED).collect()
    }

    /// The variables and rules that a statement read, and then what failed.
    fn remarks(&self, step: &Step, attempt: &[Seen]) -> Vec<String> {
        let mut named = BTreeMap::new();
        let mut cause = None;
        for Seen { step: at, detail, values } in attempt.iter().filter(|seen| seen.step.body == step.body) {
            match detail {
                Detail::Start(names) => named.extend(names.iter().cloned().zip(values.iter().copied())),
                Detail::Rule(id) => named.extend(values.first().map(|&value| (self.tree.nodes[*id].name(), value))),
                Detail::Operands(operation) if at.index == step.index => cause = Some((*operation, *values)),
                Detail::Operands(_) | Detail::End => {}
            }
        }
        let mut remarks: Vec<_> =
            named.into_iter().map(|(name, value)| format!("{name} is {}", shown(value))).collect();
        remarks.push(match (cause, step.negated) {
            (Some((Operation::Truth, &[value])), _) => format!("the value is {}", shown(value)),
            (Some((Operation::Equation, &[a, _])), true) => format!("both sides are {}", shown(a)),
            (Some((Operation::Equation, &[a, b])), false) => inequality(a, b),
            (Some((Operation::Call { callee, has_output }, arguments)), negated) => {
                let result = match (negated, has_output, callee) {
                    (true, ..) => "holds",
                    (_, true, _) => "is undefined",
                    (.., Callee::Builtin(builtin)) if builtins::infix(builtin.name).is_some() => "is false",
                    _ => "is false or undefined",
                };
                format!("{} {result}", self.call(callee, arguments))
            }
            _ if step.is_every => "it does not hold for every item".to_owned(),
            _ => "a value is undefined, or nothing matches".to_owned(),
        });
        remarks
    }

    fn call(&self, callee: Callee, arguments: &[Value]) -> String {
        let arguments: Vec<_> = arguments.iter().copied().map(shown).collect();
        let name = match callee {
            Callee::Builtin(builtin) => builtin.name.to_owned(),
            Callee::Function(id) => self.tree.nodes[id].name(),
        };
        match (builtins::infix(&name), arguments.split_last()) {
            (Some(symbol), Some((last, first))) => format!("{} {symbol} {last}", first.join(", ")),
            _ => format!("{name}({})", arguments.join(", ")),
        }
    }
}

fn is_end(seen: &Seen, body: Body) -> bool {
    seen.step.body == body && matches!(seen.detail, Detail::End)
}

fn holds(seen: &[Seen], body: Body) -> bool {
    seen.iter().any(|seen| is_end(seen, body))
}

/// The furthest step of `body`, and all that happened during its last attempt at the written statement of that step.
fn last_attempt<'a>(seen: &[Seen<'a>], body: Body) -> Option<(&'a Step, Range<usize>)> {
    let is_start = |seen: &Seen| seen.step.body == body && matches!(seen.detail, Detail::Start(_));
    let starts = || seen.iter().enumerate().filter(|(_, seen)| is_start(seen));
    let (at, &Seen { step, .. }) = starts().max_by_key(|(_, seen)| seen.step.index)?;
    let of_statement = starts().rev().filter(|&(earlier, _)| earlier <= at);
    let of_statement = of_statement.take_while(|(_, seen)| seen.step.origin == step.origin);
    let (first, _) = of_statement.min_by_key(|(_, seen)| seen.step.index)?;
    let last = starts().map(|(next, _)| next).find(|&next| next > at).unwrap_or(seen.len());
    Some((step, first..last))
}

fn shown(value: Value) -> String {
    let mut text = value.to_string();
    if let Some((end, _)) = text.char_indices().nth(SHOWN_LENGTH) {
        text.replace_range(end.., "…");
    }
    text
}

/// For collections, it also names the first place at which they differ.
fn inequality(a: Value, b: Value) -> String {
    let mut text = format!("{} does not equal {}", shown(a), shown(b));
    let (mut path, mut sides) = (String::new(), [Some(a), Some(b)]);
    while let [Some(a), Some(b)] = sides
        && a.type_name() == b.type_name()
        && let Some(key) = differing_key(a, b).or_else(|| differing_key(b, a))
    {
        path.push_str(&format!("[{}]", shown(key)));
        sides = [a.get(key), b.get(key)];
    }
    if !path.is_empty() {
        let [a, b] = sides.map(|side| side.map_or("nothing".to_owned(), shown));
        text.push_str(&format!("\nat {path}, the left has {a} and the right has {b}"));
    }
    text
}

fn differing_key(a: Value, b: Value) -> Option<Value> {
    let mut found = None;
    a.any_entry(|key, value| {
        found = Some(key).filter(|&key| b.get(key) != Some(value));
        found.is_some()
    });
    found
}
