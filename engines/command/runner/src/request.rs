//! From an object or an AdmissionReview to the request that a policy is given.

use serde_json::Value;
use witgate_semantics::request::{self, InvalidReview, Operation, Request};

use crate::{Result, invocation::Invocation};

/// A request, with the object that the output names and prints.
pub(crate) struct Submission<'a> {
    pub(crate) request: Request,
    pub(crate) subject: &'a Value,
}

impl<'a> Submission<'a> {
    pub(crate) fn new(written: &'a Value, invocation: &Invocation) -> Result<Self> {
        if !request::is_review(written) {
            let request = request_for(written, invocation).map_err(|error| error.to_string())?;
            return Ok(Self { request: with_namespace(request, invocation), subject: written });
        }
        if invocation.options.operation.is_some() {
            return Err("it states its own operation; leave out --operation and --old-object".into());
        }
        Self::of_review(written, invocation)
    }

    /// From an AdmissionReview, which no option changes.
    pub(crate) fn of_review(review: &'a Value, invocation: &Invocation) -> Result<Self> {
        let written = &review["request"];
        let request = Request::parse(&written.to_string()).map_err(|error| error.to_string())?;
        let has_new_object = request.object.is_some() && request.operation() != Operation::Delete;
        let subject = &written[if has_new_object { "object" } else { "oldObject" }];
        Ok(Self { request: with_namespace(request, invocation), subject })
    }
}

/// The request that the options make of an object.
fn request_for(object: &Value, Invocation { options, .. }: &Invocation) -> Result<Request, InvalidReview> {
    let mut request = Request::of_object(&object.to_string())?;
    request.operation = options.operation;
    if matches!(request.operation(), Operation::Update | Operation::Delete) {
        request.old_object = Request::of_object(&options.old_object.as_ref().unwrap_or(object).to_string())?.object;
    }
    Ok(request)
}

fn with_namespace(request: Request, Invocation { options, files, .. }: &Invocation) -> Request {
    let home = options.namespace.as_str();
    let subject = request.objects().next();
    let is_namespaced = subject.is_some_and(|object| files.namespaced(&format!("{}/v1", object.group), &object.kind));
    let name = request.stated_namespace().or(is_namespaced.then_some(home));
    Request { namespace_object: name.and_then(|name| files.stored_namespace(name, Some(home))), ..request }
}
