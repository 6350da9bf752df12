//! Follows the policies in force, and keeps a worker with a current plan for each of their owners.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;
use witgate_admission::Progress;
use witgate_api::model::Owner;
use witgate_evaluate::PolicySet;

use crate::{
    Term,
    kinds::{Served, Surroundings, discover},
    plan::{Plan, draft},
    worker,
};

const RETRY: Duration = Duration::from_secs(2);

struct Director {
    term: Arc<Term>,
    workers: HashMap<Owner, Hired>,
    surroundings: Option<Surroundings>,
    redefined: Arc<Notify>,
    served: Arc<[Served]>,
    must_discover: bool,
}

struct Hired {
    plan: watch::Sender<Arc<Plan>>,
    /// What its plan's feeds were chosen from.
    served: Arc<[Served]>,
    _task: AbortOnDropHandle<()>,
}

pub(crate) async fn run(term: Arc<Term>) {
    let setup = term.setup.clone();
    let (mut sets, mut loading, mut progress) = (setup.sets.clone(), setup.loading.clone(), setup.progress.clone());
    if progress.wait_for(|progress| *progress == Progress::Ready).await.is_err() {
        return;
    }
    let mut director = Director {
        term,
        workers: HashMap::new(),
        surroundings: None,
        redefined: Arc::default(),
        served: Arc::default(),
        must_discover: true,
    };
    // Each round notices waivers that have expired. Discovery lags behind the CRDs, so a round repeats it once.
    let (mut round, mut was_redefined) = (Instant::now() + setup.options.interval, false);
    loop {
        let set = sets.borrow_and_update().clone().unwrap_or_default();
        if let Err(cause) = director.direct(&set).await {
            tracing::warn!(cause, "audit cannot discover the cluster's kinds");
            sleep(RETRY).await;
            continue;
        }
        drop(set);
        tokio::select! {
            Ok(()) = sets.changed() => {}
            Ok(()) = loading.changed() => {}
            () = director.redefined.notified() => (director.must_discover, was_redefined) = (true, true),
            () = sleep_until(round) => {
                round = Instant::now() + setup.options.interval;
                director.must_discover |= std::mem::take(&mut was_redefined);
            }
        }
        sleep(setup.options.gathering()).await;
    }
}

impl Director {
    async fn direct(&mut self, set: &PolicySet) -> Result<(), String> {
        let setup = self.term.setup.clone();
        let loading = setup.loading.borrow().clone();
        let mut plans = draft(set, SystemTime::now());
        plans.retain(
            |owner, _| !matches!(owner, Owner::Tenant(name) if setup.services.exempt_namespaces.contains(name)),
        );
        if plans.values().all(Plan::is_idle) {
            (self.surroundings, self.must_discover) = (None, true);
        } else if self.must_discover {
            self.surroundings.get_or_insert_with(|| Surroundings::new(&self.term, &self.redefined));
            let served = discover(&setup.services.cluster.client()).await?;
            if *self.served != *served {
                self.served = served.into();
            }
            self.must_discover = false;
        }
        self.workers.retain(|owner, _| plans.contains_key(owner));
        self.term.board.set_owners(plans.keys().cloned());
        for (owner, plan) in plans.into_iter().filter(|(owner, _)| !loading.contains(owner)) {
            self.assign(owner, plan);
        }
        Ok(())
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
            let task = AbortOnDropHandle::new(tokio::spawn(worker::run(self.term.clone(), owner.clone(), plans)));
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
