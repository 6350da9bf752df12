//! What single requests to the API server have in common: timeouts, errors and access reviews.

use std::time::Duration;

use k8s_openapi::api::{
    authentication::v1::UserInfo,
    authorization::v1::{SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};

use crate::{connection::Unanswered, outbound::describe};

/// Asks the API server whether `user` may do something. `asked` needs only its attributes.
pub async fn is_allowed(client: Client, user: &UserInfo, asked: SubjectAccessReviewSpec) -> kube::Result<bool> {
    let UserInfo { extra, groups, uid, username } = user.clone();
    let spec = SubjectAccessReviewSpec { extra, groups, uid, user: username, ..asked };
    let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    let answer = Api::all(client).create(&PostParams::default(), &review).await?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}

/// A failed request in words for people: the API server's own message, or else the causes.
pub fn explain(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        let is_silent = status.message.is_empty();
        return if is_silent { format!("the API server answered {}", status.code) } else { status.message.clone() };
    }
    match Unanswered::of(error) {
        Some(unanswered) => unanswered.to_string(),
        None => format!("the request to the API server failed: {}", describe(error)),
    }
}

/// Whether a 404 says that the kind is not served. A 404 for a missing object or namespace names it in the details.
pub fn is_missing_kind(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    status.code == 404 && status.details.as_ref().is_none_or(|details| details.name.is_empty())
}

pub(crate) async fn within<T>(timeout: Duration, request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    let answer = tokio::time::timeout(timeout, request).await;
    answer.map_err(|_| failure(&format!("no answer within {timeout:?}")))?
}

pub(crate) fn failure(cause: &str) -> kube::Error {
    kube::Error::Service(cause.into())
}
