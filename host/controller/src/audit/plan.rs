//! Follows the policies in force, and keeps a worker with a current plan for each of their owners.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::SystemTime,
};

use kube::api::ApiResource;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use witgate_api::{
    model::{Id, Owner, Point, Rule},
    resources::{KindSelector, Location},
};
use witgate_cluster::tasks;
use witgate_evaluate::{LoadedPolicy, PolicySet, Waiver, wildcards};

use super::{
    AuditResult, Context,
    kinds::{AuditWatches, KindWatch, Served, auditable},
    worker,
};
use crate::admission::Progress;

/// What one owner's worker is to do.
#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) members: BTreeMap<Arc<Id>, Member>,
    /// The expansions, and what mutates their children. Any verdict may follow from them.
    expanders: Vec<Arc<LoadedPolicy>>,
    /// Holds only the members and the expanders.
    set: PolicySet,
    pub(crate) kinds: Vec<Arc<KindWatch>>,
}

/// A policy whose findings are the owner's results.
pub(crate) struct Member {
    pub(crate) loaded: Arc<LoadedPolicy>,
    /// The waivers that have not expired.
    waivers: Vec<Waiver>,
    /// Whether its `denyFrom` is still to come.
    is_before_date: bool,
    pub(crate) kinds: Vec<KindSelector>,
}

impl Member {
    pub(super) fn new(set: &PolicySet, loaded: &Arc<LoadedPolicy>, now: SystemTime) -> Self {
        let waivers = set.waivers_of(loaded.id()).iter().filter(|waiver| now < waiver.expires()).cloned().collect();
        let is_before_date = loaded.policy().rollout.pending_date(now).is_some();
        Self { loaded: loaded.clone(), waivers, is_before_date, kinds: set.audited_kinds(loaded) }
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.loaded, &other.loaded)
            && self.waivers == other.waivers
            && self.is_before_date == other.is_before_date
    }

    pub(crate) fn asks_for(&self, kind: &ApiResource) -> bool {
        self.kinds.iter().any(|selector| wildcards::selects(selector, &kind.group, &kind.kind))
    }

    /// A rule asks for no kind, but can fail on any.
    pub(crate) fn concerns(&self, kind: &ApiResource) -> bool {
        self.asks_for(kind) || self.loaded.policy().rule().is_some()
    }
}

/// The plans of all who have policies, and always the cluster's. They have no watches yet.
pub(super) fn draft(set: &PolicySet, now: SystemTime) -> BTreeMap<Owner, Plan> {
    let is_expansion = |loaded: &LoadedPolicy| matches!(loaded.policy().rule(), Some(Rule::Expansion(_)));
    let expands = set.policies().any(|loaded| is_expansion(loaded));
    let affects_expansion = |loaded: &&Arc<LoadedPolicy>| expands && (loaded.mutates() || is_expansion(loaded));
    let mut owners = BTreeMap::from([(Owner::Cluster, Vec::new())]);
    for loaded in set.policies().filter(|loaded| expands || loaded.policy().rule().is_none()) {
        owners.entry(loaded.id().owner()).or_default().push(loaded);
    }
    let of_cluster: Vec<_> =
        owners.get(&Owner::Cluster).into_iter().flatten().copied().filter(affects_expansion).collect();
    let plan = |(owner, policies): (Owner, Vec<&Arc<LoadedPolicy>>)| {
        let borrowed = if owner == Owner::Cluster { &[][..] } else { &of_cluster[..] };
        let all = || policies.iter().chain(borrowed).copied();
        let member = |loaded: &&Arc<LoadedPolicy>| (Arc::new(loaded.id().clone()), Member::new(set, loaded, now));
        let members = policies.iter().map(member).collect();
        let expanders = all().filter(affects_expansion).cloned().collect();
        (owner, Plan { members, expanders, set: set.with_only(all().cloned()), kinds: Vec::new() })
    };
    owners.into_iter().map(plan).collect()
}

impl Plan {
    /// Whether a policy that both have sees the same objects under both.
    pub(crate) fn has_inputs_of(&self, other: &Self) -> bool {
        self.expanders.iter().map(Arc::as_ptr).eq(other.expanders.iter().map(Arc::as_ptr))
            && self.set.exclusions().audit == other.set.exclusions().audit
    }

    fn has_policies_of(&self, other: &Self) -> bool {
        self.has_inputs_of(other)
            && self.members.len() == other.members.len()
            && self.members.values().zip(other.members.values()).all(|(left, right)| left.is_same(right))
    }

    /// The same failure for each chosen policy that audits.
    pub(crate) fn errors(&self, is_chosen: impl Fn(&Id, &Member) -> bool, message: &str) -> Vec<AuditResult> {
        let chosen = self.members.iter().filter(|(id, member)| is_chosen(id, member));
        let errors = chosen.filter_map(|(id, member)| {
            let action =
                member.loaded.enforcement_in(Location::Unknown, SystemTime::now()).actions(Point::Audit).next()?;
            Some(AuditResult { is_error: true, ..AuditResult::new(id, Some(action), message) })
        });
        errors.collect()
    }

    /// A set that checks by the chosen members. The expanders are in it too, chosen or not.
    pub(crate) fn set_of(&self, is_chosen: impl Fn(&Id) -> bool) -> PolicySet {
        let is_expander =
            |loaded: &Arc<LoadedPolicy>| self.expanders.iter().any(|expander| Arc::ptr_eq(expander, loaded));
        self.set.with_only(self.set.policies().filter(|loaded| is_chosen(loaded.id()) || is_expander(loaded)).cloned())
    }
}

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

pub(crate) async fn dispatch(context: Arc<Context>) {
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
        dispatcher.replan(set);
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
    fn replan(&mut self, set: Arc<PolicySet>) {
        let audit = self.context.audit.clone();
        let loading = audit.loading.borrow().clone();
        let mut plans = draft(&set, SystemTime::now());
        plans.retain(|owner, _| !matches!(owner, Owner::Tenant(name) if audit.services.is_exempt(name)));
        if plans.values().flat_map(|plan| plan.members.values()).all(|member| member.kinds.is_empty()) {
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
            let asked = visible.filter(|served| plan.members.values().any(|member| member.asks_for(&served.api)));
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
