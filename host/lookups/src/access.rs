//! Answers a policy's check of someone's rights.

use kube::{Client, api::PostParams, core::Request};
use serde_json::{Value, json};
use witgate_api::model::Owner;
use witgate_evaluate::{Found, WorldError};
use witgate_semantics::access::{API_VERSION, AccessReview, Decision, KIND, LOCAL_KIND};

use crate::{forbidden, unavailable};

/// `client` acts as the policy's ServiceAccount. A tenant's review is a local one, so the API server confines it too,
/// and a namespace's `admin` can grant the right to it. No answer is kept, since no watch would tell of a change.
pub(crate) async fn review(client: Client, owner: &Owner, asked: &AccessReview) -> Result<Found, WorldError> {
    let (kind, path) = match owner {
        Owner::Cluster => (KIND, "subjectaccessreviews".to_owned()),
        Owner::Tenant(namespace) => (LOCAL_KIND, format!("namespaces/{namespace}/localsubjectaccessreviews")),
    };
    let body = json!({"apiVersion": API_VERSION, "kind": kind, "spec": asked.spec()}).to_string();
    let request = Request::new(format!("/apis/{API_VERSION}/{path}")).create(&PostParams::default(), body.into());
    let request = request.map_err(|error| WorldError::Refused(error.to_string()))?;
    let answer: Value = client.request(request).await.map_err(|error| match error {
        kube::Error::Api(status) if status.code == 403 => forbidden(&status.message),
        kube::Error::Api(status) if matches!(status.code, 400 | 422) => WorldError::Refused(status.message),
        other => unavailable(other),
    })?;
    let decision = Decision::of_review(&answer).map(Decision::into_objects);
    decision.ok_or_else(|| WorldError::Unavailable("the review came back without a decision".to_owned()))
}
