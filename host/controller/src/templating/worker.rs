//! One template's loop: loads its revisions, runs its subjects' passes, brakes pruning, and reports.

mod board;
mod braking;
mod loading;
mod reporting;
mod required;

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    task::{JoinError, JoinSet},
    time::{Instant, sleep, sleep_until},
};
use witgate_api::model::Id;
use witgate_evaluate::Requirement;
use witgate_reconcile::{Holder, Inventory, Problem, Pruned, Reason, retry_delay};

use crate::{
    admission::Coverage,
    revision::Revisions,
    templating::{
        context::Context,
        definition::Definition,
        head::Head,
        mailbox::{Mailbox, Subject},
        namespace_marks,
        pruning::Rereader,
        report,
        retire::retire,
        revision::{Active, Loaded},
        subject_events,
        unit::{Fallback, Finished, Job, Unit},
        worker::{board::Board, reporting::Reporting},
    },
};

/// Passes under way at once. They start in waves of half that, so that new subjects share inventory writes.
const CLUSTER_PASSES: usize = 128;
const TENANT_PASSES: usize = 16;
/// How often the ServiceAccount is looked for in a cache, which costs no request.
const ACCOUNT_CHECK: Duration = Duration::from_secs(5);
const RELEASE_RETRY: Duration = Duration::from_secs(10);
/// Attempts at a retirement that may fail unremarked, as they do while its objects pass to another template.
const QUIET_FAILURES: u32 = 4;
const SLOWEST_RETIREMENT: Duration = Duration::from_secs(300);

/// What the dispatcher knows of a template.
#[derive(Clone)]
pub(crate) enum Slot {
    Present(Arc<Definition>),
    /// With its last state, if that was seen.
    Deleted(Option<Arc<Definition>>),
}

impl Slot {
    pub(crate) fn present(&self) -> Option<&Arc<Definition>> {
        match self {
            Self::Present(definition) => Some(definition),
            Self::Deleted(_) => None,
        }
    }

    /// The status of a template that cannot be read is unknown, so its own status write must not count as news.
    pub(crate) fn advance(&mut self, mut next: Self) {
        if let (Some(old), Self::Present(new)) = (self.present(), &mut next)
            && old.is_orphaning
            && old.uid() == new.uid()
        {
            Arc::make_mut(new).is_orphaning = true;
        }
        let echo = |(old, new): (&Arc<Definition>, &Arc<Definition>)| !new.is_readable() && !new.differs_from(old);
        if !self.present().zip(next.present()).is_some_and(echo) {
            *self = next;
        }
    }

    pub(crate) fn delete(&mut self) {
        *self = Self::Deleted(self.present().cloned());
    }
}

/// Ends once the template is deleted and cleaned up after.
pub(crate) async fn work(
    context: Arc<Context>,
    id: Id,
    mut slot: watch::Receiver<Slot>,
    mailbox: Arc<Mailbox>,
    inventory: Arc<Inventory>,
) -> Id {
    let (mut failures, mut deleted_at, mut logged) = (0, None, None);
    loop {
        let current = slot.borrow_and_update().clone();
        let last = match current {
            Slot::Present(definition) if definition.is_held() => {
                let released = definition.release(context.services.cluster.client()).await;
                if let Err(error) = &released {
                    tracing::warn!(template = %id, cause = witgate_cluster::explain(error), "cannot remove a finalizer");
                }
                tokio::select! {
                    Ok(()) = slot.changed() => {}
                    () = sleep(RELEASE_RETRY) => {}
                }
                continue;
            }
            Slot::Present(definition) => {
                Worker::new(context.clone(), definition, mailbox.clone(), inventory.clone()).run(&mut slot).await;
                (failures, deleted_at, logged) = (0, None, None);
                continue;
            }
            Slot::Deleted(last) => last,
        };
        let since = *deleted_at.get_or_insert_with(Instant::now);
        let retired = tokio::select! {
            Ok(()) = slot.changed() => continue,
            retired = retire(&context, &inventory, &id, last.as_deref(), since) => retired,
        };
        let pruned = match retired {
            Ok(_) if inventory.objects() == 0 => return id,
            Ok(pruned) => pruned,
            Err(problem) => Pruned { problems: vec![problem], ..Pruned::default() },
        };
        report::announce_kept(&context.services, &id, last.as_deref(), &pruned);
        let problem = pruned.problems.first();
        if let Some(problem) =
            problem.filter(|problem| problem.reason != Reason::Unavailable || failures >= QUIET_FAILURES)
            && logged.replace(problem.reason) != Some(problem.reason)
        {
            tracing::warn!(template = %id, %problem, "cannot clean up after a deleted template");
        }
        let delay = match problem.map(|problem| problem.reason).or(pruned.awaits_kind.then_some(Reason::MissingKind)) {
            _ if pruned.is_unfinished => continue,
            Some(reason) => retry_delay(reason, failures).max(Duration::from_secs(failures.into())),
            None => SLOWEST_RETIREMENT,
        };
        failures = failures.saturating_add(1);
        tokio::select! {
            Ok(()) = slot.changed() => {}
            // Another template has asked for one of its objects, or has written one.
            () = mailbox.arrival() => drop(mailbox.take()),
            () = sleep(delay.min(SLOWEST_RETIREMENT)) => {}
        }
    }
}

struct Worker {
    context: Arc<Context>,
    mailbox: Arc<Mailbox>,
    inventory: Arc<Inventory>,
    definition: Arc<Definition>,
    owner: Arc<str>,
    head: Head,
    revisions: Revisions<serde_json::Value, Arc<Active>, Problem>,
    fallback: Option<Loaded>,
    pull: Option<Arc<witgate_modules::Pull>>,
    /// Why the current spec is not the one in force.
    setback: Option<Problem>,
    /// Whether the ServiceAccount of the revision in force is gone.
    lacks_account: bool,
    reload_at: Option<Instant>,
    failed_loads: u32,
    board: Board,
    /// Since when deletions have waited for the brake.
    waiting_since: Option<Instant>,
    rereader: Arc<Rereader>,
    running: JoinSet<(Subject, Unit, Finished)>,
    reporting: Reporting,
    requirement: Option<Arc<Requirement>>,
    coverage: watch::Receiver<Coverage>,
}

impl Worker {
    fn new(
        context: Arc<Context>,
        definition: Arc<Definition>,
        mailbox: Arc<Mailbox>,
        inventory: Arc<Inventory>,
    ) -> Self {
        Self {
            owner: inventory.owner().into(),
            head: Head::of(&inventory),
            requirement: None,
            coverage: context.services.coverage.clone(),
            context,
            mailbox,
            inventory,
            definition,
            revisions: Revisions::default(),
            fallback: None,
            pull: None,
            setback: None,
            lacks_account: false,
            reload_at: Some(Instant::now()),
            failed_loads: 0,
            board: Board::default(),
            waiting_since: None,
            rereader: Arc::default(),
            running: JoinSet::new(),
            reporting: Reporting::default(),
        }
    }

    /// Ends when the template is deleted.
    async fn run(mut self, slot: &mut watch::Receiver<Slot>) {
        let mut account_check = Instant::now() + ACCOUNT_CHECK;
        loop {
            let Some(definition) = slot.borrow_and_update().present().cloned().filter(|template| !template.is_held())
            else {
                break;
            };
            let mail = self.mailbox.take();
            if mail.reload || definition.differs_from(&self.definition) {
                self.reload_at = Some(Instant::now());
            }
            self.reporting.is_stale |= !Arc::ptr_eq(&definition, &self.definition);
            self.definition = definition;
            mail.subjects.into_iter().for_each(|(subject, why)| self.board.wake(subject, why, true));
            self.board.wake_due(Instant::now());
            if self.reload_at.is_some_and(|due| due <= Instant::now()) {
                self.context.activity.set(&self.definition.id, true);
                self.drain().await;
                self.reload().await;
                // The template may have changed meanwhile, and nothing may be written by an outdated one.
                continue;
            }
            let braking = self.brake();
            self.start_passes();
            self.context.activity.set(&self.definition.id, !self.is_idle());
            self.report().await;
            let due = [self.reload_at, braking, self.board.next_due(), self.reporting.due].into_iter().flatten();
            tokio::select! {
                Ok(()) = slot.changed() => {}
                () = self.mailbox.arrival() => {}
                Ok(()) = self.coverage.changed(), if self.requirement.is_some() => self.reporting.is_stale = true,
                Some(done) = self.running.join_next() => self.finish(done),
                () = sleep_until(due.fold(account_check, Instant::min)) => {}
            }
            while let Some(done) = self.running.try_join_next() {
                self.finish(done);
            }
            if account_check <= Instant::now() {
                account_check = Instant::now() + ACCOUNT_CHECK;
                self.check_account().await;
            }
        }
        self.drain().await;
        self.unmark_held_namespaces().await;
        self.context.activity.set(&self.definition.id, false);
        self.context.status.forget(self.definition.uid());
        for (subject, unit) in self.board.into_units() {
            let holder = Holder { owner: self.owner.clone(), subject };
            unit.output.release_claims(&self.context.reconciler, &self.inventory, &holder);
        }
    }

    /// A pass that is cut short could leave a write unrecorded.
    async fn drain(&mut self) {
        while let Some(done) = self.running.join_next().await {
            self.finish(done);
        }
    }

    fn working(&self) -> Option<&Arc<Active>> {
        self.revisions.loaded().filter(|_| !self.definition.is_paused() && !self.lacks_account)
    }

    fn is_idle(&self) -> bool {
        self.running.is_empty() && (self.board.is_drained() || self.working().is_none())
    }

    fn start_passes(&mut self) {
        let Some(active) = self.working().cloned() else { return };
        let most = if self.definition.id.namespace.is_some() { TENANT_PASSES } else { CLUSTER_PASSES };
        if self.running.len() > most / 2 {
            return;
        }
        while self.running.len() < most
            && let Some((subject, why, mut unit)) = self.board.next()
        {
            let fallback = |loaded: &Loaded| Fallback { template: loaded.template.clone(), mixed: self.head.mixed };
            let job = Job {
                context: self.context.clone(),
                mailbox: self.mailbox.clone(),
                inventory: self.inventory.clone(),
                definition: self.definition.clone(),
                rereader: self.rereader.clone(),
                active: active.clone(),
                fallback: self.fallback.as_ref().map(fallback),
                holder: Holder { owner: self.owner.clone(), subject: subject.clone() },
                why,
                is_swept: self.board.is_swept(),
            };
            let requirement = self.requirement.clone();
            self.running.spawn(async move {
                let mut finished = unit.pass(&job).await;
                namespace_marks::update(&job, &job.definition, requirement.as_deref(), &unit, &mut finished).await;
                subject_events::record(&job, &job.definition, &unit.inputs, &finished).await;
                (subject, unit, finished)
            });
        }
    }

    /// A pass that panics takes its subject's state along, so the whole worker must start again.
    fn finish(&mut self, done: Result<(Subject, Unit, Finished), JoinError>) {
        let (subject, unit, finished) = match done.map_err(JoinError::try_into_panic) {
            Ok(done) => done,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            Err(Err(_cancelled)) => return,
        };
        report::announce_kept(&self.context.services, &self.definition.id, Some(&self.definition), &finished.pruned);
        self.reporting.is_stale = true;
        self.reporting.note_lost_status(&subject, unit.output.desired());
        self.board.finish(subject, unit, finished);
    }
}
