//! Which kinds a cluster serves.
//!
//! Any extension server can put what it likes into discovery, so no answer is parsed into kube's strict types.

mod catalog;
mod documents;
mod follow;

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

pub use catalog::{Catalog, ServedKind, ServedResource, Subresource};
pub use follow::follow_catalog;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject},
    core::GroupVersionKind,
};
use parking_lot::Mutex;

use crate::{Cluster, explain, names};

/// How long a kind is believed to be missing, so that asking for it in a loop does not load the API server.
const MISSING_FOR: Duration = Duration::from_millis(500);

/// A kind that the API server serves.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resource {
    pub api: ApiResource,
    pub namespaced: bool,
}

impl Resource {
    fn new(group: &str, version: &str, kind: &str, plural: &str, namespaced: bool) -> Self {
        let api = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural);
        Self { api, namespaced }
    }

    /// Its objects in `namespace`, or everywhere without one. A cluster-scoped kind ignores the namespace.
    pub fn objects(&self, client: Client, namespace: Option<&str>) -> Api<DynamicObject> {
        match namespace.filter(|_| self.namespaced) {
            Some(namespace) => Api::namespaced_with(client, namespace, &self.api),
            None => Api::all_with(client, &self.api),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DiscoveryError {
    #[error("the cluster serves no kind {kind:?} in {api_version:?}; check the spelling, or install its CRD")]
    MissingKind { api_version: String, kind: String },
    /// It is not known whether the kind exists.
    #[error("cannot discover the kinds of {api_version}: {cause}")]
    Unavailable { api_version: String, cause: String },
}

/// The kinds of each API version that someone has asked about, and when they were read. They are read from that
/// version's own server, because a catalog may lag behind it.
pub(crate) type KnownVersions = Mutex<HashMap<String, (Vec<Resource>, Instant)>>;

impl Cluster {
    /// Where a kind is served. A kind that was found once costs no further request.
    pub async fn resolve(&self, api_version: &str, kind: &str) -> Result<Resource, DiscoveryError> {
        let missing = || DiscoveryError::MissingKind { api_version: api_version.to_owned(), kind: kind.to_owned() };
        let find = |kinds: &[Resource]| kinds.iter().find(|resource| resource.api.kind == kind).cloned();
        if let Some((kinds, read_at)) = self.versions.lock().get(api_version) {
            let found = find(kinds);
            if found.is_some() || read_at.elapsed() < MISSING_FOR {
                return found.ok_or_else(missing);
            }
        }
        let (group, version) = names::split_api_version(api_version).ok_or_else(missing)?;
        let unavailable =
            |error| DiscoveryError::Unavailable { api_version: api_version.to_owned(), cause: explain(&error) };
        let kinds = documents::one_version(&self.client(), group, version).await.map_err(unavailable)?;
        let found = find(&kinds);
        let mut versions = self.versions.lock();
        // Anyone can invent API versions, so those that do not exist must not pile up.
        versions.retain(|_, (kinds, read_at)| !kinds.is_empty() || read_at.elapsed() < MISSING_FOR);
        versions.insert(api_version.to_owned(), (kinds, Instant::now()));
        found.ok_or_else(missing)
    }

    /// Drops what was discovered about an API version, for when one of its kinds turns out to be gone.
    pub fn forget(&self, api_version: &str) {
        self.versions.lock().remove(api_version);
    }

    /// All kinds, as the API server lists them now. It fails only if the API server itself does.
    pub async fn discover(&self) -> kube::Result<Catalog> {
        Ok(Catalog::new(documents::all_versions(self.client()).await?))
    }
}
