//! One policy: what is wanted, what is in force, and what to load next.

use std::sync::Arc;

use kube::api::ObjectMeta;
use witgate_api::{
    model::Id,
    resources::{ActivePolicy, PolicySource, PolicySpec, PolicyStatus},
};
use witgate_cluster::Key;
use witgate_evaluate::LoadedPolicy;
use witgate_modules::{ModuleError, ModuleKey, Modules, Pull};

use super::revision::{Problem, Revision, Target};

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
    /// What the spec and its module name now.
    wanted: Result<Target, Problem>,
    pull: Option<Arc<Pull>>,
    /// What the status says is in force.
    last_good: Option<Target>,
    pub(super) in_force: Option<Arc<Revision>>,
    failures: Vec<(Target, Problem)>,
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

impl Slot {
    pub(super) fn new(id: &Id, stored: Stored, modules: &Modules, inherited: bool) -> Self {
        let mut pull = None;
        let (wanted, last_good) =
            (Target::wanted(id, &stored, modules, &mut pull), stored.status.active.as_ref().and_then(Target::of));
        Self {
            stored,
            wanted,
            pull,
            last_good,
            in_force: None,
            failures: Vec::new(),
            is_load_outdated: false,
            inherited,
            stand_in: None,
        }
    }

    pub(super) fn update(&mut self, id: &Id, stored: Stored, modules: &Modules) {
        self.wanted = Target::wanted(id, &stored, modules, &mut self.pull);
        self.last_good = stored.status.active.as_ref().and_then(Target::of);
        self.stored = stored;
        self.failures
            .retain(|(target, _)| self.wanted.as_ref() == Ok(target) || self.last_good.as_ref() == Some(target));
    }

    pub(super) fn uses(&self, id: &Id, module: &ModuleKey) -> bool {
        let specs = self.stored.spec.iter().chain(self.last_good.iter().map(|target| &target.spec));
        let (owner, mut sources) = (id.owner(), specs.map(|spec| &spec.source));
        sources.any(|source| module.serves(&owner, source.module.as_deref(), source.registry.oci.as_deref()))
    }

    pub(super) fn module_changed(&mut self, id: &Id, modules: &Modules, is_loading: bool) {
        self.wanted = Target::wanted(id, &self.stored, modules, &mut self.pull);
        self.failures.clear();
        self.is_load_outdated = is_loading;
    }

    pub(super) fn forget_transient_failures(&mut self) -> bool {
        self.failures.extract_if(.., |(_, problem)| problem.transient).count() > 0
    }

    pub(super) fn finish(&mut self, target: Target, outcome: Result<Revision, Problem>) {
        let is_outdated = std::mem::take(&mut self.is_load_outdated);
        match outcome {
            Ok(revision) => self.in_force = Some(Arc::new(revision)),
            Err(_) if is_outdated => {}
            Err(problem) => self.failures.push((target, problem)),
        }
    }

    /// The revision to load now. The last good one comes first after a restart, since the wanted one may be slow to
    /// fail. After a broken update, every replica settles on the one that the lease holder has named.
    pub(super) fn next(&self, leader: bool) -> Option<&Target> {
        let last_good = self.last_good.as_ref().filter(|target| self.is_untried(target));
        match &self.wanted {
            _ if self.in_force.is_none() && last_good.is_some() => last_good,
            Ok(wanted) if self.is_untried(wanted) => Some(wanted),
            _ if self.problem().is_some() && !leader => last_good,
            _ => None,
        }
    }

    /// Whether requests should wait for the load under way: the policy is said to be in force, but is not so here.
    pub(super) fn is_behind(&self, leader: bool) -> bool {
        let next = self.next(leader);
        next.is_some() && (next == self.last_good.as_ref() || (self.inherited && self.in_force.is_none()))
    }

    /// Whether nothing is in force yet, but may be without anyone's help.
    pub(super) fn is_starting(&self, leader: bool) -> bool {
        self.in_force.is_none()
            && (self.is_behind(leader) || self.failures.iter().any(|(_, problem)| problem.transient))
    }

    /// Why the wanted revision is not in force, once that is known.
    pub(super) fn problem(&self) -> Option<&Problem> {
        self.wanted.as_ref().map_or_else(Some, |wanted| self.failure(wanted))
    }

    /// Whether nothing is known yet of the wanted revision in a registry. The others learn it from the lease holder.
    pub(super) fn is_pulling(&self) -> bool {
        self.wanted.as_ref().is_err_and(|problem| problem.reason == ModuleError::Pulling.reason())
    }

    /// What a lease holder has said is wrong with the current spec.
    fn reported_problem(&self) -> Option<&str> {
        let Stored { metadata, status, .. } = &self.stored;
        let ready = status.conditions.iter().find(|own| own.type_ == "Ready")?;
        (ready.status == "False" && ready.observed_generation == metadata.generation).then_some(&ready.message)
    }

    /// The ServiceAccount that the revision in force names, if it looks anything up. The cluster's are in `own_namespace`.
    pub(super) fn account(&self, own_namespace: &str) -> Option<Key> {
        let policy = self.in_force.as_ref().filter(|revision| revision.loaded.looks_up())?.loaded.policy();
        let namespace = policy.id.namespace.as_deref().unwrap_or(own_namespace);
        Some(Key { namespace: Some(namespace.to_owned()), name: policy.service_account.clone()? })
    }

    /// What judges requests in the policy's name.
    pub(super) fn serving(&self) -> Option<&Arc<LoadedPolicy>> {
        let stand_in = self.stand_in.as_ref().map(|(_, policy)| policy);
        stand_in.or(self.in_force.as_ref().map(|revision| &revision.loaded))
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
        if self.in_force.is_some() && !self.is_superseded() {
            return None;
        }
        let (current, last_good) = (self.stored.spec.as_ref().ok(), self.last_good.as_ref().map(|target| &target.spec));
        let problem =
            if self.is_pulling() { self.reported_problem() } else { self.problem().map(|own| own.message.as_str()) };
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

    /// Whether the lease holder has named a later revision than the one here, which may admit what that one denies.
    fn is_superseded(&self) -> bool {
        let (Some(revision), Some(named)) = (&self.in_force, &self.last_good) else { return false };
        revision.target != *named
            && (named.generation > revision.target.generation || self.wanted.as_ref() == Ok(named))
    }

    fn is_untried(&self, target: &Target) -> bool {
        self.in_force.as_ref().is_none_or(|revision| revision.target != *target) && self.failure(target).is_none()
    }

    fn failure(&self, target: &Target) -> Option<&Problem> {
        self.failures.iter().find(|(failed, _)| failed == target).map(|(_, problem)| problem)
    }
}
