//! What all workers share for as long as this replica leads.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

use kube::{Api, api::DynamicObject};
use parking_lot::Mutex;
use tokio::time::Instant;
use weak_table::WeakValueHashMap;
use witgate_api::model::{Id, Owner, Template};
use witgate_cluster::{Account, Watches};
use witgate_evaluate::{World, WorldError};
use witgate_lookups::ClusterWorld;
use witgate_reconcile::{ObjectKey, Problem, Reason, Reconciler, StatusWriter, Writer};

use super::{
    changes::{Causes, Chain},
    output::Budget,
    watches::SharedWatch,
};
use crate::Services;

pub(crate) struct Context {
    pub(crate) services: Services,
    pub(crate) reconciler: Reconciler,
    pub(crate) watches: Watches<SharedWatch>,
    pub(crate) status: StatusWriter,
    pub(crate) activity: Activity,
    budgets: Mutex<WeakValueHashMap<Owner, Weak<Budget>>>,
    pub(crate) causes: Causes,
}

impl Context {
    pub(crate) fn new(services: Services, reconciler: Reconciler) -> Self {
        Self {
            status: StatusWriter::new(services.cluster.client()),
            services,
            reconciler,
            watches: Watches::default(),
            activity: Activity::default(),
            budgets: Mutex::default(),
            causes: Causes::default(),
        }
    }

    /// The templates of `id`'s kind and namespace.
    pub(crate) fn templates_like(&self, id: &Id) -> Api<DynamicObject> {
        self.services.template_kinds.of(id).api(self.services.cluster.client(), id.namespace.as_deref())
    }

    pub(crate) async fn writer(&self, template: &Template) -> Result<Writer, Problem> {
        let account = account(&self.services.world, template).await?;
        let permits = self.budget(&template.id.owner()).writes.clone();
        Ok(Writer { account, namespace: template.id.namespace.clone(), permits })
    }

    pub(crate) fn budget(&self, owner: &Owner) -> Arc<Budget> {
        self.budgets.lock().entry(owner.clone()).or_insert_with(|| Arc::new(Budget::new(owner)))
    }

    /// Whether a namespace is gone or being deleted, so that nothing can or need be done in it.
    pub(crate) async fn is_ending(&self, namespace: &str) -> bool {
        let found = self.services.world.namespace(namespace).await;
        found.is_ok_and(|found| found.is_none_or(|found| !found["metadata"]["deletionTimestamp"].is_null()))
    }

    /// The writes that have led to a change of `input`.
    pub(crate) fn chain_after(&self, input: &ObjectKey) -> Chain {
        let claims = &self.reconciler.claims;
        self.causes.after(claims.fields.last_editor(input, None).or_else(|| claims.holder(input)))
    }
}

/// The rights of a template's ServiceAccount.
pub(crate) async fn account(world: &ClusterWorld, template: &Template) -> Result<Account, Problem> {
    let refused = |error: WorldError| match error {
        WorldError::Unavailable(_) => Problem::new(Reason::Unavailable, error.to_string()),
        _ => Problem::new(Reason::MissingServiceAccount, error.to_string()),
    };
    world.account_or_advise(&template.principal(), template.upkeep.names.missing_account).await.map_err(refused)
}

/// For the other half of a `kubectl apply` or a Helm upgrade to arrive.
const GRACE: Duration = Duration::from_secs(2);
const RECHECK: Duration = Duration::from_millis(100);
/// A template that never comes to rest must not put off the others' deletions for ever.
const LONGEST: Duration = Duration::from_secs(60);

/// The templates that are loading or rendering. A deletion waits until they have had the chance to ask for the object.
///
/// An object moves between templates in two writes, or by one event that both see, and the one that drops it may well
/// be first. Only the templates of one owner inherit from each other, so no tenant delays another's deletions.
#[derive(Default)]
pub(crate) struct Activity(Mutex<HashMap<Owner, HashSet<Id>>>);

impl Activity {
    pub(crate) fn set(&self, template: &Id, is_busy: bool) {
        let owner = template.owner();
        let mut all = self.0.lock();
        if is_busy {
            all.entry(owner).or_default().insert(template.clone());
        } else if all.get_mut(&owner).is_some_and(|busy| busy.remove(template) && busy.is_empty()) {
            all.remove(&owner);
        }
    }

    /// When to ask again, unless `template` may now delete what it has dropped between `first` and `last`.
    pub(crate) fn delay(&self, template: &Id, first: Instant, last: Instant) -> Option<Instant> {
        let now = Instant::now();
        let others_work = self.0.lock().get(&template.owner()).is_some_and(|busy| busy.iter().any(|id| id != template));
        let due = (last + GRACE).max(if others_work { now + RECHECK } else { now });
        Some(due.min(first + LONGEST)).filter(|due| *due > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deletion_waits_for_the_same_owners_templates_alone_and_not_for_ever() {
        let id = |namespace: &str, name: &str| Id {
            kind: "WasmTemplate".to_owned(),
            namespace: Some(namespace.to_owned()),
            name: name.to_owned(),
        };
        let (activity, this, now) = (Activity::default(), id("a", "this"), Instant::now());
        let waits = |ago: Duration| activity.delay(&this, now - ago, now - ago).is_some();
        activity.set(&this, true);
        activity.set(&id("b", "stranger"), true);
        assert!(!waits(GRACE));
        activity.set(&id("a", "sibling"), true);
        assert!(waits(GRACE) && !waits(LONGEST));
        activity.set(&id("a", "sibling"), false);
        assert!(!waits(GRACE));
    }
}
