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

pub use catalog::{Catalog, Endpoint, ServedKind, Subresource};
pub(crate) use documents::all_versions;
pub use follow::follow_catalog;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject},
};
use parking_lot::Mutex;

use crate::{explain, names};

/// How long a kind is believed to be missing, so that asking for it in a loop does not load the API server.
const MISSING_FOR: Duration = Duration::from_millis(500);

/// A kind that the API server serves.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resource {
    pub api: ApiResource,
    pub namespaced: bool,
}

impl Resource {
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

/// The API versions that someone has asked about. Each is read from its own server, which a catalog may lag behind.
#[derive(Default)]
pub(crate) struct Versions(Mutex<HashMap<String, Asked>>);

struct Asked {
    kinds: Vec<Resource>,
    at: Instant,
}

impl Asked {
    fn is_fresh(&self) -> bool {
        self.at.elapsed() < MISSING_FOR
    }

    fn find(&self, kind: &str) -> Option<Resource> {
        self.kinds.iter().find(|resource| resource.api.kind == kind).cloned()
    }
}

impl Versions {
    pub(crate) async fn resolve(
        &self,
        client: &Client,
        api_version: &str,
        kind: &str,
    ) -> Result<Resource, DiscoveryError> {
        let missing = || DiscoveryError::MissingKind { api_version: api_version.to_owned(), kind: kind.to_owned() };
        if let Some(asked) = self.0.lock().get(api_version) {
            match asked.find(kind) {
                Some(resource) => return Ok(resource),
                None if asked.is_fresh() => return Err(missing()),
                None => {}
            }
        }
        let (group, version) = names::split_api_version(api_version).ok_or_else(missing)?;
        let unavailable =
            |error| DiscoveryError::Unavailable { api_version: api_version.to_owned(), cause: explain(&error) };
        let kinds = documents::one_version(client, group, version).await.map_err(unavailable)?;
        let asked = Asked { kinds, at: Instant::now() };
        let found = asked.find(kind);
        let mut versions = self.0.lock();
        // Anyone can invent API versions, so those that do not exist must not pile up.
        versions.retain(|_, asked| !asked.kinds.is_empty() || asked.is_fresh());
        versions.insert(api_version.to_owned(), asked);
        found.ok_or_else(missing)
    }

    pub(crate) fn forget(&self, api_version: &str) {
        self.0.lock().remove(api_version);
    }
}
