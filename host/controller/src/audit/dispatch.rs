//! Follows the policies in force, and keeps a worker with a current plan for each of their owners.

use std::{collections::HashMap, sync::Arc, time::SystemTime};

use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use witgate_api::model::Owner;
use witgate_cluster::tasks;
use witgate_evaluate::PolicySet;

use super::{
    Context,
    kinds::{AuditWatches, Served, auditable},
    plan::{Plan, draft},
    worker,
};
use crate::admission::Progress;

struct Dispatcher {
    context: Arc<Context>,
    workers: HashMap<Owner, WorkerHandle>,
    watches: Option<AuditWatches>,
    served: Arc<[Served]>,
}

struct WorkerHandle {
    plan: watch::Sender<Arc<Plan>>,
    /// The kinds from which its plan's watches were chosen.
    served: Arc<[Served]>,
    _task: tasks::Task,
}

pub(crate) async fn run(context: Arc<Context>) {
    let audit = context.audit.clone();
    let (mut sets, mut loading, mut progress) = (audit.sets.clone(), audit.loading.clone(), audit.progress.clone());
    let mut catalog = audit.services.catalog.clone();
    if progress.wait_for(|progress| *progress == Progress::Ready).await.is_err()
        || catalog.wait_for(Option::is_some).await.is_err()
    {
        return;
    }
    let mut dispatcher = Dispatcher { context, workers: HashMap::new(), watches: None, served: Arc::default() };
    // Each round notices waivers that have expired.
    let mut round = Instant::now() + audit.services.options.audit_interval;
    loop {
        let served = catalog.borrow_and_update().as_deref().map(auditable).unwrap_or_default();
        if *dispatcher.served != *served {
            dispatcher.served = served.into();
        }
        let set = sets.borrow_and_update().clone().unwrap_or_default();
        dispatcher.dispatch(&set);
        drop(set);
        tokio::select! {
            Ok(()) = sets.changed() => {}
            Ok(()) = loading.changed() => {}
            Ok(()) = catalog.changed() => {}
            () = sleep_until(round) => round = Instant::now() + audit.services.options.audit_interval,
        }
        sleep(audit.services.options.audit_gathering()).await;
    }
}

impl Dispatcher {
    fn dispatch(&mut self, set: &PolicySet) {
        let audit = self.context.audit.clone();
        let loading = audit.loading.borrow().clone();
        let mut plans = draft(set, SystemTime::now());
        plans.retain(|owner, _| !matches!(owner, Owner::Tenant(name) if audit.services.is_exempt(name)));
        if plans.values().all(Plan::is_idle) {
            self.watches = None;
        } else {
            self.watches.get_or_insert_with(|| AuditWatches::new(&self.context));
        }
        self.workers.retain(|owner, _| plans.contains_key(owner));
        self.context.store.set_owners(plans.keys().cloned());
        for (owner, plan) in plans.into_iter().filter(|(owner, _)| !loading.contains(owner)) {
            self.assign(owner, plan);
        }
    }

    fn assign(&mut self, owner: Owner, mut plan: Plan) {
        let handle = self.workers.get_mut(&owner);
        let has_policies = handle.as_ref().is_some_and(|handle| handle.plan.borrow().has_policies_of(&plan));
        if has_policies && handle.as_ref().is_some_and(|handle| Arc::ptr_eq(&handle.served, &self.served)) {
            return;
        }
        if let Some(watches) = &self.watches {
            let visible = self.served.iter().filter(|served| served.namespaced || owner == Owner::Cluster);
            let asked = visible.filter(|served| plan.asks_for(&served.api));
            plan.kinds = asked.map(|served| watches.watch(&self.context, served)).collect();
        }
        let Some(handle) = handle else {
            let (plan, plans) = watch::channel(Arc::new(plan));
            let (context, audited) = (self.context.clone(), owner.clone());
            let start = move || worker::run(context.clone(), audited.clone(), plans.clone());
            let task =
                tasks::spawn("an owner's audit", tasks::restarting("an owner's audit", format!("{owner:?}"), start));
            self.workers.insert(owner, WorkerHandle { plan, served: self.served.clone(), _task: task });
            return;
        };
        handle.served = self.served.clone();
        let has_kinds = handle.plan.borrow().kinds.iter().map(Arc::as_ptr).eq(plan.kinds.iter().map(Arc::as_ptr));
        if !(has_policies && has_kinds) {
            handle.plan.send_replace(Arc::new(plan));
        }
    }
}
