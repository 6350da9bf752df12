use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One page of an inventory. Records are lines of JSON, which the API server stores far faster than nested fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "ObjectInventory", plural = "objectinventories", namespaced)]
#[kube(doc = "Lists the generated objects that witgate manages and may delete. Only the controller writes it.")]
pub struct InventorySpec {
    /// The template that generated the objects, such as ClusterWasmTemplate/quota.
    pub owner: String,
    /// Page 0 holds the template's last good revision. The other pages list its objects.
    pub page: u32,
    /// One line of JSON for each subject.
    pub records: String,
}
