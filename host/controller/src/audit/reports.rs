//! Keeps the Reports equal to the board.

mod definitions;
mod shards;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};
use witgate_evaluate::World;
use witgate_reconcile::{CollectionKeeper, ObjectKey, Problem, Reason, retry_delay};

use self::definitions::ReportKind;
use crate::{
    Services,
    audit::{
        board::{Board, Doubtful, Topic},
        case::Sheet,
    },
};

pub(crate) const GROUP: &str = "openreports.io";
/// Sheets that are written at a time.
const WRITERS: usize = 4;
/// A platform that refuses writes in its namespaces, as GKE Autopilot does, will not change its mind soon.
const RETRY_WHERE_EXEMPT: Duration = Duration::from_secs(3600);

struct Shelves {
    namespaced: CollectionKeeper,
    cluster: CollectionKeeper,
    world: Arc<dyn World>,
}

/// What is known of one sheet's Reports.
#[derive(Default)]
struct Written {
    /// Each that may exist, with the fingerprint of what was last put into it.
    reports: HashMap<ObjectKey, Option<u64>>,
    failures: u32,
}

pub(crate) async fn run(services: Services, world: Arc<dyn World>, board: Arc<Board>) {
    let account = services.cluster.account();
    let _keepers = definitions::install(account).await;
    let shelf = |kind: ReportKind| {
        let board = board.clone();
        CollectionKeeper::spawn(account, &kind.resource(), move |key| match key {
            Some(key) => shards::topic_of(key).into_iter().for_each(|topic| board.doubt(topic, Some(key.clone()))),
            None => board.wake.notify_one(),
        })
    };
    let shelves = Shelves { namespaced: shelf(ReportKind::Namespaced), cluster: shelf(ReportKind::Cluster), world };
    let mut written: HashMap<Topic, Written> = HashMap::new();
    let mut retries: HashMap<Topic, Instant> = HashMap::new();
    let (mut busy, mut jobs) = (HashSet::new(), FuturesUnordered::new());
    loop {
        let is_usable = shelves.is_usable(&board, written.keys());
        while is_usable
            && jobs.len() < WRITERS
            && let Some(Doubtful { topic, sheet, namespace_uid, seen }) = board.take(|topic| !busy.contains(topic))
        {
            let mut known = written.remove(&topic).unwrap_or_default();
            for key in seen {
                known.reports.entry(key).or_default();
            }
            retries.remove(&topic);
            busy.insert(topic.clone());
            jobs.push(shelves.write(topic, sheet, namespace_uid, known));
        }
        let retry = retries.values().min().copied();
        tokio::select! {
            () = board.wake.notified() => {}
            Some((topic, mut known, outcome)) = jobs.next() => {
                busy.remove(&topic);
                let is_exempt = services.is_exempt(&topic.namespace);
                retries.extend(known.note(&topic, outcome, is_exempt).map(|at| (topic.clone(), at)));
                if !known.reports.is_empty() {
                    written.insert(topic, known);
                }
            }
            () = sleep_until(retry.unwrap_or_else(Instant::now)), if retry.is_some() => {
                retries.extract_if(|_, at| *at <= Instant::now()).for_each(|(topic, _)| board.doubt(topic, None));
            }
        }
    }
}

impl Written {
    /// Gives when to try again.
    fn note(&mut self, topic: &Topic, outcome: Result<(), Problem>, is_exempt: bool) -> Option<Instant> {
        let earlier = std::mem::take(&mut self.failures);
        let problem = outcome.err()?;
        if earlier == 0 {
            tracing::warn!(namespace = topic.namespace, %problem, "cannot write a Report");
        }
        self.failures = earlier.saturating_add(1);
        let is_closed = is_exempt && matches!(problem.reason, Reason::Forbidden | Reason::Refused);
        Some(Instant::now() + if is_closed { RETRY_WHERE_EXEMPT } else { retry_delay(problem.reason, earlier) })
    }
}

impl Shelves {
    /// Whether both have been listed. After each new list, every Report is in doubt.
    fn is_usable<'a>(&self, board: &Board, topics: impl Iterator<Item = &'a Topic>) -> bool {
        let both = [&self.namespaced, &self.cluster];
        if !both.iter().all(|shelf| shelf.is_synced()) {
            return false;
        }
        let listed: Vec<_> = both.iter().filter_map(|shelf| shelf.newly_listed()).collect();
        if !listed.is_empty() {
            topics.for_each(|topic| board.doubt(topic.clone(), None));
        }
        for key in listed.into_iter().flatten() {
            if let Some(topic) = shards::topic_of(&key) {
                board.doubt(topic, Some(key));
            }
        }
        true
    }

    fn of(&self, key: &ObjectKey) -> &CollectionKeeper {
        if key.namespace.is_some() { &self.namespaced } else { &self.cluster }
    }

    async fn write(
        &self,
        topic: Topic,
        sheet: Sheet,
        namespace_uid: Option<String>,
        mut known: Written,
    ) -> (Topic, Written, Result<(), Problem>) {
        let outcome = match self.check_namespace(&topic.namespace, namespace_uid).await {
            Ok(()) => self.replace(&topic, &sheet, &mut known.reports).await,
            Err(problem) => Err(problem),
        };
        (topic, known, outcome)
    }

    /// A worker posts only when it has caught up, so its last sheet may be about an earlier namespace of this name.
    async fn check_namespace(&self, name: &str, judged_uid: Option<String>) -> Result<(), Problem> {
        let Some(judged_uid) = judged_uid else { return Ok(()) };
        let current = self.world.namespace(name).await;
        let current = current.map_err(|error| Problem::new(Reason::Unavailable, error.to_string()))?;
        if current.is_some_and(|namespace| namespace["metadata"]["uid"] == judged_uid) {
            return Ok(());
        }
        Err(Problem::new(Reason::Unavailable, "the namespace that was audited has been deleted"))
    }

    /// A result that moves to another Report is for a moment in both, and never in neither.
    async fn replace(
        &self,
        topic: &Topic,
        sheet: &Sheet,
        known: &mut HashMap<ObjectKey, Option<u64>>,
    ) -> Result<(), Problem> {
        let mut obsolete: HashSet<_> = known.keys().cloned().collect();
        for shard in shards::of(topic, sheet) {
            let (shelf, content) = (self.of(&shard.key), Some(shard.fingerprint()));
            obsolete.remove(&shard.key);
            let written = known.entry(shard.key.clone()).or_default();
            if *written != content || !shelf.holds(&shard.key) {
                *written = None;
                shelf.put(shard.report(&topic.namespace)).await?;
                *written = content;
            }
        }
        for key in obsolete {
            self.of(&key).remove(&key).await?;
            known.remove(&key);
        }
        Ok(())
    }
}
