//! Reading the cluster.

use std::cell::RefCell;

use serde::de::DeserializeOwned;

use crate::{
    Result,
    export::types::{Answer, Query},
    json::parse,
};

/// What to look for. `("v1", "ConfigMap")` converts to one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lookup(Query);

impl Lookup {
    pub fn new(api_version: impl Into<String>, kind: impl Into<String>) -> Self {
        let (api_version, kind) = (api_version.into(), kind.into());
        Self(Query { api_version, kind, namespace: None, name: None, label_selector: None })
    }

    /// Without this, a tenant's guest reads its own namespace. A cluster's guest then gets from the namespace of its
    /// request or subject, and lists all namespaces.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self(Query { namespace: Some(namespace.into()), ..self.0 })
    }

    /// Narrows a list, in `kubectl --selector` syntax.
    pub fn selector(self, selector: impl Into<String>) -> Self {
        Self(Query { label_selector: Some(selector.into()), ..self.0 })
    }
}

impl From<(&str, &str)> for Lookup {
    fn from((api_version, kind): (&str, &str)) -> Self {
        Self::new(api_version, kind)
    }
}

/// The cluster, as the guest's ServiceAccount may read it. Declare each kind with [`About::reads`](crate::About::reads).
///
/// A lookup that has not been fetched yet returns an error: pass it on with `?`. witgate then fetches it and runs the
/// guest again. To fetch several in one round, make them all before the first `?`.
pub struct Cluster {
    // Both lists are short. A B-tree's code would be in every guest, even one that looks nothing up.
    answers: Vec<Answer>,
    /// Sorted, with no repeats.
    unanswered: RefCell<Vec<Query>>,
}

impl Cluster {
    pub(crate) fn new(answers: Vec<Answer>) -> Self {
        Self { answers, unanswered: RefCell::default() }
    }

    /// `None` if it does not exist. A read that is forbidden fails the guest instead.
    pub fn get<T: DeserializeOwned>(&self, lookup: impl Into<Lookup>, name: &str) -> Result<Option<T>> {
        Ok(self.read(Query { name: Some(name.to_owned()), ..lookup.into().0 })?.pop())
    }

    pub fn list<T: DeserializeOwned>(&self, lookup: impl Into<Lookup>) -> Result<Vec<T>> {
        self.read(lookup.into().0)
    }

    pub(crate) fn read<T: DeserializeOwned>(&self, query: Query) -> Result<Vec<T>> {
        let Some(Answer { objects, .. }) = self.answers.iter().find(|answer| answer.query == query) else {
            let mut unanswered = self.unanswered.borrow_mut();
            if let Err(place) = unanswered.binary_search(&query) {
                unanswered.insert(place, query);
            }
            return Err("the lookup has not been fetched yet".into());
        };
        let what = format!("a looked-up {}", query.kind);
        objects.iter().map(|object| parse(&what, object)).collect()
    }

    pub(crate) fn into_unanswered(self) -> Vec<Query> {
        self.unanswered.into_inner()
    }
}
