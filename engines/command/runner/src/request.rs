//! From an object or an AdmissionReview to the request that a policy is given.

use std::sync::Arc;

use serde_json::Value;
use witgate_semantics::{
    objects::text,
    request::{self, Envelope, Kind, Operation},
};

use crate::{Result, scene::Scene};

pub(crate) struct Request<'a> {
    envelope: Envelope,
    operation: Operation,
    /// For a DELETE, the old object too.
    pub(crate) object: Option<&'a Value>,
    old_object: Option<&'a Value>,
    namespace_object: Option<Arc<Value>>,
}

impl<'a> Request<'a> {
    pub(crate) fn new(written: &'a Value, scene: &'a Scene) -> Result<Self> {
        let own = match (request::is_review(written), &scene.options.operation) {
            (true, None) => Self::of_review(&written["request"])?,
            (true, Some(_)) => return Err("it states its own operation; leave out --operation and --old-object".into()),
            (false, _) => Self::of_object(written, scene),
        };
        Ok(own.with_namespace(scene))
    }

    /// From the AdmissionReview of a controller, which no option changes.
    pub(crate) fn of_implied(review: &'a Value, scene: &Scene) -> Result<Self> {
        Ok(Self::of_review(&review["request"])?.with_namespace(scene))
    }

    fn with_namespace(mut self, scene: &Scene) -> Self {
        let (Kind { group, kind, .. }, home) = (self.kind_of(self.subject()), scene.options.namespace.as_str());
        let in_objects = self.objects().filter(|_| !(group.is_empty() && kind == "Namespace"));
        let stated = [self.envelope.namespace.as_str()].into_iter();
        let stated = stated.chain(in_objects.map(|it| text(it, "/metadata/namespace"))).find(|name| !name.is_empty());
        let assumed = scene.files.namespaced(&format!("{group}/v1"), &kind).then_some(home);
        if let Some(name) = stated.or(assumed).map(str::to_owned) {
            self.namespace_object = scene.files.stored_namespace(&name, Some(home));
            self.envelope.namespace = name;
        }
        self
    }

    fn of_review(request: &'a Value) -> Result<Self> {
        if !request.is_object() {
            return Err("request must be an object".to_owned());
        }
        let mut envelope: Envelope =
            serde_json::from_str(&request.to_string()).map_err(|error| format!("request: {error}"))?;
        envelope.settle_namespace();
        let operation = envelope.operation.unwrap_or(Operation::Create);
        let part = |name| match &request[name] {
            Value::Null => Ok(None),
            object @ Value::Object(_) => Ok(Some(object)),
            _ => Err(format!("{name} must be an object")),
        };
        let old_object = part("oldObject")?;
        let object = match operation {
            Operation::Delete => Some(old_object.ok_or("a DELETE request needs oldObject")?),
            _ => part("object")?,
        };
        object.or(old_object).ok_or("the request has neither object nor oldObject")?;
        Ok(Self { envelope, operation, object, old_object, namespace_object: None })
    }

    fn of_object(object: &'a Value, scene: &'a Scene) -> Self {
        let operation = scene.options.operation.unwrap_or(Operation::Create);
        let has_old = matches!(operation, Operation::Update | Operation::Delete);
        let old_object = has_old.then(|| scene.options.old_object.as_ref().unwrap_or(object));
        let envelope = Envelope::default();
        let mut own = Self { envelope, operation, object: Some(object), old_object, namespace_object: None };
        own.envelope.kind = own.kind_of(object);
        own.envelope.name = text(object, "/metadata/name").to_owned();
        own.envelope.namespace = text(object, "/metadata/namespace").to_owned();
        own
    }

    /// Whether it leaves an object to be stored.
    pub(crate) fn writes(&self) -> bool {
        matches!(self.operation, Operation::Create | Operation::Update)
    }

    /// The new object, then the old.
    pub(crate) fn objects(&self) -> impl Iterator<Item = &'a Value> + use<'a> {
        self.object.into_iter().chain(self.old_object)
    }

    pub(crate) fn subject(&self) -> &'a Value {
        self.objects().next().unwrap_or(&Value::Null)
    }

    /// The request's stands in where an object does not state its own.
    pub(crate) fn kind_of(&self, object: &Value) -> Kind {
        let stated = &self.envelope.kind;
        let (group, version) = match object["apiVersion"].as_str() {
            Some(api_version) => api_version.split_once('/').unwrap_or(("", api_version)),
            None => (stated.group.as_str(), stated.version.as_str()),
        };
        let kind = object["kind"].as_str().unwrap_or(&stated.kind);
        Kind { group: group.to_owned(), version: version.to_owned(), kind: kind.to_owned() }
    }

    pub(crate) fn namespace(&self) -> Option<&str> {
        Some(self.envelope.namespace.as_str()).filter(|name| !name.is_empty())
    }

    /// With `object`, which is JSON, as its object.
    pub(crate) fn to_json(&self, object: Option<&str>) -> String {
        let old_object = self.old_object.map(Value::to_string);
        self.envelope.write(Some(self.operation), object, old_object.as_deref(), self.namespace_object.as_deref())
    }
}
