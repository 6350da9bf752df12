//! The CEL engine in its sandbox.

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use serde_json::Value;
use witgate_api::model::Conventions;
use witgate_evaluate::Review;
use witgate_limits::{Limit, Limits};
use witgate_sandbox::{Call, Diagnostic, EngineInstance, File, ReviewStep, Source};
use witgate_tests::PATIENCE;

pub(crate) struct Engine(EngineInstance);

fn call() -> Call {
    Call::new(Instant::now() + PATIENCE, SystemTime::now(), 0)
}

impl Engine {
    pub(crate) fn new() -> Self {
        let sandbox = witgate_test_guests::sandbox(Limits { call_time: PATIENCE, ..Limits::default() });
        let image = witgate_embedded::ENGINES.iter().find(|image| image.name == "cel").unwrap();
        Self(sandbox.engine(image).unwrap().instantiate(Limit::ClusterEngineMemory).unwrap())
    }

    pub(crate) fn load(&mut self, spec: &Value, params: &Value) -> Result<u32, Diagnostic> {
        let source =
            Source { files: vec![File { name: "cel".into(), text: spec.to_string() }], dialect: String::new() };
        Ok(self.0.load(&mut call(), &source, &params.to_string()).unwrap()?.id)
    }

    /// Takes an AdmissionRequest as the webhook does.
    pub(crate) fn set_request(&mut self, request: &Value, namespace: &Value) {
        let review = Review::from_request(&request.to_string()).unwrap();
        let namespace = review.namespace().map(|_| Arc::new(namespace.clone()));
        let input = review.with_namespace(namespace).input(Conventions::WITGATE);
        self.0.set_input(&mut call(), &input).unwrap();
    }

    pub(crate) fn violations(&mut self, program: u32) -> Vec<String> {
        match self.0.review(&mut call(), program, &[], &[]).unwrap() {
            ReviewStep::Done(verdict) => verdict.violations.into_iter().map(|violation| violation.message).collect(),
            ReviewStep::Needs(queries) => panic!("CEL asked for {queries:?}"),
        }
    }
}
