//! One kind as one worker audits it: what is due, and reading that.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, future::try_join_all, stream};
use tokio::time::Instant;
use witgate_api::model::{Owner, READER};
use witgate_cluster::Key;
use witgate_limits::Limit;
use witgate_reconcile::{Problem, Reason, retry_delay};

use super::{
    checker::{Checker, DueObject, Verdict},
    records::{Epoch, Record, Records},
};
use crate::audit::{
    fetch::{Object, PageStart, Reader},
    kinds::KindWatch,
    lookups::{Query, RecordedLookup},
    reports::OVER_LIMIT,
    result::{AuditResult, AuditedObject},
};

/// Objects are read by name this many at a time. With more than this due in a namespace, it may be listed instead.
const BATCH: usize = 8;
/// A request by name costs about as much as listing this many objects.
const LISTED_PER_REQUEST: usize = 10;
/// How long a failure that should pass holds back the owner's results, before it becomes one of them.
const GRACE: Duration = Duration::from_secs(60);
/// An extension server fails on its own, and must not hold back the results for all other kinds.
const AGGREGATED_GRACE: Duration = Duration::from_secs(5);

pub(super) struct KindAudit {
    watch: Arc<KindWatch>,
    pub(super) records: Records,
    /// The epoch of the last complete list since the watch began, or 0.
    swept: Epoch,
    lists: u32,
    due_namespaces: BTreeSet<String>,
    /// The objects that are due, by namespace.
    due_names: HashMap<String, BTreeSet<String>>,
    outage: Option<Outage>,
}

struct Outage {
    since: Instant,
    attempts: u32,
    is_logged: bool,
    retry_at: Instant,
}

enum Stop {
    /// Something will wake the worker when it can go on.
    Interrupted,
    Failed(Problem),
}

/// One attempt to catch up.
struct Attempt<'a> {
    checker: &'a mut Checker,
    since: Epoch,
    /// What the results of this kind may weigh.
    capacity: usize,
}

impl KindAudit {
    pub(super) fn new(watch: Arc<KindWatch>) -> Self {
        let (records, due_namespaces, due_names) = Default::default();
        Self { watch, records, swept: 0, lists: 0, due_namespaces, due_names, outage: None }
    }

    pub(super) fn listen_to(&mut self, watch: &Arc<KindWatch>) {
        if !Arc::ptr_eq(&self.watch, watch) {
            self.watch = watch.clone();
            self.swept = 0;
        }
    }

    pub(super) fn retry_at(&self) -> Option<Instant> {
        self.outage.as_ref().map(|outage| outage.retry_at)
    }

    pub(super) fn objects_changed(&mut self, objects: HashMap<Key, Option<u64>>, is_relisted: bool) {
        if is_relisted {
            self.swept = 0;
        }
        for (key, version) in objects {
            let namespace = key.namespace.as_deref().unwrap_or_default();
            match version {
                None => self.records.put(namespace, &key.name, None),
                _ if self.records.get_mut(namespace, &key.name).map(|record| record.version) == version => {}
                _ => self.make_due([key]),
            }
        }
    }

    pub(super) fn namespace_changed(&mut self, name: &str, was_known: bool) {
        let stale = self.records.invalidate(Some(name), |_| true);
        if self.watch.served.namespaced && !(was_known && stale.is_empty()) {
            self.due_namespaces.insert(name.to_owned());
        }
    }

    /// Makes due the objects whose verdicts were unsure, or followed from other answers than these.
    pub(super) fn recheck_changed_lookups(&mut self, answers: &HashMap<Query, Option<u64>>) {
        let differs = |recorded: &Arc<RecordedLookup>| {
            answers.get(&recorded.query).is_some_and(|now| now.is_some() && *now != recorded.answer)
        };
        let keys = self.records.invalidate(None, |record| record.is_unsure || record.lookups.iter().any(differs));
        self.make_due(keys);
    }

    fn make_due(&mut self, keys: impl IntoIterator<Item = Key>) {
        for Key { namespace, name } in keys {
            self.due_names.entry(namespace.unwrap_or_default()).or_default().insert(name);
        }
    }

    /// Says whether its results may be published. `elsewhere` is the weight of the owner's other results.
    pub(super) async fn catch_up(&mut self, checker: &mut Checker, elsewhere: usize) -> bool {
        let (home, capacity) = match &checker.owner {
            Owner::Cluster => (String::new(), usize::MAX),
            Owner::Tenant(name) => (name.clone(), checker.context.evaluator().limits().namespace_output.0),
        };
        let since = checker.since(&self.watch.served.api);
        let mut attempt = Attempt { checker, since, capacity: capacity.saturating_sub(elsewhere) };
        match self.read_due(&mut attempt, &home).await {
            Ok(()) => {
                self.outage = None;
                self.records.put(&home, "", None);
                true
            }
            Err(Stop::Interrupted) => false,
            Err(Stop::Failed(problem)) => self.fail(attempt.checker, &home, &problem),
        }
    }

    /// What cannot be read must not pass for clean, so it becomes a result. The older results stay.
    fn fail(&mut self, checker: &Checker, home: &str, problem: &Problem) -> bool {
        let (now, kind) = (Instant::now(), &self.watch.served.api);
        // The API server words a refusal by the request, which would rewrite the Report after each restart.
        let refusal =
            problem.grant.as_ref().map(|_| format!("{READER} may not read it; add it to the chart's readRules"));
        let message = format!("cannot audit the kind {}: {}", kind.kind, refusal.as_ref().unwrap_or(&problem.message));
        let outage = self.outage.get_or_insert(Outage { since: now, attempts: 0, retry_at: now, is_logged: false });
        outage.retry_at = now + retry_delay(problem.reason, outage.attempts);
        outage.attempts = outage.attempts.saturating_add(1);
        let grace = if self.watch.served.is_aggregated { AGGREGATED_GRACE } else { GRACE };
        if matches!(problem.reason, Reason::Unavailable | Reason::MissingKind) && now < outage.since + grace {
            return false;
        }
        if !std::mem::replace(&mut outage.is_logged, true) {
            tracing::warn!(namespace = home, "{message}");
        }
        let results = checker.plan.errors(|_, member| member.asks_for(kind), &message);
        let record = Record { audited: AuditedObject::new(kind, &Object::default(), results), ..Record::default() };
        self.records.put(home, "", Some(record));
        true
    }

    /// Work stays due until it is done, so this may stop anywhere.
    async fn read_due(&mut self, attempt: &mut Attempt<'_>, home: &str) -> Result<(), Stop> {
        let hanging = || Err(Problem::new(Reason::Unavailable, "its server has not listed the objects yet"));
        let state = self.watch.state().or_else(|| self.watch.served.is_aggregated.then(hanging));
        state.ok_or(Stop::Interrupted)?.map_err(Stop::Failed)?;
        if self.swept < attempt.since {
            self.sweep(attempt, named(home)).await?;
            self.swept = attempt.checker.epoch;
            self.due_namespaces.clear();
            self.due_names = HashMap::new();
        }
        for (namespace, names) in &self.due_names {
            if names.len() > BATCH.max(self.records.count_in(namespace) / LISTED_PER_REQUEST) {
                self.due_namespaces.insert(namespace.clone());
            }
        }
        while let Some(namespace) = self.due_namespaces.first().cloned() {
            self.sweep(attempt, named(&namespace)).await?;
            self.due_names.remove(&namespace);
            self.due_namespaces.remove(&namespace);
        }
        let mut keys = Vec::new();
        for (namespace, names) in &self.due_names {
            keys.extend(names.iter().map(|name| (namespace.clone(), name.clone())));
        }
        for batch in keys.chunks(BATCH) {
            self.read_by_name(attempt, batch).await?;
        }
        self.due_names = HashMap::new();
        Ok(())
    }

    async fn read_by_name(&mut self, attempt: &mut Attempt<'_>, keys: &[(String, String)]) -> Result<(), Stop> {
        let reader = Reader { client: &attempt.checker.context.reader.client(), kind: &self.watch.served.api };
        let reads: Vec<_> = keys.iter().map(|(namespace, name)| reader.get(named(namespace), name)).collect();
        let objects = try_join_all(reads).await.map_err(Stop::Failed)?;
        for ((namespace, name), _) in keys.iter().zip(&objects).filter(|(_, object)| object.is_none()) {
            self.records.put(namespace, name, None);
        }
        self.check_all(attempt, objects.into_iter().flatten().collect()).await?;
        for (namespace, name) in keys {
            if let Some(names) = self.due_names.get_mut(namespace) {
                names.remove(name);
            }
        }
        Ok(())
    }

    /// Each page is read while the one before it is checked.
    async fn sweep(&mut self, attempt: &mut Attempt<'_>, namespace: Option<&str>) -> Result<(), Stop> {
        let (client, kind) = (attempt.checker.context.reader.client(), self.watch.served.api.clone());
        let reader = Reader { client: &client, kind: &kind };
        let (mut objects, mut next) = (Vec::new(), Some(PageStart::default()));
        self.lists = self.lists.wrapping_add(1);
        while let Some(at) = next {
            let (checked, page) = tokio::join!(self.check_all(attempt, objects), reader.page(namespace, at));
            (objects, next) = checked.and(page.map_err(Stop::Failed))?;
        }
        self.check_all(attempt, objects).await?;
        self.records.retain_listed(namespace, self.lists);
        Ok(())
    }

    async fn check_all(&mut self, attempt: &mut Attempt<'_>, objects: Vec<Object>) -> Result<(), Stop> {
        let due_objects: Vec<_> = objects.into_iter().filter_map(|object| self.due_object(attempt, object)).collect();
        let checks: Vec<_> = due_objects.into_iter().map(|due| attempt.checker.check(due)).collect();
        let mut checks = stream::iter(checks).buffer_unordered(attempt.checker.width());
        let mut finished = Ok(());
        while let Some(checked) = checks.next().await {
            match checked {
                Some((due, verdict)) => self.record(attempt, &due, verdict),
                None => finished = Err(Stop::Interrupted),
            }
        }
        finished
    }

    /// None if the object is not due.
    fn due_object(&mut self, attempt: &mut Attempt, object: Object) -> Option<DueObject> {
        let mut checked = 0;
        if let Some(record) = self.records.get_mut(&object.namespace, &object.name) {
            record.listed = self.lists;
            checked = if record.version == object.version { record.checked } else { 0 };
        }
        if checked >= attempt.since {
            return None;
        }
        let namespace = match named(&object.namespace) {
            Some(name) => {
                let known = attempt.checker.namespaces.entry(name.to_owned());
                Some(known.or_insert_with(|| self.watch.namespace(name)).clone()?)
            }
            None => None,
        };
        Some(DueObject { object, namespace, policies: attempt.checker.policies(checked) })
    }

    fn record(&mut self, attempt: &Attempt, DueObject { object, policies, .. }: &DueObject, verdict: Verdict) {
        let Verdict { mut results, mut lookups, mut is_unsure } = verdict;
        let Object { namespace, name, version, .. } = object;
        let mut others = self.records.weight;
        if let Some(old) = self.records.get_mut(namespace, name) {
            others -= old.audited.as_ref().map_or(0, |audited| audited.weight());
            if old.version == *version && old.checked > 0 {
                let earlier = old.audited.iter().flat_map(|audited| &audited.results);
                results.extend(earlier.filter(|result| !policies.ids.contains(&result.policy)).cloned());
                // An old answer stays beside a new one, since other policies' verdicts may follow from it.
                lookups.retain(|recorded| !old.lookups.contains(recorded));
                lookups.extend(old.lookups.iter().cloned());
                is_unsure |= old.is_unsure;
            }
        }
        let mut audited = AuditedObject::new(&self.watch.served.api, object, results);
        if let Some(heavy) = audited.take_if(|audited| others + audited.weight() > attempt.capacity) {
            let breach = attempt.checker.context.evaluator().limits().breach(Limit::NamespaceOutput);
            let message = Some(format!("{OVER_LIMIT} {breach}").into());
            let first = heavy.results.first().cloned();
            let error = first.map(|first| AuditResult { message, is_error: true, waiver: None, ..first });
            audited = heavy.with_results(Vec::from_iter(error));
            is_unsure = true;
        }
        let checked = attempt.checker.epoch;
        let record =
            Record { version: *version, checked, listed: self.lists, is_unsure, audited, lookups: lookups.into() };
        self.records.put(namespace, name, Some(record));
    }
}

fn named(namespace: &str) -> Option<&str> {
    Some(namespace).filter(|name| !name.is_empty())
}
