//! The one loop that owns every policy's state. It never waits for a load or a write.

mod accounts;
mod state;
mod status;

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use accounts::{AccountChange, Accounts, Concerned};
use futures::{Stream, StreamExt, stream};
use kube::{Resource, api::ApiResource};
pub(super) use state::PolicyState;
use state::{LoadResult, StoredPolicy};
use tokio::{
    task::{JoinError, JoinSet},
    time::{Instant, sleep, sleep_until},
};
use witgate_api::{
    model::{Id, Owner},
    resources::{ClusterWasmPolicy, ClusterWasmTemplate, PolicyStatus, PolicyWaiver, WasmPolicy},
};
use witgate_cluster::{Change, Cluster, Key, identity};
use witgate_evaluate::{ClusterFacts, PolicySet};
use witgate_modules::ModuleKey;
use witgate_webhook::Admitter;

use super::{Admission, Obstacles, Progress, observer::PolicyInfo, reporter::Reporters, waivers::Waivers};
use crate::{format::FormatPolicies, revision::LoadFailure};

/// Changes within this time make one new set, since building it takes time in proportion to all policies.
const BATCH: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(1);
/// Readiness waits for tenants only while another of them finishes this often.
const TENANT_LOAD_TIMEOUT: Duration = Duration::from_secs(1);
/// The clock may be set while waiting for a waiver's end.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);

enum WatchEvent {
    Policy(ApiResource, Change<StoredPolicy>),
    Waiver(Change<PolicyWaiver>),
    Template(Change<ClusterWasmTemplate>),
}

struct Policies<'a> {
    admission: &'a Arc<Admission>,
    admitter: Admitter,
    reporters: Reporters,
    states: HashMap<Id, PolicyState>,
    waivers: Waivers,
    accounts: Accounts,
    /// The kinds whose first list is not complete.
    unsynced: HashSet<String>,
    loads: JoinSet<LoadResult>,
    load_owners: HashMap<tokio::task::Id, Id>,
    /// The policies to look at again, and those whose status is still to be reported.
    touched: HashSet<Id>,
    unreported: HashSet<Id>,
    set_changed: bool,
    /// The obstacles as of the last report, with whether any set was covered.
    obstacles: (Obstacles, bool),
    facts: Option<Arc<ClusterFacts>>,
    /// How many tenants were still loading, and since when.
    starting_tenants: (usize, Instant),
}

pub(crate) async fn run(admission: &Arc<Admission>, admitter: Admitter) {
    let services = &admission.services;
    let (mut leader, mut coverage) = (services.leader.clone(), services.coverage.clone());
    let mut format_policies = services.format_policies.subscribe();
    let mut modules = services.modules.subscribe();
    services.modules.synced().await;
    let mut changes = pin!(changes(&services.cluster));
    let mut accounts = pin!(services.cluster.watch());
    let mut policies = Policies::new(admission, admitter);
    let (mut apply_at, mut retry_at) = (None, None);
    loop {
        let idle_time = policies.idle_time();
        tokio::select! {
            Some(event) = changes.next() => policies.observe(event),
            Some(change) = accounts.next() => {
                if !policies.observe_account(change) {
                    continue;
                }
            }
            Some(module) = modules.recv() => policies.module_changed(&module),
            Some(finished) = policies.loads.join_next_with_id() => {
                if policies.finish(finished) {
                    retry_at.get_or_insert(Instant::now() + RETRY);
                }
            }
            Ok(()) = leader.changed() => policies.touched.extend(policies.states.keys().cloned()),
            Ok(()) = coverage.changed() => {}
            Ok(()) = format_policies.changed() => {
                policies.set_changed = true;
                policies.unreported.extend(policies.states.keys().filter(|id| id.namespace.is_none()).cloned());
            }
            () = sleep(idle_time) => {}
            Some(()) = at(retry_at) => {
                retry_at = None;
                policies.retry();
            }
            Some(()) = at(apply_at) => {
                apply_at = None;
                policies.apply_changes();
                continue;
            }
        }
        apply_at.get_or_insert(Instant::now() + BATCH);
    }
}

fn at(time: Option<Instant>) -> impl Future<Output = Option<()>> {
    futures::future::OptionFuture::from(time.map(sleep_until))
}

fn changes(cluster: &Cluster) -> impl Stream<Item = WatchEvent> + use<> {
    fn event<K: Resource<DynamicType = ()>>(change: Change<K>, stored: impl FnOnce(K) -> StoredPolicy) -> WatchEvent {
        WatchEvent::Policy(ApiResource::erase::<K>(&()), change.map(stored))
    }
    let stored = |metadata, spec, status: Option<_>| StoredPolicy {
        metadata: identity(metadata),
        spec: Ok(spec),
        status: status.unwrap_or_default(),
    };
    let (tenants, clusters) = (cluster.watch::<WasmPolicy>(), cluster.watch::<ClusterWasmPolicy>());
    stream::select_all([
        tenants.map(move |change| event(change, |policy| stored(policy.metadata, policy.spec, policy.status))).boxed(),
        clusters
            .map(move |change| event(change, |policy| stored(policy.metadata, policy.spec.0, policy.status)))
            .boxed(),
        cluster.watch().map(WatchEvent::Waiver).boxed(),
        cluster.watch().map(WatchEvent::Template).boxed(),
    ])
}

impl<'a> Policies<'a> {
    fn new(admission: &'a Arc<Admission>, admitter: Admitter) -> Self {
        let kinds = [
            WasmPolicy::kind(&()),
            ClusterWasmPolicy::kind(&()),
            PolicyWaiver::kind(&()),
            ClusterWasmTemplate::kind(&()),
        ];
        Self {
            admission,
            admitter,
            reporters: Reporters::new(admission.services.cluster.client(), admission.services.leader.clone()),
            states: HashMap::new(),
            waivers: Waivers::default(),
            accounts: Accounts::default(),
            unsynced: kinds.map(String::from).into(),
            loads: JoinSet::new(),
            load_owners: HashMap::new(),
            touched: HashSet::new(),
            unreported: HashSet::new(),
            set_changed: true,
            obstacles: Default::default(),
            facts: None,
            starting_tenants: (usize::MAX, Instant::now()),
        }
    }

    fn observe(&mut self, event: WatchEvent) {
        let id = |resource: &ApiResource, Key { namespace, name }| Id { kind: resource.kind.clone(), namespace, name };
        match event {
            WatchEvent::Waiver(Change::Synced) => drop(self.unsynced.remove(&*PolicyWaiver::kind(&()))),
            WatchEvent::Waiver(change) => {
                self.waivers.apply(change, &self.reporters);
                self.set_changed = true;
            }
            WatchEvent::Template(Change::Synced) => drop(self.unsynced.remove(&*ClusterWasmTemplate::kind(&()))),
            WatchEvent::Template(change) => self.set_changed |= self.admission.requirements.apply(change),
            WatchEvent::Policy(resource, Change::Synced) => drop(self.unsynced.remove(&resource.kind)),
            WatchEvent::Policy(resource, Change::Delete(key)) => self.remove(&id(&resource, key)),
            WatchEvent::Policy(resource, Change::Put(stored)) => {
                self.put(id(&resource, Key::of(&stored.metadata)), resource, stored)
            }
            WatchEvent::Policy(resource, Change::Unreadable { metadata, cause }) => {
                let id = id(&resource, Key::of(&metadata));
                let status =
                    self.states.get(&id).map_or_else(PolicyStatus::default, |state| state.stored.status.clone());
                self.put(id, resource, StoredPolicy { metadata: *metadata, spec: Err(cause), status });
            }
        }
    }

    /// Says whether any status may change.
    fn observe_account(&mut self, change: AccountChange) -> bool {
        let wanted = match self.accounts.apply(change) {
            Concerned::Nobody => return false,
            Concerned::UsersOf(account) => Some(account),
            Concerned::All => None,
        };
        let namespace = &self.admission.services.namespace;
        let before = self.touched.len();
        let is_concerned = |account: Key| wanted.as_ref().is_none_or(|wanted| *wanted == account);
        let users = self.states.iter().filter(|(_, state)| state.account(namespace).is_some_and(is_concerned));
        self.touched.extend(users.map(|(id, _)| id.clone()));
        self.touched.len() > before
    }

    fn put(&mut self, id: Id, resource: ApiResource, stored: StoredPolicy) {
        if let Some(info) = self.admission.policy_info.read().get(&id) {
            info.note_status(&stored.status);
        }
        let state = match self.states.get_mut(&id).filter(|state| state.stored.metadata.uid == stored.metadata.uid) {
            Some(state) => {
                state.stored = stored;
                state
            }
            None => {
                self.remove(&id);
                let inherited = self.unsynced.contains(&id.kind);
                let state = PolicyState::new(id.clone(), stored, self.reporters.spawn(resource), inherited);
                self.states.entry(id.clone()).or_insert(state)
            }
        };
        state.update(&self.admission.services.modules);
        self.touched.insert(id);
    }

    fn remove(&mut self, id: &Id) {
        if let Some(mut state) = self.states.remove(id) {
            state.abort_load();
            self.set_changed = true;
        }
    }

    fn module_changed(&mut self, module: &ModuleKey) {
        for (id, state) in self.states.iter_mut().filter(|(_, state)| state.uses(module)) {
            state.module_changed(&self.admission.services.modules);
            self.touched.insert(id.clone());
        }
    }

    /// Says whether the load should be tried again.
    fn finish(&mut self, finished: Result<(tokio::task::Id, LoadResult), JoinError>) -> bool {
        let crashed = |error: JoinError| {
            (error.id(), Err(LoadFailure { reason: "LoadFailed", message: error.to_string(), is_transient: true }))
        };
        let (task, result) = finished.unwrap_or_else(crashed);
        let Some(id) = self.load_owners.remove(&task) else { return false };
        let Some(state) = self.states.get_mut(&id) else { return false };
        let Some((target, _)) = state.loading.take_if(|(_, load)| load.id() == task) else { return false };
        let transient = result.as_ref().is_err_and(|failure| failure.is_transient);
        match &result {
            Ok(loaded) => tracing::info!(policy = %id, digest = loaded.digest(), "loaded a policy"),
            Err(problem) => {
                tracing::warn!(policy = %id, reason = problem.reason, "cannot load a policy; its status says why")
            }
        }
        self.set_changed |= result.is_ok();
        state.finish(target, result);
        self.touched.insert(id);
        transient
    }

    fn retry(&mut self) {
        for (id, state) in &mut self.states {
            if state.revisions.retry(|failure| failure.is_transient) {
                self.touched.insert(id.clone());
            }
        }
    }

    /// How long nothing needs to be looked at.
    fn idle_time(&self) -> Duration {
        let stall =
            matches!(*self.admission.progress.borrow(), Progress::Serving(_)).then_some(TENANT_LOAD_TIMEOUT / 4);
        stall.into_iter().chain(self.waivers.next_expiry()).fold(LONGEST_SLEEP, Duration::min)
    }

    fn apply_changes(&mut self) {
        let leader = *self.admission.services.leader.borrow();
        for id in std::mem::take(&mut self.touched) {
            self.advance(&id, leader);
            if leader {
                self.unreported.insert(id);
            }
        }
        if !self.unsynced.is_empty() {
            return;
        }
        let of_formats: Vec<_> = self.admission.services.format_policies.borrow().values().cloned().collect();
        if let Some(awaited) = of_formats.iter().find_map(|format| format.awaited.clone()) {
            self.admission.progress.send_replace(Progress::Starting(awaited));
            return;
        }
        let behind: HashSet<_> =
            self.states.iter().filter(|(_, state)| state.is_behind).map(|(id, _)| id.owner()).collect();
        // Before the set, so that a request waits and does not meet a stand-in.
        self.admission.behind.send_if_modified(|old| {
            let before = old.len();
            old.extend(behind.iter().cloned());
            old.len() > before
        });
        if std::mem::take(&mut self.set_changed) {
            self.publish(&of_formats);
        }
        // After the set, so that a request that has waited finds what it waited for.
        self.admission.behind.send_if_modified(|old| std::mem::replace(old, behind) != *old);
        self.update_progress();
        if leader {
            self.report();
        }
    }

    /// Starts the load that a policy needs, in place of any other.
    fn advance(&mut self, id: &Id, leader: bool) {
        let Some(state) = self.states.get_mut(id) else { return };
        self.set_changed |= state.refresh(leader);
        let next = state.next(leader);
        if next == state.loading.as_ref().map(|(revision, _)| revision) {
            return;
        }
        let next = next.cloned();
        state.abort_load();
        if let Some(revision) = next {
            let task = self.loads.spawn(state::load(self.admission.clone(), id.clone(), revision.clone()));
            self.load_owners.insert(task.id(), id.clone());
            state.loading = Some((revision, task));
        }
    }

    fn publish(&self, of_formats: &[FormatPolicies]) {
        let mut policy_info = self.admission.policy_info.write();
        let mut before = std::mem::take(&mut *policy_info);
        for (id, state) in &self.states {
            let same = before.remove(id).filter(|old| old.describes(state));
            policy_info.insert(id.clone(), same.unwrap_or_else(|| Arc::new(PolicyInfo::new(id, state))));
        }
        let mut policies: Vec<_> = self.states.values().filter_map(|state| state.serving().cloned()).collect();
        for of_format in of_formats.iter().flat_map(|format| &format.policies) {
            let id = of_format.policy.id();
            policy_info.entry(id.clone()).or_insert_with(|| PolicyInfo::of_format(of_format, before.remove(id)));
            policies.push(of_format.policy.clone());
        }
        drop(policy_info);
        let exclusions = of_formats.iter().map(|format| &format.exclusions).sum();
        let set = PolicySet::new(policies, self.waivers.valid(), self.admission.tenant_rules.clone());
        let set = set.with_exclusions(exclusions).with_requirements(self.admission.requirements.all());
        self.admitter.replace(Arc::new(set));
    }

    fn update_progress(&mut self) {
        if *self.admission.progress.borrow() == Progress::Ready {
            return;
        }
        let starting = self.states.iter().filter(|(_, state)| state.is_starting).map(|(id, _)| id);
        let (cluster, tenants): (Vec<_>, Vec<_>) = starting.partition(|id| id.owner() == Owner::Cluster);
        let tenants = tenants.iter().map(|id| &id.namespace).collect::<HashSet<_>>().len();
        if tenants < self.starting_tenants.0 {
            self.starting_tenants = (tenants, Instant::now());
        }
        self.admission.progress.send_replace(match cluster.iter().min() {
            Some(id) => Progress::Serving(format!("{id} to load")),
            None if tenants > 0 && self.starting_tenants.1.elapsed() < TENANT_LOAD_TIMEOUT => {
                Progress::Serving(format!("the policies of {tenants} namespaces to load"))
            }
            None => Progress::Ready,
        });
    }

    fn report(&mut self) {
        let builder = status::StatusBuilder::new(&self.admission.services, &self.accounts);
        let coverage = &builder.covered.coverage;
        let obstacles = (coverage.obstacles.clone(), coverage.set.is_some());
        // Any status may depend on these.
        if obstacles != self.obstacles || coverage.facts != self.facts {
            self.unreported.extend(self.states.keys().cloned());
        }
        self.obstacles = obstacles;
        self.facts = coverage.facts.clone();
        self.unreported.retain(|id| {
            let Some(state) = self.states.get(id) else { return false };
            let Some(status) = builder.status(state) else { return true };
            state.reporter.report(&state.stored.metadata, &state.stored.status, &status);
            false
        });
        if let Some(facts) = &self.facts {
            self.waivers.report(facts, |id| self.admission.policy_info.read().contains_key(id));
        }
    }
}
