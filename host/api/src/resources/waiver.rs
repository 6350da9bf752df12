use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Who or what is exempt from which policies, and until when.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "PolicyWaiver", category = "witgate")]
#[kube(doc = "Exempts workloads, users or namespaces from policies until a date.", status = "WaiverStatus")]
#[kube(printcolumn = r#"{"name":"Expires","type":"string","jsonPath":".spec.expires"}"#)]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct WaiverSpec {
    /// The policies that are waived.
    #[schemars(length(min = 1))]
    pub policies: Vec<PolicyRef>,
    /// When the waiver ends, such as 2030-01-31T00:00:00Z.
    pub expires: Time,
    /// Why it was granted, for whoever reviews it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Objects in these namespaces. Of namespaces, workloads and users, every list that is set must match, and at
    /// least one must be set. Names may start or end with `*`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
    /// These objects.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub workloads: Vec<WorkloadRef>,
    /// Requests by these users.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub users: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PolicyRef {
    /// By default, ClusterWasmPolicy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// For a WasmPolicy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The policy's name.
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WorkloadRef {
    /// Such as DaemonSet. By default, any kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// Empty for a cluster-scoped object. It is required, since anyone could take the name in another namespace.
    pub namespace: String,
    /// The object's name or generateName. `agent*` covers a workload and its Pods.
    pub name: String,
}

/// What the controller has made of the waiver.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WaiverStatus {
    /// `Ready` is true while the waiver is in force.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}
