use std::sync::Arc;

use futures::{
    FutureExt,
    future::{BoxFuture, ready},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use witgate_api::model::Principal;
use witgate_semantics::{Files, Lookup};

use crate::{Dodged, Failure};

/// Everything outside the request that evaluation can see.
pub trait World: Send + Sync {
    /// For a replay, which lacks the cluster's policies: the one that refused the recorded patch.
    fn dodged(&self) -> Option<&Dodged> {
        None
    }

    /// A Namespace object. Callers give it to [`Review::with_namespace`](crate::Review::with_namespace).
    fn namespace<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Value>>, WorldError>>;

    /// Reads a Namespace from the API server, where [`Self::namespace`] answers from a watch that may be behind.
    fn reread_namespace<'a>(&'a self, _name: &'a str) -> Option<BoxFuture<'a, Result<Option<Arc<Value>>, WorldError>>> {
        None
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> BoxFuture<'a, Result<bool, WorldError>>;

    /// The objects found, each as JSON. Only "does not exist" may come back empty.
    fn lookup<'a>(
        &'a self,
        as_whom: &'a Principal,
        lookup: &'a Lookup,
    ) -> BoxFuture<'a, Result<Vec<String>, WorldError>>;
}

impl World for Files {
    fn namespace<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Value>>, WorldError>> {
        ready(Ok(self.held_namespace(name).cloned())).boxed()
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> BoxFuture<'a, Result<bool, WorldError>> {
        ready(Ok(self.namespaced(api_version, kind))).boxed()
    }

    fn lookup<'a>(&'a self, _: &'a Principal, lookup: &'a Lookup) -> BoxFuture<'a, Result<Vec<String>, WorldError>> {
        ready(self.find(lookup).map_err(WorldError::Refused)).boxed()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WorldError {
    #[error("the cluster serves no kind {kind} in {api_version}; check the spelling, or install its CRD")]
    MissingKind { api_version: String, kind: String },
    /// It will stay so until someone changes a right, a limit or the query. The text holds the cause and the fix.
    #[error("{0}")]
    Refused(String),
    /// As [`Self::Refused`], where the cause is that the reader lacks a right.
    #[error("{0}")]
    Forbidden(String),
    /// Trying again may help.
    #[error("{0}")]
    Unavailable(String),
}

/// Reads an object that a request refers to, such as the Pod of an `exec`, with a right that no guest is given. None
/// only if the object does not exist.
pub(crate) async fn find_stored(world: &dyn World, lookup: &Lookup) -> Result<Option<Value>, Failure> {
    let found = world.lookup(&Principal::reader(), lookup).await.map_err(|cause| Failure::of_lookup(lookup, cause))?;
    let object = found.first().map(|json| serde_json::from_str(json)).transpose();
    object.map_err(|error| Failure::of_lookup(lookup, WorldError::Refused(format!("it cannot be read: {error}"))))
}

/// What a provider said, in the shape that Rego's `external_data` returns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProviderAnswer {
    pub responses: Vec<(String, Value)>,
    pub errors: Vec<(String, String)>,
    pub status_code: u16,
    pub system_error: String,
    /// Whether a value, asked as a key, would come back unchanged.
    #[serde(skip)]
    pub idempotent: bool,
}

impl ProviderAnswer {
    /// As [`World::lookup`] returns it: what Rego sees, then the rest.
    pub fn into_objects(self) -> Vec<String> {
        vec![json!(self).to_string(), json!({"idempotent": self.idempotent}).to_string()]
    }

    pub(crate) fn from_objects(objects: &[String]) -> Option<Self> {
        let [seen, rest] = objects else { return None };
        let idempotent = serde_json::from_str::<Value>(rest).ok()?["idempotent"] == true;
        Some(Self { idempotent, ..serde_json::from_str(seen).ok()? })
    }
}
