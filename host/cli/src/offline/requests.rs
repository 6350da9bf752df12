//! AdmissionReviews among the files.

use serde_json::Value;
use witgate_api::resources::Operation;
use witgate_evaluate::Review;
use witgate_manifest::{Error, Manifest, Site};
use witgate_semantics::{Packed, request};

use super::warn;

const OPERATIONS: [Operation; 4] = [Operation::Create, Operation::Update, Operation::Delete, Operation::Connect];

/// gator shows policies whatever operation a sample names, and suites rely on that.
pub(super) fn read_request(mut review: Value, site: &Site) -> Result<Review, Error> {
    request::check_review(&review).map_err(|fault| site.invalid([fault]))?;
    let is_unknown = |name: &&str| !name.is_empty() && OPERATIONS.iter().all(|operation| operation.name() != *name);
    let unknown = review["request"]["operation"].as_str().filter(is_unknown).map(str::to_owned);
    if let Some(written) = &unknown {
        let meant = OPERATIONS.map(Operation::name).into_iter().find(|name| name.eq_ignore_ascii_case(written));
        let sent = meant.unwrap_or("CREATE, UPDATE, DELETE or CONNECT");
        warn(&site.error("request.operation", format!("policies are shown {written:?}, where a cluster sends {sent}")));
        review["request"]["operation"] = meant.into();
    }
    let json = serde_json::to_string(&review["request"]).map_err(|error| site.error("request", error))?;
    let read = Review::from_request(&json).map_err(|error| site.error("request", error))?;
    Ok(match unknown {
        Some(written) => read.with_operation_as_written(written),
        None => read,
    })
}

/// The object itself, or the object in an AdmissionReview.
pub(super) fn object_of(manifest: &Manifest) -> Packed {
    if !is_request(manifest) {
        return manifest.value.clone();
    }
    let request = &manifest.value.unpacked()["request"];
    (&request[if request["object"].is_null() { "oldObject" } else { "object" }]).into()
}

/// The namespace that an object states, or that of the request in an AdmissionReview.
pub(crate) fn namespace_of(manifest: &Manifest) -> Option<String> {
    if manifest.namespace().is_some() || !is_request(manifest) {
        return manifest.namespace().map(str::to_owned);
    }
    let request = &manifest.value.unpacked()["request"];
    request["namespace"].as_str().or(request["object"]["metadata"]["namespace"].as_str()).map(str::to_owned)
}

pub(super) fn is_request(manifest: &Manifest) -> bool {
    request::is_review(manifest.value.head())
}
