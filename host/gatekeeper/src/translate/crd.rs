//! The CRD that a ConstraintTemplate stands for.

use serde_json::{Value, json};
use witgate_api::columns::{self, Column};

use super::{ConstraintTemplate, matching};
use crate::{definitions::name_for, kinds::CONSTRAINTS};

impl ConstraintTemplate {
    /// The `metadata` and `spec` of the CRD of its Constraints.
    pub fn crd(&self) -> Value {
        let column = |name, type_, path, description: &str| Column {
            description: Some(description.to_owned()),
            ..columns::column(name, type_, path)
        };
        let columns = [
            column("enforcement-action", "string", ".spec.enforcementAction", "What a violation leads to"),
            column("total-violations", "integer", ".status.totalViolations", "Violations found by the last audit"),
        ];
        let mut crd = CONSTRAINTS.crd("Cluster", &columns, |_| self.schema.clone());
        crd["metadata"] = json!({"name": name_for(&self.name), "labels": self.labels});
        crd["metadata"]["labels"]["gatekeeper.sh/constraint"] = json!("yes");
        crd["spec"]["names"] = json!({
            "kind": self.kind,
            "listKind": format!("{}List", self.kind),
            "plural": self.name,
            "singular": self.name,
            "categories": ["constraint", "constraints"],
        });
        if !self.short_names.is_empty() {
            crd["spec"]["names"]["shortNames"] = json!(self.short_names);
        }
        crd
    }
}

/// The schema of a whole Constraint.
pub(super) fn schema(parameters: Option<Value>) -> Value {
    let points = list(object(json!({"name": string()})));
    let mut spec = json!({
        "match": matching::schema(),
        "enforcementAction": {"type": "string", "default": "deny"},
        "scopedEnforcementActions": list(object(json!({"action": string(), "enforcementPoints": points}))),
    });
    if let Some(parameters) = parameters {
        spec["parameters"] = parameters;
    }
    object(json!({
        "metadata": object(json!({"name": {"type": "string", "maxLength": 63}})),
        "spec": object(spec),
        "status": {"x-kubernetes-preserve-unknown-fields": true},
    }))
}

pub(super) fn string() -> Value {
    json!({"type": "string"})
}

pub(super) fn list(items: Value) -> Value {
    json!({"type": "array", "items": items})
}

pub(super) fn object(properties: Value) -> Value {
    json!({"type": "object", "properties": properties})
}
