//! Derives the webhook rules from the policies in force, and says when the API server has them.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use witgate_admission::Coverage;
use witgate_cluster::Catalog;
use witgate_evaluate::{Lane, PolicySet};
use witgate_reconcile::Reason;

use crate::{
    publish,
    rules::Reach,
    stored::{PROPAGATION, Stored},
    webhooks::{Reaches, Webhooks, are_stored},
};

/// How long to wait for rules to be stored, before looking at why they are not and at newer policies.
const PATIENCE: Duration = Duration::from_secs(2);

const SWITCHED_OFF: &str = "enforcement is switched off: the webhook configurations named witgate are missing or \
    incomplete; `helm upgrade` with webhook.enabled=true restores them";

pub(crate) struct Follower {
    pub(crate) sets: watch::Receiver<Option<Arc<PolicySet>>>,
    pub(crate) catalog: watch::Receiver<Option<Arc<Catalog>>>,
    pub(crate) stored: watch::Receiver<Option<Stored>>,
    pub(crate) leading: watch::Receiver<bool>,
    pub(crate) exempt_namespaces: Vec<String>,
    pub(crate) webhooks: Arc<Webhooks>,
    pub(crate) reaches: watch::Sender<Option<Arc<Reaches>>>,
    pub(crate) coverage: watch::Sender<Coverage>,
}

impl Follower {
    /// One set at a time, so that however fast policies change, each round ends and takes in all changes so far.
    pub(crate) async fn run(mut self) {
        let mut propagated = None;
        loop {
            let (set, catalog) = (self.sets.borrow_and_update().clone(), self.catalog.borrow_and_update().clone());
            let leading = *self.leading.borrow_and_update();
            self.stored.mark_unchanged();
            if let (Some(set), Some(catalog), true) = (set, catalog, leading) {
                let reaches = Arc::new(self.reaches_of(&set, &catalog));
                publish(&self.reaches, Some(reaches.clone()));
                let Some(in_force) = self.await_storing(&reaches).await else { continue };
                let is_new = propagated.take().is_none_or(|earlier| earlier != reaches);
                if in_force && is_new {
                    sleep(PROPAGATION).await;
                }
                propagated = in_force.then_some(reaches);
                if in_force {
                    set.confirm_rules();
                }
                self.announce(if in_force { Coverage::Covers(set) } else { Coverage::Off(SWITCHED_OFF.to_owned()) });
            } else {
                publish(&self.reaches, None);
                self.announce(Coverage::Pending);
            }
            tokio::select! {
                Ok(()) = self.sets.changed() => {}
                Ok(()) = self.catalog.changed() => {}
                Ok(()) = self.stored.changed() => {}
                Ok(()) = self.leading.changed() => {}
                else => return,
            }
        }
    }

    /// `true` once the rules are stored, `false` if enforcement is off, and `None` if neither came in time.
    async fn await_storing(&mut self, reaches: &Reaches) -> Option<bool> {
        let mut state = Some(false);
        let settled = self.stored.wait_for(|stored| {
            state = stored.as_ref().map_or(Some(false), |stored| are_stored(reaches, stored));
            state != Some(false)
        });
        if timeout(PATIENCE, settled).await.is_ok() {
            return Some(state.is_some());
        }
        if let Some(problem) = self.webhooks.problem().filter(|problem| problem.reason != Reason::Unavailable) {
            self.announce(Coverage::Off(format!("the webhook rules cannot be written: {problem}")));
        }
        None
    }

    fn announce(&self, new: Coverage) {
        self.coverage.send_if_modified(|old| {
            let same = match (&*old, &new) {
                (Coverage::Pending, Coverage::Pending) => true,
                (Coverage::Covers(old), Coverage::Covers(new)) => Arc::ptr_eq(old, new),
                (Coverage::Off(old), Coverage::Off(new)) => old == new,
                _ => false,
            };
            if let (Coverage::Off(cause), false) = (&new, same) {
                tracing::warn!("{cause}");
            }
            *old = new;
            !same
        });
    }

    fn reaches_of(&self, set: &PolicySet, catalog: &Catalog) -> Reaches {
        let mut reaches = Reaches::new();
        for (verb, lane) in ["validate", "mutate"].into_iter().flat_map(|verb| Lane::ALL.map(|lane| (verb, lane))) {
            let mut interests = set.interests(lane, verb == "mutate");
            interests.retain(|own| own.namespace.as_ref().is_none_or(|name| !self.exempt_namespaces.contains(name)));
            reaches.insert(format!("/{verb}/{}", lane.path()), Reach::new(&interests, lane.tenant, catalog));
        }
        reaches
    }
}
