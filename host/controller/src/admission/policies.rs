//! The one loop that owns every policy's state. It never waits for a load or a write.

mod state;

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::StreamExt;
use itertools::Itertools;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{
    Resource, ResourceExt,
    api::{ApiResource, ObjectMeta, PartialObjectMeta},
};
pub(super) use state::PolicyState;
use state::{LoadResult, StoredPolicy};
use tokio::{
    task::{JoinError, JoinSet},
    time::{Instant, sleep, sleep_until},
};
use witgate_api::{
    model::{Id, Owner},
    resources::{ClusterWasmPolicy, ClusterWasmTemplate, PolicySpec, PolicyStatus, PolicyWaiver, WasmPolicy},
};
use witgate_cluster::{Change, Key, identity};
use witgate_evaluate::{ClusterFacts, PolicySet, Requirement};
use witgate_modules::ModuleKey;
use witgate_webhook::Admitter;

use super::{Admission, Covered, Obstacles, Progress, observer::PolicyInfo, reporter::Reporters, waivers::Waivers};
use crate::{format::FormatPolicies, revision::LoadFailure};

/// Changes within this time make one new set, since building it takes time in proportion to all policies.
const BATCH: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(1);
/// Readiness waits for tenants only while another of them finishes this often.
const TENANT_LOAD_TIMEOUT: Duration = Duration::from_secs(1);
/// The clock may be set while waiting for a waiver's end or a policy's date.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
/// The reasons of `Ready` that concern a whole template. Any other may be about another namespace.
const TEMPLATE_WIDE_REASONS: [&str; 4] = ["InvalidSpec", "LoadFailed", "MissingServiceAccount", "Paused"];

struct Policies<'a> {
    admission: &'a Arc<Admission>,
    admitter: Admitter,
    reporters: Reporters,
    states: HashMap<Id, PolicyState>,
    waivers: Waivers,
    /// The ServiceAccounts that exist, for the status of the policies that name one.
    accounts: HashSet<Key>,
    are_accounts_listed: bool,
    /// The kinds whose first list is not complete.
    unsynced: HashSet<&'static str>,
    loads: JoinSet<LoadResult>,
    load_owners: HashMap<tokio::task::Id, Id>,
    /// The policies to look at again, and those whose status is still to be reported.
    touched: HashSet<Id>,
    unreported: HashSet<Id>,
    set_changed: bool,
    /// The earliest `denyFrom` that was still to come when the set was published.
    next_date: Option<SystemTime>,
    /// Whether audit may have other counts than the statuses.
    has_new_counts: bool,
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
    let mut recorded = admission.baselines.recorded.subscribe();
    let mut modules = services.modules.subscribe();
    services.modules.synced().await;
    let mut of_tenants = pin!(services.cluster.watch::<WasmPolicy>());
    let mut of_cluster = pin!(services.cluster.watch::<ClusterWasmPolicy>());
    let mut waivers = pin!(services.cluster.watch::<PolicyWaiver>());
    let mut templates = pin!(services.cluster.watch::<ClusterWasmTemplate>());
    let mut accounts = pin!(services.cluster.watch());
    let mut audited = pin!(services.audit.changes());
    let mut policies = Policies {
        admission,
        admitter,
        reporters: Reporters::new(services.cluster.client(), services.leader.clone()),
        states: HashMap::new(),
        waivers: Waivers::default(),
        accounts: HashSet::new(),
        are_accounts_listed: false,
        unsynced: HashSet::from(["WasmPolicy", "ClusterWasmPolicy", "PolicyWaiver", "ClusterWasmTemplate"]),
        loads: JoinSet::new(),
        load_owners: HashMap::new(),
        touched: HashSet::new(),
        unreported: HashSet::new(),
        set_changed: true,
        next_date: None,
        has_new_counts: false,
        obstacles: Default::default(),
        facts: None,
        starting_tenants: (usize::MAX, Instant::now()),
    };
    let (mut apply_at, mut retry_at) = (None, None);
    loop {
        let idle_time = policies.idle_time();
        tokio::select! {
            Some(change) = of_tenants.next() => policies.observe(change, |new| (new.metadata, new.spec, new.status)),
            Some(change) = of_cluster.next() => policies.observe(change, |new| (new.metadata, new.spec.0, new.status)),
            Some(change) = waivers.next() => match change {
                Change::Synced => drop(policies.unsynced.remove("PolicyWaiver")),
                change => {
                    policies.waivers.apply(change, &policies.reporters);
                    policies.set_changed = true;
                }
            },
            Some(change) = templates.next() => policies.observe_template(change),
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
            Ok(()) = recorded.changed() => {
                let concerned = policies.states.iter().filter(|(_, state)| state.baseline_subject().is_some());
                policies.unreported.extend(concerned.map(|(id, _)| id.clone()));
            }
            Some(()) = audited.next() => policies.has_new_counts = true,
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

/// The spec alone switches a requirement off, so that this works without a lease holder.
fn requirement_of(template: ClusterWasmTemplate) -> Option<Requirement> {
    let name = template.name_any();
    let status =
        template.status.filter(|_| template.spec.0.required && template.metadata.deletion_timestamp.is_none())?;
    let mut reasons = status.conditions.into_iter().map(|condition| condition.reason);
    let setback = reasons.find(|reason| TEMPLATE_WIDE_REASONS.contains(&reason.as_str()));
    Requirement::new(&name, status.required?, setback).ok()
}

impl Policies<'_> {
    fn observe<K>(&mut self, change: Change<K>, parts: fn(K) -> (ObjectMeta, PolicySpec, Option<PolicyStatus>))
    where
        K: Resource<DynamicType = ()>,
    {
        let id = |Key { namespace, name }| Id { kind: K::kind(&()).into_owned(), namespace, name };
        let (metadata, spec, status) = match change.map(parts) {
            Change::Put((metadata, spec, status)) => (identity(metadata), Ok(spec), status),
            Change::Unreadable { metadata, cause } => {
                let status = self.states.get(&id(Key::of(&metadata))).map(|state| state.stored.status.clone());
                (*metadata, Err(cause), status)
            }
            Change::Delete(key) => return self.remove(&id(key)),
            Change::Synced => {
                self.unsynced.remove(&*K::kind(&()));
                return;
            }
        };
        let id = id(Key::of(&metadata));
        let stored = StoredPolicy { metadata, spec, status: status.unwrap_or_default() };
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
                let inherited = self.unsynced.contains(id.kind.as_str());
                let reporter = self.reporters.spawn(ApiResource::erase::<K>(&()));
                let state = PolicyState::new(id.clone(), stored, reporter, inherited);
                self.states.entry(id.clone()).or_insert(state)
            }
        };
        state.update(&self.admission.services.modules);
        self.touched.insert(id);
    }

    /// A template that cannot be read stays as it was.
    fn observe_template(&mut self, change: Change<ClusterWasmTemplate>) {
        let (name, new) = match change {
            Change::Put(template) => (template.name_any(), requirement_of(template)),
            Change::Delete(key) => (key.name, None),
            Change::Unreadable { .. } => return,
            Change::Synced => {
                self.unsynced.remove("ClusterWasmTemplate");
                return;
            }
        };
        let mut all = self.admission.requirements.write();
        let Some(new) = new else {
            self.set_changed |= all.remove(&name).is_some();
            return;
        };
        if all.get(&name).is_none_or(|old| (&old.status, &old.setback) != (&new.status, &new.setback)) {
            all.insert(name, Arc::new(new));
            self.set_changed = true;
        }
    }

    /// Says whether any status may change.
    fn observe_account(&mut self, change: Change<PartialObjectMeta<ServiceAccount>>) -> bool {
        let (changed, exists) = match change {
            Change::Put(account) => (Some(Key::of(&account.metadata)), true),
            Change::Unreadable { metadata, .. } => (Some(Key::of(&metadata)), true),
            Change::Delete(key) => (Some(key), false),
            Change::Synced => (None, true),
        };
        let is_news = match &changed {
            Some(key) if exists => self.accounts.insert(key.clone()),
            Some(key) => self.accounts.remove(key),
            None => !std::mem::replace(&mut self.are_accounts_listed, true),
        };
        if !is_news || !self.are_accounts_listed {
            return false;
        }
        let namespace = &self.admission.services.namespace;
        let before = self.touched.len();
        let is_concerned = |account: Key| changed.as_ref().is_none_or(|changed| *changed == account);
        let users = self.states.iter().filter(|(_, state)| state.account(namespace).is_some_and(is_concerned));
        self.touched.extend(users.map(|(id, _)| id.clone()));
        self.touched.len() > before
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
            Err(cause) => {
                tracing::warn!(policy = %id, reason = cause.reason, "cannot load a policy; its status says why")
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
        let until_date = self.next_date.map(|date| date.duration_since(SystemTime::now()).unwrap_or(BATCH * 2));
        stall.into_iter().chain(self.waivers.next_change()).chain(until_date).fold(LONGEST_SLEEP, Duration::min)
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
        // Verdicts follow the clock by themselves. A new set makes webhook rules, audit and baselines follow too.
        if self.next_date.is_some_and(|date| date <= SystemTime::now()) {
            self.set_changed = true;
            self.unreported.extend(self.states.keys().cloned());
        }
        if std::mem::take(&mut self.set_changed) {
            let (serving, now) = (self.states.values().filter_map(PolicyState::serving), SystemTime::now());
            self.next_date = serving.filter_map(|one| one.policy().rollout.pending_date(now)).min().map(Into::into);
            self.publish(&of_formats);
        }
        let subjects = self.states.values().filter_map(PolicyState::baseline_subject);
        crate::publish(&self.admission.baselines.subjects, Some(subjects.collect()));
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
        let requirements = self.admission.requirements.read().values().cloned().collect();
        self.admitter.replace(Arc::new(set.with_exclusions(exclusions).with_requirements(requirements)));
    }

    fn update_progress(&mut self) {
        if *self.admission.progress.borrow() == Progress::Ready {
            return;
        }
        let starting = self.states.iter().filter(|(_, state)| state.is_starting).map(|(id, _)| id);
        let (cluster, tenants): (Vec<_>, Vec<_>) = starting.partition(|id| id.owner() == Owner::Cluster);
        let tenants = tenants.iter().unique_by(|id| &id.namespace).count();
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
        let services = &self.admission.services;
        let covered = Covered::new(services);
        let coverage = &covered.coverage;
        let obstacles = (coverage.obstacles.clone(), coverage.set.is_some());
        // Any status may depend on these.
        if obstacles != self.obstacles || coverage.facts != self.facts {
            self.unreported.extend(self.states.keys().cloned());
        }
        if std::mem::take(&mut self.has_new_counts) {
            let counted = self.states.iter().filter(|(_, state)| state.has_other_audit_counts(services));
            self.unreported.extend(counted.map(|(id, _)| id.clone()));
        }
        self.obstacles = obstacles;
        self.facts = coverage.facts.clone();
        let accounts = self.are_accounts_listed.then_some(&self.accounts);
        let recorded = self.admission.baselines.recorded.borrow().clone();
        self.unreported.retain(|id| {
            let Some(state) = self.states.get(id) else { return false };
            let recorded = state.stored.metadata.uid.as_ref().and_then(|uid| recorded.get(uid));
            let Some(status) = state.status(services, &covered, accounts, recorded) else { return true };
            state.reporter.report(&state.stored.metadata, &state.stored.status, &status);
            false
        });
        if let Some(facts) = &self.facts {
            self.waivers.report(facts, &services.events, |id| self.admission.policy_info.read().contains_key(id));
        }
    }
}
