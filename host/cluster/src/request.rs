//! What requests to the API server have in common: timeouts, errors, pages and access reviews.

use std::time::Duration;

use futures::{Stream, TryStreamExt, stream};
use k8s_openapi::api::{
    authentication::v1::UserInfo,
    authorization::v1::{SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{
    Api, Client,
    api::{ListMeta, ListParams, PostParams},
};
use serde::de::DeserializeOwned;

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

/// The objects that `params` select, in pages of `params.limit`.
pub fn pages<K>(api: Api<K>, params: ListParams) -> impl Stream<Item = kube::Result<Vec<K>>>
where
    K: Clone + DeserializeOwned + std::fmt::Debug,
{
    let list = move |params| {
        let api = api.clone();
        async move { api.list(&params).await.map(|page| (page.items, page.metadata)) }
    };
    paginate(params, list).map_ok(|(objects, _)| objects)
}

/// Calls `list` with each continue token until there is none. The stream ends after the first error.
pub fn paginate<T, E, F>(
    params: ListParams,
    list: impl Fn(ListParams) -> F,
) -> impl Stream<Item = Result<(T, ListMeta), E>>
where
    F: Future<Output = Result<(T, ListMeta), E>>,
{
    stream::try_unfold(Some(params), move |params| {
        let request = params.map(|params| (list(params.clone()), params));
        async move {
            let Some((answer, params)) = request else { return Ok(None) };
            let (page, metadata) = answer.await?;
            let token = metadata.continue_.as_deref().filter(|token| !token.is_empty());
            let next = token.map(|token| params.continue_token(token));
            Ok(Some(((page, metadata), next)))
        }
    })
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, future::ready};

    use futures::StreamExt;
    use http::{Request, Response};
    use k8s_openapi::api::core::v1::Namespace;
    use kube::{Client, ResourceExt, client::Body};
    use serde_json::json;

    use super::*;

    /// The name on each page. The server has two pages, ends the second with `last_token`, and refuses any other token.
    async fn names(last_token: Option<&'static str>) -> Vec<Result<String, String>> {
        let page = |name, token| json!({"metadata": {"continue": token}, "items": [{"metadata": {"name": name}}]});
        let server = tower::service_fn(move |request: Request<Body>| {
            let (code, body) = match request.uri().query().unwrap().trim_start_matches('&') {
                "labelSelector=a&limit=1" => (200, page("first", Some("next"))),
                "labelSelector=a&limit=1&continue=next" => (200, page("second", last_token)),
                _ => (410, json!({"status": "Failure", "code": 410, "message": "expired"})),
            };
            let response = Response::builder().status(code).body(Body::from(body.to_string().into_bytes()));
            ready(Ok::<_, Infallible>(response.unwrap()))
        });
        let api = Api::<Namespace>::all(Client::new(server, "default"));
        // `boxed` also checks that the stream is `Send`.
        let pages = pages(api, ListParams::default().labels("a").limit(1)).boxed();
        pages.map_ok(|page| page[0].name_any()).map_err(|error| crate::explain(&error)).collect().await
    }

    #[tokio::test]
    async fn pages_end_without_a_token_or_at_the_first_error() {
        let both = [Ok("first".to_owned()), Ok("second".to_owned())];
        assert_eq!(names(None).await, both);
        assert_eq!(names(Some("")).await, both);
        assert_eq!(names(Some("old")).await, [&both[..], &[Err("expired".to_owned())]].concat());
    }
}
