//! The engine's tests, in one binary. They run natively; the host's tests run the same code inside Wasm.

mod cases;
mod claims;
mod differential;
mod fuzz;
mod kept;
mod language;
mod lookups;
mod memory;
mod patches;
mod policies;
mod refusals;
mod results;
mod schemas;
mod tokens;
mod unit_tests;
mod x509;

use witgate_rego::{Dialect, Engine, Error, File, Moment, Step};

fn files<S: AsRef<str>>(texts: impl IntoIterator<Item = S>) -> Vec<File> {
    texts.into_iter().zip(0..).map(|(text, n)| File { name: format!("m{n}"), text: text.as_ref().to_owned() }).collect()
}

/// An engine with these rules loaded as inline Rego, and this review set.
fn engine_with(rules: &str, parameters: &str, review: &str) -> (Engine, u32) {
    let mut engine = Engine::default();
    let program =
        engine.load(files([format!("package p\n{rules}")]), Dialect::Inline, parameters).expect("a valid policy");
    engine.set_input(review, Moment::default()).expect("a valid review");
    (engine, program.id)
}

fn messages((step, _): (Result<Step, Error>, String)) -> Vec<String> {
    match step {
        Ok(Step::Done(violations)) => violations.into_iter().map(|violation| violation.message).collect(),
        other => panic!("no verdict: {other:?}"),
    }
}
