//! One pass over one subject: render if an input has changed, reconcile, and prune if that is allowed.

use std::{collections::HashSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;
use witgate_api::model::Upkeep;
use witgate_evaluate::{LoadedTemplate, Requirement, World};
use witgate_lookups::FollowedLookup;
use witgate_reconcile::{
    Desired, Endpoint, Grant, Holder, Inventory, Problem, Pruned, Reason, ReconcileResult, SubjectContext, retry_delay,
};

use super::{
    changes::{Chain, ChangeQueue, Trigger},
    context::{Context, account},
    definition::Definition,
    lookups::LookupWatcher,
    output::{BudgetShare, Output, is_refusal, was_written},
    pruning::Pruning,
    render::{RenderFailure, render},
    report::Inputs,
    revision::Active,
    watches::as_subject,
};
use crate::world::HookedWorld;

const REGISTRY_POLL_INTERVAL: Duration = Duration::from_secs(300);

/// What is remembered about a subject between passes.
#[derive(Default)]
pub(crate) struct SubjectState {
    pub(crate) output: Output,
    pub(crate) inputs: Inputs,
    budget_share: BudgetShare,
    phase: Phase,
    /// The subject as it was last rendered. Without it, the next pass renders.
    rendered: Option<Arc<str>>,
    /// The version of the subject in the last render.
    rendered_version: Value,
    lookups: Vec<FollowedLookup>,
    /// Whether the last render looked up an image.
    polls_registry: bool,
    /// Why the last render failed, or may be out of date.
    problems: Vec<Problem>,
    /// When to render again though no input is known to have changed, and how often that was needed in a row.
    retry: Option<Instant>,
    retries: u32,
    pub(crate) pruning: Pruning,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    /// It could not be read.
    #[default]
    Unknown,
    Rendered,
    /// It rendered, but the API server will not take all of the output.
    Refused,
    Failed,
    /// It or its namespace is being deleted, so nothing is done until it is gone.
    Ending,
    Unselected,
    Gone,
}

impl Phase {
    pub(crate) fn is_selected(self) -> bool {
        matches!(self, Self::Rendered | Self::Refused | Self::Failed)
    }
}

/// What a pass leaves for the worker.
#[derive(Default)]
pub(crate) struct PassResult {
    pub(crate) reconciled: ReconcileResult,
    pub(crate) phase: Phase,
    /// If the subject has dropped objects, how many of those are deletions. They all wait for the prune limiter.
    pub(crate) waiting: Option<usize>,
    /// Whether the subject has deletions that wait only for the end of the sweep.
    pub(crate) is_deferred: bool,
    pub(crate) pruned: Pruned,
    /// Whether objects may have left the inventory.
    pub(crate) has_shrunk: bool,
}

/// What one pass over one subject works with.
pub(crate) struct Pass {
    pub(crate) context: Arc<Context>,
    pub(crate) changes: Arc<ChangeQueue>,
    pub(crate) inventory: Arc<Inventory>,
    pub(crate) definition: Arc<Definition>,
    pub(crate) active: Arc<Active>,
    /// The last revision that worked.
    pub(crate) fallback: Option<Arc<LoadedTemplate>>,
    /// Whether some objects have moved on from `fallback`, and so must not be taken back to it.
    pub(crate) is_mixed: bool,
    pub(crate) requirement: Option<Arc<Requirement>>,
    pub(crate) holder: Holder,
    pub(crate) trigger: Trigger,
    /// Whether every subject has had a pass, and so has asked for the objects that it wants.
    pub(crate) is_swept: bool,
}

impl Pass {
    fn subject_context<'a>(&'a self, subject_uid: &'a str) -> SubjectContext<'a> {
        let Self { context, active, holder, inventory, .. } = self;
        let (writer, upkeep) = (&active.writer, &active.template().upkeep);
        SubjectContext { reconciler: &context.reconciler, inventory, holder, writer, upkeep, subject_uid }
    }

    /// The subject as its watch has it.
    fn cached(&self) -> Option<Arc<str>> {
        let subject = &self.holder.subject;
        let watch = self.active.kind.includes(subject).then_some(self.active.subjects.watch());
        watch?.get(subject.namespace.as_deref(), &subject.name)
    }
}

impl SubjectState {
    /// Forgets the last render, for a new revision. Its output is kept in place until another succeeds.
    pub(crate) fn invalidate(&mut self) {
        self.rendered = None;
        self.pruning.allowance = None;
        self.retries = 0;
        self.output.current.retry_now();
    }

    pub(crate) async fn run(&mut self, pass: &Pass) -> PassResult {
        let Pass { context, active, holder, inventory, .. } = pass;
        let mut result = PassResult::default();
        if pass.trigger.lookup_changed.is_some() || self.retry.is_some_and(|due| due <= Instant::now()) {
            self.rendered = None;
        }
        // Bindings outlive their ServiceAccount, so its deletion must stop the work here. The worker reports it.
        if let Err(problem) = account(&context.services.world, active.template()).await {
            result.reconciled.retry_at(Instant::now() + retry_delay(problem.reason, 2));
            pass.changes.reload();
            return result;
        }
        if let Some(home) = &holder.subject.namespace
            && pass.cached().is_some()
            && context.is_ending(home).await
        {
            self.suspend(Phase::Ending);
        } else {
            self.refresh(pass).await;
        }
        result.phase = self.phase;
        if self.phase == Phase::Ending {
            return result;
        }
        let subject_context = pass.subject_context(self.inputs.subject_uid.as_deref().unwrap_or_default());
        result.reconciled = self.output.reconcile(subject_context).await;
        if self.phase == Phase::Rendered && result.reconciled.problems.iter().any(is_refusal) {
            result.phase = Phase::Refused;
        }
        // The scope of a kind that is missing was a guess, which the next render may have to correct.
        if result.reconciled.problems.iter().any(|problem| problem.reason == Reason::MissingKind) {
            self.retry = self.retry.into_iter().chain(result.reconciled.next_attempt).min();
        }
        let staying = self.pruning.prune(pass, subject_context, &self.output, self.phase, &mut result).await;
        self.output.repair_earlier(subject_context, &staying, self.pruning.is_held, &mut result.reconciled).await;
        if result.has_shrunk {
            let left = self.output.amount(self.output.desired(), &inventory.records(&holder.subject));
            // Less than before always fits.
            let _ = self.budget_share.resize(&active.budget, left, context.services.evaluator.limits());
        }
        result.reconciled.problems.extend(self.problems.iter().map(|problem| problem.clone().about(&holder.subject)));
        if let Some(due) = self.retry {
            result.reconciled.retry_at(due);
        }
        result
    }

    /// Nothing is rendered until the subject is woken again.
    fn suspend(&mut self, phase: Phase) {
        self.phase = phase;
        self.rendered = None;
        self.retry = None;
    }

    /// Brings the desired objects up to date, if the subject or anything else that they depend on has changed.
    async fn refresh(&mut self, pass: &Pass) {
        if pass.active.subjects.watch().synced().await.is_err() {
            return self.suspend(Phase::Unknown);
        }
        let cached = pass.cached();
        if cached.is_some() && cached == self.rendered {
            return;
        }
        self.problems.clear();
        let mut cause_to_retry = None;
        let subject = read(pass, cached.as_deref()).await;
        let version = subject.iter().flatten().find_map(|subject| subject["metadata"]["resourceVersion"].as_str());
        let field_claims = &pass.context.reconciler.claims.fields;
        let editor = version.and_then(|version| field_claims.last_editor(&pass.holder.subject, Some(version)));
        let chain = pass.trigger.chain.clone().longer(pass.context.causes.after(editor));
        self.phase = match subject {
            Err(problem) => {
                cause_to_retry = Some(problem.reason);
                self.problems.push(problem);
                Phase::Unknown
            }
            Ok(None) if pass.active.kind.includes(&pass.holder.subject) => Phase::Gone,
            Ok(Some(subject)) if !subject["metadata"]["deletionTimestamp"].is_null() => Phase::Ending,
            Ok(Some(subject)) if pass.active.loaded.template.selects(&subject) => {
                self.render(pass, &subject, &chain, &mut cause_to_retry).await
            }
            Ok(_) => Phase::Unselected,
        };
        if matches!(self.phase, Phase::Gone | Phase::Unselected) {
            self.lookups.clear();
            if !self.output.desired().is_empty() {
                pass.context.causes.note(&pass.holder, &chain);
            }
            self.output.set_desired(pass.subject_context(""), Vec::new());
        }
        self.rendered = cached;
        self.retry = cause_to_retry.map(|reason| Instant::now() + retry_delay(reason, self.retries));
        self.retries = if self.retry.is_some() { self.retries.saturating_add(1) } else { 0 };
        if self.polls_registry && self.phase.is_selected() {
            self.retry.get_or_insert_with(|| Instant::now() + REGISTRY_POLL_INTERVAL);
        }
    }

    async fn render(&mut self, pass: &Pass, subject: &Value, chain: &Chain, retry: &mut Option<Reason>) -> Phase {
        let Pass { context, active, holder, .. } = pass;
        let upkeep = &active.template().upkeep;
        if context.reconciler.claims.descends_from_itself(holder) {
            let selectors = upkeep.names.selectors;
            let message = format!(
                "the template generated this subject, and does not render for its own output; narrow {selectors}"
            );
            self.problems.push(Problem::new(Reason::Feedback, message));
            return Phase::Unselected;
        }
        // A namespace of the same name may be another tenant's, and must not get the last output if its render fails.
        let is_successor = self.inputs.subject_uid.as_ref().is_some_and(|uid| subject["metadata"]["uid"] != *uid);
        if is_successor && active.kind.is_namespace() {
            std::mem::take(&mut self.output).release_claims(&context.reconciler, &pass.inventory, holder);
        }
        let _permit = active.renders.acquire().await;
        let watcher = LookupWatcher { pass, watched: Mutex::default() };
        let world = HookedWorld(&context.services.world, &watcher);
        let (evaluator, digester) = (&context.services.evaluator, &context.reconciler.digester);
        let render = || render(evaluator, &world, &active.loaded.template, subject, upkeep, digester);
        let mut rendered = render().await;
        let version = &subject["metadata"]["resourceVersion"];
        let is_same_subject = std::mem::replace(&mut self.rendered_version, version.clone()) == *version;
        // What a watch says is no evidence for a deletion. All subjects that one change concerns share the request.
        if watcher.watched.lock().has_trusted_watch
            && rendered.as_ref().is_ok_and(|desired| drops_objects(pass, desired))
        {
            let changed = pass.trigger.lookup_changed.filter(|_| is_same_subject);
            watcher.watched.lock().read_since = Some(changed.unwrap_or_else(std::time::Instant::now));
            rendered = render().await;
        }
        let earlier = self.render_fallback(pass, &world, subject, &rendered).await;
        let accepted = match (rendered, earlier) {
            (Ok(desired), earlier) => {
                self.output.remember(earlier.unwrap_or_default());
                self.accept(pass, desired, chain)
            }
            (Err(failure), Some(earlier)) => self.accept(pass, earlier, chain).and(Err(failure)),
            (Err(failure), None) => Err(failure),
        };
        let phase = if accepted.is_ok() { Phase::Rendered } else { Phase::Failed };
        if let Err(RenderFailure { problem, may_pass }) = accepted {
            *retry = may_pass.then_some(problem.reason);
            self.problems.push(problem);
        }
        let watched = watcher.watched.into_inner();
        self.inputs.note(subject, watched.has_read_elsewhere);
        self.lookups = watched.followed;
        self.polls_registry = watched.has_asked_registry;
        *retry = retry.or(watched.problems.first().map(|problem| problem.reason));
        // A kind that cannot be watched at all is nobody's fault.
        self.problems.extend(watched.problems.into_iter().filter(|problem| problem.reason == Reason::Forbidden));
        phase
    }

    /// The objects of the last revision that worked, where they are needed beside `rendered` or in its place.
    async fn render_fallback(
        &self,
        pass: &Pass,
        world: &dyn World,
        subject: &Value,
        rendered: &Result<Vec<Desired>, RenderFailure>,
    ) -> Option<Vec<Desired>> {
        let template = pass.fallback.as_ref()?;
        let records = pass.inventory.records(&pass.holder.subject);
        let is_first = self.output.desired().is_empty();
        let is_needed = match rendered {
            // After a restart, only the fallback knows the objects that an update has not replaced yet.
            Ok(desired) => is_first && !records.is_empty() && !desired.iter().all(|form| was_written(form, &records)),
            Err(RenderFailure { problem, .. }) => problem.reason != Reason::Unavailable && (is_first || !pass.is_mixed),
        };
        if !is_needed || !template.selects(subject) {
            return None;
        }
        let upkeep =
            Upkeep { ownership: template.template().upkeep.ownership, ..pass.active.template().upkeep.clone() };
        let (evaluator, digester) = (&pass.context.services.evaluator, &pass.context.reconciler.digester);
        let mut earlier = render(evaluator, world, template, subject, &upkeep, digester).await.ok()?;
        if rendered.is_err() && pass.is_mixed && !records.is_empty() {
            earlier.retain(|form| was_written(form, &records));
        }
        Some(earlier)
    }

    /// Makes `desired` the subject's output, unless that would continue a loop or exceed the budget.
    fn accept(&mut self, pass: &Pass, desired: Vec<Desired>, chain: &Chain) -> Result<(), RenderFailure> {
        if desired == self.output.desired() {
            return Ok(());
        }
        if chain.loops_through(&pass.holder) {
            let message = "each write of its output changes its input, so the last output stays; make the template \
                           give the same objects for what it has written";
            return Err(RenderFailure::new(Reason::Feedback, message, false));
        }
        let too_much =
            |breach| RenderFailure::new(Reason::RenderFailed, format!("the namespace's templates {breach}"), true);
        let limits = pass.context.services.evaluator.limits();
        let amount = self.output.amount(&desired, &pass.inventory.records(&pass.holder.subject));
        self.budget_share.resize(&pass.active.budget, amount, limits).map_err(too_much)?;
        pass.context.causes.note(&pass.holder, chain);
        self.output.set_desired(pass.subject_context(""), desired);
        Ok(())
    }
}

fn drops_objects(pass: &Pass, desired: &[Desired]) -> bool {
    let keys: HashSet<_> = desired.iter().map(|desired| &desired.key).collect();
    pass.inventory.records(&pass.holder.subject).iter().any(|record| !keys.contains(&record.key))
}

/// The subject as its template's ServiceAccount sees it. An absence that would delete objects is confirmed live.
async fn read(pass: &Pass, cached: Option<&str>) -> Result<Option<Value>, Problem> {
    let (kind, key) = (&pass.active.kind, &pass.holder.subject);
    if !kind.includes(key) || (cached.is_none() && pass.inventory.records(key).is_empty()) {
        return Ok(None);
    }
    if kind.tenant_namespace.is_none()
        && let Some(whole @ Value::Object(_)) = cached.and_then(|json| json.parse().ok())
    {
        return Ok(Some(whole));
    }
    match read_live(pass).await? {
        Some(_) if cached.is_none() => Err(Problem::new(Reason::Unavailable, "its watch is catching up")),
        found => Ok(found),
    }
}

pub(crate) async fn read_live(pass: &Pass) -> Result<Option<Value>, Problem> {
    let (kind, key) = (&pass.active.kind, &pass.holder.subject);
    let is_controllers = kind.is_namespace() && kind.tenant_namespace.is_none();
    let client =
        if is_controllers { pass.context.services.cluster.client() } else { pass.active.writer.account.client() };
    let found = Endpoint::new(client, &kind.resource, key.namespace.as_deref(), &key.name).get().await;
    let found = found.map_err(|error| Problem::of_request(&error, Grant::new(&kind.resource, &["get"])))?;
    Ok(found.map(|found| as_subject(found, &kind.resource)))
}
