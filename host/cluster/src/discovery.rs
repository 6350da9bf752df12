use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResource;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject},
};
use parking_lot::Mutex;

use crate::{explain, names};

/// How long a kind is believed to be missing, so that asking for it in a loop does not load the API server.
const MISSING_FOR: Duration = Duration::from_millis(500);
/// An aggregated API that is down may never answer.
const PATIENCE: Duration = Duration::from_secs(10);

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

#[derive(Default)]
pub(crate) struct Discovery {
    versions: Mutex<HashMap<String, Served>>,
}

struct Served {
    kinds: HashMap<String, Resource>,
    asked: Instant,
}

impl Served {
    fn is_fresh(&self) -> bool {
        self.asked.elapsed() < MISSING_FOR
    }
}

impl Discovery {
    pub(crate) async fn resolve(
        &self,
        client: &Client,
        api_version: &str,
        kind: &str,
    ) -> Result<Resource, DiscoveryError> {
        let missing = || DiscoveryError::MissingKind { api_version: api_version.to_owned(), kind: kind.to_owned() };
        if let Some(served) = self.versions.lock().get(api_version) {
            match served.kinds.get(kind) {
                Some(resource) => return Ok(resource.clone()),
                None if served.is_fresh() => return Err(missing()),
                None => {}
            }
        }
        let (group, version) = names::split_api_version(api_version).ok_or_else(missing)?;
        let unavailable = |cause| DiscoveryError::Unavailable { api_version: api_version.to_owned(), cause };
        let listed = list(client, api_version).await.map_err(unavailable)?;
        let resource = |listed: APIResource| {
            let (group, version, api_version) = (group.to_owned(), version.to_owned(), api_version.to_owned());
            let api = ApiResource { group, version, api_version, kind: listed.kind.clone(), plural: listed.name };
            (listed.kind, Resource { api, namespaced: listed.namespaced })
        };
        let kinds: HashMap<_, _> = listed.into_iter().filter(|own| !own.name.contains('/')).map(resource).collect();
        let found = kinds.get(kind).cloned();
        let mut versions = self.versions.lock();
        // Anyone can invent API versions, so those that do not exist must not pile up.
        versions.retain(|_, served| !served.kinds.is_empty() || served.is_fresh());
        versions.insert(api_version.to_owned(), Served { kinds, asked: Instant::now() });
        found.ok_or_else(missing)
    }

    pub(crate) fn forget(&self, api_version: &str) {
        self.versions.lock().remove(api_version);
    }
}

async fn list(client: &Client, api_version: &str) -> Result<Vec<APIResource>, String> {
    let request = async {
        if api_version.contains('/') {
            client.list_api_group_resources(api_version).await
        } else {
            client.list_core_api_resources(api_version).await
        }
    };
    match tokio::time::timeout(PATIENCE, request).await {
        Ok(Ok(list)) => Ok(list.resources),
        Ok(Err(kube::Error::Api(status))) if status.code == 404 => Ok(Vec::new()),
        Ok(Err(error)) => Err(explain(&error)),
        Err(_) => Err(format!("no answer within {PATIENCE:?}")),
    }
}
