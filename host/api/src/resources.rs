//! The kinds of `witgate.dev/v1alpha1`. Doc comments here become the CRDs' field descriptions.

mod common;
mod matching;
mod module;
mod policy;
mod strict;
mod template;
mod waiver;

pub use common::OciSource;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
pub use matching::{KindSelector, Match, Operation, Provenance, Scope};
pub use module::*;
pub use policy::*;
pub use strict::{fields_unknown_to, keep_unknown_fields, unknown_fields};
pub use template::*;
pub use waiver::*;
pub use witgate_semantics::InvalidSpec;

use crate::{
    columns::{Column, age, column, ready, reason, wide},
    format::{Kind, Role},
};

const fn kind(name: &'static str, plural: &'static str, role: Role) -> Kind {
    Kind { group: crate::GROUP, name, plural, versions: &["v1alpha1"], recommended: "v1alpha1", role }
}

/// The kind of each of [`crds`].
pub static KINDS: [Kind; 11] = [
    kind("WasmPolicy", "wasmpolicies", Role::Policy),
    kind("ClusterWasmPolicy", "clusterwasmpolicies", Role::Policy),
    kind("WasmTemplate", "wasmtemplates", Role::Template),
    kind("ClusterWasmTemplate", "clusterwasmtemplates", Role::Template),
    kind("WasmModule", "wasmmodules", Role::Support),
    kind("ClusterWasmModule", "clusterwasmmodules", Role::Support),
    kind("WasmModuleChunk", "wasmmodulechunks", Role::Support),
    kind("ClusterWasmModuleChunk", "clusterwasmmodulechunks", Role::Support),
    kind("ObjectInventory", "objectinventories", Role::Support),
    kind("PolicyWaiver", "policywaivers", Role::Support),
    kind("DecisionQuery", "decisionqueries", Role::Support),
];

/// The definitions that the chart installs.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let action = column("Action", "string", ".spec.action");
    let active_digest = wide(column("Digest", "string", ".status.active.digest"));
    let policy = [action, ready(), reason(), active_digest, age()];
    let subjects = column("Subjects", "integer", ".status.subjects");
    let template = [ready(), reason(), subjects, column("Objects", "integer", ".status.objects"), age()];
    let size = column("Size", "integer", ".spec.revisions[0].size");
    let digest = wide(column("Digest", "string", ".spec.revisions[0].digest"));
    let module = [column("World", "string", ".status.world"), size, ready(), reason(), digest, age()];
    let inventory = [column("Owner", "string", ".spec.owner"), column("Page", "integer", ".spec.page"), age()];
    let waiver = [column("Expires", "string", ".spec.expires"), ready(), reason(), age()];
    vec![
        with_columns(strict::crd::<WasmPolicy>(), &policy),
        with_columns(strict::crd::<ClusterWasmPolicy>(), &policy),
        with_columns(strict::crd::<WasmTemplate>(), &template),
        with_columns(strict::crd::<ClusterWasmTemplate>(), &template),
        with_columns(WasmModule::crd(), &module),
        with_columns(ClusterWasmModule::crd(), &module),
        WasmModuleChunk::crd(),
        ClusterWasmModuleChunk::crd(),
        with_columns(ObjectInventory::crd(), &inventory),
        with_columns(strict::crd::<PolicyWaiver>(), &waiver),
        DecisionQuery::crd(),
    ]
}

fn with_columns(mut crd: CustomResourceDefinition, columns: &[Column]) -> CustomResourceDefinition {
    crd.spec.versions[0].additional_printer_columns = Some(columns.to_vec());
    crd
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_list_of_kinds_is_that_of_the_definitions() {
        assert_eq!(
            super::crds().iter().map(|crd| &crd.spec.names.kind).collect::<Vec<_>>(),
            super::KINDS.each_ref().map(|kind| kind.name)
        );
    }
}
