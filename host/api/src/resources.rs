//! The kinds of `witgate.dev/v1alpha1`. Doc comments here become the CRDs' field descriptions.

mod cel;
mod common;
mod decision;
mod inventory;
mod matching;
mod module;
mod oci;
mod policy;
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
pub use template::*;
pub use waiver::*;
pub use witgate_semantics::InvalidSpec;

/// The definitions that the chart installs.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![
        WasmPolicy::crd(),
        ClusterWasmPolicy::crd(),
        WasmTemplate::crd(),
        ClusterWasmTemplate::crd(),
        WasmModule::crd(),
        ClusterWasmModule::crd(),
        WasmModuleChunk::crd(),
        ClusterWasmModuleChunk::crd(),
        ObjectInventory::crd(),
        PolicyWaiver::crd(),
        DecisionQuery::crd(),
    ]
}
