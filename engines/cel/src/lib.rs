//! The CEL engine: judges a request as a ValidatingAdmissionPolicy does.
//!
//! The request is parsed once for all policies and never copied. Every name in an expression is resolved at load, so an
//! unknown function or variable refuses the source. Types are checked only when an expression is evaluated.
//!
//! The parser, the values and the standard functions are the `cel` crate's. Its interpreter looks names up and copies
//! values as it goes, so that part is here. So are the functions that Kubernetes adds: see `library`.

mod claims;
mod compile;
mod fault;
mod interpret;
mod library;
mod macros;
mod operators;
mod policy;
mod request;
mod tree;
mod types;
mod value;
mod verdict;

use policy::Policy;
use request::Request;
use witgate_engine_kit::{Claim, Diagnostic, Language, Source, Verdict, Violation};

witgate_engine_kit::export_engine!(Cel);

#[derive(Default)]
pub struct Cel;

impl Language for Cel {
    type Program = Policy;
    type Input = Request;
    type Objects = ();

    fn load(&self, source: Source, parameters: &str) -> Result<Policy, Diagnostic> {
        Policy::load(source, parameters)
    }

    fn warnings(&self, policy: &Policy) -> Vec<Diagnostic> {
        policy.warnings.clone()
    }

    fn input(&self, json: &str) -> Result<Request, String> {
        Request::parse(json).map_err(|error| error.to_string())
    }

    fn claims_keys(&self, policy: &Policy) -> bool {
        !policy.claims.is_empty()
    }

    fn claims(&self, policy: &Policy, input: &Request) -> Result<Vec<Claim>, String> {
        claims::claims(policy, input)
    }

    fn review(&self, policy: &Policy, request: &Request) -> Result<Verdict, String> {
        let violations =
            verdict::violations(policy, request).into_iter().map(|message| Violation { message, details: None });
        Ok(Verdict { violations: violations.collect(), patch: None })
    }
}
