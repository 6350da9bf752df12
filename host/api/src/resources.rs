//! The kinds of `witgate.dev/v1alpha1`. Doc comments here become the CRDs' field descriptions.

mod cel;
mod common;
mod decision;
mod inventory;
mod matching;
mod module;
mod oci;
mod policy;
mod strict;
mod template;
mod waiver;

pub use cel::*;
pub use decision::*;
pub use inventory::*;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
pub use matching::{KindSelector, Match, Operation, Provenance, Scope};
pub use module::*;
pub use oci::OciSource;
pub use policy::*;
pub use strict::{fields_unknown_to, keep_unknown_fields, unknown_fields};
pub use template::*;
pub use waiver::*;
pub use witgate_semantics::InvalidSpec;

/// The kind of each of [`crds`].
pub const KINDS: [&str; 11] = [
    "WasmPolicy",
    "ClusterWasmPolicy",
    "WasmTemplate",
    "ClusterWasmTemplate",
    "WasmModule",
    "ClusterWasmModule",
    "WasmModuleChunk",
    "ClusterWasmModuleChunk",
    "ObjectInventory",
    "PolicyWaiver",
    "DecisionQuery",
];

/// The definitions that the chart installs.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![
        strict::crd::<WasmPolicy>(),
        strict::crd::<ClusterWasmPolicy>(),
        strict::crd::<WasmTemplate>(),
        strict::crd::<ClusterWasmTemplate>(),
        WasmModule::crd(),
        ClusterWasmModule::crd(),
        WasmModuleChunk::crd(),
        ClusterWasmModuleChunk::crd(),
        ObjectInventory::crd(),
        strict::crd::<PolicyWaiver>(),
        DecisionQuery::crd(),
    ]
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_list_of_kinds_is_that_of_the_definitions() {
        assert_eq!(super::crds().iter().map(|crd| &crd.spec.names.kind).collect::<Vec<_>>(), super::KINDS);
    }
}
