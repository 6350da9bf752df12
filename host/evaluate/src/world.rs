use std::{fmt, sync::Arc};

use futures::future::BoxFuture;
use serde_json::Value;
use witgate_api::model::Principal;

/// Everything outside the request that evaluation can see.
pub trait World: Send + Sync {
    /// A Namespace object. Callers give it to [`Review::with_namespace`](crate::Review::with_namespace).
    fn namespace<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Value>>, WorldError>>;

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> BoxFuture<'a, Result<bool, WorldError>>;

    /// The objects found, each as JSON. Only "does not exist" may come back empty.
    fn lookup<'a>(
        &'a self,
        as_whom: &'a Principal,
        lookup: &'a Lookup,
    ) -> BoxFuture<'a, Result<Vec<String>, WorldError>>;
}

/// A guest's query, with its names checked and its namespace settled.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lookup {
    pub api_version: String,
    pub kind: String,
    /// None for a cluster-scoped kind, or for a list across all namespaces.
    pub namespace: Option<String>,
    /// None for a list.
    pub name: Option<String>,
    /// Unchecked text in `kubectl --selector` syntax.
    pub label_selector: Option<String>,
}

impl fmt::Display for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((provider, _)) = self.external() {
            return write!(f, "keys at the provider {provider}");
        }
        write!(f, "{} {}", self.kind, self.name.as_deref().unwrap_or("objects"))?;
        self.namespace.iter().try_for_each(|namespace| write!(f, " in namespace {namespace}"))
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
