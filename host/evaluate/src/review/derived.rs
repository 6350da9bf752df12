//! Reviews that the API server did not send, but that follow from one that it did.

use std::sync::Arc;

use serde_json::Value;
use witgate_api::resources::{Operation, Provenance};
use witgate_semantics::request::{InvalidReview, Kind, Object};

use super::{Review, json_of};
use crate::{subresource::REPLICAS, workloads::Workloads};

impl Review {
    pub(super) fn with_objects(&self, object: Option<Arc<Object>>, old_object: Option<Arc<Object>>) -> Self {
        let mut review = self.clone();
        review.request.object = object;
        review.request.old_object = old_object;
        review
    }

    pub(crate) fn without_old_object(&self) -> Self {
        self.with_objects(self.request.object.clone(), None)
    }

    /// For an object that was expanded from this review's. It has no user and no old object.
    pub(crate) fn generated(&self, object: &Value) -> Result<Self, InvalidReview> {
        let review = Self::from_object(object)?.with_namespace(self.request.namespace_object.clone());
        Ok(Self { provenance: Provenance::Generated, root: Some(Arc::new(self.root().clone())), ..review })
    }

    pub(crate) fn with_operation_of(mut self, other: &Self) -> Self {
        self.request.operation = other.request.operation;
        self.request.old_object = self.request.object.clone().filter(|_| other.operation() == Operation::Delete);
        self
    }

    /// The same request as if made on the object that it acts on, of which only the kind and the name are known.
    pub(crate) fn about(&self, kind: Kind) -> Self {
        let mut review = self.with_bare_object(kind.clone());
        let envelope = Arc::make_mut(&mut review.request.envelope);
        let given_kind = std::mem::replace(&mut envelope.kind, kind);
        envelope.request_kind.get_or_insert(given_kind);
        envelope.request_sub_resource = std::mem::take(&mut envelope.sub_resource);
        envelope.name = self.name().to_owned();
        review
    }

    /// For matching by name. The options of a CONNECT have no metadata.
    pub(crate) fn with_name_in_object(&self) -> Self {
        self.with_bare_object(Kind { group: self.group().to_owned(), kind: self.kind().to_owned(), ..Kind::default() })
    }

    fn with_bare_object(&self, Kind { group, version, kind }: Kind) -> Self {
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

    pub(crate) fn without_user(&self) -> Self {
        let mut review = self.clone();
        Arc::make_mut(&mut review.request.envelope).user_info = Default::default();
        review
    }

    /// Whether it is the update of a workload that a request to `scale` stands for.
    pub(crate) fn stands_for_scale(&self) -> bool {
        self.request.envelope.request_sub_resource == "scale" && self.subresource().is_empty()
    }

    /// The same update, had it changed nothing.
    pub(crate) fn unchanged(&self) -> Option<Self> {
        Some(self.with_objects(Some(self.request.old_object.clone()?), self.request.old_object.clone()))
    }

    pub(crate) fn with_workloads(&self, workloads: Workloads) -> Self {
        Self { workloads: Some(Arc::new(workloads)), ..self.clone() }
    }
}
