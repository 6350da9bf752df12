use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One page of an inventory. Records are lines of JSON, which the API server stores far faster than nested fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "ObjectInventory", plural = "objectinventories", namespaced)]
#[kube(doc = "Lists the objects that witgate generated, and so may delete. Only the controller writes it.")]
#[kube(printcolumn = r#"{"name":"Owner","type":"string","jsonPath":".spec.owner"}"#)]
#[kube(printcolumn = r#"{"name":"Page","type":"integer","jsonPath":".spec.page"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
pub struct InventorySpec {
    /// What generated the objects, such as ClusterWasmTemplate/quota.
    pub owner: String,
    /// Page 0 holds the owner's last good revision, and the others hold its objects.
    pub page: u32,
    /// One line of JSON for each subject.
    pub records: String,
}
