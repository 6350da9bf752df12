//! One pass over one subject: render if an input has changed, settle, and prune if that is allowed.

use std::sync::Arc;

use serde_json::Value;
use tokio::time::Instant;
use witgate_api::model::Upkeep;
use witgate_evaluate::LoadedTemplate;
use witgate_reconcile::{
    Desired, Endpoint, Grant, Holder, Inventory, Problem, Pruned, Reason, ReconcileResult, Record, SubjectContext,
    retry_delay,
};

use crate::templating::{
    budget::Portion,
    causes::Chain,
    context::Context,
    definition::Definition,
    feeds::{Subscription, as_subject},
    mailbox::{Mailbox, Why},
    output::{Output, is_refusal, was_written},
    pruning::{Pruning, Rereader},
    render::{Following, Unrendered, render},
    revision::Active,
    subject_events::Inputs,
};

/// What is remembered about a subject between passes.
#[derive(Default)]
pub(crate) struct Unit {
    pub(crate) output: Output,
    pub(crate) inputs: Inputs,
    portion: Portion,
    standing: Standing,
    /// The subject as it was last rendered. Without it, the next pass renders.
    rendered: Option<Arc<str>>,
    lookups: Vec<Subscription>,
    /// Why the last render is not the whole truth.
    problems: Vec<Problem>,
    /// When to render again though no input is known to have changed, and how often that was needed in a row.
    retry: Option<Instant>,
    retries: u32,
    pub(crate) pruning: Pruning,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Standing {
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

impl Standing {
    pub(crate) fn is_selected(self) -> bool {
        matches!(self, Self::Rendered | Self::Refused | Self::Failed)
    }
}

/// What a pass leaves for the worker.
#[derive(Default)]
pub(crate) struct Finished {
    pub(crate) outcome: ReconcileResult,
    pub(crate) standing: Standing,
    /// If it has objects to let go of, how many of those are deletions. They all wait for the brake.
    pub(crate) waiting: Option<usize>,
    /// Whether it has deletions that wait only for the end of the sweep.
    pub(crate) is_deferred: bool,
    pub(crate) pruned: Pruned,
}

/// The last revision that worked.
#[derive(Clone)]
pub(crate) struct Fallback {
    pub(crate) template: Arc<LoadedTemplate>,
    /// Whether some objects have moved on from it, and so must not be taken back to it.
    pub(crate) mixed: bool,
}

pub(crate) struct Job {
    pub(crate) context: Arc<Context>,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) inventory: Arc<Inventory>,
    pub(crate) definition: Arc<Definition>,
    pub(crate) rereader: Arc<Rereader>,
    pub(crate) active: Arc<Active>,
    pub(crate) fallback: Option<Fallback>,
    pub(crate) holder: Holder,
    pub(crate) why: Why,
    /// Whether every subject has had a pass, and so has asked for the objects that it wants.
    pub(crate) is_swept: bool,
}

impl Unit {
    /// Forgets the last render, for a new revision. Its output is kept in place until another succeeds.
    pub(crate) fn invalidate(&mut self) {
        (self.rendered, self.pruning.allowance, self.retries) = (None, None, 0);
        self.output.forget_failures();
    }

    pub(crate) async fn pass(&mut self, job: &Job) -> Finished {
        let Job { context, active, holder, inventory, .. } = job;
        let upkeep = &active.template().upkeep;
        let pass = SubjectContext {
            reconciler: &context.reconciler,
            inventory,
            holder,
            writer: &active.writer,
            upkeep,
            subject_uid: "",
        };
        let mut finished = Finished::default();
        if job.why.render || self.retry.is_some_and(|due| due <= Instant::now()) {
            self.rendered = None;
        }
        // Bindings outlive their ServiceAccount, so its deletion must stop the work here. The worker reports it.
        if let Err(problem) = context.writer(active.template()).await {
            finished.outcome.retry_at(Instant::now() + retry_delay(problem.reason, 2));
            job.mailbox.reload();
            return finished;
        }
        let home = holder.subject.namespace.as_deref();
        let home_is_ending = match home.filter(|_| self.cached(job).is_some()) {
            Some(home) => context.is_ending(home).await,
            None => false,
        };
        if home_is_ending {
            (self.standing, self.rendered, self.retry) = (Standing::Ending, None, None);
        } else {
            self.refresh(job, pass).await;
        }
        finished.standing = self.standing;
        if self.standing == Standing::Ending {
            return finished;
        }
        let subject_uid = self.inputs.subject_uid.clone().unwrap_or_default();
        let pass = SubjectContext { subject_uid: &subject_uid, ..pass };
        finished.outcome = self.output.reconcile(pass).await;
        if self.standing == Standing::Rendered && finished.outcome.problems.iter().any(is_refusal) {
            finished.standing = Standing::Refused;
        }
        // The scope of a kind that is missing was a guess, which the next render may have to correct.
        if finished.outcome.problems.iter().any(|problem| problem.reason == Reason::MissingKind) {
            self.retry = self.retry.into_iter().chain(finished.outcome.next_attempt).min();
        }
        let staying = self.pruning.prune(job, pass, &self.output, self.standing, &mut finished).await;
        self.output.repair_earlier(pass, &staying, self.pruning.is_held, &mut finished.outcome).await;
        if self.pruning.has_shrunk() {
            let left = self.output.amount(self.output.desired(), &inventory.records(&holder.subject));
            // Less than before always fits.
            let _ = self.portion.resize(&active.budget, left, context.services.evaluator.limits());
        }
        finished.outcome.problems.extend(self.problems.iter().map(|problem| problem.clone().about(&holder.subject)));
        self.retry.into_iter().for_each(|due| finished.outcome.retry_at(due));
        finished
    }

    fn cached(&self, job: &Job) -> Option<Arc<str>> {
        let subject = &job.holder.subject;
        let watch = job.active.kind.includes(subject).then_some(&job.active.subjects.feed.watch);
        watch?.get(subject.namespace.as_deref(), &subject.name)
    }

    /// Brings the desired objects up to date, if the subject or anything else that they depend on has changed.
    async fn refresh(&mut self, job: &Job, pass: SubjectContext<'_>) {
        if job.active.subjects.feed.watch.synced().await.is_err() {
            (self.standing, self.rendered, self.retry) = (Standing::Unknown, None, None);
            return;
        }
        let cached = self.cached(job);
        if cached.is_some() && cached == self.rendered {
            return;
        }
        self.problems.clear();
        let mut cause_to_retry = None;
        let subject = read(job, cached.as_deref()).await;
        let version = subject.iter().flatten().find_map(|subject| subject["metadata"]["resourceVersion"].as_str());
        let editor = version.and_then(|version| job.context.reconciler.last_editor(&job.holder.subject, Some(version)));
        let chain = job.why.chain.clone().longer(job.context.causes.after(editor));
        self.standing = match subject {
            Err(problem) => {
                cause_to_retry = Some(problem.reason);
                self.problems.push(problem);
                Standing::Unknown
            }
            Ok(None) if job.active.kind.includes(&job.holder.subject) => Standing::Gone,
            Ok(Some(subject)) if !subject["metadata"]["deletionTimestamp"].is_null() => Standing::Ending,
            Ok(Some(subject)) if job.active.loaded.template.selects(&subject) => {
                self.render(job, pass, &subject, &chain, &mut cause_to_retry).await
            }
            Ok(_) => Standing::Unselected,
        };
        if matches!(self.standing, Standing::Gone | Standing::Unselected) {
            self.lookups.clear();
            if !self.output.desired().is_empty() {
                job.context.causes.note(&job.holder, &chain);
            }
            self.output.set_desired(pass, Vec::new());
        }
        self.rendered = cached;
        self.retry = cause_to_retry.map(|reason| Instant::now() + retry_delay(reason, self.retries));
        self.retries = if self.retry.is_some() { self.retries.saturating_add(1) } else { 0 };
    }

    async fn render(
        &mut self,
        job: &Job,
        pass: SubjectContext<'_>,
        subject: &Value,
        chain: &Chain,
        retry: &mut Option<Reason>,
    ) -> Standing {
        let Job { context, active, holder, .. } = job;
        if context.reconciler.claims().descends_from_itself(holder) {
            let selectors = pass.upkeep.names.selectors;
            let message = format!(
                "the template generated this subject, and does not render for its own output; narrow {selectors}"
            );
            self.problems.push(Problem::new(Reason::Feedback, message));
            return Standing::Unselected;
        }
        // A namespace of the same name may be another tenant's, and must not get the last output if its render fails.
        let is_successor = self.inputs.subject_uid.as_ref().is_some_and(|uid| subject["metadata"]["uid"] != *uid);
        if is_successor && active.kind.is_namespace() {
            std::mem::take(&mut self.output).release_claims(&context.reconciler, &job.inventory, holder);
        }
        let _permit = active.renders.acquire().await;
        let world = Following::new(context, &job.mailbox, &holder.subject);
        let (evaluator, digester) = (&context.services.evaluator, context.reconciler.digester());
        let rendered = render(evaluator, &world, &active.loaded.template, subject, pass.upkeep, digester).await;
        let (records, is_first) = (job.inventory.records(&holder.subject), self.output.desired().is_empty());
        let needs_fallback = |fallback: &&Fallback| match &rendered {
            // After a restart, only the fallback knows the objects that an update has not replaced yet.
            Ok(desired) => is_first && !records.is_empty() && !desired.iter().all(|form| was_written(form, &records)),
            Err(Unrendered { problem, .. }) => problem.reason != Reason::Unavailable && (is_first || !fallback.mixed),
        };
        let earlier =
            match job.fallback.as_ref().filter(needs_fallback).filter(|fallback| fallback.template.selects(subject)) {
                Some(Fallback { template, .. }) => {
                    let upkeep = Upkeep { ownership: template.template().upkeep.ownership, ..pass.upkeep.clone() };
                    render(evaluator, &world, template, subject, &upkeep, digester).await.ok()
                }
                None => None,
            };
        let accepted = match (rendered, earlier) {
            (Ok(desired), earlier) => {
                self.output.remember(earlier.unwrap_or_default());
                self.accept(job, pass, desired, &records, chain)
            }
            (Err(failure), Some(mut earlier)) => {
                let is_mixed = job.fallback.as_ref().is_some_and(|fallback| fallback.mixed);
                earlier.retain(|form| !is_mixed || records.is_empty() || was_written(form, &records));
                self.accept(job, pass, earlier, &records, chain).and(Err(failure))
            }
            (Err(failure), None) => Err(failure),
        };
        let standing = if accepted.is_ok() { Standing::Rendered } else { Standing::Failed };
        if let Err(Unrendered { problem, may_pass }) = accepted {
            *retry = may_pass.then_some(problem.reason);
            self.problems.push(problem);
        }
        let followed = world.finish();
        self.inputs.note(subject, followed.has_read_elsewhere);
        self.lookups = followed.subscriptions;
        *retry = retry.or(followed.problems.first().map(|problem| problem.reason));
        // A kind that cannot be watched at all is nobody's fault.
        self.problems.extend(followed.problems.into_iter().filter(|problem| problem.reason == Reason::Forbidden));
        standing
    }

    /// Fails as a render does.
    fn accept(
        &mut self,
        job: &Job,
        pass: SubjectContext,
        desired: Vec<Desired>,
        records: &[Record],
        chain: &Chain,
    ) -> Result<(), Unrendered> {
        if desired == self.output.desired() {
            return Ok(());
        }
        if chain.loops_through(&job.holder) {
            let message = "each write of its output changes its input, so the last output stays; make the template \
                           give the same objects for what it has written";
            return Err(Unrendered::new(Reason::Feedback, message, false));
        }
        let too_much =
            |breach| Unrendered::new(Reason::RenderFailed, format!("the namespace's templates {breach}"), true);
        let limits = job.context.services.evaluator.limits();
        self.portion.resize(&job.active.budget, self.output.amount(&desired, records), limits).map_err(too_much)?;
        job.context.causes.note(&job.holder, chain);
        self.output.set_desired(pass, desired);
        Ok(())
    }
}

/// The subject as its template's ServiceAccount sees it. An absence that would delete objects is confirmed live.
async fn read(job: &Job, cached: Option<&str>) -> Result<Option<Value>, Problem> {
    let (kind, key) = (&job.active.kind, &job.holder.subject);
    if !kind.includes(key) || (cached.is_none() && job.inventory.records(key).is_empty()) {
        return Ok(None);
    }
    if let Some(whole) =
        cached.filter(|_| kind.own_namespace.is_none()).and_then(|json| json.parse().ok()).filter(Value::is_object)
    {
        return Ok(Some(whole));
    }
    match read_live(job).await? {
        Some(_) if cached.is_none() => Err(Problem::new(Reason::Unavailable, "its watch is catching up")),
        found => Ok(found),
    }
}

pub(crate) async fn read_live(job: &Job) -> Result<Option<Value>, Problem> {
    let (kind, key) = (&job.active.kind, &job.holder.subject);
    let is_controllers = kind.is_namespace() && kind.own_namespace.is_none();
    let client =
        if is_controllers { job.context.services.cluster.client() } else { job.active.writer.account.client() };
    let found = Endpoint::new(client, &kind.resource, key.namespace.as_deref(), &key.name).get().await;
    let found = found.map_err(|error| Problem::of_request(&error, Grant::new(&kind.resource, &["get"])))?;
    Ok(found.map(|found| as_subject(found, &kind.resource)))
}
