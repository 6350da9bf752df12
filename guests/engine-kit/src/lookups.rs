//! Makes the host's rounds of queries and answers look like calls.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::{Answer, Query};

/// Up to this many answers, a template stops at its first unanswered query, so it asks for nothing it does not need.
/// A template with more would run out of rounds, so it carries on and gathers the other queries of the same kind.
const ASKED_ONE_BY_ONE: usize = 16;

/// The answers so far for one render, and the queries that they left open. Clones share both.
#[derive(Clone)]
pub struct Lookups {
    answers: Arc<BTreeMap<Query, Vec<String>>>,
    unanswered: Arc<Mutex<BTreeSet<Query>>>,
}

impl Lookups {
    pub(crate) fn new(answers: Vec<Answer>) -> Self {
        let answers = answers.into_iter().map(|answer| (answer.query, answer.objects)).collect();
        Self { answers: Arc::new(answers), unanswered: Arc::default() }
    }

    /// The objects that a query finds, as JSON. An error must end the render, which the host then repeats.
    pub fn find(&self, query: Query) -> Result<&[String], &'static str> {
        const WAITING: &str = "a lookup is not answered yet";
        if let Some(objects) = self.answers.get(&query) {
            return Ok(objects);
        }
        let mut unanswered = self.lock();
        if unanswered.first().is_some_and(|open| (&open.api_version, &open.kind) != (&query.api_version, &query.kind)) {
            return Err(WAITING);
        }
        unanswered.insert(query);
        if self.answers.len() < ASKED_ONE_BY_ONE { Err(WAITING) } else { Ok(&[]) }
    }

    pub(crate) fn unanswered(&self) -> Vec<Query> {
        self.lock().iter().cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeSet<Query>> {
        self.unanswered.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
