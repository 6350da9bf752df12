//! The CRD that a ConstraintTemplate stands for.

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceColumnDefinition, CustomResourceDefinition, CustomResourceDefinitionNames,
        CustomResourceDefinitionSpec, CustomResourceDefinitionVersion, CustomResourceSubresourceStatus,
        CustomResourceSubresources, CustomResourceValidation, JSON, JSONSchemaProps, JSONSchemaPropsOrArray,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde_json::json;

use crate::translate::{CONSTRAINTS_GROUP, ConstraintTemplate, matching};

/// The stored version comes first.
pub(crate) const VERSIONS: [&str; 2] = ["v1beta1", "v1alpha1"];

pub(crate) fn definition(template: &ConstraintTemplate) -> CustomResourceDefinition {
    let column = |name: &str, path: &str, type_: &str, description: &str| CustomResourceColumnDefinition {
        name: name.to_owned(),
        json_path: path.to_owned(),
        type_: type_.to_owned(),
        description: Some(description.to_owned()),
        ..Default::default()
    };
    let version = |name: &str| CustomResourceDefinitionVersion {
        name: name.to_owned(),
        served: true,
        storage: name == VERSIONS[0],
        schema: Some(CustomResourceValidation { open_api_v3_schema: Some(schema(template.parameters.as_ref())) }),
        subresources: Some(CustomResourceSubresources {
            status: Some(CustomResourceSubresourceStatus(json!({}))),
            scale: None,
        }),
        additional_printer_columns: Some(vec![
            column("enforcement-action", ".spec.enforcementAction", "string", "What a violation leads to"),
            column("total-violations", ".status.totalViolations", "integer", "Violations found by the last audit"),
        ]),
        ..Default::default()
    };
    let mut labels = template.labels.clone();
    labels.insert("gatekeeper.sh/constraint".to_owned(), "yes".to_owned());
    CustomResourceDefinition {
        metadata: ObjectMeta {
            name: Some(format!("{}.{CONSTRAINTS_GROUP}", template.name)),
            labels: Some(labels),
            ..Default::default()
        },
        spec: CustomResourceDefinitionSpec {
            group: CONSTRAINTS_GROUP.to_owned(),
            names: CustomResourceDefinitionNames {
                kind: template.kind.clone(),
                list_kind: Some(format!("{}List", template.kind)),
                plural: template.name.clone(),
                singular: Some(template.name.clone()),
                short_names: Some(template.short_names.clone()).filter(|names| !names.is_empty()),
                categories: Some(vec!["constraint".to_owned(), "constraints".to_owned()]),
            },
            scope: "Cluster".to_owned(),
            versions: VERSIONS.map(version).into(),
            ..Default::default()
        },
        status: None,
    }
}

/// The schema of a whole Constraint.
pub(crate) fn schema(parameters: Option<&JSONSchemaProps>) -> JSONSchemaProps {
    let points = list(object([("name", string())]));
    let spec = [
        ("match", matching::schema()),
        ("enforcementAction", JSONSchemaProps { default: Some(JSON("deny".into())), ..string() }),
        ("scopedEnforcementActions", list(object([("action", string()), ("enforcementPoints", points)]))),
    ];
    object([
        ("metadata", object([("name", JSONSchemaProps { max_length: Some(63), ..string() })])),
        ("spec", object(spec.into_iter().chain(parameters.map(|schema| ("parameters", schema.clone()))))),
        ("status", JSONSchemaProps { x_kubernetes_preserve_unknown_fields: Some(true), ..Default::default() }),
    ])
}

fn typed(name: &str) -> JSONSchemaProps {
    JSONSchemaProps { type_: Some(name.to_owned()), ..Default::default() }
}

pub(crate) fn string() -> JSONSchemaProps {
    typed("string")
}

pub(crate) fn list(items: JSONSchemaProps) -> JSONSchemaProps {
    JSONSchemaProps { items: Some(JSONSchemaPropsOrArray::Schema(items.into())), ..typed("array") }
}

pub(crate) fn object<'a>(fields: impl IntoIterator<Item = (&'a str, JSONSchemaProps)>) -> JSONSchemaProps {
    let properties = fields.into_iter().map(|(name, schema)| (name.to_owned(), schema)).collect();
    JSONSchemaProps { properties: Some(properties), ..typed("object") }
}
