//! Lists objects into types that hold only the fields that a report needs.

use futures::TryStreamExt;
use kube::{
    Client, Resource,
    api::{ApiResource, DynamicObject, ListMeta, ListParams},
    core::Request,
};
use serde::{Deserialize, de::DeserializeOwned};
use witgate_cluster::paginate;

const PAGE: u32 = 500;

type Build = fn(&Request, &ListParams) -> Result<http::Request<Vec<u8>>, kube::core::request::Error>;

#[derive(Deserialize)]
struct Page<T> {
    items: Option<Vec<T>>,
    #[serde(default)]
    metadata: ListMeta,
}

pub(super) struct List<'a> {
    pub(super) client: Client,
    pub(super) kind: &'a ApiResource,
    pub(super) namespace: Option<&'a str>,
}

impl List<'_> {
    pub(super) async fn objects<T: DeserializeOwned>(&self, params: ListParams) -> kube::Result<Vec<T>> {
        self.read(params, Request::list).await
    }

    pub(super) async fn metadata<T: DeserializeOwned>(&self, params: ListParams) -> kube::Result<Vec<T>> {
        self.read(params, Request::list_metadata).await
    }

    async fn read<T: DeserializeOwned>(&self, params: ListParams, build: Build) -> kube::Result<Vec<T>> {
        let collection = &Request::new(DynamicObject::url_path(self.kind, self.namespace));
        let pages = paginate(params.limit(PAGE), |params| async move {
            let request = build(collection, &params).map_err(kube::Error::BuildRequest)?;
            let Page { items, metadata } = self.client.request(request).await?;
            Ok::<_, kube::Error>((items.unwrap_or_default(), metadata))
        });
        pages.map_ok(|(items, _)| items).try_concat().await
    }
}

pub(super) fn is_forbidden(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.is_forbidden())
}
