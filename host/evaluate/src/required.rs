//! Which namespaces take no Pod, because a required template's objects have not been in place there yet.
//!
//! The lease holder records that on the Namespace, in a condition and an annotation. No creation can bring a condition
//! along, so a new namespace of an old name starts again. The annotation is for backups, which drop the status.

use jiff::Timestamp;
use serde_json::Value;
use witgate_api::resources::{InvalidSpec, REQUIRED_PREFIX, RequiredStatus};
use witgate_semantics::kubernetes::items;

use crate::{Lane, matching::Selection};

/// A required template, as far as admission needs it.
#[derive(Debug)]
pub struct Requirement {
    pub template: String,
    pub status: RequiredStatus,
    /// The reason for which the template may not be working at all.
    pub setback: Option<String>,
    /// The type of its condition on a Namespace, and the key of its annotation.
    key: String,
    selection: Selection,
}

impl Requirement {
    /// The lane whose mutating webhook entry holds the Pods.
    pub const LANE: Lane = Lane { tenant: false, fail_closed: true };

    pub fn new(template: &str, status: RequiredStatus, setback: Option<String>) -> Result<Self, InvalidSpec> {
        let selection = Selection::new(&status.for_each, Default::default())?;
        Ok(Self { template: template.to_owned(), key: Self::key_of(template), status, setback, selection })
    }

    pub fn key_of(template: &str) -> String {
        format!("{REQUIRED_PREFIX}{template}")
    }

    /// The Namespace's condition of this type, or null.
    pub fn condition<'a>(namespace: &'a Value, key: &str) -> &'a Value {
        items(&namespace["status"]["conditions"]).find(|condition| condition["type"] == key).unwrap_or(&Value::Null)
    }

    pub fn selects(&self, namespace: &Value) -> bool {
        self.selection.matches(namespace)
    }

    /// Whether the namespace takes no Pod.
    pub fn holds(&self, namespace: &Value) -> bool {
        self.would_hold(namespace) && self.selects(namespace)
    }

    /// Whether it would hold the namespace if it selected it. No write of a tenant's changes this.
    pub fn would_hold(&self, namespace: &Value) -> bool {
        let was_held = !namespace["metadata"]["annotations"][&self.key].is_null();
        Self::condition(namespace, &self.key)["status"] != "True" && (was_held || self.is_new(namespace))
    }

    fn is_new(&self, namespace: &Value) -> bool {
        let RequiredStatus { since, existing, .. } = &self.status;
        let is_listed = || existing.iter().any(|uid| namespace["metadata"]["uid"] == *uid);
        creation_of(namespace).is_none_or(|created| created > since.0 || (created == since.0 && !is_listed()))
    }

    /// Why the objects are not in place, if more is known than that they are on their way.
    pub fn failure(&self, namespace: &Value) -> Option<String> {
        let of_namespace = Self::condition(namespace, &self.key)["message"].as_str().map(str::to_owned);
        of_namespace.or_else(|| Some(format!("{}: see the template's status", self.setback.as_ref()?)))
    }
}

pub fn creation_of(object: &Value) -> Option<Timestamp> {
    object["metadata"]["creationTimestamp"].as_str()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_namespace_that_is_newer_or_was_held_before_is_held_and_only_until_its_condition_is_true() {
        let status = json!({"forEach": {}, "since": "2030-01-01T00:00:05Z", "existing": ["listed"]});
        let requirement = Requirement::new("quota", serde_json::from_value(status).unwrap(), None).unwrap();
        let namespace = |second: u8, uid| json!({"metadata": {"uid": uid, "creationTimestamp": format!("2030-01-01T00:00:0{second}Z")}});
        let cases = [(4, "a"), (5, "listed"), (5, "b"), (6, "c")];
        assert_eq!(cases.map(|(second, uid)| requirement.holds(&namespace(second, uid))), [false, false, true, true]);

        let mut restored = namespace(4, "a");
        restored["metadata"]["annotations"] = json!({"required.witgate.dev/quota": "held"});
        assert!(requirement.holds(&restored));
        restored["status"] = json!({"conditions": [{"type": "required.witgate.dev/quota", "status": "True"}]});
        assert!(!requirement.holds(&restored));
    }
}
