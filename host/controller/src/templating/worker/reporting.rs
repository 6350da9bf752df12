//! The stores and status writes that follow passes.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;
use witgate_reconcile::{Desired, Problem, Reason, retry_delay};
use witgate_semantics::output::status_warning;

use super::Worker;
use crate::templating::{
    mailbox::Subject,
    report::{Report, announce},
};

/// How long a busy worker gathers before it stores, reports or asks the brake. An idle one does so at once.
pub(super) const GATHER: Duration = Duration::from_secs(3);
/// The least time between two status writes.
const BREATHER: Duration = Duration::from_millis(250);
/// How long a failure that should pass stays out of the status.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(10);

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
        (reporting.is_stale, reporting.stale_since, reporting.due) = (again, None, retry);
        reporting.not_before = reporting.not_before.max(retry);
    }

    async fn store(&mut self) -> Result<(), Problem> {
        self.inventory.flush().await?;
        if self.working().is_none() {
            return Ok(());
        }
        let board = &self.board;
        if !self.head.proven && board.is_swept() && board.unknown.is_empty() {
            let (troubled, has_rendered) = (board.failed + board.refused, board.failed < board.selected);
            self.head.proven = troubled == 0;
            self.head.sound = 2 * troubled < board.selected.max(1) || (has_rendered && self.head.fallback.is_none());
            self.head.mixed |= has_rendered;
            if self.head.proven {
                (self.head.fallback, self.fallback) = (None, None);
            }
        }
        self.head.store(&self.inventory).await
    }

    async fn write_status(&mut self, unstored: Option<&Problem>, again: &mut bool) -> kube::Result<()> {
        let enforcement = self.enforcement();
        let unenforced = enforcement.clone().and_then(Result::err);
        let own = self.setback.iter().chain(&self.reporting.held).chain(unstored).chain(&unenforced);
        let is_unavailable =
            own.clone().any(|problem| problem.reason == Reason::Unavailable) || self.board.has(Reason::Unavailable);
        let since = self.reporting.unavailable_since.or(Some(Instant::now())).filter(|_| is_unavailable);
        self.reporting.unavailable_since = since;
        if since.is_some_and(|since| since.elapsed() < BENEFIT_OF_DOUBT) {
            *again = true;
            return Ok(());
        }
        let undecided = !self.board.waiting.is_empty() && self.reporting.held.is_none() && self.board.failed == 0;
        let is_unfinished = !self.board.is_swept() || self.board.is_pruning() || self.board.is_reclaiming();
        let in_progress = self.working().is_some() && (is_unfinished || undecided || enforcement.is_none());
        let required = self.requirement.as_ref().map(|requirement| requirement.status.clone());
        let stored = &self.definition.status;
        // After a restart, the stored status is right until the sweep shows otherwise.
        if in_progress && self.definition.is_reported() && stored.required == required {
            return Ok(());
        }
        let problems: Vec<_> = own.chain(self.board.problems().filter(|_| !in_progress)).collect();
        let renders_for_nobody = self.board.failed > 0 && !self.head.mixed;
        let in_force =
            self.fallback.as_ref().filter(|_| renders_for_nobody).or(self.revisions.loaded().map(|own| &own.loaded));
        let account = self.account();
        let warning = self.reporting.lost_status.values().min().map(|kind| status_warning(kind));
        let report = Report {
            problems: problems.clone(),
            active: in_force.map(|loaded| loaded.status()),
            account: account.as_deref(),
            subjects: self.board.selected,
            objects: self.inventory.objects(),
            in_progress,
            warning: warning.as_deref(),
            has_read_secrets: self.definition.id.namespace.is_some() && self.inventory.has_read_secrets(),
            required,
        };
        let mut status = report.status(&self.definition);
        if self.revisions.loaded().is_none() && self.head.latest.is_some() {
            // The revision is not running just now, but its module's chunks must be kept.
            status.active = stored.active.clone();
            status.subjects = stored.subjects;
        }
        let (definition, context) = (&self.definition, &self.context);
        let status = definition.kind.status(&definition.object, status, &problems);
        if context.status.write_dynamic(&definition.kind.kind().resource(), &definition.object, &status).await? {
            announce(&context.services.events, definition, problems, warning);
            self.reporting.not_before = Some(Instant::now() + BREATHER);
        }
        Ok(())
    }

    /// The ServiceAccount of the current spec, as `namespace/name`.
    fn account(&self) -> Option<String> {
        let principal = self.definition.to_model().ok()?.principal();
        let (namespace, name) = self.context.services.world.account_of(&principal).ok()?;
        Some(format!("{namespace}/{name}"))
    }
}
