use std::{sync::Arc, time::Instant};

use futures::{
    FutureExt,
    future::{BoxFuture, ready},
};
use serde_json::Value;
use witgate_api::model::Principal;
use witgate_semantics::{Files, Found, Lookup};

use crate::{ClaimRequest, Dodged, Failure, FileClaims, Review};

/// How current the answer to a lookup must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// A watch may give it, if the watch is not known to be behind.
    Watched,
    /// The API server must have given it at this time or later.
    Since(Instant),
}

impl Freshness {
    pub fn now() -> Self {
        Self::Since(Instant::now())
    }

    /// The time that it names, or else `default`.
    pub fn or_since(self, default: Instant) -> Instant {
        if let Self::Since(since) = self { since } else { default }
    }
}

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

    /// Only "does not exist" may come back empty.
    fn lookup<'a>(
        &'a self,
        as_whom: &'a Principal,
        lookup: &'a Lookup,
        freshness: Freshness,
    ) -> BoxFuture<'a, Result<Found, WorldError>>;

    /// A message for each clash with another object's claim. With none, the keys are reserved if the request says so.
    fn claim<'a>(&'a self, _: &'a ClaimRequest) -> BoxFuture<'a, Result<Vec<String>, WorldError>> {
        ready(Err(WorldError::Refused("nothing here knows other objects' keys".to_owned()))).boxed()
    }

    /// Is told of each request that witgate lets through, since watches lag behind its write for a moment.
    fn note_admitted(&self, _: &Review) {}
}

impl World for Files {
    fn namespace<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Value>>, WorldError>> {
        ready(Ok(self.held_namespace(name).cloned())).boxed()
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> BoxFuture<'a, Result<bool, WorldError>> {
        ready(Ok(self.namespaced(api_version, kind))).boxed()
    }

    fn lookup<'a>(
        &'a self,
        _: &'a Principal,
        lookup: &'a Lookup,
        _: Freshness,
    ) -> BoxFuture<'a, Result<Found, WorldError>> {
        ready(self.find(lookup).map_err(WorldError::Refused)).boxed()
    }

    fn claim<'a>(&'a self, request: &'a ClaimRequest) -> BoxFuture<'a, Result<Vec<String>, WorldError>> {
        Box::pin(async { FileClaims::default().clashes(self, request).await })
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
    let found = world.lookup(&Principal::reader(), lookup, Freshness::now()).await;
    let found = found.map_err(|cause| Failure::of_lookup(lookup, cause))?;
    let object = found.iter().next().map(serde_json::from_str).transpose();
    object.map_err(|error| Failure::of_lookup(lookup, WorldError::Refused(format!("it cannot be read: {error}"))))
}
