//! Keeps one owner's results current.
//!
//! A pass does what is due, and follows each change that a watch shows. Once an interval, a round first finds out what
//! has become due for other causes: lookups, `data.inventory`, the clock, and failures that may have passed.

pub(super) mod checker;
mod kind;
mod records;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use checker::Checker;
use kind::KindAudit;
use kube::api::ApiResource;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use witgate_api::{
    model::{Id, Owner},
    resources::AuditCounts,
};

use super::{Context, kinds::Changes, lookups::Query, plan::Plan, result::ResultsByNamespace, store::AuditResults};

/// Nothing tells that a component reads the clock, so this often everything is checked afresh.
const FULL_CHECK_INTERVAL: Duration = Duration::from_secs(24 * 3600);

struct Worker {
    checker: Checker,
    audits: HashMap<Arc<ApiResource>, KindAudit>,
    by_namespace: ResultsByNamespace,
    /// The namespaces whose results have changed since they were last published.
    changed: HashSet<String>,
    last_full_check: Instant,
}

pub(crate) async fn run(context: Arc<Context>, owner: Owner, mut plans: watch::Receiver<Arc<Plan>>) {
    let options = &context.audit.services.options;
    let queue = context.router.open(&owner);
    let mut worker = Worker {
        checker: Checker::new(context.clone(), owner.clone(), plans.clone()),
        audits: HashMap::new(),
        by_namespace: ResultsByNamespace::new(),
        changed: HashSet::new(),
        last_full_check: Instant::now(),
    };
    let (mut next_round, mut round, mut unpublished) = (Instant::now(), SystemTime::now(), None);
    loop {
        let is_round = Instant::now() >= next_round;
        let (started, began) = *unpublished.get_or_insert_with(|| (SystemTime::now(), Instant::now()));
        plans.mark_unchanged();
        let is_replanned = worker.follow_plan();
        let has_changes = worker.read(queue.take());
        if is_round {
            round = SystemTime::now();
            worker.begin_round().await;
        }
        let is_caught_up = worker.pass().await;
        if is_round {
            next_round = Instant::now() + options.audit_interval;
        }
        if is_caught_up {
            let (plan, by_namespace, took) = (worker.checker.plan.clone(), worker.by_namespace(), began.elapsed());
            let objects = worker.audits.values().map(|audit| audit.records.count()).sum();
            let namespace_uids = by_namespace.keys().filter_map(|name| worker.namespace_uid(name)).collect();
            let counts = count(&plan, &by_namespace);
            let published = AuditResults { plan, by_namespace, namespace_uids, objects, counts, round, started, took };
            if context.store.publish(&owner, published, &std::mem::take(&mut worker.changed)) {
                context.audit.services.audit.note_new_counts();
            }
            unpublished = None;
            if is_replanned || has_changes {
                sleep(options.audit_rest()).await;
            }
        }
        let retry = worker.audits.values().filter_map(KindAudit::retry_at).fold(next_round, Instant::min);
        tokio::select! {
            () = queue.changed() => {}
            Ok(()) = plans.changed() => {}
            () = sleep_until(retry) => {}
        }
        sleep(options.audit_gathering()).await;
    }
}

fn count(plan: &Plan, by_namespace: &ResultsByNamespace) -> BTreeMap<Arc<Id>, AuditCounts> {
    let auditing = plan.members.iter().filter(|(_, member)| !member.kinds.is_empty());
    let mut all: BTreeMap<_, _> = auditing.map(|(id, _)| (id.clone(), AuditCounts::default())).collect();
    for result in by_namespace.values().flat_map(|objects| objects.iter()).flat_map(|audited| &audited.results) {
        if let Some(counts) = all.get_mut(&result.policy) {
            result.status().add_to(counts);
        }
    }
    all
}

impl Worker {
    /// Says whether the plan is a new one.
    fn follow_plan(&mut self) -> bool {
        let Some(old) = self.checker.follow_plan() else { return false };
        let (plan, mut before) = (self.checker.plan.clone(), std::mem::take(&mut self.audits));
        for watch in &plan.kinds {
            let kind = &watch.served.api;
            let mut audit = before.remove(kind).unwrap_or_else(|| KindAudit::new(watch.clone()));
            audit.listen_to(watch);
            let stays = |id: &_| plan.members.get(id).is_some_and(|member| member.concerns(kind));
            if old.members.iter().any(|(id, member)| member.concerns(kind) && !stays(id)) {
                audit.records.retain_results(|result| stays(&result.policy));
            }
            self.audits.insert(kind.clone(), audit);
        }
        for mut gone in before.into_values() {
            gone.records.retain_results(|_| false);
            self.changed.extend(gone.records.changed);
        }
        true
    }

    /// Says whether any of the changes concerns this worker.
    fn read(&mut self, mut changes: Changes) -> bool {
        let Some(watch) = self.checker.plan.kinds.first().cloned() else {
            self.checker.namespaces.clear();
            return false;
        };
        if changes.all_namespaces {
            changes.namespaces = self.checker.namespaces.keys().cloned().collect();
        }
        let known = &self.checker.namespaces;
        changes.namespaces.retain(|name| known.get(name).is_some_and(|old| *old != watch.namespace(name)));
        let mut has_changes = !changes.namespaces.is_empty();
        for name in changes.namespaces {
            let was_known = self.checker.namespaces.remove(&name).flatten().is_some();
            self.audits.values_mut().for_each(|audit| audit.namespace_changed(&name, was_known));
        }
        for (kind, audit) in &mut self.audits {
            let (objects, is_relisted) = (changes.objects.remove(kind), changes.relisted.contains(kind));
            has_changes |= is_relisted || objects.is_some();
            audit.objects_changed(objects.unwrap_or_default(), is_relisted);
        }
        has_changes
    }

    async fn begin_round(&mut self) {
        let is_overdue = self.last_full_check.elapsed() >= FULL_CHECK_INTERVAL;
        if is_overdue {
            self.last_full_check = Instant::now();
        }
        self.checker.notice_unwatched_changes(is_overdue);
        let lookups = self.audits.values().flat_map(|audit| audit.records.lookups());
        let queries: Vec<Query> =
            lookups.map(|recorded| &recorded.query).collect::<HashSet<_>>().into_iter().cloned().collect();
        let mut answers = HashMap::new();
        for query in queries {
            let answer = self.checker.cache.ask(&*self.checker.context.audit.world, query.clone()).await.0.answer;
            answers.insert(query, answer);
        }
        self.audits.values_mut().for_each(|audit| audit.recheck_changed_lookups(&answers));
    }

    /// Says whether the results are complete.
    async fn pass(&mut self) -> bool {
        let mut weight: usize = self.audits.values().map(|audit| audit.records.weight).sum();
        let mut is_caught_up = true;
        for audit in self.audits.values_mut() {
            weight -= audit.records.weight;
            is_caught_up &= audit.catch_up(&mut self.checker, weight).await;
            weight += audit.records.weight;
        }
        self.checker.cache.forget();
        is_caught_up
    }

    /// A namespace's name, and the UID that it had when its objects were checked.
    fn namespace_uid(&self, name: &str) -> Option<(String, String)> {
        let uid = self.checker.namespaces.get(name)?.as_ref()?["metadata"]["uid"].as_str()?;
        Some((name.to_owned(), uid.to_owned()))
    }

    fn by_namespace(&mut self) -> ResultsByNamespace {
        self.changed.extend(self.audits.values_mut().flat_map(|audit| audit.records.changed.drain()));
        for namespace in &self.changed {
            let objects = self.audits.values().flat_map(|audit| audit.records.objects(namespace));
            let mut objects: Vec<_> = objects.cloned().collect();
            objects.sort_by(|a, b| (a.place, &a.kind.kind, &a.name).cmp(&(b.place, &b.kind.kind, &b.name)));
            if objects.is_empty() {
                self.by_namespace.remove(namespace);
            } else {
                self.by_namespace.insert(namespace.clone(), objects.into());
            }
        }
        self.by_namespace.clone()
    }
}
