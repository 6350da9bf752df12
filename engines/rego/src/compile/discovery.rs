//! Which rules are unit tests, and what they are called.

use std::{collections::BTreeMap, iter};

use super::{first_name, terms};
use crate::{
    error::Place,
    syntax::Module,
    value::{Heap, Value, text::write_rego},
};

const TEST: &str = "test_";
const SKIPPED_TEST: &str = "todo_test_";

pub(crate) struct Test {
    pub(crate) name: String,
    pub(crate) place: Place,
    pub(crate) form: Form,
}

pub(crate) enum Form {
    Skipped,
    Function,
    Rule {
        /// Its position among the compiled results.
        result: usize,
        /// For a parameterised test: the constant parts of the rule's name that follow the test's own.
        cases: Option<Vec<Value>>,
    },
}

pub(crate) fn is_test_name(name: &str) -> bool {
    name.starts_with(TEST) || name.starts_with(SKIPPED_TEST)
}

/// The tests in the order written, and the path of each that can run. As in OPA, each definition is a test of its own,
/// so a repeated name gets a number.
pub(super) fn find(modules: &mut [Module], packages: &[Vec<Value>], heap: &mut Heap) -> (Vec<Test>, Vec<Vec<Value>>) {
    let (mut tests, mut paths) = (Vec::new(), Vec::new());
    let mut seen = BTreeMap::<_, usize>::new();
    for (module, package) in modules.iter_mut().zip(packages) {
        for rule in &mut module.rules {
            let steps = terms::steps(&rule.name).1;
            let first = heap.string(first_name(rule));
            let mut parts: Vec<_> =
                iter::once(first).chain(steps.iter().map_while(|step| step.constant(heap))).collect();
            let Some(at) = parts.iter().position(|part| part.as_str().is_some_and(is_test_name)) else { continue };
            let has_variable = parts.len() <= steps.len();
            let is_entry = steps.len() == 1 && rule.branches[0].value.is_some();
            let cases = Some(parts.split_off(at + 1)).filter(|_| !rule.contains && (has_variable || is_entry));
            let mut path = [package, &parts[..]].concat();
            let mut name = reference(&path);
            let word = parts[at].as_str().unwrap_or_default();
            let is_skipped = word.starts_with(SKIPPED_TEST);
            let earlier = *seen.entry(name.clone()).and_modify(|count| *count += 1).or_default();
            if earlier > 0 && !is_skipped {
                let numbered = format!("{word}#{earlier:02}");
                name.push_str(&numbered[word.len()..]);
                path[package.len() + at] = heap.string(&numbered);
                rule.renamed = Some((at, numbered));
            }
            let form = if is_skipped {
                Form::Skipped
            } else if rule.parameters.is_empty() {
                paths.push(path);
                Form::Rule { result: paths.len() - 1, cases }
            } else {
                Form::Function
            };
            tests.push(Test { name, place: module.map.place(rule.name.span()), form });
        }
    }
    (tests, paths)
}

/// A path below `data`, as Rego writes it.
fn reference(path: &[Value]) -> String {
    let is_word = |text: &&str| {
        text.starts_with(|first: char| !first.is_ascii_digit())
            && text.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
    };
    let mut text = String::from("data");
    for key in path {
        if let Some(word) = key.as_str().filter(is_word) {
            text.extend([".", word]);
        } else {
            text.push('[');
            write_rego(&mut text, *key);
            text.push(']');
        }
    }
    text
}
