//! Records the violations that workloads' new Pods may keep under `existingViolations: Allow`.
//!
//! A policy that matches only Pods cannot stop a tenant from changing a workload, so the workload proves nothing. The
//! lease holder keeps a ViolationBaseline for each namespace, and any replica reads it before it would deny a controller.
//!
//! - While a policy does not deny in a namespace, its baseline follows the workloads.
//! - When it begins to, the baseline takes in the stored Pods, and each workload that is known not to have changed since.
//!   So a late [`pass`], as after an outage, adds nothing new.
//! - From then on the baseline only loses the workloads that are deleted, and the violations whose fix is rolled out.
//! - A pass for the cluster's policies gives the tenant's mutators a short time, and no pass waits for a tenant's.

mod entry;
mod pass;
mod stamps;
mod workloads;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{StreamExt, future::OptionFuture, stream::FuturesUnordered};
use itertools::Itertools;
use kube::{
    Api,
    api::{DeleteParams, ListParams},
};
use pass::{Outcome, Pass};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep_until, timeout},
};
use witgate_api::resources::ViolationBaseline;
use witgate_cluster::{explain, tasks};
use witgate_evaluate::{LoadedPolicy, PolicySet, World};
use witgate_webhook::Admitter;
use workloads::Watched;

use crate::{Services, publish};

/// Changes within this time make one pass.
const GATHERING: Duration = Duration::from_millis(100);
/// How long a workload's status may change before its Pods are looked at again.
const POD_INTERVAL: Duration = Duration::from_secs(5);
/// A failure reaches the status once it has lasted this long.
const GRACE: Duration = Duration::from_secs(10);
const RETRY: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(30));
const CLUSTER_PASSES_AT_ONCE: usize = 4;

/// The generation of a policy whose baselines are complete, or why they cannot be kept.
pub(super) type Recorded = Result<i64, String>;

/// Both are by the policy's UID.
#[derive(Default)]
pub(super) struct Baselines {
    /// None until the policies are known.
    pub(super) subjects: watch::Sender<Option<BTreeMap<String, Subject>>>,
    pub(super) recorded: watch::Sender<BTreeMap<String, Recorded>>,
}

/// A policy that needs baselines.
#[derive(Clone)]
pub(super) struct Subject {
    pub(super) loaded: Arc<LoadedPolicy>,
    /// None while it is not loaded, which leaves its baselines as they are.
    pub(super) generation: Option<i64>,
    /// Whether its status does not say yet that this generation has its baselines.
    pub(super) is_new: bool,
}

impl PartialEq for Subject {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.loaded, &other.loaded) && (self.generation, self.is_new) == (other.generation, other.is_new)
    }
}

/// What one ViolationBaseline is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Scope {
    namespace: String,
    of_tenant: bool,
}

impl Scope {
    fn baseline_name(&self) -> String {
        ViolationBaseline::name_for(&self.namespace, self.of_tenant)
    }
}

struct Followed {
    subject: Subject,
    /// When this revision was first seen here.
    since: SystemTime,
    /// Whether its `denyFrom` was still to come then.
    is_before_date: bool,
    /// The namespaces that have had no pass for it yet. None until they are known.
    pending: Option<HashSet<String>>,
}

/// One tenant's mutators.
struct Mutators {
    all: Vec<Arc<LoadedPolicy>>,
    /// When they were first seen here as they are.
    since: SystemTime,
}

struct Recorder<'a> {
    services: &'a Services,
    watched: Watched,
    policies: BTreeMap<String, Followed>,
    /// By namespace.
    mutators: HashMap<String, Mutators>,
    due: HashMap<Scope, Instant>,
    running: HashSet<Scope>,
    outcomes: HashMap<Scope, Outcome>,
    failing_since: HashMap<Scope, Instant>,
    /// Since when a watch has not been following its objects.
    unsynced_since: Option<Instant>,
}

impl Baselines {
    /// Runs for ever.
    pub(super) async fn run(&self, services: &Services, admitter: &Admitter, world: &dyn World) {
        loop {
            tasks::while_leading(&services.leader, self.lead(services, admitter, world)).await;
            publish(&self.recorded, BTreeMap::new());
        }
    }

    async fn lead(&self, services: &Services, admitter: &Admitter, world: &dyn World) {
        let mut subjects = self.subjects.subscribe();
        drop(subjects.wait_for(Option::is_some).await);
        let are_needed = |subjects: &Option<BTreeMap<_, _>>| subjects.as_ref().is_some_and(|all| !all.is_empty());
        loop {
            if are_needed(&subjects.borrow()) {
                self.record(services, admitter, world).await;
                publish(&self.recorded, BTreeMap::new());
            } else if let Err(error) = delete_all(services).await {
                tracing::debug!(cause = explain(&error), "cannot delete the ViolationBaselines");
                drop(timeout(RETRY.1, subjects.wait_for(are_needed)).await);
            } else {
                drop(subjects.wait_for(are_needed).await);
            }
        }
    }

    /// Ends when no policy needs a baseline.
    async fn record(&self, services: &Services, admitter: &Admitter, world: &dyn World) {
        let (mut subjects, mut sets) = (self.subjects.subscribe(), admitter.subscribe());
        subjects.mark_changed();
        let turns = Semaphore::new(CLUSTER_PASSES_AT_ONCE);
        let mut passes = FuturesUnordered::new();
        let mut recorder = Recorder::new(services);
        loop {
            if subjects.has_changed().unwrap_or(false) || sets.has_changed().unwrap_or(false) {
                let set = sets.borrow_and_update().clone().unwrap_or_default();
                recorder.follow_mutators(&set);
                recorder.follow(subjects.borrow_and_update().clone().unwrap_or_default());
            }
            if recorder.policies.is_empty() {
                return;
            }
            let set = sets.borrow().clone().unwrap_or_default();
            passes.extend(recorder.start_passes(&set).into_iter().map(|pass| pass.run(services, world, &turns)));
            publish(&self.recorded, recorder.recorded());
            let finished = tokio::select! {
                Some(finished) = passes.next() => finished,
                Ok(()) = subjects.changed() => { subjects.mark_changed(); continue }
                Ok(()) = sets.changed() => { sets.mark_changed(); continue }
                () = recorder.watched.changed() => continue,
                Some(()) = OptionFuture::from(recorder.next_due().map(sleep_until)) => continue,
            };
            recorder.finish(finished);
        }
    }
}

async fn delete_all(services: &Services) -> kube::Result<()> {
    let api = Api::<ViolationBaseline>::all(services.cluster.client());
    if !api.list_metadata(&ListParams::default().limit(1)).await?.items.is_empty() {
        api.delete_collection(&DeleteParams::default(), &ListParams::default()).await?;
    }
    Ok(())
}

impl<'a> Recorder<'a> {
    fn new(services: &'a Services) -> Self {
        let (policies, mutators, due, running, outcomes, failing_since) = Default::default();
        let watched = Watched::new(services);
        Self { services, watched, policies, mutators, due, running, outcomes, failing_since, unsynced_since: None }
    }

    fn follow(&mut self, subjects: BTreeMap<String, Subject>) {
        let (mut before, now) = (std::mem::take(&mut self.policies), SystemTime::now());
        for (uid, subject) in subjects {
            let is_before_date = subject.loaded.policy().rollout.pending_date(now).is_some();
            let is_same = |old: &Followed| {
                Arc::ptr_eq(&old.subject.loaded, &subject.loaded) && old.subject.generation == subject.generation
            };
            let (since, pending) = match before.remove(&uid).filter(is_same) {
                Some(old) => (old.since, old.pending.filter(|_| old.is_before_date == is_before_date)),
                None => (now, None),
            };
            self.policies.insert(uid, Followed { subject, since, is_before_date, pending });
        }
        for gone in before.values() {
            self.make_all_due(&gone.subject.loaded);
        }
    }

    fn follow_mutators(&mut self, set: &PolicySet) {
        let (mut before, now) = (std::mem::take(&mut self.mutators), SystemTime::now());
        let of_tenants = set.policies().filter(|loaded| loaded.mutates());
        let of_tenants = of_tenants.filter_map(|loaded| Some((loaded.id().namespace.clone()?, loaded.clone())));
        let mut changed = Vec::new();
        for (namespace, all) in of_tenants.into_group_map() {
            let is_same = |old: &Mutators| old.all.iter().map(Arc::as_ptr).eq(all.iter().map(Arc::as_ptr));
            let same = before.remove(&namespace).filter(is_same);
            changed.extend(same.is_none().then(|| namespace.clone()));
            self.mutators.insert(namespace, same.unwrap_or(Mutators { all, since: now }));
        }
        for namespace in changed.into_iter().chain(before.into_keys()) {
            self.make_due(Scope { namespace, of_tenant: false }, GATHERING);
        }
    }

    /// Gives the namespaces of the policy's owner.
    fn make_all_due(&mut self, policy: &LoadedPolicy) -> HashSet<String> {
        let tenant = policy.id().namespace.clone();
        let of_tenant = tenant.is_some();
        let namespaces = tenant.map_or_else(|| self.watched.namespace_names(), |name| [name].into());
        for namespace in &namespaces {
            self.make_due(Scope { namespace: namespace.clone(), of_tenant }, GATHERING);
        }
        namespaces
    }

    fn make_due(&mut self, scope: Scope, delay: Duration) {
        let time = Instant::now() + delay;
        self.due.entry(scope).and_modify(|earlier| *earlier = time.min(*earlier)).or_insert(time);
    }

    /// Takes in what the watches have shown.
    fn note_changes(&mut self) {
        let changes = self.watched.take_changes();
        let owners: HashSet<_> = self.policies.values().map(|one| one.subject.loaded.id().namespace.clone()).collect();
        for (namespace, is_of_spec) in changes.namespaces {
            for owner in [None, Some(namespace.clone())].into_iter().filter(|owner| owners.contains(owner)) {
                let scope = Scope { namespace: namespace.clone(), of_tenant: owner.is_some() };
                if is_of_spec {
                    self.make_due(scope, GATHERING);
                } else if self.outcomes.get(&scope).is_some_and(|outcome| outcome.follows_pods) {
                    self.make_due(scope, POD_INTERVAL);
                }
            }
        }
        changes.baselines.into_iter().for_each(|scope| self.make_due(scope, GATHERING));
    }

    fn start_passes(&mut self, set: &PolicySet) -> Vec<Pass> {
        self.note_changes();
        if self.watched.state() != Some(Ok(())) {
            self.unsynced_since.get_or_insert_with(Instant::now);
            return Vec::new();
        }
        self.unsynced_since = None;
        let unplanned = self.policies.iter().filter(|(_, one)| one.pending.is_none());
        for (uid, loaded) in Vec::from_iter(unplanned.map(|(uid, one)| (uid.clone(), one.subject.loaded.clone()))) {
            let pending = Some(self.make_all_due(&loaded));
            self.policies.entry(uid).and_modify(|one| one.pending = pending);
        }
        let now = Instant::now();
        let due: Vec<_> = self.due.extract_if(|scope, time| *time <= now && !self.running.contains(scope)).collect();
        if due.is_empty() {
            return Vec::new();
        }
        let shapes_objects = |loaded: &&Arc<LoadedPolicy>| loaded.mutates() || loaded.policy().rule().is_some();
        let mutators: Vec<_> = set.policies().filter(shapes_objects).collect();
        let pass = |(scope, _): (Scope, Instant)| {
            self.running.insert(scope.clone());
            let owner = scope.of_tenant.then(|| scope.namespace.clone());
            let is_exempt = self.services.is_exempt(&scope.namespace);
            let policies =
                self.policies.iter().filter(|(_, one)| one.subject.loaded.id().namespace == owner && !is_exempt);
            let mutators = mutators.iter().filter(|one| [&None, &owner].contains(&&one.id().namespace));
            let last = self.outcomes.get(&scope).filter(|outcome| outcome.problems.is_empty());
            let of_tenant = self.mutators.get(&scope.namespace).filter(|_| !scope.of_tenant);
            Pass::new(scope, &self.watched, policies, (set, mutators.copied().cloned().collect()), of_tenant, last)
        };
        due.into_iter().map(pass).collect()
    }

    fn finish(&mut self, (scope, outcome): (Scope, Outcome)) {
        self.running.remove(&scope);
        for (uid, followed) in &mut self.policies {
            if followed.since <= outcome.started
                && followed.subject.loaded.id().namespace.is_some() == scope.of_tenant
                && !outcome.problems.contains_key(uid)
                && let Some(pending) = &mut followed.pending
            {
                pending.remove(&scope.namespace);
            }
        }
        if outcome.is_failed {
            let failing_for = self.failing_since.entry(scope.clone()).or_insert_with(Instant::now).elapsed();
            self.make_due(scope.clone(), (failing_for / 4).clamp(RETRY.0, RETRY.1));
        } else {
            self.failing_since.remove(&scope);
        }
        if outcome.policies.is_empty() {
            self.outcomes.remove(&scope);
        } else {
            self.outcomes.insert(scope, outcome);
        }
    }

    fn next_due(&self) -> Option<Instant> {
        if self.unsynced_since.is_some() {
            return Some(Instant::now() + GRACE / 10);
        }
        self.due.iter().filter(|(scope, _)| !self.running.contains(scope)).map(|(_, time)| *time).min()
    }

    fn recorded(&self) -> BTreeMap<String, Recorded> {
        let has_lasted = |since: &Instant| since.elapsed() >= GRACE;
        let of_watch = self.unsynced_since.filter(has_lasted).and_then(|_| self.watched.state()?.err());
        let failing = self.failing_since.iter().filter(|(_, since)| has_lasted(since));
        let failing: Vec<_> = failing.filter_map(|(scope, _)| self.outcomes.get(scope)).collect();
        let state = |(uid, Followed { subject, pending, .. }): (&String, &Followed)| {
            let problem = failing.iter().filter_map(|outcome| outcome.problems.get(uid)).min();
            let complete = || subject.generation.filter(|_| pending.as_ref().is_some_and(HashSet::is_empty)).map(Ok);
            Some((uid.clone(), of_watch.as_ref().or(problem).cloned().map(Err).or_else(complete)?))
        };
        self.policies.iter().filter_map(state).collect()
    }
}
