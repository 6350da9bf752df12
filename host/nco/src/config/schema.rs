//! A kind's schema, and the fields of a config that it lacks. Without its selector, a config selects everything.
//!
//! witgate's CRDs keep such a field. The operator's drop it, as witgate's did at first, and then it shows only in the
//! copy that `kubectl apply` leaves in an annotation.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::JSONSchemaProps;
use serde_json::{Value, json};
use witgate_api::{
    columns,
    format::misspelling_of,
    resources::{InvalidSpec, fields_unknown_to, keep_unknown_fields},
    schema::label_selector_schema,
};

use super::{Faults, Kind, Spec};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const SELECTING: [&str; 4] = ["labelSelector", "annotationSelector", "identityExtraFieldSelector", "providerName"];

fn selector(description: &str) -> Value {
    let mut schema = label_selector_schema();
    schema["description"] = json!(description);
    schema
}

impl Kind {
    /// The CRD that witgate installs where there is none, without its type and metadata. It suits the operator too.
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

    /// The unknown fields that the object itself has.
    pub(crate) fn kept_unknown_fields(&self, config: &Value) -> Faults {
        fields_unknown_to(&self.schema(), config)
    }

    /// The unknown fields that its author wrote, whether or not the API server has kept them.
    pub(crate) fn unknown_fields(&self, config: &Value) -> Faults {
        let mut found = self.kept_unknown_fields(config);
        for dropped in self.dropped_fields(config).unwrap_or_default() {
            if found.iter().all(|kept| kept.field != dropped.field) {
                let problem = format!("{} (it is in the file that was last applied)", dropped.problem);
                found.push(InvalidSpec::new(dropped.field, problem));
            }
        }
        found
    }

    /// Refuses a stored config that selects more than its author meant.
    pub(crate) fn check_selection(&self, config: &Value) -> Result<(), InvalidSpec> {
        self.unknown_fields(config).into_iter().find(|fault| was_to_select(&fault.field)).map_or(Ok(()), Err)
    }

    /// The annotation says nothing of a part of the spec that was changed by other means since.
    fn dropped_fields(&self, config: &Value) -> Option<Faults> {
        let applied: Value = config["metadata"]["annotations"][LAST_APPLIED].as_str()?.parse().ok()?;
        let mut then = Spec::read(&applied["spec"]).ok()?;
        let mut now = Spec::read(&config["spec"]).ok()?;
        let same_templates = std::mem::take(&mut then.templates) == std::mem::take(&mut now.templates);
        let mut faults = self.kept_unknown_fields(&applied);
        faults.retain(|fault| if was_to_select(&fault.field) { then == now } else { same_templates });
        Some(faults)
    }
}

fn was_to_select(field: &str) -> bool {
    let path = field.to_lowercase();
    let name = field.rsplit('.').next().unwrap_or(field);
    ["select", "provider", "match"].iter().any(|word| path.contains(word)) || misspelling_of(name, &SELECTING).is_some()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::KINDS, *};

    fn refused(applied: Value, stored: Value) -> Option<String> {
        let annotations = json!({LAST_APPLIED: json!({"spec": applied}).to_string()});
        let config = json!({"metadata": {"annotations": annotations}, "spec": stored});
        KINDS[0].check_selection(&config).err().map(|fault| fault.field)
    }

    #[test]
    fn a_dropped_selector_counts_until_the_selection_is_changed_by_other_means() {
        let team = json!({"matchLabels": {"team": "a"}});
        for name in ["labelSelecter", "labelSlector", "selector"] {
            assert_eq!(refused(json!({name: team}), json!({"labelSelector": {}})), Some(format!("spec.{name}")));
            assert_eq!(refused(json!({name: team}), json!({"labelSelector": team})), None);
        }
        let inner = json!({"labelSelector": {"labels": {"team": "a"}}});
        assert_eq!(refused(inner, json!({"labelSelector": {}})).unwrap(), "spec.labelSelector.labels");
        assert_eq!(refused(json!({"description": "all"}), json!({})), None);
    }
}
