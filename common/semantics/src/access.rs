//! A policy's question about someone's rights, which travels as a lookup and is answered by an access review.
//!
//! A guest says what is to be checked, and at most names a ServiceAccount. The user always comes from the request.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Found, names, request::UserInfo};

/// A guest checks access with a query of this apiVersion and kind, with a [`Check`] as JSON in place of a selector.
pub const API_VERSION: &str = "authorization.k8s.io/v1";
pub const KIND: &str = "SubjectAccessReview";
/// The kind that is confined to one namespace.
pub const LOCAL_KIND: &str = "LocalSubjectAccessReview";

pub const NO_USER: &str = "there is no user whose rights could be checked, as in an audit or for a plain file";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Check {
    /// The namespace and name of a ServiceAccount to ask about, in place of the user.
    pub service_account: Option<(String, String)>,
    pub attributes: Attributes,
}

/// What someone wants to do. It has either a `path` or a `resource`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Attributes {
    pub verb: String,
    pub path: String,
    pub group: String,
    pub resource: String,
    pub subresource: String,
    pub namespace: String,
    pub name: String,
    pub field_selector: String,
    pub label_selector: String,
}

/// A check that has been accepted, with whom it is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AccessReview {
    user: UserInfo,
    attributes: Attributes,
    /// The check as the guest wrote it.
    pub(crate) asked: String,
}

/// The one object in the answer to a check. The fields are those of a review's status.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Decision {
    pub allowed: bool,
    #[serde(default)]
    pub reason: String,
    #[serde(default)]
    pub evaluation_error: String,
}

impl AccessReview {
    /// A tenant may ask only what a LocalSubjectAccessReview in its namespace can say.
    pub(crate) fn new(asked: &str, requester: &UserInfo, tenant: Option<&str>) -> Result<Self, String> {
        let Check { service_account, attributes } =
            serde_json::from_str(asked).map_err(|_| "the check of access is malformed")?;
        if attributes.path.is_empty() == attributes.resource.is_empty() {
            return Err("a check of access takes either a resource or a path".to_owned());
        }
        if let Some(tenant) = tenant.filter(|tenant| *tenant != attributes.namespace || !attributes.path.is_empty()) {
            return Err(format!("it may check only rights to resources in its own namespace {tenant}"));
        }
        let user = match service_account {
            Some((namespace, name)) if names::is_label(&namespace) && names::is_subdomain(&name) => UserInfo {
                username: format!("system:serviceaccount:{namespace}:{name}"),
                groups: vec!["system:serviceaccounts".to_owned(), format!("system:serviceaccounts:{namespace}")],
                ..UserInfo::default()
            },
            Some(_) => return Err("the check of access names no valid ServiceAccount".to_owned()),
            None if requester.username.is_empty() => return Err(NO_USER.to_owned()),
            None => requester.clone(),
        };
        Ok(Self { user, attributes, asked: asked.to_owned() })
    }

    /// The spec of the review that asks the API server.
    pub fn spec(&self) -> Value {
        let UserInfo { username, uid, groups, extra } = &self.user;
        let (field, attributes) = self.attributes.in_spec();
        json!({"user": username, "uid": uid, "groups": groups, "extra": extra, field: attributes})
    }

    /// The status of the last of `reviews` that asks the same. Files have no authorizer, so nothing else can answer.
    pub(crate) fn find_among(&self, reviews: &[Value]) -> Result<Found, String> {
        let mut same = reviews.iter().rev().filter(|review| self.is_asked_by(&review["spec"]));
        same.find_map(Decision::of_review).map(Decision::into_objects).ok_or_else(|| {
            let (field, attributes) = self.attributes.in_spec();
            let spec = json!({"user": self.user.username, field: attributes});
            let review = json!({"apiVersion": API_VERSION, "kind": KIND, "spec": spec, "status": {"allowed": false}});
            format!("no {KIND} among the files answers that; add one with the right status, such as {review}")
        })
    }

    /// A spec may leave out the user or the groups. The user must be in each group that it lists.
    fn is_asked_by(&self, spec: &Value) -> bool {
        let user = spec["user"].as_str().unwrap_or_default();
        let groups = spec["groups"].as_array().map_or(&[][..], Vec::as_slice);
        let is_same_user = if user.is_empty() { !groups.is_empty() } else { user == self.user.username };
        let (field, wanted) = self.attributes.in_spec();
        let Some(given) = spec[field].as_object() else { return false };
        let given = given.iter().filter(|(name, value)| *name != "version" && !value.is_null() && **value != "");
        is_same_user
            && groups.iter().all(|group| self.user.groups.iter().any(|own| group == own))
            && wanted == given.map(|(name, value)| (name.clone(), value.clone())).collect::<Value>()
    }
}

impl Attributes {
    /// The field of a review's spec that holds them, and its value without the empty parts.
    fn in_spec(&self) -> (&'static str, Value) {
        let Self { verb, path, group, resource, subresource, namespace, name, field_selector, label_selector } = self;
        let all = [
            ("verb", verb),
            ("path", path),
            ("group", group),
            ("resource", resource),
            ("subresource", subresource),
            ("namespace", namespace),
            ("name", name),
            ("fieldSelector", field_selector),
            ("labelSelector", label_selector),
        ];
        let value =
            |key: &str, text| if key.ends_with("Selector") { json!({"rawSelector": text}) } else { json!(text) };
        let set = all.into_iter().filter(|(_, text)| !text.is_empty()).map(|(key, text)| (key, value(key, text)));
        (if path.is_empty() { "resourceAttributes" } else { "nonResourceAttributes" }, set.collect())
    }
}

impl Decision {
    /// None unless the review's status says whether the user is allowed.
    pub fn of_review(review: &Value) -> Option<Self> {
        let decision = Self::deserialize(&review["status"]).ok()?;
        // A review also notes each selector that it has ignored. To an admission policy that is no error.
        let is_note = |part: &&str| part.starts_with("spec.resourceAttributes.");
        let errors: Vec<_> = decision.evaluation_error.split("; ").filter(|part| !is_note(part)).collect();
        Some(Self { evaluation_error: errors.join("; "), ..decision })
    }

    pub fn into_objects(self) -> Found {
        Found::from_iter([json!(self).to_string()])
    }
}

/// The parts may come from the request's object, so they are escaped.
impl fmt::Display for AccessReview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Attributes { verb, path, group, resource, subresource, namespace, name, .. } = &self.attributes;
        write!(f, "whether {} may", self.user.username.escape_debug())?;
        let prefixes = [" ", " ", " ", ".", "/", " named ", " in namespace "];
        let parts = prefixes.into_iter().zip([verb, path, resource, group, subresource, name, namespace]);
        parts
            .filter(|(_, part)| !part.is_empty())
            .try_for_each(|(prefix, part)| write!(f, "{prefix}{}", part.escape_debug()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alice() -> UserInfo {
        UserInfo { username: "alice".to_owned(), groups: vec!["dev".to_owned()], ..UserInfo::default() }
    }

    #[test]
    fn a_guest_cannot_name_a_user_and_a_tenant_cannot_leave_its_namespace() {
        let review = |check: Value, user: &UserInfo| AccessReview::new(&check.to_string(), user, Some("a"));
        let own = json!({"verb": "get", "resource": "pods", "namespace": "a"});
        let accepted = review(json!({"attributes": own}), &alice()).unwrap();
        assert_eq!(accepted.to_string(), "whether alice may get pods in namespace a");
        assert_eq!(review(json!({"attributes": own}), &UserInfo::default()), Err(NO_USER.to_owned()));
        for (check, cause) in [
            (json!({"attributes": own, "user": "bob"}), "malformed"),
            (json!({"attributes": own, "serviceAccount": ["a", "b:c"]}), "no valid ServiceAccount"),
            (json!({"attributes": {"resource": "pods"}}), "own namespace a"),
            (json!({"attributes": {"resource": "pods", "namespace": "b"}}), "own namespace a"),
            (json!({"attributes": {"path": "/", "namespace": "a"}}), "own namespace a"),
            (json!({"attributes": {"path": "/", "resource": "pods", "namespace": "a"}}), "either"),
        ] {
            assert!(review(check.clone(), &alice()).unwrap_err().contains(cause), "{check}");
        }
    }

    #[test]
    fn only_a_review_of_the_same_user_and_attributes_answers() {
        let asked = json!({"attributes": {"verb": "get", "resource": "pods"}}).to_string();
        let review = AccessReview::new(&asked, &alice(), None).unwrap();
        let same = json!({"verb": "get", "resource": "pods", "group": "", "version": "v1"});
        let answers =
            |spec: Value, status: Value| review.find_among(&[json!({"spec": spec, "status": status})]).is_ok();
        for (spec, expected) in [
            (json!({"user": "alice", "resourceAttributes": same}), true),
            (json!({"groups": ["dev"], "resourceAttributes": same}), true),
            (json!({"user": "alice", "groups": ["ops"], "resourceAttributes": same}), false),
            (json!({"user": "bob", "resourceAttributes": same}), false),
            (json!({"resourceAttributes": same}), false),
            (json!({"user": "alice", "resourceAttributes": {"verb": "get", "resource": "pods", "name": "a"}}), false),
        ] {
            assert_eq!(answers(spec.clone(), json!({"allowed": true})), expected, "{spec}");
            assert!(!answers(spec, json!({})));
        }
    }
}
