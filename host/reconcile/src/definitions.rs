//! The CRDs of another product's kinds, which witgate installs where there are none.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::ApiResource;
use serde_json::Value;
use tokio::sync::watch;
use witgate_cluster::Account;

use crate::{Keeper, Kept, MANAGER};

pub fn resource() -> ApiResource {
    ApiResource::erase::<CustomResourceDefinition>(&())
}

pub fn kept(name: String) -> Kept {
    Kept { resource: resource(), namespace: None, name, create: true }
}

/// Installs `crd`, and keeps it up to date for as long as it [`is_ours_alone`].
pub fn offer(account: &Account, name: String, crd: Value) -> Keeper {
    let wanted = |crd: &Value, live: Option<&Value>| live.is_none_or(is_ours_alone).then(|| crd.clone());
    Keeper::spawn(account, kept(name), watch::channel(crd).1, wanted)
}

pub fn is_established(crd: &Value) -> bool {
    let mut conditions = crd["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|own| own["type"] == "Established" && own["status"] == "True")
}

/// Whether witgate installed it, and nobody has written to its spec since.
pub fn is_ours_alone(crd: &Value) -> bool {
    let shares = || crd["metadata"]["managedFields"].as_array().into_iter().flatten();
    let writers = || shares().filter(|share| share["fieldsV1"].get("f:spec").is_some());
    writers().next().is_some() && writers().all(|share| share["manager"] == MANAGER)
}
