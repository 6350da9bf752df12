//! The CEL engine: judges a request as a ValidatingAdmissionPolicy does.
//!
//! The request is parsed once for all policies and never copied. Every name in an expression is resolved at load, so an
//! unknown function or variable refuses the source. Types are checked only when an expression is evaluated.

mod compile;
mod evaluate;
mod library;
mod macros;
mod policy;
mod request;
mod value;

use std::sync::Arc;

use cel::Env;
use policy::Policy;
use request::Request;
use witgate_engine_kit::{Diagnostic, Language, Source, Verdict, Violation};

witgate_engine_kit::export_engine!(Cel);

pub struct Cel {
    environment: Arc<Env>,
}

impl Default for Cel {
    fn default() -> Self {
        Self { environment: Arc::new(library::environment().expect("no two of the library's overloads overlap")) }
    }
}

impl Language for Cel {
    type Program = Arc<Policy>;
    type Input = Arc<Request>;

    fn load(&self, source: Source, parameters: &str) -> Result<Arc<Policy>, Diagnostic> {
        Policy::load(&self.environment, source, parameters).map(Arc::new)
    }

    fn input(&self, json: &str) -> Result<Arc<Request>, String> {
        Request::parse(json).map(Arc::new).map_err(|error| error.to_string())
    }

    fn review(&self, policy: &Arc<Policy>, request: &Arc<Request>) -> Result<Verdict, String> {
        let messages = evaluate::violations(&self.environment, policy, request);
        let violations = messages.into_iter().map(|message| Violation { message, details: None }).collect();
        Ok(Verdict { violations, patch: None })
    }
}
