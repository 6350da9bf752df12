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
    judge::{Job, Judge, Verdict},
    records::{Epoch, Record, Records},
};
use crate::audit::{
    case::{Case, Outcome},
    fetch::{Bookmark, Object, Reader},
    kinds::Feed,
    memo::{Probe, Question},
};

/// Objects are read by name this many at a time. With more than this due in a namespace, it may be listed instead.
const BATCH: usize = 8;
/// A request by name costs about as much as listing this many objects.
const LISTED_PER_REQUEST: usize = 10;
/// How long a failure that should pass holds back the owner's results, before it becomes one of them.
const PATIENCE: Duration = Duration::from_secs(60);
/// An extension server fails on its own, and must not hold back the results for all other kinds.
const AGGREGATED_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Subject {
    feed: Arc<Feed>,
    pub(super) records: Records,
    /// The epoch of the last complete list since the watch began, or 0.
    swept: Epoch,
    lists: u32,
    due_namespaces: BTreeSet<String>,
    /// By namespace.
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

/// One turn at catching up.
struct Sitting<'a> {
    judge: &'a mut Judge,
    since: Epoch,
    /// What the results of this kind may weigh.
    room: usize,
}

impl Subject {
    pub(super) fn new(feed: Arc<Feed>) -> Self {
        let (records, due_namespaces, due_names) = Default::default();
        Self { feed, records, swept: 0, lists: 0, due_namespaces, due_names, outage: None }
    }

    pub(super) fn listen_to(&mut self, feed: &Arc<Feed>) {
        if !Arc::ptr_eq(&self.feed, feed) {
            (self.feed, self.swept) = (feed.clone(), 0);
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
        let stale = self.records.distrust(Some(name), |_| true);
        if self.feed.served.namespaced && !(was_known && stale.is_empty()) {
            self.due_namespaces.insert(name.to_owned());
        }
    }

    /// Makes due what was unsure, and what followed from other answers than these.
    pub(super) fn doubt(&mut self, answers: &HashMap<Question, Option<u64>>) {
        let differs =
            |probe: &Arc<Probe>| answers.get(&probe.question).is_some_and(|now| now.is_some() && *now != probe.answer);
        let keys = self.records.distrust(None, |record| record.is_unsure || record.probes.iter().any(differs));
        self.make_due(keys);
    }

    fn make_due(&mut self, keys: impl IntoIterator<Item = Key>) {
        for Key { namespace, name } in keys {
            self.due_names.entry(namespace.unwrap_or_default()).or_default().insert(name);
        }
    }

    /// Says whether its results may be posted. `elsewhere` is the weight of the owner's other results.
    pub(super) async fn catch_up(&mut self, judge: &mut Judge, elsewhere: usize) -> bool {
        let (home, room) = match &judge.owner {
            Owner::Cluster => (String::new(), usize::MAX),
            Owner::Tenant(name) => (name.clone(), judge.term.audit.services.evaluator.limits().namespace_output.0),
        };
        let since = judge.since(&self.feed.served.api);
        let mut sitting = Sitting { judge, since, room: room.saturating_sub(elsewhere) };
        match self.read_due(&mut sitting, &home).await {
            Ok(()) => {
                self.outage = None;
                self.records.put(&home, "", None);
                true
            }
            Err(Stop::Interrupted) => false,
            Err(Stop::Failed(problem)) => self.fail(sitting.judge, &home, &problem),
        }
    }

    /// What cannot be read must not pass for clean, so it becomes a result. The older results stay.
    fn fail(&mut self, judge: &Judge, home: &str, problem: &Problem) -> bool {
        let (now, kind) = (Instant::now(), &self.feed.served.api);
        // The API server words a refusal by the request, which would rewrite the Report after each restart.
        let refusal =
            problem.grant.as_ref().map(|_| format!("{READER} may not read it; add it to the chart's readRules"));
        let message = format!("cannot audit the kind {}: {}", kind.kind, refusal.as_ref().unwrap_or(&problem.message));
        let outage = self.outage.get_or_insert(Outage { since: now, attempts: 0, retry_at: now, is_logged: false });
        outage.retry_at = now + retry_delay(problem.reason, outage.attempts);
        outage.attempts = outage.attempts.saturating_add(1);
        let patience = if self.feed.served.is_aggregated { AGGREGATED_PATIENCE } else { PATIENCE };
        if matches!(problem.reason, Reason::Unavailable | Reason::MissingKind) && now < outage.since + patience {
            return false;
        }
        if !std::mem::replace(&mut outage.is_logged, true) {
            tracing::warn!(namespace = home, "{message}");
        }
        let outcomes = judge.errors(|id| judge.plan.members.get(id).is_some_and(|own| own.asks_for(kind)), &message);
        self.records.put(home, "", Some(Record { case: Case::new(kind, "", "", outcomes), ..Record::default() }));
        true
    }

    /// Work stays due until it is done, so this may stop anywhere.
    async fn read_due(&mut self, sitting: &mut Sitting<'_>, home: &str) -> Result<(), Stop> {
        let hanging = || Err(Problem::new(Reason::Unavailable, "its server has not listed the objects yet"));
        let state = self.feed.state().or_else(|| self.feed.served.is_aggregated.then(hanging));
        state.ok_or(Stop::Interrupted)?.map_err(Stop::Failed)?;
        if self.swept < sitting.since {
            self.sweep(sitting, named(home)).await?;
            (self.swept, self.due_namespaces, self.due_names) = (sitting.judge.epoch, BTreeSet::new(), HashMap::new());
        }
        for (namespace, names) in &self.due_names {
            if names.len() > BATCH.max(self.records.count_in(namespace) / LISTED_PER_REQUEST) {
                self.due_namespaces.insert(namespace.clone());
            }
        }
        while let Some(namespace) = self.due_namespaces.first().cloned() {
            self.sweep(sitting, named(&namespace)).await?;
            self.due_names.remove(&namespace);
            self.due_namespaces.remove(&namespace);
        }
        let mut keys = Vec::new();
        for (namespace, names) in &self.due_names {
            keys.extend(names.iter().map(|name| (namespace.clone(), name.clone())));
        }
        for batch in keys.chunks(BATCH) {
            self.read_by_name(sitting, batch).await?;
        }
        self.due_names = HashMap::new();
        Ok(())
    }

    async fn read_by_name(&mut self, sitting: &mut Sitting<'_>, keys: &[(String, String)]) -> Result<(), Stop> {
        let reader = Reader { client: &sitting.judge.term.reader.client(), kind: &self.feed.served.api };
        let reads: Vec<_> = keys.iter().map(|(namespace, name)| reader.get(named(namespace), name)).collect();
        let objects = try_join_all(reads).await.map_err(Stop::Failed)?;
        for ((namespace, name), _) in keys.iter().zip(&objects).filter(|(_, object)| object.is_none()) {
            self.records.put(namespace, name, None);
        }
        self.judge_all(sitting, objects.into_iter().flatten().collect()).await?;
        for (namespace, name) in keys {
            if let Some(names) = self.due_names.get_mut(namespace) {
                names.remove(name);
            }
        }
        Ok(())
    }

    /// Each page is read while the one before it is judged.
    async fn sweep(&mut self, sitting: &mut Sitting<'_>, namespace: Option<&str>) -> Result<(), Stop> {
        let (client, kind) = (sitting.judge.term.reader.client(), self.feed.served.api.clone());
        let reader = Reader { client: &client, kind: &kind };
        let (mut objects, mut next) = (Vec::new(), Some(Bookmark::default()));
        self.lists = self.lists.wrapping_add(1);
        while let Some(at) = next {
            let (judged, page) = tokio::join!(self.judge_all(sitting, objects), reader.page(namespace, at));
            let page = judged.and(page.map_err(Stop::Failed))?;
            (objects, next) = (page.objects, page.next);
        }
        self.judge_all(sitting, objects).await?;
        self.records.retain_listed(namespace, self.lists);
        Ok(())
    }

    async fn judge_all(&mut self, sitting: &mut Sitting<'_>, objects: Vec<Object>) -> Result<(), Stop> {
        let jobs: Vec<_> = objects.into_iter().filter_map(|object| self.job(sitting, object)).collect();
        let hearings: Vec<_> = jobs.into_iter().map(|job| sitting.judge.hear(job)).collect();
        let mut hearings = stream::iter(hearings).buffer_unordered(sitting.judge.width());
        let mut outcome = Ok(());
        while let Some(heard) = hearings.next().await {
            match heard {
                Some((job, verdict)) => self.record(sitting, &job, verdict),
                None => outcome = Err(Stop::Interrupted),
            }
        }
        outcome
    }

    /// None if the object is not due.
    fn job(&mut self, sitting: &mut Sitting, object: Object) -> Option<Job> {
        let mut judged = 0;
        if let Some(record) = self.records.get_mut(&object.namespace, &object.name) {
            record.listed = self.lists;
            judged = if record.version == object.version { record.judged } else { 0 };
        }
        if judged >= sitting.since {
            return None;
        }
        let namespace = match named(&object.namespace) {
            Some(name) => {
                let known = sitting.judge.namespaces.entry(name.to_owned());
                Some(known.or_insert_with(|| self.feed.namespace(name)).clone()?)
            }
            None => None,
        };
        Some(Job { object, namespace, panel: sitting.judge.panel(judged) })
    }

    fn record(&mut self, sitting: &Sitting, Job { object, panel, .. }: &Job, verdict: Verdict) {
        let Verdict { mut outcomes, mut probes, mut is_unsure } = verdict;
        let Object { namespace, name, uid, version, .. } = object;
        let mut others = self.records.weight;
        if let Some(old) = self.records.get_mut(namespace, name) {
            others -= old.case.as_ref().map_or(0, |case| case.weight());
            if old.version == *version && old.judged > 0 {
                let earlier = old.case.iter().flat_map(|case| &case.outcomes);
                outcomes.extend(earlier.filter(|outcome| !panel.ids.contains(&outcome.policy)).cloned());
                // An old answer stays beside a new one, since other policies' verdicts may follow from it.
                probes.retain(|probe| !old.probes.contains(probe));
                probes.extend(old.probes.iter().cloned());
                is_unsure |= old.is_unsure;
            }
        }
        let mut case = Case::new(&self.feed.served.api, name, uid, outcomes);
        if let Some(heavy) = case.take_if(|case| others + case.weight() > sitting.room) {
            let breach = sitting.judge.term.audit.services.evaluator.limits().breach(Limit::NamespaceOutput);
            let message = Some(format!("the results of this namespace's policies {breach}").into());
            let first = heavy.outcomes.first().cloned();
            let error = first.map(|first| Outcome { message, is_error: true, waiver: None, ..first });
            (case, is_unsure) = (Case::new(&heavy.kind, name, uid, Vec::from_iter(error)), true);
        }
        let (judged, listed, probes) = (sitting.judge.epoch, self.lists, probes.into());
        self.records.put(namespace, name, Some(Record { version: *version, judged, listed, is_unsure, case, probes }));
    }
}

fn named(namespace: &str) -> Option<&str> {
    Some(namespace).filter(|name| !name.is_empty())
}
