//! The keys that requests hold until their objects are stored.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One policy's reservations.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "KeyReservation", plural = "keyreservations", namespaced)]
#[kube(doc = "Lists the keys that a policy has granted to requests under way. Only the controller writes it.")]
#[kube(derive = "PartialEq", derive = "Default")]
pub struct KeyReservationSpec {
    /// The policy, such as ClusterWasmPolicy/unique-ingress-hosts.
    pub policy: String,
    /// For each kind, the resource version that a replica must have seen before it may grant a key.
    #[serde(default)]
    pub versions: BTreeMap<String, String>,
    /// The requests whose objects are not known to be stored yet.
    #[serde(default)]
    pub requests: Vec<ReservingRequest>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ReservingRequest {
    /// A random text that tells this request from a repetition of it.
    pub id: String,
    /// The object's API group.
    pub group: String,
    /// The object's kind.
    pub kind: String,
    /// The object's namespace, or nothing.
    pub namespace: String,
    /// The object's name.
    pub name: String,
    /// The object's UID.
    pub uid: String,
    /// The version of the object that the request replaces. Empty for a creation.
    pub resource_version: String,
    /// For each claim, hashes of its key, its parent and its `sharedBy`.
    pub keys: Vec<String>,
}
