//! The engine as a Wasm component.

use std::cell::RefCell;

use bindings::{
    Guest,
    witgate::{engine::types as engine, guest::types as guest},
};

use crate::{Answer, Diagnostic, Dialect, Engine, File, Moment, Query, Step, Violation};

#[allow(unreachable_pub, reason = "generated")]
mod bindings {
    wit_bindgen::generate!({ world: "witgate:engine/inventory-engine", path: ["../../wit", "../../wit/engine"], generate_all });
}

thread_local! {
    static ENGINE: RefCell<Engine> = RefCell::default();
}

struct Component;

bindings::export!(Component with_types_in bindings);

impl Guest for Component {
    fn load(source: engine::Source, parameters: String) -> Result<engine::Program, engine::Diagnostic> {
        let dialect = match source.dialect.as_str() {
            "v0" => Ok(Dialect::V0),
            "v1" => Ok(Dialect::V1),
            "" => Ok(Dialect::Inline),
            other => Err(Diagnostic::unplaced(format!("unknown Rego version {other:?}; use v0 or v1"))),
        };
        let files = source.files.into_iter().map(|engine::File { name, text }| File { name, text }).collect();
        dialect
            .and_then(|dialect| ENGINE.with_borrow_mut(|engine| engine.load(files, dialect, &parameters)))
            .map(|loaded| engine::Program { id: loaded.id, reads_inventory: loaded.reads_inventory })
            .map_err(|Diagnostic { message, file, line, column }| engine::Diagnostic { message, file, line, column })
    }

    fn unload(program: u32) {
        ENGINE.with_borrow_mut(|engine| engine.unload(program));
    }

    fn set_input(input: String, engine::Moment { now, seed }: engine::Moment) -> Result<(), String> {
        ENGINE
            .with_borrow_mut(|engine| engine.set_input(&input, Moment { now, seed }))
            .map_err(|error| error.to_string())
    }

    fn review(program: u32, answers: Vec<guest::Answer>) -> (Result<guest::ReviewStep, String>, String) {
        let answers = answers.into_iter().map(|guest::Answer { query, objects }| {
            let guest::Query { api_version, kind, namespace, name, label_selector } = query;
            Answer { query: Query { api_version, kind, namespace, name, label_selector }, objects }
        });
        let (step, log) = ENGINE.with_borrow_mut(|engine| engine.review(program, answers.collect()));
        (step.map(review_step).map_err(|error| error.to_string()), log)
    }

    fn render(_: u32, _: Vec<guest::Answer>) -> (Result<guest::RenderStep, String>, String) {
        (Err("Rego is for policies, and cannot render a template".to_owned()), String::new())
    }

    fn inventory_kinds(program: u32) -> Vec<(String, String)> {
        ENGINE.with_borrow(|engine| engine.inventory_kinds(program))
    }

    fn update_inventory(path: Vec<String>, object: Option<String>) -> Result<(), String> {
        ENGINE
            .with_borrow_mut(|engine| engine.update_inventory(&path, object.as_deref()))
            .map_err(|error| error.to_string())
    }
}

fn review_step(step: Step) -> guest::ReviewStep {
    match step {
        Step::Done(found) => {
            let violation = |Violation { message, details }| guest::Violation { message, details: Some(details) };
            guest::ReviewStep::Done(guest::Verdict {
                violations: found.into_iter().map(violation).collect(),
                patch: None,
            })
        }
        Step::Needs(queries) => {
            let query = |Query { api_version, kind, namespace, name, label_selector }| guest::Query {
                api_version,
                kind,
                namespace,
                name,
                label_selector,
            };
            guest::ReviewStep::Needs(queries.into_iter().map(query).collect())
        }
    }
}
