//! An instance of the Rego engine that runs unit tests.

use std::time::SystemTime;

use wasmtime::component::TypedFunc;
use witgate_limits::Limit;

pub use crate::generated::exports::witgate::engine::rego_tests::{
    Clue, Line, LoadedTests, Outcome, Outline, Test, TestCase,
};
use crate::{
    Call, CallError, Diagnostic, Engine, File, generated::witgate::engine::types::Moment, store::LimitedStore,
};

const INTERFACE: &str = "witgate:engine/rego-tests";

type Load<'a> = TypedFunc<(&'a [File], &'a str, bool), (Result<LoadedTests, Diagnostic>,)>;

/// Each method is a call with a `call-time` of its own. Drop the instance after any error.
pub struct RegoTester {
    store: LimitedStore,
    outline_of: TypedFunc<(&'static str,), (Outline,)>,
    load: Load<'static>,
    run: TypedFunc<(u32, Moment), (Outcome,)>,
    explain: TypedFunc<(u32, Moment), (Vec<Clue>,)>,
}

impl RegoTester {
    /// `engine` must be Rego's.
    pub fn new(engine: &Engine) -> Result<Self, CallError> {
        let mut store = LimitedStore::new(&engine.sandbox, engine.linked.engine(), Limit::ClusterEngineMemory);
        let (outline_of, load, run, explain) = store.enter(&mut Call::without_deadline(), |store| {
            let instance = engine.linked.instantiate(&mut *store)?;
            let interface = instance.get_export_index(&mut *store, None, INTERFACE);
            let [outline_of, load, run, explain] =
                ["outline-of", "load-tests", "run-test", "explain-test"].map(|name| {
                    let export = instance.get_export_index(&mut *store, interface.as_ref(), name);
                    export.ok_or_else(|| wasmtime::Error::msg("this engine runs no unit tests"))
                });
            Ok((
                instance.get_typed_func(&mut *store, outline_of?)?,
                instance.get_typed_func(&mut *store, load?)?,
                instance.get_typed_func(&mut *store, run?)?,
                instance.get_typed_func(&mut *store, explain?)?,
            ))
        })?;
        Ok(Self { store, outline_of, load, run, explain })
    }

    pub fn outline_of(&mut self, text: &str) -> Result<Outline, CallError> {
        self.store.enter(&mut Call::without_deadline(), |store| Ok(self.outline_of.call(store, (text,))?.0))
    }

    /// Compiles `files` together. They are not one policy, so `source-size` does not apply.
    pub fn load(
        &mut self,
        files: &[File],
        data: &str,
        coverage: bool,
    ) -> Result<Result<LoadedTests, Diagnostic>, CallError> {
        self.store.enter(&mut Call::without_deadline(), |store| Ok(self.load.call(store, (files, data, coverage))?.0))
    }

    /// The test's clock reads `now`, and its randomness comes from `seed`.
    pub fn run(&mut self, test: u32, now: SystemTime, seed: u64) -> Result<Outcome, CallError> {
        let mut call = Call::at(now, seed);
        let moment = call.moment();
        self.store.enter(&mut call, |store| Ok(self.run.call(store, (test, moment))?.0))
    }

    /// Runs a test again, to say why it did not pass.
    pub fn explain(&mut self, test: u32, now: SystemTime, seed: u64) -> Result<Vec<Clue>, CallError> {
        let mut call = Call::at(now, seed);
        let moment = call.moment();
        self.store.enter(&mut call, |store| Ok(self.explain.call(store, (test, moment))?.0))
    }
}
