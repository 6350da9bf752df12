//! The CEL engine: judges a request as a ValidatingAdmissionPolicy does, and patches it as a MutatingAdmissionPolicy does.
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
mod mutate;
mod operators;
mod policy;
mod request;
mod tree;
mod types;
mod value;
mod verdict;

use library::{answers, authorizer};
use policy::Policy;
use request::Request;
use witgate_engine_kit::{Change, Claim, Diagnostic, Language, Lookups, Source, Verdict, Violation};

witgate_engine_kit::export_engine!(Cel);

#[derive(Default)]
pub struct Cel;

impl Language for Cel {
    type Program = Policy;
    type Input = Request;
    type Objects = answers::Objects;

    fn load(&self, source: Source, parameters: &str) -> Result<Policy, Diagnostic> {
        Policy::load(source, parameters)
    }

    fn warnings(&self, policy: &Policy) -> Vec<Diagnostic> {
        policy.warnings.clone()
    }

    fn input(&self, json: &str) -> Result<Request, String> {
        Request::parse(json).map_err(|error| error.to_string())
    }

    fn objects(&self, json: &[String]) -> Result<Self::Objects, String> {
        Ok(json.into())
    }

    fn looks_up(&self, policy: &Policy) -> bool {
        policy.checks_access
    }

    fn looks_up_images(&self, policy: &Policy) -> bool {
        policy.looks_up_images
    }

    /// If all that stands against the object is that there is no user to check, the policy has no verdict.
    fn review_with(
        &self,
        policy: &Policy,
        request: &Request,
        lookups: &Lookups<Self::Objects>,
    ) -> Result<Verdict, String> {
        let verdict = answers::answering(Some(lookups), || self.review(policy, request))?;
        let is_undecided = verdict.violations.iter().all(|violation| authorizer::lacked_user(&violation.message));
        match verdict.violations.first() {
            Some(first) if is_undecided => Err(first.message.clone()),
            _ => Ok(verdict),
        }
    }

    fn validates(&self, policy: &Policy) -> bool {
        policy.validates()
    }

    fn mutates(&self, policy: &Policy) -> bool {
        !policy.mutations.is_empty()
    }

    fn draft(&self, json: &str) -> Result<Request, String> {
        Request::parse_draft(json).map_err(|error| error.to_string())
    }

    fn change(&self, draft: &mut Request, change: &Change) -> Result<(), String> {
        draft.change(change)
    }

    fn mutate(
        &self,
        policy: &Policy,
        draft: &Request,
        lookups: &Lookups<Self::Objects>,
    ) -> Result<Option<String>, String> {
        let patch = answers::answering(Some(lookups), || mutate::patch(policy, draft, lookups));
        draft.check_readable().and(patch)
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
