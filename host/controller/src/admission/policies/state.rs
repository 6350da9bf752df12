//! One policy: what is wanted, what is in force, what to load next, and what its status says.

use std::{collections::HashSet, sync::Arc, time::SystemTime};

use kube::api::ObjectMeta;
use tokio::task::AbortHandle;
use witgate_api::{
    model::{Id, Point},
    resources::{ActivePolicy, AuditCounts, InvalidSpec, Match, PolicyFailure, PolicySource, PolicySpec, PolicyStatus},
};
use witgate_cluster::Key;
use witgate_evaluate::{Defects, Gap, LoadedPolicy};
use witgate_modules::{ModuleError, ModuleKey, Modules, Pull};
use witgate_reconcile::ready;

use crate::{
    Services,
    admission::{
        Admission, Covered, Obstacle, Reporter,
        baselines::{Recorded, Subject},
    },
    revision::{LoadFailure, Revision, Revisions},
};

const STILL_LOADING: &str = "it is still being loaded; try again shortly";

pub(super) type LoadResult = Result<Arc<LoadedPolicy>, LoadFailure>;

/// A policy of either kind, as the API server has it.
#[derive(Clone, Debug)]
pub(crate) struct StoredPolicy {
    pub(crate) metadata: ObjectMeta,
    /// The spec, or why it cannot be read.
    pub(crate) spec: Result<PolicySpec, String>,
    pub(crate) status: PolicyStatus,
}

pub(crate) struct PolicyState {
    id: Id,
    pub(crate) stored: StoredPolicy,
    /// Its last good revision is the one that the status says is in force.
    pub(crate) revisions: Revisions<PolicySpec, Arc<LoadedPolicy>>,
    pub(super) reporter: Reporter,
    /// The load under way.
    pub(super) loading: Option<(Revision<PolicySpec>, AbortHandle)>,
    /// Whether requests should wait for the load under way: the policy is said to be in force, but is not so here.
    pub(super) is_behind: bool,
    /// Whether nothing is in force yet, but may be without anyone's help.
    pub(super) is_starting: bool,
    pull: Option<Arc<Pull>>,
    /// Whether the module has changed since the load under way began, so that its failure would say nothing.
    is_load_outdated: bool,
    /// Whether the policy may have been in force before this process knew of it.
    inherited: bool,
    /// What fails in the policy's place while nothing is loaded, or only a revision that the status has left behind.
    stand_in: Option<(StandIn, Arc<LoadedPolicy>)>,
}

#[derive(PartialEq)]
struct StandIn {
    spec: PolicySpec,
    mutates: bool,
    cause: String,
}

pub(super) async fn load(admission: Arc<Admission>, id: Id, revision: Revision<PolicySpec>) -> LoadResult {
    let services = &admission.services;
    let policy = revision.spec.to_model(id)?;
    let code = revision.code(&policy.id.owner(), &policy.source, &services.modules).await?;
    let loaded = services.evaluator.load_policy(policy, code).await?;
    if loaded.claims_keys() {
        services.claims.follow(services, &loaded).await;
    }
    Ok(loaded)
}

impl PolicyState {
    /// Call [`Self::update`] next.
    pub(super) fn new(id: Id, stored: StoredPolicy, reporter: Reporter, inherited: bool) -> Self {
        Self {
            id,
            stored,
            revisions: Revisions::default(),
            reporter,
            loading: None,
            is_behind: false,
            is_starting: false,
            pull: None,
            is_load_outdated: false,
            inherited,
            stand_in: None,
        }
    }

    /// Takes in a change of the stored policy or of its module.
    pub(super) fn update(&mut self, modules: &Modules) {
        let last_good = self.stored.status.active.as_ref().and_then(|active| {
            let revision = Revision::new(active.generation, active.read_spec().ok()?);
            Some(Revision { module: active.module.clone(), receipt: active.receipt.clone(), ..revision })
        });
        let wanted = self.wanted(modules);
        self.revisions.update(wanted, last_good);
    }

    /// Leaves `self.pull` holding the pull that the spec needs, if any.
    fn wanted(&mut self, modules: &Modules) -> Result<Revision<PolicySpec>, LoadFailure> {
        // Held to the end, so that a pull that is still wanted goes on.
        let _earlier = self.pull.take();
        let spec = self.stored.spec.clone().map_err(|cause| InvalidSpec::new("spec", cause))?;
        let policy = spec.to_model(self.id.clone())?;
        let active = self.stored.status.active.as_ref();
        let pulled = active.and_then(|active| active.receipt.as_deref().zip(active.module.as_ref()));
        let revision = Revision::new(self.stored.metadata.generation.unwrap_or_default(), spec);
        Ok(revision.pin_module(&policy.source, &policy.principal(), modules, pulled, &mut self.pull)?)
    }

    pub(super) fn uses(&self, module: &ModuleKey) -> bool {
        let specs = self.stored.spec.iter().chain(self.revisions.last_good().map(|revision| &revision.spec));
        let owner = self.id.owner();
        let mut sources = specs.map(|spec| &spec.source);
        sources.any(|source| module.serves(&owner, source.module.as_deref(), source.registry.oci.as_deref()))
    }

    pub(super) fn module_changed(&mut self, modules: &Modules) {
        self.update(modules);
        self.revisions.retry(|_| true);
        self.is_load_outdated = self.loading.is_some();
    }

    pub(super) fn abort_load(&mut self) {
        if let Some((_, task)) = self.loading.take() {
            task.abort();
        }
    }

    pub(super) fn finish(&mut self, revision: Revision<PolicySpec>, result: LoadResult) {
        let is_outdated = std::mem::take(&mut self.is_load_outdated);
        if result.is_ok() || !is_outdated {
            self.revisions.finish(revision, result);
        }
    }

    pub(crate) fn loaded(&self) -> Option<&Arc<LoadedPolicy>> {
        self.revisions.loaded()
    }

    /// The revision to load now. The last good one comes first after a restart, since the wanted one may be slow to
    /// fail. After a broken update, every replica takes the one that the lease holder has named.
    pub(super) fn next(&self, leader: bool) -> Option<&Revision<PolicySpec>> {
        match self.revisions.untried_last_good() {
            Some(last_good) if self.loaded().is_none() => Some(last_good),
            _ if leader => self.revisions.untried_wanted(),
            _ => self.revisions.next(),
        }
    }

    /// Whether nothing is known yet of the wanted revision in a registry. The others learn it from the lease holder.
    fn is_pulling(&self) -> bool {
        self.revisions.failure().is_some_and(|failure| failure.reason == ModuleError::Pulling.reason())
    }

    /// What a lease holder has said is wrong with the current spec.
    fn reported_problem(&self) -> Option<&str> {
        let StoredPolicy { metadata, status, .. } = &self.stored;
        let ready = status.conditions.iter().find(|condition| condition.type_ == "Ready")?;
        (ready.status == "False" && ready.observed_generation == metadata.generation).then_some(&ready.message)
    }

    /// The ServiceAccount that the revision in force names, if it looks anything up. A cluster policy's is in
    /// `witgate_namespace`.
    pub(super) fn account(&self, witgate_namespace: &str) -> Option<Key> {
        let policy = self.loaded().filter(|loaded| loaded.looks_up())?.policy();
        let namespace = policy.id.namespace.as_deref().unwrap_or(witgate_namespace);
        Some(Key { namespace: Some(namespace.to_owned()), name: policy.service_account.clone()? })
    }

    /// What judges requests in the policy's name.
    pub(super) fn serving(&self) -> Option<&Arc<LoadedPolicy>> {
        self.stand_in.as_ref().map(|(_, policy)| policy).or(self.loaded())
    }

    /// The policy with its UID, if it needs a baseline.
    pub(super) fn baseline_subject(&self) -> Option<(String, Subject)> {
        let loaded = self.serving().filter(|loaded| loaded.needs_baseline())?.clone();
        let generation = self.revisions.in_force().filter(|_| self.stand_in.is_none()).map(|one| one.generation);
        let is_new = generation != self.stored.status.baseline_generation;
        Some((self.stored.metadata.uid.clone()?, Subject { loaded, generation, is_new }))
    }

    /// Brings `is_behind`, `is_starting` and the stand-in up to date. Says whether the stand-in changed.
    pub(super) fn refresh(&mut self, leader: bool) -> bool {
        let next = self.next(leader);
        let is_unloaded = self.loaded().is_none();
        self.is_behind = next.is_some() && (next == self.revisions.last_good() || (self.inherited && is_unloaded));
        let may_recover = self.revisions.failures().any(|failure| failure.is_transient);
        self.is_starting = is_unloaded && (self.is_behind || may_recover);

        let needed = self.needed_stand_in();
        let changed = needed.as_ref() != self.stand_in.as_ref().map(|(stand_in, _)| stand_in);
        if changed {
            self.stand_in = needed.and_then(|needed| {
                let policy = needed.spec.to_model(self.id.clone()).ok()?;
                let policy = LoadedPolicy::broken(policy, needed.mutates, &needed.cause);
                Some((needed, policy))
            });
        }
        changed
    }

    /// A policy that should be in force and is not must never pass as an allow.
    fn needed_stand_in(&self) -> Option<StandIn> {
        if self.loaded().is_some() && !self.revisions.is_superseded() {
            return None;
        }
        let current = self.stored.spec.as_ref().ok();
        let last_good = self.revisions.last_good().map(|revision| &revision.spec);
        let problem = if self.is_pulling() {
            self.reported_problem()
        } else {
            self.revisions.failure().map(|failure| failure.message.as_str())
        };
        let (spec, cause) = match problem {
            _ if self.is_behind => (last_good.or(current)?, STILL_LOADING),
            Some(problem) => (current.or(last_good)?, problem),
            // A policy that failed goes on failing until its repair has loaded.
            None => (current.filter(|_| self.stand_in.is_some() || last_good.is_some())?, STILL_LOADING),
        };
        // The source plays no part, and may be what is wrong.
        let source = PolicySource { module: Some(String::new()), ..PolicySource::default() };
        let mut spec = PolicySpec { source, ..spec.clone() };
        let active = self.stored.status.active.as_ref();
        let Match { kinds, operations, .. } = spec.matches.get_or_insert_default();
        if let Some(ActivePolicy { kinds: described, .. }) = active.filter(|_| kinds.is_empty()) {
            kinds.clone_from(described);
        }
        if let Some(ActivePolicy { operations: described, .. }) = active.filter(|_| operations.is_empty()) {
            operations.clone_from(described);
        }
        Some(StandIn { spec, mutates: active.is_some_and(|active| active.mutates), cause: cause.to_owned() })
    }

    /// `None` while a pull, a load, the webhook rules or a baseline are still to come. `accounts` are the existing
    /// ServiceAccounts, once they are listed.
    pub(super) fn status(
        &self,
        services: &Services,
        covered: &Covered,
        accounts: Option<&HashSet<Key>>,
        recorded: Option<&Recorded>,
    ) -> Option<PolicyStatus> {
        if self.is_pulling() || self.next(true).is_some() {
            return None;
        }
        let mut obstacle = self.serving().map_or(Some(Ok(())), |policy| covered.of(policy))?.err();
        let stored = &self.stored.status;
        let baseline_generation = match (self.baseline_subject().map(|(_, subject)| subject), recorded) {
            (None, _) => None,
            (Some(_), Some(Err(cause))) => {
                let message = format!("the workloads' existing violations cannot be recorded: {cause}");
                obstacle.get_or_insert(Obstacle { reason: "NotSynced", message });
                stored.baseline_generation
            }
            (Some(subject), Some(Ok(generation))) if subject.generation == Some(*generation) => subject.generation,
            (Some(subject), _) if subject.is_new && subject.generation.is_some() => return None,
            (Some(_), _) => stored.baseline_generation,
        };
        let active = match self.revisions.in_force().zip(self.loaded()) {
            Some((revision, loaded)) => Some(ActivePolicy {
                digest: loaded.digest().to_owned(),
                generation: revision.generation,
                spec: ActivePolicy::write_spec(&revision.spec).ok()?,
                library: revision.spec.source.library.clone(),
                module: revision.module.clone(),
                receipt: revision.receipt.clone(),
                kinds: loaded.policy().matches.kinds.clone(),
                operations: loaded.described_operations(),
                mutates: loaded.mutates(),
                only_mutates: !loaded.validates(),
            }),
            // The revision may load again once its chunks are back.
            None => stored.active.clone(),
        };
        let in_force = active.as_ref().map(|active| (&active.digest, active.generation));
        let is_current = |failure: &PolicyFailure| in_force == Some((&failure.digest, failure.generation));
        let last_failure = stored.last_failure.clone().filter(is_current);
        let generation = self.stored.metadata.generation;
        let (condition, has_warnings) = match self.readiness(services, covered, accounts, obstacle)? {
            Ok(warnings) => {
                let message = format!("{} is in force{warnings}", self.loaded()?.digest());
                (ready(generation, true, "InForce", &message), !warnings.is_empty())
            }
            Err(Obstacle { reason, message }) => (ready(generation, false, reason, &message), false),
        };
        let action = self.serving().map(|loaded| loaded.policy()).and_then(|policy| {
            Some(policy.rollout.summary(policy.enforcement.actions(Point::Admission).next()?, SystemTime::now()))
        });
        let is_audited = !services.options.audit_interval.is_zero() && self.loaded().is_some();
        // A new lease holder keeps the counts of the revision in force until it has its own.
        let audit =
            self.audit_counts(services).unwrap_or(stored.audit.filter(|_| is_audited && active == stored.active));
        Some(PolicyStatus {
            conditions: vec![condition],
            action,
            baseline_generation,
            active,
            last_failure,
            has_warnings,
            audit,
        })
    }

    /// None until audit has checked every object with the revision in force.
    fn audit_counts(&self, services: &Services) -> Option<Option<AuditCounts>> {
        services.audit.counts(self.loaded()?)
    }

    /// A write that is under way touches the policy when it lands, so comparing with the stored status is enough.
    pub(super) fn has_other_audit_counts(&self, services: &Services) -> bool {
        self.audit_counts(services).is_some_and(|counts| counts != self.stored.status.audit)
    }

    /// For a policy that is in force, the clauses that qualify this.
    fn readiness(
        &self,
        services: &Services,
        covered: &Covered,
        accounts: Option<&HashSet<Key>>,
        obstacle: Option<Obstacle>,
    ) -> Option<Result<String, Obstacle>> {
        if let Some(problem) = self.revisions.failure() {
            let meanwhile = match (self.loaded(), self.serving()) {
                (Some(loaded), _) => format!("The last good revision, {}, stays in force.", loaded.digest()),
                (None, Some(_)) => "Until then, the policy fails on every request that it matches.".to_owned(),
                (None, None) => "The policy is not in force.".to_owned(),
            };
            let message = format!("{}. {meanwhile}", problem.message.trim_end_matches('.'));
            return Some(Err(Obstacle { reason: problem.reason, message }));
        }
        let loaded = self.loaded()?;
        if let Some(message) = services.claims.problem(loaded) {
            return Some(Err(Obstacle { reason: "NotSynced", message }));
        }
        if let Some(obstacle) = obstacle {
            return Some(Err(obstacle));
        }
        let account = self.account(&services.namespace);
        let has_account = account.map_or(Some(true), |account| Some(accounts?.contains(&account)))?;
        let defects = Defects::of_policy(loaded, covered.coverage.facts.as_ref()?, has_account);
        let gap = services.evaluator.synced_data().gap(loaded);
        let caveat = covered.coverage.obstacles.narrowed.caveats.get(loaded.id());
        let caveat = caveat.map(|caveat| format!(", though {caveat}")).unwrap_or_default();
        Some(match (defects.not_ready, gap) {
            (Some(reason), _) => Err(Obstacle { reason, message: defects.to_string() }),
            (None, Some(gap @ Gap::Unsynced(_))) if defects.warnings.is_empty() => Ok(format!("{caveat}, but {gap}")),
            (None, Some(gap @ Gap::Unsynced(_))) => Ok(format!("{caveat}, but {gap}. {defects}")),
            (None, Some(gap)) => Err(Obstacle { reason: "NotSynced", message: gap.to_string() }),
            (None, None) if defects.warnings.is_empty() => Ok(caveat),
            (None, None) => Ok(format!("{caveat}, but {defects}")),
        })
    }
}
