//! Reviews that the API server did not send, but that follow from one that it did.

use std::sync::Arc;

use serde_json::Value;
use witgate_semantics::request::{Envelope, Kind};

use super::{Object, Review, json_of};
use crate::{controllers::Workloads, subresource::REPLICAS};

impl Review {
    /// The same request as if made on the object that it acts on, of which only the kind and the name are known.
    pub(crate) fn about(&self, kind: Kind) -> Self {
        let given = &*self.envelope;
        let envelope = Envelope {
            request_kind: Some(given.request_kind.as_ref().unwrap_or(&given.kind).clone()),
            request_sub_resource: given.sub_resource.clone(),
            sub_resource: String::new(),
            name: self.name().to_owned(),
            kind: kind.clone(),
            ..given.clone()
        };
        Self { envelope: Arc::new(envelope), ..self.with_bare_object(kind) }
    }

    /// For matching by name. The options of a CONNECT have no metadata.
    pub(crate) fn with_name_in_object(&self) -> Self {
        self.with_bare_object(Kind { group: self.group().to_owned(), kind: self.kind().to_owned(), ..Kind::default() })
    }

    fn with_bare_object(&self, Kind { group, version, kind }: Kind) -> Self {
        let (name, namespace) = (self.name().to_owned(), self.stated_namespace().unwrap_or_default().to_owned());
        let object = Object { json: "{}".into(), group, version, kind, name, namespace, ..Object::default() };
        Self { object: Some(Arc::new(object)), old_object: None, ..self.clone() }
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
            Object::parse("object", json_of(&workload).into(), &self.envelope.kind).ok()
        });
        let replicas_path = Some(path.into());
        Some(Self { old_object: Some(old_object?), object: Some(object?), replicas_path, ..self.clone() })
    }

    /// The same workload before and after, but with one replica.
    pub(crate) fn with_one_replica(&self) -> Option<Self> {
        self.resizing(&self.object_value().ok()?, self.replicas_path.as_deref().unwrap_or(REPLICAS), [1, 1])
    }

    pub(crate) fn without_user(&self) -> Self {
        let envelope = Envelope { user_info: Default::default(), ..Envelope::clone(&self.envelope) };
        Self { envelope: Arc::new(envelope), ..self.clone() }
    }

    /// Whether it is the update of a workload that a request to `scale` stands for.
    pub(crate) fn stands_for_scale(&self) -> bool {
        self.envelope.request_sub_resource == "scale" && self.subresource().is_empty()
    }

    /// The same update, had it changed nothing.
    pub(crate) fn unchanged(&self) -> Option<Self> {
        Some(Self { object: Some(self.old_object.clone()?), ..self.clone() })
    }

    pub(crate) fn with_workloads(&self, workloads: Workloads) -> Self {
        Self { workloads: Some(Arc::new(workloads)), ..self.clone() }
    }
}
