use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

/// Who or what is exempt from which policies, and until when.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "PolicyWaiver", category = "witgate")]
#[kube(doc = "Exempts workloads, users or namespaces from policies until a date.", status = "WaiverStatus")]
#[serde(rename_all = "camelCase")]
pub struct WaiverSpec {
    /// The policies that the waiver exempts from.
    #[schemars(length(min = 1))]
    pub policies: Vec<PolicyRef>,
    /// When the waiver ends, such as 2030-01-31T00:00:00Z.
    pub expires: Time,
    /// Why the waiver was granted. It is only for people to read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Exempts objects in these namespaces. Set at least one of `namespaces`, `workloads` and `users`. A request must
    /// match every list that is set. Names may start or end with `*`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
    /// Exempts these objects.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub workloads: Vec<WorkloadRef>,
    /// Exempts requests by these users.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub users: Vec<String>,
    /// Exempts only the violations whose message matches one of these regular expressions, in Go's syntax. The policy's
    /// failures and patches then keep their effect. The list may not be empty, and no pattern may match an empty message.
    #[serde(default, deserialize_with = "null_as_empty", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub messages: Option<Vec<String>>,
}

/// A template that leaves the list blank must not turn a narrow waiver into a whole one.
fn null_as_empty<'de, D: Deserializer<'de>>(list: D) -> Result<Option<Vec<String>>, D::Error> {
    Ok(Some(Option::deserialize(list)?.unwrap_or_default()))
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PolicyRef {
    /// The policy's kind. The default is ClusterWasmPolicy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// The policy's namespace, if it is a WasmPolicy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The policy's name.
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WorkloadRef {
    /// The object's kind, such as DaemonSet. By default, any kind matches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// The object's namespace, or the empty string for a cluster-scoped object. It is required, because anyone could
    /// use the same name in another namespace.
    pub namespace: String,
    /// The object's name or generateName. `agent*` covers a workload and its Pods.
    pub name: String,
}

/// The state of the waiver.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WaiverStatus {
    /// `Ready` is true while the waiver is in force.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The reason of the latest Event about the waiver's end, and that end. It keeps the Event from being repeated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_event: Option<String>,
}
