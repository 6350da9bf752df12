//! The ObjectInventories that hold the pages.

use std::collections::BTreeMap;

use futures::TryStreamExt;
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
    pages::{Contents, PageVersion},
};
use crate::{Digester, Endpoint, Grant, Problem, Reason, record::short_uid};

#[derive(Clone)]
pub(crate) struct Store {
    client: Client,
    pub(super) namespace: String,
    /// The start of the namespace's UID. It is in every page's name, so that a page restored from another cluster never
    /// has the name of a page of this cluster.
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

fn version_of(metadata: ObjectMeta) -> (PageVersion, Moment) {
    let moment = Moment::of(&json!({"metadata": {"resourceVersion": metadata.resource_version}}));
    ((metadata.uid, metadata.generation), moment)
}

/// A page's name without its number.
pub(super) fn prefix_of(name: &str) -> &str {
    name.rsplit_once('-').filter(|(_, number)| number.parse::<u32>().is_ok()).map_or(name, |(prefix, _)| prefix)
}

impl Store {
    pub(crate) async fn open(client: Client, namespace: &str) -> Result<Self, Problem> {
        let found = Api::<Namespace>::all(client.clone()).get_metadata(namespace).await.map_err(failed)?;
        Ok(Self { client, namespace: namespace.to_owned(), installation: short_uid(&found.uid().unwrap_or_default()) })
    }

    /// What the names of an owner's pages start with.
    pub(super) fn prefix(&self, owner: &str) -> String {
        let readable = owner.chars().take(60).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' });
        let readable = readable.collect::<String>().to_ascii_lowercase();
        format!("{readable}-{}-{}", Digester::default().digest(json!(owner)), self.installation)
    }

    pub(super) fn is_of_this_cluster(&self, prefix: &str) -> bool {
        prefix.ends_with(&*self.installation)
    }

    pub(crate) async fn load(&self) -> Result<Vec<Inventory>, Problem> {
        let api = Api::<ObjectInventory>::namespaced(self.client.clone(), &self.namespace);
        let mut pages =
            witgate_cluster::pages(api, ListParams::default().limit(50)).try_concat().await.map_err(failed)?;
        pages.sort_by_key(|page| page.spec.page);
        let mut all = BTreeMap::new();
        let mut foreign = BTreeMap::<_, Contents>::new();
        for ObjectInventory { metadata, spec: InventorySpec { owner, page, records } } in pages {
            let inventory = all.entry(owner.clone()).or_insert_with(|| Inventory::new(self.clone(), &owner));
            let name = metadata.name.clone().unwrap_or_default();
            let mut contents = inventory.contents.get_mut();
            if name == format!("{}-{page}", self.prefix(&owner)) {
                contents.pages.entry(page).or_default().version = Some(version_of(metadata));
            } else {
                let prefix = prefix_of(&name).to_owned();
                contents.merged.push(name);
                contents = foreign.entry((owner.clone(), prefix)).or_default();
            }
            if let Err(error) = contents.read(page, records) {
                tracing::warn!(owner, page, %error, "part of an inventory cannot be read, so its objects will not be pruned");
            }
        }
        for ((owner, _), other) in foreign {
            if let Some(inventory) = all.get_mut(&owner) {
                inventory.contents.get_mut().merge(other);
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
    ) -> Result<Option<(PageVersion, Moment)>, Problem> {
        let name = format!("{}-{page}", self.prefix(owner));
        if records.is_empty() {
            return self.delete(&name).await.map(|()| None);
        }
        let object = ObjectInventory::new(&name, InventorySpec { owner: owner.to_owned(), page, records });
        let answer: Written = self.endpoint(&name).apply(&json!(object), false).await.map_err(failed)?;
        Ok(Some(version_of(answer.metadata)))
    }

    pub(super) async fn delete(&self, name: &str) -> Result<(), Problem> {
        self.endpoint(name).delete(None).await.map_err(failed)
    }

    fn endpoint(&self, name: &str) -> Endpoint {
        Endpoint::new(self.client.clone(), &resource(), Some(&self.namespace), name)
    }
}
