//! How old this replica's view of the cluster is, and which policies that concerns.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use witgate_api::{format::Formats, model::READER};
use witgate_cluster::{BrokenWatch, Cluster, WatchError, service_account_user};

use crate::admission::{Coverage, Dependants, Obstacle, StaleView};

const PERIOD: Duration = Duration::from_millis(500);
/// A watch that has been broken for this long is no longer a moment's break.
pub(crate) const BRIEF: Duration = Duration::from_secs(2);
/// How long a watch may fail without being refused, while the API server is up, before statuses say so.
const PATIENCE: Duration = Duration::from_secs(10);

/// Clones share everything.
#[derive(Clone)]
pub(crate) struct Views {
    cluster: Cluster,
    /// The user who reads `data.inventory`.
    reader: String,
    formats: Arc<Formats>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    problem: Option<String>,
    narrowed: Option<String>,
    sound_holder_since: Option<Instant>,
    lag_behind_holder: Option<WatchError>,
}

impl Views {
    pub(crate) fn new(cluster: Cluster, namespace: &str, formats: Arc<Formats>) -> Self {
        Self { cluster, reader: service_account_user(namespace, READER), formats, state: Arc::default() }
    }

    /// The controller's own broken watches and those of synced data, each with the policies that rest on it.
    pub(crate) fn broken(&self) -> Vec<(BrokenWatch, Option<Dependants>)> {
        let with_dependants = |watch: BrokenWatch| {
            let dependants = match watch.impersonated.as_deref() {
                None => Dependants::of(&watch.error.target.resource, &self.formats),
                // Audit watches metadata alone, and a refusal shows in the status of whatever reads the kind.
                Some(user)
                    if user == self.reader && !watch.error.target.metadata_only && watch.error.refusal.is_none() =>
                {
                    Some(Dependants::InventoryReaders)
                }
                Some(_) => return None,
            };
            Some((watch, dependants))
        };
        let mut broken: Vec<_> = self.cluster.broken_watches().into_iter().filter_map(with_dependants).collect();
        broken.sort_by_cached_key(|(watch, _)| watch.error.target.resource.plural.clone());
        broken
    }

    pub(crate) fn unreachable_for(&self) -> Option<Duration> {
        self.cluster.unreachable_for()
    }

    /// What keeps this replica from doing its job.
    pub(crate) fn problem(&self) -> Option<String> {
        self.state.lock().problem.clone()
    }

    /// What others keep from the webhooks, a line each.
    pub(crate) fn narrowed(&self) -> Option<String> {
        self.state.lock().narrowed.clone()
    }

    /// Notes whether another replica is renewing the lease and shows no problem in it.
    pub(crate) fn see_holder(&self, is_sound: bool) {
        let since = &mut self.state.lock().sound_holder_since;
        *since = is_sound.then(|| since.unwrap_or_else(Instant::now));
    }

    /// A watch that is broken here alone. No status tells of it, so this replica must not be the one that answers.
    pub(crate) fn lag_behind_holder(&self) -> Option<WatchError> {
        self.state.lock().lag_behind_holder.clone()
    }

    /// Keeps the stale views in `coverage` current, for ever.
    pub(crate) async fn follow(self, leading: watch::Receiver<bool>, coverage: watch::Sender<Coverage>) {
        // Holding the lease shows that the API server is up. So its return is not followed by a write of every status.
        let mut leading_since = Instant::now();
        loop {
            if !*leading.borrow() {
                leading_since = Instant::now();
            }
            let (mut stale, mut worst, mut lag) = (Vec::new(), None, None);
            let sound_for = self.state.lock().sound_holder_since.map(|since| since.elapsed()).unwrap_or_default();
            for (BrokenWatch { error, broken_for, .. }, dependants) in self.broken() {
                let is_refused = error.refusal.is_some() && broken_for >= BRIEF;
                let is_lasting = is_refused || broken_for.min(leading_since.elapsed()) >= PATIENCE;
                let fix = if is_refused { "; `helm upgrade` restores witgate's roles and CRDs" } else { "" };
                let message = is_lasting.then(|| format!("the controller's view is out of date: {error}{fix}"));
                worst = worst.or(message.clone());
                if let Some(dependants) = dependants {
                    let obstacle = message.map(|message| Obstacle { reason: "StaleView", message });
                    stale.push(StaleView { resource: error.target.resource.clone(), dependants, obstacle });
                    lag = lag.or((broken_for.min(sound_for) >= BRIEF).then_some(error));
                }
            }
            coverage.send_if_modified(|old| std::mem::replace(&mut old.obstacles.stale, stale) != old.obstacles.stale);
            let rules = coverage.borrow().obstacles.rules.as_ref().map(|obstacle| obstacle.message.clone());
            let narrowed = coverage.borrow().obstacles.narrowed.notices.join("\n");
            {
                let mut state = self.state.lock();
                state.narrowed = (!narrowed.is_empty()).then_some(narrowed);
                (state.problem, state.lag_behind_holder) = (rules.or(worst), lag);
            }
            sleep(PERIOD).await;
        }
    }
}
