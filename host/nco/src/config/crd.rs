//! The CRDs that witgate installs where there are none. The operator can work with them too.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::JSONSchemaProps;
use serde_json::{Value, json};
use witgate_api::{columns, resources::keep_unknown_fields, schema::label_selector_schema};

use super::Kind;

fn selector(description: &str) -> Value {
    let mut schema = label_selector_schema();
    schema["description"] = json!(description);
    schema
}

impl Kind {
    /// The kind's CRD, without its type and metadata.
    pub(crate) fn definition(&self) -> Value {
        let mut schema: JSONSchemaProps = serde_json::from_value(self.schema()).expect("it is written below");
        keep_unknown_fields(&mut schema);
        self.row.crd("Cluster", &[columns::ready(), columns::reason(), columns::age()], |_| json!(schema))
    }

    pub(super) fn schema(&self) -> Value {
        let part = json!({"type": "object", "required": ["objectTemplate"], "properties": {
            "objectTemplate": {
                "type": "string",
                "description": "A Go template that prints an object, a list of objects, or nothing. It reads the \
                                subject as `.`.",
            },
            "excludedPaths": {
                "type": "array",
                "items": {"type": "string"},
                "description": "Fields that are set at creation and not repaired afterwards, such as .spec.size. \
                                That always holds for .metadata and .spec.replicas.",
            },
        }});
        let mut fields = json!({
            "labelSelector": selector("Selects by the subject's labels. By default, all match."),
            "annotationSelector": selector("Selects by the subject's annotations. By default, all match."),
            "templates": {"type": "array", "items": part, "description": "The objects to generate for each subject."},
        });
        if self.needs_identity() {
            fields["identityExtraFieldSelector"] =
                selector("Selects by the extra fields of one of the User's Identities.");
            fields["providerName"] = json!({"type": "string", "description": "The provider of that same Identity."});
        }
        json!({
            "type": "object",
            "description": format!("Keeps generated objects in place for each {} that it selects.", self.subject),
            "properties": {
                "spec": {"type": "object", "description": "The subjects, and their objects.", "properties": fields},
                "status": {
                    "type": "object",
                    "description": "The conditions Ready, and ReconcileSuccess or ReconcileError.",
                    "x-kubernetes-preserve-unknown-fields": true,
                },
            },
        })
    }
}
