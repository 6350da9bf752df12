use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::{
    Deserialize, Deserializer,
    de::{self, value::MapAccessDeserializer},
};
use serde_json::Value;
use witgate_api::{
    model::{Conventions, ObjectType},
    resources::{Operation, Provenance},
};
use witgate_semantics::request::{Envelope, InvalidReview, Kind, Object, Request};

use crate::{subresource::REPLICAS, workloads::Workloads};

/// One thing to judge: an admission request, or an object on its own.
///
/// The objects stay as the JSON text that came in. The host reads only what matching needs.
#[derive(Clone, Debug)]
pub struct Review {
    pub(crate) request: Request,
    pub(crate) provenance: Provenance,
    /// The submitted review that this one was expanded from.
    pub(crate) root: Option<Arc<Review>>,
    /// Known only where a waiver may depend on them.
    pub(crate) workloads: Option<Arc<Workloads>>,
    /// Where the workload keeps its replicas, if this stands for a request to `scale`.
    pub(crate) replicas_path: Option<Arc<str>>,
}

impl Review {
    fn new(request: Request) -> Self {
        Self { request, provenance: Provenance::Original, root: None, workloads: None, replicas_path: None }
    }

    /// From the JSON of an AdmissionRequest.
    pub fn from_request(json: &str) -> Result<Self, InvalidReview> {
        Request::parse(json).map(Self::new)
    }

    /// From an object outside any request, as in a file or an audit.
    pub fn from_object(object: &Value) -> Result<Self, InvalidReview> {
        Self::from_json(&json_of(object))
    }

    /// As [`Self::from_object`], from its text.
    pub fn from_json(object: &str) -> Result<Self, InvalidReview> {
        Request::of_object(object).map(Self::new)
    }

    /// Adds the Namespace that the object is in. Without it, a `namespaceSelector` is an error.
    #[must_use]
    pub fn with_namespace(mut self, namespace_object: Option<Arc<Value>>) -> Self {
        self.request.namespace_object = namespace_object;
        self
    }

    /// Policies are shown this in place of the operation, for a sample that misspells it.
    #[must_use]
    pub fn with_operation_as_written(mut self, operation: String) -> Self {
        Arc::make_mut(&mut self.request.envelope).operation_as_written = Some(operation);
        self
    }

    /// The same request for a changed object.
    pub fn with_object(&self, object: &Value) -> Result<Self, InvalidReview> {
        self.with_json(json_of(object))
    }

    pub(crate) fn with_json(&self, object: String) -> Result<Self, InvalidReview> {
        let object = Object::parse("object", object.into(), &self.request.envelope.kind)?;
        Ok(self.with_objects(Some(object), self.request.old_object.clone()))
    }

    /// The review that was submitted: this one, unless it is generated.
    pub(crate) fn root(&self) -> &Self {
        self.root.as_deref().unwrap_or(self)
    }

    pub(crate) fn is_of(&self, ObjectType { group, version, kind }: &ObjectType) -> bool {
        let is_wanted = |object: &Object| object.kind == *kind && object.version == *version && object.group == *group;
        self.objects().next().is_some_and(is_wanted)
    }

    pub(crate) fn object_value(&self) -> Result<Value, InvalidReview> {
        serde_json::from_str(self.object_json().ok_or(InvalidReview::NoObject)?)
            .map_err(|cause| InvalidReview::Json { part: "object", cause })
    }

    pub fn uid(&self) -> &str {
        &self.request.envelope.uid
    }

    /// An object on its own counts as its CREATE.
    pub fn operation(&self) -> Operation {
        self.request.operation()
    }

    /// Whether this is an admission request, and not an object on its own.
    pub fn is_request(&self) -> bool {
        self.request.operation.is_some()
    }

    pub fn group(&self) -> &str {
        self.objects().next().map_or("", |object| &object.group)
    }

    pub fn version(&self) -> &str {
        self.objects().next().map_or("", |object| &object.version)
    }

    pub fn kind(&self) -> &str {
        self.objects().next().map_or("", |object| &object.kind)
    }

    /// `spec.replicas` of the old object and of the new. A Scale leaves out a count of zero.
    pub(crate) fn replicas(&self) -> [i64; 2] {
        let of = |object: &Object| serde_json::from_str::<Value>(&object.json).ok()?["spec"]["replicas"].as_i64();
        [&self.request.old_object, &self.request.object].map(|object| object.as_deref().and_then(of).unwrap_or(0))
    }

    /// Empty for the resource itself.
    pub fn subresource(&self) -> &str {
        &self.request.envelope.sub_resource
    }

    /// The object's name, or its `generateName` while it has none.
    pub fn name(&self) -> &str {
        let in_objects = self.objects().flat_map(|object| [&object.name, &object.generate_name]);
        let mut names = [&self.request.envelope.name].into_iter().chain(in_objects);
        let name = names.find(|name| !name.is_empty()).map_or("", |name| name);
        if self.subresource() != "proxy" {
            return name;
        }
        // A proxy is asked for `name`, `name:port` or `scheme:name:port`.
        name.rsplit(':').nth(1).unwrap_or(name)
    }

    /// None for a cluster-scoped object, Namespaces included.
    pub fn namespace(&self) -> Option<&str> {
        self.request.namespace()
    }

    pub fn namespace_object(&self) -> Option<&Arc<Value>> {
        self.request.namespace_object.as_ref()
    }

    pub fn user(&self) -> &str {
        &self.request.envelope.user_info.username
    }

    pub fn is_dry_run(&self) -> bool {
        self.request.envelope.dry_run == Some(true)
    }

    pub fn object_json(&self) -> Option<&str> {
        self.request.object_json()
    }

    pub fn old_object_json(&self) -> Option<&str> {
        self.request.old_object.as_deref().map(|object| &*object.json)
    }

    /// The labels of the new object, then of the old.
    pub fn labels(&self) -> impl Iterator<Item = &BTreeMap<String, String>> {
        self.objects().map(|object| &object.labels)
    }

    /// The JSON that a policy with these conventions is given. [`Review::from_request`] reads it back.
    pub fn input(&self, conventions: Conventions) -> String {
        self.request.to_json(self.object_json(), conventions.completes_requests)
    }

    pub(crate) fn request(&self) -> &Request {
        &self.request
    }

    /// The new object, then the old.
    pub(crate) fn objects(&self) -> impl Iterator<Item = &Object> {
        self.request.objects()
    }
}

/// Reads an AdmissionRequest where it stands in a larger document, so that its text is not scanned a second time.
impl<'de> Deserialize<'de> for Review {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(RequestVisitor)
    }
}

struct RequestVisitor;

impl<'de> de::Visitor<'de> for RequestVisitor {
    type Value = Review;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an AdmissionRequest")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, fields: A) -> Result<Review, A::Error> {
        let envelope = Envelope::deserialize(MapAccessDeserializer::new(fields))?;
        Request::from_envelope(envelope).map(Review::new).map_err(de::Error::custom)
    }
}

/// Quicker than `to_string`, which passes each token through a formatter.
fn json_of(value: &Value) -> String {
    serde_json::to_string(value).expect("a value has only strings for keys")
}

/// Reviews that the API server did not send, but that follow from one that it did.
impl Review {
    pub(crate) fn with_objects(&self, object: Option<Arc<Object>>, old_object: Option<Arc<Object>>) -> Self {
        let mut review = self.clone();
        review.request.object = object;
        review.request.old_object = old_object;
        review
    }

    pub(crate) fn without_old_object(&self) -> Self {
        self.with_objects(self.request.object.clone(), None)
    }

    /// The creation of its object by nobody, which is how audit sees a stored object.
    pub(crate) fn as_stored(&self) -> Option<Self> {
        Some(Self::from_json(self.object_json()?).ok()?.with_namespace(self.request.namespace_object.clone()))
    }

    /// For an object that was expanded from this review's. It has no user and no old object.
    pub(crate) fn generated(&self, object: &Value) -> Result<Self, InvalidReview> {
        let review = Self::from_object(object)?.with_namespace(self.request.namespace_object.clone());
        Ok(Self { provenance: Provenance::Generated, root: Some(Arc::new(self.root().clone())), ..review })
    }

    /// The same request as if made on the object that it acts on.
    pub(crate) fn about(&self, kind: Kind) -> Self {
        let mut review = self.with_bare_object(kind.clone());
        let envelope = Arc::make_mut(&mut review.request.envelope);
        let given_kind = std::mem::replace(&mut envelope.kind, kind);
        envelope.request_kind.get_or_insert(given_kind);
        envelope.request_sub_resource = std::mem::take(&mut envelope.sub_resource);
        envelope.name = self.name().to_owned();
        review
    }

    /// With an object of which only the kind and the name are known.
    pub(crate) fn with_bare_object(&self, Kind { group, version, kind }: Kind) -> Self {
        let name = self.name().to_owned();
        let namespace = self.request.stated_namespace().unwrap_or_default().to_owned();
        let object = Object { json: "{}".into(), group, version, kind, name, namespace, ..Object::default() };
        self.with_objects(Some(Arc::new(object)), None)
    }

    /// The update of `workload` from one count of replicas to another, which it keeps at a path such as `.spec.size`.
    /// None if something else is in the way.
    pub(crate) fn resizing(&self, workload: &Value, path: &str, counts: [i64; 2]) -> Option<Self> {
        let [old_object, object] = counts.map(|count| {
            let mut workload = workload.clone();
            let replicas = path.split('.').skip(1).try_fold(&mut workload, |value, field| {
                (value.is_object() || value.is_null()).then(|| &mut value[field])
            });
            *replicas? = count.into();
            Object::parse("object", json_of(&workload).into(), &self.request.envelope.kind).ok()
        });
        Some(Self { replicas_path: Some(path.into()), ..self.with_objects(Some(object?), Some(old_object?)) })
    }

    /// The same workload before and after, but with one replica.
    pub(crate) fn with_one_replica(&self) -> Option<Self> {
        self.resizing(&self.object_value().ok()?, self.replicas_path.as_deref().unwrap_or(REPLICAS), [1, 1])
    }

    /// Whether it is the update of a workload that a request to `scale` stands for.
    pub(crate) fn stands_for_scale(&self) -> bool {
        self.request.envelope.request_sub_resource == "scale" && self.subresource().is_empty()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod() -> Value {
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web", "namespace": "a"}})
    }

    fn input(review: &Review, conventions: Conventions) -> Value {
        serde_json::from_str(&review.input(conventions)).unwrap()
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
        assert_eq!(input(&review, Conventions::default()), expected);
        expected["operation"] = json!("CREATE");
        assert_eq!(input(&review, Conventions::WITGATE), expected);
    }

    #[test]
    fn a_delete_shows_the_old_object_twice() {
        let request = json!({"operation": "DELETE", "oldObject": pod(), "object": null, "dryRun": false});
        let input = input(&Review::from_request(&request.to_string()).unwrap(), Conventions::default());
        assert_eq!((&input["object"], &input["oldObject"], &input["dryRun"]), (&pod(), &pod(), &json!(false)));
    }

    #[test]
    fn a_namespace_is_not_in_itself() {
        let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "a"}});
        let kind = json!({"group": "", "version": "v1", "kind": "Namespace"});
        let request = json!({"operation": "CREATE", "kind": kind, "namespace": "a", "object": object});
        let review = Review::from_request(&request.to_string()).unwrap();
        assert_eq!(review.namespace(), None);
        assert_eq!(input(&review, Conventions::default()).get("namespace"), None);
    }

    #[test]
    fn a_request_within_a_document_is_read_as_one_on_its_own() {
        let within = |request: &Value| serde_json::from_str::<[Review; 1]>(&format!("[{request}]")).map(|[one]| one);
        let request = json!({"uid": "7", "operation": "UPDATE", "object": pod(), "oldObject": pod(), "options": {}});
        let alone = Review::from_request(&request.to_string()).unwrap();
        assert_eq!(input(&within(&request).unwrap(), Conventions::WITGATE), input(&alone, Conventions::WITGATE));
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
