//! One policy: what is wanted, what is in force, and what to load next.

use std::sync::Arc;

use kube::api::ObjectMeta;
use witgate_api::{
    model::Id,
    resources::{ActivePolicy, InvalidSpec, PolicySource, PolicySpec, PolicyStatus},
};
use witgate_cluster::Key;
use witgate_evaluate::LoadedPolicy;
use witgate_modules::{ModuleError, ModuleKey, Modules, Pull};

use crate::{
    Services,
    revision::{LoadFailure, Revision, Revisions},
};

/// A policy of either kind, as the API server has it.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub(crate) metadata: ObjectMeta,
    /// Or why it cannot be read.
    pub(crate) spec: Result<PolicySpec, String>,
    pub(crate) status: PolicyStatus,
}

pub(super) struct Slot {
    pub(super) stored: Stored,
    /// Its last good revision is the one that the status says is in force.
    pub(super) revisions: Revisions<PolicySpec, Arc<LoadedPolicy>>,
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

impl Stored {
    /// `pull` is left holding the pull that the spec needs, if any.
    fn wanted(
        &self,
        id: &Id,
        modules: &Modules,
        pull: &mut Option<Arc<Pull>>,
    ) -> Result<Revision<PolicySpec>, LoadFailure> {
        // Held to the end, so that a pull that is still wanted goes on.
        let _earlier = pull.take();
        let spec = self.spec.clone().map_err(|cause| InvalidSpec::new("spec", cause))?;
        let policy = spec.to_model(id.clone())?;
        let active = self.status.active.as_ref();
        let pulled = active.and_then(|active| active.receipt.as_deref().zip(active.module.as_ref()));
        let revision = Revision::new(self.metadata.generation.unwrap_or_default(), spec);
        Ok(revision.pin_module(&policy.source, &policy.principal(), modules, pulled, pull)?)
    }

    fn last_good(&self) -> Option<Revision<PolicySpec>> {
        let active = self.status.active.as_ref()?;
        let revision = Revision::new(active.generation, active.read_spec().ok()?);
        Some(Revision { module: active.module.clone(), receipt: active.receipt.clone(), ..revision })
    }
}

pub(super) async fn load(
    services: &Services,
    id: Id,
    revision: Revision<PolicySpec>,
) -> Result<Arc<LoadedPolicy>, LoadFailure> {
    let policy = revision.spec.to_model(id)?;
    let code = revision.code(&policy.id.owner(), &policy.source, &services.modules).await?;
    Ok(services.evaluator.load_policy(policy, code).await?)
}

impl Slot {
    pub(super) fn new(stored: Stored, inherited: bool) -> Self {
        Self { stored, revisions: Revisions::default(), pull: None, is_load_outdated: false, inherited, stand_in: None }
    }

    /// Takes in a change of the stored policy or of its module.
    pub(super) fn update(&mut self, id: &Id, modules: &Modules) {
        self.revisions.update(self.stored.wanted(id, modules, &mut self.pull), self.stored.last_good());
    }

    pub(super) fn uses(&self, id: &Id, module: &ModuleKey) -> bool {
        let specs = self.stored.spec.iter().chain(self.revisions.last_good().map(|revision| &revision.spec));
        let (owner, mut sources) = (id.owner(), specs.map(|spec| &spec.source));
        sources.any(|source| module.serves(&owner, source.module.as_deref(), source.registry.oci.as_deref()))
    }

    pub(super) fn module_changed(&mut self, id: &Id, modules: &Modules, is_loading: bool) {
        self.update(id, modules);
        self.revisions.retry(|_| true);
        self.is_load_outdated = is_loading;
    }

    pub(super) fn finish(&mut self, revision: Revision<PolicySpec>, result: Result<Arc<LoadedPolicy>, LoadFailure>) {
        let is_outdated = std::mem::take(&mut self.is_load_outdated);
        if result.is_ok() || !is_outdated {
            self.revisions.finish(revision, result);
        }
    }

    pub(super) fn loaded(&self) -> Option<&Arc<LoadedPolicy>> {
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

    /// Whether requests should wait for the load under way: the policy is said to be in force, but is not so here.
    pub(super) fn is_behind(&self, leader: bool) -> bool {
        let next = self.next(leader);
        next.is_some() && (next == self.revisions.last_good() || (self.inherited && self.loaded().is_none()))
    }

    /// Whether nothing is in force yet, but may be without anyone's help.
    pub(super) fn is_starting(&self, leader: bool) -> bool {
        self.loaded().is_none()
            && (self.is_behind(leader) || self.revisions.failures().any(|failure| failure.is_transient))
    }

    /// Whether nothing is known yet of the wanted revision in a registry. The others learn it from the lease holder.
    pub(super) fn is_pulling(&self) -> bool {
        self.revisions.failure().is_some_and(|failure| failure.reason == ModuleError::Pulling.reason())
    }

    /// What a lease holder has said is wrong with the current spec.
    fn reported_problem(&self) -> Option<&str> {
        let Stored { metadata, status, .. } = &self.stored;
        let ready = status.conditions.iter().find(|own| own.type_ == "Ready")?;
        (ready.status == "False" && ready.observed_generation == metadata.generation).then_some(&ready.message)
    }

    /// The ServiceAccount that the revision in force names, if it looks anything up. The cluster's are in `own_namespace`.
    pub(super) fn account(&self, own_namespace: &str) -> Option<Key> {
        let policy = self.loaded().filter(|loaded| loaded.looks_up())?.policy();
        let namespace = policy.id.namespace.as_deref().unwrap_or(own_namespace);
        Some(Key { namespace: Some(namespace.to_owned()), name: policy.service_account.clone()? })
    }

    /// What judges requests in the policy's name.
    pub(super) fn serving(&self) -> Option<&Arc<LoadedPolicy>> {
        let stand_in = self.stand_in.as_ref().map(|(_, policy)| policy);
        stand_in.or(self.loaded())
    }

    /// A policy that should be in force and is not must never pass as an allow. Says whether anything changed.
    pub(super) fn refresh_stand_in(&mut self, id: &Id, leader: bool) -> bool {
        let needed = self.needed_stand_in(leader);
        let changed = needed.as_ref() != self.stand_in.as_ref().map(|(stand_in, _)| stand_in);
        if changed {
            self.stand_in = needed.and_then(|needed| {
                let policy =
                    LoadedPolicy::broken(needed.spec.to_model(id.clone()).ok()?, needed.mutates, &needed.cause);
                Some((needed, policy))
            });
        }
        changed
    }

    fn needed_stand_in(&self, leader: bool) -> Option<StandIn> {
        if self.loaded().is_some() && !self.revisions.is_superseded() {
            return None;
        }
        let (current, last_good) =
            (self.stored.spec.as_ref().ok(), self.revisions.last_good().map(|revision| &revision.spec));
        let problem = if self.is_pulling() {
            self.reported_problem()
        } else {
            self.revisions.failure().map(|failure| failure.message.as_str())
        };
        let (spec, cause) = match problem {
            _ if self.is_behind(leader) => (last_good.or(current)?, "it is still being loaded; try again shortly"),
            Some(problem) => (current.or(last_good)?, problem),
            // One that failed goes on failing until its repair has loaded.
            None => (
                current.filter(|_| self.stand_in.is_some() || last_good.is_some())?,
                "it is still being loaded; try again shortly",
            ),
        };
        // The source plays no part, and may be what is wrong.
        let source = PolicySource { module: Some(String::new()), ..PolicySource::default() };
        let mut spec = PolicySpec { source, ..spec.clone() };
        let active = self.stored.status.active.as_ref();
        let kinds = &mut spec.matches.get_or_insert_default().kinds;
        if let Some(ActivePolicy { kinds: described, .. }) = active.filter(|_| kinds.is_empty()) {
            kinds.clone_from(described);
        }
        Some(StandIn { spec, mutates: active.is_some_and(|active| active.mutates), cause: cause.to_owned() })
    }
}
