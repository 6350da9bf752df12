mod derived;
mod object;
mod request;

use std::sync::Arc;

pub(crate) use object::Object;
use request::parse_object;
use serde_json::Value;
use witgate_api::{
    model::{ObjectType, Origin},
    resources::{Operation, Provenance},
};
use witgate_semantics::request::{Envelope, Kind, Resource};

use crate::controllers::Workloads;

/// One thing to judge: an admission request, or an object on its own.
///
/// The objects stay as the JSON text that came in. The host reads only what matching needs.
#[derive(Clone, Debug)]
pub struct Review {
    envelope: Arc<Envelope>,
    /// None for an object on its own.
    operation: Option<Operation>,
    pub(crate) object: Option<Arc<Object>>,
    pub(crate) old_object: Option<Arc<Object>>,
    pub(crate) namespace_object: Option<Arc<Value>>,
    pub(crate) provenance: Provenance,
    /// The submitted review that this one was expanded from.
    root: Option<Arc<Review>>,
    /// Known only where a waiver may depend on them.
    pub(crate) workloads: Option<Arc<Workloads>>,
    /// Where the workload keeps its replicas, if this stands for a request to `scale`.
    replicas_path: Option<Arc<str>>,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidReview {
    #[error("{part}: {cause}")]
    Json { part: &'static str, cause: serde_json::Error },
    #[error("{0} must be an object")]
    NotAnObject(&'static str),
    #[error("a DELETE request needs oldObject")]
    NoOldObject,
    #[error("the request has neither object nor oldObject")]
    NoObject,
}

impl Review {
    /// From the JSON of an AdmissionRequest.
    pub fn from_request(json: &str) -> Result<Self, InvalidReview> {
        Self::of_request(parse_object("request", json)?)
    }

    fn of_request(mut envelope: Envelope) -> Result<Self, InvalidReview> {
        let (operation, object, old_object) =
            (envelope.operation.take(), envelope.object.take(), envelope.old_object.take());
        let old_object = old_object.map(|raw| Object::parse("oldObject", raw.into(), &envelope.kind)).transpose()?;
        let object = match operation {
            Some(Operation::Delete) => Some(old_object.clone().ok_or(InvalidReview::NoOldObject)?),
            _ => object.map(|raw| Object::parse("object", raw.into(), &envelope.kind)).transpose()?,
        };
        if object.is_none() && old_object.is_none() {
            return Err(InvalidReview::NoObject);
        }
        envelope.settle_namespace();
        let provenance = Provenance::Original;
        Ok(Self {
            envelope: Arc::new(envelope),
            operation,
            object,
            old_object,
            namespace_object: None,
            provenance,
            root: None,
            workloads: None,
            replicas_path: None,
        })
    }

    /// From an object outside any request, as in a file or an audit.
    pub fn from_object(object: &Value) -> Result<Self, InvalidReview> {
        Self::from_json(&json_of(object))
    }

    /// As [`Self::from_object`], from its text.
    pub fn from_json(object: &str) -> Result<Self, InvalidReview> {
        let object = Object::parse("object", object.into(), &Kind::default())?;
        let envelope = Envelope {
            kind: Kind { group: object.group.clone(), version: object.version.clone(), kind: object.kind.clone() },
            name: object.name.clone(),
            namespace: object.namespace.clone(),
            ..Envelope::default()
        };
        Ok(Self {
            envelope: Arc::new(envelope),
            operation: None,
            object: Some(object),
            old_object: None,
            namespace_object: None,
            provenance: Provenance::Original,
            root: None,
            workloads: None,
            replicas_path: None,
        })
    }

    /// Adds the Namespace that the object is in. Without it, a `namespaceSelector` is an error.
    #[must_use]
    pub fn with_namespace(self, namespace_object: Option<Arc<Value>>) -> Self {
        Self { namespace_object, ..self }
    }

    /// Has policies shown this in place of the operation, for a sample that misspells it.
    #[must_use]
    pub fn with_operation_as_written(mut self, operation: String) -> Self {
        Arc::make_mut(&mut self.envelope).operation_as_written = Some(operation);
        self
    }

    /// The same request for a changed object.
    pub fn with_object(&self, object: &Value) -> Result<Self, InvalidReview> {
        self.with_json(json_of(object))
    }

    pub(crate) fn with_json(&self, object: String) -> Result<Self, InvalidReview> {
        let object = Object::parse("object", object.into(), &self.envelope.kind)?;
        Ok(Self { object: Some(object), ..self.clone() })
    }

    /// For an object that was expanded from this review's. It has no user and no old object.
    pub(crate) fn generated(&self, object: &Value) -> Result<Self, InvalidReview> {
        Ok(Self {
            namespace_object: self.namespace_object.clone(),
            provenance: Provenance::Generated,
            root: Some(Arc::new(self.root().clone())),
            ..Self::from_object(object)?
        })
    }

    pub(crate) fn with_operation_of(self, other: &Self) -> Self {
        let old_object = self.object.clone().filter(|_| other.operation == Some(Operation::Delete));
        Self { operation: other.operation, old_object, ..self }
    }

    pub(crate) fn without_old_object(&self) -> Self {
        Self { old_object: None, ..self.clone() }
    }

    /// The review that was submitted: this one, unless it is generated.
    pub(crate) fn root(&self) -> &Self {
        self.root.as_deref().unwrap_or(self)
    }

    pub(crate) fn is_of(&self, wanted: &ObjectType) -> bool {
        let is_wanted =
            |own: &Object| own.kind == wanted.kind && own.version == wanted.version && own.group == wanted.group;
        self.objects().next().is_some_and(is_wanted)
    }

    pub(crate) fn object_value(&self) -> Result<Value, InvalidReview> {
        serde_json::from_str(self.object_json().ok_or(InvalidReview::NoObject)?)
            .map_err(|cause| InvalidReview::Json { part: "object", cause })
    }

    pub fn uid(&self) -> &str {
        &self.envelope.uid
    }

    /// An object on its own counts as its CREATE.
    pub fn operation(&self) -> Operation {
        self.operation.unwrap_or(Operation::Create)
    }

    /// Whether this is an admission request, and not an object on its own.
    pub fn is_request(&self) -> bool {
        self.operation.is_some()
    }

    pub fn group(&self) -> &str {
        self.objects().next().map_or("", |object| &object.group)
    }

    pub fn kind(&self) -> &str {
        self.objects().next().map_or("", |object| &object.kind)
    }

    pub(crate) fn resource(&self) -> &Resource {
        &self.envelope.resource
    }

    pub(crate) fn is_controlled(&self) -> bool {
        self.objects().any(|object| object.has_owners)
    }

    /// `spec.replicas` of the old object and of the new. A Scale leaves out a count of zero.
    pub(crate) fn replicas(&self) -> [i64; 2] {
        let of = |object: &Object| serde_json::from_str::<Value>(&object.json).ok()?["spec"]["replicas"].as_i64();
        [&self.old_object, &self.object].map(|object| object.as_deref().and_then(of).unwrap_or_default())
    }

    /// Empty for the resource itself.
    pub fn subresource(&self) -> &str {
        &self.envelope.sub_resource
    }

    /// The object's name, or its `generateName` while it has none.
    pub fn name(&self) -> &str {
        let own = self.objects().flat_map(|object| [&object.name, &object.generate_name]);
        let name = [&self.envelope.name].into_iter().chain(own).find(|name| !name.is_empty()).map_or("", |name| name);
        if self.subresource() != "proxy" {
            return name;
        }
        // A proxy is asked for `name`, `name:port` or `scheme:name:port`.
        name.rsplit(':').nth(1).unwrap_or(name)
    }

    /// None for a cluster-scoped object, Namespaces included. An object in a file may name none, and is then in the
    /// Namespace that it was given.
    pub fn namespace(&self) -> Option<&str> {
        self.stated_namespace().or_else(|| self.namespace_object.as_ref()?["metadata"]["name"].as_str())
    }

    pub(crate) fn stated_namespace(&self) -> Option<&str> {
        let own = self.objects().filter(|object| !object.is_namespace()).map(|object| &object.namespace);
        [&self.envelope.namespace].into_iter().chain(own).map(String::as_str).find(|name| !name.is_empty())
    }

    pub fn namespace_object(&self) -> Option<&Arc<Value>> {
        self.namespace_object.as_ref()
    }

    pub fn user(&self) -> &str {
        &self.envelope.user_info.username
    }

    pub fn is_dry_run(&self) -> bool {
        self.envelope.dry_run == Some(true)
    }

    pub fn object_json(&self) -> Option<&str> {
        self.object.as_ref().map(|object| &*object.json)
    }

    /// The JSON that a policy of this origin is given. [`Review::from_request`] reads it back.
    pub fn input(&self, origin: Origin) -> String {
        let as_gatekeeper = origin == Origin::Gatekeeper;
        let operation = if as_gatekeeper { self.operation } else { Some(self.operation()) };
        let namespace = self.namespace_object.as_deref();
        let old_object = self.old_object.as_ref().map(|object| &*object.json);
        let placed = self.namespace().filter(|_| !as_gatekeeper && self.envelope.namespace.is_empty());
        let placed =
            placed.map(|namespace| Envelope { namespace: namespace.to_owned(), ..Envelope::clone(&self.envelope) });
        placed.as_ref().unwrap_or(&self.envelope).write(operation, self.object_json(), old_object, namespace)
    }

    /// The new object, then the old.
    pub(crate) fn objects(&self) -> impl Iterator<Item = &Object> {
        self.object.iter().chain(&self.old_object).map(Arc::as_ref)
    }

    /// Seeds a guest's randomness, so that a replay draws the same numbers.
    pub(crate) fn seed(&self) -> u64 {
        crate::seed::of_request(self.uid())
    }
}

/// Quicker than `to_string`, which passes each token through a formatter.
fn json_of(value: &Value) -> String {
    serde_json::to_string(value).expect("a value has only strings for keys")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod() -> Value {
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web", "namespace": "a"}})
    }

    fn input(review: &Review, origin: Origin) -> Value {
        serde_json::from_str(&review.input(origin)).unwrap()
    }

    #[test]
    fn a_bare_object_has_gatekeepers_empty_fields() {
        let namespace = json!({"metadata": {"name": "a"}});
        let review = Review::from_object(&pod()).unwrap().with_namespace(Some(Arc::new(namespace.clone())));
        let mut expected = json!({
            "uid": "", "kind": {"group": "", "version": "v1", "kind": "Pod"},
            "resource": {"group": "", "version": "", "resource": ""}, "name": "web", "namespace": "a",
            "operation": "", "userInfo": {}, "object": pod(), "oldObject": null, "options": null,
            "namespaceObject": namespace,
        });
        assert_eq!(input(&review, Origin::Gatekeeper), expected);
        expected["operation"] = json!("CREATE");
        assert_eq!(input(&review, Origin::Witgate), expected);
    }

    #[test]
    fn a_delete_shows_the_old_object_twice() {
        let request = json!({"operation": "DELETE", "oldObject": pod(), "object": null, "dryRun": false});
        let input = input(&Review::from_request(&request.to_string()).unwrap(), Origin::Gatekeeper);
        assert_eq!((&input["object"], &input["oldObject"], &input["dryRun"]), (&pod(), &pod(), &json!(false)));
    }

    #[test]
    fn a_namespace_is_not_in_itself() {
        let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "a"}});
        let kind = json!({"group": "", "version": "v1", "kind": "Namespace"});
        let request = json!({"operation": "CREATE", "kind": kind, "namespace": "a", "object": object});
        let review = Review::from_request(&request.to_string()).unwrap();
        assert_eq!(review.namespace(), None);
        assert_eq!(input(&review, Origin::Gatekeeper).get("namespace"), None);
    }

    #[test]
    fn a_request_within_a_document_is_read_as_one_on_its_own() {
        let within = |request: &Value| serde_json::from_str::<[Review; 1]>(&format!("[{request}]")).map(|[one]| one);
        let request = json!({"uid": "7", "operation": "UPDATE", "object": pod(), "oldObject": pod(), "options": {}});
        let alone = Review::from_request(&request.to_string()).unwrap();
        assert_eq!(input(&within(&request).unwrap(), Origin::Witgate), input(&alone, Origin::Witgate));
        assert!(within(&json!(["CREATE", pod()])).unwrap_err().to_string().contains("expected an AdmissionRequest"));
    }

    #[test]
    fn malformed_requests_name_the_part() {
        let error = |request: Value| Review::from_request(&request.to_string()).unwrap_err().to_string();
        assert_eq!(error(json!({"operation": "DELETE", "object": pod()})), "a DELETE request needs oldObject");
        assert_eq!(error(json!({"operation": "CREATE"})), "the request has neither object nor oldObject");
        assert_eq!(error(json!({"operation": "CREATE", "object": []})), "object must be an object");
        assert_eq!(error(json!([])), "request must be an object");
        assert!(error(json!({"operation": "MAKE", "object": pod()})).starts_with("request: unknown variant `MAKE`"));
        assert!(error(json!({"operation": "CREATE", "object": {"kind": 1}})).starts_with("object: invalid type"));
    }
}
