//! Remembers what policies look up, so that a pass makes each lookup once and a round can tell whose answer changed.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use witgate_api::model::Principal;
use witgate_evaluate::{Found, Freshness, Lookup, World, WorldError};

use super::fingerprint;
use crate::world::{LookupHook, LookupResult};

/// Past this many bytes of answers, all are forgotten.
const CAPACITY: usize = 16 << 20;
/// What an answer costs besides its objects.
const OVERHEAD: usize = 512;

pub(crate) type Query = (Principal, Lookup);
type Cell = Arc<OnceCell<(Arc<RecordedLookup>, LookupResult)>>;

/// A lookup that a verdict follows from.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct RecordedLookup {
    pub(crate) query: Query,
    /// The fingerprint of the answer. None if the API server was unavailable.
    pub(crate) answer: Option<u64>,
}

/// Serves one owner during one pass.
#[derive(Default)]
pub(crate) struct LookupCache {
    /// The answers, and their size in bytes.
    answers: Mutex<(HashMap<Query, Cell>, usize)>,
}

impl LookupCache {
    pub(crate) fn forget(&self) {
        *self.answers.lock() = Default::default();
    }

    pub(crate) async fn ask(&self, world: &dyn World, query: Query) -> (Arc<RecordedLookup>, LookupResult) {
        let cell = self.answers.lock().0.entry(query.clone()).or_default().clone();
        cell.get_or_init(|| self.fetch(world, query)).await.clone()
    }

    async fn fetch(&self, world: &dyn World, query: Query) -> (Arc<RecordedLookup>, LookupResult) {
        // The reader's lookups are witgate's own, of single objects, and must not start a watch of their kind.
        let freshness = if query.0 == Principal::reader() { Freshness::now() } else { Freshness::Watched };
        let answer = world.lookup(&query.0, &query.1, freshness).await;
        let mut answers = self.answers.lock();
        answers.1 += OVERHEAD + answer.as_ref().map_or(0, Found::bytes);
        if answers.1 > CAPACITY {
            *answers = Default::default();
        }
        let is_known = !matches!(answer, Err(WorldError::Unavailable(_)));
        let digest = is_known.then(|| {
            fingerprint(answer.as_ref().map(|found| Vec::from_iter(found.iter())).map_err(ToString::to_string))
        });
        (Arc::new(RecordedLookup { query, answer: digest }), answer)
    }
}

/// Answers the lookups for one object from the cache, and records them.
pub(crate) struct LookupRecorder<'a> {
    pub(crate) cache: &'a LookupCache,
    pub(crate) lookups: Mutex<Vec<Arc<RecordedLookup>>>,
}

impl LookupHook for LookupRecorder<'_> {
    async fn lookup(&self, world: &dyn World, as_whom: &Principal, lookup: &Lookup, _: Freshness) -> LookupResult {
        let (recorded, answer) = self.cache.ask(world, (as_whom.clone(), lookup.clone())).await;
        self.lookups.lock().push(recorded);
        answer
    }
}
