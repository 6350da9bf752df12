//! Lists a page at a time.

use futures::{Stream, stream};
use kube::{
    Api,
    api::{ListMeta, ListParams},
};
use serde::de::DeserializeOwned;

/// The objects that `params` select, in pages of `params.limit`.
pub fn pages<K>(api: Api<K>, params: ListParams) -> impl Stream<Item = kube::Result<Vec<K>>>
where
    K: Clone + DeserializeOwned + std::fmt::Debug,
{
    paginate(params, move |params| {
        let api = api.clone();
        async move { api.list(&params).await.map(|page| (page.items, page.metadata)) }
    })
}

/// Calls `list` with each continue token until there is none. It ends after the first error.
pub(crate) fn paginate<T, F>(params: ListParams, list: impl Fn(ListParams) -> F) -> impl Stream<Item = kube::Result<T>>
where
    F: Future<Output = kube::Result<(T, ListMeta)>>,
{
    stream::try_unfold(Some(params), move |params| {
        let request = params.map(|params| (list(params.clone()), params));
        async move {
            let Some((answer, params)) = request else { return Ok(None) };
            let (page, metadata) = answer.await?;
            let token = metadata.continue_.filter(|token| !token.is_empty());
            Ok(Some((page, token.map(|token| params.continue_token(&token)))))
        }
    })
}
