//! The schemas of custom kinds, for CEL's mutations.
//!
//! The catalog keeps no schemas, since they can be large. One is read when a policy first needs it, and again when the
//! catalog shows that its CRD has changed. That takes the controller's rights, but lends none: the API server publishes
//! every schema to every user.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ListParams},
};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};
use witgate_cluster::{Catalog, DefinitionRevision, explain};
use witgate_evaluate::{Found, WorldError};
use witgate_semantics::kubernetes::openapi::Schemas;

/// The schemas of one kind, and the revision of its CRD that they were asked for at.
type Entry = (DefinitionRevision, Arc<OnceCell<Schemas>>);

pub(crate) struct CustomSchemas {
    client: Client,
    catalog: watch::Receiver<Option<Arc<Catalog>>>,
    /// By group and kind.
    known: Mutex<HashMap<(String, String), Entry>>,
}

impl CustomSchemas {
    pub(crate) fn new(client: Client, catalog: watch::Receiver<Option<Arc<Catalog>>>) -> Self {
        Self { client, catalog, known: Mutex::default() }
    }

    /// Empty for a kind without a CRD.
    pub(crate) async fn find(&self, (group, version, kind): (&str, &str, &str)) -> Result<Found, WorldError> {
        let catalog = self.catalog.borrow().clone();
        let catalog =
            catalog.ok_or_else(|| WorldError::Unavailable("the cluster's kinds are not known yet".to_owned()))?;
        let Some(revision) = catalog.definition(group, kind) else { return Ok(Found::default()) };
        let schemas = {
            let mut known = self.known.lock();
            known.retain(|(group, kind), (revision, _)| catalog.definition(group, kind) == Some(revision));
            let entry = known.entry((group.to_owned(), kind.to_owned()));
            entry.or_insert_with(|| (revision.clone(), Arc::default())).1.clone()
        };
        Ok(schemas.get_or_try_init(|| self.read(&revision.name)).await?.find(version))
    }

    async fn read(&self, name: &str) -> Result<Schemas, WorldError> {
        let resource = ApiResource::erase::<CustomResourceDefinition>(&());
        let definitions = Api::<DynamicObject>::all_with(self.client.clone(), &resource);
        // The controller may list CRDs, and not get them.
        let listed = definitions.list(&ListParams::default().fields(&format!("metadata.name={name}"))).await;
        let listed = listed.map_err(|error| WorldError::Unavailable(explain(&error)))?;
        Ok(listed.items.first().map(|definition| Schemas::of(&definition.data)).unwrap_or_default())
    }
}
