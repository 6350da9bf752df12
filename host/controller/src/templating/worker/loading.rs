//! Decides which revision is in force.

use std::sync::Arc;

use tokio::time::Instant;
use witgate_api::model::Source;
use witgate_reconcile::{Problem, Reason, retry_delay};

use super::Worker;
use crate::templating::revision::{Active, Loaded, Revision, load_problem, module_problem};

impl Worker {
    /// Puts the current spec in force, or else the last one that loaded. No pass is under way.
    pub(super) async fn reload(&mut self) {
        self.reporting.is_stale = true;
        let undecided = self.update_requirement().await.err();
        let claimed = self.claim_inventory().await;
        self.revisions.reload();
        let failure = if self.definition.is_paused() { claimed.err() } else { self.load_revisions(claimed).await };
        self.reload_problem = failure.or(undecided);
        let of_last_good = self.revisions.last_good().and_then(|revision| self.revisions.failure_of(revision));
        self.lost_account = of_last_good.filter(|problem| problem.reason == Reason::MissingServiceAccount).cloned();
        // A change to the spec or the module is seen at once, and nothing else cures these.
        let is_lasting = |reason: &Reason| matches!(reason, Reason::InvalidSpec | Reason::LoadFailed);
        let problems = self.reload_problem.iter().chain(of_last_good);
        let retry = problems.map(|problem| problem.reason).find(|reason| !is_lasting(reason));
        self.reload_at = retry.map(|reason| Instant::now() + retry_delay(reason, self.failed_loads));
        self.failed_loads = if retry.is_some() { self.failed_loads.saturating_add(1) } else { 0 };
    }

    /// The inventory may be that of an earlier template of the same name.
    async fn claim_inventory(&mut self) -> Result<(), Problem> {
        if self.stored_state.uid != self.definition.uid() {
            self.revisions.unload();
            self.fallback = None;
        }
        self.stored_state.belong_to(&self.definition, &self.context, &self.inventory).await?;
        if self.stored_state.latest.is_some() || self.inventory.objects() > 0 {
            self.stored_state.store(&self.inventory).await?;
        }
        Ok(())
    }

    /// Gives the reason why the current spec is not in force afterwards.
    async fn load_revisions(&mut self, claimed: Result<(), Problem>) -> Option<Problem> {
        let mut last_good = self.stored_state.latest.clone().filter(|_| self.stored_state.uid == self.definition.uid());
        let wanted = match claimed {
            Ok(()) => self.wanted_revision(last_good.as_ref()).await,
            Err(problem) => Err(problem),
        };
        // The guard refuses such an update, so version 0.1.0 has stored this very mistake as a good revision.
        if self.definition.lost_selector.is_some() {
            self.revisions.unload();
            last_good = None;
        }
        self.revisions.update(wanted, last_good);
        while let Some(revision) = self.revisions.next().cloned() {
            let active = self.activate(&revision).await;
            self.revisions.finish(revision, active);
        }
        self.revisions.failure().cloned()
    }

    /// The revision that the stored spec names now. `self.pull` is left holding the pull that the spec needs, if any.
    async fn wanted_revision(&mut self, latest: Option<&Revision>) -> Result<Revision, Problem> {
        // Held to the end, so that a pull that is still wanted goes on.
        let _earlier = self.pull.take();
        let (model, modules) = (self.definition.to_model()?, &self.context.services.modules);
        if matches!(model.source, Source::Module(_)) {
            modules.synced().await;
        }
        let pulled = latest.and_then(|latest| latest.receipt.as_deref().zip(latest.module.as_ref()));
        let revision = Revision::new(self.definition.generation(), self.definition.spec()?.clone());
        revision.pin_module(&model.source, &model.principal(), modules, pulled, &mut self.pull).map_err(module_problem)
    }

    async fn load(&self, revision: &Revision) -> Result<Loaded, Problem> {
        let (services, id) = (&self.context.services, &self.definition.id);
        let model = self.definition.kind.to_model(id, &revision.spec)?;
        let code = revision.code(&id.owner(), &model.source, &services.modules).await.map_err(module_problem)?;
        let template = services.evaluator.load_template(model, code).await.map_err(load_problem)?;
        Ok(Loaded { revision: revision.clone(), template })
    }

    async fn activate(&mut self, revision: &Revision) -> Result<Arc<Active>, Problem> {
        let is_new = self.revisions.in_force() != Some(revision);
        let loaded = match self.revisions.loaded().filter(|_| !is_new) {
            Some(active) => active.loaded.clone(),
            None => self.load(revision).await?,
        };
        let active = Active::start(&self.context, &self.changes, loaded).await?;
        // Stored first, since pruning after a deletion needs to know as whom the objects were written.
        let mut stored_state = self.stored_state.clone();
        stored_state.promote(&active, &self.inventory).await?;
        stored_state.store(&self.inventory).await?;
        self.stored_state = stored_state;
        if self.fallback.as_ref().map(|loaded| &loaded.revision) != self.stored_state.fallback.as_ref() {
            self.fallback = match &self.stored_state.fallback {
                Some(revision) => self.load(revision).await.ok(),
                None => None,
            };
        }
        if is_new {
            self.reporting.held = None;
        }
        let subjects = active.candidates().into_iter().chain(self.inventory.subjects());
        self.queue.sweep(subjects.map(Arc::new), is_new);
        Ok(Arc::new(active))
    }

    pub(super) async fn check_account(&mut self) {
        if let Some(active) = self.working().filter(|_| self.reload_at.is_none())
            && self.context.writer(active.template()).await.is_err()
        {
            self.reload_at = Some(Instant::now());
        }
    }
}
