//! Keeps the Reports equal to the stored results.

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
use super::{
    result::NamespaceResults,
    store::{ReportScope, ResultStore, StaleReports},
};
use crate::Services;

pub(crate) const GROUP: &str = "openreports.io";
/// Scopes that are written at a time.
const WRITERS: usize = 4;
/// A platform that refuses writes in its namespaces, as GKE Autopilot does, will not change its mind soon.
const RETRY_WHERE_EXEMPT: Duration = Duration::from_secs(3600);

struct ReportKeepers {
    namespaced: CollectionKeeper,
    cluster: CollectionKeeper,
    world: Arc<dyn World>,
}

/// What is known of one scope's Reports.
#[derive(Default)]
struct Written {
    /// Each Report that may exist, with the fingerprint of what was last put into it.
    reports: HashMap<ObjectKey, Option<u64>>,
    failures: u32,
}

pub(crate) async fn run(services: Services, world: Arc<dyn World>, store: Arc<ResultStore>) {
    let account = services.cluster.account();
    let _keepers = definitions::install(account).await;
    let keeper = |kind: ReportKind| {
        let store = store.clone();
        CollectionKeeper::spawn(account, &kind.resource(), move |key| match key {
            Some(key) => note_report(&store, key.clone()),
            None => store.wake.notify_one(),
        })
    };
    let keepers =
        ReportKeepers { namespaced: keeper(ReportKind::Namespaced), cluster: keeper(ReportKind::Cluster), world };
    let mut written: HashMap<ReportScope, Written> = HashMap::new();
    let mut retries: HashMap<ReportScope, Instant> = HashMap::new();
    let (mut busy, mut jobs) = (HashSet::new(), FuturesUnordered::new());
    loop {
        let is_usable = keepers.is_usable(&store, written.keys());
        while is_usable
            && jobs.len() < WRITERS
            && let Some(stale) = store.take(|scope| !busy.contains(scope))
        {
            let known = written.remove(&stale.scope).unwrap_or_default();
            retries.remove(&stale.scope);
            busy.insert(stale.scope.clone());
            jobs.push(keepers.write(stale, known));
        }
        let retry = retries.values().min().copied();
        tokio::select! {
            () = store.wake.notified() => {}
            Some((scope, mut known, result)) = jobs.next() => {
                busy.remove(&scope);
                let is_exempt = services.is_exempt(&scope.namespace);
                if let Some(retry) = known.note(&scope, result, is_exempt) {
                    retries.insert(scope.clone(), retry);
                }
                if !known.reports.is_empty() {
                    written.insert(scope, known);
                }
            }
            () = sleep_until(retry.unwrap_or_else(Instant::now)), if retry.is_some() => {
                retries.extract_if(|_, at| *at <= Instant::now()).for_each(|(scope, _)| store.mark_stale(scope, None));
            }
        }
    }
}

/// For a Report that a watch has shown.
fn note_report(store: &ResultStore, key: ObjectKey) {
    if let Some(scope) = shards::scope_of(&key) {
        store.mark_stale(scope, Some(key));
    }
}

impl Written {
    /// Gives when to try again.
    fn note(&mut self, scope: &ReportScope, result: Result<(), Problem>, is_exempt: bool) -> Option<Instant> {
        let earlier = std::mem::take(&mut self.failures);
        let problem = result.err()?;
        if earlier == 0 {
            tracing::warn!(namespace = scope.namespace, %problem, "cannot write a Report");
        }
        self.failures = earlier.saturating_add(1);
        let is_closed = is_exempt && matches!(problem.reason, Reason::Forbidden | Reason::Refused);
        Some(Instant::now() + if is_closed { RETRY_WHERE_EXEMPT } else { retry_delay(problem.reason, earlier) })
    }
}

impl ReportKeepers {
    /// Whether both kinds have been listed. After each new list, every Report may be wrong.
    fn is_usable<'a>(&self, store: &ResultStore, scopes: impl Iterator<Item = &'a ReportScope>) -> bool {
        let both = [&self.namespaced, &self.cluster];
        if !both.iter().all(|keeper| keeper.is_synced()) {
            return false;
        }
        let listed: Vec<_> = both.iter().filter_map(|keeper| keeper.newly_listed()).collect();
        if !listed.is_empty() {
            scopes.for_each(|scope| store.mark_stale(scope.clone(), None));
        }
        listed.into_iter().flatten().for_each(|key| note_report(store, key));
        true
    }

    fn of(&self, key: &ObjectKey) -> &CollectionKeeper {
        if key.namespace.is_some() { &self.namespaced } else { &self.cluster }
    }

    async fn write(&self, stale: StaleReports, mut known: Written) -> (ReportScope, Written, Result<(), Problem>) {
        let StaleReports { scope, results, namespace_uid, seen } = stale;
        for key in seen {
            known.reports.entry(key).or_default();
        }
        let result = match self.check_namespace(&scope.namespace, namespace_uid).await {
            Ok(()) => self.replace(&scope, &results, &mut known.reports).await,
            Err(problem) => Err(problem),
        };
        (scope, known, result)
    }

    /// A worker publishes only when it has caught up, so its results may be about an earlier namespace of this name.
    async fn check_namespace(&self, name: &str, checked_uid: Option<String>) -> Result<(), Problem> {
        let Some(checked_uid) = checked_uid else { return Ok(()) };
        let current = self.world.namespace(name).await;
        let current = current.map_err(|error| Problem::new(Reason::Unavailable, error.to_string()))?;
        if current.is_some_and(|namespace| namespace["metadata"]["uid"] == checked_uid) {
            return Ok(());
        }
        Err(Problem::new(Reason::Unavailable, "the namespace that was audited has been deleted"))
    }

    /// A result that moves to another Report is for a moment in both, and never in neither.
    async fn replace(
        &self,
        scope: &ReportScope,
        results: &NamespaceResults,
        known: &mut HashMap<ObjectKey, Option<u64>>,
    ) -> Result<(), Problem> {
        let mut obsolete: HashSet<_> = known.keys().cloned().collect();
        for shard in shards::of(scope, results) {
            let (keeper, content) = (self.of(&shard.key), Some(shard.fingerprint()));
            obsolete.remove(&shard.key);
            let written = known.entry(shard.key.clone()).or_default();
            if *written != content || !keeper.holds(&shard.key) {
                *written = None;
                keeper.put(shard.report(&scope.namespace)).await?;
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
