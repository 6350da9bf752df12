//! Gathers the evidence about one subject's dropped objects, and has the plan carried out once the brake allows.

use kube::api::ObjectMeta;
use tokio::time::Instant;
use witgate_api::{
    model::Upkeep,
    resources::{DeletionPolicy, PAUSED},
};
use witgate_reconcile::{
    Evidence, Problem, PruneAction, Pruner, Reason, Record, SubjectContext, definitions::Defined, retry_delay,
};

use crate::templating::{
    output::Output,
    unit::{Finished, Job, Standing, read_live},
};

#[derive(Default)]
pub(crate) struct Pruning {
    /// How many deletions the brake has allowed.
    pub(crate) allowance: Option<usize>,
    /// Whether the brake has stopped its deletions, so that those objects are repaired meanwhile.
    pub(crate) is_held: bool,
    failures: u32,
    has_shrunk: bool,
}

impl Pruning {
    /// Whether objects may have left the inventory since this was last asked.
    pub(crate) fn has_shrunk(&mut self) -> bool {
        std::mem::take(&mut self.has_shrunk)
    }

    /// Gives the dropped objects that stay for now.
    pub(crate) async fn prune(
        &mut self,
        job: &Job,
        pass: SubjectContext<'_>,
        output: &Output,
        standing: Standing,
        finished: &mut Finished,
    ) -> Vec<(Record, PruneAction)> {
        let evidence = match standing {
            Standing::Rendered => Evidence::Rendered,
            Standing::Unselected => Evidence::Deselected,
            Standing::Gone => Evidence::SubjectDeleted,
            _ => return Vec::new(),
        };
        let SubjectContext { reconciler, inventory, holder, .. } = pass;
        // The revision in force may be older than the wish to keep everything.
        let orphaning = job
            .definition
            .outlived_by_objects()
            .then(|| Upkeep { deletion: DeletionPolicy::Orphan, ..pass.upkeep.clone() });
        let upkeep = orphaning.as_ref().unwrap_or(pass.upkeep);
        let mut pruner = Pruner { reconciler, inventory, holder, upkeep, writer: Ok(pass.writer), evidence };
        let records = inventory.records(&holder.subject);
        let plan = |pruner: &Pruner| pruner.plan(&records, output.desired(), &output.unwritten(pass, &records));
        let (mut fates, mut problem) = (plan(&pruner), None);
        let removals = fates.iter().filter(|(_, fate)| fate.removes()).count();
        let mut may_finish = fates.iter().all(|(_, fate)| !fate.is_final());
        match standing {
            _ if may_finish => {}
            // After a restart, a subject that shares one of these objects may not have asked for it yet.
            Standing::Gone if !job.is_swept => finished.is_deferred = true,
            // The deletion of a subject is someone's deliberate act.
            _ if standing != Standing::Gone && self.allowance < Some(removals) => finished.waiting = Some(removals),
            _ => match confirm(job, evidence).await {
                Ok(confirmed) if confirmed == evidence => may_finish = true,
                Ok(confirmed) => {
                    pruner.evidence = confirmed;
                    fates = plan(&pruner);
                }
                Err(unconfirmed) => problem = Some(unconfirmed),
            },
        }
        let (staying, due): (Vec<_>, Vec<_>) = fates
            .into_iter()
            .partition(|(_, fate)| *fate == PruneAction::AwaitReplacement || (fate.is_final() && !may_finish));
        self.is_held &= finished.waiting.is_some();
        if !due.is_empty() {
            (finished.pruned, self.has_shrunk) = (pruner.carry_out(&due).await, true);
            // An object whose ownership changes is written once its earlier record has gone.
            let left = inventory.records(&holder.subject);
            let is_desired = |record: &Record| output.desired().iter().any(|desired| desired.key == record.key);
            let is_gone = |record: &Record| left.iter().all(|other| other.key != record.key);
            finished.pruned.is_unfinished |= due.iter().any(|(record, _)| is_desired(record) && is_gone(record));
        }
        let problems: Vec<_> = problem.into_iter().chain(finished.pruned.problems.drain(..)).collect();
        match problems
            .first()
            .map(|problem| problem.reason)
            .or(finished.pruned.awaits_kind.then_some(Reason::MissingKind))
        {
            Some(reason) => {
                finished.outcome.retry_at(Instant::now() + retry_delay(reason, self.failures));
                self.failures = self.failures.saturating_add(1);
            }
            None => (self.allowance, self.failures) = (None, 0),
        }
        finished.outcome.problems.extend(problems);
        staying
    }
}

/// Asks the API server for what so far only caches have said.
async fn confirm(job: &Job, evidence: Evidence) -> Result<Evidence, Problem> {
    let (active, is_stale) = (&job.active, || Problem::new(Reason::Unavailable, "a watch is catching up"));
    let (stored, seen) = (job.rereader.read(job).await?, &job.definition.object.metadata);
    let is_paused = stored.annotations.as_ref().and_then(|all| all.get(PAUSED)).is_some_and(|value| value == "true");
    if (&stored.uid, stored.generation) != (&seen.uid, seen.generation) || is_paused {
        return Err(is_stale());
    }
    match evidence {
        // A CRD is marked for deletion before its objects go.
        Evidence::SubjectDeleted => {
            let defined = Defined::read(job.context.services.cluster.client(), &active.kind.resource).await?;
            Ok(if defined == active.defined && defined != Defined::Ending { evidence } else { Evidence::None })
        }
        Evidence::Deselected if active.kind.includes(&job.holder.subject) => {
            let is_own_output = job.context.reconciler.claims().descends_from_itself(&job.holder);
            let is_selected = read_live(job).await?.is_some_and(|subject| active.loaded.template.selects(&subject));
            if is_selected && !is_own_output { Err(is_stale()) } else { Ok(evidence) }
        }
        _ => Ok(evidence),
    }
}

/// Reads a template's metadata. Passes that ask during a read share the next one.
#[derive(Default)]
pub(crate) struct Rereader(tokio::sync::Mutex<Option<(Instant, Result<ObjectMeta, Problem>)>>);

impl Rereader {
    async fn read(&self, job: &Job) -> Result<ObjectMeta, Problem> {
        let (asked, id) = (Instant::now(), &job.definition.id);
        let mut last = self.0.lock().await;
        if let Some((_, found)) = last.as_ref().filter(|(began, _)| *began > asked) {
            return found.clone();
        }
        let (began, api) = (Instant::now(), job.context.templates_like(id));
        let found = api.get_metadata(&id.name).await.map(|found| ObjectMeta { managed_fields: None, ..found.metadata });
        let found = found.map_err(|error| Problem::new(Reason::Unavailable, witgate_cluster::explain(&error)));
        last.insert((began, found)).1.clone()
    }
}
