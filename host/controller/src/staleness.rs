//! How old this replica's view of the cluster is, and which policies that concerns.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use witgate_api::model::READER;
use witgate_cluster::{BrokenWatch, WatchError, service_account_user};

use crate::{
    Services,
    admission::{Coverage, Dependents, Obstacle, StaleWatch},
};

const PERIOD: Duration = Duration::from_millis(500);
/// A watch that has been broken for this long counts as stale.
pub(crate) const STALE_AFTER: Duration = Duration::from_secs(2);
/// How long a watch may fail without being refused, while the API server is up, before statuses say so.
const REPORT_AFTER: Duration = Duration::from_secs(10);

/// Clones share everything.
#[derive(Clone)]
pub(crate) struct WatchHealth {
    services: Services,
    /// The user who reads `data.inventory`.
    reader: String,
    findings: Arc<Mutex<Findings>>,
}

#[derive(Clone, Default)]
pub(crate) struct Findings {
    /// What keeps this replica from doing its job.
    pub(crate) problem: Option<String>,
    /// What others keep from the webhooks, a line each.
    pub(crate) narrowed: Option<String>,
    /// A watch that is broken here alone. No status tells of it, so this replica must not be the one that answers.
    pub(crate) lag_behind_holder: Option<WatchError>,
    healthy_holder_since: Option<Instant>,
}

impl WatchHealth {
    pub(crate) fn new(services: &Services) -> Self {
        let reader = service_account_user(&services.namespace, READER);
        Self { services: services.clone(), reader, findings: Arc::default() }
    }

    /// The controller's own broken watches and those of synced data, each with the policies that rest on it.
    pub(crate) fn broken(&self) -> Vec<(BrokenWatch, Option<Dependents>)> {
        let with_dependents = |watch: BrokenWatch| {
            let dependents = match watch.impersonated.as_deref() {
                None => Dependents::of(&watch.error.target.resource, &self.services.formats),
                // Audit watches metadata alone, and a refusal shows in the status of whatever reads the kind.
                Some(user)
                    if user == self.reader && !watch.error.target.metadata_only && watch.error.refusal.is_none() =>
                {
                    Some(Dependents::InventoryReaders)
                }
                Some(_) => return None,
            };
            Some((watch, dependents))
        };
        let mut broken: Vec<_> =
            self.services.cluster.broken_watches().into_iter().filter_map(with_dependents).collect();
        broken.sort_by_cached_key(|(watch, _)| watch.error.target.resource.plural.clone());
        broken
    }

    pub(crate) fn unreachable_for(&self) -> Option<Duration> {
        self.services.cluster.unreachable_for()
    }

    pub(crate) fn findings(&self) -> Findings {
        self.findings.lock().clone()
    }

    /// Notes whether another replica is renewing the lease and shows no problem in it.
    pub(crate) fn see_holder(&self, is_healthy: bool) {
        let since = &mut self.findings.lock().healthy_holder_since;
        *since = is_healthy.then(|| since.unwrap_or_else(Instant::now));
    }

    /// Keeps the stale watches in `coverage` current, for ever.
    pub(crate) async fn follow(self, coverage: watch::Sender<Coverage>) {
        // Holding the lease shows that the API server is up. So its return is not followed by a write of every status.
        let mut leading_since = Instant::now();
        loop {
            if !*self.services.leader.borrow() {
                leading_since = Instant::now();
            }
            let (mut stale, mut worst, mut lag) = (Vec::new(), None, None);
            let healthy_for =
                self.findings.lock().healthy_holder_since.map(|since| since.elapsed()).unwrap_or_default();
            for (BrokenWatch { error, broken_for, .. }, dependents) in self.broken() {
                let is_refused = error.refusal.is_some() && broken_for >= STALE_AFTER;
                let is_lasting = is_refused || broken_for.min(leading_since.elapsed()) >= REPORT_AFTER;
                let fix = if is_refused { "; `helm upgrade` restores witgate's roles and CRDs" } else { "" };
                let message = is_lasting.then(|| format!("the controller's view is out of date: {error}{fix}"));
                worst = worst.or(message.clone());
                if let Some(dependents) = dependents {
                    let obstacle = message.map(|message| Obstacle { reason: "StaleView", message });
                    stale.push(StaleWatch { resource: error.target.resource.clone(), dependents, obstacle });
                    lag = lag.or((broken_for.min(healthy_for) >= STALE_AFTER).then_some(error));
                }
            }
            coverage.send_if_modified(|old| std::mem::replace(&mut old.obstacles.stale, stale) != old.obstacles.stale);
            let rules = coverage.borrow().obstacles.rules.as_ref().map(|obstacle| obstacle.message.clone());
            let narrowed = coverage.borrow().obstacles.narrowed.notices.join("\n");
            {
                let mut findings = self.findings.lock();
                findings.narrowed = (!narrowed.is_empty()).then_some(narrowed);
                findings.problem = rules.or(worst);
                findings.lag_behind_holder = lag;
            }
            sleep(PERIOD).await;
        }
    }
}
