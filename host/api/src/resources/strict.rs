//! Makes a misspelt field an error for every client.
//!
//! The API server drops a field that a schema lacks, unless the client asks for strict validation. A policy would then
//! match more than its author wrote. So the schemas keep such fields, and the guard refuses them.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
};
use kube::CustomResourceExt;
use serde_json::Value;

use super::{ClusterWasmPolicy, ClusterWasmTemplate, InvalidSpec, PolicyWaiver, WasmPolicy, WasmTemplate};
use crate::schema::{conform_resource, schema_of};

pub(super) fn crd<K: CustomResourceExt>() -> CustomResourceDefinition {
    let mut crd = K::crd();
    for version in &mut crd.spec.versions {
        if let Some(root) = version.schema.as_mut().and_then(|schema| schema.open_api_v3_schema.as_mut()) {
            keep_unknown_fields(root);
        }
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
