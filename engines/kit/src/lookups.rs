//! Makes the host's rounds of queries and answers look like calls.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::Query;

/// Up to this many answers, a template stops at its first unanswered query, so it asks for nothing it does not need.
/// A template with more would run out of rounds, so it carries on and gathers its other queries.
const ASKED_ONE_BY_ONE: usize = 16;

/// Stands for an unanswered lookup while queries are gathered, and for every value that is computed from one. It counts
/// as false and as empty. It is a noncharacter, so that it also shows in text that it was printed into.
pub const PENDING: &str = "\u{fdd2}";

/// A question about an image. Its answer is one object.
#[derive(Clone, Copy)]
pub enum ImageQuery {
    Image,
    Signatures,
}

impl ImageQuery {
    /// `argument` is the JSON of whatever the source gave. The host checks it.
    pub fn with(self, argument: String) -> Query {
        let kind = match self {
            Self::Image => "Image",
            Self::Signatures => "Signatures",
        };
        let (api_version, kind) = ("images.witgate.dev/v1".to_owned(), kind.to_owned());
        Query { api_version, kind, namespace: None, name: None, label_selector: Some(argument) }
    }
}

/// The objects that a query finds.
#[derive(Clone)]
pub enum Found<T> {
    Json(Vec<String>),
    /// Parsed once for many renders, so no render may change them.
    Kept(Result<T, String>),
}

/// The answers so far for one render, and the queries that they left open. Clones share both.
#[derive(Clone)]
pub struct Lookups<T> {
    answers: Arc<BTreeMap<Query, Found<T>>>,
    unanswered: Arc<Mutex<BTreeSet<Query>>>,
}

/// The render's result will be dropped, and the host repeats it with the answer.
#[derive(Clone, Copy, Debug)]
pub struct Unanswered;

impl std::fmt::Display for Unanswered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a lookup is not answered yet")
    }
}

impl<T> Lookups<T> {
    pub(crate) fn new(answers: BTreeMap<Query, Found<T>>) -> Self {
        Self { answers: Arc::new(answers), unanswered: Arc::default() }
    }

    pub fn find(&self, query: Query) -> Result<&Found<T>, Unanswered> {
        if let Some(objects) = self.answers.get(&query) {
            return Ok(objects);
        }
        let mut unanswered = self.lock();
        // A gathered query may never be reached, and one of a kind that is not served would fail the render.
        let is_of_same_kind = |other: &Query| (&other.api_version, &other.kind) == (&query.api_version, &query.kind);
        if unanswered.is_empty() || unanswered.iter().chain(self.answers.keys()).any(is_of_same_kind) {
            unanswered.insert(query);
        }
        Err(Unanswered)
    }

    /// Whether the render should carry on with [`PENDING`], to find more queries for the same round.
    pub fn is_gathering(&self) -> bool {
        self.answers.len() >= ASKED_ONE_BY_ONE && !self.lock().is_empty()
    }

    pub(crate) fn unanswered(&self) -> Vec<Query> {
        self.lock().iter().cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeSet<Query>> {
        self.unanswered.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
