//! Derives the webhook rules from the policies in force. Every replica checks that the API server has them, and the
//! lease holder has them written.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use witgate_api::{model::Id, resources::KindSelector};
use witgate_cluster::Catalog;
use witgate_evaluate::{ClusterFacts, Glob, Lane, PolicySet, TenantRules};
use witgate_lookups::ClusterWorld;
use witgate_reconcile::Reason;

use crate::{
    admission::{Coverage, Obstacle, known_kinds},
    narrowing::Narrowings,
    publish,
    rules::Reach,
    stored::{PROPAGATION, Stored},
    webhooks::{Reaches, Webhooks, are_stored, route_of},
};

/// How long to wait for one set's rules, before looking at why they are not stored and at newer policies.
const PATIENCE: Duration = Duration::from_secs(2);
/// Rules that are still missing by then are a failure, whatever the cause.
const OVERDUE: Duration = Duration::from_secs(10);
const RECHECK: Duration = Duration::from_millis(500);

const SWITCHED_OFF: &str = "enforcement is switched off: the webhook configurations named witgate are missing or \
    incomplete; `helm upgrade` with webhook.enabled=true restores them";

pub(crate) struct Follower {
    pub(crate) sets: watch::Receiver<Option<Arc<PolicySet>>>,
    pub(crate) catalog: watch::Receiver<Option<Arc<Catalog>>>,
    pub(crate) stored: watch::Receiver<Option<Stored>>,
    pub(crate) leading: watch::Receiver<bool>,
    pub(crate) world: ClusterWorld,
    pub(crate) exempt_namespaces: Vec<String>,
    pub(crate) tenant_rules: TenantRules,
    pub(crate) webhooks: Arc<Webhooks>,
    pub(crate) reaches: watch::Sender<Option<Arc<Reaches>>>,
    pub(crate) coverage: watch::Sender<Coverage>,
}

/// A set, and the rules that it needs.
#[derive(Clone)]
struct Derived {
    set: Arc<PolicySet>,
    catalog: Arc<Catalog>,
    reaches: Arc<Reaches>,
}

impl Derived {
    fn is_of(&self, set: &Arc<PolicySet>, catalog: &Arc<Catalog>) -> bool {
        Arc::ptr_eq(&self.set, set) && Arc::ptr_eq(&self.catalog, catalog)
    }
}

#[derive(Default)]
struct State {
    latest: Option<Derived>,
    /// One set at a time, so that however fast policies change, each round ends and takes in all changes so far.
    awaited: Option<(Derived, Instant)>,
    confirmed: Option<Derived>,
    /// Since when the latest set has been without its rules.
    behind_since: Option<Instant>,
    leading: bool,
    /// Whether a selector that someone has added tests the labels of Namespaces.
    reads_labels: bool,
}

impl Follower {
    pub(crate) async fn run(mut self) {
        let mut state = State::default();
        loop {
            self.round(&mut state).await;
            if state.awaited.is_none() && state.latest.is_some() && state.behind_since.is_some() {
                continue;
            }
            tokio::select! {
                Ok(()) = self.sets.changed() => {}
                Ok(()) = self.catalog.changed() => {}
                Ok(()) = self.stored.changed() => {}
                Ok(()) = self.leading.changed() => {}
                () = sleep(RECHECK), if state.behind_since.is_some() || state.reads_labels => {}
                else => return,
            }
        }
    }

    async fn round(&mut self, state: &mut State) {
        let (set, catalog) = (self.sets.borrow_and_update().clone(), self.catalog.borrow_and_update().clone());
        let leading = *self.leading.borrow_and_update();
        // A new lease holder gets its own time to write the rules.
        if !std::mem::replace(&mut state.leading, leading) && leading {
            state.behind_since = None;
        }
        self.stored.mark_unchanged();
        let Some(set) = set else { return };
        let behind_for = state.behind_since.get_or_insert_with(Instant::now).elapsed();
        let Some(catalog) = catalog else {
            if behind_for >= OVERDUE {
                self.announce(
                    None,
                    Some(not_stored("the cluster's kinds are not known; the controller's log says why")),
                );
            }
            return;
        };
        let latest = state.latest.take().filter(|latest| latest.is_of(&set, &catalog));
        let latest = state.latest.insert(latest.unwrap_or_else(|| self.derive_latest(set, catalog))).clone();
        if self.coverage.borrow().facts.is_none() {
            self.announce_facts(&latest);
        }
        self.announce_narrowing(state, &latest.set).await;
        state.awaited.take_if(|(_, since)| since.elapsed() >= PATIENCE);
        let awaited = state.awaited.get_or_insert_with(|| (latest.clone(), Instant::now())).0.clone();
        publish(&self.reaches, leading.then(|| awaited.reaches.clone()));

        // The lease holder's write of the awaited rules may still be on its way, and replace the latest.
        let latest_counts = !leading || latest.reaches == awaited.reaches;
        let stored = match (self.is_stored(&latest), self.is_stored(&awaited)) {
            (None, _) => {
                (state.awaited, state.confirmed, state.behind_since) = (None, None, None);
                self.announce_facts(&latest);
                return self
                    .announce(None, Some(Obstacle { reason: "EnforcementOff", message: SWITCHED_OFF.to_owned() }));
            }
            (Some(true), _) if latest_counts => latest.clone(),
            (_, Some(true)) => awaited,
            _ => return self.explain_delay(state, &latest.catalog, behind_for),
        };
        if state.confirmed.as_ref().is_none_or(|earlier| earlier.reaches != stored.reaches) {
            sleep(PROPAGATION).await;
            self.announce_narrowing(state, &latest.set).await;
        }
        self.announce_facts(&stored);
        self.confirm(&stored.set);
        let is_behind = !stored.is_of(&latest.set, &latest.catalog);
        (state.awaited, state.confirmed, state.behind_since) = (None, Some(stored), is_behind.then(Instant::now));
    }

    /// The one place where each replica learns that the API server has a set's rules, and acts on them.
    fn confirm(&self, set: &Arc<PolicySet>) {
        set.confirm_rules();
        self.announce(Some(set.clone()), None);
    }

    fn explain_delay(&self, state: &mut State, catalog: &Arc<Catalog>, behind_for: Duration) {
        if !state.leading {
            // It names no obstacle, which would go into every status at the moment that it takes the lease.
            if behind_for >= OVERDUE {
                if self.coverage.borrow().set.is_some() {
                    tracing::warn!("the lease holder has not written the webhook rules for this replica's policies");
                }
                self.announce(None, None);
            }
            return;
        }
        let cause = match self.webhooks.problem() {
            Some(problem) if behind_for >= PATIENCE && problem.reason != Reason::Unavailable => problem.to_string(),
            _ if behind_for < OVERDUE => return,
            Some(problem) => problem.to_string(),
            None => "the webhook configurations do not keep what is written to them".to_owned(),
        };
        // The earlier policies are still sent their requests, unless their rules have been lost or are too few by now.
        if let Some(earlier) = state.confirmed.take_if(|earlier| !Arc::ptr_eq(&earlier.catalog, catalog)) {
            state.confirmed = Some(self.derive(earlier.set, catalog.clone()));
        }
        state.confirmed.take_if(|earlier| self.is_stored(earlier) != Some(true));
        self.announce(state.confirmed.as_ref().map(|earlier| earlier.set.clone()), Some(not_stored(&cause)));
    }

    /// None if enforcement is switched off.
    fn is_stored(&self, derived: &Derived) -> Option<bool> {
        self.stored.borrow().as_ref().map_or(Some(false), |stored| are_stored(&derived.reaches, stored))
    }

    async fn announce_narrowing(&self, state: &mut State, set: &PolicySet) {
        let narrowings = self.stored.borrow().as_ref().map(|stored| Narrowings::of(stored, &self.exempt_namespaces));
        let narrowings = narrowings.unwrap_or_default();
        state.reads_labels = narrowings.read_labels();
        let narrowed = narrowings.apply_to(set, &self.world).await;
        self.coverage.send_if_modified(|coverage| {
            let earlier = std::mem::replace(&mut coverage.obstacles.narrowed, narrowed);
            for notice in coverage.obstacles.narrowed.notices.iter().filter(|it| !earlier.notices.contains(it)) {
                tracing::warn!("{notice}");
            }
            earlier != coverage.obstacles.narrowed
        });
    }

    fn announce_facts(&self, Derived { set, catalog, .. }: &Derived) {
        let facts = ClusterFacts::new(known_kinds(catalog), set, self.exempt_namespaces.clone());
        self.coverage.send_if_modified(|coverage| {
            let is_new = coverage.facts.as_deref() != Some(&facts);
            if is_new {
                coverage.facts = Some(Arc::new(facts));
            }
            is_new
        });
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

    fn derive_latest(&self, set: Arc<PolicySet>, catalog: Arc<Catalog>) -> Derived {
        let new = self.undiscovered(&set, &catalog);
        self.coverage.send_if_modified(|old| {
            std::mem::replace(&mut old.obstacles.undiscovered, new) != old.obstacles.undiscovered
        });
        self.derive(set, catalog)
    }

    fn derive(&self, set: Arc<PolicySet>, catalog: Arc<Catalog>) -> Derived {
        Derived { reaches: Arc::new(self.reaches_of(&set, &catalog)), set, catalog }
    }

    fn undiscovered(&self, set: &PolicySet, catalog: &Catalog) -> BTreeMap<Id, Obstacle> {
        if catalog.unavailable().is_empty() {
            return BTreeMap::new();
        }
        let obstacles = set.policies().filter_map(|loaded| {
            let named = &loaded.policy().matches.kinds;
            let kinds = if loaded.id().namespace.is_some() { self.tenant_rules.narrow(named) } else { named.clone() };
            Some((loaded.id().clone(), kinds.iter().find_map(|selector| unknown_kind(selector, catalog))?))
        });
        obstacles.collect()
    }

    fn reaches_of(&self, set: &PolicySet, catalog: &Catalog) -> Reaches {
        let mut reaches = Reaches::new();
        for (mutating, lane) in [false, true].into_iter().flat_map(|mutating| Lane::ALL.map(|lane| (mutating, lane))) {
            let mut interests = set.interests(lane, mutating);
            interests.retain(|interest| {
                interest.namespace.as_ref().is_none_or(|name| !Glob::any_matches(&self.exempt_namespaces, name))
            });
            reaches.insert(route_of(mutating, lane), Reach::new(&interests, lane.tenant, catalog));
        }
        reaches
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
