//! Remembers what policies look up, so that a pass asks each question once and a round can tell whose answer changed.

use std::{collections::HashMap, sync::Arc};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::OnceCell;
use witgate_api::model::Principal;
use witgate_evaluate::{Lookup, World, WorldError};

use crate::audit::fingerprint;

/// Past this many bytes of answers, all are forgotten.
const ROOM: usize = 16 << 20;
/// What an answer costs besides its objects.
const OVERHEAD: usize = 512;

pub(crate) type Question = (Principal, Lookup);
type Answer = Result<Vec<String>, WorldError>;
type Cell = Arc<OnceCell<(Arc<Probe>, Answer)>>;

/// A lookup that a verdict follows from.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Probe {
    pub(crate) question: Question,
    /// None if there was no telling.
    pub(crate) answer: Option<u64>,
}

/// Serves one owner during one pass.
pub(crate) struct Memo {
    world: Arc<dyn World>,
    answers: Mutex<(HashMap<Question, Cell>, usize)>,
}

impl Memo {
    pub(crate) fn new(world: Arc<dyn World>) -> Self {
        Self { world, answers: Mutex::default() }
    }

    pub(crate) fn forget(&self) {
        *self.answers.lock() = Default::default();
    }

    pub(crate) async fn ask(&self, question: Question) -> (Arc<Probe>, Answer) {
        let cell = self.answers.lock().0.entry(question.clone()).or_default().clone();
        cell.get_or_init(|| self.fetch(question)).await.clone()
    }

    async fn fetch(&self, question: Question) -> (Arc<Probe>, Answer) {
        let answer = self.world.lookup(&question.0, &question.1).await;
        let mut answers = self.answers.lock();
        answers.1 += OVERHEAD + answer.iter().flatten().map(String::len).sum::<usize>();
        if answers.1 > ROOM {
            *answers = Default::default();
        }
        let is_known = !matches!(answer, Err(WorldError::Unavailable(_)));
        let told = is_known.then(|| fingerprint(answer.as_ref().map_err(ToString::to_string)));
        (Arc::new(Probe { question, answer: told }), answer)
    }
}

/// The world as the policies of one object see it.
pub(crate) struct Witness<'a> {
    pub(crate) memo: &'a Memo,
    pub(crate) probes: Mutex<Vec<Arc<Probe>>>,
}

impl World for Witness<'_> {
    fn namespace<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Value>>, WorldError>> {
        self.memo.world.namespace(name)
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> BoxFuture<'a, Result<bool, WorldError>> {
        self.memo.world.is_namespaced(api_version, kind)
    }

    fn lookup<'a>(&'a self, as_whom: &'a Principal, lookup: &'a Lookup) -> BoxFuture<'a, Answer> {
        Box::pin(async move {
            let (probe, answer) = self.memo.ask((as_whom.clone(), lookup.clone())).await;
            self.probes.lock().push(probe);
            answer
        })
    }
}
