use std::sync::Arc;

use futures::{
    FutureExt,
    future::{BoxFuture, ready},
};
use serde_json::Value;
use witgate_api::model::Principal;
use witgate_semantics::{Files, Lookup};

/// Everything outside the request that evaluation can see.
pub trait World: Send + Sync {
    /// For a replay, which lacks the cluster's policies: the one that refused the recorded patch.
    fn dodged(&self) -> Option<&crate::Dodged> {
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
    /// Trying again may help.
    #[error("{0}")]
    Unavailable(String),
}
