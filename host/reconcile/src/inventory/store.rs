//! The ObjectInventories that hold the pages.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, ListParams, ObjectMeta},
};
use serde::Deserialize;
use serde_json::json;
use witgate_api::resources::{InventorySpec, ObjectInventory};
use witgate_cluster::Moment;

use super::{
    Inventory,
    pages::{Stamp, State},
};
use crate::{Digester, Endpoint, Grant, Problem, Reason, record::short};

#[derive(Clone)]
pub(crate) struct Store {
    client: Client,
    pub(super) namespace: String,
    /// From the namespace's UID. It is in every page's name, so a page that is restored from another cluster neither
    /// overwrites one of this cluster's nor is skipped for it.
    installation: Box<str>,
}

pub(super) fn resource() -> ApiResource {
    ApiResource::erase::<ObjectInventory>(&())
}

fn failed(error: kube::Error) -> Problem {
    // Whatever the cause, it is not the owner's to fix.
    let problem = Problem::of_request(&error, Grant::new(&resource(), Grant::KEEP));
    Problem { reason: Reason::Unavailable, grant: None, ..problem }.about("cannot use the inventory")
}

/// An answer to a write, of which the records are not parsed again.
#[derive(Deserialize)]
struct Written {
    metadata: ObjectMeta,
}

fn stamp_of(metadata: ObjectMeta) -> (Stamp, Moment) {
    let moment = Moment::of(&json!({"metadata": {"resourceVersion": metadata.resource_version}}));
    ((metadata.uid, metadata.generation), moment)
}

/// A page's name without its number, and that.
pub(super) fn split_name(name: &str) -> Option<(&str, u32)> {
    name.rsplit_once('-').and_then(|(stem, number)| Some((stem, number.parse().ok()?)))
}

impl Store {
    pub(crate) async fn open(client: Client, namespace: &str) -> Result<Self, Problem> {
        let found = Api::<Namespace>::all(client.clone()).get_metadata(namespace).await.map_err(failed)?;
        Ok(Self { client, namespace: namespace.to_owned(), installation: short(&found.uid().unwrap_or_default()) })
    }

    /// What the names of an owner's pages start with.
    pub(super) fn stem(&self, owner: &str) -> String {
        let readable = owner.chars().take(60).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' });
        let readable = readable.collect::<String>().to_ascii_lowercase();
        format!("{readable}-{}-{}", Digester::default().digest(json!(owner)), self.installation)
    }

    pub(super) fn is_own(&self, stem: &str) -> bool {
        stem.ends_with(&*self.installation)
    }

    pub(crate) async fn load(&self) -> Result<Vec<Inventory>, Problem> {
        let api = Api::<ObjectInventory>::namespaced(self.client.clone(), &self.namespace);
        let (mut parameters, mut pages) = (ListParams::default().limit(50), Vec::new());
        loop {
            let list = api.list(&parameters).await.map_err(failed)?;
            pages.extend(list.items);
            parameters.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                break;
            }
        }
        pages.sort_by_key(|page| page.spec.page);
        let (mut all, mut foreign) = (BTreeMap::new(), BTreeMap::<_, State>::new());
        for ObjectInventory { metadata, spec: InventorySpec { owner, page, records } } in pages {
            let inventory = all.entry(owner.clone()).or_insert_with(|| Inventory::new(self.clone(), &owner));
            let (name, mut state) = (metadata.name.clone().unwrap_or_default(), inventory.state.get_mut());
            if name == format!("{}-{page}", self.stem(&owner)) {
                state.pages.entry(page).or_default().stamp = Some(stamp_of(metadata));
            } else {
                let stem = split_name(&name).map_or(&*name, |(stem, _)| stem).to_owned();
                state.merged.push(name);
                state = foreign.entry((owner.clone(), stem)).or_default();
            }
            if let Err(error) = state.read(page, records) {
                tracing::warn!(owner, page, %error, "part of an inventory cannot be read, so its objects will not be pruned");
            }
        }
        for ((owner, _), other) in foreign {
            if let Some(inventory) = all.get_mut(&owner) {
                inventory.state.get_mut().merge(other);
            }
        }
        Ok(all.into_values().collect())
    }

    /// An empty page is deleted.
    pub(super) async fn write(
        &self,
        owner: &str,
        page: u32,
        records: String,
    ) -> Result<Option<(Stamp, Moment)>, Problem> {
        let name = format!("{}-{page}", self.stem(owner));
        if records.is_empty() {
            return self.delete(&name).await.map(|()| None);
        }
        let object = ObjectInventory::new(&name, InventorySpec { owner: owner.to_owned(), page, records });
        let answer: Written = self.endpoint(&name).apply(&json!(object), false).await.map_err(failed)?;
        Ok(Some(stamp_of(answer.metadata)))
    }

    pub(super) async fn delete(&self, name: &str) -> Result<(), Problem> {
        self.endpoint(name).delete(None).await.map_err(failed)
    }

    fn endpoint(&self, name: &str) -> Endpoint {
        Endpoint::new(self.client.clone(), &resource(), Some(&self.namespace), name)
    }
}
