//! The CRDs that witgate installs where there are none. The operator can work with them too.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::JSONSchemaProps;
use serde_json::{Value, json};
use witgate_api::resources::keep_unknown_fields;

use super::{GROUP, Kind, VERSION};

fn selector(description: &str) -> Value {
    let text = json!({"type": "string"});
    let expression = json!({
        "type": "object",
        "required": ["key", "operator"],
        "properties": {"key": text, "operator": text, "values": {"type": "array", "items": text}},
    });
    json!({"type": "object", "description": description, "properties": {
        "matchLabels": {"type": "object", "additionalProperties": text},
        "matchExpressions": {"type": "array", "items": expression},
    }})
}

impl Kind {
    /// The CRD's own fields, without its type and name.
    pub fn definition(&self) -> Value {
        let ready = |name, field| {
            let path = format!(".status.conditions[?(@.type==\"Ready\")].{field}");
            json!({"name": name, "type": "string", "jsonPath": path})
        };
        let age = json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"});
        let mut schema: JSONSchemaProps = serde_json::from_value(self.schema()).expect("it is written below");
        keep_unknown_fields(&mut schema);
        json!({"spec": {
            "group": GROUP,
            "names": {"kind": self.row.name, "plural": self.row.plural, "singular": self.row.name.to_lowercase()},
            "scope": "Cluster",
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": schema},
                "additionalPrinterColumns": [ready("Ready", "status"), ready("Reason", "reason"), age],
            }],
        }})
    }

    pub(super) fn schema(&self) -> Value {
        let part = json!({"type": "object", "required": ["objectTemplate"], "properties": {
            "objectTemplate": {
                "type": "string",
                "description": "A Go template that prints an object, a list of objects, or nothing. Dot is the subject.",
            },
            "excludedPaths": {
                "type": "array",
                "items": {"type": "string"},
                "description": "Fields that are set at creation and then left to others, such as .spec.size. \
                                That always holds for .metadata and .spec.replicas.",
            },
        }});
        let mut fields = json!({
            "labelSelector": selector("Selects by the subject's labels. Without it, any match."),
            "annotationSelector": selector("Selects by the subject's annotations. Without it, any match."),
            "templates": {"type": "array", "items": part, "description": "What each subject gets."},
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
