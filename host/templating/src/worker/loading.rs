//! Decides which revision is in force.

use std::sync::Arc;

use tokio::time::Instant;
use witgate_reconcile::{Problem, Reason, retry_delay};

use super::Worker;
use crate::revision::{Active, Loaded, load_current, load_stored};

impl Worker {
    /// Puts the current spec in force, or else the last one that loaded. No pass is under way.
    pub(super) async fn reload(&mut self) {
        (self.reporting.is_stale, self.lacks_account) = (true, false);
        let undecided = self.update_requirement().await.err();
        self.setback = self.take_current().await.err().or(undecided);
        // A change to the spec or the module is seen at once, and nothing else cures these.
        let is_lasting = |problem: &Problem| matches!(problem.reason, Reason::InvalidSpec | Reason::LoadFailed);
        let mut retry = self.setback.as_ref().filter(|problem| !is_lasting(problem)).map(|problem| problem.reason);
        if self.setback.is_some() && !self.definition.is_paused() {
            let problem = self.take_stored().await.err();
            self.lacks_account = problem.as_ref().is_some_and(|own| own.reason == Reason::MissingServiceAccount);
            retry = retry.or(problem.filter(|problem| !is_lasting(problem)).map(|problem| problem.reason));
        }
        self.reload_at = retry.map(|reason| Instant::now() + retry_delay(reason, self.failed_loads));
        self.failed_loads = if retry.is_some() { self.failed_loads.saturating_add(1) } else { 0 };
    }

    async fn take_current(&mut self) -> Result<(), Problem> {
        if self.head.uid != self.definition.uid() {
            (self.active, self.fallback) = (None, None);
        }
        self.head.belong_to(&self.definition, &self.context, &self.inventory).await?;
        if self.head.latest.is_some() || self.inventory.objects() > 0 {
            self.head.store(&self.inventory).await?;
        }
        if self.definition.is_paused() {
            return Ok(());
        }
        let loaded =
            load_current(&self.context.setup, &self.definition, self.head.latest.as_ref(), &mut self.pull).await?;
        self.activate(loaded).await
    }

    async fn take_stored(&mut self) -> Result<(), Problem> {
        let Some(latest) = self.head.latest.clone().filter(|_| self.head.uid == self.definition.uid()) else {
            return Ok(());
        };
        // The guard refuses such an update, so an earlier version has stored this very mistake as a good revision.
        if self.definition.lost_selector.is_some() {
            self.active = None;
            return Ok(());
        }
        let loaded = match &self.active {
            Some(active) => Loaded { revision: latest, template: active.loaded.template.clone() },
            None => load_stored(&self.context.setup, &self.definition.id, &latest).await?,
        };
        self.activate(loaded).await
    }

    async fn activate(&mut self, loaded: Loaded) -> Result<(), Problem> {
        let active = Active::start(&self.context, &self.mailbox, loaded).await?;
        // Stored first, since pruning after a deletion needs to know as whom the objects were written.
        let mut head = self.head.clone();
        head.promote(&active, &self.inventory).await?;
        head.store(&self.inventory).await?;
        self.head = head;
        if self.fallback.as_ref().map(|loaded| &loaded.revision) != self.head.fallback.as_ref() {
            self.fallback = match &self.head.fallback {
                Some(revision) => load_stored(&self.context.setup, &self.definition.id, revision).await.ok(),
                None => None,
            };
        }
        let is_new = self.active.as_ref().is_none_or(|earlier| earlier.loaded.revision != active.loaded.revision);
        if is_new {
            self.reporting.held = None;
        }
        let subjects = active.candidates().into_iter().chain(self.inventory.subjects());
        self.board.sweep(subjects.map(Arc::new), is_new);
        self.active = Some(Arc::new(active));
        Ok(())
    }

    pub(super) async fn check_account(&mut self) {
        if let Some(active) = self.working().filter(|_| self.reload_at.is_none())
            && self.context.writer(&active.template().principal()).await.is_err()
        {
            self.reload_at = Some(Instant::now());
        }
    }
}
