//! The cases of a parameterised test, such as `test_tags[name] if { some name, tag in tags; … }`.

use std::collections::BTreeMap;

use super::TestCase;
use crate::{
    compile::discovery::{Form, Test},
    machine::trail::{Event, Trail},
    plan::tracepoints::Tracepoint,
    value::{Value, text::to_json},
};

/// By name. A case fails if its value is not true, or if it started and has no value.
pub(super) fn of(test: &Test, value: Option<Value>, tracepoints: &[Tracepoint], trail: &Trail) -> Vec<TestCase> {
    let is_parameterised = matches!(test.form, Form::Rule { cases: Some(_), .. });
    let Some(value) = value.filter(|value| is_parameterised && value.as_object().is_some()) else { return Vec::new() };
    let mut cases = BTreeMap::new();
    add_leaves(value, &mut Vec::new(), &mut cases);
    for keys in trail.events.iter().filter_map(|event| started(test, event, tracepoints, trail)) {
        if keys.iter().try_fold(value, |value, &key| value.get(key)).is_none() {
            cases.insert(keys, false);
        }
    }
    cases.into_iter().map(|(keys, passed)| TestCase { name: name(&keys), passed }).collect()
}

/// The keys of the case of `test` that starts with this event.
pub(super) fn started(test: &Test, event: &Event, tracepoints: &[Tracepoint], trail: &Trail) -> Option<Vec<Value>> {
    match (&tracepoints[event.tracepoint as usize], &test.form) {
        (Tracepoint::Case(place), Form::Rule { cases: Some(constants), .. }) if *place == test.place => {
            Some([constants, trail.values(event)].concat())
        }
        _ => None,
    }
}

pub(super) fn name(keys: &[Value]) -> String {
    let texts: Vec<_> = keys.iter().map(|key| key.as_str().map_or_else(|| to_json(*key), str::to_owned)).collect();
    texts.join("/")
}

fn add_leaves(value: Value, keys: &mut Vec<Value>, cases: &mut BTreeMap<Vec<Value>, bool>) {
    match value.as_object() {
        Some(entries) if keys.is_empty() || !entries.is_empty() => {
            for &[key, inner] in entries {
                keys.push(key);
                add_leaves(inner, keys, cases);
                keys.pop();
            }
        }
        // OPA passes a case whose value is an empty object, as it does a test without cases.
        empty => _ = cases.insert(keys.clone(), empty.is_some() || value == Value::TRUE),
    }
}
