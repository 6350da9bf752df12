//! The kinds of `witgate.dev/v1alpha1`. Doc comments here become the CRDs' field descriptions.

mod baseline;
mod common;
mod matching;
mod module;
mod policy;
mod reservation;
mod rollout;
mod template;
mod waiver;

pub use baseline::*;
pub use common::OciSource;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
};
use kube::CustomResourceExt;
pub use matching::{KindSelector, Match, Operation, Provenance, Scope};
pub use module::*;
pub use policy::*;
pub use reservation::*;
pub use rollout::*;
use serde_json::Value;
pub use template::*;
pub use waiver::*;
pub use witgate_semantics::InvalidSpec;

use crate::{
    columns::{Column, age, column, ready, reason, wide},
    format::{Kind, Role},
    schema::{conform_resource, schema_of},
};

const fn kind(name: &'static str, plural: &'static str, role: Role) -> Kind {
    Kind { group: crate::GROUP, name, plural, versions: &["v1alpha1"], recommended: "v1alpha1", role }
}

/// The kind of each of [`crds`].
pub static KINDS: [Kind; 13] = [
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
    kind("KeyReservation", "keyreservations", Role::Support),
    kind("ViolationBaseline", "violationbaselines", Role::Support),
];

/// The definitions that the chart installs.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let action = column("Action", "string", ".status.action");
    let active_digest = wide(column("Digest", "string", ".status.active.digest"));
    let count = |name: &str| column(name, "integer", &format!(".status.audit.{}", name.to_lowercase()));
    let policy =
        [action, ready(), reason(), count("Violations"), count("Errors"), wide(count("Waived")), active_digest, age()];
    let subjects = column("Subjects", "integer", ".status.subjects");
    let template = [ready(), reason(), subjects, column("Objects", "integer", ".status.objects"), age()];
    let size = column("Size", "integer", ".spec.revisions[0].size");
    let digest = wide(column("Digest", "string", ".spec.revisions[0].digest"));
    let module = [column("World", "string", ".status.world"), size, ready(), reason(), digest, age()];
    let inventory = [column("Owner", "string", ".spec.owner"), column("Page", "integer", ".spec.page"), age()];
    let waiver = [column("Expires", "string", ".spec.expires"), ready(), reason(), age()];
    vec![
        with_columns(strict(WasmPolicy::crd()), &policy),
        with_columns(strict(ClusterWasmPolicy::crd()), &policy),
        with_columns(strict(WasmTemplate::crd()), &template),
        with_columns(strict(ClusterWasmTemplate::crd()), &template),
        with_columns(WasmModule::crd(), &module),
        with_columns(ClusterWasmModule::crd(), &module),
        WasmModuleChunk::crd(),
        ClusterWasmModuleChunk::crd(),
        with_columns(ObjectInventory::crd(), &inventory),
        with_columns(strict(PolicyWaiver::crd()), &waiver),
        DecisionQuery::crd(),
        with_columns(KeyReservation::crd(), &[column("Policy", "string", ".spec.policy"), age()]),
        ViolationBaseline::crd(),
    ]
}

fn with_columns(mut crd: CustomResourceDefinition, columns: &[Column]) -> CustomResourceDefinition {
    crd.spec.versions[0].additional_printer_columns = Some(columns.to_vec());
    crd
}

/// Makes a misspelt field an error for every client.
///
/// The API server drops a field that a schema lacks, unless the client asks for strict validation. A policy would then
/// match more than its author wrote. So the schemas keep such fields, and the guard refuses them.
fn strict(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    if let Some(root) = crd.spec.versions[0].schema.as_mut().and_then(|schema| schema.open_api_v3_schema.as_mut()) {
        keep_unknown_fields(root);
    }
    crd
}

/// Makes the API server keep unknown fields at the top of an object and throughout its spec.
pub fn keep_unknown_fields(root: &mut JSONSchemaProps) {
    root.x_kubernetes_preserve_unknown_fields = Some(true);
    if let Some(spec) = root.properties.as_mut().and_then(|fields| fields.get_mut("spec")) {
        keep_unknown(spec);
    }
}

fn keep_unknown(schema: &mut JSONSchemaProps) {
    if let Some(fields) = &mut schema.properties {
        fields.values_mut().for_each(keep_unknown);
        schema.x_kubernetes_preserve_unknown_fields = Some(true);
    }
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        keep_unknown(item);
    }
}

/// The fields of a policy, template or waiver that its kind does not have.
pub fn unknown_fields(object: &Value) -> Vec<InvalidSpec> {
    let schema = match object["kind"].as_str() {
        Some("WasmPolicy") => schema_of::<WasmPolicy>(),
        Some("ClusterWasmPolicy") => schema_of::<ClusterWasmPolicy>(),
        Some("WasmTemplate") => schema_of::<WasmTemplate>(),
        Some("ClusterWasmTemplate") => schema_of::<ClusterWasmTemplate>(),
        Some("PolicyWaiver") => schema_of::<PolicyWaiver>(),
        _ => return Vec::new(),
    };
    fields_unknown_to(&schema, object)
}

/// The fields that `schema` lacks, outside the object's metadata and status.
pub fn fields_unknown_to(schema: &Value, object: &Value) -> Vec<InvalidSpec> {
    // A newer API server may know more of `metadata`.
    let written =
        object.as_object().into_iter().flatten().filter(|(name, _)| !["metadata", "status"].contains(&&***name));
    let faults = conform_resource(schema, &mut written.map(|(name, field)| (name.clone(), field.clone())).collect());
    faults.err().into_iter().flatten().filter(InvalidSpec::is_unknown_field).collect()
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
