//! Gathers the evidence about one subject's dropped objects, and prunes them once the prune limiter allows it.

use kube::api::ObjectMeta;
use tokio::time::Instant;
use witgate_api::{model::Upkeep, resources::DeletionPolicy};
use witgate_reconcile::{
    Evidence, Problem, PruneAction, Pruner, Reason, Record, SubjectContext, definitions::Defined, retry_delay,
};

use super::{
    definition::is_paused,
    output::Output,
    subject::{Pass, PassResult, Phase, read_live},
};

#[derive(Default)]
pub(crate) struct Pruning {
    /// How many deletions the prune limiter has allowed.
    pub(crate) allowance: Option<usize>,
    /// Whether the prune limiter has stopped its deletions, so that those objects are repaired meanwhile.
    pub(crate) is_held: bool,
    failures: u32,
}

impl Pruning {
    /// Gives the dropped objects that stay for now.
    pub(crate) async fn prune(
        &mut self,
        pass: &Pass,
        subject_context: SubjectContext<'_>,
        output: &Output,
        phase: Phase,
        result: &mut PassResult,
    ) -> Vec<(Record, PruneAction)> {
        let evidence = match phase {
            Phase::Rendered => Evidence::Rendered,
            Phase::Unselected => Evidence::Deselected,
            Phase::Gone => Evidence::SubjectDeleted,
            _ => return Vec::new(),
        };
        let SubjectContext { reconciler, inventory, holder, writer, upkeep, .. } = subject_context;
        // The revision in force may be older than the wish to keep everything.
        let orphaning = || Upkeep { deletion: DeletionPolicy::Orphan, ..upkeep.clone() };
        let upkeep = if pass.definition.orphans_objects() { &orphaning() } else { upkeep };
        let mut pruner = Pruner { reconciler, inventory, holder, upkeep, writer: Ok(writer), evidence };
        let records = inventory.records(&holder.subject);
        let plan = |pruner: &Pruner| {
            pruner.plan(&records, output.desired(), &output.current.unwritten(subject_context, &records))
        };
        // Unwritten objects change only the action for a dropped object, and most passes drop none.
        if records.is_empty() || pruner.plan(&records, output.desired(), &[]).is_empty() {
            *self = Self::default();
            return Vec::new();
        }
        let mut actions = plan(&pruner);
        let mut problems = Vec::new();
        let removals = actions.iter().filter(|(_, action)| action.removes()).count();
        let mut may_finish = actions.iter().all(|(_, action)| !action.is_final());
        match phase {
            _ if may_finish => {}
            // After a restart, a subject that shares one of these objects may not have asked for it yet.
            Phase::Gone if !pass.is_swept => result.is_deferred = true,
            // The deletion of a subject is someone's deliberate act.
            _ if phase != Phase::Gone && self.allowance < Some(removals) => result.waiting = Some(removals),
            _ => match confirm(pass, evidence).await {
                Ok(confirmed) if confirmed == evidence => may_finish = true,
                Ok(confirmed) => {
                    pruner.evidence = confirmed;
                    actions = plan(&pruner);
                }
                Err(unconfirmed) => problems.push(unconfirmed),
            },
        }
        let (staying, due): (Vec<_>, Vec<_>) = actions
            .into_iter()
            .partition(|(_, action)| *action == PruneAction::AwaitReplacement || (action.is_final() && !may_finish));
        self.is_held &= result.waiting.is_some();
        if !due.is_empty() {
            result.pruned = pruner.carry_out(&due).await;
            result.has_shrunk = true;
            // An object whose ownership changes is written once its earlier record has gone.
            let left = inventory.records(&holder.subject);
            let is_desired = |record: &Record| output.desired().iter().any(|desired| desired.key == record.key);
            let is_gone = |record: &Record| left.iter().all(|other| other.key != record.key);
            result.pruned.is_unfinished |= due.iter().any(|(record, _)| is_desired(record) && is_gone(record));
        }
        problems.append(&mut result.pruned.problems);
        let missing_kind = result.pruned.awaits_kind.then_some(Reason::MissingKind);
        match problems.first().map(|problem| problem.reason).or(missing_kind) {
            Some(reason) => {
                result.reconciled.retry_at(Instant::now() + retry_delay(reason, self.failures));
                self.failures = self.failures.saturating_add(1);
            }
            None => {
                self.allowance = None;
                self.failures = 0;
            }
        }
        result.reconciled.problems.extend(problems);
        staying
    }
}

/// Asks the API server for what so far only caches have said.
async fn confirm(pass: &Pass, evidence: Evidence) -> Result<Evidence, Problem> {
    let active = &pass.active;
    let is_stale = || Problem::new(Reason::Unavailable, "a watch is catching up");
    let (stored, seen) = (active.metadata_reader.read(pass).await?, &pass.definition.object.metadata);
    if (&stored.uid, stored.generation) != (&seen.uid, seen.generation) || is_paused(&stored) {
        return Err(is_stale());
    }
    match evidence {
        // A CRD is marked for deletion before its objects go.
        Evidence::SubjectDeleted => {
            let defined = Defined::read(pass.context.services.cluster.client(), &active.kind.resource).await?;
            Ok(if defined == active.defined && defined != Defined::Ending { evidence } else { Evidence::None })
        }
        Evidence::Deselected if active.kind.includes(&pass.holder.subject) => {
            let is_generated = pass.context.reconciler.claims.descends_from_itself(&pass.holder);
            let is_selected = read_live(pass).await?.is_some_and(|subject| active.loaded.template.selects(&subject));
            if is_selected && !is_generated { Err(is_stale()) } else { Ok(evidence) }
        }
        _ => Ok(evidence),
    }
}

/// Reads a template's metadata. Passes that ask during a read share the next one.
#[derive(Default)]
pub(crate) struct MetadataReader(tokio::sync::Mutex<Option<(Instant, Result<ObjectMeta, Problem>)>>);

impl MetadataReader {
    async fn read(&self, pass: &Pass) -> Result<ObjectMeta, Problem> {
        let (asked, id) = (Instant::now(), &pass.definition.id);
        let mut last = self.0.lock().await;
        if let Some((_, found)) = last.as_ref().filter(|(began, _)| *began > asked) {
            return found.clone();
        }
        let (began, api) = (Instant::now(), pass.context.templates_like(id));
        let found = api.get_metadata(&id.name).await.map(|found| ObjectMeta { managed_fields: None, ..found.metadata });
        let found = found.map_err(Problem::unavailable);
        last.insert((began, found)).1.clone()
    }
}
