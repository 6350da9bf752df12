//! Derives the webhook rules from the policies in force. Every replica checks that the API server has them, and the
//! lease holder has them written.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use itertools::Itertools;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use witgate_api::resources::KindSelector;
use witgate_cluster::Catalog;
use witgate_evaluate::{ClusterFacts, Lane, PolicySet};
use witgate_reconcile::{Problem, Reason};

use super::{
    narrowing::Narrowings,
    rollout::{DenyLane, LabelsByNamespace, Namespaces},
    rollout_route_of, route_of,
    rules::EntryRules,
    writer::{RulesByRoute, are_stored},
};
use crate::{
    Services,
    admission::{Coverage, Obstacle, known_kinds},
    publish,
};

/// How long an API server may take to act on a change that a watch has shown.
const PROPAGATION: Duration = Duration::from_millis(200);
/// How long to wait for one set's rules, before looking at why they are not stored and at newer policies.
const ROUND_TIMEOUT: Duration = Duration::from_secs(2);
/// Rules that are still missing by then are a failure, whatever the cause.
const FAILURE_AFTER: Duration = Duration::from_secs(10);
const RECHECK: Duration = Duration::from_millis(500);

const SWITCHED_OFF: &str = "enforcement is switched off: the webhook configurations named witgate are missing or \
    incomplete; `helm upgrade` with webhook.enabled=true restores them";

pub(super) struct RuleSync {
    pub(super) sets: watch::Receiver<Option<Arc<PolicySet>>>,
    pub(super) services: Services,
    pub(super) namespaces: Namespaces,
    pub(super) to_write: watch::Sender<Option<Arc<RulesByRoute>>>,
    pub(super) problem: watch::Receiver<Option<Problem>>,
    pub(super) coverage: watch::Sender<Coverage>,
}

/// A set, and the rules that it needs.
#[derive(Clone)]
struct SetRules {
    set: Arc<PolicySet>,
    catalog: Arc<Catalog>,
    namespaces: Arc<LabelsByNamespace>,
    rules: Arc<RulesByRoute>,
}

impl SetRules {
    fn is_of(&self, set: &Arc<PolicySet>, catalog: &Arc<Catalog>, namespaces: &Arc<LabelsByNamespace>) -> bool {
        Arc::ptr_eq(&self.set, set) && Arc::ptr_eq(&self.catalog, catalog) && Arc::ptr_eq(&self.namespaces, namespaces)
    }
}

#[derive(Default)]
struct SyncState {
    latest: Option<SetRules>,
    /// One set at a time, so that however fast policies change, each round ends and takes in all changes so far.
    awaited: Option<(SetRules, Instant)>,
    confirmed: Option<SetRules>,
    /// Since when the latest set has been without its rules.
    behind_since: Option<Instant>,
    leading: bool,
    /// Whether a selector that someone has added tests the labels of Namespaces.
    reads_labels: bool,
}

impl RuleSync {
    pub(super) async fn run(mut self) {
        let mut state = SyncState::default();
        loop {
            self.round(&mut state).await;
            if state.awaited.is_none() && state.latest.is_some() && state.behind_since.is_some() {
                continue;
            }
            tokio::select! {
                Ok(()) = self.sets.changed() => {}
                Ok(()) = self.services.catalog.changed() => {}
                Ok(()) = self.services.configurations.changed() => {}
                Ok(()) = self.services.leader.changed() => {}
                () = self.namespaces.changed() => {}
                () = sleep(RECHECK), if state.behind_since.is_some() || state.reads_labels => {}
            }
        }
    }

    async fn round(&mut self, state: &mut SyncState) {
        let set = self.sets.borrow_and_update().clone();
        let catalog = self.services.catalog.borrow_and_update().clone();
        let leading = *self.services.leader.borrow_and_update();
        // A new lease holder gets its own time to write the rules.
        if !std::mem::replace(&mut state.leading, leading) && leading {
            state.behind_since = None;
        }
        self.services.configurations.mark_unchanged();
        let Some(set) = set else { return };
        let behind_for = state.behind_since.get_or_insert_with(Instant::now).elapsed();
        let Some(catalog) = catalog else {
            if behind_for >= FAILURE_AFTER {
                let obstacle = not_stored("the cluster's kinds are not known; the controller's log says why");
                self.announce(None, Some(obstacle));
            }
            return;
        };
        let namespaces = self.namespaces.read(&self.services.cluster, &set).await;
        let latest = state.latest.take().filter(|latest| latest.is_of(&set, &catalog, &namespaces));
        let latest =
            state.latest.insert(latest.unwrap_or_else(|| self.derive_latest(set, catalog, namespaces))).clone();
        if self.coverage.borrow().facts.is_none() {
            self.announce_facts(&latest);
        }
        self.announce_narrowing(state, &latest.set).await;
        state.awaited.take_if(|(_, since)| since.elapsed() >= ROUND_TIMEOUT);
        let awaited = state.awaited.get_or_insert_with(|| (latest.clone(), Instant::now())).0.clone();
        publish(&self.to_write, leading.then(|| awaited.rules.clone()));

        // The lease holder's write of the awaited rules may still be on its way, and replace the latest.
        let latest_counts = !leading || latest.rules == awaited.rules;
        let stored = match (self.is_stored(&latest), self.is_stored(&awaited)) {
            (None, _) => {
                state.awaited = None;
                state.confirmed = None;
                state.behind_since = None;
                self.announce_facts(&latest);
                self.announce(None, Some(Obstacle { reason: "EnforcementOff", message: SWITCHED_OFF.to_owned() }));
                return;
            }
            (Some(true), _) if latest_counts => latest.clone(),
            (_, Some(true)) => awaited,
            _ => return self.explain_delay(state, &latest.catalog, behind_for),
        };
        if state.confirmed.as_ref().is_none_or(|earlier| earlier.rules != stored.rules) {
            sleep(PROPAGATION).await;
            self.announce_narrowing(state, &latest.set).await;
        }
        self.announce_facts(&stored);
        // The one place where each replica learns that the API server acts on the rules of a set.
        stored.set.confirm_rules();
        self.announce(Some(stored.set.clone()), None);
        let is_behind = !stored.is_of(&latest.set, &latest.catalog, &latest.namespaces);
        state.awaited = None;
        state.confirmed = Some(stored);
        state.behind_since = is_behind.then(Instant::now);
    }

    fn explain_delay(&self, state: &mut SyncState, catalog: &Arc<Catalog>, behind_for: Duration) {
        if !state.leading {
            // No obstacle is named, since it would go into every status when this replica takes the lease.
            if behind_for >= FAILURE_AFTER {
                if self.coverage.borrow().set.is_some() {
                    tracing::warn!("the lease holder has not written the webhook rules for this replica's policies");
                }
                self.announce(None, None);
            }
            return;
        }
        let cause = match self.problem.borrow().clone() {
            Some(problem) if behind_for >= ROUND_TIMEOUT && problem.reason != Reason::Unavailable => {
                problem.to_string()
            }
            _ if behind_for < FAILURE_AFTER => return,
            Some(problem) => problem.to_string(),
            None => "the webhook configurations do not keep what is written to them".to_owned(),
        };
        // The earlier policies are still sent their requests, unless their rules have been lost or are too few by now.
        if let Some(earlier) = state.confirmed.take_if(|earlier| !Arc::ptr_eq(&earlier.catalog, catalog)) {
            state.confirmed = Some(self.derive(earlier.set, catalog.clone(), earlier.namespaces));
        }
        state.confirmed.take_if(|earlier| self.is_stored(earlier) != Some(true));
        self.announce(state.confirmed.as_ref().map(|earlier| earlier.set.clone()), Some(not_stored(&cause)));
    }

    /// None if enforcement is switched off.
    fn is_stored(&self, derived: &SetRules) -> Option<bool> {
        let stored = self.services.configurations.borrow();
        stored.as_ref().map_or(Some(false), |stored| are_stored(&derived.rules, stored))
    }

    async fn announce_narrowing(&self, state: &mut SyncState, set: &PolicySet) {
        let narrowings = Narrowings::of(&self.services);
        state.reads_labels = narrowings.read_labels();
        let narrowed = narrowings.apply_to(set, &self.services.world).await;
        self.coverage.send_if_modified(|coverage| {
            let earlier = std::mem::replace(&mut coverage.obstacles.narrowed, narrowed);
            let narrowed = &coverage.obstacles.narrowed;
            for notice in narrowed.notices.iter().filter(|notice| !earlier.notices.contains(notice)) {
                tracing::warn!("{notice}");
            }
            earlier != *narrowed
        });
    }

    fn announce_facts(&self, SetRules { set, catalog, .. }: &SetRules) {
        let facts = ClusterFacts::new(known_kinds(catalog), set, self.services.exempt_namespaces.clone());
        // This task is the only writer of the facts.
        if self.coverage.borrow().facts.as_deref() != Some(&facts) {
            self.coverage.send_modify(|coverage| coverage.facts = Some(Arc::new(facts)));
        }
    }

    fn announce(&self, set: Option<Arc<PolicySet>>, obstacle: Option<Obstacle>) {
        self.coverage.send_if_modified(|coverage| {
            let is_same_set = coverage.set.as_ref().map(Arc::as_ptr) == set.as_ref().map(Arc::as_ptr);
            let earlier = std::mem::replace(&mut coverage.obstacles.rules, obstacle.clone());
            match (&earlier, &obstacle) {
                (_, Some(Obstacle { message, .. })) if earlier != obstacle => tracing::warn!("{message}"),
                (Some(_), None) if set.is_some() => tracing::info!("the webhook rules are stored"),
                _ => {}
            }
            coverage.set = set;
            !is_same_set || earlier != obstacle
        });
    }

    fn derive_latest(
        &self,
        set: Arc<PolicySet>,
        catalog: Arc<Catalog>,
        namespaces: Arc<LabelsByNamespace>,
    ) -> SetRules {
        let mut undiscovered = BTreeMap::new();
        if !catalog.unavailable().is_empty() {
            let tenant_rules = self.services.options.tenant_rules();
            for loaded in set.policies() {
                let named = &loaded.policy().matches.kinds;
                let kinds = if loaded.id().namespace.is_some() { tenant_rules.narrow(named) } else { named.clone() };
                let obstacle = kinds.iter().find_map(|selector| unknown_kind(selector, &catalog));
                undiscovered.extend(obstacle.map(|obstacle| (loaded.id().clone(), obstacle)));
            }
        }
        self.coverage.send_if_modified(|old| {
            std::mem::replace(&mut old.obstacles.undiscovered, undiscovered) != old.obstacles.undiscovered
        });
        self.derive(set, catalog, namespaces)
    }

    fn derive(&self, set: Arc<PolicySet>, catalog: Arc<Catalog>, namespaces: Arc<LabelsByNamespace>) -> SetRules {
        let (mut rules, now) = (RulesByRoute::new(), SystemTime::now());
        for (mutating, lane) in [false, true].into_iter().cartesian_product(Lane::ALL) {
            let mut interests = set.interests(lane, mutating);
            interests.retain(|interest| interest.namespace.as_ref().is_none_or(|name| !self.services.is_exempt(name)));
            if lane.fail_closed {
                let divided = DenyLane { set: &set, lane, mutating, catalog: &catalog, namespaces: &namespaces, now };
                let routes = [route_of(mutating, lane), rollout_route_of(mutating, lane)];
                rules.extend(routes.into_iter().zip(divided.entries(interests)));
            } else {
                rules.insert(route_of(mutating, lane), EntryRules::new(&interests, lane.tenant, &catalog));
            }
        }
        SetRules { set, catalog, namespaces, rules: Arc::new(rules) }
    }
}

fn not_stored(cause: &str) -> Obstacle {
    Obstacle { reason: "RulesNotStored", message: format!("the webhook rules cannot be written: {cause}") }
}

/// A wildcard needs no discovery, and a kind that a wildcard group finds elsewhere is taken to mean that one.
fn unknown_kind(selector: &KindSelector, catalog: &Catalog) -> Option<Obstacle> {
    if selector.kinds.iter().any(|kind| kind == "*") {
        return None;
    }
    catalog.unavailable().iter().find_map(|(group, cause)| {
        let is_named = selector.api_groups.contains(group);
        let is_known =
            |kind: &str| catalog.iter().any(|served| served.kind == kind && (!is_named || served.kind_group == *group));
        let kind = selector.kinds.iter().find(|kind| selector.covers(group, kind) && !is_known(kind))?;
        let message =
            format!("no webhook rule can be written for {kind} in {group}: {cause}; repair or delete that APIService");
        Some(Obstacle { reason: "DiscoveryDown", message })
    })
}
