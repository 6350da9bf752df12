//! The stores and status writes that follow passes.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use tokio::time::Instant;
use witgate_api::resources::{PAUSED, TemplateProblem, TemplateStatus};
use witgate_reconcile::{Desired, Problem, Reason, ready, retry_delay};
use witgate_semantics::output::status_warning;

use super::Worker;
use crate::templating::{
    changes::Subject,
    report::{LISTED, announce, shortened},
    revision::Loaded,
};

/// How long a busy worker gathers before it stores, reports or decides on deletions. An idle one does so at once.
pub(super) const GATHER: Duration = Duration::from_secs(3);
/// The least time between two status writes.
const STATUS_INTERVAL: Duration = Duration::from_millis(250);
/// How long a failure that should pass stays out of the status.
const UNAVAILABLE_GRACE: Duration = Duration::from_secs(10);
const GRANTS: usize = 16;

#[derive(Default)]
pub(super) struct Reporting {
    /// Whether anything has happened since the last report.
    pub(super) is_stale: bool,
    pub(super) due: Option<Instant>,
    stale_since: Option<Instant>,
    not_before: Option<Instant>,
    unavailable_since: Option<Instant>,
    pub(super) held: Option<Problem>,
    failures: u32,
    /// For each subject with such an object, the kind of one whose status is not written.
    lost_status: HashMap<Subject, String>,
}

impl Reporting {
    pub(super) fn note_lost_status(&mut self, subject: &Subject, desired: &[Desired]) {
        match desired.iter().find(|desired| desired.loses_status) {
            Some(desired) => self.lost_status.insert(subject.clone(), desired.shown(false).kind),
            None => self.lost_status.remove(subject),
        };
    }
}

impl Worker {
    pub(super) async fn report(&mut self) {
        let (now, is_idle) = (Instant::now(), self.is_idle());
        if !self.reporting.is_stale {
            return;
        }
        let gathered = *self.reporting.stale_since.get_or_insert(now) + if is_idle { Duration::ZERO } else { GATHER };
        let due = self.reporting.not_before.map_or(gathered, |earliest| earliest.max(gathered));
        self.reporting.due = Some(due);
        if now < due {
            return;
        }
        let unstored = self.store().await.err();
        let mut again = unstored.is_some();
        if let Err(error) = self.write_status(unstored.as_ref(), &mut again).await {
            tracing::warn!(template = %self.definition.id, cause = witgate_cluster::explain(&error), "cannot write a status");
            again = true;
        }
        let reporting = &mut self.reporting;
        let retry = again.then(|| Instant::now() + retry_delay(Reason::Unavailable, reporting.failures));
        reporting.failures = if again { reporting.failures.saturating_add(1) } else { 0 };
        reporting.is_stale = again;
        reporting.stale_since = None;
        reporting.due = retry;
        reporting.not_before = reporting.not_before.max(retry);
    }

    async fn store(&mut self) -> Result<(), Problem> {
        self.inventory.flush().await?;
        if self.working().is_none() {
            return Ok(());
        }
        let queue = &self.queue;
        if !self.stored_state.proven && queue.is_swept() && queue.unknown.is_empty() {
            let (troubled, has_rendered) = (queue.failed + queue.refused, queue.failed < queue.selected);
            self.stored_state.proven = troubled == 0;
            self.stored_state.sound =
                2 * troubled < queue.selected.max(1) || (has_rendered && self.stored_state.fallback.is_none());
            self.stored_state.mixed |= has_rendered;
            if self.stored_state.proven {
                self.stored_state.fallback = None;
                self.fallback = None;
            }
        }
        self.stored_state.store(&self.inventory).await
    }

    async fn write_status(&mut self, unstored: Option<&Problem>, again: &mut bool) -> kube::Result<()> {
        let enforcement = self.enforcement();
        let unenforced = enforcement.clone().and_then(Result::err);
        // It stops the last good revision too, which the current spec's problem does not tell.
        let lost_account = self.lost_account.iter().filter(|problem| self.reload_problem.as_ref() != Some(*problem));
        let of_loading = self.reload_problem.iter().chain(lost_account);
        let of_template = of_loading.chain(&self.reporting.held).chain(unstored).chain(&unenforced);
        let is_unavailable =
            of_template.clone().chain(self.queue.problems()).any(|problem| problem.reason == Reason::Unavailable);
        let since = self.reporting.unavailable_since.or(Some(Instant::now())).filter(|_| is_unavailable);
        self.reporting.unavailable_since = since;
        if since.is_some_and(|since| since.elapsed() < UNAVAILABLE_GRACE) {
            *again = true;
            return Ok(());
        }
        let undecided = !self.queue.waiting.is_empty() && self.reporting.held.is_none() && self.queue.failed == 0;
        let is_unfinished = !self.queue.is_swept() || self.queue.is_pruning() || self.queue.is_reclaiming();
        let in_progress = self.working().is_some() && (is_unfinished || undecided || enforcement.is_none());
        let required = self.requirement.as_ref().map(|requirement| requirement.status.clone());
        let stored = &self.definition.status;
        // After a restart, the stored status is right until the sweep shows otherwise.
        if in_progress && self.definition.is_reported() && stored.required == required {
            return Ok(());
        }
        let mut problems: Vec<_> = of_template.chain(self.queue.problems().filter(|_| !in_progress)).collect();
        // The same facts always give the same status, so that nothing is written at rest or after a restart.
        problems.sort();
        let renders_for_nobody = self.queue.failed > 0 && !self.stored_state.mixed;
        let fallback = self.fallback.as_ref().filter(|_| renders_for_nobody);
        let in_force = fallback.or(self.revisions.loaded().map(|active| &active.loaded));
        let (reason, message) = match problems.first() {
            _ if self.definition.is_paused() => ("Paused", format!("the annotation {PAUSED} is set")),
            Some(first) => (first.reason.name(), self.summary(first, &problems, in_force)),
            None if in_progress => ("Progressing", "the objects are being written".to_owned()),
            None => ("InPlace", "every generated object is in place".to_owned()),
        };
        let warning = self.reporting.lost_status.values().min().map(|kind| status_warning(kind));
        let message = warning.as_ref().map_or(message.clone(), |warning| format!("{message}. Warning: {warning}"));
        let mut status = TemplateStatus {
            conditions: vec![ready(Some(self.definition.generation()), reason == "InPlace", reason, &message)],
            problems: listed(&problems),
            active: in_force.map(Loaded::status),
            subjects: self.queue.selected.try_into().unwrap_or(u32::MAX),
            objects: self.inventory.objects().try_into().unwrap_or(u32::MAX),
            has_read_secrets: self.definition.id.namespace.is_some() && self.inventory.has_read_secrets(),
            required,
        };
        if self.revisions.loaded().is_none() && self.stored_state.latest.is_some() {
            // The revision is not running just now, but its module's chunks must be kept.
            status.active = stored.active.clone();
            status.subjects = stored.subjects;
        }
        let (definition, context) = (&self.definition, &self.context);
        let status = definition.kind.status(&definition.object, status, &problems);
        if context.status.write_dynamic(&definition.kind.kind().resource(), &definition.object, &status).await? {
            announce(&context.services.events, definition, problems, warning);
            self.reporting.not_before = Some(Instant::now() + STATUS_INTERVAL);
        }
        Ok(())
    }

    fn summary(&self, first: &Problem, problems: &[&Problem], in_force: Option<&Loaded>) -> String {
        let mut parts = vec![shortened(first)];
        if problems.len() > 1 {
            parts.push(format!("There are {} problems in all", problems.len()));
        }
        if let Some(earlier) = in_force.filter(|loaded| loaded.revision.generation != self.definition.generation()) {
            parts.push(format!("Generation {} stays in force", earlier.revision.generation));
        }
        let grants: BTreeSet<_> = problems.iter().filter_map(|problem| problem.grant.as_ref()).collect();
        if !grants.is_empty() {
            let rules: Vec<_> = grants.iter().take(GRANTS).map(ToString::to_string).collect();
            let role = if self.definition.id.namespace.is_some() { "Role" } else { "ClusterRole" };
            let account = self.account().unwrap_or_else(|| "its ServiceAccount".to_owned());
            parts.push(format!("Bind {account} to a {role} with these rules: [{}]", rules.join(", ")));
        }
        parts.join(". ")
    }

    /// The ServiceAccount of the current spec, as a message names it.
    fn account(&self) -> Option<String> {
        let principal = self.definition.to_model().ok()?.principal();
        let (namespace, name) = self.context.services.world.account_of(&principal).ok()?;
        Some(format!("ServiceAccount {namespace}/{name}"))
    }
}

/// One of each reason comes first, so that a thousand of one kind do not hide another.
fn listed(problems: &[&Problem]) -> Vec<TemplateProblem> {
    let mut reasons = BTreeSet::new();
    let (firsts, rest): (Vec<&Problem>, Vec<_>) = problems.iter().partition(|problem| reasons.insert(problem.reason));
    let entry =
        |problem: &Problem| TemplateProblem { reason: problem.reason.name().to_owned(), message: shortened(problem) };
    firsts.into_iter().chain(rest).take(LISTED).map(entry).collect()
}
