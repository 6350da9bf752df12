//! One pass over one subject: render if an input has changed, settle, and prune if that is allowed.

use std::sync::Arc;

use serde_json::Value;
use tokio::time::Instant;
use witgate_evaluate::LoadedTemplate;
use witgate_reconcile::{
    Desired, Endpoint, Fate, Grant, Holder, Inventory, ObjectKey, Outcome, Pass, Problem, Reason, Record, obsolete,
    prune, retry_delay,
};

use crate::{
    budget::Portion,
    context::Context,
    feeds::{Subscription, as_subject},
    mailbox::{Mailbox, Why},
    output::{Output, is_refusal, was_written},
    render::{Following, Unrendered, render},
    revision::Active,
};

/// Output that has changed this often in a row, each time because of the write before, is not going to settle.
const DEEPEST: u8 = 6;

/// What is remembered about a subject between passes.
#[derive(Default)]
pub(crate) struct Unit {
    pub(crate) output: Output,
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
    /// How many deletions the brake has allowed.
    pub(crate) allowance: usize,
    /// Whether the brake has stopped its deletions, so that those objects are repaired meanwhile.
    pub(crate) is_held: bool,
    failed_prunes: u32,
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
    pub(crate) outcome: Outcome,
    pub(crate) standing: Standing,
    /// Deletions that wait for the brake.
    pub(crate) waiting: usize,
    /// Whether it has deletions that wait only for the end of the sweep.
    pub(crate) is_deferred: bool,
    pub(crate) protected: Vec<ObjectKey>,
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
        (self.rendered, self.allowance, self.retries) = (None, 0, 0);
        self.output.forget_failures();
    }

    pub(crate) async fn pass(&mut self, job: &Job) -> Finished {
        let Job { context, active, holder, inventory, .. } = job;
        let upkeep = &active.template().upkeep;
        let pass = Pass { reconciler: &context.reconciler, inventory, holder, writer: &active.writer, upkeep };
        let mut finished = Finished::default();
        if job.why.render || self.retry.is_some_and(|due| due <= Instant::now()) {
            self.rendered = None;
        }
        // Bindings outlive their ServiceAccount, so its deletion must stop the work here. The worker reports it.
        if let Err(problem) = context.writer(&active.template().principal()).await {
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
        finished.outcome = self.output.settle(pass).await;
        if self.standing == Standing::Rendered && finished.outcome.problems.iter().any(is_refusal) {
            finished.standing = Standing::Refused;
        }
        // The scope of a kind that is missing was a guess, which the next render may have to correct.
        if finished.outcome.problems.iter().any(|problem| problem.reason == Reason::MissingKind) {
            self.retry = self.retry.into_iter().chain(finished.outcome.again).min();
        }
        // What replaces an object must be in place before that goes.
        let harmless = |problem: &Problem| matches!(problem.reason, Reason::Claimed | Reason::Contested);
        let knows_output = matches!(self.standing, Standing::Rendered | Standing::Unselected | Standing::Gone);
        if knows_output && finished.outcome.problems.iter().all(harmless) {
            self.prune(job, pass, &mut finished).await;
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
    async fn refresh(&mut self, job: &Job, pass: Pass<'_>) {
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
        self.standing = match read(job, cached.as_deref()).await {
            Err(problem) => {
                cause_to_retry = Some(problem.reason);
                self.problems.push(problem);
                Standing::Unknown
            }
            Ok(None) if job.active.kind.includes(&job.holder.subject) => Standing::Gone,
            Ok(Some(subject)) if !subject["metadata"]["deletionTimestamp"].is_null() => Standing::Ending,
            Ok(Some(subject)) if job.active.loaded.template.selects(&subject) => {
                self.render(job, pass, &subject, &mut cause_to_retry).await
            }
            Ok(_) => Standing::Unselected,
        };
        if matches!(self.standing, Standing::Gone | Standing::Unselected) {
            self.lookups.clear();
            self.output.desire(pass, Vec::new());
            job.context.set_depth(&job.holder, 0);
        }
        self.rendered = cached;
        self.retry = cause_to_retry.map(|reason| Instant::now() + retry_delay(reason, self.retries));
        self.retries = if self.retry.is_some() { self.retries.saturating_add(1) } else { 0 };
    }

    async fn render(&mut self, job: &Job, pass: Pass<'_>, subject: &Value, retry: &mut Option<Reason>) -> Standing {
        let Job { context, active, holder, .. } = job;
        if context.descends_from_itself(holder) {
            let message =
                "the template generated this subject, and does not render for its own output; narrow spec.forEach";
            self.problems.push(Problem::new(Reason::Feedback, message));
            return Standing::Unselected;
        }
        let _permit = active.renders.acquire().await;
        let world = Following::new(context, &job.mailbox, &holder.subject);
        let (evaluator, digester) = (&context.setup.services.evaluator, context.reconciler.digester());
        let rendered = render(evaluator, &world, &active.loaded.template, subject, pass.upkeep, digester).await;
        let (records, is_first) = (job.inventory.records(&holder.subject), self.output.desired().is_empty());
        let needs_fallback = |fallback: &&Fallback| match &rendered {
            // After a restart, only the fallback knows the objects that an update has not replaced yet.
            Ok(desired) => is_first && !records.is_empty() && !desired.iter().all(|own| was_written(own, &records)),
            Err(Unrendered { problem, .. }) => problem.reason != Reason::Unavailable && (is_first || !fallback.mixed),
        };
        let earlier = match job.fallback.as_ref().filter(needs_fallback).filter(|own| own.template.selects(subject)) {
            Some(fallback) => render(evaluator, &world, &fallback.template, subject, pass.upkeep, digester).await.ok(),
            None => None,
        };
        let accepted = match (rendered, earlier) {
            (Ok(desired), earlier) => {
                self.output.remember(earlier.unwrap_or_default());
                self.accept(job, pass, desired, &records)
            }
            (Err(failure), Some(mut earlier)) => {
                let is_mixed = job.fallback.as_ref().is_some_and(|fallback| fallback.mixed);
                earlier.retain(|own| !is_mixed || records.is_empty() || was_written(own, &records));
                self.accept(job, pass, earlier, &records).and(Err(failure))
            }
            (Err(failure), None) => Err(failure),
        };
        let standing = if accepted.is_ok() { Standing::Rendered } else { Standing::Failed };
        if let Err(Unrendered { problem, may_pass }) = accepted {
            *retry = may_pass.then_some(problem.reason);
            self.problems.push(problem);
        }
        let followed = world.finish();
        self.lookups = followed.subscriptions;
        *retry = retry.or(followed.problems.first().map(|problem| problem.reason));
        // A kind that cannot be watched at all is nobody's fault.
        self.problems.extend(followed.problems.into_iter().filter(|problem| problem.reason == Reason::Forbidden));
        standing
    }

    /// Fails as a render does.
    fn accept(&mut self, job: &Job, pass: Pass, desired: Vec<Desired>, records: &[Record]) -> Result<(), Unrendered> {
        if desired == self.output.desired() {
            return Ok(());
        }
        if job.why.depth > DEEPEST {
            let message = "each write of its output changes its input, so the last output stays; make the template \
                           give the same objects for what it has written";
            return Err(Unrendered::new(Reason::Feedback, message, false));
        }
        let too_much =
            |breach| Unrendered::new(Reason::RenderFailed, format!("the namespace's templates {breach}"), true);
        let limits = job.context.setup.services.evaluator.limits();
        self.portion.resize(&job.active.budget, self.output.amount(&desired, records), limits).map_err(too_much)?;
        job.context.set_depth(&job.holder, job.why.depth);
        self.output.desire(pass, desired);
        Ok(())
    }

    async fn prune(&mut self, job: &Job, pass: Pass<'_>, finished: &mut Finished) {
        let records = pass.inventory.records(&pass.holder.subject);
        let planned = obsolete(&records, self.output.desired(), pass.upkeep);
        let deletions = planned.iter().filter(|(_, fate)| *fate == Fate::Delete).count();
        // The deletion of a subject is someone's deliberate act, and was confirmed by a read.
        if deletions > self.allowance && self.standing != Standing::Gone {
            finished.waiting = deletions;
            if self.is_held {
                self.output.repair_earlier(pass, &mut finished.outcome).await;
            }
            return;
        }
        // After a restart, a subject that shares one of these objects may not have asked for it yet.
        if deletions > 0 && self.standing == Standing::Gone && !job.is_swept {
            finished.is_deferred = true;
            return;
        }
        self.is_held = false;
        let pruned = prune(pass, self.output.desired()).await;
        if let Some(problem) = pruned.problems.first() {
            finished.outcome.retry_at(Instant::now() + retry_delay(problem.reason, self.failed_prunes));
            self.failed_prunes = self.failed_prunes.saturating_add(1);
        } else {
            (self.allowance, self.failed_prunes) = (0, 0);
        }
        if !planned.is_empty() {
            self.output.forget_past(pass);
            let left = self.output.amount(self.output.desired(), &pass.inventory.records(&pass.holder.subject));
            // Less than before always fits.
            let _ = self.portion.resize(&job.active.budget, left, job.context.setup.services.evaluator.limits());
        }
        finished.outcome.problems.extend(pruned.problems);
        finished.protected = pruned.protected;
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
    let is_controllers = kind.is_namespace() && kind.own_namespace.is_none();
    let client =
        if is_controllers { job.context.setup.services.cluster.client() } else { job.active.writer.account.client() };
    match Endpoint::new(client, &kind.resource, key.namespace.as_deref(), &key.name).get().await {
        Ok(Some(_)) if cached.is_none() => Err(Problem::new(Reason::Unavailable, "its watch is catching up")),
        Ok(found) => Ok(found.map(|found| as_subject(found, &kind.resource))),
        Err(error) => Err(Problem::of_request(&error, Grant::new(&kind.resource, &["get"]))),
    }
}
