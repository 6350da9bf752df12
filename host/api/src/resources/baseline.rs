//! The violations that a namespace's workloads had when policies began to deny.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One namespace's workloads, for the cluster's policies or for the namespace's own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "witgate.dev", version = "v1alpha1", kind = "ViolationBaseline")]
#[kube(doc = "Lists the violations that a namespace's workloads may keep. Only the controller writes it.")]
#[serde(rename_all = "camelCase")]
pub struct ViolationBaselineSpec {
    /// The UID of the namespace.
    pub namespace_uid: String,
    /// By the policy's kind and name.
    #[serde(default)]
    pub policies: BTreeMap<String, PolicyBaseline>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PolicyBaseline {
    /// The policy's UID.
    pub uid: String,
    /// A hash of the code, parameters and match that gave the violations.
    pub revision: String,
    /// Whether the policy denies in the namespace. No workload is added from then on.
    pub denies: bool,
    /// The workloads that have violations, by UID.
    pub workloads: BTreeMap<String, WorkloadBaseline>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct WorkloadBaseline {
    /// The workload's kind and name, for people to read.
    pub name: String,
    /// A hash of each violation that follows from the workload's spec.
    pub of_spec: Vec<String>,
    /// A hash of each further violation of its Pods, such as that of an injected container.
    pub of_pods: Vec<String>,
    /// A hash of each further violation of its earlier specs, until the rollout that replaces them has ended.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub of_earlier: Vec<String>,
    /// A hash of its latest spec that had no other violation.
    pub spec: String,
    /// Whether the policy has changed since it saw that spec. If the workload returns to it, it is checked again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_outdated: bool,
    /// A hash of the Pod template of each of its own ReplicaSets or Jobs.
    pub templates: Vec<String>,
}

impl WorkloadBaseline {
    /// The hashes of all that its new Pods may keep.
    pub fn violations(&self) -> impl Iterator<Item = &String> {
        self.of_spec.iter().chain(&self.of_pods).chain(&self.of_earlier)
    }
}

impl ViolationBaseline {
    /// No namespace has a dot in its name.
    pub fn name_for(namespace: &str, of_tenant: bool) -> String {
        format!("{namespace}.{}", if of_tenant { "tenant" } else { "cluster" })
    }
}
