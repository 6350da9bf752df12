//! Follows the policies in force, and keeps a worker with a current plan for each of their owners.

use std::{collections::HashMap, sync::Arc, time::SystemTime};

use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use witgate_api::model::Owner;
use witgate_cluster::tasks;
use witgate_evaluate::PolicySet;

use crate::{
    admission::Progress,
    audit::{
        Term,
        kinds::{Served, Surroundings, auditable},
        plan::{Plan, draft},
        worker,
    },
};

struct Director {
    term: Arc<Term>,
    workers: HashMap<Owner, Hired>,
    surroundings: Option<Surroundings>,
    served: Arc<[Served]>,
}

struct Hired {
    plan: watch::Sender<Arc<Plan>>,
    /// What its plan's feeds were chosen from.
    served: Arc<[Served]>,
    _task: tasks::Task,
}

pub(crate) async fn run(term: Arc<Term>) {
    let audit = term.audit.clone();
    let (mut sets, mut loading, mut progress) = (audit.sets.clone(), audit.loading.clone(), audit.progress.clone());
    let mut catalog = audit.services.catalog.clone();
    if progress.wait_for(|progress| *progress == Progress::Ready).await.is_err()
        || catalog.wait_for(Option::is_some).await.is_err()
    {
        return;
    }
    let mut director = Director { term, workers: HashMap::new(), surroundings: None, served: Arc::default() };
    // Each round notices waivers that have expired.
    let mut round = Instant::now() + audit.services.options.audit_interval;
    loop {
        let served = catalog.borrow_and_update().as_deref().map(auditable).unwrap_or_default();
        if *director.served != *served {
            director.served = served.into();
        }
        let set = sets.borrow_and_update().clone().unwrap_or_default();
        director.direct(&set);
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

impl Director {
    fn direct(&mut self, set: &PolicySet) {
        let audit = self.term.audit.clone();
        let loading = audit.loading.borrow().clone();
        let mut plans = draft(set, SystemTime::now());
        plans.retain(|owner, _| !matches!(owner, Owner::Tenant(name) if audit.services.is_exempt(name)));
        if plans.values().all(Plan::is_idle) {
            self.surroundings = None;
        } else {
            self.surroundings.get_or_insert_with(|| Surroundings::new(&self.term));
        }
        self.workers.retain(|owner, _| plans.contains_key(owner));
        self.term.board.set_owners(plans.keys().cloned());
        for (owner, plan) in plans.into_iter().filter(|(owner, _)| !loading.contains(owner)) {
            self.assign(owner, plan);
        }
    }

    fn assign(&mut self, owner: Owner, mut plan: Plan) {
        let hired = self.workers.get_mut(&owner);
        let has_policies = hired.as_ref().is_some_and(|hired| hired.plan.borrow().has_policies_of(&plan));
        if has_policies && hired.as_ref().is_some_and(|hired| Arc::ptr_eq(&hired.served, &self.served)) {
            return;
        }
        if let Some(surroundings) = &self.surroundings {
            let visible = self.served.iter().filter(|served| served.namespaced || owner == Owner::Cluster);
            let asked = visible.filter(|served| plan.asks_for(&served.api));
            plan.feeds = asked.map(|served| surroundings.feed(&self.term, served)).collect();
        }
        let Some(hired) = hired else {
            let (plan, plans) = watch::channel(Arc::new(plan));
            let (term, audited) = (self.term.clone(), owner.clone());
            let start = move || worker::run(term.clone(), audited.clone(), plans.clone());
            let task =
                tasks::spawn("an owner's audit", tasks::restarting("an owner's audit", format!("{owner:?}"), start));
            self.workers.insert(owner, Hired { plan, served: self.served.clone(), _task: task });
            return;
        };
        hired.served = self.served.clone();
        let has_feeds = hired.plan.borrow().feeds.iter().map(Arc::as_ptr).eq(plan.feeds.iter().map(Arc::as_ptr));
        if !(has_policies && has_feeds) {
            hired.plan.send_replace(Arc::new(plan));
        }
    }
}
