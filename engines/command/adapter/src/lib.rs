//! Makes a policy or a template of an engine and a source, for any runtime but witgate, which has engines of its own.

#![cfg(target_arch = "wasm32")]

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
};

use bindings::{
    Answer, Claim, Description, Diagnostic, Guest, Moment, Program, RenderStep, ReviewStep, Source,
    wasi::{cli::stderr::get_stderr, clocks::wall_clock},
};
use serde::Deserialize;

#[allow(unreachable_pub, reason = "generated")]
mod bindings {
    wit_bindgen::generate!({
        path: ["../../../wit", "../../../wit/engine", "../wit"],
        world: "witgate:packaging/adapter",
        generate_all,
        additional_derives: [serde::Deserialize],
        additional_derives_ignore: ["stream-error"],
    });
}

/// The most that WASI takes in one blocking write.
const CHUNK: usize = 4096;

#[derive(Deserialize)]
struct Packaged {
    files: Vec<bindings::witgate::engine::types::File>,
    description: Description,
}

thread_local! {
    /// By their parameters.
    static PROGRAMS: RefCell<BTreeMap<String, Program>> = RefCell::default();
    /// Only the runner asks whether the program reads `data.inventory`, and only it fills that in.
    static HAS_INVENTORY: Cell<bool> = const { Cell::new(false) };
    /// Only the runner sets a stage. Any other caller is given both the patch and the violations.
    static IS_MUTATING: Cell<Option<bool>> = const { Cell::new(None) };
}

struct Adapter;

bindings::export!(Adapter with_types_in bindings);

impl Guest for Adapter {
    fn describe() -> Description {
        packaged().description
    }

    fn review(request: String, parameters: String, answers: Vec<Answer>) -> Result<ReviewStep, String> {
        let review = || step(&request, &parameters, |program| bindings::engine_review(program, &answers, &[]));
        let mutate = || step(&request, &parameters, |program| bindings::engine_mutate(program, &answers, &[]));
        match IS_MUTATING.get() {
            Some(true) => mutate(),
            None if packaged().description.mutates => Ok(match (mutate()?, review()?) {
                (ReviewStep::Done(mutated), ReviewStep::Done(mut verdict)) => {
                    verdict.patch = mutated.patch;
                    ReviewStep::Done(verdict)
                }
                (ReviewStep::Needs(queries), _) | (_, ReviewStep::Needs(queries)) => ReviewStep::Needs(queries),
            }),
            _ => review(),
        }
    }

    fn render(subject: String, parameters: String, answers: Vec<Answer>) -> Result<RenderStep, String> {
        step(&subject, &parameters, |program| bindings::engine_render(program, &answers, &[]))
    }

    fn claims(object: String, parameters: String) -> Result<Vec<Claim>, String> {
        // As in witgate, the clock is fixed, so that an object always holds the same keys.
        run(program(&parameters)?, &format!(r#"{{"object":{object}}}"#), 0, bindings::engine_claims)
    }

    fn set_stage(is_mutating: bool) -> bool {
        IS_MUTATING.set(Some(is_mutating));
        true
    }

    fn reads_inventory() -> bool {
        HAS_INVENTORY.set(true);
        program("{}").is_ok_and(|program| program.reads_inventory)
    }
}

fn packaged() -> Packaged {
    serde_json::from_str(&bindings::packaged_source()).expect("`witgate build` wrote it")
}

fn program(parameters: &str) -> Result<Program, String> {
    if let Some(loaded) = PROGRAMS.with_borrow(|programs| programs.get(parameters).copied()) {
        return Ok(loaded);
    }
    let source = Source { files: packaged().files, dialect: String::new() };
    let refused = |Diagnostic { file, message, .. }| format!("{file}: {message}");
    let loaded = bindings::load(&source, parameters).map_err(refused)?;
    PROGRAMS.with_borrow_mut(|programs| programs.insert(parameters.to_owned(), loaded));
    Ok(loaded)
}

fn step<Step>(
    input: &str,
    parameters: &str,
    evaluate: impl FnOnce(u32) -> (Result<Step, String>, String),
) -> Result<Step, String> {
    let program = program(parameters)?;
    if program.reads_inventory && !HAS_INVENTORY.get() {
        return Err("it reads data.inventory, which a direct call of its exports does not have".to_owned());
    }
    let time = wall_clock::now();
    let now = time.seconds.saturating_mul(1_000_000_000).saturating_add(time.nanoseconds.into());
    run(program, input, now.try_into().unwrap_or(i64::MAX), evaluate)
}

fn run<T>(
    program: Program,
    input: &str,
    now: i64,
    evaluate: impl FnOnce(u32) -> (Result<T, String>, String),
) -> Result<T, String> {
    bindings::set_input(input, Moment { now, seed: 0 })?;
    let (result, printed) = evaluate(program.id);
    for chunk in printed.as_bytes().chunks(CHUNK) {
        // There is nowhere else to report to.
        get_stderr().blocking_write_and_flush(chunk).ok();
    }
    result
}
