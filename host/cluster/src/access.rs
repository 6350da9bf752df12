//! Asks the API server what a user may do.

use k8s_openapi::api::{
    authentication::v1::UserInfo,
    authorization::v1::{SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};

/// `asked` needs only its attributes.
pub async fn is_allowed(client: Client, user: &UserInfo, asked: SubjectAccessReviewSpec) -> kube::Result<bool> {
    let UserInfo { extra, groups, uid, username } = user.clone();
    let spec = SubjectAccessReviewSpec { extra, groups, uid, user: username, ..asked };
    let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    let answer = Api::all(client).create(&PostParams::default(), &review).await?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}
