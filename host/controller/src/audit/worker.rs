//! Keeps one owner's results current.
//!
//! A pass does what is due, and follows each change that a watch shows. Once an interval, a round first finds out what
//! has become due for other causes: lookups, `data.inventory`, the clock, and failures that may have passed.

mod judge;
mod records;
mod subject;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use judge::Judge;
use kube::api::ApiResource;
use subject::Subject;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use witgate_api::model::Owner;

use crate::audit::{
    Term,
    board::AuditResults,
    case::{Sheet, Sheets},
    mail::Mail,
    memo::Question,
    plan::Plan,
};

/// Nothing tells that a component reads the clock, so this often everything is judged afresh.
const LONGEST_TRUST: Duration = Duration::from_secs(24 * 3600);

struct Worker {
    judge: Judge,
    subjects: HashMap<Arc<ApiResource>, Subject>,
    sheets: Sheets,
    /// The namespaces whose sheets have changed since the last post.
    changed: HashSet<String>,
    trusted_since: Instant,
}

pub(crate) async fn run(term: Arc<Term>, owner: Owner, mut plans: watch::Receiver<Arc<Plan>>) {
    let (options, mailbox) = (&term.audit.services.options, term.post.open(&owner));
    let mut worker = Worker {
        judge: Judge::new(term.clone(), owner.clone(), plans.clone()),
        subjects: HashMap::new(),
        sheets: Sheets::new(),
        changed: HashSet::new(),
        trusted_since: Instant::now(),
    };
    let (mut next_round, mut round, mut unposted) = (Instant::now(), SystemTime::now(), None);
    loop {
        let is_round = Instant::now() >= next_round;
        let (started, began) = *unposted.get_or_insert_with(|| (SystemTime::now(), Instant::now()));
        plans.mark_unchanged();
        let is_replanned = worker.follow_plan();
        let has_mail = worker.read(mailbox.take());
        if is_round {
            round = SystemTime::now();
            worker.begin_round().await;
        }
        let is_caught_up = worker.pass().await;
        if is_round {
            next_round = Instant::now() + options.audit_interval;
        }
        if is_caught_up {
            let (plan, sheets, took) = (worker.judge.plan.clone(), worker.sheets(), began.elapsed());
            let objects = worker.subjects.values().map(|subject| subject.records.count()).sum();
            let namespace_uids = sheets.keys().filter_map(|name| worker.namespace_uid(name)).collect();
            let posted = AuditResults { plan, sheets, namespace_uids, objects, round, started, took };
            term.board.post(&owner, posted, &std::mem::take(&mut worker.changed));
            unposted = None;
            if is_replanned || has_mail {
                sleep(options.audit_rest()).await;
            }
        }
        let retry = worker.subjects.values().filter_map(Subject::retry_at).fold(next_round, Instant::min);
        tokio::select! {
            () = mailbox.wake.notified() => {}
            Ok(()) = plans.changed() => {}
            () = sleep_until(retry) => {}
        }
        sleep(options.audit_gathering()).await;
    }
}

impl Worker {
    /// Says whether the plan is a new one.
    fn follow_plan(&mut self) -> bool {
        let Some(old) = self.judge.follow_plan() else { return false };
        let (plan, mut before) = (self.judge.plan.clone(), std::mem::take(&mut self.subjects));
        for feed in &plan.feeds {
            let kind = &feed.served.api;
            let mut subject = before.remove(kind).unwrap_or_else(|| Subject::new(feed.clone()));
            subject.listen_to(feed);
            let stays = |id: &_| plan.members.get(id).is_some_and(|member| member.concerns(kind));
            if old.members.iter().any(|(id, member)| member.concerns(kind) && !stays(id)) {
                subject.records.retain_outcomes(|outcome| stays(&outcome.policy));
            }
            self.subjects.insert(kind.clone(), subject);
        }
        for mut gone in before.into_values() {
            gone.records.retain_outcomes(|_| false);
            self.changed.extend(gone.records.changed);
        }
        true
    }

    /// Says whether any of it concerns this worker.
    fn read(&mut self, mut mail: Mail) -> bool {
        let Some(feed) = self.judge.plan.feeds.first().cloned() else {
            self.judge.namespaces.clear();
            return false;
        };
        if mail.all_namespaces {
            mail.namespaces = self.judge.namespaces.keys().cloned().collect();
        }
        mail.namespaces.retain(|name| self.judge.namespaces.get(name).is_some_and(|old| *old != feed.namespace(name)));
        let mut has_news = !mail.namespaces.is_empty();
        for name in mail.namespaces {
            let was_known = self.judge.namespaces.remove(&name).flatten().is_some();
            self.subjects.values_mut().for_each(|subject| subject.namespace_changed(&name, was_known));
        }
        for (kind, subject) in &mut self.subjects {
            let (objects, is_relisted) = (mail.objects.remove(kind), mail.relisted.contains(kind));
            has_news |= is_relisted || objects.is_some();
            subject.objects_changed(objects.unwrap_or_default(), is_relisted);
        }
        has_news
    }

    async fn begin_round(&mut self) {
        let is_overdue = self.trusted_since.elapsed() >= LONGEST_TRUST;
        if is_overdue {
            self.trusted_since = Instant::now();
        }
        self.judge.notice_unwatched_changes(is_overdue);
        let probes = self.subjects.values().flat_map(|subject| subject.records.probes());
        let questions: Vec<Question> =
            probes.map(|probe| &probe.question).collect::<HashSet<_>>().into_iter().cloned().collect();
        let mut answers = HashMap::new();
        for question in questions {
            let answer = self.judge.memo.ask(question.clone()).await.0.answer;
            answers.insert(question, answer);
        }
        self.subjects.values_mut().for_each(|subject| subject.doubt(&answers));
    }

    /// Says whether the results are complete.
    async fn pass(&mut self) -> bool {
        let mut weight: usize = self.subjects.values().map(|subject| subject.records.weight).sum();
        let mut is_caught_up = true;
        for subject in self.subjects.values_mut() {
            weight -= subject.records.weight;
            is_caught_up &= subject.catch_up(&mut self.judge, weight).await;
            weight += subject.records.weight;
        }
        self.judge.memo.forget();
        is_caught_up
    }

    /// A namespace's name, and the UID that it had when its objects were judged.
    fn namespace_uid(&self, name: &str) -> Option<(String, String)> {
        let uid = self.judge.namespaces.get(name)?.as_ref()?["metadata"]["uid"].as_str()?;
        Some((name.to_owned(), uid.to_owned()))
    }

    fn sheets(&mut self) -> Sheets {
        self.changed.extend(self.subjects.values_mut().flat_map(|subject| subject.records.changed.drain()));
        for namespace in &self.changed {
            let cases = self.subjects.values().flat_map(|subject| subject.records.cases(namespace));
            let mut cases: Vec<_> = cases.cloned().collect();
            cases.sort_by(|a, b| (a.place, &a.kind.kind, &a.name).cmp(&(b.place, &b.kind.kind, &b.name)));
            match cases.is_empty() {
                true => self.sheets.remove(namespace),
                false => self.sheets.insert(namespace.clone(), Sheet::from(cases)),
            };
        }
        self.sheets.clone()
    }
}
