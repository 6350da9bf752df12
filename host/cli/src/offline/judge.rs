//! Takes an object from a file the way that an API server would: mutation first, then validation.

use std::sync::Arc;

use serde_json::{Value, json};
use witgate_api::model::Point;
use witgate_evaluate::{Evaluator, Files, Finding, Mutation, Pass, PolicySet, Review};
use witgate_manifest::{Error, Manifest, Site};
use witgate_semantics::{Packed, request};

/// Policies, and the surroundings in which they judge.
#[derive(Clone)]
pub(crate) struct Scene {
    pub(crate) evaluator: Evaluator,
    pub(crate) policies: Arc<PolicySet>,
    pub(crate) world: Arc<Files>,
    /// The namespace of the objects that name none. It is assumed to exist.
    pub(crate) home: Option<Arc<str>>,
}

pub(crate) struct Judged {
    /// As it was written. Of an AdmissionReview, the object in it.
    pub(crate) object: Packed,
    pub(crate) mutation: Mutation,
    /// Those of validation, and the mutators' failures.
    pub(crate) findings: Vec<Finding>,
}

impl Scene {
    pub(crate) async fn judge(&self, manifest: &Manifest) -> Result<Judged, Error> {
        let (review, mut mutation) = self.mutate(manifest).await?;
        let findings = self.evaluator.validate(&self.policies, &review, self.pass(), &*self.world).await;
        let findings = with_failures(findings, std::mem::take(&mut mutation.findings));
        Ok(Judged { object: object_of(manifest), mutation, findings })
    }

    /// The review of `manifest` as the mutators leave it.
    pub(crate) async fn mutate(&self, manifest: &Manifest) -> Result<(Review, Mutation), Error> {
        let review = self.review(manifest)?;
        let mutation = self.evaluator.mutate(&self.policies, &review, self.pass(), &*self.world).await;
        let mutated = mutation.object.as_ref().map(|object| review.with_object(object)).transpose();
        Ok((mutated.map_err(|error| manifest.site.error("", error))?.unwrap_or(review), mutation))
    }

    pub(crate) fn pass(&self) -> Pass {
        Pass::new(Point::Test, self.evaluator.limits())
    }

    pub(super) fn review(&self, manifest: &Manifest) -> Result<Review, Error> {
        let Manifest { value, site } = manifest;
        if is_request(manifest) {
            return self.request(&value.unpacked(), site);
        }
        Ok(self.at_home(Review::from_json(value.json()).map_err(|error| site.error("", error))?))
    }

    /// From an AdmissionReview.
    pub(super) fn request(&self, value: &Value, site: &Site) -> Result<Review, Error> {
        request::check_review(value).map_err(|fault| site.invalid([fault]))?;
        let review = Review::from_request(&value["request"].to_string());
        Ok(self.at_home(review.map_err(|error| site.error("request", error))?))
    }

    /// With the Namespace that it is in.
    fn at_home(&self, review: Review) -> Review {
        let is_namespaced = self.world.namespaced(&format!("{}/v1", review.group()), review.kind());
        let Some(name) = review.namespace().or(self.home.as_deref().filter(|_| is_namespaced)) else {
            return review;
        };
        let namespace = self.world.stored_namespace(name, self.home.as_deref());
        review.with_namespace(namespace)
    }
}

impl Judged {
    /// The patch, and what each policy that spoke was given, looked up and printed.
    pub(crate) fn trace(&self) -> String {
        let mut lines =
            Vec::from_iter(self.mutation.object.as_ref().map(|_| format!("patch: {}", self.mutation.patch)));
        for finding in &self.findings {
            lines.push(finding.policy.id().to_string());
            lines.push(format!("  input: {}", finding.input));
            lines.push(format!("  parameters: {}", finding.policy.policy().parameters));
            let answers = finding.answers.iter();
            lines.extend(answers.map(|one| format!("  looked up {}: {} found", json!(one.query), one.objects.len())));
            lines.extend(finding.log.lines().map(|line| format!("  printed: {line}")));
            lines.extend(finding.messages().map(|message| format!("  said: {}", json!(message))));
        }
        lines.join("\n")
    }
}

/// Adds the failures among the findings of mutation. A mutating guest is asked in both phases, and may fail in both.
pub(super) fn with_failures(mut findings: Vec<Finding>, mut of_mutation: Vec<Finding>) -> Vec<Finding> {
    of_mutation.retain(|early| {
        let repeats = |late: &Finding| late.policy.id() == early.policy.id() && late.error == early.error;
        early.error.is_some() && !findings.iter().any(repeats)
    });
    findings.extend(of_mutation);
    findings
}

/// Of an AdmissionReview, the object in it.
pub(super) fn object_of(manifest: &Manifest) -> Packed {
    if !is_request(manifest) {
        return manifest.value.clone();
    }
    let request = &manifest.value.unpacked()["request"];
    (&request[if request["object"].is_null() { "oldObject" } else { "object" }]).into()
}

/// The namespace that an object states, or that of the request in an AdmissionReview.
pub(crate) fn namespace_of(manifest: &Manifest) -> Option<String> {
    let of_request = || {
        let request = &manifest.value.unpacked()["request"];
        request["namespace"].as_str().or(request["object"]["metadata"]["namespace"].as_str()).map(str::to_owned)
    };
    manifest.namespace().map(str::to_owned).or_else(|| is_request(manifest).then(of_request)?)
}

pub(super) fn is_request(manifest: &Manifest) -> bool {
    request::is_review(manifest.value.head())
}
