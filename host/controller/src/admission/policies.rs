//! The one loop that owns every policy's state. It never waits for a load or a write.

mod accounts;
mod slot;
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
use slot::Slot;
pub(crate) use slot::Stored;
use tokio::{
    task::{AbortHandle, JoinError, JoinSet},
    time::{Instant, sleep, sleep_until},
};
use witgate_api::{
    model::{Id, Owner},
    resources::{ClusterWasmPolicy, ClusterWasmTemplate, PolicySpec, PolicyStatus, PolicyWaiver, WasmPolicy},
};
use witgate_cluster::{Change, Cluster, Key, identity};
use witgate_evaluate::{ClusterFacts, LoadedPolicy, PolicySet};
use witgate_modules::ModuleKey;
use witgate_webhook::Admitter;

use crate::{
    admission::{
        Admission, Obstacles, Progress,
        observer::Published,
        reporter::{Reporter, Reporters},
        waivers::Waivers,
    },
    format::FormatPolicies,
    revision::{LoadFailure, Revision},
};

/// Changes within this time make one new set, since building it takes time in proportion to all policies.
const BATCH: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(1);
/// Readiness waits for tenants only while another of them finishes this often.
const STALL: Duration = Duration::from_secs(1);
/// The clock may be set while waiting for a waiver's end.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);

type LoadResult = Result<Arc<LoadedPolicy>, LoadFailure>;

enum Seen {
    Policy(ApiResource, Change<Stored>),
    Waiver(Change<PolicyWaiver>),
    Template(Change<ClusterWasmTemplate>),
}

struct Entry {
    slot: Slot,
    job: Option<(Revision<PolicySpec>, AbortHandle)>,
    reporter: Reporter,
    /// As the slot said when it last changed.
    is_behind: bool,
    is_starting: bool,
}

struct Policies<'a> {
    admission: &'a Arc<Admission>,
    admitter: Admitter,
    reporters: Reporters,
    entries: HashMap<Id, Entry>,
    waivers: Waivers,
    accounts: Accounts,
    /// The kinds whose first list is not complete.
    unsynced: HashSet<String>,
    jobs: JoinSet<LoadResult>,
    job_owners: HashMap<tokio::task::Id, Id>,
    /// The policies to look at again, and those whose status is still to be reported.
    touched: HashSet<Id>,
    unreported: HashSet<Id>,
    set_changed: bool,
    /// As of the last report, with whether any set was covered.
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
    let (mut settle_at, mut retry_at) = (None, None);
    loop {
        let alarm = policies.alarm();
        tokio::select! {
            Some(seen) = changes.next() => policies.see(seen),
            Some(change) = accounts.next() => {
                if !policies.see_account(change) {
                    continue;
                }
            }
            Some(module) = modules.recv() => policies.module_changed(&module),
            Some(finished) = policies.jobs.join_next_with_id() => {
                if policies.finish(finished) {
                    retry_at.get_or_insert(Instant::now() + RETRY);
                }
            }
            Ok(()) = leader.changed() => policies.touch_all(),
            Ok(()) = coverage.changed() => {}
            Ok(()) = format_policies.changed() => {
                policies.set_changed = true;
                policies.unreported.extend(policies.entries.keys().filter(|id| id.namespace.is_none()).cloned());
            }
            () = sleep(alarm) => {}
            Some(()) = at(retry_at) => {
                retry_at = None;
                policies.retry();
            }
            Some(()) = at(settle_at) => {
                settle_at = None;
                policies.settle();
                continue;
            }
        }
        settle_at.get_or_insert(Instant::now() + BATCH);
    }
}

fn at(time: Option<Instant>) -> impl Future<Output = Option<()>> {
    futures::future::OptionFuture::from(time.map(sleep_until))
}

fn changes(cluster: &Cluster) -> impl Stream<Item = Seen> + use<> {
    fn seen<K: Resource<DynamicType = ()>>(change: Change<K>, stored: impl FnOnce(K) -> Stored) -> Seen {
        Seen::Policy(ApiResource::erase::<K>(&()), change.map(stored))
    }
    let stored = |metadata, spec, status: Option<_>| Stored {
        metadata: identity(metadata),
        spec: Ok(spec),
        status: status.unwrap_or_default(),
    };
    let (tenants, clusters) = (cluster.watch::<WasmPolicy>(), cluster.watch::<ClusterWasmPolicy>());
    stream::select_all([
        tenants.map(move |change| seen(change, |own| stored(own.metadata, own.spec, own.status))).boxed(),
        clusters.map(move |change| seen(change, |own| stored(own.metadata, own.spec.0, own.status))).boxed(),
        cluster.watch().map(Seen::Waiver).boxed(),
        cluster.watch().map(Seen::Template).boxed(),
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
            entries: HashMap::new(),
            waivers: Waivers::default(),
            accounts: Accounts::default(),
            unsynced: kinds.map(String::from).into(),
            jobs: JoinSet::new(),
            job_owners: HashMap::new(),
            touched: HashSet::new(),
            unreported: HashSet::new(),
            set_changed: true,
            obstacles: Default::default(),
            facts: None,
            starting_tenants: (usize::MAX, Instant::now()),
        }
    }

    fn see(&mut self, seen: Seen) {
        let id = |resource: &ApiResource, Key { namespace, name }| Id { kind: resource.kind.clone(), namespace, name };
        match seen {
            Seen::Waiver(Change::Synced) => drop(self.unsynced.remove(&*PolicyWaiver::kind(&()))),
            Seen::Waiver(change) => {
                self.waivers.apply(change, &self.reporters);
                self.set_changed = true;
            }
            Seen::Template(Change::Synced) => drop(self.unsynced.remove(&*ClusterWasmTemplate::kind(&()))),
            Seen::Template(change) => self.set_changed |= self.admission.requirements.apply(change),
            Seen::Policy(resource, Change::Synced) => drop(self.unsynced.remove(&resource.kind)),
            Seen::Policy(resource, Change::Delete(key)) => self.remove(&id(&resource, key)),
            Seen::Policy(resource, Change::Put(stored)) => {
                self.put(id(&resource, Key::of(&stored.metadata)), resource, stored)
            }
            Seen::Policy(resource, Change::Unreadable { metadata, cause }) => {
                let id = id(&resource, Key::of(&metadata));
                let status =
                    self.entries.get(&id).map_or_else(PolicyStatus::default, |entry| entry.slot.stored.status.clone());
                self.put(id, resource, Stored { metadata: *metadata, spec: Err(cause), status });
            }
        }
    }

    /// Says whether any status may change.
    fn see_account(&mut self, change: AccountChange) -> bool {
        let wanted = match self.accounts.apply(change) {
            Concerned::Nobody => return false,
            Concerned::UsersOf(account) => Some(account),
            Concerned::All => None,
        };
        let (namespace, before) = (&self.admission.services.namespace, self.touched.len());
        let is_concerned = |account: Key| wanted.as_ref().is_none_or(|wanted| *wanted == account);
        let users = self.entries.iter().filter(|(_, entry)| entry.slot.account(namespace).is_some_and(is_concerned));
        self.touched.extend(users.map(|(id, _)| id.clone()));
        self.touched.len() > before
    }

    fn put(&mut self, id: Id, resource: ApiResource, stored: Stored) {
        let modules = &self.admission.services.modules;
        self.admission.published.read().get(&id).inspect(|published| published.see(&stored.status));
        match self.entries.get_mut(&id).filter(|entry| entry.slot.stored.metadata.uid == stored.metadata.uid) {
            Some(entry) => {
                entry.slot.stored = stored;
                entry.slot.update(&id, modules);
            }
            None => {
                self.remove(&id);
                let mut slot = Slot::new(stored, self.unsynced.contains(&id.kind));
                slot.update(&id, modules);
                let reporter = self.reporters.spawn(resource);
                self.entries
                    .insert(id.clone(), Entry { slot, job: None, reporter, is_behind: false, is_starting: false });
            }
        }
        self.touched.insert(id);
    }

    fn remove(&mut self, id: &Id) {
        if let Some(entry) = self.entries.remove(id) {
            entry.job.inspect(|(_, job)| job.abort());
            self.set_changed = true;
        }
    }

    fn module_changed(&mut self, module: &ModuleKey) {
        for (id, entry) in self.entries.iter_mut().filter(|(id, entry)| entry.slot.uses(id, module)) {
            entry.slot.module_changed(id, &self.admission.services.modules, entry.job.is_some());
            self.touched.insert(id.clone());
        }
    }

    /// Says whether the load should be tried again.
    fn finish(&mut self, finished: Result<(tokio::task::Id, LoadResult), JoinError>) -> bool {
        let crashed = |error: JoinError| {
            (error.id(), Err(LoadFailure { reason: "LoadFailed", message: error.to_string(), is_transient: true }))
        };
        let (task, outcome) = finished.unwrap_or_else(crashed);
        let Some(id) = self.job_owners.remove(&task) else { return false };
        let Some(entry) = self.entries.get_mut(&id) else { return false };
        let Some((target, _)) = entry.job.take_if(|(_, job)| job.id() == task) else { return false };
        let transient = outcome.as_ref().is_err_and(|failure| failure.is_transient);
        match &outcome {
            Ok(loaded) => tracing::info!(policy = %id, digest = loaded.digest(), "loaded a policy"),
            Err(problem) => {
                tracing::warn!(policy = %id, reason = problem.reason, "cannot load a policy; its status says why")
            }
        }
        self.set_changed |= outcome.is_ok();
        entry.slot.finish(target, outcome);
        self.touched.insert(id);
        transient
    }

    fn retry(&mut self) {
        for (id, entry) in &mut self.entries {
            if entry.slot.revisions.retry(|failure| failure.is_transient) {
                self.touched.insert(id.clone());
            }
        }
    }

    fn touch_all(&mut self) {
        self.touched.extend(self.entries.keys().cloned());
    }

    /// How long nothing needs to be looked at.
    fn alarm(&self) -> Duration {
        let stall = matches!(*self.admission.progress.borrow(), Progress::Serving(_)).then_some(STALL / 4);
        stall.into_iter().chain(self.waivers.next_expiry()).fold(LONGEST_SLEEP, Duration::min)
    }

    fn settle(&mut self) {
        let leader = *self.admission.services.leader.borrow();
        for id in std::mem::take(&mut self.touched) {
            self.advance(&id, leader);
            self.unreported.extend(leader.then_some(id));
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
            self.entries.iter().filter(|(_, entry)| entry.is_behind).map(|(id, _)| id.owner()).collect();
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
        let Some(entry) = self.entries.get_mut(id) else { return };
        self.set_changed |= entry.slot.refresh_stand_in(id, leader);
        (entry.is_behind, entry.is_starting) = (entry.slot.is_behind(leader), entry.slot.is_starting(leader));
        let next = entry.slot.next(leader);
        if next == entry.job.as_ref().map(|(target, _)| target) {
            return;
        }
        entry.job.take().inspect(|(_, job)| job.abort());
        if let Some(target) = next {
            let (admission, policy, revision) = (self.admission.clone(), id.clone(), target.clone());
            let job = self.jobs.spawn(async move { slot::load(&admission.services, policy, revision).await });
            self.job_owners.insert(job.id(), id.clone());
            entry.job = Some((target.clone(), job));
        }
    }

    fn publish(&self, of_formats: &[FormatPolicies]) {
        let mut published = self.admission.published.write();
        let mut before = std::mem::take(&mut *published);
        for (id, Entry { slot, .. }) in &self.entries {
            let same = before.remove(id).filter(|old| old.describes(&slot.stored, slot.loaded()));
            let in_force = slot.revisions.in_force().zip(slot.loaded());
            published.insert(id.clone(), same.unwrap_or_else(|| Arc::new(Published::new(id, &slot.stored, in_force))));
        }
        let mut policies: Vec<_> = self.entries.values().filter_map(|entry| entry.slot.serving().cloned()).collect();
        for of_format in of_formats.iter().flat_map(|format| &format.policies) {
            let id = of_format.policy.id();
            published.entry(id.clone()).or_insert_with(|| Published::of_format(of_format, before.remove(id)));
            policies.push(of_format.policy.clone());
        }
        drop(published);
        let exclusions = of_formats.iter().map(|format| &format.exclusions).sum();
        let set = PolicySet::new(policies, self.waivers.valid(), self.admission.tenant_rules.clone());
        let set = set.with_exclusions(exclusions).with_requirements(self.admission.requirements.all());
        self.admitter.replace(Arc::new(set));
    }

    fn update_progress(&mut self) {
        if *self.admission.progress.borrow() == Progress::Ready {
            return;
        }
        let starting = self.entries.iter().filter(|(_, entry)| entry.is_starting).map(|(id, _)| id);
        let (cluster, tenants): (Vec<_>, Vec<_>) = starting.partition(|id| id.owner() == Owner::Cluster);
        let tenants = tenants.iter().map(|id| &id.namespace).collect::<HashSet<_>>().len();
        if tenants < self.starting_tenants.0 {
            self.starting_tenants = (tenants, Instant::now());
        }
        self.admission.progress.send_replace(match cluster.iter().min() {
            Some(id) => Progress::Serving(format!("{id} to load")),
            None if tenants > 0 && self.starting_tenants.1.elapsed() < STALL => {
                Progress::Serving(format!("the policies of {tenants} namespaces to load"))
            }
            None => Progress::Ready,
        });
    }

    fn report(&mut self) {
        let judge = status::Judge::new(&self.admission.services, &self.accounts);
        let has_new_facts = std::mem::replace(&mut self.facts, judge.facts().cloned()) != self.facts;
        if std::mem::replace(&mut self.obstacles, judge.obstacles()) != self.obstacles || has_new_facts {
            self.unreported.extend(self.entries.keys().cloned());
        }
        self.unreported.retain(|id| {
            let Some(Entry { slot, reporter, .. }) = self.entries.get(id) else { return false };
            let report = |status| reporter.report(&slot.stored.metadata, &slot.stored.status, &status);
            judge.status(slot).map(report).is_none()
        });
        if let Some(facts) = &self.facts {
            self.waivers.report(facts, |id| self.admission.published.read().contains_key(id));
        }
    }
}
