//! The fields of a config that its kind does not have. Without its selector, a config selects everything.
//!
//! witgate's CRDs keep such a field. The operator's drop it, as witgate's did at first, and then it shows only in the
//! copy that `kubectl apply` leaves in an annotation.

use serde_json::Value;
use witgate_api::{
    format::misspelling_of,
    resources::{InvalidSpec, fields_unknown_to},
};

use super::{Faults, Kind, Spec};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const SELECTING: [&str; 4] = ["labelSelector", "annotationSelector", "identityExtraFieldSelector", "providerName"];

impl Kind {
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
