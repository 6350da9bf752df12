//! Which revision of a policy, a Constraint or a template is in force, and which to load next.
//!
//! A revision that fails to load leaves the last good one in force. Each kind stores its last good revision, so that
//! this holds across restarts too.

use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use witgate_api::{
    model::{Owner, Principal, Source},
    resources::{InvalidSpec, ModuleRevision},
};
use witgate_evaluate::{Code, LoadError};
use witgate_modules::{ModuleError, Modules, Pull};

/// All that decides what an object does. Constraints' statuses and templates' inventories store it in this form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revision<Spec> {
    pub generation: i64,
    pub spec: Spec,
    /// Pinned, so that a module which the spec no longer names cannot be swapped under an old revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<ModuleRevision>,
    /// Present if the module was pulled from a registry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub receipt: Option<String>,
}

impl<Spec> Revision<Spec> {
    pub fn new(generation: i64, spec: Spec) -> Self {
        Self { generation, spec, module: None, receipt: None }
    }

    /// Pins the module that `source` names now. `pulled` is the receipt and the result of an earlier pull. `pull` is
    /// left holding the pull that `source` needs, which goes on for as long as it is held.
    pub(crate) fn pin_module(
        mut self,
        source: &Source,
        principal: &Principal,
        modules: &Modules,
        pulled: Option<(&str, &ModuleRevision)>,
        pull: &mut Option<Arc<Pull>>,
    ) -> Result<Self, ModuleError> {
        match source {
            Source::Module(reference) => self.module = Some(modules.revision(&principal.owner, reference)?),
            Source::Oci(artifact) => {
                let pull = pull.insert(modules.pull(principal, artifact, pulled)?);
                self.module = Some(pull.revision()?);
                self.receipt = Some(pull.receipt().to_owned());
            }
            // No earlier version of the library exists, so a last good revision runs on this replica's too.
            Source::Library(_) => {}
            Source::File(_) | Source::Inline(_) | Source::Rule(_) => {}
        }
        Ok(self)
    }

    /// `source` is the one in the revision's spec.
    pub(crate) async fn code(&self, owner: &Owner, source: &Source, modules: &Modules) -> Result<Code, ModuleError> {
        match &self.module {
            Some(module) => Ok(Code::Component(modules.load(owner, module).await?)),
            None => Ok(modules.code(owner, source).await?.0),
        }
    }
}

/// The revisions of one object. Its controller loads what [`Self::next`] names, and calls [`Self::finish`].
pub struct Revisions<Spec, Loaded, Failure = LoadFailure> {
    /// What the stored spec and its module name now. None before the first update.
    wanted: Option<Result<Revision<Spec>, Failure>>,
    last_good: Option<Revision<Spec>>,
    in_force: Option<(Revision<Spec>, Loaded)>,
    /// Whether the revision in force must be loaded again, because something that it rests on has changed.
    is_outdated: bool,
    failures: Vec<(Revision<Spec>, Failure)>,
}

impl<Spec, Loaded, Failure> Default for Revisions<Spec, Loaded, Failure> {
    fn default() -> Self {
        Self { wanted: None, last_good: None, in_force: None, is_outdated: false, failures: Vec::new() }
    }
}

impl<Spec: PartialEq, Loaded, Failure> Revisions<Spec, Loaded, Failure> {
    pub fn update(&mut self, wanted: Result<Revision<Spec>, Failure>, last_good: Option<Revision<Spec>>) {
        self.failures.retain(|(failed, _)| wanted.as_ref().ok() == Some(failed) || last_good.as_ref() == Some(failed));
        self.wanted = Some(wanted);
        self.last_good = last_good;
    }

    /// The wanted revision or, once that has failed, the last good one. `None` when there is nothing left to try.
    pub fn next(&self) -> Option<&Revision<Spec>> {
        match self.failure() {
            Some(_) => self.untried_last_good(),
            None => self.untried_wanted(),
        }
    }

    pub fn untried_wanted(&self) -> Option<&Revision<Spec>> {
        self.wanted().filter(|wanted| self.is_untried(wanted))
    }

    pub fn untried_last_good(&self) -> Option<&Revision<Spec>> {
        self.last_good().filter(|last_good| self.is_untried(last_good))
    }

    /// A revision that has loaded replaces the one in force. One that has failed is not named again.
    pub fn finish(&mut self, revision: Revision<Spec>, result: Result<Loaded, Failure>) {
        match result {
            Ok(loaded) => {
                self.in_force = Some((revision, loaded));
                self.is_outdated = false;
            }
            Err(failure) => self.failures.push((revision, failure)),
        }
    }

    /// Has the revisions with such a failure named again. Says whether there were any.
    pub fn retry(&mut self, may_pass: impl Fn(&Failure) -> bool) -> bool {
        self.failures.extract_if(.., |(_, failure)| may_pass(failure)).count() > 0
    }

    /// Has every revision named again. The one in force stays until another load succeeds.
    pub fn reload(&mut self) {
        self.failures.clear();
        self.is_outdated = true;
    }

    /// Leaves no revision in force.
    pub fn unload(&mut self) {
        self.in_force = None;
    }

    pub fn in_force(&self) -> Option<&Revision<Spec>> {
        self.in_force.as_ref().map(|(revision, _)| revision)
    }

    pub fn loaded(&self) -> Option<&Loaded> {
        self.in_force.as_ref().map(|(_, loaded)| loaded)
    }

    pub fn last_good(&self) -> Option<&Revision<Spec>> {
        self.last_good.as_ref()
    }

    /// Why the wanted revision is not in force, once that is known.
    pub fn failure(&self) -> Option<&Failure> {
        self.wanted.as_ref()?.as_ref().map_or_else(Some, |wanted| self.failure_of(wanted))
    }

    pub fn failure_of(&self, revision: &Revision<Spec>) -> Option<&Failure> {
        self.failures.iter().find(|(failed, _)| failed == revision).map(|(_, failure)| failure)
    }

    /// The failures of all revisions that have been tried.
    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        self.failures.iter().map(|(_, failure)| failure)
    }

    /// Whether the last good revision is later than the one in force here, which may admit what the later one denies.
    pub fn is_superseded(&self) -> bool {
        let (Some(in_force), Some(last_good)) = (self.in_force(), self.last_good()) else { return false };
        in_force != last_good && (last_good.generation > in_force.generation || self.wanted() == Some(last_good))
    }

    fn wanted(&self) -> Option<&Revision<Spec>> {
        self.wanted.as_ref()?.as_ref().ok()
    }

    fn is_untried(&self, revision: &Revision<Spec>) -> bool {
        (self.is_outdated || self.in_force() != Some(revision)) && self.failure_of(revision).is_none()
    }
}

/// Why a revision of a policy does not load, as its `Ready` condition says it.
#[derive(Clone, Debug, PartialEq)]
pub struct LoadFailure {
    pub reason: &'static str,
    pub message: String,
    /// Whether another try may succeed, though nothing has changed.
    pub is_transient: bool,
}

impl From<InvalidSpec> for LoadFailure {
    fn from(fault: InvalidSpec) -> Self {
        vec![fault].into()
    }
}

impl From<Vec<InvalidSpec>> for LoadFailure {
    fn from(faults: Vec<InvalidSpec>) -> Self {
        Self { reason: "InvalidSpec", message: faults.iter().join("; "), is_transient: false }
    }
}

impl From<ModuleError> for LoadFailure {
    fn from(error: ModuleError) -> Self {
        Self { reason: error.reason(), message: error.to_string(), is_transient: error.is_transient() }
    }
}

impl From<LoadError> for LoadFailure {
    fn from(error: LoadError) -> Self {
        let is_transient = error.is_transient();
        let reason = if is_transient { "Unavailable" } else { "LoadFailed" };
        Self { reason, message: error.to_string(), is_transient }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Tracked = Revisions<(), i64, &'static str>;

    /// Loads all that is named, of which the odd generations fail. Gives the generations in the order of their loads.
    fn load(revisions: &mut Tracked) -> Vec<i64> {
        let mut tried = Vec::new();
        while let Some(next) = revisions.next().cloned() {
            let generation = next.generation;
            tried.push(generation);
            revisions.finish(next, if generation % 2 == 0 { Ok(generation) } else { Err("broken") });
        }
        tried
    }

    fn update(revisions: &mut Tracked, wanted: i64, last_good: i64) -> Vec<i64> {
        revisions.update(Ok(Revision::new(wanted, ())), Some(Revision::new(last_good, ())));
        load(revisions)
    }

    #[test]
    fn a_broken_update_leaves_the_last_good_revision_in_force_also_after_a_restart() {
        let mut revisions = Tracked::default();
        assert_eq!(update(&mut revisions, 2, 0), [2]);
        assert_eq!(update(&mut revisions, 3, 2), [3]);
        assert_eq!((revisions.loaded(), revisions.failure()), (Some(&2), Some(&"broken")));

        let mut restarted = Tracked::default();
        assert_eq!(update(&mut restarted, 3, 2), [3, 2]);
        assert_eq!((restarted.loaded(), restarted.failure()), (Some(&2), Some(&"broken")));
        assert_eq!(update(&mut restarted, 4, 2), [4]);
        assert_eq!((restarted.loaded(), restarted.failure()), (Some(&4), None));
    }

    #[test]
    fn a_revision_is_tried_again_only_when_that_is_asked_for() {
        let mut revisions = Tracked::default();
        update(&mut revisions, 3, 2);
        assert!(!revisions.retry(|_| false) && load(&mut revisions).is_empty());
        assert!(revisions.retry(|_| true));
        assert_eq!(load(&mut revisions), [3]);
        revisions.reload();
        assert_eq!(revisions.loaded(), Some(&2));
        assert_eq!(load(&mut revisions), [3, 2]);
    }

    #[test]
    fn a_revision_is_superseded_once_a_later_one_has_loaded_elsewhere() {
        let mut revisions = Tracked::default();
        update(&mut revisions, 2, 2);
        assert!(!revisions.is_superseded());
        revisions.update(Err("unreadable"), Some(Revision::new(4, ())));
        assert!(revisions.is_superseded());
    }
}
