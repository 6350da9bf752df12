//! Reads whether a kind's CRD still exists, and installs another product's CRDs where they are missing.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client,
    api::{ApiResource, ListParams},
};
use serde_json::{Value, json};
use tokio::sync::watch;
use witgate_cluster::Account;
use witgate_semantics::kubernetes::items;

use crate::{FixedObject, Keeper, MANAGER, Problem, fields, keeper::APPLIED};

/// What defines a kind. Objects that vanish along with their CRD were not deleted one by one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Defined {
    /// It is built in, aggregated, or gone.
    Otherwise,
    /// By the CRD with this UID.
    By(String),
    /// Its CRD is being deleted.
    Ending,
}

impl Defined {
    pub async fn read(client: Client, kind: &ApiResource) -> Result<Self, Problem> {
        // A CRD's group must hold a dot.
        if !kind.group.contains('.') {
            return Ok(Self::Otherwise);
        }
        let named = ListParams::default().fields(&format!("metadata.name={}.{}", kind.plural, kind.group));
        let crds = Api::<CustomResourceDefinition>::all(client);
        let found = crds.list_metadata(&named).await.map_err(Problem::unavailable)?;
        Ok(match found.items.into_iter().next().map(|crd| crd.metadata) {
            None => Self::Otherwise,
            Some(metadata) if metadata.deletion_timestamp.is_some() => Self::Ending,
            Some(metadata) => Self::By(metadata.uid.unwrap_or_default()),
        })
    }

    /// The UID of the CRD. It is empty if there is none, or if the CRD is being deleted.
    pub fn uid(&self) -> &str {
        if let Self::By(uid) = self { uid } else { "" }
    }
}

pub fn resource() -> ApiResource {
    ApiResource::erase::<CustomResourceDefinition>(&())
}

pub fn kept(name: String) -> FixedObject {
    FixedObject { resource: resource(), namespace: None, name, create: true, retained_fields: None }
}

/// For a CRD that another product installs too. Helm 4 applies it server-side, and stops at a field that witgate owns.
/// The group cannot differ, and owning it shows that witgate installed the CRD.
pub fn shared(name: String) -> FixedObject {
    let retained = json!({"f:metadata": {"f:annotations": {format!("f:{APPLIED}"): {}}}, "f:spec": {"f:group": {}}});
    FixedObject { retained_fields: Some(retained), ..kept(name) }
}

/// Installs `crd`, and keeps it up to date for as long as it [`is_ours_alone`].
pub fn offer(account: &Account, name: String, crd: Value) -> Keeper {
    let wanted = |crd: &Value, live: Option<&Value>| live.is_none_or(is_ours_alone).then(|| crd.clone());
    Keeper::spawn(account, shared(name), watch::channel(crd).1, wanted)
}

pub fn is_established(crd: &Value) -> bool {
    items(&crd["status"]["conditions"])
        .any(|condition| condition["type"] == "Established" && condition["status"] == "True")
}

/// Whether witgate installed it, and nobody has written to its spec since.
pub fn is_ours_alone(crd: &Value) -> bool {
    let writers = || fields::entries(crd).filter(|entry| entry.set().get("f:spec").is_some());
    writers().next().is_some() && writers().all(|entry| entry.manager() == MANAGER)
}
