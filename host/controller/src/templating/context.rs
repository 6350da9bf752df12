//! What all workers share for as long as this replica leads.

use std::sync::{Arc, Weak};

use kube::{Api, api::DynamicObject};
use parking_lot::Mutex;
use weak_table::WeakValueHashMap;
use witgate_api::model::{Id, Owner, Template};
use witgate_cluster::{Account, Watches};
use witgate_evaluate::{World, WorldError};
use witgate_lookups::ClusterWorld;
use witgate_reconcile::{ObjectKey, Problem, Reason, Reconciler, StatusWriter, Writer};

use super::{
    activity::Activity,
    budget::Budget,
    causes::{Causes, Chain},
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
        self.causes.after(self.reconciler.last_editor(input, None).or_else(|| self.reconciler.claims().holder(input)))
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

pub(crate) fn unavailable(error: kube::Error) -> Problem {
    Problem::new(Reason::Unavailable, witgate_cluster::explain(&error))
}
