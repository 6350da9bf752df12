//! One template's loop: loads its revisions, runs its subjects' passes, limits pruning, and reports.

mod deletions;
mod loading;
mod queue;
mod reporting;
mod required;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::{
    sync::watch,
    task::{JoinError, JoinSet},
    time::{Instant, sleep, sleep_until},
};
use witgate_api::model::{Id, Template};
use witgate_evaluate::Requirement;
use witgate_reconcile::{Evidence, Inventory, ObjectKey, Problem, Pruned, Pruner, Reason, retry_delay};

use self::{queue::SubjectQueue, reporting::Reporting};
use super::{
    changes::{ChangeQueue, Subject},
    context::Context,
    definition::Definition,
    report,
    revision::{Active, Loaded},
    stored_state::StoredState,
    subject::{Pass, PassResult, SubjectState},
};
use crate::{admission::Coverage, revision::Revisions};

/// Passes under way at once. They start in waves of half that, so that new subjects share inventory writes.
const CLUSTER_PASSES: usize = 128;
const TENANT_PASSES: usize = 16;
/// How often the ServiceAccount is looked for in a cache, which costs no request.
const ACCOUNT_CHECK: Duration = Duration::from_secs(5);
const RELEASE_RETRY: Duration = Duration::from_secs(10);
/// Attempts at a cleanup that may fail without a log line, as they do while objects pass to another template.
const QUIET_FAILURES: u32 = 4;
const CLEANUPS_AT_ONCE: usize = 32;
const LONGEST_CLEANUP_DELAY: Duration = Duration::from_secs(300);

/// What the dispatcher knows of a template.
#[derive(Clone)]
pub(crate) enum Presence {
    Present(Arc<Definition>),
    /// With its last state, if that was seen.
    Deleted(Option<Arc<Definition>>),
}

impl Presence {
    pub(crate) fn present(&self) -> Option<&Arc<Definition>> {
        match self {
            Self::Present(definition) => Some(definition),
            Self::Deleted(_) => None,
        }
    }

    pub(crate) fn advance(&mut self, mut new: Definition) {
        if let Some(old) = self.present() {
            new.is_orphaning |= old.is_orphaning && old.uid() == new.uid();
            // The status of an unreadable template is unknown, so a write of that status must not count as a change.
            if new.unreadable.is_some() && !new.differs_from(old) {
                return;
            }
        }
        *self = Self::Present(new.into());
    }
}

/// What a template keeps from its creation until it has been cleaned up after.
#[derive(Clone)]
pub(crate) struct WorkerInput {
    pub(crate) id: Id,
    pub(crate) presence: watch::Sender<Presence>,
    pub(crate) context: Arc<Context>,
    pub(crate) changes: Arc<ChangeQueue>,
    pub(crate) inventory: Arc<Inventory>,
}

/// Ends once the template is deleted and cleaned up after.
pub(crate) async fn work(input: WorkerInput) -> Id {
    let WorkerInput { id, context, changes, inventory, .. } = &input;
    let mut presence = input.presence.subscribe();
    let (mut failures, mut deleted_at, mut logged) = (0, None, None);
    loop {
        let current = presence.borrow_and_update().clone();
        let last = match current {
            Presence::Present(definition) if definition.is_held() => {
                let released = definition.release(context.services.cluster.client()).await;
                if let Err(error) = &released {
                    tracing::warn!(template = %id, cause = witgate_cluster::explain(error), "cannot remove a finalizer");
                }
                tokio::select! {
                    Ok(()) = presence.changed() => {}
                    () = sleep(RELEASE_RETRY) => {}
                }
                continue;
            }
            Presence::Present(definition) => {
                Worker::new(input.clone(), definition).run(&mut presence).await;
                (failures, deleted_at, logged) = (0, None, None);
                continue;
            }
            Presence::Deleted(last) => last,
        };
        let since = *deleted_at.get_or_insert_with(Instant::now);
        let cleaned = tokio::select! {
            Ok(()) = presence.changed() => continue,
            cleaned = clean_up(&input, last.as_deref(), since) => cleaned,
        };
        let pruned = match cleaned {
            Ok(_) if inventory.objects() == 0 => return id.clone(),
            Ok(pruned) => pruned,
            Err(problem) => Pruned { problems: vec![problem], ..Pruned::default() },
        };
        report::announce_kept(&context.services, id, last.as_deref(), &pruned);
        let problem = pruned.problems.first();
        if let Some(problem) = problem
            && (problem.reason != Reason::Unavailable || failures >= QUIET_FAILURES)
            && logged.replace(problem.reason) != Some(problem.reason)
        {
            tracing::warn!(template = %id, %problem, "cannot clean up after a deleted template");
        }
        let delay = match problem.map(|problem| problem.reason).or(pruned.awaits_kind.then_some(Reason::MissingKind)) {
            _ if pruned.is_unfinished => continue,
            Some(reason) => retry_delay(reason, failures).max(Duration::from_secs(failures.into())),
            None => LONGEST_CLEANUP_DELAY,
        };
        failures = failures.saturating_add(1);
        tokio::select! {
            Ok(()) = presence.changed() => {}
            // Another template has asked for one of its objects, or has written one.
            () = changes.changed() => drop(changes.take()),
            () = sleep(delay.min(LONGEST_CLEANUP_DELAY)) => {}
        }
    }
}

/// Cleans up after a template that no longer exists. It is done once the inventory is empty.
///
/// Templates have no finalizer, so neither a namespace's deletion nor an uninstall can hang on the controller. The
/// inventory outlives its template, and the API server's history says how that ended. `last` is the template as it was
/// last seen, unless it vanished while no controller ran. Its absence was first seen at `since`.
async fn clean_up(input: &WorkerInput, last: Option<&Definition>, since: Instant) -> Result<Pruned, Problem> {
    let WorkerInput { id, context, inventory, .. } = input;
    let mut all = Pruned::default();
    if inventory.objects() > 0 {
        let mut stored_state = StoredState::of(inventory);
        let evidence = evidence(input, &mut stored_state, last).await?;
        if evidence == Evidence::TemplateDeleted {
            // A renamed template is a new one that wants the same objects.
            while let Some(due) = context.activity.delay(id, since, since) {
                sleep_until(due).await;
            }
            // A new template of the same name may not have reached the watch.
            if context.templates_like(id).get_metadata_opt(&id.name).await.map_err(Problem::unavailable)?.is_some() {
                return Err(Problem::new(Reason::Unavailable, "the template exists again"));
            }
        }
        let template = last_template(context, &stored_state, id);
        let writer = match &template {
            Some(template) => context.writer(template).await,
            None => Err(Problem::new(Reason::MissingServiceAccount, "its ServiceAccount is not known")),
        };
        let upkeep = &template.map(|template| template.upkeep).unwrap_or_default();
        let writer = writer.as_ref();
        let one = |subject: ObjectKey| async move {
            let holder = &inventory.holder(subject);
            let pruner = Pruner { reconciler: &context.reconciler, inventory, holder, upkeep, writer, evidence };
            pruner.carry_out(&pruner.plan(&inventory.records(&holder.subject), &[], &[])).await
        };
        let each: Vec<_> =
            stream::iter(inventory.subjects()).map(one).buffer_unordered(CLEANUPS_AT_ONCE).collect().await;
        each.into_iter().for_each(|pruned| all.extend(pruned));
    }
    inventory.flush().await?;
    if inventory.objects() == 0 {
        inventory.store_owner_state(String::new()).await?;
    }
    Ok(all)
}

/// What was last seen in a cache, or is missing from one, is evidence only for keeping objects.
async fn evidence(
    input: &WorkerInput,
    state: &mut StoredState,
    last: Option<&Definition>,
) -> Result<Evidence, Problem> {
    let WorkerInput { id, context, inventory, .. } = input;
    if let Some(namespace) = &id.namespace
        && context.is_ending(namespace).await
    {
        return Ok(Evidence::TemplateOrphaned);
    }
    if state.end.is_none() && last.is_some_and(|last| last.is_orphaning) {
        state.end = Some((Evidence::TemplateOrphaned, serde_json::Value::Null));
    }
    let evidence = state.find_end(context, id).await?;
    if !state.uid.is_empty() {
        state.store(inventory).await?;
    }
    Ok(evidence)
}

/// With the ServiceAccount that wrote the objects. An opt-in that was withdrawn at the last moment counts as withdrawn.
fn last_template(context: &Context, stored_state: &StoredState, id: &Id) -> Option<Template> {
    let model = |spec| context.services.template_kinds.of(id).to_model(id, spec).ok();
    let in_force = stored_state.latest.as_ref().and_then(|latest| model(&latest.spec));
    match (in_force, stored_state.end.as_ref().filter(|(_, spec)| !spec.is_null()).and_then(|(_, spec)| model(spec))) {
        (Some(in_force), Some(last)) => Some(Template { upkeep: last.upkeep, ..in_force }),
        (in_force, last) => in_force.or(last),
    }
}

struct Worker {
    context: Arc<Context>,
    changes: Arc<ChangeQueue>,
    inventory: Arc<Inventory>,
    definition: Arc<Definition>,
    stored_state: StoredState,
    revisions: Revisions<serde_json::Value, Arc<Active>, Problem>,
    fallback: Option<Loaded>,
    pull: Option<Arc<witgate_modules::Pull>>,
    /// Why the current spec is not the one in force.
    reload_problem: Option<Problem>,
    /// Set if the ServiceAccount of the revision in force is gone.
    lost_account: Option<Problem>,
    reload_at: Option<Instant>,
    failed_loads: u32,
    queue: SubjectQueue,
    /// Since when deletions have waited for the prune limiter.
    waiting_since: Option<Instant>,
    running: JoinSet<(Subject, SubjectState, PassResult)>,
    reporting: Reporting,
    requirement: Option<Arc<Requirement>>,
    coverage: watch::Receiver<Coverage>,
}

impl Worker {
    fn new(WorkerInput { context, changes, inventory, .. }: WorkerInput, definition: Arc<Definition>) -> Self {
        Self {
            stored_state: StoredState::of(&inventory),
            requirement: None,
            coverage: context.services.coverage.clone(),
            context,
            changes,
            inventory,
            definition,
            revisions: Revisions::default(),
            fallback: None,
            pull: None,
            reload_problem: None,
            lost_account: None,
            reload_at: Some(Instant::now()),
            failed_loads: 0,
            queue: SubjectQueue::default(),
            waiting_since: None,
            running: JoinSet::new(),
            reporting: Reporting::default(),
        }
    }

    /// Ends when the template is deleted.
    async fn run(mut self, presence: &mut watch::Receiver<Presence>) {
        let mut account_check = Instant::now() + ACCOUNT_CHECK;
        loop {
            let present = presence.borrow_and_update().present().cloned();
            let Some(definition) = present.filter(|definition| !definition.is_held()) else { break };
            let changes = self.changes.take();
            if changes.reload || definition.differs_from(&self.definition) {
                self.reload_at = Some(Instant::now());
            }
            self.reporting.is_stale |= !Arc::ptr_eq(&definition, &self.definition);
            self.definition = definition;
            for (subject, trigger) in changes.subjects {
                self.queue.wake(subject, trigger, true);
            }
            self.queue.wake_due(Instant::now());
            if self.reload_at.is_some_and(|due| due <= Instant::now()) {
                self.context.activity.set(&self.definition.id, true);
                self.drain().await;
                self.reload().await;
                // The template may have changed meanwhile, and nothing may be written by an outdated one.
                continue;
            }
            let deletions_due = self.decide_deletions();
            self.start_passes();
            self.context.activity.set(&self.definition.id, !self.is_idle());
            self.report().await;
            let due = [self.reload_at, deletions_due, self.queue.next_due(), self.reporting.due].into_iter().flatten();
            tokio::select! {
                Ok(()) = presence.changed() => {}
                () = self.changes.changed() => {}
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
        for (subject, state) in self.queue.into_states() {
            state.output.release_claims(&self.context.reconciler, &self.inventory, &self.inventory.holder(subject));
        }
    }

    /// A pass that is cut short could leave a write unrecorded.
    async fn drain(&mut self) {
        while let Some(done) = self.running.join_next().await {
            self.finish(done);
        }
    }

    fn working(&self) -> Option<&Arc<Active>> {
        self.revisions.loaded().filter(|_| !self.definition.is_paused() && self.lost_account.is_none())
    }

    fn is_idle(&self) -> bool {
        self.running.is_empty() && (self.queue.is_drained() || self.working().is_none())
    }

    fn start_passes(&mut self) {
        let Some(active) = self.working().cloned() else { return };
        let most = if self.definition.id.namespace.is_some() { TENANT_PASSES } else { CLUSTER_PASSES };
        if self.running.len() > most / 2 {
            return;
        }
        while self.running.len() < most
            && let Some((subject, trigger, mut state)) = self.queue.pop()
        {
            let pass = Pass {
                context: self.context.clone(),
                changes: self.changes.clone(),
                inventory: self.inventory.clone(),
                definition: self.definition.clone(),
                active: active.clone(),
                fallback: self.fallback.as_ref().map(|loaded| loaded.template.clone()),
                is_mixed: self.stored_state.mixed,
                holder: self.inventory.holder(subject.clone()),
                requirement: self.requirement.clone(),
                trigger,
                is_swept: self.queue.is_swept(),
            };
            self.running.spawn(async move {
                let mut result = state.run(&pass).await;
                if let Err(problem) = required::update_mark(&pass, &state, &result).await {
                    result.reconciled.retry_after(problem, 2);
                }
                report::announce_to_subject(&pass, &state.inputs, &result).await;
                (subject, state, result)
            });
        }
    }

    /// A pass that panics takes its subject's state along, so the whole worker must start again.
    fn finish(&mut self, done: Result<(Subject, SubjectState, PassResult), JoinError>) {
        let (subject, state, result) = match done.map_err(JoinError::try_into_panic) {
            Ok(done) => done,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            Err(Err(_cancelled)) => return,
        };
        report::announce_kept(&self.context.services, &self.definition.id, Some(&self.definition), &result.pruned);
        self.reporting.is_stale = true;
        self.reporting.note_lost_status(&subject, state.output.desired());
        self.queue.finish(subject, state, result);
    }
}
