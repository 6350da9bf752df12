//! An object's normal form: what must stay as the server last answered it.
//!
//! It follows from the live object alone, so a watch keeps a digest of each object and never the object.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use witgate_api::{
    model::{FieldPath, Segment},
    resources::Ownership,
};
use witgate_semantics::kubernetes::text;

use crate::{Desired, Digest, Digester, ObjectKey, desired::is_aggregated, fields};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Form {
    /// Covers the fields that we own, and their values.
    #[serde(rename = "own")]
    pub(crate) owned: Digest,
    /// For a strict kind, covers all fields but `metadata` and `status`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) whole: Option<Digest>,
}

/// What is known of a live object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Observed {
    pub(crate) uid: String,
    pub(crate) form: Form,
    pub(crate) authorship: Authorship,
}

/// What an object's `managedFields` say of who made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Authorship {
    /// Only witgate has written it, and not since the second of its creation.
    AsCreated,
    /// Only witgate holds fields of it.
    Sole,
    Shared,
}

impl Authorship {
    pub(crate) fn of(live: &Value) -> Self {
        let is_sole = fields::entries(live).all(|entry| !entry.is_main() || entry.manager() == crate::MANAGER);
        match fields::ours(live).filter(|_| is_sole) {
            Some(entry) if entry.time() <= text(&live["metadata"]["creationTimestamp"]) => Self::AsCreated,
            Some(_) => Self::Sole,
            None => Self::Shared,
        }
    }
}

impl Observed {
    pub(crate) fn of(key: &ObjectKey, live: &Value, digester: &Digester) -> Self {
        // Some aggregated APIs keep no `managedFields`.
        let unmanaged = || json!([content(key, live), live["metadata"]["labels"], live["metadata"]["annotations"]]);
        let owned = fields::ours(live).map_or_else(unmanaged, |entry| entry.with_values(live));
        let owned = digester.digest(if fields::is_copied_over(live) { json!([owned]) } else { owned });
        let whole = is_strict(key).then(|| digester.digest(content(key, live)));
        let uid = text(&live["metadata"]["uid"]).to_owned();
        Self { uid, form: Form { owned, whole }, authorship: Authorship::of(live) }
    }

    /// For an object of which only some fields are ours. Any change may have touched them, so `owned` covers all but
    /// the status, and `whole` covers the status.
    pub(crate) fn of_any_fields(live: &Value, digester: &Digester) -> Self {
        let mut content = live.as_object().cloned().unwrap_or_default();
        content.retain(|field, _| !["apiVersion", "kind"].contains(&field.as_str()));
        if let Some(Value::Object(metadata)) = content.get_mut("metadata") {
            metadata.retain(|field, _| !["resourceVersion", "managedFields"].contains(&field.as_str()));
        }
        let whole = Some(digester.digest(content.remove("status").unwrap_or_default()));
        let form = Form { owned: digester.digest(content.into()), whole };
        Self { uid: text(&live["metadata"]["uid"]).to_owned(), form, authorship: Authorship::Shared }
    }

    /// Leaves out the status, unless `desired` sets it.
    pub(crate) fn seen_by(mut self, desired: &Desired) -> Self {
        if desired.ownership == Ownership::Fields && !desired.has_status {
            self.form.whole = None;
        }
        self
    }
}

/// Whether adding a field can weaken an object of this kind, though none of our fields is touched.
pub(crate) fn is_strict(key: &ObjectKey) -> bool {
    matches!(
        (key.group.as_str(), key.kind.as_str()),
        ("", "ResourceQuota" | "LimitRange")
            | ("networking.k8s.io", "NetworkPolicy")
            | ("rbac.authorization.k8s.io", _)
    )
}

fn content(key: &ObjectKey, object: &Value) -> Value {
    let Some(object) = object.as_object() else { return Value::Null };
    let counts = |field: &str| match field {
        "apiVersion" | "kind" | "metadata" | "status" => false,
        "rules" => !is_aggregated(key, object),
        _ => true,
    };
    let mut content: Map<_, _> =
        object.iter().filter(|(field, _)| counts(field)).map(|(field, value)| (field.clone(), value.clone())).collect();
    // One more limit only makes a quota tighter.
    if let Some(Value::Object(spec)) = content.get_mut("spec").filter(|_| key.is("", "ResourceQuota")) {
        spec.remove("hard");
    }
    content.into()
}

/// The fields of a strict kind that `live` has and `body` lacks. Defaults are among them, and come back by themselves.
pub(crate) fn additions(key: &ObjectKey, live: &Value, body: &Value, left_alone: &[FieldPath]) -> Vec<FieldPath> {
    let mut found = Vec::new();
    if is_strict(key) {
        let exempt = [left_alone, &fields::our_paths(live)].concat();
        extra_keys(&content(key, live), body, &FieldPath::default(), &exempt, &mut found);
    }
    found
}

fn extra_keys(live: &Value, body: &Value, at: &FieldPath, exempt: &[FieldPath], found: &mut Vec<FieldPath>) {
    for (key, value) in live.as_object().into_iter().flatten() {
        let path = at.join(Segment::Key(key.clone()));
        if exempt.contains(&path) {
            continue;
        }
        if body.get(key).is_some() || exempt.iter().any(|exempt| path.contains(exempt)) {
            extra_keys(value, &body[key], &path, exempt, found);
        } else {
            found.push(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quota(spec: Value) -> Value {
        let applied = json!({"f:spec": {"f:hard": {"f:cpu": {}}}});
        let metadata = json!({"managedFields": [{"manager": "witgate", "operation": "Apply", "fieldsV1": applied}]});
        json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": spec})
    }

    fn form(live: &Value) -> Form {
        Observed::of(&ObjectKey::of(live), live, &Digester::default()).form
    }

    #[test]
    fn status_and_the_metadata_of_others_are_no_part_of_the_form() {
        let mut live = quota(json!({"hard": {"cpu": "1"}}));
        let before = form(&live);
        live["status"] = json!({"used": {"cpu": "1"}});
        live["metadata"]["annotations"] = json!({"stamp": "now"});
        assert_eq!(form(&live), before);
        live["spec"]["hard"]["cpu"] = json!("2");
        assert_ne!(form(&live), before);
    }

    #[test]
    fn a_scope_weakens_a_quota_and_one_more_limit_does_not() {
        let body = quota(json!({"hard": {"cpu": "1"}}));
        let added = |live: &Value| additions(&ObjectKey::of(live), live, &body, &[]);
        let tighter = quota(json!({"hard": {"cpu": "1", "pods": "3"}}));
        assert_eq!((form(&tighter), added(&tighter)), (form(&body), vec![]));
        let scoped = quota(json!({"hard": {"cpu": "1"}, "scopeSelector": {"matchExpressions": []}}));
        assert_ne!(form(&scoped), form(&body));
        assert_eq!(added(&scoped), [FieldPath::keys(&["spec", "scopeSelector"])]);
    }
}
