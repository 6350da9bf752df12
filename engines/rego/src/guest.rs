//! The engine as a Wasm component.

use std::cell::RefCell;

use witgate_engine_kit::{
    self as kit, Analysis, Answer, Change, Claim, Diagnostic, KeptAnswer, RenderStep, ReviewStep, Source, Verdict,
    bindings::{self, Guest, Program},
};

use crate::{
    Dialect, Engine, File, Moment, PatchStep, Step, Violation,
    testing::{self, Clue, LoadedTests, Outcome, Outline, Tester},
};

thread_local! {
    static ENGINE: RefCell<Engine> = RefCell::default();
    static TESTER: RefCell<Option<Tester>> = RefCell::default();
}

struct Component;

bindings::export!(Component with_types_in bindings);
#[expect(unreachable_pub, reason = "the exports are generated")]
const _: () = {
    testing::bindings::export!(Component with_types_in testing::bindings);
};

impl Guest for Component {
    fn load(source: Source, parameters: String) -> Result<Program, Diagnostic> {
        let dialect = match source.dialect.as_str() {
            "v0" => Dialect::V0,
            "v1" => Dialect::V1,
            "" => Dialect::Inline,
            other => return Err(Diagnostic::new("", format!("unknown Rego version {other:?}; use v0 or v1"))),
        };
        let loaded = ENGINE.with_borrow_mut(|engine| engine.load(source.files, dialect, &parameters))?;
        Ok(Program { id: loaded.id, reads_inventory: loaded.reads_inventory })
    }

    fn unload(program: u32) {
        ENGINE.with_borrow_mut(|engine| engine.unload(program));
    }

    fn set_input(input: String, bindings::Moment { now, seed }: bindings::Moment) -> Result<(), String> {
        ENGINE
            .with_borrow_mut(|engine| engine.set_input(&input, Moment { now, seed }))
            .map_err(|error| error.to_string())
    }

    fn set_draft(input: String, moment: bindings::Moment) -> Result<(), String> {
        Self::set_input(input, moment)
    }

    fn patch_draft(changes: Vec<Change>) -> Result<(), String> {
        ENGINE.with_borrow_mut(|engine| engine.patch_input(&changes)).map_err(|error| error.to_string())
    }

    fn keep(id: u32, objects: Vec<String>) -> Result<(), String> {
        ENGINE.with_borrow_mut(|engine| engine.keep(id, objects)).map_err(|error| error.to_string())
    }

    fn forget(id: u32) {
        ENGINE.with_borrow_mut(|engine| engine.forget(id));
    }

    fn review(program: u32, answers: Vec<Answer>, kept: Vec<KeptAnswer>) -> (Result<ReviewStep, String>, String) {
        let (step, log) = ENGINE.with_borrow_mut(|engine| engine.review_with_kept(program, answers, kept));
        (step.map(review_step).map_err(|error| error.to_string()), log)
    }

    fn mutate(program: u32, answers: Vec<Answer>, kept: Vec<KeptAnswer>) -> (Result<ReviewStep, String>, String) {
        let (step, log) = ENGINE.with_borrow_mut(|engine| engine.mutate(program, answers, kept));
        let step = step.map(|step| match step {
            PatchStep::Done(patch) => ReviewStep::Done(Verdict { violations: Vec::new(), patch }),
            PatchStep::Needs(queries) => ReviewStep::Needs(queries),
        });
        (step.map_err(|error| error.to_string()), log)
    }

    fn render(_: u32, _: Vec<Answer>, _: Vec<KeptAnswer>) -> (Result<RenderStep, String>, String) {
        (Err("Rego is for policies, and cannot render a template".to_owned()), String::new())
    }

    fn claims(program: u32) -> (Result<Vec<Claim>, String>, String) {
        let (claims, log) = ENGINE.with_borrow_mut(|engine| engine.claims(program));
        (claims.map_err(|error| error.to_string()), log)
    }

    fn analyze(program: u32) -> Analysis {
        ENGINE.with_borrow(|engine| engine.analyze(program))
    }

    fn update_inventory(path: Vec<String>, object: Option<String>) -> Result<(), String> {
        ENGINE
            .with_borrow_mut(|engine| engine.update_inventory(&path, object.as_deref()))
            .map_err(|error| error.to_string())
    }
}

impl testing::bindings::exports::witgate::engine::rego_tests::Guest for Component {
    fn outline_of(text: String) -> Outline {
        testing::outline_of(&text)
    }

    fn load_tests(files: Vec<File>, data: String, coverage: bool) -> Result<LoadedTests, Diagnostic> {
        TESTER.set(None);
        let (tester, loaded) = Tester::load(files, &data, coverage)?;
        TESTER.set(Some(tester));
        Ok(loaded)
    }

    fn run_test(test: u32, bindings::Moment { now, seed }: bindings::Moment) -> Outcome {
        TESTER.with_borrow_mut(|tester| match tester {
            Some(tester) => tester.run(test, Moment { now, seed }),
            None => Outcome::of_error("no tests are loaded"),
        })
    }

    fn explain_test(test: u32, bindings::Moment { now, seed }: bindings::Moment) -> Vec<Clue> {
        let explain = |tester: &mut Tester| tester.explain(test, Moment { now, seed });
        TESTER.with_borrow_mut(|tester| tester.as_mut().map(explain).unwrap_or_default())
    }
}

fn review_step(step: Step) -> ReviewStep {
    let violation = |Violation { message, details }| kit::Violation { message, details: Some(details) };
    match step {
        Step::Done(found) => {
            ReviewStep::Done(Verdict { violations: found.into_iter().map(violation).collect(), patch: None })
        }
        Step::Needs(queries) => ReviewStep::Needs(queries),
    }
}
